"""The gamma, beta and Poisson densities, in forms that do not cancel when a shape or a count is large.

Stirling's formula takes `a log a - a` out of `gammaln(a)`. Joined to the terms in x, that leaves a deviance,
which is small near the mode and is computed from the distance to it.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.special import quick
from ppl._src.special.elementary import polynomial
from ppl._src.special.logarithms import LOG_ROOT_2_PI, bounded_exp, log1p, times_log
from ppl._src.special.smooth import smooth

LARGE = 10  # from here on, Stirling's series reaches float64's precision
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _stirling_remainder(x: Any) -> Any:
    inverse = 1 / x
    return functools.reduce(lambda rest, c: c + rest * inverse * inverse, _STIRLING[::-1]) * inverse


def _shift(a: Any) -> int:
    """From here on, Stirling's series reaches the precision of a."""
    return LARGE if a.dtype == jnp.float64 else 3


@jax.custom_jvp
@jax.jit
@smooth
def log_gamma_peak(a: Any) -> Any:
    """a log a - a - gammaln(a), for a > 0. A small a is first raised by gamma(a + 1) = a gamma(a)."""
    shift, tiny = _shift(a), jnp.finfo(a.dtype).tiny
    is_small = a < shift
    raised, unit = jnp.where(is_small, a + shift, a), shift**shift / math.factorial(shift - 1)
    inverse = 1 / raised
    product = functools.reduce(lambda p, k: p * ((a + k) * inverse), range(1, shift), a * unit * inverse)
    rest = a * quick.log(jnp.maximum(a * inverse, tiny)) + (shift - math.log(unit))
    logs = quick.log(jnp.where(is_small, product, 1) * jnp.sqrt(raised))
    return logs + jnp.where(is_small, rest, 0) - LOG_ROOT_2_PI - _stirling_remainder(raised)


@jax.jit
@smooth
def peak_slope(a: Any) -> Any:
    """log a - digamma(a)."""
    shift, tiny = _shift(a), jnp.finfo(a.dtype).tiny
    is_small = a < shift
    inverse, small = 1 / jnp.where(is_small, a + shift, a), jnp.where(is_small, a, 1)
    series = polynomial(inverse * inverse, [(2 * k + 1) * c for k, c in enumerate(_STIRLING)])
    top, bottom = jnp.ones_like(a), small + 1  # of the sum of 1 / (a + k)
    for k in range(2, shift):
        top, bottom = top * (small + k) + bottom, bottom * (small + k)
    rest = quick.log(jnp.maximum(a * inverse, tiny)) + 1 / small + top / bottom
    return inverse * (0.5 + inverse * series) + jnp.where(is_small, rest, 0)


log_gamma_peak.defjvps(lambda change, _, a: change * peak_slope(a))


def _peaks(a: Any, b: Any) -> Any:
    return log_gamma_peak(a) + (log_gamma_peak(b) - log_gamma_peak(a + b))


@smooth
def _powers_of_means(a: Any, b: Any) -> Any:
    """The log of (a / (a + b)) ** a (b / (a + b)) ** b."""
    a, b = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return a * log_quotient(a, b, a - b) - (a + b) * quick.log1p(a / b)


def log_beta(a: Any, b: Any) -> Any:
    """log B(a, b).

    JAX's `betaln` is accurate only to 1e-8, and the plain sum cancels once an argument is large.
    """
    return _powers_of_means(a, b) - _peaks(a, b)


def log_rising(b: Any, a: Any) -> Any:
    """gammaln(b + a) - gammaln(b) for a <= 1, with an error in proportion to a."""
    excess = functools.reduce(lambda e, k: e + (1 + e) * (a / (b + k)), range(LARGE), jnp.zeros_like(a))
    shifted = b + LARGE
    u, v = 1 / shifted, 1 / (shifted + a)
    value, divided_difference = 0.0, 0.0  # of Stirling's remainder, as a polynomial at u and from u to v
    for coefficient in reversed([term for c in _STIRLING for term in (0.0, c)]):
        value, divided_difference = value * u + coefficient, divided_difference * v + value
    leading = (shifted - 0.5) * jnp.log1p(a * u) + a * (jnp.log(shifted + a) - 1)
    return leading - a * u * v * divided_difference - jnp.log1p(excess)


@jax.custom_jvp
@jax.jit
def log_quotient(x: Any, m: Any, difference: Any) -> Any:
    """log(x / m), which does not underflow, and near 0 takes its digits from the `difference` x - m."""
    q = x / m
    underflows = q < jnp.finfo(q.dtype).tiny
    lost = jnp.where(jnp.abs(q - 1) < 0.5, (difference / m - (q - 1)) * (2 - q), 0)
    return quick.log(jnp.where(underflows, x, q)) + jnp.where(underflows, -quick.log(m), lost)


log_quotient.defjvps(lambda dx, _, x, m, d: dx / x + 0 * m, lambda dm, _, x, m, d: 0 * x - dm / m, None)


@smooth
def exp_excess(u: Any) -> Any:
    """exp(u) - 1 - u."""
    terms = 13 if u.dtype == jnp.float64 else 7
    near = jnp.abs(u) < 0.4
    small = jnp.where(near, u, 0)
    series = small * small * polynomial(small, [1 / math.factorial(n + 2) for n in range(terms)])
    return jnp.where(near, series, bounded_exp(u) - 1 - u)


def _log_over_centre(x: Any, a: Any) -> Any:
    x, centre = jnp.where(x == 0, 1, x), jnp.where(a >= LARGE, a, 1)
    return log_quotient(x, centre, x - centre)


@jax.custom_jvp
@jax.jit
def _gamma_shape(x: Any, a: Any) -> Any:
    power = jnp.where(x == 0, times_log(a - 1, 0.0), (a - 1) * _log_over_centre(x, a))
    excess = jnp.where(x == 0, 1, x) - jnp.where(a >= LARGE, a, 1)  # as in the power; see `poisson_deviance`
    return power - jnp.where(a >= LARGE, excess, x)


# In closed form, since autodiff would store an array for each `where`. At x = 0 the power has no slope.
_gamma_shape.defjvps(
    lambda dx, _, x, a: dx * (jnp.where(x == 0, -1, a - 1 - x) / jnp.where(x == 0, 1, x)),
    lambda da, _, x, a: da * (_log_over_centre(x, a) + 1 / jnp.where(a >= LARGE, a, jnp.inf)),
)


def log_gamma_density(x: Any, a: Any) -> tuple[Any, Any]:
    """The gamma log density as two addends, of which the second does not depend on x."""
    power, shift = jnp.where(a >= LARGE, 1, a), jnp.where(a >= LARGE, 0, a)
    return _gamma_shape(x, a), log_gamma_peak(a) - power * jnp.log(a) + shift


def log_gamma_kernel(log_x: Any, a: Any) -> tuple[Any, Any]:
    """log(x ** a exp(-x) / gamma(a)), as addends like those of `log_gamma_density`."""
    is_large = a >= LARGE
    centre = jnp.where(is_large, a, 1)
    excess = exp_excess(log_x - jnp.log(centre))
    deviance = jnp.where(excess == math.inf, math.inf, a * jnp.where(excess == math.inf, 0, excess))
    shape = jnp.where(is_large, -deviance, a * log_x - bounded_exp(log_x))
    return shape, log_gamma_peak(a) - jnp.where(is_large, 0, a * (jnp.log(a) - 1))


def _both_large(a: Any, b: Any) -> Any:
    return (a >= LARGE) & (b >= LARGE)


def _logs_over_centres(x: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The logs of x and 1 - x, each over its mean if both shapes are large. The log of zero counts as 0."""
    is_large = _both_large(a, b)
    p, q = (jnp.where(is_large, shape / (a + b), 1) for shape in (a, b))
    offset = jnp.where(p < q, x - p, q - (1 - x))
    log_x = log_quotient(jnp.where(x == 0, 1, x), p, jnp.where(is_large, offset, x - 1))
    log_y = log_quotient(jnp.where(x == 1, 1, 1 - x), q, jnp.where(is_large, -offset, -x))
    return jnp.where(x == 0, 0, log_x), jnp.where(x == 1, 0, log_y)


@jax.custom_jvp
@jax.jit
def _beta_shape(x: Any, a: Any, b: Any) -> Any:
    log_x, log_y = _logs_over_centres(x, a, b)
    at_an_end = jnp.where(x == 0, times_log(a - 1, 0.0), jnp.where(x == 1, times_log(b - 1, 0.0), 0))
    return (a - 1) * log_x + (b - 1) * log_y + at_an_end


def _power_slope(x: Any, a: Any) -> Any:
    return jnp.where(x == 0, 0, a - 1) / jnp.where(x == 0, 1, x)


def _centre_slope(a: Any, b: Any) -> Any:
    return jnp.where(_both_large(a, b), 1 / a - 2 / (a + b), 0)


_beta_shape.defjvps(
    lambda dx, _, x, a, b: dx * (_power_slope(x, a) - _power_slope(1 - x, b)),
    lambda da, _, x, a, b: da * (_logs_over_centres(x, a, b)[0] + _centre_slope(a, b)),
    lambda db, _, x, a, b: db * (_logs_over_centres(x, a, b)[1] + _centre_slope(b, a)),
)


def log_beta_density(x: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """The beta log density, as addends like those of `log_gamma_density`."""
    is_large = _both_large(a, b)
    m, n = jnp.where(is_large, a, LARGE), jnp.where(is_large, b, LARGE)
    rest = jnp.where(is_large, jnp.log(m / n + n / m + 2), -_powers_of_means(a, b))
    return _beta_shape(x, a, b), _peaks(a, b) + rest


def _two_deviances(log_x: Any, log_y: Any, a: Any, b: Any) -> Any:
    return a * exp_excess(log_x + quick.log1p(b / a)) + b * exp_excess(log_y + quick.log1p(a / b))


def log_beta_kernel(log_x: Any, log_y: Any, a: Any, b: Any) -> Any:
    """log(x ** a y ** b / beta(a, b)), where x + y = 1 and neither is zero."""
    is_large = _both_large(a, b)
    m, n = jnp.where(is_large, a, LARGE), jnp.where(is_large, b, LARGE)
    plain = a * log_x + b * log_y - _powers_of_means(a, b)
    return _peaks(a, b) + jnp.where(is_large, -_two_deviances(log_x, log_y, m, n), plain)


def log_poisson_peak(count: Any) -> Any:
    """The log mass of a count at a rate that equals it."""
    large = jnp.maximum(count, LARGE)
    peak = -quick.log(large) / 2 - LOG_ROOT_2_PI - _stirling_remainder(large)
    for k in range(LARGE):
        peak = jnp.where(count == k, math.log(k**k / math.factorial(k) / math.exp(k)), peak)
    return peak


def poisson_deviance(count: Any, rate: Any) -> Any:
    """How far the log mass falls short of `log_poisson_peak`."""
    is_edge = (rate == 0) | (rate == math.inf)
    inner, centre = jnp.where(is_edge, 1, rate), jnp.maximum(count, 1)
    # Both terms read this one difference. The compiler may round a second one otherwise, by fusing a product.
    excess = inner - centre
    deviance = excess - count * log_quotient(inner, centre, excess)
    return jnp.where(count == 0, rate, jnp.where(is_edge, math.inf, deviance))


def poisson_deviance_of_log(count: Any, log_rate: Any) -> Any:
    u = log_rate - jnp.log(jnp.maximum(count, 1))
    excess = jnp.where(jnp.isinf(u), math.inf, exp_excess(jnp.where(jnp.isinf(u), 0, u)))
    return jnp.where(count == 0, bounded_exp(u), jnp.maximum(count, 1) * excess)


def log_binomial_mass(successes: Any, failures: Any, log_p: Any, log_q: Any) -> Any:
    """The binomial log mass, for at least one success and one failure."""
    peak = log_poisson_peak(successes) + (log_poisson_peak(failures) - log_poisson_peak(successes + failures))
    return peak - _two_deviances(log_p, log_q, successes, failures)


@jax.custom_jvp
@jax.jit
def log_waiting_mass(successes: Any, failures: Any, log_p: Any, log_q: Any) -> Any:
    """The negative binomial log mass of at least one success, before a positive number of failures."""
    peak = log_poisson_peak(successes) + (log_gamma_peak(failures) - log_gamma_peak(successes + failures))
    # Below this, the failures' deviance is all but that of none, and the ratio of counts could overflow.
    failures = jnp.maximum(failures, successes * (4 * jnp.finfo(log_q.dtype).tiny))
    return peak - _two_deviances(log_p, log_q, successes, failures)


def _waiting_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """In closed form, since autodiff would store an array for each step. The two chances add up to 1."""
    (successes, failures, log_p, log_q), (_, more, up, down) = primals, tangents
    change = (successes * jnp.exp(log_q) - failures * jnp.exp(log_p)) * (up - down)
    slope = peak_slope(failures) - peak_slope(successes + failures)
    return log_waiting_mass(*primals), change + more * (slope + (log_q + quick.log1p(successes / failures)))


log_waiting_mass.defjvp(_waiting_jvp)


@smooth
def deviance(observed: Any, expected: Any, excess: Any) -> Any:
    """o log(o / e) - (o - e) for positive o and e. Near 0 it takes its digits from the `excess` e - o."""
    is_near = jnp.abs(excess) < observed / 4
    near = observed * exp_excess(log1p(jnp.where(is_near, excess, 0) / observed))
    return jnp.where(is_near, near, excess - observed * log_quotient(expected, observed, excess))
