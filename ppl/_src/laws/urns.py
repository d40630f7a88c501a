"""Laws of items picked from a vector, which may hold a value more than once."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, nn

from ppl._src.analysis.ranges import Interval
from ppl._src.laws.cdfs import steps
from ppl._src.laws.law import Law, Link, Support, Via, safe_log
from ppl._src.laws.logspace import finite_peak, log_sum

Contents = Callable[..., tuple[Any, Any]]  # a law's parameters -> (items, their weights or None)


# Up to this many items, each value is compared with them all. Unlike a search, that shows the sum over hidden
# labels which value each term reads.
_FEW = 128


def _nearest(x: Any, items: Any) -> Any:
    if items.size <= _FEW:
        below, above = items <= x[..., None], items >= x[..., None]
        low, high = jnp.where(below, items, items.min()).max(-1), jnp.where(above, items, items.max()).min(-1)
        return jnp.where((x == high) | (high - x < x - low), high, low)
    ordered = jnp.sort(items)
    above = jnp.searchsorted(ordered, x)
    low, high = (ordered[jnp.clip(index, 0, ordered.size - 1)] for index in (above - 1, above))
    return jnp.where((x == high) | (high - x < x - low), high, low)


def _slots(values: Any, items: Any) -> Any:
    """A number below the count of items, which equal values share."""
    return jnp.minimum(jnp.searchsorted(jnp.sort(items), values), items.size - 1)


def _copies(values: Any, items: Any) -> Any:
    if items.size <= _FEW:
        return (values[..., None] == items).sum(-1)
    ordered = jnp.sort(items)
    return jnp.searchsorted(ordered, values, side="right") - jnp.searchsorted(ordered, values)


def _copies_left(x: Any, items: Any) -> Any:
    """For each pick, in sorted order, the copies of its value that the picks before it have left."""
    picks = jnp.sort(x.ravel())
    return _copies(picks, items) - (jnp.arange(picks.size) - jnp.searchsorted(picks, picks))


def _with_replacement(x: Any, items: Any, weights: Any) -> Any:
    if weights is None:
        return safe_log(_copies(x, items).astype(float) / items.size)
    if items.size <= _FEW:
        mass = jnp.where(x[..., None] == items, weights, 0).sum(-1)
    else:
        mass = jnp.zeros_like(weights).at[_slots(items, items)].add(weights)[_slots(x, items)]
    return safe_log(mass) - jnp.log(jnp.where((weights < 0).any(), jnp.nan, weights.sum()))


def _with_log_weights(x: Any, items: Any, logs: Any) -> Any:
    if items.size <= _FEW:
        return log_sum(jnp.where(x[..., None] == items, logs, -jnp.inf), -1) - log_sum(logs)
    slots = _slots(items, items)
    peaks = finite_peak(jnp.full_like(logs, -jnp.inf).at[slots].max(lax.stop_gradient(logs)))
    masses = safe_log(jnp.zeros_like(logs).at[slots].add(jnp.exp(logs - peaks[slots]))) + peaks
    return masses[_slots(x, items)] - log_sum(logs)


def _without_replacement(x: Any, items: Any, weights: Any) -> Any:
    if weights is None:
        ways = math.lgamma(items.size + 1) - math.lgamma(items.size - x.size + 1)
        return jnp.log(_copies_left(x, items).astype(float)).sum() - ways
    log_mass = _ranking(jnp.argsort(items)[_slots(x.ravel(), items)], safe_log(weights))
    return jnp.where((_copies(items, items) > 1).any() | (weights < 0).any(), jnp.nan, log_mass)


def _ranking(x: Any, logits: Any) -> Any:
    """The log mass of labels picked without replacement: each competes with all that are still left.

    Once only labels of no weight are left, JAX takes them in order.
    """
    places = x.ravel()
    floor = jnp.finfo(logits.dtype).min / 4  # an infinity here would put NaN in the gradient
    logs = jnp.maximum(logits, floor)
    never = nn.logsumexp(logs.at[places].set(floor))
    rivals = jnp.logaddexp(lax.cumlogsumexp(logs[places], reverse=True), never)
    is_empty = logits == -jnp.inf
    turn = jnp.cumsum(is_empty)[places] + (~is_empty).sum() - 1
    in_order = jnp.where(turn == jnp.arange(places.size), jnp.where(is_empty.all(), jnp.nan, 0), -jnp.inf)
    return jnp.where(is_empty[places], in_order, logs[places] - rivals).sum()


def ranking(rank: int, size: int) -> Law:
    """The law of `categorical` without replacement, for one vector of logits."""
    labels = urn("categorical", lambda logits: (jnp.arange(logits.size), None), False, rank, size)
    return dataclasses.replace(
        labels, log_density=_ranking, log_tails=None if rank else steps.labels(lambda logits: logits)
    )


def in_lanes(law: Law, lanes: Sequence[tuple[int, int]], rank: int) -> Law:
    """Independent draws of an urn law without replacement, which has one parameter, as one event.

    `lanes` pairs an axis of the draw with one of the parameter, as nested `vmap`s would, outermost first.
    """

    def mapped(function: Any, elementwise: bool) -> Any:
        for axes in reversed(lanes):
            function = jax.vmap(function, axes, axes[0] if elementwise else 0)
        return function

    support = dataclasses.replace(
        law.support,
        outside=lambda x, p: mapped(law.support.outside, False)(x, p).any(),
        point=mapped(law.support.point, True),
        snap=mapped(law.support.snap, True),
    )
    log_mass = lambda x, p: mapped(law.log_density, False)(x, p).sum()
    return dataclasses.replace(
        law,
        log_density=log_mass,
        support=support,
        event_rank=rank,
        log_tails=None if lanes else law.log_tails,
    )


def urn(
    name: str,
    contents: Contents,
    replace: bool,
    rank: int,
    labels: int | None = None,
    is_weighted: bool = False,
) -> Law:
    """The law of picks from an urn.

    The items are the first parameter, or else 0, 1, 2 and so on, to a count of `labels`. If it
    `is_weighted`, the weights are the last.
    """
    items_of = lambda *p: contents(*p)[0]
    log_mass = _with_replacement if replace else _without_replacement

    def outside(x: Any, *p: Any) -> Any:
        return _copies(x, items_of(*p)) == 0 if replace else (_copies_left(x, items_of(*p)) <= 0).any()

    support = Support(
        outside,
        lambda x, *p: items_of(*p)[-1] if replace else items_of(*p)[: x.size].reshape(x.shape),
        lambda first, *_: first if labels is None else Interval(0, labels - 1, True),
        lambda x, *p: _nearest(x, items_of(*p)),
        holds_items=labels is None,
    )
    law = Law(
        name,
        lambda x, *p: log_mass(x, *contents(*p)),
        support,
        None,
        0 if replace else rank,
        takes_floats=False,
        log_tails=steps.listed(contents) if replace or not rank else None,
        parameter_ranks=[1, 1] if replace else None,
    )
    if not (replace and is_weighted):
        return law
    weights_of = lambda *p: contents(*p[:-1], jnp.exp(p[-1] - p[-1].max()))
    of_logs = dataclasses.replace(
        law, log_density=lambda x, *p: _with_log_weights(x, *contents(*p)), log_tails=steps.listed(weights_of)
    )
    return dataclasses.replace(law, links=[Link(Via.LOG, of_logs)])
