"""Independent values side by side along an axis, as `min` and `sort` see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.measures.finding import (
    part_of,
)
from ppl._src.density.measures.measure import Measure
from ppl._src.density.model import Cone, Model


class Columns(NamedTuple):
    """A measure of `shape`, whose elements along `axes` are compared. With no axes it is one column."""

    part: Measure
    shape: tuple[int, ...]
    axes: tuple[int, ...] = ()

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape[axis] for axis in self.axes)

    def spread(self, y: Any) -> Any:
        """Repeats each row's one value for every column."""
        return jnp.broadcast_to(jnp.expand_dims(y, self.axes), self.shape)

    def collect(self, array: Any) -> Any:
        """The array with its columns along one last axis."""
        rows = [size for axis, size in enumerate(self.shape) if axis not in self.axes]
        last = range(len(rows), len(self.shape))
        return jnp.moveaxis(jnp.broadcast_to(array, self.shape), self.axes, last).reshape(*rows, self.count)


def columns_of(
    model: Model, var: Var, axes: Sequence[int], readers: Sequence[JaxprEqn]
) -> tuple[list[Columns], Cone]:
    """The variable's columns, which only `readers` read. A joined array gives each of its parts."""
    axes, joined = tuple(axes), model.graph.maker(var, ("concatenate", "stack"), ())
    if joined and set(model.readers[var]) <= set(readers):
        is_stack = joined.primitive.name == "stack"
        if axes == (joined.params["axis" if is_stack else "dimension"],):
            cone = model.cone(*readers, joined)
            part = lambda v: part_of(model, v, cone, v.aval.shape)
            return [Columns(part(v), v.aval.shape, () if is_stack else axes) for v in joined.invars], cone
    cone = model.cone(*readers)
    return [Columns(part_of(model, var, cone, var.aval.shape), var.aval.shape, axes)], cone


def are_independent(columns: Sequence[Columns]) -> bool:
    draws = [draw for column in columns for draw in column.part.draws]
    return len(set(draws)) == len(draws) > 0 and all(column.count for column in columns)
