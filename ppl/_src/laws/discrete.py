"""Laws of one count, flag or label."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import nn

from ppl._src.analysis.ranges import Interval
from ppl._src.laws.cdfs import steps
from ppl._src.laws.cdfs.steps import LogOdds, at_label, from_logit, from_probability
from ppl._src.laws.law import Law, Support, counts, nearest_integer, safe_log, weighted
from ppl._src.special import saddle
from ppl._src.special.logarithms import log_sigmoid


def _not_probability(p: Any) -> Any:
    return (p < 0) | (p > 1)


_FLAG = dataclasses.replace(counts(0, lambda p: 1, lambda p: 1), fills=jnp.dtype(bool))
_TRIALS = counts(0, lambda n, p: jnp.floor(n), lambda n, p: float(np.floor(n.high)))


def _bernoulli(log_mass: Callable[..., Any], odds: LogOdds, **more: Any) -> Law:
    return Law("bernoulli", log_mass, _FLAG, log_tails=steps.bernoulli(odds), **more)


def _binomial(odds: LogOdds, **more: Any) -> Law:
    def log_mass(x: Any, n: Any, parameter: Any) -> Any:
        n, (success, failure) = jnp.floor(n), odds(parameter)
        mixed = saddle.log_binomial_mass(jnp.maximum(x, 1), jnp.maximum(n - x, 1), success, failure)
        return jnp.where((x == 0) | (x == n), weighted(n, jnp.where(x == 0, failure, success)), mixed)

    return Law("binomial", log_mass, _TRIALS, log_tails=steps.binomial(odds), **more)


def _geometric(odds: LogOdds, **more: Any) -> Law:
    log_mass = lambda x, parameter: (odds(parameter)[0], weighted(x - 1, odds(parameter)[1]))
    return Law("geometric", log_mass, counts(1), log_tails=steps.geometric(odds), **more)


def _poisson(deviance: Callable[..., Any], **more: Any) -> Law:
    return Law("poisson", lambda x, rate: saddle.log_poisson_peak(x) - deviance(x, rate), counts(0), **more)


# A saturated sigmoid or an exponential that underflows loses what the link's own operand still holds.
BERNOULLI = _bernoulli(
    lambda x, p: jnp.where(x == 1, *from_probability(p)),
    from_probability,
    links={(0, "logistic"): _bernoulli(lambda x, t: log_sigmoid(jnp.where(x == 1, t, -t)), from_logit)},
)
BINOMIAL = _binomial(
    from_probability,
    invalid=lambda n, p: (n < 0) | _not_probability(p),
    links={(1, "logistic"): _binomial(from_logit, invalid=lambda n, t: n < 0)},
)
GEOMETRIC = _geometric(
    from_probability,
    invalid=lambda p: _not_probability(p) | (p == 0),
    links={(0, "logistic"): _geometric(from_logit)},
)
POISSON = _poisson(
    saddle.poisson_deviance,
    invalid=lambda rate: rate < 0,
    log_tails=steps.POISSON,
    links={(0, "exp"): _poisson(saddle.poisson_deviance_of_log, log_tails=steps.POISSON_OF_LOG)},
)


def categorical(axis: int, size: int) -> Law:
    labels_last = lambda array: jnp.moveaxis(array, axis, -1)
    labels = counts(0, lambda logits: size - 1, lambda logits: size - 1)
    # The program's own `log` would put NaN in the gradient wherever a weight is zero.
    of_weights = Law(
        "categorical",
        lambda x, p: (at_label(labels_last(safe_log(p)), x), -jnp.log(p.sum(axis))),
        labels,
        lambda p: (p < 0).any(axis),
        log_tails=steps.labels(lambda p: labels_last(safe_log(p))),
    )
    log_mass = lambda x, logits: at_label(labels_last(nn.log_softmax(logits, axis)), x)
    return Law(
        "categorical", log_mass, labels, links={(0, "log"): of_weights}, log_tails=steps.labels(labels_last)
    )


def uniform_integers(dtype: Any) -> Law:
    """The law of `randint`, which clips its bounds to the dtype, and gives the lower for an empty range."""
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
            min(low.low, limits.max), max(low.high, high.high - high.is_integer, limits.min), True
        ),
        nearest_integer,
    )
    return Law("randint", log_mass, support, takes_floats=False, log_tails=steps.equally_likely(ends))


def random_bits(dtype: Any) -> Law:
    limits = jnp.iinfo(dtype)
    support = Support(point=lambda x: 1, bounds=lambda: Interval(0, limits.max, True), snap=nearest_integer)
    log_tails = steps.equally_likely(lambda: (0.0, float(limits.max)))
    return Law("bits", lambda x: -limits.bits * math.log(2), support, takes_floats=False, log_tails=log_tails)
