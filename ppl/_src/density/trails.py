"""Follows a draw forward to everything that reads it, which is what shows that it is hidden."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.axes import followed
from ppl._src.analysis.layout import layout_of
from ppl._src.density.model import Model
from ppl._src.ir.primitives import IDENTITIES, READING, REARRANGING, is_float

# Each result element is an element of the first operand. Any other operands hold indices.
MOVES = REARRANGING | READING


@dataclasses.dataclass(frozen=True)
class Trail:
    """Equations that lead from `start` to `end`. `form` says what function of the draw `end` is."""

    draw: JaxprEqn
    start: Var
    form: Any
    steps: tuple[JaxprEqn, ...] = ()

    @property
    def end(self) -> Var:
        return self.steps[-1].outvars[0] if self.steps else self.start

    def then(self, step: JaxprEqn, form: Any) -> Trail:
        return Trail(self.draw, self.start, form, (*self.steps, step))

    def links(self) -> Iterator[tuple[JaxprEqn, Var]]:
        """Each step, with its operand that lies on the trail."""
        return zip(self.steps, [self.start, *(step.outvars[0] for step in self.steps)])

    @property
    def may_repeat(self) -> bool:
        """Whether several elements of `end` may come from one element of the draw."""
        return self.end.aval.size > 1 and any(
            step.primitive.name == "gather" or step.outvars[0].aval.size > var.aval.size
            for step, var in self.links()
        )


# (reader, position of the trail among its operands, form so far) -> the form of its result, or None to stop
Advance = Callable[[JaxprEqn, int, Any], Any]
Arrival = tuple[Trail, JaxprEqn]  # a trail, and the equation that reads its end


def only_moves(equation: JaxprEqn, position: int) -> bool:
    name, result = equation.primitive.name, equation.outvars[0].aval
    if name == "convert_element_type":
        return is_float(result) and result.dtype.itemsize >= min(4, equation.invars[0].aval.dtype.itemsize)
    fill = equation.params.get("fill_value")
    return position == 0 and (name in MOVES or name in IDENTITIES) and (fill is None or bool(np.isnan(fill)))


def extensions(model: Model, trail: Trail, advance: Advance) -> list[Trail]:
    """The trail and its extensions, for as long as each variable has a single reader."""
    found = []
    while reader := model.only_reader(trail.end):
        found.append(trail)
        form = advance(reader, reader.invars.index(trail.end), trail.form)
        if form is None:
            return found
        trail = trail.then(reader, form)
    return [*found, trail]


def arrivals_of(
    model: Model, trail: Trail, advance: Advance, is_goal: Callable[..., bool], as_one: bool = True
) -> list[Arrival]:
    """Where the draw is read, if every way leads to a different `is_goal(trail, reader)`; else none.

    If the goals are to be drawn `as_one` array, they must have one dtype.
    """
    found, seen, pending = [], set(), [trail]
    while pending:
        trail = pending.pop()
        for reader in model.readers[trail.end]:
            if reader is None or reader in seen:
                return []
            seen.add(reader)
            if is_goal(trail, reader):
                found.append((trail, reader))
            elif (form := advance(reader, reader.invars.index(trail.end), trail.form)) is not None:
                pending.append(trail.then(reader, form))
            else:
                return []
    goals = [reader for _, reader in found]
    if len(goals) > 1:
        behind = model.graph.ancestry(var for goal in goals for var in goal.invars)
        if not set(goals).isdisjoint(behind) or (
            as_one and len({goal.outvars[0].aval.dtype for goal in goals}) > 1
        ):
            return []
    return found


def axis_along(model: Model, steps: Sequence[JaxprEqn], start: Var, axis: int) -> int | None:
    """Where an axis of `start` ends up, if the steps keep its indices apart."""
    axes = followed(steps, model.graph, {start: axis})
    return axes and axes[steps[-1].outvars[0] if steps else start]  # type: ignore[return-value]


def long_axes(var: Var) -> list[int]:
    return [axis for axis, size in enumerate(var.aval.shape) if size > 1]


def is_private(arrivals: Sequence[Arrival]) -> bool:
    """Whether each element that is drawn or computed there has a hidden element to itself."""
    (trail, reader), *others = arrivals
    return not (others or trail.may_repeat or reader.outvars[0].aval.size > trail.end.aval.size)


def places_read(model: Model, row: Var, axis: int) -> list[int]:
    """The places along the axis that are read in some row."""
    layouts = [(step and layout_of(step, model.graph), step) for step in model.readers[row]]
    if not all(
        layout and step.invars[0] is row and step.primitive.name in (*REARRANGING, *READING)
        for layout, step in layouts
    ):
        return list(range(row.aval.shape[axis]))
    read = functools.reduce(
        masks.either, (layout.backward(0, masks.ALL)[0] for layout, _ in layouts if layout)
    )
    return np.flatnonzero(
        np.moveaxis(masks.broadcast(read, row.aval.shape), axis, 0).reshape(row.aval.shape[axis], -1).any(1)
    ).tolist()
