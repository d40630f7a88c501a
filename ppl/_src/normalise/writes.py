"""Turns a loop's reads of what earlier steps wrote into a state: the last few values written.

An element that is read `lag` steps after it was written, at every step, comes from the state of that lag.
In the first `lag` steps it comes from the array as it was before the loop, which so gives the first state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Carry, Loop
from ppl._src.normalise.arranging import arranged, offsets
from ppl._src.normalise.schedule import MAX_LAG, UNREAD


class Access(NamedTuple):
    """A variable of the body, and where in an array its elements lie at each step, in the order of running.

    A read sees the first `version` writes of its own step.
    """

    var: Var
    positions: np.ndarray
    version: int = 0


class WriteLog:
    """The `writes` of each step into an array whose first elements were those of the `initial` arrays."""

    def __init__(
        self, editor: Analysed, loop: Loop, initial: Sequence[Var], writes: Sequence[Access]
    ) -> None:
        self._editor, self._loop, self._initial, self._writes = editor, loop, initial, writes
        self.outer, self.inner = Builder(), Builder()
        self._columns = offsets([write.var for write in writes])
        self._written = np.concatenate([w.positions.reshape(loop.length, -1) for w in writes], 1)
        self._span = loop.length * len(writes) + 1
        versions = np.repeat(np.arange(len(writes)), np.diff(self._columns))
        keys = self._key(self._written, np.arange(loop.length)[:, None], versions).ravel()
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        # For each lag and each element written, where its first value lies; -1 if that is never read.
        self._firsts = np.full((MAX_LAG + 1, self._columns[-1]), -1)
        self._lagged = {(0, i): write.var for i, write in enumerate(writes)}
        self._scanned: dict[Var, Var] = {}

    def _key(self, positions: np.ndarray, turns: np.ndarray | int, versions: np.ndarray | int) -> np.ndarray:
        return positions * self._span + turns * len(self._writes) + versions

    @property
    def is_ambiguous(self) -> bool:
        """Whether one write puts several values in the same place."""
        return bool(((np.diff(self._keys) == 0) & (self._keys[1:] >= 0)).any())

    @property
    def rewrites(self) -> bool:
        """Whether some place is written in several steps."""
        places, turns = np.divmod(self._keys[self._keys >= 0], self._span)
        return bool(((np.diff(places) == 0) & (np.diff(turns // len(self._writes)) > 0)).any())

    def reads_ahead(self, read: Access) -> bool:
        """Whether the read sees an entry that is first written in a later step."""
        positions = read.positions.reshape(self._loop.length, -1)
        is_unwritten = self.last_writes(positions, np.arange(len(positions))[:, None] + 1)[0] < 0
        return bool((is_unwritten & (positions >= 0) & self.overwrites(positions)).any())

    def overwrites(self, positions: np.ndarray) -> np.ndarray:
        return np.isin(positions, self._written)

    def last_writes(
        self, positions: np.ndarray, turns: np.ndarray | int, version: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The turn of the last earlier write to each position, or -1; and its column among the writes."""
        before = np.searchsorted(self._keys, self._key(positions, turns, version)) - 1
        is_written = (positions >= 0) & (before >= 0) & (self._keys[before] // self._span == positions)
        turn, column = np.divmod(self._order[before], self._columns[-1])
        return np.where(is_written, turn, -1), column

    def read(self, read: Access) -> Var | None:
        """A variable of the body with the value that is read; None unless each element has a constant lag."""
        turns = np.arange(self._loop.length)[:, None]
        positions = read.positions.reshape(len(turns), -1)
        written, columns = self.last_writes(positions, turns, read.version)
        is_fresh, lags, column = (written < 0).all(0), turns[-1] - written[-1], columns[-1]
        is_regular = np.where(turns < lags, written < 0, (written == turns - lags) & (columns == column))
        is_regular |= positions == UNREAD
        if (positions == -1).any() or not (is_fresh | (is_regular.all(0) & (lags <= MAX_LAG))).all():
            return None
        if (firsts := self._with_firsts(read, np.where(is_fresh, 0, lags), column)) is None:
            return None
        self._firsts = firsts
        writes = np.searchsorted(self._columns, column, "right") - 1
        sources = list(dict.fromkeys(zip(lags[~is_fresh].tolist(), writes[~is_fresh].tolist())))
        parts = [self._state(*source) for source in sources]
        starts, numbers = offsets(parts), np.zeros(len(lags), int)
        for (lag, write), start in zip(sources, starts):
            is_own = (lags == lag) & (writes == write)
            numbers[is_own] = start + column[is_own] - self._columns[write]
        if is_fresh.any():
            parts.append(self.scan(read.positions if is_fresh.all() else positions[:, is_fresh]))
            numbers[is_fresh] = starts[-1] + np.arange(is_fresh.sum())
        nothing = Graph(self._loop.body.computing(()))  # the old equations are about to change
        return arranged(self.inner, nothing, parts, numbers.reshape(read.var.aval.shape), self._loop.where)

    def _with_firsts(self, read: Access, lags: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
        """The first states, with what this read needs; None if it needs two values in one of them."""
        firsts = self._firsts.copy()
        for turn in range(lags.max()):
            positions = read.positions[turn].ravel()
            is_needed = (turn < lags) & (positions >= 0)
            slots, positions = (lags[is_needed] - turn, columns[is_needed]), positions[is_needed]
            earlier, firsts[slots] = firsts[slots], positions
            if ((earlier >= 0) & (earlier != positions)).any() or (firsts[slots] != positions).any():
                return None
        return firsts

    def _state(self, lag: int, write: int) -> Var:
        for earlier in range(1, lag + 1):
            self._lagged.setdefault((earlier, write), Var(self._writes[write].var.aval))
        return self._lagged[lag, write]

    def from_initial(self, positions: np.ndarray) -> Var:
        return arranged(self.outer, self._editor.graph, self._initial, positions, self._loop.where)

    def scan(self, positions: np.ndarray, var: Var | None = None) -> Var:
        """A variable of the body that holds these elements of the initial array, at each step."""
        var = var or Var(self._initial[0].aval.update(shape=positions.shape[1:]))
        self._scanned[var] = self.from_initial(positions[:: -1 if self._loop.reverse else 1])
        return var

    def applied(self, loop: Loop, values: dict[Var, Var]) -> Loop:
        """The loop with its new states and scanned inputs, and with the new definitions in `values`."""
        carries = loop.carries
        for (lag, write), previous in self._lagged.items():
            if lag:
                firsts = self._firsts[lag, slice(*self._columns[write : write + 2])]
                first = self.from_initial(firsts.reshape(previous.aval.shape))
                carries.append(Carry(first, previous, self._lagged[lag - 1, write]))
        loop = loop.having(carries=carries, scanned=self._scanned, dropped=values)
        body = Editor(loop.body)
        for var, value in values.items():
            self.inner.alias(var, value, loop.where)
        body.apply(Replacement.of(self.inner))
        return loop.with_body(body.program)
