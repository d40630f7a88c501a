"""`floor`, `ceil`, `round`, `trunc`, `sign` and casts to integers: the mass of each integer's cell.

The operand must be a monotone function of a draw that nothing else reads, with a distribution function.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.ranges import Interval
from ppl._src.density.measures.finding import (
    as_draw,
    is_private,
    pushforward,
)
from ppl._src.density.model import Cone, Model
from ppl._src.density.transforms.stairs import EXACT_HALVES, Stairs
from ppl._src.ir.primitives import is_float
from ppl._src.ir.rewriting import Offer

# The function; and for each k, how far above k the top of its cell lies, and whether that belongs to it.
_CELLS: dict[Any, tuple[Callable[..., Any], Callable[..., tuple[Any, Any]]]] = {
    "floor": (jnp.floor, lambda k: (1.0, False)),
    "ceil": (jnp.ceil, lambda k: (0.0, True)),
    "trunc": (jnp.trunc, lambda k: (jnp.where(k < 0, 0, jnp.ones_like(k)), k < 0)),
    "sign": (jnp.sign, lambda k: (-k, k >= 0)),
    lax.RoundingMethod.TO_NEAREST_EVEN: (jnp.round, lambda k: (0.5, k % 2 == 0)),
    lax.RoundingMethod.AWAY_FROM_ZERO: (lax.round, lambda k: (0.5, k < 0)),
}


def _saturating(edge: Callable[..., Any], least: float, most: float, k: Any) -> tuple[Any, Any]:
    top, closed = edge(k)
    return jnp.where(k < least, -jnp.inf, jnp.where(k >= most, jnp.inf, top)), closed


def rounded_by(model: Model, equation: JaxprEqn, kind: Any, operand: Var, cone: Cone) -> Offer:
    part, (result,) = pushforward(model, operand, cone), equation.outvars
    if part is None or (part.bounds.is_integer and kind != "sign"):
        return None
    step, above = _CELLS[kind]
    edge: Callable[..., Any] = lambda k: (k + above(k)[0], above(k)[1])
    # A static bound may itself have been rounded, so the cell beyond it is kept.
    low, high = np.floor(part.bounds.low), np.ceil(part.bounds.high)
    if kind == "floor" and not part.has_atoms and low < high:
        high -= 1
    if kind == "sign":
        low, high = np.sign([low, high])
    elif not is_float(result.aval):  # a cast saturates
        limits = jnp.iinfo(result.aval.dtype)
        edge = functools.partial(_saturating, edge, float(limits.min), float(limits.max))
        low, high = (
            end if np.isinf(end) and limits.bits >= 32 else np.clip(end, limits.min, limits.max)
            for end in (low, high)
        )
        low = max(low, 0) if limits.min == 0 else low
    name = f"{part.name} through {kind if isinstance(kind, str) else 'round'}"
    measure = Stairs(name, result.aval, Interval(float(low), float(high), True), [part], step, edge)
    if part.real == jnp.float32 and max(-low, high) > EXACT_HALVES and not part.base.discrete:
        measure = dataclasses.replace(measure, offset=lambda k: above(k)[0])
    return as_draw(model, equation, measure, cone, [part])


def rounded(model: Model, equation: JaxprEqn) -> Offer:
    (operand,), (result,), kind = equation.invars, equation.outvars, equation.primitive.name
    if kind == "convert_element_type":
        if not is_float(operand.aval) or not jnp.issubdtype(result.aval.dtype, jnp.integer):
            return None
        kind = "trunc"
    return rounded_by(
        model, equation, equation.params.get("rounding_method", kind), operand, model.cone(equation)
    )


def floored_quotient(model: Model, equation: JaxprEqn) -> Offer:
    """`x // d`. Between known values it is left alone, since `floor(x / d)` may round otherwise."""
    dtype = equation.outvars[0].aval.dtype
    if not is_private(model, equation.invars[0], equation):
        return None
    return model.rewrite(equation, lambda x, d: jnp.floor(x / d).astype(dtype), equation.invars)
