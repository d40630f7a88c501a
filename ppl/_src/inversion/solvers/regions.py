"""The stretch of a program between given outputs and the nearest unknowns that could explain them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import axes, masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.reach import reach
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.moves import carried
from ppl._src.inversion.terms import Flags, Terms, any_of, plus
from ppl._src.ir.compat import vary_like
from ppl._src.ir.fingerprint import fingerprint
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, is_float
from ppl._src.ir.program import Program

Allowed = Callable[[JaxprEqn], bool]


@dataclasses.dataclass(frozen=True)
class Region:
    """`equations` compute the outputs of the stalled `ends` from unknown `inputs` and known `leaves`."""

    derivation: Derivation
    ends: Sequence[JaxprEqn]
    equations: Sequence[JaxprEqn]
    inputs: Sequence[Var]

    @functools.cached_property
    def leaves(self) -> list[Var]:
        inner = {*self.inputs, *(var for equation in self.equations for var in equation.outvars)}
        return list(
            dict.fromkeys(var for equation in self.equations for var in equation.invars if var not in inner)
        )

    @property
    def outputs(self) -> list[Var]:
        return [end.outvars[0] for end in self.ends]

    @property
    def is_declined(self) -> bool:
        """Whether the region is one equation, which its own rule has found not to be one-to-one."""
        refusal = self.derivation.declined.get(self.ends[0])
        return len(self.equations) == 1 and refusal is not None and refusal.impossible

    @property
    def leaf_values(self) -> list[Any]:
        return [jnp.asarray(self.derivation.cells[var].value) for var in self.leaves]

    @functools.cached_property
    def program(self) -> Program:
        """The region as a program of its inputs, then its leaves.

        It has no `stop_gradient`, so autodiff gives the true Jacobian.
        """
        plain = lambda e: (
            e.replace(primitive=lax.copy_p, params={}) if e.primitive.name == "stop_gradient" else e
        )
        return Program(
            (*self.inputs, *self.leaves), tuple(map(plain, self.equations)), tuple(self.outputs), {}
        )


def offered(derivation: Derivation, equation: JaxprEqn) -> Mask:
    """The given elements of the equation's output that its operands do not yet account for."""
    known = [derivation.cells[var].known for var in equation.invars]
    explained = reach(equation, derivation.layout(equation), known)
    return masks.without(derivation.cells[equation.outvars[0]].given, explained)


def growing(
    derivation: Derivation, ends: Sequence[JaxprEqn], allowed: Allowed, single: bool
) -> Iterator[Region]:
    """Ever larger regions, each taking in the latest allowed equation. If `single`, of one input."""
    is_allowed = lambda e: e is not None and e.primitive is not draw_p and len(e.outvars) == 1 and allowed(e)
    place = lambda var: derivation.position.get(derivation.graph.producer.get(var), (-1,))  # type: ignore[arg-type]
    if not all(map(is_allowed, ends)):
        return
    roots = {end.outvars[0] for end in ends}
    open_inputs = set(roots)
    stuck: dict[Var, None] = {}
    taken: list[JaxprEqn] = []
    while open_inputs:
        latest = max(open_inputs, key=place)
        if single and stuck and place(latest) < max(map(place, stuck)):
            return  # nothing earlier can lead to a later variable
        open_inputs.remove(latest)
        taken.append(derivation.graph.producer[latest])
        for var in taken[-1].invars:
            if derivation.cells[var].top():
                continue
            if is_allowed(derivation.graph.producer.get(var)):
                open_inputs.add(var)
            else:
                stuck[var] = None
        if roots.isdisjoint(open_inputs) and not (single and len(open_inputs) + len(stuck) != 1):
            yield Region(derivation, ends, taken[::-1], [*stuck, *sorted(open_inputs, key=place)])


def square_region(derivation: Derivation, equation: JaxprEqn, allowed: Allowed) -> Region | None:
    """The smallest region with one real input, as large as the equation's output."""
    y = equation.outvars[0].aval
    fits = lambda x: x.size == y.size and x.dtype == y.dtype
    if not is_float(y):
        return None
    return next((r for r in growing(derivation, [equation], allowed, True) if fits(r.inputs[0].aval)), None)


def is_elementwise(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ELEMENTWISE or equation.primitive.name in IDENTITIES


def _arranged(array: Any, order: Sequence[int] | None, shape: Sequence[int]) -> Any:
    return array if order is None else array.transpose(order).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Diagonal:
    """A region in which each element of y depends on one element of x. Arrays are laid out as x is."""

    region: Region
    order: tuple[int, ...] | None  # y's axes in x's order; None if they are x's already

    @classmethod
    def of(cls, region: Region | None) -> Diagonal | None:
        if region is None:
            return None
        (x,), (y,) = region.inputs, region.outputs
        if all(is_elementwise(e) and e.outvars[0].aval.shape == x.aval.shape for e in region.equations):
            return cls(region, None)
        order = []
        for axis in np.flatnonzero(np.greater(x.aval.shape, 1)).tolist():
            if (found := axes.followed(region.equations, region.derivation.graph, {x: axis})) is None:
                return None
            order.append(found[y])
        return cls(region, (*order, *(axis for axis in range(y.aval.ndim) if axis not in order)))

    @property
    def x(self) -> Var:
        return self.region.inputs[0]

    def like_x(self, array: Any) -> Any:
        return _arranged(array, self.order, self.x.aval.shape)

    def mask_like_x(self, mask: Mask) -> Mask:
        if mask is ALL or self.order is None:
            return mask
        return masks.tidy(self.like_x(masks.broadcast(mask, self.region.outputs[0].aval.shape)))

    @functools.cached_property
    def mask(self) -> Mask:
        """The elements to solve for."""
        cells = self.region.derivation.cells
        return masks.without(self.mask_like_x(cells[self.region.outputs[0]].given), cells[self.x].known)

    @property
    def y(self) -> Any:
        """The given output. Outside `mask` it is meaningless, and passes no gradient."""
        value = self.like_x(self.region.derivation.cells[self.region.outputs[0]].value)
        return masks.select(self.mask, value, jnp.ones((), value.dtype))

    @property
    def exact(self) -> Any:
        values = self.region.derivation.forward_values
        return values and values[self.x]

    @property
    def function(self) -> Callable[..., Any]:
        """y from x and the leaves. It holds no tracer, so it may outlive the derivation."""
        program, order, aval = self.region.program, self.order, self.x.aval
        return lambda x, *leaves: _arranged(program(vary_like(x, aval), *leaves)[0], order, aval.shape)

    def traced_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A `jit` of `function(self, *arrays)`, shared with every region that is the same, as layers are."""
        region, derivation = self.region, self.region.derivation
        statics = [
            derivation.graph.static(v) if derivation.graph.is_static(v) else None for v in region.leaves
        ]
        key = function, fingerprint([region.program.as_jaxpr(), statics]), derivation.ranges[self.x]
        return derivation.mode.traced.setdefault(key, jax.jit(lambda *arrays: function(self, *arrays)))

    def give(self, x: Any, terms: Terms, outside: Flags, wording: Wording) -> bool:
        derivation, (end,) = self.region.derivation, self.region.ends
        if self.mask is NONE:
            return False
        cell = derivation.cells[end.outvars[0]]
        _, before, flags = (
            (None, cell.terms, cell.outside) if self.order is None else carried(cell, self.like_x)
        )
        x = jnp.broadcast_to(x, self.x.aval.shape)
        outside = any_of([outside, derivation.stand_ins(self.region.leaves, self.order is None)])
        derivation.recover(end, self.x, self.mask, x, plus(before, *terms), any_of([flags, outside]), wording)
        if self.mask is ALL:
            derivation.bypass(end, self.region.equations)
        return True
