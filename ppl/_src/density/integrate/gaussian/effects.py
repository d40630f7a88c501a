"""Random effects: every row has noise of its own, and reads a few of many shared draws.

The formula is that of `blocks` for q < p, with M = I + V'V kept sparse. The draws of the largest grouping
never meet across groups, so their part of M is block diagonal, and is eliminated a group at a time. What is
left is a dense matrix over the other draws: those of nested or crossed groupings, and of hidden coefficients.
The groups may be traced, and of any sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var
from jax.ops import segment_sum

from ppl._src.analysis.owners import module_for
from ppl._src.density.integrate.gaussian.blocks import noise_scales
from ppl._src.density.integrate.gaussian.factors import (
    applied,
    diagonal,
    divided,
    eliminated,
    factorised,
    plus_diagonal,
    refined,
    residual,
    solved,
    stationary,
    times,
)
from ppl._src.density.integrate.gaussian.indexing import compact, picked, places, taken, width_of
from ppl._src.density.integrate.gaussian.limits import fits, require_room
from ppl._src.density.integrate.gaussian.system import NormalLaw, System, in_slots
from ppl._src.density.integrate.gaussian.terms import Lookup, Term


class _Grouping(NamedTuple):
    """Terms that read one group's draws in each row. `slots` are their indices within the group."""

    terms: Sequence[Term]
    slots: Sequence[np.ndarray]
    group: Any
    count: int  # type: ignore[assignment]

    @property
    def width(self) -> int:
        return max(map(width_of, self.slots), default=0)


_NO_GROUPING = _Grouping((), (), None, 0)
_SCATTER = 200  # the cost of adding one number at an index, in the operations of a matrix product


class Effects:
    """The random-effects form of a system that has no loop, and noise in every row."""

    def __init__(self, system: System) -> None:
        self._system = system
        by_source: dict[Var, list[Term]] = {}
        for term in system.shared:
            by_source.setdefault(term.root, []).append(term)
        sources = [by_source[var] for var in sorted(by_source, key=lambda var: -var.aval.size)]
        options = [_NO_GROUPING, *_static_groupings(system, sources), *_traced_groupings(system, sources)]
        self._grouping = min(options, key=self._cost)
        self.cost = self._cost(self._grouping)

    def _rest(self, grouping: _Grouping) -> tuple[list[Term], np.ndarray]:
        terms = [term for term in self._system.shared if term not in grouping.terms]
        return terms, places(np.where(self._system.readings(terms), 0, -1))

    def _cost(self, grouping: _Grouping) -> float:
        terms, slots = self._rest(grouping)
        side, entries, width = width_of(slots), sum(term.width for term in terms), grouping.width
        by_row = width * (width + entries) + min(entries, side) ** 2
        cost = self._system.size * by_row + grouping.count * width * (width + side) ** 2 + side**3
        return cost if fits(grouping.count, width, width + side, side=max(side, width)) else 1e30 + cost

    def plan(self) -> NormalLaw:
        system, grouping = self._system, self._grouping
        rows, (terms, slots) = np.arange(system.size), self._rest(grouping)
        side, entries, width = width_of(slots), sum(term.width for term in terms), grouping.width
        require_room(grouping.count, width, width + side, side=max(side, width))
        require_room(system.size, max(width, 1), width + min(entries**2, side))
        full = lambda array: jnp.broadcast_to(array, (system.size, array.shape[-1]))
        grouped: Any = None
        rest: Any = None
        if grouping.terms:
            parts = (
                in_slots(system.weights(term, rows), compact(picked(own, term.index_of), spare=1), width)
                for term, own in zip(grouping.terms, grouping.slots)
            )
            grouped = full(functools.reduce(jnp.add, parts)), jnp.asarray(grouping.group)
        if entries**2 > side:
            rest = system.matrix(terms, rows, slots, side), None
        elif terms:
            weights = jnp.concatenate([full(system.weights(term, rows)) for term in terms], 1)
            xp = module_for(*(columns := [system.slots(term, rows, slots) for term in terms]))
            columns = [xp.broadcast_to(own, (system.size, own.shape[-1])) for own in columns]
            rest = weights, xp.maximum(xp.concatenate(columns, 1), 0).astype(np.int32)
        pairs = _pairs(grouping, rest and rest[1], side)
        log_density = functools.partial(_log_density, grouping.count, side)
        return NormalLaw(
            "random-effects normal", rows[None], log_density, (system.variances(rows), grouped, rest, pairs)
        )


def _pairs(grouping: _Grouping, columns: Any, side: int) -> list[np.ndarray] | None:
    """Every two entries in the rows of one group, and the flat place of their product in the lower triangle.

    It is None unless those products cost less than that of dense matrices.
    """
    if not (isinstance(grouping.group, np.ndarray) and isinstance(columns, np.ndarray)):
        return None
    groups = grouping.group.repeat(columns.shape[1])
    count = np.square(np.bincount(groups)).sum()
    if _SCATTER * count > grouping.count * grouping.width * side**2 or not fits(2 * count):
        return None
    order = np.lexsort([columns.ravel(), groups])
    later = np.repeat(np.arange(len(order)), places(groups[order]))
    one, other = order[later], order[later - 1 - places(later)]
    order = np.argsort(
        columns.ravel()[one].astype(np.int16), kind="stable"
    )  # so that writes stay in the cache
    return [
        x[order].astype(np.int32) for x in (one, other, columns.ravel()[one] * side + columns.ravel()[other])
    ]


def _static_groupings(system: System, sources: Sequence[list[Term]]) -> Iterator[_Grouping]:
    """The groups of the largest source, with more and more of the sources that keep to some groups."""
    chosen: list[Term] = []
    for terms in sources:
        if any(isinstance(term.source, Lookup) for term in terms):
            continue
        rows, columns, count = system.groups([*chosen, *terms])
        is_used = np.bincount(columns + 1, minlength=count + 1)[1:] > 0
        if is_used.sum() > 1:
            chosen, slots = [*chosen, *terms], places(columns)
            group = np.where(is_used, np.cumsum(is_used) - 1, 0)[rows].astype(np.int32)
            yield _Grouping(
                chosen, [picked(slots, system.columns(t)) for t in chosen], group, int(is_used.sum())
            )


def _traced_groupings(system: System, sources: Sequence[list[Term]]) -> Iterator[_Grouping]:
    """For each traced selector, the sources that are read through it alone."""
    found: dict[Any, tuple[_Grouping, np.ndarray]] = {}
    for terms in sources:
        lookups = [term.source for term in terms if isinstance(term.source, Lookup)]
        if len(lookups) < len(terms) or any(
            each.token != lookups[0].token or isinstance(each.source, Lookup) for each in lookups
        ):
            continue
        token, selector, count = lookups[0].token, lookups[0].selector, len(lookups[0].table)
        grouping, position = found.get(token, (_NO_GROUPING, np.full(system.size, -1)))
        slots = _slots_in_group(terms[0].root, [each.table for each in lookups])
        widths = [each.table.shape[1] for each in lookups]
        # All that a row reads must come from one element of the selector.
        read = [picked(term.index, term.index_of) // width for term, width in zip(terms, widths)]
        every = np.concatenate([position[:, None], *read], 1)
        position = every.max(1)
        if slots is None or ((every >= 0) & (every != position[:, None])).any():
            continue
        own = [
            picked(np.where(each < 0, -1, each + grouping.width), np.where(t.index < 0, -1, t.index % width))
            for t, each, width in zip(terms, slots, widths)
        ]
        group = taken(selector, position)
        found[token] = _Grouping([*grouping.terms, *terms], [*grouping.slots, *own], group, count), position
    return (grouping for grouping, _ in found.values())


def _slots_in_group(source: Var, tables: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """The slot of each column of the tables, if no two groups share a draw and all are laid out alike."""
    joined = np.concatenate(tables, 1)
    groups = np.broadcast_to(np.arange(len(joined))[:, None], joined.shape)[joined >= 0]
    owner = np.full(source.aval.size, -1)
    owner[joined[joined >= 0]] = groups
    slots = picked(places(owner), joined)
    common = slots.max(0)
    if (owner[joined[joined >= 0]] != groups).any() or ((slots >= 0) & (slots != common)).any():
        return None
    return np.split(common, np.cumsum([table.shape[1] for table in tables])[:-1])


class _Rest(NamedTuple):
    """A matrix with `side` columns. It is dense if `columns` is None, and else holds a few entries a row."""

    weights: Any
    columns: Any
    side: int

    def left_product(self, values: Any, rows: Any, count: int) -> Any:
        """This matrix's product with the one that has `values[n, i]` in row `rows[n, i]` of column n."""
        products = values[:, :, None] * self.weights[:, None, :]
        if self.columns is None:
            return segment_sum(products.reshape(-1, self.side), rows.ravel(), count)
        blank = jnp.zeros((count, self.side), products.dtype)
        return blank.at[rows[:, :, None], self.columns[:, None, :]].add(products)

    def gram(self) -> Any:
        if self.columns is None:
            return times(self.weights.T, self.weights)
        return self.left_product(self.weights, self.columns, self.side)

    def shared_gram(self, loads: Any, pairs: Any) -> Any:
        """C'C, where C holds each group's sums of the rows times their `loads`."""
        entries = (self.weights[:, :, None] * loads[:, None, :]).reshape(-1, loads.shape[1])
        at: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        products = (entries.at[pairs[0]].get(**at) * entries.at[pairs[1]].get(**at)).sum(-1)
        lower = (
            jnp.zeros(self.side**2, products.dtype).at[pairs[2]].add(products, **at).reshape(self.side, -1)
        )
        return plus_diagonal(
            lower + lower.T, segment_sum(jnp.square(entries).sum(-1), self.columns.ravel(), self.side)
        )

    def transposed_times(self, x: Any) -> Any:
        if self.columns is None:
            return applied(self.weights.T[None], x[None])[0]
        return segment_sum((self.weights * x[:, None]).ravel(), self.columns.ravel(), self.side)

    def times(self, u: Any) -> Any:
        return (self.weights * (u if self.columns is None else u[self.columns])).sum(-1)


class _Modes(NamedTuple):
    """Of the groups' own draws, and of the others; with the log-determinant that solving for those gives."""

    own: Any = 0.0
    others: Any = 0.0
    half_log_determinant: Any = 0.0


def _log_density(count: int, side: int, x: Any, variances: Any, grouped: Any, rest: Any, pairs: Any) -> Any:
    scales, total = noise_scales(variances, x.shape[-1])
    x = x[0] * scales
    if grouped:
        weights, group = grouped[0] * scales[:, None], grouped[1]
        width = weights.shape[1]
        gram = segment_sum(weights[:, :, None] * weights[:, None, :], group, count)
        lower, half_log_determinants = factorised(plus_diagonal(gram, 1))
        total -= half_log_determinants.sum()
    if rest:
        rest = _Rest(rest[0] * scales[:, None], rest[1], side)
        matrix = plus_diagonal(rest.gram(), 1)
        sizes = diagonal(matrix)
        if grouped and pairs is not None:
            loads = solved(lower[group], weights)
            matrix -= rest.shared_gram(loads, pairs)
        elif grouped:
            cross = rest.left_product(weights, group[:, None] * width + jnp.arange(width), count * width)
            cross = divided(lower, cross.reshape(count, width, side)).reshape(-1, side)
            matrix -= times(cross.T, cross)

    def unexplained(modes: _Modes) -> Any:
        left = residual(x, rest.times(modes.others)) if rest else x
        return residual(left, (weights * modes.own[group]).sum(-1)) if grouped else left

    def step(start: _Modes | None) -> _Modes:
        left, (own, others, half_log_determinant) = unexplained(start) if start else x, start or _Modes()
        if grouped:
            pull = solved(lower, segment_sum(weights * left[:, None], group, count) - own)
        if rest:
            target = rest.transposed_times(left) - others
            if grouped and pairs is not None:
                target -= rest.transposed_times((loads * pull[group]).sum(-1))
            elif grouped:
                target -= (cross * pull.reshape(-1, 1)).sum(0)
            move, half_log_determinant = eliminated(matrix, target, sizes)
            others += move
            if grouped and pairs is not None:
                pull -= segment_sum(loads * rest.times(move)[:, None], group, count)
            elif grouped:
                pull -= (cross * move).sum(1).reshape(pull.shape)
        return _Modes(
            own + solved(lower, pull, transposed=True) if grouped else own, others, half_log_determinant
        )

    modes = refined(step, x.dtype)
    modes = modes._replace(own=stationary(modes.own), others=stationary(modes.others))
    squares = sum(jnp.square(part).sum() for part in (unexplained(modes), modes.own, modes.others))
    return (total - modes.half_log_determinant - 0.5 * squares)[None]
