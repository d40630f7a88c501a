"""Log CDFs and log survival functions that have a closed form."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import erf

from ppl._src.laws.cdfs.building import Function, on_positives, piecewise, symmetric
from ppl._src.laws.law import ODD_FRACTION, LogTails, safe_log
from ppl._src.special.curves import log_cauchy_beyond
from ppl._src.special.logarithms import (
    LOG_2,
    Pair,
    bounded_exp,
    from_one_tail,
    from_smaller,
    log1p,
    log_complement,
    log_sigmoid,
    log_sigmoids,
)
from ppl._src.special.normal import log_normal_beyond, normal_distance

_FAR = 20  # beyond this, the square of exp(-x) is lost to rounding


def _cauchy_distance(log_tail: Any) -> Any:
    far, central = log_tail < -_FAR, log_tail > -2 * LOG_2
    between = 1 / jnp.tan(math.pi * jnp.exp(jnp.where(far, -1, log_tail)))
    near = jnp.tan(-math.pi / 2 * jnp.expm1(jnp.where(central, log_tail, -1) + LOG_2))
    return jnp.where(far, bounded_exp(-log_tail - math.log(math.pi)), jnp.where(central, near, between))


def _gumbel(x: Any) -> Pair:
    lower = -bounded_exp(-x)
    return lower, jnp.where(x > _FAR, lower / 2 - x, log_complement(jnp.where(x > _FAR, -1, lower)))


def _gumbel_quantile(lower: Any, upper: Any) -> Any:
    far = upper < -_FAR
    return jnp.where(far, -upper - jnp.exp(upper) / 2, -jnp.log(-jnp.where(far, -1, lower)))


def _uniform(x: Any, low: Any, high: Any) -> Pair:
    is_lower = x - low < high - x
    near = jnp.where(is_lower, x - low, high - x)
    far, rest = jnp.log(near) - jnp.log(high - low), log1p(-near / (high - low))
    return jnp.where(is_lower, far, rest), jnp.where(is_lower, rest, far)


def _uniform_quantile(lower: Any, upper: Any, low: Any, high: Any) -> Any:
    return jnp.where(lower < upper, low + jnp.exp(lower) * (high - low), high - jnp.exp(upper) * (high - low))


def _triangular(x: Any, left: Any, mode: Any, right: Any) -> Pair:
    """The corner that x cuts off is a triangle, and the rest is summed from positive parts."""
    rising = x < mode
    towards = lambda a, b: jnp.where(rising, a, b)
    run, side, width = towards(x - left, right - x), towards(mode - left, right - mode), right - left
    corner = 2 * jnp.log(run) - jnp.log(side) - jnp.log(width)
    rest = jnp.log(
        (towards(right - mode, mode - left) + towards(mode - x, x - mode) * (1 + run / side)) / width
    )
    return from_one_tail(jnp.where(corner < rest, corner, rest), rising == (corner < rest))


def _folded(central: Function, log_beyond: Function) -> LogTails:
    """The law of |x|, where `central(t)` gives its CDF."""
    return on_positives(lambda t: from_smaller(safe_log(central(t)), log_beyond(t) + LOG_2))


def _between(inside: Any, inverse: Any = None) -> LogTails:
    """The `LogTails` of a law whose support runs from its first parameter to its last."""
    point = lambda *p: p[0] + ODD_FRACTION * (p[-1] - p[0])
    return piecewise(inside, lambda x, *p: (x <= p[0], x >= p[-1]), point, inverse)


NORMAL = symmetric(log_normal_beyond, normal_distance)
CAUCHY = symmetric(log_cauchy_beyond, _cauchy_distance)
LAPLACE = symmetric(lambda t: -t - LOG_2, lambda log_tail: -log_tail - LOG_2)
LOGISTIC = LogTails(log_sigmoid, lambda x: log_sigmoids(x)[1], lambda lower, upper: lower - upper)
GUMBEL = piecewise(_gumbel, inverse=_gumbel_quantile)
EXPONENTIAL = LogTails(
    lambda x: log_complement(-x), lambda x: jnp.where(x < 0, 0, -x), lambda lower, upper: -upper
)
UNIFORM = _between(_uniform, _uniform_quantile)
TRIANGULAR = _between(_triangular)
HALF_NORMAL = _folded(lambda t: erf(t / math.sqrt(2)), log_normal_beyond)
HALF_CAUCHY = _folded(lambda t: jnp.arctan(t) * (2 / math.pi), log_cauchy_beyond)
