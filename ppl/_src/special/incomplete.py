"""The logs of the incomplete gamma and beta ratios, at a fixed cost and with derivatives in every argument.

Close to an end of the support, the tail on that side is a power series. Elsewhere, the tail that leads away
from the mode is the density times an integral from 0 to infinity. In the right variable its integrand starts
at 1 and falls at a pace between exponential and Gaussian, so one rule of fixed nodes serves every shape.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln

from ppl._src.special import saddle
from ppl._src.special.elementary import polynomial
from ppl._src.special.logarithms import Pair, from_one_tail, log1p
from ppl._src.special.nodes import log_integral, of_one_type, with_forward_slopes

INF = math.inf


def _log_series(a: Any, x: Any, bx: Any, terms: int) -> Any:
    """The log of `sum_n a / (a + n) prod_{k <= n} (k x - bx) / k`."""
    add = lambda rest, n: ((x - bx / n) * (a / (a + n) + rest), None)
    return log1p(lax.scan(add, jnp.zeros_like(a + x + bx), np.arange(terms, 0, -1, dtype=a.dtype))[0])


def _log_shortfall(r: Any) -> Any:
    """r - log1p(r) for r >= 0."""
    near = r < 0.5
    small = jnp.where(near, r, 0)
    w = small / (2 + small)
    odd = polynomial(w * w, [2 / (2 * k + 3) for k in range(11 if r.dtype == jnp.float64 else 5)])
    return jnp.where(near, w * (small - w * w * odd), r - jnp.log1p(r))


@with_forward_slopes
def _gamma_by_series(a: Any, log_x: Any) -> Any:
    factorial = jnp.where(a < 1, saddle.log_rising(1.0, jnp.where(a < 1, a, 1)), gammaln(a + 1))
    terms = 18 if a.dtype == jnp.float64 else 11
    return a * log_x - factorial + _log_series(a, 0, jnp.exp(log_x), terms)


@with_forward_slopes
def _gamma_by_quadrature(a: Any, x: Any) -> Any:
    """The variable of integration is `x exp(-s)` below the mode, and `x (1 + s)` above it."""

    def log_integrand(s: Any) -> Any:
        below = (x - a) * s - x * saddle.exp_excess(-s)
        return jnp.where(x < a, below, (a - x - 1) * s - (a - 1) * _log_shortfall(s))

    density = sum(saddle.log_gamma_density(x, a))
    return density + (jnp.log(x) + log_integral(log_integrand, x - a, jnp.sqrt(x)))


@of_one_type
def gamma_tails(a: Any, x: Any, log_x: Any) -> Pair:
    """The log CDF and log survival of Gamma(a) at x.

    Only `log_x` is read below 1, so x may have underflowed; and only x above, where it may be infinite.
    """
    empty, whole, small = log_x == -INF, x == INF, x < 1
    series = _gamma_by_series(a, jnp.where(small & ~empty, log_x, -1))
    quadrature = _gamma_by_quadrature(a, jnp.where(small | whole, 1, x))
    lower, upper = from_one_tail(jnp.where(small, series, quadrature), small | (x < a))
    upper = jnp.where(empty, jnp.where(a == 1, -x, 0), upper)
    return jnp.where(empty, -INF, jnp.where(whole, 0, lower)), jnp.where(whole, -INF, upper)


@with_forward_slopes
def _beta_by_series(a: Any, b: Any, log_x: Any) -> Any:
    x, little = jnp.exp(log_x), jnp.where(a < 1, a, 1)
    precise = saddle.log_rising(1.0, little) - saddle.log_rising(b, little)
    constant = jnp.where(a < 1, precise, jnp.log(a) + saddle.log_beta(a, b))
    return a * log_x - constant + _log_series(a, x, b * x, jnp.finfo(a.dtype).nmant)


@with_forward_slopes
def _beta_by_quadrature(a: Any, b: Any, log_x: Any, log_y: Any) -> Any:
    """The lower tail, for an x below the mean. The variable of integration is `x exp(-s)`."""
    odds = jnp.exp(log_x - log_y)
    pull = (b - 1) * odds

    def log_integrand(s: Any) -> Any:
        excess = saddle.exp_excess(-s)
        return (pull - a) * s - pull * excess - (b - 1) * _log_shortfall(odds * (s - excess))

    integral = log_integral(log_integrand, a - b * odds, jnp.sqrt(b * odds) * jnp.sqrt(1 + odds))
    return saddle.log_beta_kernel(log_x, log_y, a, b) + (integral - log_y)


def _swapped(flags: Any, first: Any, second: Any) -> tuple[Any, Any]:
    return jnp.where(flags, second, first), jnp.where(flags, first, second)


@of_one_type
def beta_tails(a: Any, b: Any, log_x: Any, log_y: Any) -> Pair:
    """The log CDF and log survival of Beta(a, b), from the logs of x and y = 1 - x. Either may be zero."""
    mirrored = log_x > log_y
    (a, b), (log_x, log_y) = _swapped(mirrored, a, b), _swapped(mirrored, log_x, log_y)
    empty, small = log_x == -INF, log_x + jnp.log(b) < 0
    unused = functools.partial(jnp.where, small)
    series = _beta_by_series(a, jnp.where(small, b, 1), jnp.where(small & ~empty, log_x, -1))

    above = log_x - log_y > jnp.log(a) - jnp.log(b)
    logs = (unused(-math.log(2), log) for log in _swapped(above, log_x, log_y))
    quadrature = _beta_by_quadrature(*(unused(2, shape) for shape in _swapped(above, a, b)), *logs)
    lower, upper = from_one_tail(jnp.where(small, series, quadrature), small | ~above)
    upper = jnp.where(empty, jnp.where(a == 1, b * log_y, 0), upper)
    return _swapped(mirrored, jnp.where(empty, -INF, lower), upper)
