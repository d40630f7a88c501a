"""Laws of one real number."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln

from ppl._src.analysis.ranges import UNIT
from ppl._src.inversion.rules.trigonometric import log_one_plus_square
from ppl._src.laws.cdfs import elementary, special
from ppl._src.laws.law import Law, Support, between, positive, safe_log
from ppl._src.special.logarithms import (
    LOG_2,
    LOG_ROOT_2_PI,
    bounded_exp,
    log_sigmoids,
    times_log,
)
from ppl._src.special.saddle import (
    log_beta,
    log_beta_density,
    log_beta_kernel,
    log_gamma_density,
    log_gamma_kernel,
)

_LOG_PI = math.log(math.pi)


def _not_positive(*parameters: Any) -> Any:
    first, *rest = parameters
    return (first <= 0) | _not_positive(*rest) if rest else first <= 0


def _normal(x: Any) -> tuple[Any, ...]:
    return -0.5 * jnp.square(x), -LOG_ROOT_2_PI


def _student(x: Any, df: Any) -> tuple[Any, ...]:
    is_normal = df == math.inf
    df = jnp.where(is_normal, 1, df)
    overflows = (df < 1) & (jnp.abs(x) > math.sqrt(jnp.finfo(x.dtype).max))  # or x / sqrt(df) might
    log_ratio = log_one_plus_square(x / jnp.where(overflows, 1, jnp.sqrt(df))) - jnp.where(
        overflows, jnp.log(df), 0
    )
    shape = -(df + 1) / 2 * log_ratio
    constant = -log_beta(df / 2, jnp.full_like(df, 0.5)) - jnp.log(df) / 2
    return jnp.where(is_normal, -0.5 * jnp.square(x), shape), jnp.where(is_normal, -LOG_ROOT_2_PI, constant)


def _gamma(x: Any, a: Any) -> tuple[Any, ...]:
    shape, constant = log_gamma_density(x, jnp.where(a == 0, 1, a))
    return jnp.where(a == 0, jnp.where(x > 0, -jnp.inf, 0), shape), jnp.where(a == 0, 0, constant)


def _fisher(x: Any, m: Any, n: Any) -> Any:
    log_x = jnp.log(jnp.where(x == 0, 1, x))
    log_odds = log_x + jnp.log(m / n)
    log_share, log_rest = log_sigmoids(log_odds)
    inside = log_beta_kernel(log_share, log_rest, m / 2, n / 2) - log_x
    return jnp.where(x == 0, times_log(m / 2 - 1, 0.0) - (1 + 2 / n) * x, inside)


def _triangular(x: Any, left: Any, mode: Any, right: Any) -> tuple[Any, ...]:
    rising, peak = x < mode, x == mode
    run = jnp.where(peak, 1, jnp.where(rising, mode - left, right - mode))
    rise = jnp.where(peak, 1, jnp.where(rising, x - left, right - x))
    return safe_log(rise / run), LOG_2 - jnp.log(right - left)


def _two_sided_maxwell(x: Any, loc: Any, scale: Any) -> tuple[Any, ...]:
    z = (x - loc) / scale
    return 2 * safe_log(jnp.abs(z)) - 0.5 * jnp.square(z), -LOG_ROOT_2_PI - jnp.log(jnp.abs(scale))


def abs_power(x: Any, p: Any) -> Any:
    """|x| ** p, with finite slopes at zero and where it overflows."""
    power = lax.stop_gradient(jnp.abs(x) ** p)
    is_edge = (x == 0) | (power == math.inf)
    power += jnp.square(jnp.where((x == 0) & (p == 2), x, 0))  # the one power with a finite curvature there
    return jnp.where(is_edge, power, jnp.abs(jnp.where(is_edge, 1, x)) ** p)


_always = lambda *p: True
_UNIT_INTERVAL = Support(
    lambda x, a, b: (x < 0) | (x > 1) | ((x == 0) & (a > 1)) | ((x == 1) & (b > 1)), bounds=lambda *p: UNIT
)

NORMAL = Law("normal", _normal, log_tails=elementary.NORMAL)
CAUCHY = Law("cauchy", lambda x: (-log_one_plus_square(x), -_LOG_PI), log_tails=elementary.CAUCHY)
LAPLACE = Law("laplace", lambda x: (-jnp.abs(x), -LOG_2), log_tails=elementary.LAPLACE)
LOGISTIC = Law("logistic", lambda x: jnp.add(*log_sigmoids(x)), log_tails=elementary.LOGISTIC)
GUMBEL = Law("gumbel", lambda x: -x - bounded_exp(-x), log_tails=elementary.GUMBEL)
STUDENT = Law("t", _student, invalid=_not_positive, log_tails=special.STUDENT)
LOG_GAMMA = Law("loggamma", log_gamma_kernel, invalid=_not_positive, log_tails=special.LOG_GAMMA)
GENERALIZED_NORMAL = Law(
    "generalized_normal",
    lambda x, p: (-abs_power(x, p), -LOG_2 - gammaln(1 + 1 / p)),
    invalid=_not_positive,
    log_tails=special.GENERALIZED_NORMAL,
)
TWO_SIDED_MAXWELL = Law(
    "double_sided_maxwell",
    _two_sided_maxwell,
    invalid=lambda loc, scale: scale == 0,
    log_tails=special.TWO_SIDED_MAXWELL,
)

EXPONENTIAL = Law("exponential", lambda x: -x, positive(), log_tails=elementary.EXPONENTIAL)
GAMMA = Law(
    "gamma",
    _gamma,
    positive(lambda a: a > 1),
    lambda a: a < 0,
    log_tails=special.GAMMA,
    collapses=lambda a: a == 0,
)
CHI_SQUARE = Law(
    "chisquare",
    lambda x, df: (*_gamma(x / 2, df / 2), jnp.where(df == 0, 0, -LOG_2)),
    positive(lambda df: df > 2),
    lambda df: df < 0,
    log_tails=special.CHI_SQUARE,
    collapses=lambda df: df == 0,
)
FISHER = Law("f", _fisher, positive(lambda m, n: m > 2), _not_positive, log_tails=special.FISHER)
MAXWELL = Law(
    "maxwell", lambda x: (2 * jnp.log(x), *_normal(x), LOG_2), positive(_always), log_tails=special.MAXWELL
)
WALD = Law(
    "wald",
    lambda x, mean: (-1.5 * jnp.log(x) - (x / mean - 1) * ((x / mean - 1) / x) / 2, -LOG_ROOT_2_PI),
    positive(_always),
    _not_positive,
    log_tails=special.WALD,
)

BETA = Law("beta", log_beta_density, _UNIT_INTERVAL, _not_positive, log_tails=special.BETA)
UNIFORM = Law(
    "uniform",
    lambda x, low, high: -jnp.log(high - low),
    between(0, 1),
    lambda low, high: (low >= high) | jnp.isinf(high - low),
    log_tails=elementary.UNIFORM,
)
FLAT = Law("flat", lambda x, low, high: jnp.zeros_like(x), between(0, 1), lambda low, high: low >= high)
TRUNCATED_NORMAL = Law(
    "truncated_normal",
    lambda x, low, high: (*_normal(x), -special.log_normal_mass(low, high)),
    between(0, 1),
    lambda low, high: low >= high,
    log_tails=special.TRUNCATED_NORMAL,
)
TRIANGULAR = Law(
    "triangular",
    _triangular,
    between(0, 2),
    lambda left, mode, right: (mode < left) | (right < mode) | (left == right),
    log_tails=elementary.TRIANGULAR,
)
