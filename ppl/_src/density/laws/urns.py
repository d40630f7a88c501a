"""Laws of items picked from a vector, which may hold a value more than once."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax, nn

from ppl._src.analysis.ranges import Interval
from ppl._src.density.law import Law, Support, safe_log

Contents = Callable[..., tuple[Any, Any]]  # a law's parameters -> (items, their log weights or None)


def _nearest(x: Any, items: Any) -> Any:
    ordered = jnp.sort(items)
    above = jnp.searchsorted(ordered, x)
    low, high = (ordered[jnp.clip(index, 0, ordered.size - 1)] for index in (above - 1, above))
    return jnp.where((x == high) | (high - x < x - low), high, low)


def _slots(values: Any, items: Any) -> Any:
    """A number below the count of items, which equal values share."""
    return jnp.minimum(jnp.searchsorted(jnp.sort(items), values), items.size - 1)


def _copies(values: Any, items: Any) -> Any:
    ordered = jnp.sort(items)
    return jnp.searchsorted(ordered, values, side="right") - jnp.searchsorted(ordered, values)


def _copies_left(x: Any, items: Any) -> Any:
    """For each pick, in sorted order, the copies of its value that the picks before it have left."""
    picks = jnp.sort(x.ravel())
    return _copies(picks, items) - (jnp.arange(picks.size) - jnp.searchsorted(picks, picks))


def _with_replacement(x: Any, items: Any, log_weights: Any) -> Any:
    if log_weights is None:
        return safe_log(_copies(x, items) / items.size)
    masses = jnp.zeros_like(log_weights).at[_slots(items, items)].add(nn.softmax(log_weights))
    return safe_log(masses[_slots(x, items)])


def _without_replacement(x: Any, items: Any, log_weights: Any) -> Any:
    if log_weights is None:
        ways = math.lgamma(items.size + 1) - math.lgamma(items.size - x.size + 1)
        return jnp.log(_copies_left(x, items)).sum() - ways
    # Plackett-Luce: each pick competes with the later picks and with whatever is never picked.
    places = jnp.argsort(items)[_slots(x.ravel(), items)]
    floor = jnp.finfo(log_weights.dtype).min / 4  # an infinity here would put NaN in the gradient
    picked, logs = log_weights[places], jnp.maximum(log_weights, floor)
    never = nn.logsumexp(logs.at[places].set(floor))
    log_mass = (picked - jnp.logaddexp(lax.cumlogsumexp(logs[places], reverse=True), never)).sum()
    return jnp.where((_copies(items, items) > 1).any(), jnp.nan, log_mass)


def urn(name: str, contents: Contents, replace: bool, rank: int, holds_items: bool) -> Law:
    """`holds_items` says that the first parameter is the items; if not, they are 0, 1, 2 and so on."""
    items_of = lambda *p: contents(*p)[0]
    log_mass = _with_replacement if replace else _without_replacement

    def outside(x: Any, *p: Any) -> Any:
        return _copies(x, items_of(*p)) == 0 if replace else (_copies_left(x, items_of(*p)) <= 0).any()

    support = Support(
        outside,
        lambda x, *p: items_of(*p)[-1] if replace else items_of(*p)[: x.size].reshape(x.shape),
        lambda first, *_: first if holds_items else Interval(0, math.inf, True),
        lambda x, *p: _nearest(x, items_of(*p)),
    )
    return Law(
        name,
        lambda x, *p: log_mass(x, *contents(*p)),
        support,
        None,
        0 if replace else rank,
        takes_floats=False,
    )
