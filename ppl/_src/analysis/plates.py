"""Plates: named axes along which draws are independent, so that their log densities add up.

`ppl.plate` folds `axis_index` into the key, inside a named scope. If a `vmap` within the program binds the
axis, the index is an ordinary array by now. Otherwise the program is one member's view of the whole.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.errors import Refusal
from ppl._src.ir import compat
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Circuit
from ppl._src.ir.source import location_of

PLATE_PREFIX = "ppl.plate:"

Axes = frozenset[Any]

# Collectives that give every member the same result, and the parameter that names their axes.
_POOLING = {
    **dict.fromkeys(("psum", "psum_invariant", "pmax", "pmin"), "axes"),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), "axis_name"),
}


def plate_opened_by(equation: JaxprEqn) -> Axes:
    if equation.primitive.name != "axis_index":
        return frozenset()
    name = equation.params["axis_name"]
    return frozenset([name] if f"{PLATE_PREFIX}{name}" in compat.name_stack_of(equation)[0] else [])


def plates_after(equation: JaxprEqn, before: Axes) -> Axes:
    """The plates along which an equation's outputs differ, given those along which its operands do."""
    parameter = _POOLING.get(equation.primitive.name)
    if parameter and equation.params.get("axis_index_groups") is None:
        pooled = equation.params[parameter]
        return before.difference(pooled if isinstance(pooled, tuple) else [pooled])
    return before | plate_opened_by(equation)


def summed_over(axes: Iterable[Any], term: Any) -> Any:
    return lax.psum(term, tuple(sorted(axes))) if axes else term


def _shared(equation: JaxprEqn) -> Refusal:
    remedy = "Return it, or map over the plate inside the model, with `vmap`."
    return Refusal("a hidden draw is shared by the members of a plate", location_of(equation), remedy=remedy)


class Plates:
    """The plates of each variable of a program."""

    def __init__(self, program: Circuit) -> None:
        self._outputs = program.outputs
        self.axes: Axes = frozenset().union(*map(plate_opened_by, program.equations))
        self._of: dict[Var, Axes] = {}
        # A derived draw joins the keys of those that it stands for.
        joins = (e for e in program.equations if self.axes and e.primitive.name == "concatenate")
        self._joined_keys = [equation for equation in joins if is_key(equation.outvars[0].aval)]
        for equation in program.equations if self.axes else ():
            before = frozenset().union(*map(self.of, equation.invars))
            self._of.update(dict.fromkeys(equation.outvars, plates_after(equation, before)))

    def of(self, var: Var) -> Axes:
        return self._of.get(var, frozenset())

    def _require_alike_keys(self) -> None:
        for joined in self._joined_keys:
            if len(set(map(self.of, joined.invars))) > 1:
                raise _shared(joined)

    def require_own(self, draw: JaxprEqn) -> None:
        """Requires each member of a plate to make the draw for itself."""
        self._require_alike_keys()
        if self.of(draw.invars[0]) != self.axes:
            raise _shared(draw)

    def require_independent(self, draws: Sequence[JaxprEqn], given: Sequence[int]) -> None:
        """A member's own outputs must come from its own draws. `given` counts their scored elements."""
        self._require_alike_keys()
        spare: collections.Counter[Axes] = collections.Counter()
        for var in self._outputs:
            spare[self.of(var)] -= var.aval.size
        for draw, count in zip(draws, given):
            spare[self.of(draw.invars[0])] += count
        for draw, count in zip(draws, given):
            own = self.of(draw.invars[0])
            if count and (spare[own] > 0 or own != self.of(draw.outvars[0])) and own != self.axes:
                raise Refusal(
                    f"one `{draw.params['mark'].name}` draw is shared by a plate whose members make different"
                    " values of it",
                    location_of(draw),
                    remedy="Make the draw inside the plate.",
                )

    def total(self, terms: Iterable[tuple[Var, Any]]) -> Any:
        """The sum of scalar terms, each added up over the plates of its variable."""
        groups: dict[Axes, Any] = {}
        for var, term in terms:
            groups[self.of(var)] = groups[self.of(var)] + term if self.of(var) in groups else term
        return sum(summed_over(axes, term) for axes, term in groups.items())
