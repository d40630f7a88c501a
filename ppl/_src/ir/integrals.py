"""The exponential integral in a fixed number of steps.

JAX 0.10's `expn` cannot be differentiated with a traced order, and all but hangs for an x near zero.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

_SERIES_TERMS, _FRACTION_TERMS = 22, 120  # each reaches float64's precision at x = 1


def _series(n: Any, x: Any) -> Any:
    def add_term(k: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        total, power = state
        gap = n - 1 - k.astype(x.dtype)
        factor = jnp.where(gap == 0, special.digamma(n) - jnp.log(x), 1 / gap)
        return total + factor * power, -power * x / (k + 1).astype(x.dtype)

    start = jnp.zeros_like(x), jnp.ones_like(x)
    return lax.fori_loop(jnp.int32(0), jnp.int32(_SERIES_TERMS), add_term, start)[0]


def _fraction(n: Any, x: Any) -> Any:
    def add_level(step: Any, rest: Any) -> Any:
        k = (_FRACTION_TERMS - step).astype(x.dtype)
        return k * (n + k - 1) / (x + n + 2 * k - rest)

    rest = lax.fori_loop(jnp.int32(0), jnp.int32(_FRACTION_TERMS), add_level, jnp.zeros_like(x))
    return jnp.exp(-x) / (x + n - rest)


@jax.custom_jvp
def expn(n: Any, x: Any) -> Any:
    """`jax.scipy.special.expn`, for a whole number n."""
    dtype = jnp.result_type(n, x, 1.0)
    n, x = jnp.asarray(n, dtype), jnp.asarray(x, dtype)
    n, x = n + jnp.zeros_like(x), x + jnp.zeros_like(n)
    value = jnp.where(x > 1, _fraction(n, x), _series(n, x))
    value = jnp.where(x == 0, 1 / jnp.maximum(n - 1, 0), jnp.where(n == 0, jnp.exp(-x) / x, value))
    return jnp.where((n < 0) | (x < 0), jnp.nan, value)


def minus_expn_slope(n: Any, x: Any) -> Any:
    return jnp.where(n == 0, jnp.exp(-x) * (1 + 1 / x) / x, expn(jnp.maximum(n - 1, 0), x))


@expn.defjvp
def _expn_jvp(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Any, Any]:
    return expn(*primals), -minus_expn_slope(*primals) * tangents[1]
