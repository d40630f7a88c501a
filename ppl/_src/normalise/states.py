"""A loop emits each new state and not the old one, and takes no step whose results are dropped."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.loops import Loop, delayed, stacked_type
from ppl._src.ir.primitives import is_float, is_key
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import Offer


def _part(loop: Loop, var: Var) -> Program:
    """The variable as a function of just those inputs of the body that it reads in its own step."""
    part = loop.body.computing([var])
    read = {var, *(operand for equation in part.equations for operand in equation.invars)}
    return dataclasses.replace(part, inputs=tuple(var for var in part.inputs if var in read))


def new_state_emitted(editor: Analysed, scan: JaxprEqn) -> Offer:
    """A stack of g(old state) is g(first state), and then all but the last of a stack of g(new state)."""
    loop, used = editor.loop(scan), editor.used(scan)
    outer, successors = loop.outer, loop.successors
    unknown = {var for var in loop.body.inputs if outer[var] in editor.varying}
    noise = {var for var in unknown if var in loop.xs or is_key(var.aval)}
    for result, var in loop.stacks.items() if loop.length and successors else ():
        part = _part(loop, var)
        if result not in used or not noise.isdisjoint(part.inputs) or _stays_old(loop, used, unknown, result):
            continue
        # Each rewrite brings the emitted value one step nearer to the noise, or makes it a computed one.
        is_old = var in successors and successors[var] not in loop.body.inputs
        if not noise.isdisjoint(loop.needs([var])) or (is_old and not unknown.isdisjoint(loop.needs([var]))):
            return _advanced(loop, used, result, part)
    return None


def _stays_old(loop: Loop, used: set[Var], unknown: set[Var], result: Var) -> bool:
    """Whether a stack of the old state is better understood as it is, together with another result.

    A function of the old state and the last state make a loop that is undone backwards. Two stacks of one
    discrete state are read as the two sides of a Markov chain's step.
    """
    var = loop.stacks[result]
    states = {
        state for state in loop.needs([var]) if state in loop.successors and loop.needs([state]) & unknown
    }
    if var not in loop.successors and any(loop.finals[state] in used for state in states):
        return True
    others = [inner for outer, inner in loop.stacks.items() if outer in used and outer is not result]
    return any(not is_float(state.aval) and not is_key(state.aval) for state in states & loop.needs(others))


def _advanced(loop: Loop, used: set[Var], result: Var, part: Program) -> Replacement:
    outer, successors, where, (old,) = loop.outer, loop.successors, loop.where, part.outputs
    builder, inner, first = Builder(), Builder(), -1 if loop.reverse else 0
    call = lambda function, *operands: builder.call(function, operands, where)[0]
    known = [var for var in part.inputs if var in loop.xs]
    at_start = outer | {var: call(lambda xs: xs[first], outer[var]) for var in known}
    coming = {var: Var(var.aval) for var in known}
    scanned = {
        coming[v]: call(lambda xs: jnp.roll(xs, 1 if loop.reverse else -1, 0), outer[v]) for v in known
    }
    (new,) = inner.call(part, [(successors | coming).get(var, var) for var in part.inputs], where)
    stacks = {other: var for other, var in loop.stacks.items() if other is not result and other in used}
    loop, (stack,) = loop.having(scanned=scanned, stacks=stacks).stacking([new])
    body = Editor(loop.body)
    body.apply(Replacement.of(inner))
    final = loop.finals.get(old)
    loop.with_body(body.program).emit(builder, {*used, stack} - {final})
    start = call(part, *(at_start[var] for var in part.inputs))
    builder.alias(result, call(functools.partial(delayed, reverse=loop.reverse), stack, start), where)
    if final in used:
        builder.alias(final, call(lambda values: values[-1 - first], stack), where)
    return Replacement.of(builder)


def unused_steps_dropped(editor: Analysed, scan: JaxprEqn) -> Offer:
    """For a loop whose stacks are only read in slices that leave out its last steps."""
    readers = [reader for var in scan.outvars for reader in editor.readers[var]]
    if not all(reader and reader.primitive.name == "slice" for reader in readers):
        return None
    loop, builder = editor.loop(scan), Builder()
    if not editor.used(scan) <= loop.stacks.keys():
        return None
    start = min(reader.params["start_indices"][0] for reader in readers) if loop.reverse else 0
    stop = loop.length if loop.reverse else max(reader.params["limit_indices"][0] for reader in readers)
    if not 0 < stop - start < loop.length:
        return None
    cut = lambda xs: lax.slice_in_dim(xs, start, stop)
    scanned = {var: builder.call(cut, [loop.outer[var]], loop.where)[0] for var in loop.xs}
    shorter = {old: Var(stacked_type(loop.stacks[old].aval, stop - start)) for old in editor.used(scan)}
    stacks = {shorter[old]: var for old, var in loop.stacks.items() if old in shorter}
    dataclasses.replace(loop, length=stop - start).having(scanned=scanned, stacks=stacks).emit(
        builder, stacks
    )

    def sliced(reader: JaxprEqn, values: Any) -> Any:
        starts, limits = (reader.params[name] for name in ("start_indices", "limit_indices"))
        window = [starts[0] - start, *starts[1:]], [limits[0] - start, *limits[1:]]
        return lax.slice(values, *window, reader.params["strides"])

    cuts = (
        (e, builder.call(functools.partial(sliced, e), [shorter[e.invars[0]]], e.source_info))
        for e in readers
    )
    return editor.define(builder, {reader.outvars[0]: value for reader, (value,) in cuts})
