"""An editor that also knows the ranges of its variables and the bodies of its loops."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.ranges import Ranges
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.loops import Loop
from ppl._src.ir.primitives import ELEMENTWISE, READING, REARRANGING, may_change_values
from ppl._src.ir.program import Circuit

_SAME_VALUE = ("copy", "pvary", "stop_gradient", "convert_element_type", "broadcast_in_dim")


class Analysed(Editor):
    """An editor with the ranges of its variables.

    A new definition takes no value that the old one could not, so a range stays true after an edit.
    """

    def __init__(self, circuit: Circuit, sources: Iterable[Var] | None = None) -> None:
        super().__init__(circuit, sources)
        self._loops: dict[JaxprEqn, Loop] = {}

    def loop(self, scan: JaxprEqn) -> Loop:
        if scan not in self._loops:
            self._loops[scan] = Loop.of(scan, self.constants)
        return self._loops[scan]

    def used(self, equation: JaxprEqn) -> set[Var]:
        """The equation's outputs that are read."""
        return {var for var in equation.outvars if self.readers[var]}

    def _index(self, circuit: Circuit) -> None:
        super()._index(circuit)
        self.ranges = Ranges(self.graph)

    def apply(self, replacement: Replacement) -> list[JaxprEqn]:
        added = super().apply(replacement)
        self.ranges.forget(var for equation in added for var in equation.outvars)
        return added

    def value_of(self, var: Var) -> float | None:
        """The one value that all the variable's elements are known to have."""
        if not self.graph.is_static(var):
            return None
        low, high, _ = self.ranges[var]
        return low if low == high else None

    def are_equal(self, one: Var, other: Var, depth: int = 6) -> bool:
        """Whether two operands of one elementwise step hold the same values."""
        one, other = self.unspread(one), self.unspread(other)
        if self.graph.is_static(one) and self.graph.is_static(other):
            return bool(np.all(self.graph.static(one) == self.graph.static(other)))
        first, second = (self.graph.producer.get(var) for var in (one, other))
        if one is other or not (first and second and depth and first.primitive is second.primitive):
            return one is other
        is_plain = first.primitive.name in ELEMENTWISE or first.primitive.name in REARRANGING | READING
        return (
            is_plain
            and first.params == second.params
            and all(
                a.aval.shape == b.aval.shape and self.are_equal(a, b, depth - 1)
                for a, b in zip(first.invars, second.invars)
            )
        )

    def unspread(self, var: Var) -> Var:
        """The variable before the steps that change neither its values, nor their dtype, nor their axes."""
        while maker := self.graph.maker(var, _SAME_VALUE, ()):
            before = maker.invars[0].aval
            if before.dtype != var.aval.dtype or before.ndim not in (0, var.aval.ndim):
                break
            var = maker.invars[0]
        return var

    def is_copy(self, step: JaxprEqn) -> bool:
        """Whether it is a copy, or a cast that keeps every value which its operand can have."""
        if not may_change_values(step):
            return step.primitive.name in ("copy", "sow", "convert_element_type")
        span = self.ranges[step.invars[0]]
        return span.is_integer and (step.outvars[0].aval.dtype.itemsize >= 4 or span.within(0, 1))

    def uncast(self, var: Var) -> Var:
        """The variable before such steps."""
        while (step := self.graph.producer.get(var)) and self.is_copy(step):
            var = step.invars[0]
        return var

    def is_flag(self, var: Var) -> bool:
        """Whether every element is zero or one, and they are not known at trace time."""
        return not self.graph.is_static(var) and self.ranges[var].is_integer and self.ranges[var].within(0, 1)
