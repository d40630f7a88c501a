"""One attempt at a gamma draw by the method of Marsaglia and Tsang (2000).

For a shape `a >= 1` let `d = a - 1/3`, `x` be normal and `y = x / sqrt(9 d)`. The proposal `d (1 + y)**3`
is accepted with log probability `3 d (log1p(y) - y + y**2/2 - y**3/3)`, 95% of the time or more.

A shape below 1 draws with `a + 1` and multiplies by `exp(-E / a)`, with `E` exponential. Given acceptance,
the margin by which the test passed is such an `E`, independent of `x`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ppl._src.samplers.bits import Streams, block, folded_uniform
from ppl._src.samplers.normal import normal_from_bits
from ppl._src.samplers.retry import rejection_mark
from ppl._src.special.elementary import log_near_one, polynomial

_SERIES_RADIUS = 1 / 8


def _log_acceptance(x: Array, y: Array, d: Array, log1p_y: Array) -> Array:
    # For small y the closed form cancels, and a large d magnifies the error.
    terms = 16 if y.dtype == np.float64 else 7
    series = (x * y) ** 2 * polynomial(y, [-((-1) ** k) / (3 * (k + 4)) for k in range(terms)])
    closed = d * (3 * (log1p_y - y) + y * y * (1.5 - y))
    return jnp.where(abs(y) < _SERIES_RADIUS, series, closed)


def log_uniform(words: tuple[Array, Array], dtype: np.dtype) -> Array:
    """The logarithm of the uniform that a 64-bit block encodes, accurate at both ends."""
    upper, tail = folded_uniform(words, dtype)
    return log_near_one(jnp.where(upper, 1 - tail, tail), jnp.where(upper, -tail, tail - 1))


def attempt_gamma(
    number: ArrayLike, key_high: Array, key_low: Array, position: Array, alpha: Array, *, log_space: bool
) -> Array:
    """Attempt `number` of each stream: the draw (or its logarithm), or the rejection mark."""
    streams, dtype = Streams(key_high, key_low, position), alpha.dtype
    boosted = alpha < 1
    d = jnp.where(boosted, alpha + 2 / 3, alpha - 1 / 3)

    x = normal_from_bits(block(streams, 2 * number), dtype)
    y = x * jnp.sqrt((1 / 9) / d)
    log1p_y = log_near_one(1 + y, y)
    margin = _log_acceptance(x, y, d, log1p_y) - log_uniform(block(streams, 2 * number + 1), dtype)
    log_boost = jnp.where(boosted, -margin * (1 / alpha), 0)

    if log_space:
        draw = log_near_one(d, d - 1) + (3 * log1p_y + log_boost)
    else:
        # Rounding 1 + y would put the draws of a large shape on a needlessly coarse grid.
        cubed = jnp.where(abs(y) < _SERIES_RADIUS, d + d * y * (3 + y * (3 + y)), d * (1 + y) ** 3)
        draw = cubed * jnp.exp(log_boost)
    draw = jnp.where((y > -1) & (margin > 0), draw, rejection_mark(dtype))

    # These shapes are settled at once: a NaN would never pass the test.
    limit = jnp.where(alpha == 0, -np.inf if log_space else 0.0, jnp.where(alpha > 0, alpha, np.nan))
    return jnp.where((alpha > 0) & (alpha < np.inf), draw, limit)
