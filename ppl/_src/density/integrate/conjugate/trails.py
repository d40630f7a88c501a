"""Follows a draw forward to everything that reads it, which is what shows that it is hidden."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import followed
from ppl._src.analysis.plates import Plates
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import IDENTITIES, is_float
from ppl._src.ir.program import Program
from ppl._src.laws.continuous import UNIFORM
from ppl._src.laws.law import Law, law_of

# Each result element is an element of the first operand. Any other operands hold indices.
MOVES = {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "rev",
    "slice",
    "tile",
    "gather",
    "dynamic_slice",
}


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


class Readers:
    """Who reads each variable of a program. None stands for whoever reads its outputs."""

    def __init__(self, program: Program) -> None:
        self.program, self.graph = program, Graph(program)
        live = set(self.graph.ancestry(program.outputs))
        equations = [equation for equation in program.equations if equation in live]
        self.of = dataclasses.replace(program, equations=tuple(equations)).readers()
        # A fixed key makes a constant, and a key that `vmap` shares is left for the lineage to refuse.
        keyed = program.descendants(program.inputs)
        self._draws = {
            e: None
            for e in equations
            if e.primitive is draw_p
            and e.invars[0] in keyed
            and all(axes[0] is not None for axes in e.params["in_axes"])
        }

    def draws(self, *laws: Law) -> list[JaxprEqn]:
        return [draw for draw in self._draws if self.is_draw(draw, *laws)]

    def is_draw(self, equation: JaxprEqn, *laws: Law) -> bool:
        """Of one of these laws, or of any if none is given."""
        return equation in self._draws and (not laws or law_of(equation) in laws)

    def sole(self, var: Var) -> JaxprEqn | None:
        return self.of[var][0] if len(self.of[var]) == 1 else None

    def number(self, var: Var) -> float | None:
        """The value of a scalar that is known at trace time."""
        is_known = var.aval.size == 1 and self.graph.is_static(var)
        return float(self.graph.static(var).item()) if is_known else None

    def unit_uniforms(self) -> list[JaxprEqn]:
        return [draw for draw in self.draws(UNIFORM) if list(map(self.number, draw.invars[1:])) == [0, 1]]

    def chain(self, trail: Trail, advance: Advance) -> list[Trail]:
        """The trail and its extensions, for as long as each variable has a single reader."""
        found = []
        while reader := self.sole(trail.end):
            found.append(trail)
            form = advance(reader, reader.invars.index(trail.end), trail.form)
            if form is None:
                return found
            trail = trail.then(reader, form)
        return [*found, trail]

    def arrivals(self, trail: Trail, advance: Advance, is_goal: Callable[..., bool]) -> list[Arrival]:
        """Where the draw is read, if every way leads to a different `is_goal(trail, reader)`; else none."""
        found, seen, pending = [], set(), [trail]
        while pending:
            trail = pending.pop()
            for reader in self.of[trail.end]:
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
        if len(goals) > 1:  # they will be drawn as one array
            behind = self.graph.ancestry(var for goal in goals for var in goal.invars)
            if not set(goals).isdisjoint(behind) or len({goal.outvars[0].aval.dtype for goal in goals}) > 1:
                return []
        return found

    def in_same_plates(self, *draws: JaxprEqn) -> bool:
        """A draw made outside a plate is shared with other members, which this program does not show."""
        variables = [var for draw in draws for var in (draw.invars[0], draw.outvars[0])]
        keys = {draw.invars[0].aval.mat.varying for draw in draws}
        return len(keys) == 1 and len(set(map(self._plates.of, variables))) == 1

    def axis_along(self, steps: Sequence[JaxprEqn], start: Var, axis: int) -> int | None:
        """Where an axis of `start` ends up, if the steps keep its indices apart."""
        axes = followed(steps, self.graph, {start: axis})
        return axes and axes[steps[-1].outvars[0] if steps else start]  # type: ignore[return-value]

    @functools.cached_property
    def _plates(self) -> Plates:
        return Plates(self.program)


def long_axes(var: Var) -> list[int]:
    return [axis for axis, size in enumerate(var.aval.shape) if size > 1]


def is_private(arrivals: Sequence[Arrival]) -> bool:
    """Whether each element that is drawn or computed there has a hidden element to itself."""
    (trail, reader), *others = arrivals
    return not (others or trail.may_repeat or reader.outvars[0].aval.size > trail.end.aval.size)
