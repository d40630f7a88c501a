"""Laws of one count, flag or label."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import nn
from jax.scipy.special import gammaln

from ppl._src.analysis.ranges import Interval
from ppl._src.density.law import Law, Support, counts, nearest_integer, safe_log, weighted
from ppl._src.density.laws.continuous import log_beta
from ppl._src.inversion.rules.exponential import log_sigmoid

LogOdds = Callable[[Any], tuple[Any, Any]]  # a parameter -> the logs of success's and failure's chances


def _from_probability(p: Any) -> tuple[Any, Any]:
    p = jnp.where(p < 0, 0, jnp.where(p > 1, 1, p))  # as `uniform < p` treats it
    return safe_log(p), jnp.where(p == 1, -math.inf, jnp.log1p(-jnp.where(p == 1, 0, p)))


def _from_logit(logit: Any) -> tuple[Any, Any]:
    return log_sigmoid(logit), log_sigmoid(-logit)


def _binomial(odds: LogOdds) -> Callable[..., Any]:
    def log_mass(x: Any, n: Any, parameter: Any) -> Any:
        n, (success, failure) = jnp.floor(n), odds(parameter)
        ways = jnp.where((x == 0) | (x == n), 0, -log_beta(x + 1, n - x + 1) - jnp.log1p(n))
        return ways + weighted(x, success) + weighted(n - x, failure)

    return log_mass


def _geometric(odds: LogOdds) -> Callable[..., Any]:
    return lambda x, parameter: (odds(parameter)[0], weighted(x - 1, odds(parameter)[1]))


def _not_probability(p: Any) -> Any:
    return (p < 0) | (p > 1)


_FLAG = dataclasses.replace(counts(0, lambda p: 1, lambda p: 1), fills=jnp.dtype(bool))
_TRIALS = counts(0, lambda n, p: jnp.floor(n), lambda n, p: n.high)

# A saturated sigmoid or an exponential that underflows loses what the link's own operand still holds.
BERNOULLI = Law(
    "bernoulli",
    lambda x, p: jnp.where(x == 1, *_from_probability(p)),
    _FLAG,
    links={(0, "logistic"): Law("bernoulli", lambda x, t: log_sigmoid(jnp.where(x == 1, t, -t)), _FLAG)},
)
BINOMIAL = Law(
    "binomial",
    _binomial(_from_probability),
    _TRIALS,
    lambda n, p: (n < 0) | _not_probability(p),
    links={(1, "logistic"): Law("binomial", _binomial(_from_logit), _TRIALS, lambda n, t: n < 0)},
)
GEOMETRIC = Law(
    "geometric",
    _geometric(_from_probability),
    counts(1),
    lambda p: _not_probability(p) | (p == 0),
    links={(0, "logistic"): Law("geometric", _geometric(_from_logit), counts(1))},
)
POISSON = Law(
    "poisson",
    lambda x, rate: (weighted(x, safe_log(rate)) - gammaln(x + 1), -rate),
    counts(0),
    lambda rate: rate < 0,
    links={
        (0, "exp"): Law("poisson", lambda x, t: (weighted(x, t) - gammaln(x + 1), -jnp.exp(t)), counts(0))
    },
)


def categorical(axis: int) -> Law:
    def picked(x: Any, logs: Any) -> Any:
        logs = jnp.moveaxis(logs, axis, -1)
        logs = logs.reshape((1,) * (x.ndim + 1 - logs.ndim) + logs.shape)
        return jnp.take_along_axis(logs, x.astype(int)[..., None], -1, mode="clip")[..., 0]

    labels = counts(0, lambda logits: logits.shape[axis] - 1)
    # The program's own `log` would put NaN in the gradient wherever a weight is zero.
    of_weights = Law(
        "categorical",
        lambda x, p: (picked(x, safe_log(p)), -jnp.log(p.sum(axis))),
        labels,
        lambda p: (p < 0).any(axis),
    )
    log_mass = lambda x, logits: picked(x, nn.log_softmax(logits, axis))
    return Law("categorical", log_mass, labels, links={(0, "log"): of_weights})


def uniform_integers(dtype: Any) -> Law:
    """`randint` clips its bounds to the dtype, and returns the lower one if the range is empty."""
    limits = jnp.iinfo(dtype)

    def clipped(bound: Any) -> Any:
        bound = bound if jnp.issubdtype(bound.dtype, jnp.integer) else bound.astype(int)
        own = jnp.iinfo(bound.dtype)
        low, high = (
            jnp.asarray(end, bound.dtype) for end in (max(own.min, limits.min), min(own.max, limits.max))
        )
        return jnp.clip(bound, low, high).astype(dtype), bound > high

    def ends(minval: Any, maxval: Any) -> tuple[Any, Any]:
        (first, _), (stop, overflows) = clipped(minval), clipped(maxval)
        return first, jnp.where(overflows, stop, jnp.where(stop > first, stop - 1, first))

    def log_mass(x: Any, *bounds: Any) -> Any:
        first, last = ends(*bounds)
        return -jnp.log1p((last - first).astype(f"uint{limits.bits}").astype(float))

    support = Support(
        lambda x, *bounds: (x < ends(*bounds)[0]) | (x > ends(*bounds)[1]),
        lambda x, *bounds: ends(*bounds)[1],
        lambda low, high: Interval(
            min(low.low, limits.max), max(low.high, high.high - high.whole, limits.min), True
        ),
        nearest_integer,
    )
    return Law("randint", log_mass, support, takes_floats=False)


def random_bits(dtype: Any) -> Law:
    log_mass = lambda x: -jnp.iinfo(dtype).bits * math.log(2)
    return Law("bits", log_mass, Support(point=lambda x: 1, snap=nearest_integer), takes_floats=False)
