"""Retraces a counted `while_loop` that tags a value at every step as a `scan`, which can stack them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.ir.compat import while_operands
from ppl._src.ir.graph import evaluate
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, is_key
from ppl._src.ir.program import attributed_to, trace
from ppl._src.model.control import Passage, Results, rebind, through
from ppl._src.model.nesting import bodies_of, equations_of, fold, holds_tags, tags_in
from ppl._src.model.tagging import CONDITIONAL, sow_p
from ppl._src.normalise.counting import trip_count


def with_counted_loops(jaxpr: Any) -> Any:
    """The closed jaxpr with each counted, tagging `while_loop` as a `scan`; unchanged if it has none."""
    if not any(map(_holds_such_a_loop, equations_of(jaxpr))):
        return jaxpr
    return trace(lambda *inputs: fold(jaxpr, inputs, _visit), *jaxpr.in_avals)[0]


def _stacks(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "while" or any(tags_in(equation.params["cond_jaxpr"])):
        return False
    modes = (tag.params["label"].mode for tag, _ in tags_in(equation.params["body_jaxpr"]))
    return any(mode not in ("clobber", CONDITIONAL) for mode in modes)


def _holds_such_a_loop(equation: JaxprEqn) -> bool:
    inner = (step for body in bodies_of(equation) for step in equations_of(body))
    return holds_tags(equation) and (_stacks(equation) or any(map(_holds_such_a_loop, inner)))


def _is_concrete(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and not is_key(jax.typeof(value))


def _visit(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    name = equation.primitive.name
    static = lambda i: operands[i] if _is_concrete(operands[i]) else None
    if _stacks(equation) and (length := trip_count(equation, static)) is not None:
        _, consts, start = while_operands(equation, operands)
        step = lambda state, _: (fold(equation.params["body_jaxpr"], [*consts, *state], _visit), None)
        with attributed_to(equation):
            return lax.scan(step, start, None, length)[0]
    if _holds_such_a_loop(equation):

        def run(number: int, values: Sequence[Any], *_: Any) -> Results:
            return fold(bodies_of(equation)[number], values, _visit), {}, {}

        return through(equation, operands, Passage(run, {}, unchanged=True))[0]
    # Arithmetic on a loop's bounds stays concrete.
    is_plain = (
        (name in ELEMENTWISE or name in IDENTITIES) and equation.primitive is not sow_p and name != "pvary"
    )
    if is_plain and all(_is_concrete(x) and not jax.typeof(x).shape for x in operands):
        return evaluate(equation, operands)
    return rebind(equation, operands)
