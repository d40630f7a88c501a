"""Inverses of monotone functions that have no closed form."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero


class Monotone(NamedTuple):
    """An elementwise `function(x, *known)` that is strictly monotone in x between `low` and `high`."""

    function: Callable[..., jax.Array]
    low: float
    high: float
    increasing: bool

    def slope(self, x: jax.Array, *known: jax.Array) -> jax.Array:
        return jax.jvp(lambda at: self.function(at, *known), (x,), (jnp.ones_like(x),))[1]


def _flip_negatives(bits: jax.Array) -> jax.Array:
    """Turns a float's bits into an integer that sorts as the float does, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def root(monotone: Monotone, y: jax.Array, *known: jax.Array) -> jax.Array:
    """The x at which the function is y, to the last bit: each step halves the number of floats left."""
    limits = jnp.finfo(y.dtype)
    integer = jnp.dtype(f"int{limits.bits}")
    as_float = lambda rank: lax.bitcast_convert_type(_flip_negatives(rank), y.dtype)

    def rank_of(end: float) -> jax.Array:
        finite = min(max(end, float(limits.min)), float(limits.max))
        return _flip_negatives(lax.bitcast_convert_type(jnp.full_like(y, finite), integer))

    def halve(_: Any, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = ends
        middle = (low & high) + ((low ^ high) >> 1)
        value = monotone.function(as_float(middle), *known)
        # A NaN is an overflow towards one end, so the root lies towards zero from it.
        go_up = jnp.where(jnp.isnan(value), middle < 0, value < y if monotone.increasing else value > y)
        return jnp.where(go_up, middle, low), jnp.where(go_up, high, middle)

    x = as_float(lax.fori_loop(0, limits.bits, halve, (rank_of(monotone.low), rank_of(monotone.high)))[1])
    value = monotone.function(x, *known)
    overflows = (
        jnp.isinf(value) & jnp.isfinite(y) & (monotone.low < x) & (x < monotone.high)
    )  # before the root
    return jnp.where(jnp.isnan(y) | jnp.isnan(value) | overflows, jnp.nan, x)


def _root_jvp(monotone: Monotone, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    x, known = root(monotone, *primals), primals[1:]
    change = jnp.zeros_like(x) if isinstance(tangents[0], SymbolicZero) else tangents[0]
    for i, tangent in enumerate(tangents[1:]):
        if not isinstance(tangent, SymbolicZero):
            varied = lambda value, i=i: monotone.function(x, *known[:i], value, *known[i + 1 :])
            change -= jax.jvp(varied, (known[i],), (tangent,))[1]
    return x, change / monotone.slope(x, *known)


root.defjvp(_root_jvp, symbolic_zeros=True)
