"""Follows sets of sources forward through a jaxpr, at every depth: what may each value depend on?"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from ppl._src.ir import compat
from ppl._src.ir.compat import while_operands
from ppl._src.ir.primitives import is_key
from ppl._src.ir.source import is_users
from ppl._src.model.control import manual_axes
from ppl._src.model.nesting import Nesting, Place, bodies_of, fold, holds_tags

Sources = set[Any]  # each variable has a set of its own, which a rule may rewrite


class Axis(NamedTuple):
    """The source of whatever differs along a named axis."""

    name: Any


# `(nesting, place, the operands' sources)` -> the sources of every output; or None for the usual: those of
# the equation's bodies, or else of all its operands.
Rule = Callable[[Nesting, Place, list[Sources]], Sources | None]


def union(sets: Iterable[Sources]) -> Sources:
    return set().union(*sets)


def is_draw(equation: JaxprEqn) -> bool:
    """Whether an equation turns a key into numbers: by itself, or as a library's sampler."""
    takes, gives = ([is_key(x.aval) for x in side] for side in (equation.invars, equation.outvars))
    if not any(takes) or any(gives) or equation.primitive.name == "random_unwrap":
        return False
    bodies = bodies_of(equation)
    if equation.primitive.name == "jit":
        return not is_users(bodies[0]) and not holds_tags(equation)
    return not bodies


def flow(
    jaxpr: Any,
    operands: Sequence[Sources],
    rule: Rule,
    above: Nesting = (),
    place: Place | None = None,
) -> list[Sources]:
    """The sources of the outputs. The rule sees a loop's body several times, with growing sources."""

    def visit(equation: JaxprEqn, inputs: list[Sources]) -> list[Sources]:
        nesting, here, bodies = (*above, equation), (place or Place()).at(equation), bodies_of(equation)
        found = rule(nesting, here, inputs)
        if found is not None or not bodies:
            return [set(union(inputs) if found is None else found) for _ in equation.outvars]
        if (follow := _CONTROL_FLOW.get(equation.primitive.name)) is None:
            return flow(bodies[0], inputs, rule, nesting, here)
        body = lambda number, sets: flow(bodies[number], list(map(set, sets)), rule, nesting, here)
        return follow(equation, inputs, body)

    return fold(jaxpr, operands, visit, lambda constant: set())


Body = Callable[[int, Sequence[Sources]], list[Sources]]


def _settled(state: list[Sources], step: Callable[[list[Sources]], list[Sources]]) -> list[Sources]:
    """Repeats a step until the state stops growing. Returns that state, then the step's other outputs."""
    while True:
        outputs = step(state)
        grown = [before | after for before, after in zip(state, outputs)]
        if grown == state:
            return [*grown, *outputs[len(state) :]]
        state = grown


def _scan(equation: JaxprEqn, inputs: list[Sources], body: Body) -> list[Sources]:
    constants, initial, xs = compat.scan_operands(equation, inputs)
    return _settled(initial, lambda carry: body(0, [*constants, *carry, *xs]))


def _while(equation: JaxprEqn, inputs: list[Sources], body: Body) -> list[Sources]:
    test_constants, body_constants, initial = while_operands(equation, inputs)

    def step(state: list[Sources]) -> list[Sources]:
        (going,) = body(0, [*test_constants, *state])
        return [sources | going for sources in body(1, [*body_constants, *state])]

    return _settled(initial, step)


def _cond(equation: JaxprEqn, inputs: list[Sources], body: Body) -> list[Sources]:
    branches = [body(number, inputs[1:]) for number in range(len(equation.params["branches"]))]
    return [union([inputs[0], *alternatives]) for alternatives in zip(*branches)]


def _shard_map(equation: JaxprEqn, inputs: list[Sources], body: Body) -> list[Sources]:
    return [sources.difference(map(Axis, manual_axes(equation))) for sources in body(0, inputs)]


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond, "shard_map": _shard_map}
