"""Which draws are one observation's own: each of their elements goes into a single observation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from ppl._src.analysis.axes import axis_after
from ppl._src.density.simulator import Analysis, Draw, Simulator
from ppl._src.ir.graph import Graph
from ppl._src.ir.program import Program


class Followed(NamedTuple):
    """A value's axes that follow an axis of a draw, index by index, after the one-to-one moves of a `route`.

    The loops around the value count as the axes -1, -2 and so on, from the innermost.
    """

    axes: frozenset[int] = frozenset()
    route: tuple[Any, ...] = ()


Rows = Mapping[Draw, Followed]  # for each draw that a value depends on
IS_OWN = "ppl_is_own"  # marks a stored draw whose elements each served one observation
_ONE_TO_ONE = ("reshape", "concatenate", "rev", "slice", "pad", "stack")


def _met(facts: Sequence[Rows]) -> Rows:
    found: dict[Draw, Followed] = {}
    for fact in facts:
        for draw, own in fact.items():
            other = found.get(draw, own)
            found[draw] = own._replace(axes=own.axes & other.axes) if own.route == other.route else Followed()
    return found


def _mapped(fact: Rows, where: Callable[[int], int | None]) -> Rows:
    after = lambda axes: frozenset(axis for axis in map(where, axes) if axis is not None)
    return {draw: own._replace(axes=after(own.axes)) for draw, own in fact.items()}


def _moved(fact: Rows, where: Mapping[int, int | None]) -> Rows:
    """Loops' axes stay where they are."""
    return _mapped(fact, lambda axis: axis if axis < 0 else where.get(axis))


def _long_axes(shape: Sequence[int], first: int = 0) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(shape, first) if size > 1)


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
        return _met([*facts, {draw: Followed(_long_axes(draw.shape, -len(draw.lengths)))}])

    def computed(self, equation: JaxprEqn, operands: Sequence[Rows], repeats: int) -> Rows:
        def after(index: int, fact: Rows) -> Rows:
            axes = {a for own in fact.values() for a in own.axes if a >= 0 and len(equation.outvars) == 1}
            found = dict(_moved(fact, {a: axis_after(equation, self._graph, {index: a}) for a in axes}))
            if equation.primitive.name in _ONE_TO_ONE:
                before, made = (_long_axes(v.aval.shape) for v in (equation.invars[index], *equation.outvars))
                for draw, own in fact.items():
                    if before <= own.axes and not made <= found[draw].axes:
                        found[draw] = Followed(found[draw].axes | made, (*own.route, equation, index))
            return found

        return _met([after(index, fact) for index, fact in enumerate(operands)])

    def carried(self, first: Rows, following: Rows) -> Rows:
        return dict.fromkeys([*first, *following], Followed())

    def entering(self, fact: Rows, is_scanned: bool) -> Rows:
        return _mapped(fact, lambda axis: axis - (is_scanned or axis < 0))

    def stacked(self, fact: Rows) -> Rows:
        return _mapped(fact, lambda axis: axis + 1)


def own_draws(simulator: Simulator, name: str) -> frozenset[Draw]:
    """The draws behind a name that no two of its observations share. A single observation has none."""
    var, shape = simulator.names[name], simulator.type_of(name).shape
    rank = max((d.law.event_rank for d in simulator.sources[var] if d.shape == shape), default=0)
    axes = _long_axes(shape[: len(shape) - rank])
    rows = simulator.follow(_Following())[var] if axes else {}
    return frozenset(draw for draw, own in rows.items() if axes <= own.axes)
