"""Running an equation forward on operands that are partly known, or that hold stand-ins."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.analysis.layout import Layout, moved_operands, on_element_numbers
from ppl._src.analysis.masks import ALL, Mask
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.terms import Flags, any_of
from ppl._src.ir.compat import vary_like
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, is_float
from ppl._src.ir.program import bind

Cells = Sequence[InverseAndILDJ]


def operands_for(equation: JaxprEqn, layout: Layout | None, cells: Cells, wanted: Mask) -> list[Any]:
    """Operands that give the `wanted` output elements, and no NaN in a gradient from the others."""
    if wanted is ALL and layout is None:
        return [cell.value for cell in cells]
    operands = []
    for var, cell in zip(equation.invars, cells):
        value = jnp.zeros(var.aval.shape, var.aval.dtype) if cell.value is None else cell.value
        if layout is None and jnp.issubdtype(var.aval.dtype, jnp.inexact):
            value = masks.select(wanted, value, jnp.ones((), var.aval.dtype))
        operands.append(vary_like(value, var.aval))
    if layout is None and equation.primitive.name in ("select_n", "clamp", "complex"):
        shape = equation.outvars[0].aval.shape  # these three do not broadcast
        return [jnp.broadcast_to(operand, shape) for operand in operands]
    return operands


def tainted(equation: JaxprEqn, layout: Layout | None, cells: Cells, operands: Sequence[Any]) -> list[Flags]:
    """For each output, the elements that are computed from a stand-in."""
    flags = [cell.outside for cell in cells]
    name = equation.primitive.name
    if any_flag(cells) is False:
        return [None] * len(equation.outvars)
    if name in IDENTITIES:
        return flags
    if name in ELEMENTWISE and layout is None:
        return [any_of(flags)]
    moved = layout.operands if layout else moved_operands(equation)
    steering = [flag for i, flag in enumerate(flags) if i not in moved and flag is not None]
    if moved and (name == "gather" or not steering):
        return [_moved_flags(equation, moved, flags, operands)]
    floats = [var for var, flag in zip(equation.invars, flags) if flag is not None] + equation.outvars
    if all(is_float(var.aval) for var in floats) and name != "while":
        poisoned = [x if flag is None else jnp.where(flag, jnp.nan, x) for x, flag in zip(operands, flags)]
        pairs = zip(bind(equation, poisoned), bind(equation, operands))
        return [jnp.isnan(bad) & ~jnp.isnan(good) for bad, good in pairs]
    return [any_of(jnp.any(flag) for flag in flags if flag is not None)] * len(equation.outvars)


def any_flag(cells: Cells) -> bool:
    return any(cell.outside is not None for cell in cells)


def _moved_flags(
    equation: JaxprEqn, moved: Sequence[int], flags: Sequence[Flags], operands: Sequence[Any]
) -> Flags:
    operands = list(operands)
    for i in moved:
        aval, flag = equation.invars[i].aval, flags[i]
        ones = jnp.broadcast_to(False if flag is None else flag, aval.shape).astype(jnp.int32)
        operands[i] = vary_like(ones, aval)
    result = bind(on_element_numbers(equation) if moved_operands(equation) else equation, operands)[0] > 0
    if equation.primitive.name == "gather" and flags[1] is not None:
        by_index = jnp.broadcast_to(flags[1], equation.invars[1].aval.shape).any(-1)
        result |= jnp.expand_dims(by_index, equation.params["dimension_numbers"].offset_dims)
    return result
