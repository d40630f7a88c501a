"""A loop that only accumulates is a running sum, product or extreme of its steps' increments."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.compat import vary_like
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop, delayed
from ppl._src.ir.primitives import COMPARISONS, is_float, is_key
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import Offer


class Operation(NamedTuple):
    neutral: float
    joined: Callable[..., Any]
    running: Callable[..., Any]
    reduced: Callable[..., Any]


def _on_flags(running: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *args: running(x.astype(jnp.int32), *args).astype(x.dtype)


OPERATIONS = {
    "add": Operation(0, jnp.add, lax.cumsum, lax.reduce_sum),
    "mul": Operation(1, jnp.multiply, lax.cumprod, lax.reduce_prod),
    "and": Operation(1, jnp.logical_and, _on_flags(lax.cummin), lax.reduce_and),
    "or": Operation(0, jnp.logical_or, _on_flags(lax.cummax), lax.reduce_or),
    "min": Operation(math.inf, jnp.minimum, lax.cummin, lax.reduce_min),
    "max": Operation(-math.inf, jnp.maximum, lax.cummax, lax.reduce_max),
}


def neutral_of(name: str, aval: Any) -> Any:
    value = OPERATIONS[name].neutral
    if math.isinf(value) and not is_float(aval):
        value = jnp.iinfo(aval.dtype).max if value > 0 else jnp.iinfo(aval.dtype).min
    return vary_like(jnp.full(aval.shape, value, aval.dtype), aval)


def increment_of(body: Program, previous: Var, following: Var) -> tuple[str, Program] | None:
    """For a state that only accumulates: the operation, and a program of what each step joins to it."""
    if is_key(previous.aval):
        return None
    graph, builder, moved = Graph(body), Builder(), body.descendants([previous])
    steps = [step for step in graph.ancestry([following]) if not moved.isdisjoint(step.invars)]
    names = {"add" if step.primitive.name == "sub" else step.primitive.name for step in steps} - {
        "select_n",
        "copy",
        "convert_element_type",
    }
    is_logic = not names.isdisjoint(["and", "or"])
    if len(names) != 1 or not names <= OPERATIONS.keys() or is_logic != (previous.aval.dtype.kind == "b"):
        return None
    for step in steps:
        reads, name, aval = [var in moved for var in step.invars], step.primitive.name, step.outvars[0].aval
        is_passed = (
            reads == [False] + [True] * (len(reads) - 1)
            if name == "select_n"
            else sum(reads) == 1 and (name != "sub" or reads[0])
        )
        if not is_passed or (aval.shape, aval.dtype) != (previous.aval.shape, previous.aval.dtype):
            return None
    (name,), where = names, steps[0].source_info
    own = {previous: builder.call(lambda: neutral_of(name, previous.aval), [], where)[0]}
    zeros = set(own.values())
    for step in steps:
        operands = [own.get(var, var) for var in step.invars]
        if step.primitive.name == name and not zeros.isdisjoint(operands):
            (other,) = (var for var in operands if var not in zeros)
            spread = lambda x: jnp.broadcast_to(x, previous.aval.shape)
            own[step.outvars[0]] = (
                other if other.aval.shape == previous.aval.shape else builder.call(spread, [other], where)[0]
            )
        elif zeros.issuperset(operands):
            own[step.outvars[0]] = operands[0]
        else:
            own[step.outvars[0]] = builder.emit(
                step.primitive, operands, step.params, step.outvars[0].aval, where
            )
    made = builder.program((), [own[following]])
    return name, Program(
        body.inputs, body.equations + made.equations, made.outputs, body.constants | made.constants
    )


def _all_accumulate(loop: Loop) -> list[tuple[Var, str, Program]] | None:
    """The states with their increments, each after those that its increment reads."""
    found, left = [], dict(loop.successors)
    while left:
        each = ((var, increment_of(loop.body, var, following)) for var, following in left.items())
        moved = lambda program, left=left: program.descendants(left)
        ready = [(var, *own) for var, own in each if own and moved(own[1]).isdisjoint(own[1].outputs)]
        if not ready:
            return None
        found += ready
        left = {var: following for var, following in left.items() if all(var is not own[0] for own in ready)}
    return found


def _loses_steps(editor: Analysed, scan: JaxprEqn, loop: Loop) -> bool:
    """Whether the states may be seen only in part. Otherwise the loop is inverted as it is."""
    names = {step.primitive.name for step in loop.body.equations}
    is_final = not editor.used(scan).isdisjoint(loop.finals.values())
    return (
        is_final
        or not names.isdisjoint([*COMPARISONS, "min", "max", "and", "or"])
        or not all(is_float(v.aval) for v in loop.successors)
    )


def without_loop(editor: Analysed, scan: JaxprEqn) -> Offer:
    """For a loop whose states all accumulate, and whose results do not feed it again."""
    if any(is_key(var.aval) for var in scan.invars) or not scan.params["length"]:
        return None
    loop, builder, where = editor.loop(scan), Builder(), scan.source_info
    states = _all_accumulate(loop) if loop.carries and _loses_steps(editor, scan, loop) else None
    steady = [
        outer for outer, inner in loop.stacks.items() if loop.needs([inner]).isdisjoint(loop.successors)
    ]
    if not states or not editor.downstream(set(scan.outvars).difference(steady)).keys().isdisjoint(
        scan.invars
    ):
        return None
    firsts, scanned = {carry.previous: carry.first for carry in loop.carries}, dict[Var, Var]()

    def stacked(body: Program, outputs: dict[Var, Var]) -> None:
        """Defines outer variables from those of the body, with the states so far as its inputs."""
        wanted = dataclasses.replace(loop, body=dataclasses.replace(body, outputs=loop.body.outputs))
        rest = wanted.having(
            carries=[c for c in loop.carries if c.previous not in scanned], scanned=scanned, stacks=outputs
        )
        rest.emit(builder, outputs, keeps_loop=False)

    for previous, name, increment in states:
        operation, first, following = OPERATIONS[name], firsts[previous], loop.successors[previous]
        (steps,) = loop.stacking(increment.outputs)[1]
        stacked(increment, {steps: increment.outputs[0]})
        joined = (lambda _, x: x) if editor.value_of(first) == operation.neutral else operation.joined
        running = lambda first, x, o=operation, j=joined: j(first, o.running(x, 0, loop.reverse))
        (after,) = builder.call(running, [first, steps], where)
        (scanned[previous],) = builder.call(
            lambda x, first: delayed(x, first, loop.reverse), [after, first], where
        )
        scanned[following] = after
        (last,) = builder.call(
            lambda first, x, o=operation, j=joined: j(first, o.reduced(x, (0,))), [first, steps], where
        )
        builder.alias(loop.finals[previous], last, where)
    if used := {outer: inner for outer, inner in loop.stacks.items() if editor.readers[outer]}:
        stacked(loop.body, used)
    return Replacement.of(builder)
