"""Laws of a vector whose elements are not independent."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import lax, nn
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from ppl._src.analysis.ranges import UNIT, Interval
from ppl._src.laws.continuous import abs_power
from ppl._src.laws.law import Law, Link, Support, Via, nearest_integer
from ppl._src.special.logarithms import LOG_ROOT_2_PI, log1p
from ppl._src.special.saddle import (
    exp_excess,
    log_gamma_density,
    log_poisson_peak,
    poisson_deviance,
)


def _multivariate_normal(x: Any, mean: Any, covariance: Any) -> tuple[Any, ...]:
    size, factor = x.shape[-1], jnp.linalg.cholesky(covariance)
    # The vectors that share a factor are solved for together.
    z = jnp.vectorize(lambda lower, v: solve_triangular(lower, v, lower=True), signature="(n,n),(n)->(n)")(
        factor, x - mean
    )
    pivots, variances = (jnp.diagonal(matrix, 0, -2, -1) for matrix in (factor, covariance))
    singular = (jnp.square(pivots) <= 2 * size * jnp.finfo(x.dtype).eps * variances).any(-1)
    constant = jnp.where(singular, jnp.nan, -jnp.log(pivots).sum(-1) - size * LOG_ROOT_2_PI)
    return -0.5 * jnp.square(z).sum(-1), constant


def off_simplex(x: Any) -> Any:
    """Whether x lies off the simplex. The tolerance admits proportions that were once stored in float32."""
    tolerance = max(1e-6, 8 * math.sqrt(x.shape[-1]) * float(jnp.finfo(x.dtype).eps))
    return (x < 0).any(-1) | (jnp.abs(x.sum(-1) - 1) > tolerance)


def _dirichlet(x: Any, alpha: Any) -> tuple[Any, ...]:
    """As the density of independent gammas given their total, since theirs does not cancel."""
    total = alpha.sum(-1)
    scale = lax.stop_gradient(jnp.maximum(total, 1))
    shapes, peaks = log_gamma_density(scale[..., None] * x, alpha)
    across = scale * (x - lax.stop_gradient(x)).sum(-1)  # the slope off the simplex is that of the powers
    constant = peaks.sum(-1) + (x.shape[-1] - 1) * jnp.log(scale) - sum(log_gamma_density(scale, total))
    return shapes.sum(-1) + across, constant


def _multinomial(x: Any, n: Any, p: Any) -> tuple[Any, ...]:
    """The multinomial log mass, as that of independent Poisson counts given their sum."""
    n = jnp.floor(n)
    rates = (
        jnp.broadcast_to(p / p.sum(-1, keepdims=True), x.shape) * jnp.broadcast_to(n, x.shape[:-1])[..., None]
    )
    return (log_poisson_peak(x) - poisson_deviance(x, rates)).sum(-1), -log_poisson_peak(n)


def log_multinomial(x: Any, n: Any, logs: Any) -> Any:
    """The same from the logs of the chances. Each count is taken as a share, lest a large log be rounded."""
    n = jnp.floor(n)
    count, total = jnp.maximum(x, 1), jnp.maximum(n, 1)[..., None]
    is_empty = logs == -jnp.inf
    share = jnp.where(2 * x > total, log1p(jnp.maximum((x - total) / total, -0.5)), jnp.log(count / total))
    excess = count * exp_excess(jnp.where(is_empty, 0, logs) - share)
    deviances = jnp.where(x == 0, n[..., None] * jnp.exp(logs), jnp.where(is_empty, jnp.inf, excess))
    return (log_poisson_peak(x) - deviances).sum(-1) - log_poisson_peak(n)


def _ball(x: Any, p: Any) -> Any:
    size = x.shape[-1]
    return gammaln(1 + size / p) - size * (math.log(2) + gammaln(1 + 1 / p))


MULTIVARIATE_NORMAL = Law("multivariate_normal", _multivariate_normal, event_rank=1, parameter_ranks=[1, 2])
DIRICHLET = Law(
    "dirichlet",
    _dirichlet,
    Support(
        lambda x, alpha: off_simplex(x) | ((x == 0) & (alpha > 1)).any(-1),
        lambda x, alpha: 1 / x.shape[-1],
        lambda alpha: UNIT,
        manifold=True,
    ),
    lambda alpha: (alpha <= 0).any(-1),
    event_rank=1,
)
_MULTINOMIAL = Law(
    "multinomial",
    _multinomial,
    Support(
        lambda x, n, p: (x < 0).any(-1) | (jnp.abs(x.sum(-1) - jnp.floor(n)) > 0),
        lambda x, n, p: jnp.floor(n)[..., None] * (jnp.arange(x.shape[-1]) == 0),
        lambda n, p: Interval(0, n.high, True),
        nearest_integer,
    ),
    lambda n, p: (n < 0) | (p < 0).any(-1),
    event_rank=1,
    parameter_ranks=[0, 1],
)
_OF_LOGS = dataclasses.replace(
    _MULTINOMIAL,
    log_density=lambda x, n, logs: log_multinomial(x, n, nn.log_softmax(logs)),
    invalid=lambda n, _: n < 0,
)
MULTINOMIAL = dataclasses.replace(_MULTINOMIAL, links=[Link(Via.LOG, _OF_LOGS)])
BALL = Law(
    "ball",
    _ball,
    Support(
        lambda x, p: abs_power(x, p).sum(-1) > 1,
        lambda x, p: (2.0 * x.shape[-1]) ** (-1 / p),
        lambda p: Interval(-1, 1),
    ),
    lambda p: p <= 0,
    event_rank=1,
)
