"""Arrays of element numbers that are known at trace time. The number -1 stands for no element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np


def numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def compact(array: Any, spare: int = 0) -> np.ndarray:
    """The array with each constant axis cut to length one, except for the last `spare` axes."""
    array = np.asarray(array)
    for axis in range(array.ndim - spare):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.shape[axis] > 1 and (not array.strides[axis] or (array == first).all()):
            array = first
    return array


def picked(rows: Any, numbers: Any) -> Any:
    """`rows[numbers]` for rows of numbers, with -1 for no row. It is static if both are."""
    if isinstance(rows, np.ndarray) and isinstance(numbers, np.ndarray):
        return np.asarray(np.concatenate([rows, np.full((1, *rows.shape[1:]), -1)])[numbers])
    return taken(jnp.asarray(rows), numbers, -1)


def taken(rows: Any, numbers: Any, fill: int = 0) -> Any:
    """`rows[numbers]`, with `fill` for no row. A run of rows in any order of axes needs no gather."""
    if not isinstance(numbers, np.ndarray):
        return rows.at[jnp.where(numbers < 0, len(rows), numbers)].get(mode="fill", fill_value=fill)
    first, rank, rest = numbers.flat[0], numbers.ndim, rows.shape[1:]
    steps = [np.moveaxis(numbers, axis, -1).flat[min(size - 1, 1)] for axis, size in enumerate(numbers.shape)]
    order = np.argsort(np.negative(steps), kind="stable").astype(int)
    run = numbers.transpose(order)
    if first >= 0 and (run == first + numbered(run.shape)).all():
        part = rows[first : first + run.size].reshape(*run.shape, *rest)
        return part.transpose(*np.argsort(order).tolist(), *range(rank, part.ndim))
    if len(rows) == 1:
        return jnp.where((numbers >= 0).reshape(numbers.shape + (1,) * len(rest)), rows[0], fill)
    if numbers.min() >= 0:
        return rows[numbers.astype(np.int32)]
    return rows.at[np.where(numbers < 0, len(rows), numbers).astype(np.int32)].get(
        mode="fill", fill_value=fill
    )


def connected(count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each node of a graph with these edges, the least node that it is connected to."""
    root = np.arange(count)
    while (apart := root[left] != root[right]).any():
        left, right = left[apart], right[apart]
        np.minimum.at(root, np.maximum(root[left], root[right]), np.minimum(root[left], root[right]))
        while ((higher := root[root]) != root).any():
            root = higher
    return root


def places(groups: np.ndarray) -> np.ndarray:
    """How many earlier items are in each item's group; -1 for an item in no group."""
    members = np.flatnonzero(groups >= 0)
    members = members[np.argsort(groups[members], kind="stable")]
    sizes = np.bincount(groups[members])
    found = np.full(len(groups), -1)
    found[members] = np.arange(len(members)) - (np.cumsum(sizes) - sizes)[groups[members]]
    return found


def width_of(slots: np.ndarray) -> int:
    return int(slots.max(initial=-1)) + 1


def table_of(groups: np.ndarray, slots: np.ndarray, count: int) -> np.ndarray:
    """The items' numbers, with a row for each of `count` groups."""
    members = np.flatnonzero(groups >= 0)
    table = np.full((count, width_of(slots[members])), -1)
    table[groups[members], slots[members]] = members
    return table
