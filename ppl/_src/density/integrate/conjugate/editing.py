"""What the rewrites that collapse draws build their replacements from."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import varies_along
from ppl._src.analysis.layout import on_element_numbers
from ppl._src.analysis.narrow import bind_elementwise
from ppl._src.density.model import Model
from ppl._src.density.trails import (
    MOVES,
    Trail,
)
from ppl._src.ir.compat import vary_like
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import batched
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import bind
from ppl._src.laws.derived import emit_draw, subkey
from ppl._src.laws.law import Law, law_of, parameter_axes


class Member(NamedTuple):
    """One of the arrays that share a hidden draw."""

    draw: JaxprEqn
    aval: Any
    parameters: Sequence[Var]  # each broadcasts to the array's shape, less any axis of categories


class Edit:
    """Collects a `Replacement`, whose equations are attributed to the line of `site`."""

    def __init__(self, model: Model, site: JaxprEqn) -> None:
        self._model, self._where = model, site.source_info
        self._builder = Builder()
        self._values: dict[Var, Var] = {}

    def call(self, function: Callable[..., Any], *operands: Var) -> Var:
        (result,) = self.calls(function, *operands)
        return result

    def calls(self, function: Callable[..., Any], *operands: Var) -> list[Var]:
        return self._builder.call(function, operands, self._where)

    def define(self, var: Var, value: Var) -> None:
        self._values[var] = value

    def fill(self, var: Var, number: float) -> None:
        self.define(
            var, self.call(lambda: vary_like(jnp.full(var.aval.shape, number, var.aval.dtype), var.aval))
        )
        for step in filter(
            None, self._model.readers[var]
        ):  # XLA would gather from a constant element by element
            if step.params.get("mode") is lax.GatherScatterMode.PROMISE_IN_BOUNDS and step.invars[0] is var:
                self.fill(step.outvars[0], number)

    def again(self, equation: JaxprEqn) -> Var:
        """What the equation makes of its operands, even if its own result is given a new definition."""
        return self.call(lambda *operands: bind(equation, operands)[0], *equation.invars)

    def done(self) -> Replacement:
        return self._model.define(self._builder, self._values)

    def aligned(
        self, draw: JaxprEqn, position: int, value: Var | None = None, reduce: Any = None, rank: int = 0
    ) -> Var:
        """A draw's operand, or a `value` in its place, as a scalar or in the shape of the draw.

        `reduce` is first applied to each call's operand. The draw's last `rank` axes are left out.
        """
        value, in_axes, aval = value or draw.invars[position], draw.params["in_axes"], draw.outvars[0].aval
        if not value.aval.shape:
            return value
        shape = aval.shape[len(in_axes) : aval.ndim - rank]
        spread = lambda _, x: jnp.broadcast_to(reduce(x) if reduce else x, shape)
        mapped = batched(spread, tuple((0, axes[position]) for axes in in_axes))
        return self.call(lambda x: mapped(jnp.zeros(aval.shape[: len(in_axes)]), x), value)

    def narrow(self, var: Var) -> Var:
        """The variable with length one along each axis on which it is seen to be the same."""
        graph, maker = self._model.graph, self._model.graph.producer.get(var)
        shape = [
            size if varies_along(graph, var, axis) else min(size, 1)
            for axis, size in enumerate(var.aval.shape)
        ]
        if tuple(shape) == var.aval.shape:
            return var
        if maker and maker.primitive.name == "broadcast_in_dim":
            inner, axes = self.narrow(maker.invars[0]), maker.params["broadcast_dimensions"]
            return (
                self.call(lambda x: lax.broadcast_in_dim(x, shape, axes), inner) if inner.aval.ndim else inner
            )
        if maker is None or graph.is_static(var):
            return self.call(lambda: jnp.asarray(graph.static(var)[tuple(map(slice, shape))]))
        operands = map(self.narrow, maker.invars)
        return self.call(lambda *xs: bind_elementwise(maker, xs, spread=False), *operands)

    def parameter(self, draw: JaxprEqn, position: int) -> Var:
        """An operand with an axis for each of the draw's events, and as narrow as it can be along those."""
        axes, var = parameter_axes(draw, position), draw.invars[position]
        is_whole = (law_of(draw).parameter_ranks or [0] * position)[position - 1]
        var = var if is_whole else self.narrow(var)
        if var.aval.ndim == 0 or all(own == axis for axis, own in axes.items()):
            return var
        order = [own for _, own in sorted(axes.items()) if own is not None]
        order += [axis for axis in range(var.aval.ndim) if axis not in order]
        spare = sorted(axis for axis, own in axes.items() if own is None)
        return self.call(lambda x: jnp.expand_dims(x.transpose(order), spare), var)

    def moved(self, trail: Trail, value: Var) -> Var:
        """A scalar as it is; an array of the draw's shape, laid out as the end of the trail is."""
        for step, var in trail.links() if value.aval.shape else ():
            value = self.call(lambda *xs, s=step, v=var: _moved(s, v, *xs), value, *_indices(step))
        return value

    def numbers(self, trail: Trail) -> Var:
        """For each element at the end of the trail, the flat index of the draw's element behind it."""
        shape = trail.start.aval.shape
        return self.moved(
            trail, self.call(lambda: jnp.arange(math.prod(shape), dtype="int32").reshape(shape))
        )

    def draw(
        self,
        law: Law,
        replaced: Sequence[JaxprEqn],
        parameters: Sequence[Var],
        aval: Any,
        index: int | None = None,
    ) -> Var:
        """If several draws take the place of those `replaced`, each has an `index` of its own."""
        keys = [draw.invars[0] for draw in replaced]
        keys = keys if index is None else [self.call(lambda *own: subkey(own, index), *keys)]
        return emit_draw(self._builder, law, keys, parameters, aval, self._where)

    def pooled(
        self,
        law: Callable[[int], Law],
        hidden: JaxprEqn,
        priors: Sequence[Var],
        parts: Sequence[Member],
        rank: int = 0,
    ) -> list[Var]:
        """Draws the parts as one event of `law(its rank)`, with the `priors` and then the parts' parameters.

        The priors take the hidden draw's shape. The parts' last `rank` axes hold categories.
        """
        priors = [self.call(lambda a: jnp.broadcast_to(a, hidden.outvars[0].aval.shape), a) for a in priors]
        replaced, aval = [hidden, *(part.draw for part in parts)], parts[0].aval
        if len(parts) == 1:
            return [self.draw(law(aval.ndim), replaced, [*priors, *parts[0].parameters], aval)]
        shapes = [part.aval.shape[: part.aval.ndim - rank] for part in parts]
        edges = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        join = lambda *xs: jnp.concatenate(
            [jnp.broadcast_to(x, shape).ravel() for x, shape in zip(xs, shapes)]
        )
        parameters = [self.call(join, *column) for column in zip(*(part.parameters for part in parts))]
        shape = (edges[-1], *aval.shape[aval.ndim - rank :])
        like = self.call(lambda: vary_like(jnp.zeros(shape, aval.dtype), aval))
        whole = self.draw(law(1 + rank), replaced, [*priors, *parameters], like.aval)
        return [
            self.call(lambda x, cut=slice(*ends), to=part.aval.shape: x[cut].reshape(to), whole)
            for ends, part in zip(itertools.pairwise(edges), parts)
        ]


def _indices(step: JaxprEqn) -> Sequence[Var]:
    return step.invars[1:] if step.primitive.name in MOVES else ()


def _moved(step: JaxprEqn, operand: Var, x: Any, *indices: Any) -> Any:
    if step.primitive.name not in MOVES:
        return jnp.broadcast_to(x, step.outvars[0].aval.shape)
    if "fill_value" in step.params and not is_float(x):
        step = on_element_numbers(step)
    return bind(step, [vary_like(x, operand.aval), *indices])[0]
