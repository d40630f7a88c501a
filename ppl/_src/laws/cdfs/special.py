"""Log CDFs and log survival functions that rest on the incomplete gamma and beta ratios, or the normal's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from ppl._src.laws.cdfs.building import INF, on_positives, piecewise, symmetric
from ppl._src.laws.law import between, safe_log
from ppl._src.special.incomplete import beta_tails, gamma_tails
from ppl._src.special.logarithms import (
    LOG_2,
    Pair,
    bounded_exp,
    from_one_tail,
    from_smaller,
    log1p,
    log_complement,
    log_sigmoids,
)
from ppl._src.special.normal import (
    log_mills_ratio,
    log_mills_slope,
    log_normal,
    log_normal_beyond,
    log_normal_cdf,
)
from ppl._src.special.saddle import log_beta
from ppl._src.special.smooth import smooth


def _mean_over(function: Callable[[Any], Any], width: Any) -> Any:
    """The mean from 0 to `width` of a function that varies little. It sees the nodes on a first axis."""
    nodes, weights = (v.reshape(-1, *[1] * width.ndim) for v in np.polynomial.legendre.leggauss(8))
    values = function(width[None] * ((nodes + 1) / 2).astype(width.dtype))
    return (values * (weights / 2).astype(width.dtype)).sum(0)


@smooth
def log_normal_mass(low: Any, high: Any) -> Any:
    """log(ndtr(high) - ndtr(low)): in the nearer tail, or by quadrature where the two would cancel."""
    # An end that is a constant infinity settles these tests, and the simplifier then keeps just one tail.
    is_open, mirrored = jnp.isinf(low) | jnp.isinf(high), (low > 0) | (high == INF)
    low, high = jnp.where(mirrored, -high, low), jnp.where(mirrored, -low, high)
    narrow = ~is_open & (high - low < 0.5 / jnp.maximum(1, -low))

    start, width = jnp.where(narrow, low, 0), jnp.where(narrow, high - low, 1)
    rule = np.transpose(np.polynomial.legendre.leggauss(2 + jnp.finfo(width.dtype).bits // 16)).tolist()
    steps = ((width * ((node + 1) / 2), weight / 2) for node, weight in rule)  # apart, so that they fuse
    mean = sum(weight * jnp.exp(-step * (start + step / 2)) for step, weight in steps)
    by_quadrature = log_normal(start) + jnp.log(width * mean)

    upper = jnp.where(jnp.isinf(high), 0, log_normal_cdf(jnp.where(narrow | jnp.isinf(high), 0, high)))
    lower = log_normal_cdf(jnp.where(narrow | is_open, -1, low))
    share = log_complement(jnp.where(is_open | (upper == -INF), -INF, lower - upper))
    return jnp.where(narrow, by_quadrature, upper + jnp.where(is_open, 0, share))


def _truncated_normal(x: Any, low: Any, high: Any) -> Pair:
    whole = log_normal_mass(low, high)
    return from_smaller(log_normal_mass(low, x) - whole, log_normal_mass(x, high) - whole)


def log_mills_difference(z: Any, width: Any) -> Any:
    """log(R(z) - R(z + width)) for Mills's ratio R: from its slope, where the two would cancel."""
    z, width = jnp.broadcast_arrays(z, width)
    first, second, narrow = log_mills_ratio(z), log_mills_ratio(z + width), width < jnp.maximum(z, 1) / 2
    start, width = jnp.where(narrow, z, 0), jnp.where(narrow, width, 1)
    slope = log_mills_slope(start)
    mean_slope = _mean_over(lambda steps: jnp.exp(log_mills_slope(start[None] + steps) - slope[None]), width)
    by_quadrature = slope + jnp.log(width) + jnp.log(mean_slope)
    return jnp.where(narrow, by_quadrature, first + log_complement(jnp.where(narrow, -1, second - first)))


def _wald(x: Any, mean: Any) -> Pair:
    """Wald's log CDF and log survival.

    With Mills's ratio R, the two probabilities are the normal density at z times R(-z) + R(w) and R(z) -
    R(w).
    """
    root = jnp.sqrt(x)
    z, w = (x - mean) / root / mean, root / mean + 1 / root
    is_lower, overflows = z < -0.7, jnp.abs(z) > math.sqrt(jnp.finfo(z.dtype).max)
    z, w, width = (jnp.where(overflows, 1, v) for v in (z, w, 2 / root))
    first, second = log_mills_ratio(jnp.where(is_lower, -z, z)), log_mills_ratio(w)
    difference = log_mills_difference(jnp.where(is_lower, 0, z), width)
    log_tail = log_normal(z) + jnp.where(is_lower, first + log1p(jnp.exp(second - first)), difference)
    return from_one_tail(jnp.where(overflows, -INF, log_tail), is_lower)


def _of_log_odds(a: Any, b: Any, log_odds: Any) -> Pair:
    return beta_tails(a, b, *log_sigmoids(log_odds))


def _student_beyond(t: Any, df: Any) -> Any:
    """log P(T > t) for Student's T.

    Near zero it is a Taylor series, since the way through log(t) has no slope there.
    """
    is_normal = df == INF
    df = jnp.where(is_normal, 1, df)
    central = t < float(jnp.finfo(t.dtype).eps) ** 0.25 * jnp.sqrt(jnp.minimum(df, 1))
    near, far = jnp.where(central, t, 0), jnp.where(central, 1, t)
    peak = jnp.exp(-log_beta(df / 2, jnp.full_like(df, 0.5)) - jnp.log(df) / 2)
    taylor = log1p(-2 * peak * near * (1 - (1 + 1 / df) * near * near / 6))
    both_sides = jnp.where(central, taylor, _of_log_odds(df / 2, 0.5, jnp.log(df) - 2 * jnp.log(far))[0])
    return jnp.where(is_normal, log_normal_beyond(jnp.where(is_normal, t, 0)), both_sides - LOG_2)


def _generalized_normal_beyond(t: Any, p: Any) -> Any:
    log_power = p * jnp.log(jnp.where(t == 0, 1, t))
    at_zero = log1p(-jnp.where(t == 0, t, 0) * jnp.exp(-gammaln(1 + 1 / p)))
    return jnp.where(t == 0, at_zero, gamma_tails(1 / p, bounded_exp(log_power), log_power)[1]) - LOG_2


def _maxwell(x: Any) -> Pair:
    return gamma_tails(1.5, x * (x / 2), 2 * safe_log(x) - LOG_2)


def _two_sided_maxwell(x: Any, loc: Any, scale: Any) -> Pair:
    return from_one_tail(_maxwell(jnp.abs((x - loc) / scale))[1] - LOG_2, x < loc)


GAMMA = on_positives(lambda x, a: gamma_tails(a, x, jnp.log(x)))
LOG_GAMMA = piecewise(lambda x, a: gamma_tails(a, bounded_exp(x), x))
CHI_SQUARE = on_positives(lambda x, df: gamma_tails(df / 2, x / 2, jnp.log(x) - LOG_2))
MAXWELL = on_positives(_maxwell)
TWO_SIDED_MAXWELL = piecewise(_two_sided_maxwell)
GENERALIZED_NORMAL = symmetric(_generalized_normal_beyond)
BETA = piecewise(lambda x, a, b: beta_tails(a, b, jnp.log(x), log1p(-x)), lambda x, *p: (x <= 0, x >= 1))
FISHER = on_positives(lambda x, m, n: _of_log_odds(m / 2, n / 2, jnp.log(x) + jnp.log(m / n)))
STUDENT = symmetric(_student_beyond)
HALF_STUDENT = on_positives(lambda t, df: _of_log_odds(0.5, df / 2, 2 * jnp.log(t) - jnp.log(df)))
WALD = on_positives(_wald)
TRUNCATED_NORMAL = piecewise(
    _truncated_normal, lambda x, low, high: (x <= low, x >= high), lambda *p: between(0, 1).point(None, *p)
)
