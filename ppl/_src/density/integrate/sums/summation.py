"""The steps that add up an array's elements: along axes, or in segments."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import varies_along
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.model import Model, is_elementwise

SUMMING = ("reduce_sum", "scatter-add")


@dataclasses.dataclass(frozen=True)
class AlongAxes:
    """Its methods map variables that broadcast to the operand to ones that broadcast to the result."""

    model: Model
    equation: JaxprEqn

    @property
    def operand(self) -> Var:
        return self.equation.invars[0]

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(self.equation.params["axes"])

    @property
    def most(self) -> int:
        """The greatest number of terms in a sum."""
        return math.prod(self.operand.aval.shape[axis] for axis in self.axes)

    def matches(self, other: AlongAxes) -> bool:
        return type(other) is type(self) and other.axes == self.axes

    def total(self, edit: Edit, var: Var) -> Var:
        def summed(x: Any) -> Any:
            repeats = self.most // math.prod(x.shape[axis] for axis in self.axes if x.ndim)
            x = x.sum(self.axes) if x.ndim else x
            return x * repeats if repeats > 1 else x

        return edit.call(summed, var)

    def is_alike(self, var: Var) -> bool:
        """Whether the variable is the same in all the terms of each sum."""
        return not any(varies_along(self.model.graph, var, axis) for axis in self.axes)

    def one(self, edit: Edit, var: Var) -> Var:
        """That value, from a narrow variable."""
        return edit.call(lambda x: x.squeeze(self.axes), var) if var.aval.ndim else var

    def in_rows(self, tables: Any, blank: Any) -> Any:
        """Tables of the terms, with those of each sum along the axis before the last."""
        shape = [
            n if axis in self.axes else own
            for axis, (n, own) in enumerate(zip(self.operand.aval.shape, tables.shape))
        ]
        tables = jnp.moveaxis(
            jnp.broadcast_to(tables, (*shape, tables.shape[-1])), self.axes, range(-1 - len(self.axes), -1)
        )
        return tables.reshape(*tables.shape[: -1 - len(self.axes)], self.most, -1)

    def finished(self, edit: Edit, total: Var) -> Var:
        return total


@dataclasses.dataclass(frozen=True)
class InSegments(AlongAxes):
    """`base.at[indices].add(terms)`."""

    @property
    def operand(self) -> Var:
        return self.equation.invars[2]

    @property
    def axes(self) -> tuple[int, ...]:
        windows = self.equation.params["dimension_numbers"].update_window_dims
        return tuple(axis for axis in range(self.operand.aval.ndim) if axis not in windows)

    def matches(self, other: AlongAxes) -> bool:
        numbers = [
            (e.params.get("dimension_numbers"), e.outvars[0].aval.shape)
            for e in (self.equation, other.equation)
        ]
        return numbers[0] == numbers[1] and self.model.are_equal(
            self.equation.invars[1], other.equation.invars[1]
        )

    def _scattered(self, scatter: Any, blank: Any, indices: Any, x: Any) -> Any:
        params, base = self.equation.params, jnp.full(self.equation.outvars[0].aval.shape, blank, x.dtype)
        return scatter(
            base,
            indices,
            jnp.broadcast_to(x, self.operand.aval.shape),
            params["dimension_numbers"],
            mode=params["mode"],
        )

    def segments(self, indices: Any) -> Any:
        """For each term, the flat place in the result to which it goes, or -1."""
        shape = self.equation.outvars[0].aval.shape
        added = lambda x: self._scattered(lax.scatter_add, 0, indices, x)
        numbers = 1 + jnp.arange(math.prod(shape), dtype=jnp.float32).reshape(shape)
        return (
            jax.linear_transpose(added, jnp.zeros(self.operand.aval.shape, jnp.float32))(numbers)[0].astype(
                jnp.int32
            )
            - 1
        )

    def _static_segments(self) -> np.ndarray | None:
        if not self.model.graph.is_static(indices := self.equation.invars[1]):
            return None
        with jax.core.eval_context():
            return np.asarray(self.segments(self.model.graph.static(indices))).ravel()

    def total(self, edit: Edit, var: Var) -> Var:
        return edit.call(lambda *xs: self._scattered(lax.scatter_add, 0, *xs), self.equation.invars[1], var)

    def _looked_up(self, var: Var) -> Var | None:
        """The table, if the variable is `table[segment]`."""
        graph, (_, indices, _) = self.model.graph, self.equation.invars
        read = graph.maker(var, ["gather"])
        if not read or read.invars[0].aval.shape != self.equation.outvars[0].aval.shape or var.aval.ndim != 1:
            return None
        wrapping = ("broadcast_in_dim", "convert_element_type", "copy", "reshape")

        def source(index: Var) -> Var:
            """Before negative indices are counted from the end: a scatter drops those that it has left so."""
            index = graph.origin(index, wrapping)
            choice = graph.maker(index, ["select_n"], ())
            if choice is None or (test := graph.maker(choice.invars[0], ["lt"], ())) is None:
                return index
            is_wrap = test.invars[0] is choice.invars[1] and self.model.value_of(test.invars[1]) == 0
            return choice.invars[1] if is_wrap else index

        is_same = self.model.are_equal(read.invars[1], indices) or source(read.invars[1]) is graph.origin(
            indices, wrapping
        )
        return read.invars[0] if is_same and read.invars[0].aval.ndim == 1 else None

    def is_alike(self, var: Var, depth: int = 6) -> bool:
        graph = self.model.graph
        if super().is_alike(var) or self._looked_up(var):
            return True
        if graph.is_static(var) and (segments := self._static_segments()) is not None:
            values, first = (
                np.broadcast_to(graph.static(var), self.operand.aval.shape).ravel(),
                np.unique(segments, return_index=True, return_inverse=True),
            )
            return bool((values == values[first[1]][first[2]]).all())
        maker = graph.producer.get(var)
        return bool(
            maker
            and depth
            and is_elementwise(maker)
            and all(self.is_alike(v, depth - 1) for v in maker.invars)
        )

    def one(self, edit: Edit, var: Var) -> Var:
        if var.aval.size == 1:
            return edit.call(lambda x: x.reshape(()), var) if var.aval.ndim else var
        picked = lambda *xs: self._scattered(lax.scatter, 1, *xs)
        return self._looked_up(var) or edit.call(picked, self.equation.invars[1], var)

    def in_rows(self, tables: Any, blank: Any) -> Any:
        """Only for segments that are known at trace time. Short ones are padded with `blank`."""
        if (segments := self._static_segments()) is None:
            return None
        shape, order = self.equation.outvars[0].aval.shape, np.argsort(segments, kind="stable")
        order = order[segments[order] >= 0]
        turns = np.arange(order.size) - np.searchsorted(segments[order], segments[order])
        places = np.full((math.prod(shape), turns.max(initial=0) + 1), -1)
        places[segments[order], turns] = order
        flat = jnp.broadcast_to(tables, (*self.operand.aval.shape, tables.shape[-1])).reshape(
            segments.size, -1
        )
        return jnp.where(places[..., None] < 0, blank, flat[places]).reshape(*shape, places.shape[1], -1)

    def finished(self, edit: Edit, total: Var) -> Var:
        base = self.equation.invars[0]
        return total if self.model.value_of(base) == 0 else edit.call(jnp.add, base, total)


def summation_of(model: Model, equation: JaxprEqn) -> AlongAxes | None:
    kind = {"reduce_sum": AlongAxes, "scatter-add": InSegments}.get(equation.primitive.name)
    found = kind and kind(model, equation)
    dtype = equation.outvars[0].aval.dtype
    return (
        found
        if found
        and found.operand.aval.size
        and equation.params.get("axes") != ()
        and dtype.kind in "if"
        and dtype.itemsize >= 4
        else None
    )
