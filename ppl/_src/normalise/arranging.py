"""Builds an array from chosen elements of others, by slices and concatenations wherever those will do.

Elements are chosen by `numbers`, which count through the raveled arrays in turn. A negative one gives zero.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.ir.flatten import Builder, SourceInfo
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import IDENTITIES

_MAX_RUNS = 40  # pieces of one concatenation; an array that needs more is gathered


def offsets(parts: Sequence[Var]) -> np.ndarray:
    """The number of each part's first element, and then the count of all elements."""
    return np.cumsum([0, *(part.aval.size for part in parts)])


def numbered(var: Var, first: int = 0) -> np.ndarray:
    return np.arange(first, first + var.aval.size).reshape(var.aval.shape)


def _layout(graph: Graph, equation: JaxprEqn) -> Layout | None:
    """An annotation, such as a name or `stop_gradient`, is not looked through."""
    is_annotation = equation.primitive.name in IDENTITIES and equation.primitive.name != "copy"
    return None if is_annotation else layout_of(equation, graph)


def numbers_in(graph: Graph, var: Var, source: Var) -> np.ndarray:
    """For each element of the variable, the number of the source's element that it is a copy of, or -1."""
    found = {source: numbered(source)}
    of = lambda part: found.get(part, np.broadcast_to(-1, part.aval.shape))
    for equation in graph.ancestry([var], found, lambda e: e.invars if _layout(graph, e) else ()):
        if not found.keys().isdisjoint(equation.invars) and (layout := _layout(graph, equation)):
            found[equation.outvars[0]] = layout.forward([of(equation.invars[i]) for i in layout.operands], -1)
    return of(var)


def traced_back(graph: Graph, var: Var, numbers: np.ndarray) -> tuple[Var, np.ndarray]:
    """The earliest array that holds all these elements of the variable, and their numbers there."""
    while (maker := graph.producer.get(var)) and not graph.is_static(var):
        if (layout := _layout(graph, maker)) is None:
            break
        parts = [maker.invars[i] for i in layout.operands]
        starts = offsets(parts)
        moved = layout.forward(list(map(numbered, parts, starts)), -1).ravel()[numbers]
        owners = np.unique(np.searchsorted(starts, moved, "right") - 1)
        if len(owners) != 1 or owners[0] < 0:
            break
        var, numbers = parts[owners[0]], moved - starts[owners[0]]
    return var, numbers


def arranged(
    builder: Builder, graph: Graph, parts: Sequence[Var], numbers: np.ndarray, where: SourceInfo
) -> Var:
    """A variable of the shape of `numbers`. It reads only the arrays that its elements first came from."""
    starts, dtype = offsets(parts), parts[0].aval.dtype
    owners = np.asarray(np.searchsorted(starts, numbers, "right") - 1)
    call = lambda function, *operands: builder.call(function, operands, where)[0]
    if (owners < 0).all():
        return call(lambda: jnp.zeros(numbers.shape, dtype))
    if (owners == (owner := int(owners.flat[0]))).all():
        var, numbers = traced_back(graph, parts[owner], np.asarray(numbers - starts[owner]))
        return call(taking(var, np.asarray(numbers)), var)
    for axis in range(owners.ndim):
        changes = np.diff(owners, axis=axis).any(tuple(a for a in range(owners.ndim) if a != axis))
        if 0 < changes.sum() < _MAX_RUNS:
            runs = np.split(numbers, np.flatnonzero(changes) + 1, axis)
            pieces = (arranged(builder, graph, parts, run, where) for run in runs)
            return call(lambda *arrays, axis=axis: jnp.concatenate(arrays, axis), *pieces)
    zero = np.zeros(1, dtype)
    return call(
        lambda *arrays: jnp.concatenate([*map(jnp.ravel, arrays), zero])[np.maximum(numbers, -1)], *parts
    )


def taking(var: Var, numbers: np.ndarray) -> Callable[[Any], Any]:
    """The cheapest function that takes these elements from an array of the variable's shape."""
    first, shape = int(numbers.flat[0]), numbers.shape
    if numbers.size == var.aval.size and (numbers.ravel() == np.arange(numbers.size)).all():
        return lambda array: array if array.shape == shape else array.reshape(shape)
    if box := _box(var, numbers):
        return box
    if (numbers.ravel() == first + np.arange(numbers.size)).all():
        return lambda array: array.ravel()[first : first + numbers.size].reshape(shape)
    return lambda array: array.ravel()[numbers]


def _box(var: Var, numbers: np.ndarray) -> Callable[[Any], Any] | None:
    """A slice, with its axes reversed, transposed and repeated as need be; None if none gives the numbers."""
    place = lambda index: np.array(np.unravel_index(numbers[tuple(index)], var.aval.shape), int)
    corner = place([0] * numbers.ndim)
    starts, limits, strides = corner.copy(), corner + 1, np.ones_like(corner)
    sources: dict[int, int] = {}  # the array's axis along which each axis of the result runs
    flipped = []
    for axis, size in enumerate(numbers.shape):
        step = place([int(a == axis and size > 1) for a in range(numbers.ndim)]) - corner
        for along in np.flatnonzero(step).tolist():
            if axis in sources or along in sources.values():
                return None
            starts[along], last = sorted([corner[along], corner[along] + (size - 1) * step[along]])
            sources[axis], limits[along], strides[along] = along, last + 1, abs(step[along])
            flipped += [along] * int(step[along] < 0)
    order = [*sources.values(), *(axis for axis in range(var.aval.ndim) if axis not in sources.values())]
    sizes = [size if axis in sources else 1 for axis, size in enumerate(numbers.shape)]

    def take(array: Any, xp: Any = jnp) -> Any:
        window = starts.tolist(), limits.tolist(), strides.tolist()
        if math.prod(sizes) < array.size:
            array = array[tuple(map(slice, *window))] if xp is np else lax.slice(array, *window)
        array = xp.flip(array, flipped) if flipped else array
        is_ordered = all(a < b for a, b in itertools.pairwise(sources.values()))
        return xp.broadcast_to(
            (array if is_ordered else array.transpose(order)).reshape(sizes), numbers.shape
        )

    is_inside = (starts >= 0).all() and (limits <= var.aval.shape).all()
    return take if is_inside and (take(numbered(var), np) == numbers).all() else None
