"""The normal distribution's far tail, to full precision. JAX's `log_ndtr` loses up to half of its digits."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from ppl._src.special import quick
from ppl._src.special.elementary import polynomial
from ppl._src.special.logarithms import LOG_ROOT_2_PI, log1p
from ppl._src.special.nodes import with_forward_slopes
from ppl._src.special.smooth import smooth

FAR = 5.0  # from here on, a few terms of Laplace's continued fraction reach full precision


def log_normal(x: Any) -> Any:
    return -jnp.square(x) / 2 - LOG_ROOT_2_PI


@functools.cache
def _convergent(terms: int) -> tuple[list[Any], list[Any]]:
    """The fraction `1 / (1 + 2 w / (1 + 3 w / ...))` as a ratio of polynomials in w."""
    top, bottom = np.polynomial.Polynomial([1]), np.polynomial.Polynomial([1])
    for n in range(terms, 1, -1):
        top, bottom = bottom, bottom + np.polynomial.Polynomial([0, n]) * top
    return top.coef.tolist(), bottom.coef.tolist()


def mean_excess(x: Any) -> Any:
    """E[Z - x | Z > x] for x >= FAR. The hazard rate is x plus this."""
    inverse = 1 / x
    top, bottom = _convergent(26 if inverse.dtype == jnp.float64 else 10)
    return inverse * polynomial(inverse * inverse, top) / polynomial(inverse * inverse, bottom)


def _by_region(x: Any) -> tuple[Any, Any, Any]:
    """Whether x is far to the left; log(density / CDF) if it is; and log CDF if it is not."""
    far = x < -FAR
    distance, near = jnp.where(far, -x, FAR), jnp.where(far, 0, x)
    upper = near > 0
    tail = special.erfc(jnp.where(upper, near, -near) / math.sqrt(2)) / 2
    log_cdf = jnp.where(upper, log1p(-tail), jnp.log(jnp.where(upper, 1, tail)))
    return far, jnp.log(distance + mean_excess(distance)), log_cdf


@smooth
def log_normal_cdf(x: Any) -> Any:
    far, log_ratio, log_cdf = _by_region(x)
    return jnp.where(far, log_normal(x) - log_ratio, log_cdf)


@smooth
def log_slope_of_log_normal_cdf(x: Any) -> Any:
    far, log_ratio, log_cdf = _by_region(x)
    return jnp.where(far, log_ratio, log_normal(x) - log_cdf)


@with_forward_slopes
@smooth
def log_normal_beyond(t: Any) -> Any:
    """log P(Z > t) for t >= 0."""
    far = t > FAR
    distance, near = jnp.where(far, t, FAR), jnp.where(far, 0, t)
    # One logarithm serves both forms.
    ratio = jnp.where(far, 1 / (distance + mean_excess(distance)), special.erfc(near / math.sqrt(2)) / 2)
    return quick.log(ratio) + jnp.where(far, log_normal(distance), 0)


def normal_distance(log_tail: Any) -> Any:
    """The t >= 0 with this `log_normal_beyond`. Newton's steps also carry the derivatives."""
    far = log_tail < -50
    fixed = lax.stop_gradient(log_tail)
    start = math.sqrt(2) * jnp.sqrt(-fixed - LOG_ROOT_2_PI - (jnp.log(-fixed) + math.log(2)) / 2)
    t = jnp.where(far, start, -special.ndtri(jnp.exp(fixed)))
    for _ in range(3):
        t += (log_normal_beyond(t) - log_tail) * jnp.exp(-log_slope_of_log_normal_cdf(-t))
    return t


def log_mills_ratio(z: Any) -> Any:
    """The log of P(Z > z) over the density at z, for a z that is not far to the left."""
    far = z > FAR
    distance, near = jnp.where(far, z, FAR), jnp.where(far, 0, z)
    plain = jnp.log(special.erfc(near / math.sqrt(2)) / 2) - log_normal(near)
    return jnp.where(far, -jnp.log(distance + mean_excess(distance)), plain)


def log_mills_slope(z: Any) -> Any:
    """The log of how fast Mills's ratio falls, 1 - z ratio, which cancels for a large z."""
    far = z > FAR
    distance, near = jnp.where(far, z, FAR), jnp.where(far, 0, z)
    excess = mean_excess(distance)
    plain = log1p(-near * jnp.exp(log_mills_ratio(near)))
    return jnp.where(far, jnp.log(excess) - jnp.log(distance + excess), plain)
