"""Laws of one count, flag or label."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import nn

from ppl._src.analysis.ranges import Interval
from ppl._src.laws.cdfs import steps
from ppl._src.laws.cdfs.steps import LogOdds, at_label, from_logs, from_probability
from ppl._src.laws.law import Law, Link, Support, Via, counts, nearest_integer, safe_log, weighted
from ppl._src.special import saddle
from ppl._src.special.logarithms import Pair
from ppl._src.special.smooth import smooth

FEW_TRIALS = 64


def _not_probability(p: Any) -> Any:
    return (p < 0) | (p > 1)


_FLAG = dataclasses.replace(counts(0, lambda *p: 1, lambda *p: 1), fills=jnp.dtype(bool))
_TRIALS = counts(0, lambda n, *p: jnp.floor(n), lambda n, *p: float(np.floor(n.high)))


def bernoulli(odds: LogOdds, **more: Any) -> Law:
    log_mass = lambda x, *p: jnp.where(x == 1, *odds(*p))
    return Law("bernoulli", log_mass, _FLAG, log_tails=steps.bernoulli(odds), **more)


def binomial(odds: LogOdds, invalid: Callable[..., Any] = lambda n, *p: n < 0, **more: Any) -> Law:
    def log_mass(x: Any, n: Any, *p: Any) -> Any:
        return _log_trials(x, jnp.floor(n) - x, *odds(*p))

    return Law("binomial", log_mass, _TRIALS, invalid, log_tails=steps.binomial(odds), **more)


@functools.cache
def of_few_trials(law: Law) -> Law:
    """A binomial law for at most `FEW_TRIALS`. Its terms are too small to cancel, so a table serves."""
    log_factorials = np.array([math.lgamma(k + 1) for k in range(FEW_TRIALS + 1)])
    n, k = np.indices((FEW_TRIALS + 1,) * 2)
    ways = log_factorials[n] - log_factorials[k] - log_factorials[np.maximum(n - k, 0)]

    def log_mass(x: Any, n: Any, *p: Any) -> Any:
        (success, failure), n = (from_logs if law is BINOMIAL_OF_LOGS else from_probability)(*p), jnp.floor(n)
        own = jnp.asarray(ways, x.dtype).at[n.astype(int), x.astype(int)].get(mode="clip")
        return own + weighted(x, success) + weighted(n - x, failure)

    return dataclasses.replace(law, log_density=log_mass, links=())


def log_binomial(successes: Any, failures: Any, success: Any, failure: Any) -> Any:
    """The binomial log mass, from the logs of the two chances."""
    is_pure, is_certain = (successes == 0) | (failures == 0), (success == -jnp.inf) | (failure == -jnp.inf)
    logs = (jnp.where(is_pure | is_certain, -1, log) for log in (success, failure))
    mixed = saddle.log_binomial_mass(jnp.maximum(successes, 1), jnp.maximum(failures, 1), *logs)
    pure = weighted(successes + failures, jnp.where(successes == 0, failure, success))
    return jnp.where(is_pure, pure, jnp.where(is_certain, -jnp.inf, mixed))


_log_trials = jax.custom_jvp(log_binomial)


@_log_trials.defjvp
def _log_trials_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """In closed form, since autodiff would store an array for each step. The two chances add up to 1."""
    (successes, failures, success, failure), value = primals, _log_trials(*primals)
    is_possible, (p, q) = value > -jnp.inf, (jnp.exp(log) for log in (success, failure))
    # Where a chance is zero its log has no slope, so that of the other must serve alone.
    excess, is_edge = successes * q - failures * p, (success == -jnp.inf) | (failure == -jnp.inf)
    up, down = (
        jnp.where(is_possible, jnp.where(is_edge, count, sign * excess), 0)
        for count, sign in ((successes, 1), (failures, -1))
    )
    return value, up * tangents[2] + down * tangents[3]


def geometric(odds: LogOdds, first: int = 1, **more: Any) -> Law:
    """The law of the trials up to a success; or, counted from 0, of the failures before it."""
    log_mass = lambda x, *p: (odds(*p)[0], weighted(x - first, odds(*p)[1]))
    return Law("geometric", log_mass, counts(first), log_tails=steps.geometric(odds, first), **more)


def negative_binomial(odds: LogOdds, name: str = "negative binomial", **more: Any) -> Law:
    """The law of the successes before a number of failures, which is the first parameter."""

    def log_mass(x: Any, failures: Any, *p: Any) -> Any:
        success, failure = odds(*p)
        count, is_edge = (
            jnp.maximum(x, 1),
            (x == 0) | (failures == 0) | (jnp.minimum(success, failure) == -jnp.inf),
        )
        logs = (jnp.where(is_edge, -1, log) for log in (success, failure))
        inside = saddle.log_waiting_mass(count, jnp.where(failures == 0, 1, failures), *logs)
        return jnp.where(x == 0, weighted(failures, failure), jnp.where(is_edge, -jnp.inf, inside))

    return Law(name, log_mass, counts(0), log_tails=steps.negative_binomial(odds), **more)


@smooth
def _from_odds(c: Any) -> Pair:
    is_large = c > 1
    log_odds, rest = safe_log(c), jnp.log1p(jnp.where(is_large, 1 / jnp.where(is_large, c, 1), c))
    return jnp.where(is_large, 0, log_odds) - rest, jnp.where(is_large, -log_odds, 0) - rest


def _poisson(deviance: Callable[..., Any], **more: Any) -> Law:
    return Law("poisson", lambda x, rate: saddle.log_poisson_peak(x) - deviance(x, rate), counts(0), **more)


def geometric_of_logs(first: int) -> Law:
    return geometric(from_logs, first, invalid=lambda success, _: success == -jnp.inf)


def geometric_of_probability(first: int) -> Law:
    invalid = lambda p: _not_probability(p) | (p == 0)
    return geometric(
        from_probability, first, invalid=invalid, links=[Link(Via.LOGS, geometric_of_logs(first))]
    )


BERNOULLI_OF_LOGS, BINOMIAL_OF_LOGS = bernoulli(from_logs), binomial(from_logs)
BERNOULLI = bernoulli(from_probability, links=[Link(Via.CLIPPED_LOGS, BERNOULLI_OF_LOGS)])
# A sum of such coins. As for them, a chance past 1 counts as 1.
COINS = binomial(from_probability, links=[Link(Via.CLIPPED_LOGS, BINOMIAL_OF_LOGS)])
BINOMIAL = binomial(
    from_probability, lambda n, p: (n < 0) | _not_probability(p), links=[Link(Via.LOGS, BINOMIAL_OF_LOGS)]
)
GEOMETRIC, GEOMETRIC_OF_LOGS = geometric_of_probability(1), geometric_of_logs(1)
# The failures before a number of successes, which is the first parameter.
FAILURES_OF_LOGS = negative_binomial(lambda success, failure: (failure, success))
FAILURES = negative_binomial(
    lambda p: from_probability(p)[::-1],
    invalid=lambda _, p: _not_probability(p) | (p == 0),
    links=[Link(Via.LOGS, FAILURES_OF_LOGS)],
)
# A Poisson whose rate is c times a Gamma(a); the parameters are a and c.
GAMMA_POISSON = negative_binomial(_from_odds, "gamma-Poisson", invalid=lambda a, c: (a < 0) | (c < 0))
POISSON_OF_LOG = _poisson(saddle.poisson_deviance_of_log, log_tails=steps.POISSON_OF_LOG)
POISSON = _poisson(
    saddle.poisson_deviance,
    invalid=lambda rate: rate < 0,
    log_tails=steps.POISSON,
    links=[Link(Via.EXPONENT, POISSON_OF_LOG)],
)


def categorical_of_weights(axis: int, size: int) -> Law:
    labels_last = lambda p: jnp.moveaxis(safe_log(p), axis, -1)
    return Law(
        "categorical",
        lambda x, p: (at_label(labels_last(p), x), -jnp.log(p.sum(axis))),
        counts(0, lambda p: size - 1, lambda p: size - 1),
        lambda p: (p < 0).any(axis),
        log_tails=steps.labels(labels_last),
        parameter_ranks=[1] if axis == -1 else None,
    )


def categorical(axis: int, size: int) -> Law:
    labels_last = lambda array: jnp.moveaxis(array, axis, -1)
    log_mass = lambda x, logits: at_label(labels_last(nn.log_softmax(logits, axis)), x)
    # The program's own `log` would put NaN in the gradient wherever a weight is zero.
    of_weights = categorical_of_weights(axis, size)
    plain = dataclasses.replace(
        of_weights, log_density=log_mass, invalid=None, log_tails=steps.labels(labels_last)
    )
    return dataclasses.replace(plain, links=[Link(Via.STABLE, plain), Link(Via.ANTILOG, of_weights)])


@functools.cache
def tabled(size: int) -> Law:
    """The law of the labels below a size, from a table of their log masses."""
    support = counts(0, lambda logs: size - 1, lambda logs: size - 1)
    log_mass = lambda x, logs: at_label(logs, x)
    return Law("table", log_mass, support, log_tails=steps.labels(lambda logs: logs), parameter_ranks=[1])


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
    return Law(
        "randint",
        log_mass,
        support,
        takes_floats=False,
        log_tails=steps.equally_likely(ends),
        parameter_ranks=[0, 0],
    )


def random_bits(dtype: Any) -> Law:
    limits = jnp.iinfo(dtype)
    support = Support(point=lambda x: 1, bounds=lambda: Interval(0, limits.max, True), snap=nearest_integer)
    log_tails = steps.equally_likely(lambda: (0.0, float(limits.max)))
    return Law("bits", lambda x: -limits.bits * math.log(2), support, takes_floats=False, log_tails=log_tails)
