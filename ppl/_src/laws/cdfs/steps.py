"""Log CDFs and log survival functions of discrete laws."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ppl._src.laws.cdfs.building import INF, Function, piecewise
from ppl._src.laws.law import LogTails, safe_log, weighted
from ppl._src.special.incomplete import beta_tails, gamma_tails
from ppl._src.special.logarithms import (
    Pair,
    bounded_exp,
    from_one_tail,
    from_smaller,
    probability_logs,
)

LogOdds = Callable[..., Pair]  # parameters -> the logs of success's and failure's chances


def from_probability(p: Any) -> Pair:
    return probability_logs(jnp.where(p < 0, 0, jnp.where(p > 1, 1, p)))  # as `uniform < p` treats it


def from_logs(success: Any, failure: Any) -> Pair:
    return success, failure


def _unless_nan(x: Any, lower: Any, upper: Any) -> Pair:
    return jnp.where(jnp.isnan(x), jnp.nan, lower), jnp.where(jnp.isnan(x), jnp.nan, upper)


def of_counts(at_count: Callable[..., Pair], first: int, last: Function = lambda *p: INF) -> LogTails:
    """The `LogTails` of a count.

    `at_count(k, *p)` sees an integer k from `first` on, and below `last(*p)` if there is any such.
    """

    def inside(x: Any, *p: Any) -> Pair:
        return _unless_nan(x, *at_count(jnp.floor(x), *p))

    return piecewise(inside, lambda x, *p: (x < first, x >= last(*p)), lambda *p: first)


def bernoulli(odds: LogOdds) -> LogTails:
    return of_counts(lambda k, *p: odds(*p)[::-1], 0, lambda *p: 1)


def binomial(odds: LogOdds) -> LogTails:
    def at_count(k: Any, n: Any, *p: Any) -> Pair:
        return beta_tails(k + 1, jnp.maximum(jnp.floor(n) - k, 1), *odds(*p))[::-1]

    return of_counts(at_count, 0, lambda n, *p: jnp.floor(n))


def negative_binomial(odds: LogOdds) -> LogTails:
    """The `LogTails` of the successes before a number of failures, which is the first parameter."""
    return of_counts(lambda k, failures, *p: beta_tails(k + 1, failures, *odds(*p))[::-1], 0)


def geometric(odds: LogOdds, first: int) -> LogTails:
    def at_count(k: Any, *p: Any) -> Pair:
        (success, failure), k = odds(*p), k + (1 - first)
        lower, upper = from_one_tail(weighted(k, failure), False)
        rare = success + jnp.log(k) < -40  # where `failure` may have underflowed
        return jnp.where(rare, success + jnp.log(k), lower), upper

    return of_counts(at_count, first)


POISSON = of_counts(lambda k, rate: gamma_tails(k + 1, rate, safe_log(rate))[::-1], 0)
POISSON_OF_LOG = of_counts(lambda k, t: gamma_tails(k + 1, bounded_exp(t), t)[::-1], 0)


def at_label(tables: Any, x: Any) -> Any:
    """For each integer x, that entry on the last axis of `tables`, whose other axes broadcast against x."""
    rank = max(x.ndim, tables.ndim - 1)
    tables = tables.reshape((1,) * (rank + 1 - tables.ndim) + tables.shape)
    index = x.astype(int).reshape((1,) * (rank - x.ndim) + x.shape + (1,))
    return jnp.take_along_axis(tables, index, -1, mode="clip")[..., 0]


def _split_after(k: Any, logs: Any) -> Pair:
    """The log CDF and log survival at place k, for unnormalised log masses on the last axis."""
    floor = jnp.finfo(logs.dtype).min / 4  # an infinity here would put NaN in the gradient
    logs = jnp.maximum(logs - lax.stop_gradient(logs.max(-1, keepdims=True)), floor)
    up_to, onward = (lax.cumlogsumexp(logs, logs.ndim - 1, reverse) for reverse in (False, True))
    parts = at_label(up_to, k), at_label(onward, k + 1)
    total = jnp.broadcast_to(onward[..., 0], parts[0].shape)
    return from_smaller(*(jnp.where(part <= floor / 2, -INF, part - total) for part in parts))


def labels(log_weights: Function) -> LogTails:
    """The `LogTails` of the labels 0, 1, 2 and so on, which index the last axis of `log_weights(*p)`."""
    return of_counts(
        lambda k, *p: _split_after(k, log_weights(*p)), 0, lambda *p: log_weights(*p).shape[-1] - 1
    )


def listed(contents: Function) -> LogTails:
    """The `LogTails` of a pick from `contents(*p)`: a vector of items, and their weights or None."""

    def inside(x: Any, *p: Any) -> Pair:
        items, weights = contents(*p)
        dtype = jnp.result_type(x, 1.0 if weights is None else weights)
        logs = jnp.zeros(items.shape, dtype) if weights is None else safe_log(weights.astype(dtype))
        order = jnp.argsort(items)
        place = jnp.searchsorted(items[order].astype(dtype), x.astype(dtype), side="right") - 1
        return _unless_nan(x, *_split_after(place, logs[order]))

    return piecewise(inside, lambda x, *p: (x < contents(*p)[0].min(), x >= contents(*p)[0].max()))


def equally_likely(ends: Function) -> LogTails:
    """The `LogTails` of a uniform integer from one of `ends(*p)` to the other, which need not be floats."""

    def inside(x: Any, *p: Any) -> Pair:
        dtype = jnp.result_type(x, 1.0)
        first, last = (jnp.asarray(end).astype(dtype) for end in ends(*p))
        k = lax.stop_gradient(jnp.floor(x.astype(dtype)))
        return from_smaller(*(safe_log(count / (last - first + 1)) for count in (k - first + 1, last - k)))

    return piecewise(inside, lambda x, *p: (x < ends(*p)[0], x >= ends(*p)[1]), lambda *p: ends(*p)[0])
