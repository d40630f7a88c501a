"""A counted `while` loop is a `scan`, and a loop's counter is one of its scanned inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.compat import while_operands
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Carry, Loop, body_program
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import Offer

MAX_STEPS = 2**26  # a `while` loop that would run for longer is left as it is


def while_body(equation: JaxprEqn, constants: dict[Var, Any]) -> Loop:
    """The body of a `while` loop, with a length that has yet to be found."""
    _, consts, carry = while_operands(equation, equation.invars)
    body = body_program(equation.params["body_jaxpr"], equation, consts, constants)
    return Loop(
        body, len(consts), len(carry), 0, False, [*consts, *carry], equation.outvars, equation.source_info
    )


def _is_pure(program: Program) -> bool:
    """Whether its outputs follow from its inputs alone, and not from a callback or a device's index."""
    return all(map(Graph(program.given(dict.fromkeys(program.inputs))).is_static, program.outputs))


def while_test(equation: JaxprEqn, constants: dict[Var, Any]) -> Program:
    """The test of a `while` loop, as a program of its own constants and then the states."""
    consts = equation.invars[: equation.params["cond_nconsts"]]
    return body_program(equation.params["cond_jaxpr"], equation, consts, constants)


def trip_count(
    equation: JaxprEqn, static: Callable[[int], Any], loop: Loop | None = None, test: Program | None = None
) -> int | None:
    """How many steps a `while` loop takes, if its test follows from operands that are known at trace time.

    `static` gives the value of the operand at a position, or None. A `test` takes the place of the loop's.
    """
    loop, first = loop or while_body(equation, {}), equation.params["cond_nconsts"]
    test = test or while_test(equation, {})
    read = {*test.outputs, *(var for step in test.equations for var in step.invars)}
    tested = {own: carry.previous for own, carry in zip(test.inputs[first:], loop.carries) if own in read}
    needed = loop.needs(tested.values())
    positions = enumerate([*test.inputs[:first], *loop.body.inputs])
    values = {var: static(i) for i, var in positions if var in needed or var in read}
    if test.outputs[0].aval.shape or any(value is None for value in values.values()):
        return None
    states = [var for var in loop.successors if var in needed]
    step = loop.body.computing(loop.successors[var] for var in states)
    if not (_is_pure(test) and _is_pure(step)):
        return None
    going = lambda now: test(*(now.get(tested.get(var, var)) for var in test.inputs))[0]
    at = lambda state: values | dict(zip(states, state[1]))

    def count() -> Any:
        advance = lambda state: (state[0] + 1, step(*map(at(state).get, step.inputs)))
        start = jnp.int32(0), [jnp.asarray(values[var], var.aval.dtype) for var in states]
        return lax.while_loop(lambda state: going(at(state)) & (state[0] <= MAX_STEPS), advance, start)[0]

    with jax.core.eval_context():
        length = int(jax.jit(count)())
    return length if length <= MAX_STEPS else None


def as_scan(editor: Analysed, equation: JaxprEqn) -> Offer:
    graph, loop, builder = editor.graph, while_body(equation, editor.constants), Builder()
    static = lambda var: graph.static(var) if graph.is_static(var) and not is_key(var.aval) else None
    if (length := trip_count(equation, lambda i: static(equation.invars[i]), loop)) is None:
        return None
    dataclasses.replace(loop, length=length).emit(builder, editor.used(equation))
    return Replacement.of(builder)


def _increment(loop: Loop, body: Graph, carry: Carry) -> tuple[int, Var] | None:
    """For a state that changes by the same amount at every step: the sign of that change, and its size."""
    step = body.maker(carry.following, ["add", "sub"])
    for index in range(2) if step else ():
        assert step
        is_add, other = step.primitive.name == "add", step.invars[1 - index]
        is_fixed = loop.needs([other]) <= set(loop.consts) and not other.aval.shape
        if body.origin(step.invars[index]) is carry.previous and is_fixed and (is_add or index == 0):
            return 1 if is_add else -1, other
    return None


def counters_scanned(editor: Analysed, scan: JaxprEqn) -> Offer:
    """For integer states that nothing unknown moves."""
    loop, graph, builder = editor.loop(scan), editor.graph, Builder()
    integers = [carry for carry in loop.carries if jnp.issubdtype(carry.previous.aval.dtype, jnp.integer)]
    if not loop.length or not integers:
        return None
    body, readers, outer, used = Graph(loop.body), loop.body.readers(), loop.outer, editor.used(scan)
    scanned = {}
    for carry in integers:
        sources = [outer[var] for var in loop.needs([carry.previous])]
        if not editor.varying.isdisjoint(sources) or not readers[carry.previous]:
            continue
        if increment := _increment(loop, body, carry):
            (sign, change), aval = increment, carry.previous.aval

            def values(first: Any, change: Any, sign: int = sign, aval: Any = aval) -> list[Any]:
                turns = lax.broadcasted_iota(aval.dtype, (loop.length, *aval.shape), 0)
                move = lambda turns: (jnp.add if sign > 0 else jnp.subtract)(first, turns * change)
                return [move(turns[::-1] if loop.reverse else turns), move(turns[-1] + 1)]

            each, last = builder.call(values, [carry.first, *loop.outside(builder, [change])], loop.where)
        elif all(map(graph.is_static, sources)):
            run = lambda *operands, var=carry.previous: loop.run(operands, [var], [var])
            each, last = builder.call(run, loop.operands, loop.where)
        else:
            continue
        scanned[carry.previous] = each
        builder.alias(loop.finals[carry.previous], last, loop.where)
    if not scanned:
        return None
    loop.having(scanned=scanned).emit(builder, used)
    return Replacement.of(builder)
