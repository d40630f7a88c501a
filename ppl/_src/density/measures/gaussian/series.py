"""Lays out a system with loops as series for the Kalman filter.

The system's rows are the observations, then the first and the following states of each `Chain`. The filter
applies if every row reads states of a single step, once the chains are shifted to line up. A draw that one
step reads is that step's noise; one that several read, such as a hidden slope, joins the state. Steps may
have any number of observations, or none. Otherwise the states are solved for, and the covariance is dense.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve

from ppl._src.density.measures.gaussian import kalman
from ppl._src.density.measures.gaussian.blocks import by_covariance
from ppl._src.density.measures.gaussian.factors import times
from ppl._src.density.measures.gaussian.indexing import compact, numbered, picked, places, table_of, width_of
from ppl._src.density.measures.gaussian.limits import fits, require_room
from ppl._src.density.measures.gaussian.opening import Chain
from ppl._src.density.measures.gaussian.system import Plan, System

_UNSET = np.iinfo(np.int64).min // 2  # as a step


class Series:
    def __init__(self, system: System, chains: Sequence[Chain]) -> None:
        self._system, self._chains = system, chains
        # For each chain, by step and lane: the columns of its states, and the rows that define them.
        # There is one more of those rows than of steps.
        self._states, self._definitions = [], []
        starts = iter(system.row_starts[-2 * len(chains) :])
        for chain in chains:
            grid = numbered(chain.previous.aval.shape).reshape(chain.previous.aval.shape[0], -1)
            in_order = grid[::-1] if chain.reverse else grid
            self._states.append(system.starts[chain.previous] + in_order)
            self._definitions.append(np.concatenate([next(starts) + grid[:1], next(starts) + in_order]))
        self._is_state = np.zeros(system.width, bool)
        for states in self._states:
            self._is_state[states] = True

    def plan(self) -> Plan | None:
        """None if some series has more observations than draws."""
        system = self._system
        if system.has_lookups:
            return self._dense()
        ties = [
            (rows.ravel(), states[np.clip(np.arange(len(rows)) - lag, 0, len(states) - 1)].ravel())
            for rows, states in zip(self._definitions, self._states)
            for lag in (0, 1)
        ]
        rows, columns, count = system.groups(system.terms, ties)
        draws = np.bincount(columns[~self._is_state] + 1, minlength=count + 1)[1:]
        if (np.bincount(rows[: system.observed]) > draws).any():
            return None
        steps = self._steps()
        return (None if steps is None else self._filtered(steps, rows, columns, count)) or self._dense()

    def _steps(self) -> np.ndarray | None:
        """The step of each row, from -1 for those that give the first state; None if a row has several."""
        system, timed = self._system, []
        for chain, states, definitions in zip(self._chains, self._states, self._definitions):
            step_of = np.full(system.width, -1)
            step_of[states] = np.arange(len(states))[:, None]
            pairs = [(definitions.ravel(), np.arange(-1, len(states)).repeat(states.shape[1]))]
            for term in (term for term in system.terms if term.source is chain.previous):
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

    def _filtered(self, steps: np.ndarray, rows: np.ndarray, columns: np.ndarray, count: int) -> Plan | None:
        system, length = self._system, int(steps.max()) + 1
        cells = np.where(rows < 0, -1, rows * (length + 1) + steps + 1)
        observed = places(cells[: system.observed])

        lanes = places(np.concatenate([columns[states[0]] for states in self._states]))
        state_slots, row_slots = np.full(system.width, -1), np.full(system.size, -1)
        stops = np.cumsum([states.shape[1] for states in self._states])
        for states, definitions, own in zip(self._states, self._definitions, np.split(lanes, stops[:-1])):
            state_slots[states], row_slots[definitions] = own, own
        earliest, latest = self._cells_reading(cells)
        is_draw = ~self._is_state & (latest >= 0)
        lasting = places(np.where(is_draw & (earliest < latest), columns, -1))
        is_initial = latest % (length + 1) == 0
        noise_slots, initial_slots = (
            places(np.where(is_draw & (earliest == latest) & (is_initial == which), latest, -1))
            for which in (False, True)
        )
        moving, constant, shocks = width_of(lanes), width_of(lasting), max(width_of(noise_slots), 1)
        state_slots = np.where(lasting < 0, state_slots, moving + lasting)
        size, side = moving + constant, moving + constant + width_of(observed)
        is_cheaper = length * side**3 <= max(system.observed * system.width**2 / count**3, 2**24)
        if not (fits(count, length, side, side=side) and fits(length, side, side + shocks) and is_cheaper):
            return None

        in_cells = lambda cells, slots: table_of(cells, slots, count * (length + 1)).reshape(
            count, length + 1, -1
        )
        table = in_cells(cells[: system.observed], observed)[:, 1:]
        states = in_cells(np.where(row_slots < 0, -1, cells), row_slots)
        states = np.pad(states, [(0, 0), (0, 0), (0, constant)], constant_values=-1)
        first, following = states[:, 0], states[:, 1:]
        held = np.diag(np.arange(size) >= moving).astype(system.dtype)
        step = kalman.Step(
            system.matrix(system.terms, table, state_slots, size),
            system.matrix(system.terms, table, noise_slots, shocks),
            system.matrix(system.terms, following, state_slots, size) + held,
            system.matrix(system.terms, following, noise_slots, shocks),
            system.offsets(following),
            jnp.asarray(_in_full(compact(table < 0), table), system.dtype) if (table < 0).any() else None,
        )
        initial_slots = np.where(initial_slots < 0, lasting, constant + initial_slots)
        width = max(width_of(initial_slots), 1)
        spread = system.matrix(system.terms, first, initial_slots, width)
        spread += np.eye(size, width, -moving, system.dtype)
        return Plan(
            "Kalman-filtered normal", table, kalman.log_density, (system.offsets(first), spread, step)
        )

    def _cells_reading(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each column, the first and the last cell of a series and a step in which it is read."""
        system, found = self._system, []
        for extreme, blank in ((np.minimum, np.iinfo(int).max), (np.maximum, -1)):
            by_column = np.full(system.width + 1, blank)
            for term in system.terms:
                by_index = np.full(len(term.index) + 1, blank)
                extreme.at(by_index, term.index_of, cells)
                extreme.at(by_column, system.columns(term).ravel(), by_index[:-1].repeat(term.width))
            found.append(by_column[:-1])
        return found[0], found[1]

    def _dense(self) -> Plan:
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
        return Plan("joint normal", observed[None], _about_mean, (mean, loadings[None]))


def _in_full(flags: np.ndarray, table: np.ndarray) -> np.ndarray:
    return np.broadcast_to(flags, (*flags.shape[:-1], table.shape[-1]))


def _about_mean(x: jnp.ndarray, mean: jnp.ndarray | None, loadings: jnp.ndarray) -> jnp.ndarray:
    return by_covariance(x if mean is None else x - mean, loadings, 0)
