"""Applies rules to equations until no cell can rise."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from jax.extend.core import JaxprEqn, Literal, Var

from ppl._src.engine.cell import Cell

C = TypeVar("C", bound=Cell)

# (equation, cells of its operands, cells of its outputs) -> better cells for both, with None for "no news".
Update = tuple[Sequence[C | None], Sequence[C | None]] | None
Rule = Callable[[JaxprEqn, list[C], list[C]], Update[C]]


def paired(equation: JaxprEqn, news: Update[C]) -> list[tuple[Var | Literal, C | None]]:
    """Each cell that a rule returned, with its operand or output."""
    if news is None:
        return []
    if [len(cells) for cells in news] != [len(equation.invars), len(equation.outvars)]:
        raise ValueError(
            f"Expected the rule for `{equation.primitive.name}` to return None, or lists of"
            f" {len(equation.invars)} and {len(equation.outvars)} cells, but got {news!r:.200}."
        )
    return list(zip((*equation.invars, *equation.outvars), (*news[0], *news[1])))


class Worklist(Generic[C]):
    """The engine. It always takes the earliest equation that has news, and can be resumed."""

    def __init__(self, cell_type: type[C], rule: Rule[C], equations: Iterable[JaxprEqn]) -> None:
        self._cell_type = cell_type
        self._rule = rule
        self.cells: dict[Var, C] = {}
        self.position: dict[JaxprEqn, tuple[int, ...]] = {}
        self._neighbours: dict[Var, dict[JaxprEqn, None]] = collections.defaultdict(dict)
        self._queue: list[tuple[tuple[int, ...], JaxprEqn]] = []
        self._queued: set[JaxprEqn] = set()
        self._retired: set[JaxprEqn] = set()
        self._add(equations, ())

    def __getitem__(self, atom: Var | Literal) -> C:
        if isinstance(atom, Literal):
            return self._cell_type.new(atom.val)
        cell = self.cells.get(atom)
        if cell is None:
            cell = self.cells[atom] = self._cell_type.unknown(atom.aval)
        return cell

    @property
    def equations(self) -> list[JaxprEqn]:
        """In order, after any replacements."""
        return sorted(self.position, key=self.position.__getitem__)

    def update(self, atom: Var | Literal, news: C | None) -> None:
        if news is None or isinstance(atom, Literal):
            return
        old = self[atom]
        joined = old.join(news)
        if joined is not old and joined != old:
            self.cells[atom] = joined
            for equation in self._neighbours[atom]:
                self._enqueue(equation)

    def forget(self, var: Var) -> None:
        del self.cells[var]

    def retire(self, equation: JaxprEqn) -> None:
        """Never visits the equation again."""
        self._retired.add(equation)
        for atom in (*equation.invars, *equation.outvars):
            if not isinstance(atom, Literal):
                self._neighbours[atom].pop(equation, None)

    def replace(self, equation: JaxprEqn, replacements: Iterable[JaxprEqn]) -> None:
        self.retire(equation)
        self._add(replacements, self.position.pop(equation))

    def run(self) -> None:
        while self._queue:
            _, equation = heapq.heappop(self._queue)
            self._queued.remove(equation)
            if equation in self._retired:
                continue
            inputs, outputs = equation.invars, equation.outvars
            news = self._rule(equation, [self[atom] for atom in inputs], [self[var] for var in outputs])
            for atom, cell in paired(equation, news):
                self.update(atom, cell)

    def _add(self, equations: Iterable[JaxprEqn], prefix: tuple[int, ...]) -> None:
        for index, equation in enumerate(equations):
            self.position[equation] = (*prefix, index)
            for atom in (*equation.invars, *equation.outvars):
                if not isinstance(atom, Literal):
                    self._neighbours[atom][equation] = None
            self._enqueue(equation)

    def _enqueue(self, equation: JaxprEqn) -> None:
        if equation not in self._queued:
            self._queued.add(equation)
            heapq.heappush(self._queue, (self.position[equation], equation))
