"""Lays out a system with loops as series for the Kalman filter.

The system's rows are the observations, then the first and following states of each `Recurrence`. The filter
applies if every row reads states of a single step, once the recurrences are shifted to line up. A draw that
one step reads is that step's noise; one that several read, such as a hidden slope, joins the state. A few
draws that are common to many series are integrated around the filter instead. Steps may have any number of
observations, or none. Where no filter applies, the states are solved for, and the covariance is dense.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve

from ppl._src.density.integrate.gaussian import kalman
from ppl._src.density.integrate.gaussian.blocks import by_covariance
from ppl._src.density.integrate.gaussian.factors import factorised, solved, times
from ppl._src.density.integrate.gaussian.indexing import compact, numbered, picked, places, table_of, width_of
from ppl._src.density.integrate.gaussian.limits import MAX_COMMON, fits, require_room
from ppl._src.density.integrate.gaussian.opening import Recurrence
from ppl._src.density.integrate.gaussian.system import Groups, NormalLaw, System
from ppl._src.density.integrate.gaussian.terms import Lookup, Term

_UNSET = np.iinfo(np.int64).min // 2  # as a step
_SMALL_STATE = 16  # elements, which are not worth splitting into several series
_CHEAP = 2**24  # operations; up to here the filter is used even if a dense matrix would cost less


class _Layout(NamedTuple):
    """Where rows and columns go in the filter. Tables of rows are by series, step and slot."""

    terms: Sequence[Term]  # all but those of the common draws
    observed: np.ndarray
    defining: np.ndarray  # the rows that give each step's state, and the one after the last
    state: np.ndarray  # each column's slot in the state; likewise the next three
    noise: np.ndarray
    initial: np.ndarray
    common: np.ndarray
    moving: int  # the state's slots after this many hold draws that never change
    cost: float

    @property
    def size(self) -> int:
        return self.defining.shape[-1]


class Series:
    def __init__(self, system: System, recurrences: Sequence[Recurrence]) -> None:
        self._system, self._recurrences = system, recurrences
        # For each recurrence, by step and lane: the columns of its states, and the rows that define them.
        # There is one more of those rows than of steps.
        self._states, self._definitions = [], []
        starts = iter(system.row_starts[-2 * len(recurrences) :])
        for recurrence in recurrences:
            grid = numbered(recurrence.previous.aval.shape).reshape(recurrence.previous.aval.shape[0], -1)
            in_order = grid[::-1] if recurrence.reverse else grid
            self._states.append(system.starts[recurrence.previous] + in_order)
            self._definitions.append(np.concatenate([next(starts) + grid[:1], next(starts) + in_order]))
        self._is_state = np.zeros(system.width, bool)
        for states in self._states:
            self._is_state[states] = True

    def plan(self) -> NormalLaw | None:
        """The cheapest law; None if some series has more observations than draws."""
        system = self._system
        if not system.has_lookups and self._groups(system.terms) is None:
            return None
        states = {recurrence.previous for recurrence in self._recurrences}
        is_looked_up = lambda term: isinstance(term.source, Lookup)
        common = {term.root for term in system.terms if is_looked_up(term)}
        steps = self._steps() if common.isdisjoint(states) else None
        if steps is None:
            return self._dense()
        # Draws that tie the series together are set apart, the fewest first, for as long as that pays.
        others = sorted(
            (var for var in system.starts if var not in common | states), key=lambda v: v.aval.size
        )
        best: _Layout | None = None
        for var in (None, *others):
            common |= {var} if var else set()
            if sum(var.aval.size for var in common) > MAX_COMMON or (best and best.size <= _SMALL_STATE):
                break
            layout = self._layout(steps, [term for term in system.terms if term.root not in common])
            best = layout if layout and (best is None or layout.cost < best.cost) else best
        dense_cost = system.width**2 * system.observed if fits(side=system.observed) else np.inf
        return self._filtered(best) if best and best.cost <= max(dense_cost, _CHEAP) else self._dense()

    def _groups(self, terms: Sequence[Term]) -> Groups | None:
        """The independent series, if each has as many draws as observations."""
        system = self._system
        ties = [
            (rows.ravel(), states[np.clip(np.arange(len(rows)) - lag, 0, len(states) - 1)].ravel())
            for rows, states in zip(self._definitions, self._states)
            for lag in (0, 1)
        ]
        groups = system.groups(terms, ties)
        draws = np.bincount(groups.columns[~self._is_state] + 1, minlength=groups.count + 1)[1:]
        return None if (np.bincount(groups.rows[: system.observed]) > draws).any() else groups

    def _steps(self) -> np.ndarray | None:
        """The step of each row, from -1 for those that give the first state; None if a row has several."""
        system, timed = self._system, []
        for recurrence, states, definitions in zip(self._recurrences, self._states, self._definitions):
            step_of = np.full(system.width, -1)
            step_of[states] = np.arange(len(states))[:, None]
            pairs = [(definitions.ravel(), np.arange(-1, len(states)).repeat(states.shape[1]))]
            for term in (term for term in system.terms if term.source is recurrence.previous):
                read, rows = picked(step_of, system.columns(term)), np.flatnonzero(term.index_of >= 0)
                if ((read >= 0) & (read != read.max(1, keepdims=True))).any():
                    return None
                pairs.append((rows, read.max(1)[term.index_of[rows]]))
            timed.append(tuple(map(np.concatenate, zip(*pairs))))
        steps = np.full(system.size, _UNSET)
        while timed:
            rows, own = timed.pop(int(np.argmax([(steps[rows] != _UNSET).any() for rows, _ in timed])))
            is_set = steps[rows] != _UNSET
            own = own + ((steps[rows] - own)[is_set][0] if is_set.any() else 0)
            earlier, steps[rows] = steps[rows], own
            if (steps[rows] != own).any() or (earlier != own)[is_set].any():
                return None
        first = steps[steps != _UNSET].min() + 1
        return np.where(steps == _UNSET, 0, steps - first)

    def _layout(self, steps: np.ndarray, terms: Sequence[Term]) -> _Layout | None:
        if (groups := self._groups(terms)) is None:
            return None
        system, length, (rows, columns, count) = self._system, int(steps.max()) + 1, groups
        cells = np.where(rows < 0, -1, rows * (length + 1) + steps + 1)
        observed = places(cells[: system.observed])
        lanes = places(np.concatenate([columns[states[0]] for states in self._states]))
        state_slots, row_slots = np.full(system.width, -1), np.full(system.size, -1)
        stops = np.cumsum([states.shape[1] for states in self._states])
        for states, definitions, own in zip(self._states, self._definitions, np.split(lanes, stops[:-1])):
            state_slots[states], row_slots[definitions] = own, own

        earliest, latest = self._cells_reading(cells, terms)
        is_draw = ~self._is_state & (latest >= 0)
        lasting = places(np.where(is_draw & (earliest < latest), columns, -1))
        is_brief, is_initial = is_draw & (earliest == latest), latest % (length + 1) == 0
        noise_slots = places(np.where(is_brief & ~is_initial, latest, -1))
        initial_slots = places(np.where(is_brief & is_initial, latest, -1))
        moving, constant = width_of(lanes), width_of(lasting)
        common = places(np.where(system.readings([t for t in system.terms if t not in terms]), 0, -1))
        side, passes = moving + constant + width_of(observed), 1 + width_of(common)
        if not fits(passes, count, length, side, side=side) or not fits(
            length, side, side + width_of(noise_slots)
        ):
            return None

        def in_cells(cells: np.ndarray, slots: np.ndarray) -> np.ndarray:
            return table_of(cells, slots, count * (length + 1)).reshape(count, length + 1, width_of(slots))

        defining = in_cells(np.where(row_slots < 0, -1, cells), row_slots)
        return _Layout(
            terms,
            in_cells(cells[: system.observed], observed)[:, 1:],
            np.pad(defining, [(0, 0), (0, 0), (0, constant)], constant_values=-1),
            np.where(lasting < 0, state_slots, moving + lasting),
            noise_slots,
            np.where(initial_slots < 0, lasting, constant + initial_slots),
            common,
            moving,
            count * length * side**2 * (side + passes),
        )

    def _filtered(self, layout: _Layout) -> NormalLaw:
        system, table, size = self._system, layout.observed, layout.size
        first, following = layout.defining[:, 0], layout.defining[:, 1:]
        by_state = lambda rows: system.matrix(layout.terms, rows, layout.state, size)
        by_draws = lambda rows, slots: system.matrix(layout.terms, rows, slots, max(width_of(slots), 1))
        step = kalman.Coefficients(
            by_state(table),
            by_draws(table, layout.noise),
            by_state(following) + np.diag(np.arange(size) >= layout.moving).astype(system.dtype),
            by_draws(following, layout.noise),
            system.offsets(following),
            jnp.asarray(compact(table < 0, spare=1), system.dtype) if (table < 0).any() else None,
        )
        spread = None
        if width := width_of(layout.initial):
            spread = by_draws(first, layout.initial) + np.eye(size, width, -layout.moving, system.dtype)
        parameters = system.offsets(first), spread, step
        if not (width := width_of(layout.common)):
            return NormalLaw("Kalman-filtered normal", table, kalman.log_density, parameters)
        terms = [term for term in system.terms if term not in layout.terms]
        loadings = [system.matrix(terms, rows, layout.common, width) for rows in (table, first, following)]
        return NormalLaw("Kalman-filtered normal", table[None], _with_common_draws, (*parameters, loadings))

    def _cells_reading(self, cells: np.ndarray, terms: Sequence[Term]) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the first and the last cell of a series and a step in which it is read."""
        system, found = self._system, []
        for extreme, blank in ((np.minimum, np.iinfo(int).max), (np.maximum, -1)):
            by_column = np.full(system.width + 1, blank)
            for term in terms:
                by_index = np.full(len(term.index) + 1, blank)
                extreme.at(by_index, term.index_of, cells)
                extreme.at(by_column, system.columns(term).ravel(), by_index[:-1].repeat(term.width))
            found.append(by_column[:-1])
        return found[0], found[1]

    def _dense(self) -> NormalLaw:
        system = self._system
        columns = np.concatenate([states.ravel() for states in self._states])
        definitions = np.concatenate([rows[:-1].ravel() for rows in self._definitions])
        state_slots, draw_slots = np.full(system.width, -1), places(np.where(self._is_state, -1, 0))
        state_slots[columns] = np.arange(len(columns))
        observed, draws = np.arange(system.observed), width_of(draw_slots)
        side = max(len(columns), len(observed))
        require_room(side, draws, side=side)
        by_states = lambda rows: system.matrix(system.terms, rows, state_slots, len(columns))
        by_draws = lambda rows: system.matrix(system.terms, rows, draw_slots, draws)
        recurrence = jnp.eye(len(columns), dtype=system.dtype) - by_states(definitions)
        through_states = solve(recurrence.T, by_states(observed).T).T
        loadings, drift = (
            by_draws(observed) + times(through_states, by_draws(definitions)),
            system.offsets(definitions),
        )
        mean = None if drift is None else (through_states * drift).sum(1)
        return NormalLaw("joint normal", observed[None], _about_mean, (mean, loadings[None]))


def _with_common_draws(
    y: Any, start: Any, spread: Any, step: kalman.Coefficients, loadings: Sequence[Any]
) -> Any:
    """The marginal log density, with the draws u that are common to all series integrated out.

    The joint log density h(u) is quadratic in the common draws, so Laplace's formula for it is exact.
    """

    def joint(u: Any) -> Any:
        seen, first, drift = ((each * u).sum(-1) for each in loadings)
        first += 0 if start is None else start
        moved = step._replace(drift=drift if step.drift is None else drift + step.drift)
        return kalman.log_density(y[0] - seen, first, spread, moved).sum() - 0.5 * jnp.square(u).sum()

    origin = jnp.zeros_like(y, shape=loadings[0].shape[-1])
    slope, curvature = jax.linearize(jax.grad(joint), origin)
    lower, half_log_determinant = factorised(
        -jax.vmap(curvature)(origin + jnp.eye(len(origin), dtype=y.dtype))[None]
    )
    return joint(solved(lower, solved(lower, slope[None]), transposed=True)[0]) - half_log_determinant


def _about_mean(x: Any, mean: Any, loadings: Any) -> Any:
    return by_covariance(x if mean is None else x - mean, loadings, 0)
