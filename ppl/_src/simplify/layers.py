"""Writes out a reduction over a short axis, with the elementwise steps before it, one layer at a time.

XLA is slow along a short axis. And apart, each layer shows its constants, which settle its choices.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.editor import Editor
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import COPIES
from ppl._src.ir.primitives import ELEMENTWISE
from ppl._src.ir.program import Program
from ppl._src.simplify.folding import with_constants_folded
from ppl._src.special.quick import SHORT, has_many

_REDUCERS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_or": lax.bitwise_or,
    "reduce_and": lax.bitwise_and,
}


def _short_axis(step: JaxprEqn) -> int | None:
    if step.primitive.name not in _REDUCERS or len(step.params["axes"]) != 1:
        return None
    (x,), (axis,) = step.invars, step.params["axes"]
    return int(axis) if has_many(x.aval) and 0 < x.aval.shape[axis] <= SHORT else None


def _axis_before(step: JaxprEqn, axis: int) -> int | None:
    """The operands' axis that becomes this one of the result. None if they are not read by layers."""
    if step.primitive.name == "broadcast_in_dim":
        dimensions = step.params["broadcast_dimensions"]
        return dimensions.index(axis) if axis in dimensions else None
    return None if step.primitive.name == "stack" else axis


def _can_split(step: JaxprEqn, axis: int) -> bool:
    name = step.primitive.name
    if name in ("concatenate", "stack"):
        return step.params.get("dimension", step.params.get("axis")) == axis
    return name in ELEMENTWISE or name in (*COPIES, "broadcast_in_dim")


def _splits(program: Program) -> dict[JaxprEqn, int]:
    """The steps whose result is only ever read in layers along one axis, with that axis."""
    wanted: dict[Var, set[int | None]] = collections.defaultdict(
        set, {var: {None} for var in program.outputs}
    )
    found = {}
    for step in reversed(program.equations):
        axis, *others = wanted[step.outvars[0]] or {None}
        if axis is not None and not others and _can_split(step, axis):
            found[step], before = axis, _axis_before(step, axis)
        else:
            before = _short_axis(step)
        for var in step.invars:
            wanted[var].add(before if var.aval.ndim else None)
    return found


def _split(builder: Builder, step: JaxprEqn, axis: int, operands: Sequence[list[Var]]) -> list[Var]:
    """The layers of the step's result. An operand with one layer serves them all."""
    if step.primitive.name in ("concatenate", "stack"):
        return [layer for own in operands for layer in own]
    whole, params = step.outvars[0].aval, step.params
    aval = whole.update(shape=(*whole.shape[:axis], *whole.shape[axis + 1 :]))
    if step.primitive.name == "broadcast_in_dim":
        kept = tuple(to - (to > axis) for to in params["broadcast_dimensions"] if to != axis)
        params = params | {"shape": aval.shape, "broadcast_dimensions": kept, "sharding": None}
    rows = ([own[i % len(own)] for own in operands] for i in range(whole.shape[axis]))
    return [builder.emit(step.primitive, row, params, aval, step.source_info) for row in rows]


def in_layers(program: Program) -> Program:
    builder, splits, results = Builder(), _splits(program), {}
    made: dict[tuple[Var, int], list[Var]] = {}

    def layers(var: Var, axis: int | None, reader: JaxprEqn) -> list[Var]:
        if axis is None or not var.aval.ndim:
            return [var]
        if (var, axis) not in made:
            made[var, axis] = builder.call(lambda x: jnp.unstack(x, axis=axis), [var], reader.source_info)
        return made[var, axis]

    for step in program.equations:
        result, name = step.outvars[0], step.primitive.name
        if (axis := splits.get(step)) is not None:
            made[result, axis] = _split(
                builder, step, axis, [layers(v, _axis_before(step, axis), step) for v in step.invars]
            )
        elif (axis := _short_axis(step)) is not None:
            combined = lambda *xs, name=name: functools.reduce(_REDUCERS[name], xs)
            (results[result],) = builder.call(combined, layers(step.invars[0], axis, step), step.source_info)
    if not results:
        return program
    editor = Editor(program)
    editor.apply(editor.define(builder, results))
    return with_constants_folded(editor.program)
