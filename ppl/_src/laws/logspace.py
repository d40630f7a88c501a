"""Sums and differences of probabilities that are held as logs. None puts NaN in a gradient at -inf."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ppl._src.laws.law import safe_log
from ppl._src.special.logarithms import log_complement

Pair = tuple[Any, Any]  # the logs of a lower tail and of the upper tail that completes it


def finite_peak(peak: Any) -> Any:
    return lax.stop_gradient(jnp.where(jnp.isfinite(peak), peak, 0))


def log_sum(terms: Any, axis: int | Sequence[int] = 0) -> Any:
    peak = finite_peak(lax.stop_gradient(terms).max(axis, keepdims=True))
    return safe_log(jnp.exp(terms - peak).sum(axis)) + peak.squeeze(axis)


def log_add(*terms: Any) -> Any:
    peak = finite_peak(functools.reduce(jnp.maximum, lax.stop_gradient(terms)))
    return safe_log(functools.reduce(jnp.add, (jnp.exp(term - peak) for term in terms))) + peak


def log_minus(larger: Any, smaller: Any) -> Any:
    """log(exp(larger) - exp(smaller)), or -inf if nothing is left."""
    is_empty = smaller >= larger
    return jnp.where(is_empty, -jnp.inf, larger + log_complement(jnp.where(is_empty, -1, smaller - larger)))


def log_between(start: Pair, stop: Pair) -> Any:
    """The log mass from one point to a later one, by their smaller tails."""
    from_below = stop[0] < start[1]
    return log_minus(jnp.where(from_below, stop[0], start[1]), jnp.where(from_below, start[0], stop[1]))


def certain(is_below: Any, dtype: Any) -> Pair:
    """The log CDF and log survival at a point that a value is sure to lie below, or sure not to."""
    never, always = jnp.asarray(-jnp.inf, dtype), jnp.zeros((), dtype)
    return jnp.where(is_below, always, never), jnp.where(is_below, never, always)


def either(condition: Any, one: Pair, other: Pair) -> Pair:
    return jnp.where(condition, one[0], other[0]), jnp.where(condition, one[1], other[1])
