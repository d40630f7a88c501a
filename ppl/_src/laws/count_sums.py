"""Laws of the sum or difference of two Poisson or binomial counts, of renewals, and of tallies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax, nn

from ppl._src.analysis.intervals import Interval, negated, total
from ppl._src.errors import Cause, Refusal
from ppl._src.laws.cdfs.building import piecewise
from ppl._src.laws.cdfs.steps import from_probability, of_counts
from ppl._src.laws.discrete import BINOMIAL, COINS, POISSON
from ppl._src.laws.law import Law, Support, counts, nearest_integer, safe_log
from ppl._src.laws.logspace import Pair, certain, either, log_add, log_between
from ppl._src.laws.multivariate import log_multinomial
from ppl._src.special.incomplete import gamma_tails
from ppl._src.special.logarithms import from_one_tail
from ppl._src.special.nodes import log_series, of_one_type, peak_of, with_forward_slopes

MAX_TERMS = 2**28  # in all the steps of a convolution: a gigabyte of float32, which its gradient keeps


class _Count(NamedTuple):
    """Every function takes the law's parameters last."""

    arity: int
    most: Callable[..., Any]
    log_ratio: Callable[..., Any]  # of the masses at k + 1 and k
    mean: Callable[..., Any]
    variance: Callable[..., Any]


def _binomial_ratio(k: Any, n: Any, p: Any) -> Any:
    success, failure = from_probability(p)
    return jnp.log(jnp.maximum(jnp.floor(n) - k, 0.5)) - jnp.log1p(k) + jnp.clip(success - failure, -1e3, 1e3)


_TRIALS = _Count(
    2, lambda n, p: jnp.floor(n), _binomial_ratio, lambda n, p: n * p, lambda n, p: n * p * (1 - p)
)
COUNTS = {
    POISSON: _Count(
        1,
        lambda rate: jnp.inf + 0 * rate,
        lambda k, rate: safe_log(rate).clip(-1e3) - jnp.log1p(k),
        *[lambda rate: rate] * 2,
    ),
    BINOMIAL: _TRIALS,
    COINS: _TRIALS,
}


@functools.cache
def count_sum(first: Law, second: Law, sign: int) -> Law:
    """The law of `first + sign * second`, whose parameters follow one another. It sums over the second."""
    one, other = COUNTS[first], COUNTS[second]
    split = lambda p: (p[: one.arity], p[one.arity :])

    def window(y: Any, *p: Any) -> tuple[Any, Any, Pair]:
        y, (a, b) = lax.stop_gradient(y), split(lax.stop_gradient(p))
        low, high = (y - one.most(*a), y) if sign > 0 else (-y, one.most(*a) - y)
        low, high = jnp.maximum(low, 0), jnp.minimum(high, other.most(*b))
        partner = lambda k: jnp.maximum(y - k - 1, -0.5) if sign > 0 else y + k
        log_ratio = lambda k: other.log_ratio(k, *b) - sign * one.log_ratio(partner(k), *a)
        return low, high, peak_of(log_ratio, low, high)

    def mass(law: Law, k: Any, p: Sequence[Any]) -> Any:
        return sum(law.addends(k, *p))

    @of_one_type
    @with_forward_slopes
    def log_mass(y: Any, *p: Any) -> Any:
        y, (a, b) = lax.stop_gradient(y), split(p)
        return log_series(lambda k: mass(first, y - sign * k, a) + mass(second, k, b), *window(y, *p))

    def ends(*p: Any) -> Pair:
        most, more = one.most(*split(p)[0]), other.most(*split(p)[1])
        return (0 * more.clip(0, 1), most + more) if sign > 0 else (-more, most)

    @of_one_type
    @with_forward_slopes
    def smaller_tail(y: Any, is_lower: Any, *p: Any) -> Any:
        """It sums over the narrower count, against which the other's tail is smooth."""
        y, (a, b), is_lower = lax.stop_gradient(y), split(p), is_lower > 0
        (mode, spread), zero = window(y, *p)[2], 0 * y
        assert first.log_tails and second.log_tails
        tail = lambda tails, x, own, lower: jnp.where(lower, tails.lower(x, *own), tails.upper(x, *own))
        by_second = lambda k: mass(second, k, b) + tail(first.log_tails, y - sign * k, a, is_lower)
        limit = lambda k: y - k if sign > 0 else k - y - 1
        by_first = lambda k: mass(first, k, a) + tail(second.log_tails, limit(k), b, is_lower == (sign > 0))
        return jnp.where(
            other.variance(*b) < one.variance(*a),
            log_series(by_second, zero, other.most(*b), (mode, spread)),
            log_series(by_first, zero, one.most(*a), (y - sign * mode, spread)),
        )

    def tails(x: Any, *p: Any) -> Pair:
        is_lower = jnp.floor(x) + 0.5 < one.mean(*split(p)[0]) + sign * other.mean(*split(p)[1])
        return from_one_tail(jnp.minimum(smaller_tail(jnp.floor(x), is_lower, *p), 0), is_lower)

    def bounds(*p: Interval) -> Interval:
        own = second.bounds(*split(p)[1])
        return total(first.bounds(*split(p)[0]), own if sign > 0 else negated(own))

    outside = lambda x, *p: (x < ends(*p)[0]) | (x > ends(*p)[1]) | jnp.isinf(x)
    return Law(
        f"{first.name} {'plus' if sign > 0 else 'minus'} {second.name}",
        log_mass,
        Support(outside, lambda x, *p: 0, bounds, nearest_integer),
        lambda *p: jnp.isnan(first.fault(*split(p)[0]) + second.fault(*split(p)[1])),
        log_tails=piecewise(tails, lambda x, *p: (x < ends(*p)[0], x >= ends(*p)[1]), lambda *p: 0),
    )


def _renewed(k: Any, a: Any, x: Any) -> Pair:
    """The logs of P(N < k) and P(N >= k), where N counts the Gamma(a) gaps that fit within x."""
    is_sure = (k <= 0) | (x <= 0)
    inside = jnp.where(is_sure, 1, x)
    return either(
        is_sure, certain(k > 0, x.dtype), gamma_tails(jnp.maximum(k, 1) * a, inside, jnp.log(inside))[::-1]
    )


RENEWALS = Law(
    "count of gamma renewals",
    lambda k, a, x: log_between(_renewed(k, a, x), _renewed(k + 1, a, x)),
    counts(0),
    lambda a, x: (a <= 0) | (x < 0),
    log_tails=of_counts(lambda k, a, x: _renewed(k + 1, a, x), 0),
)


def _with_rest(x: Any, n: Any) -> Any:
    return jnp.concatenate([x, jnp.maximum(jnp.floor(n) - x.sum(-1), 0)[..., None]], -1)


# A multinomial whose last cell is not seen. The parameters are n, and the logs of all the cells' weights.
TALLIES = Law(
    "multinomial",
    lambda x, n, logs: log_multinomial(_with_rest(x, n), n + 0 * x[..., 0], nn.log_softmax(logs)),
    Support(
        lambda x, n, logs: (x < 0).any(-1) | (x.sum(-1) > jnp.floor(n)),
        lambda x, n, logs: 0,
        lambda n, logs: Interval(0, n.high, True),
        nearest_integer,
    ),
    lambda n, logs: n < 0,
    event_rank=1,
    parameter_ranks=[0, 1],
)


def convolved(tables: Any) -> Any:
    """The log masses of a sum of labels, from an array whose last two axes are labels and their values."""
    *rows, count, size = tables.shape
    width = count * (size - 1) + 1
    if (terms := tables.size * width) > MAX_TERMS:
        reason = f"adding up {count:,} unlike draws takes {terms:,} terms, and the limit is {MAX_TERMS:,}"
        raise Refusal(reason, cause=Cause.TOO_LARGE)

    def step(state: Any, logs: Any) -> tuple[Any, None]:
        padded = jnp.pad(state, [(0, 0)] * len(rows) + [(size - 1, 0)], constant_values=-jnp.inf)
        each = (padded[..., size - 1 - k :][..., :width] + logs[..., k, None] for k in range(size))
        return log_add(*each), None

    start = jnp.where(jnp.arange(width) == 0, jnp.zeros_like(tables[..., 0, :1]), -jnp.inf)
    return lax.scan(step, start, jnp.moveaxis(tables, -2, 0))[0]
