"""What the program shows of a spline: which values vary within a piece, and where the knots are."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import axes
from ppl._src.analysis.linearity import narrows
from ppl._src.inversion.solvers import lookups
from ppl._src.inversion.solvers.regions import Diagonal, Region
from ppl._src.ir.primitives import COMPARISONS, is_float

CHOICES = {"max", "min", "abs"}


class NotASpline(Exception):
    pass


class Plan(NamedTuple):
    """`smooth` variables vary within a piece. `tests` compare a copy of x, or of |x|, with a leaf."""

    smooth: set[Var]
    tests: list[tuple[JaxprEqn, Var, bool]]


def plan_of(region: Region) -> Plan:
    derivation, (x,) = region.derivation, region.inputs
    # Each element of a copy is x, or is constant within a piece. True marks a copy of |x|.
    smooth, copies, tests = {x}, {x: False}, []
    for equation in region.equations:
        name, result = equation.primitive.name, equation.outvars[0]
        moving = [var for var in equation.invars if var in smooth]
        if not moving:
            continue
        is_copy = all(var in copies for var in moving) and len({copies[var] for var in moving}) == 1
        others = [var for var in equation.invars if var not in smooth]
        if name in (*COMPARISONS, "max", "min") and is_copy and others and others[0] in region.leaves:
            tests.append((equation, others[0], copies[moving[0]]))
        elif name in (*COMPARISONS, "max", "min", "eq", "ne") and result.aval.size != x.aval.size:
            raise NotASpline
        if name in (*COMPARISONS, "eq", "ne", "is_finite"):
            continue
        if narrows(equation) or not is_float(result.aval):
            raise NotASpline
        smooth.add(result)
        if is_copy and (name in CHOICES or name == "select_n" or derivation.layout(equation)):
            copies[result] = name == "abs" or copies[moving[0]]
    return Plan(smooth, tests)


def has_flat_piece(region: Region, plan: Plan) -> bool:
    """Whether a bound or a constant case decides the output, as in `minimum(x, limit)`: that is no spline."""
    waiting = {(region.outputs[0], False)}
    while waiting:
        var, is_case = waiting.pop()
        if var in region.inputs:
            continue
        equation = region.derivation.graph.producer[var]
        name, moving = equation.primitive.name, plan.smooth.intersection(equation.invars)
        if name in ("select_n", "max", "min"):
            if not plan.smooth.issuperset(equation.invars[name == "select_n" :]):
                return True
            waiting |= {(operand, True) for operand in moving}
        # Further inside a case, a bound may only guard the values that the case does not take.
        elif len(moving) == 1 and not is_case:
            waiting.add((moving.pop(), False))
    return False


@dataclasses.dataclass(frozen=True)
class Spline:
    """A region with a plan, in which each element is mapped on its own."""

    diagonal: Diagonal
    plan: Plan

    @functools.cached_property
    def _followed(self) -> list[dict[Var, int]]:
        region, x = self.diagonal.region, self.diagonal.x
        along = lambda axis: axes.followed(region.equations, region.derivation.graph, {x: axis}) or {}
        return [along(axis) for axis, size in enumerate(x.aval.shape) if size > 1]

    def stacked(self, var: Var, array: Any) -> Any:
        """An array that broadcasts to a variable of the region, as [the rest, *x.shape]."""
        own = [found[var] for found in self._followed]
        order = [*(axis for axis in range(var.aval.ndim) if axis not in own), *own]
        return (
            jnp.broadcast_to(array, var.aval.shape).transpose(order).reshape(-1, *self.diagonal.x.aval.shape)
        )

    def like_x(self, var: Var, array: Any) -> Any:
        """The same, for a variable that is as large as x."""
        is_same = var.aval.shape == self.diagonal.x.aval.shape
        own = [found[var] for found in self._followed]
        return (
            array if not np.ndim(array) or (is_same and own == sorted(own)) else self.stacked(var, array)[0]
        )

    def knots(self, leaves: Sequence[Any]) -> list[Any]:
        """Every value with which x is compared: numbers, and stacks of arrays."""
        region = self.diagonal.region
        values, graph = dict(zip(region.leaves, leaves)), region.derivation.graph
        stacks, seen, numbers = [], set(), set[float]()
        for equation, leaf, mirrored in self.plan.tests:
            if graph.is_static(leaf) and leaf.aval.size == 1:  # bounds repeat, and each knot costs a piece
                number = float(graph.static(leaf).item())
                numbers |= {number, -number, 0.0} if mirrored else {number}
            elif (leaf, mirrored) not in seen:
                seen.add((leaf, mirrored))
                stacks.append(
                    self.stacked(equation.outvars[0], values[leaf]).astype(self.diagonal.x.aval.dtype)
                )
                stacks += [-stacks[-1]] if mirrored else []
                numbers |= {0.0} if mirrored else set()
        if len(numbers) + sum(map(len, stacks)) > 2 * lookups.MAX_KNOTS:
            raise NotASpline
        return [*(np.full((1,), number, self.diagonal.x.aval.dtype) for number in sorted(numbers)), *stacks]
