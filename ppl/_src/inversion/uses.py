"""Who reads each variable of a program whose equations are being replaced."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import Layout
from ppl._src.analysis.masks import ALL, Mask
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES

_LOOK_AHEAD = 32  # equations; keeps a long chain linear


class Uses:
    """`count` includes the program's outputs."""

    def __init__(self, outputs: Iterable[Var]) -> None:
        self.count = collections.Counter(outputs)
        self._reader: dict[Var, JaxprEqn] = {}  # one of them

    def add(self, equations: Iterable[JaxprEqn]) -> None:
        for equation in equations:
            for var in equation.invars:
                self.count[var] += 1
                self._reader[var] = equation

    def remove(self, equation: JaxprEqn) -> None:
        self.count.subtract(equation.invars)
        for var in equation.invars:
            if self._reader.get(var) is equation:
                del self._reader[var]

    def only_reader(self, var: Var) -> JaxprEqn | None:
        return self._reader.get(var) if self.count[var] == 1 else None

    def live(self, var: Var, layout_of: Callable[[JaxprEqn], Layout | None]) -> Mask:
        """The elements that may be read: all, unless it leads only to a `where` with a constant mask."""
        for _ in range(_LOOK_AHEAD):
            reader = self.only_reader(var)
            name = reader.primitive.name if reader else None
            if reader is None or (name not in ELEMENTWISE and name not in IDENTITIES):
                break
            if reader.outvars[0].aval.shape != var.aval.shape:
                break
            if name == "select_n" and var is not reader.invars[0] and (layout := layout_of(reader)):
                return layout.backward(reader.invars.index(var), ALL)[0]
            var = reader.outvars[0]
        return ALL
