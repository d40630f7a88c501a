"""Laws of one real number."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import nn
from jax.scipy.special import gammaln

from ppl._src.analysis.ranges import UNIT
from ppl._src.density.law import Law, Support, between, positive, safe_log
from ppl._src.density.laws.tails import elementary
from ppl._src.inversion.rules.arithmetic import LOG_2
from ppl._src.inversion.rules.formula import times_log
from ppl._src.inversion.rules.normal_tail import LOG_ROOT_2_PI, log_normal, log_normal_cdf
from ppl._src.inversion.rules.trigonometric import log_one_plus_square

_LOG_PI = math.log(math.pi)


def _not_positive(*parameters: Any) -> Any:
    first, *rest = parameters
    return (first <= 0) | _not_positive(*rest) if rest else first <= 0


def _normal(x: Any) -> tuple[Any, ...]:
    return -0.5 * jnp.square(x), -LOG_ROOT_2_PI


def _log_normal_mass(low: Any, high: Any) -> Any:
    """log(ndtr(high) - ndtr(low)): in the nearer tail, or by quadrature where the two would cancel."""
    mirrored = low > 0
    low, high = jnp.where(mirrored, -high, low), jnp.where(mirrored, -low, high)
    narrow = high - low < 0.5 / jnp.maximum(1, -low)

    start, width = jnp.where(narrow, low, 0), jnp.where(narrow, high - low, 1)
    nodes, weights = np.polynomial.legendre.leggauss(8)
    steps = width[..., None] * ((nodes + 1) / 2).astype(width.dtype)
    mean = (jnp.exp(-steps * (start[..., None] + steps / 2)) * (weights / 2).astype(width.dtype)).sum(-1)
    by_quadrature = log_normal(start) + jnp.log(width * mean)

    ends = jnp.stack([jnp.where(narrow, -1, low), jnp.where(narrow, 0, high)])
    lower, upper = jnp.where(jnp.isinf(ends), 0, log_normal_cdf(jnp.where(jnp.isinf(ends), 0, ends)))
    by_cdf = upper + jnp.log(-jnp.expm1(jnp.where(jnp.isinf(low), -1e4, lower - upper)))
    return jnp.where(narrow, by_quadrature, by_cdf)


def _beta(x: Any, a: Any, b: Any) -> tuple[Any, ...]:
    at_one = (b == 1) & (x == 1)
    return times_log(a - 1, x) + (b - 1) * jnp.log1p(-jnp.where(at_one, 0, x)), -log_beta(a, b)


def _stirling_remainder(x: Any) -> Any:
    """What Stirling's formula leaves of gammaln(x), for x >= 10."""
    coefficients = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
    inverse = 1 / x
    return functools.reduce(lambda rest, c: c + rest * inverse * inverse, coefficients) * inverse


def log_beta(a: Any, b: Any) -> Any:
    """JAX's `betaln` is accurate only to 1e-8, and the plain sum cancels once an argument is large."""
    a, b = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    is_large = b >= 10
    small, large = jnp.where(is_large, 1, b), jnp.where(is_large, b, 10)
    stirling = a - (large - 0.5) * jnp.log1p(a / large) - a * jnp.log(a + large)
    stirling += _stirling_remainder(large) - _stirling_remainder(a + large)
    return gammaln(a) + jnp.where(is_large, stirling, gammaln(small) - gammaln(a + small))


def _student(x: Any, df: Any) -> tuple[Any, ...]:
    is_normal = df == math.inf
    df = jnp.where(is_normal, 1, df)
    shape = -(df + 1) / 2 * log_one_plus_square(x / jnp.sqrt(df))
    constant = -log_beta(df / 2, jnp.full_like(df, 0.5)) - jnp.log(df) / 2
    return jnp.where(is_normal, -0.5 * jnp.square(x), shape), jnp.where(is_normal, -LOG_ROOT_2_PI, constant)


def _fisher(x: Any, m: Any, n: Any) -> tuple[Any, ...]:
    shape = times_log(m / 2 - 1, x) - (m + n) / 2 * jnp.log1p(m / n * x)
    return shape, m / 2 * jnp.log(m / n) - log_beta(m / 2, n / 2)


def _gamma(x: Any, a: Any) -> tuple[Any, ...]:
    return times_log(a - 1, x) - x, -gammaln(a)


def _triangular(x: Any, left: Any, mode: Any, right: Any) -> tuple[Any, ...]:
    rising, peak = x < mode, x == mode
    run = jnp.where(peak, 1, jnp.where(rising, mode - left, right - mode))
    rise = jnp.where(peak, 1, jnp.where(rising, x - left, right - x))
    return safe_log(rise / run), LOG_2 - jnp.log(right - left)


def _two_sided_maxwell(x: Any, loc: Any, scale: Any) -> tuple[Any, ...]:
    z = (x - loc) / scale
    return 2 * safe_log(jnp.abs(z)) - 0.5 * jnp.square(z), -LOG_ROOT_2_PI - jnp.log(jnp.abs(scale))


def abs_power(x: Any, p: Any) -> Any:
    """|x| ** p, with finite slopes at zero."""
    return jnp.where(x == 0, 0, jnp.abs(jnp.where(x == 0, 1, x)) ** p)


_always = lambda *p: True
_UNIT_INTERVAL = Support(
    lambda x, a, b: (x < 0) | (x > 1) | ((x == 0) & (a > 1)) | ((x == 1) & (b > 1)), bounds=lambda *p: UNIT
)

NORMAL = Law("normal", _normal, tails=elementary.NORMAL)
CAUCHY = Law("cauchy", lambda x: (-log_one_plus_square(x), -_LOG_PI), tails=elementary.CAUCHY)
LAPLACE = Law("laplace", lambda x: (-jnp.abs(x), -LOG_2), tails=elementary.LAPLACE)
LOGISTIC = Law("logistic", lambda x: -nn.softplus(x) - nn.softplus(-x), tails=elementary.LOGISTIC)
GUMBEL = Law("gumbel", lambda x: -x - jnp.exp(-x), tails=elementary.GUMBEL)
STUDENT = Law("t", _student, invalid=_not_positive)
LOG_GAMMA = Law("loggamma", lambda x, a: (a * x - jnp.exp(x), -gammaln(a)), invalid=_not_positive)
GENERALIZED_NORMAL = Law(
    "generalized_normal", lambda x, p: (-abs_power(x, p), -LOG_2 - gammaln(1 + 1 / p)), invalid=_not_positive
)
TWO_SIDED_MAXWELL = Law("double_sided_maxwell", _two_sided_maxwell, invalid=lambda loc, scale: scale == 0)

EXPONENTIAL = Law("exponential", lambda x: -x, positive(), tails=elementary.EXPONENTIAL)
GAMMA = Law("gamma", _gamma, positive(lambda a: a > 1), _not_positive)
CHI_SQUARE = Law(
    "chisquare", lambda x, df: (*_gamma(x / 2, df / 2), -LOG_2), positive(lambda df: df > 2), _not_positive
)
FISHER = Law("f", _fisher, positive(lambda m, n: m > 2), _not_positive)
MAXWELL = Law("maxwell", lambda x: (2 * jnp.log(x), *_normal(x), LOG_2), positive(_always))
WALD = Law(
    "wald",
    lambda x, mean: (-1.5 * jnp.log(x) - (x / mean - 1) * ((x / mean - 1) / x) / 2, -LOG_ROOT_2_PI),
    positive(_always),
    _not_positive,
)

BETA = Law("beta", _beta, _UNIT_INTERVAL, _not_positive)
UNIFORM = Law(
    "uniform",
    lambda x, low, high: -jnp.log(high - low),
    between(0, 1),
    lambda low, high: (low >= high) | jnp.isinf(high - low),
    tails=elementary.UNIFORM,
)
TRUNCATED_NORMAL = Law(
    "truncated_normal",
    lambda x, low, high: (*_normal(x), -_log_normal_mass(low, high)),
    between(0, 1),
    lambda low, high: low >= high,
)
TRIANGULAR = Law(
    "triangular",
    _triangular,
    between(0, 2),
    lambda left, mode, right: (mode < left) | (right < mode) | (left == right),
    tails=elementary.TRIANGULAR,
)
