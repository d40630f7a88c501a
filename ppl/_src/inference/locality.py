"""Which draws are one observation's own: each of their elements goes into a single observation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax.extend.core import JaxprEqn

from ppl._src.analysis.axes import axis_after
from ppl._src.inference.simulator import Analysis, Draw, Simulator
from ppl._src.ir.graph import Graph
from ppl._src.ir.program import Program

# For each draw that a value depends on, the value's axes that follow an axis of that draw, index by index.
# The loops around the value count as the axes -1, -2 and so on, from the innermost.
Rows = Mapping[Draw, frozenset[int]]


def _met(facts: Sequence[Rows]) -> Rows:
    found: dict[Draw, frozenset[int]] = {}
    for fact in facts:
        for draw, axes in fact.items():
            found[draw] = found.get(draw, axes) & axes
    return found


def _moved(fact: Rows, where: Mapping[int, int | None]) -> Rows:
    """Loops' axes stay where they are."""
    after = lambda axes: (axis if axis < 0 else where.get(axis) for axis in axes)
    return {draw: frozenset(a for a in after(axes) if a is not None) for draw, axes in fact.items()}


class _Following(Analysis[Rows]):
    def __init__(self) -> None:
        self._graph = Graph(Program((), (), (), {}))

    def constant(self) -> Rows:
        return {}

    def drawn(self, draw: Draw, parameters: Sequence[Rows]) -> Rows:
        shape, facts = draw.equation.outvars[0].aval.shape, []
        for var, fact in zip(draw.equation.invars, parameters):
            # A parameter's rows line up with the draw's, before any axis of categories.
            own = var.aval.shape
            is_aligned = len(own) >= len(shape) and all(a in (1, b) for a, b in zip(own, shape))
            facts.append(_moved(fact, {axis: axis for axis in range(len(shape) * is_aligned)}))
        return _met(
            [*facts, {draw: frozenset(a for a, n in enumerate(draw.shape, -len(draw.lengths)) if n > 1)}]
        )

    def computed(self, equation: JaxprEqn, operands: Sequence[Rows], repeats: int) -> Rows:
        def after(index: int, fact: Rows) -> Rows:
            axes = {axis for own in fact.values() for axis in own if axis >= 0 and len(equation.outvars) == 1}
            return _moved(fact, {axis: axis_after(equation, self._graph, {index: axis}) for axis in axes})

        return _met([after(index, fact) for index, fact in enumerate(operands)])

    def carried(self, first: Rows, following: Rows) -> Rows:
        return dict.fromkeys([*first, *following], frozenset())

    def entering(self, fact: Rows, is_scanned: bool) -> Rows:
        return {d: frozenset(a - (is_scanned or a < 0) for a in axes) for d, axes in fact.items()}

    def stacked(self, fact: Rows) -> Rows:
        return {draw: frozenset(axis + 1 for axis in axes) for draw, axes in fact.items()}


def own_draws(simulator: Simulator, name: str) -> frozenset[Draw]:
    """The draws behind a name that no two of its observations share. A single observation has none."""
    var, shape = simulator.names[name], simulator.type_of(name).shape
    rank = max((d.law.event_rank for d in simulator.sources[var] if d.shape == shape), default=0)
    axes = {axis for axis, size in enumerate(shape[: len(shape) - rank]) if size > 1}
    rows = simulator.follow(_Following())[var] if axes else {}
    return frozenset(draw for draw, followed in rows.items() if axes <= followed)
