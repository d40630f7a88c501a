"""Quantiles of a distribution function that has no closed inverse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ppl._src.inversion.roots import first_float
from ppl._src.laws.logspace import Pair


def searched(log_tails: Callable[[Any], Pair], wanted: Pair, is_integer: bool, has_atoms: bool) -> Any:
    """The least x whose CDF is at least the wanted one, and is not zero. Elements are independent.

    The derivative is implicit. At an atom it is zero for a `is_integer` number, and else unknown: NaN.
    """
    lower, upper = jnp.broadcast_arrays(*wanted)
    from_below = lower < upper

    def excess(x: Any) -> Any:
        found, sought = log_tails(x), jnp.where(from_below, lower, upper)
        own = jnp.where(from_below, *found)
        is_end = sought == -jnp.inf
        gap = jnp.where(is_end, 0, own) - jnp.where(is_end, 0, sought)
        short_of_end = (own == -jnp.inf) == from_below
        return jnp.where(is_end, jnp.where(short_of_end, -1, 1), jnp.where(from_below, gap, -gap))

    def solve(function: Callable[[Any], Any], like: Any) -> Any:
        # The CDF at an integer may equal the wanted one, but for rounding.
        slack = (
            8 * jnp.finfo(like.dtype).eps * jnp.abs(jnp.maximum(jnp.minimum(lower, upper), -1)) * is_integer
        )
        x = first_float(lambda at: function(at) + slack >= 0, like)
        x = jnp.where(jnp.abs(x) < 4 * jnp.finfo(x.dtype).tiny, 0, x)
        # A tail that only overflows to -inf has no end.
        far, inside = jnp.finfo(x.dtype).max, jnp.where(from_below, *log_tails(0.9 * x))
        overflows = (jnp.minimum(lower, upper) == -jnp.inf) & (inside < -(far**0.5)) & (inside > -jnp.inf)
        x = jnp.where(overflows | (jnp.abs(x) >= far / 2), x * jnp.inf, x)
        return jnp.where(jnp.isnan(function(jnp.where(jnp.isinf(x), 0, x)) + lower + upper), jnp.nan, x)

    start = jnp.zeros_like(lower + log_tails(jnp.zeros_like(lower))[0])
    if is_integer:
        return jnp.round(lax.stop_gradient(solve(lambda x: lax.stop_gradient(excess(x)), start)))
    x = lax.custom_root(excess, start, solve, lambda slope, change: change / slope(jnp.ones_like(change)))
    if not has_atoms:
        return x
    jumps = lax.stop_gradient(excess(x)) > jnp.finfo(x.dtype).eps ** 0.5
    return jnp.where(jumps, lax.stop_gradient(x), x) + _no_slope(jumps, x - lax.stop_gradient(x))


def _no_slope(flags: Any, zero: Any) -> Any:
    """Zero, with a derivative that is NaN where flagged: that of a square root at zero, times zero."""
    return 0 * jnp.sqrt(jnp.where(flags & (zero == 0), zero, 1))
