"""Static sets of an array's elements.

A mask is `ALL`, `NONE`, or a NumPy array of the array's rank whose constant axes have length one.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

Mask = Any
ALL, NONE = np.True_, np.False_


def compressed(array: np.ndarray) -> np.ndarray:
    """The array with length one along each axis on which it is constant."""
    array = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    for axis in range(array.ndim):
        if array.shape[axis] > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def tidy(mask: Any) -> Mask:
    """The canonical form of any boolean array."""
    if mask is ALL or mask is NONE:
        return mask
    mask = np.asarray(mask, bool)
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.strides)]
    return ALL if mask.all() else compressed(mask) if mask.any() else NONE


def both(*masks: Mask) -> Mask:
    common = ALL
    for mask in masks:
        if mask is NONE:
            return NONE
        if mask is not ALL:
            common = mask if common is ALL else tidy(common & mask)
    return common


def either(one: Mask, other: Mask) -> Mask:
    if one is NONE or other is ALL:
        return other
    return one if other is NONE or one is ALL else tidy(one | other)


def without(mask: Mask, removed: Mask) -> Mask:
    if removed is NONE or mask is NONE:
        return mask
    return NONE if removed is ALL or removed is mask else tidy(mask & ~removed)


def count(mask: Mask, shape: tuple[int, ...]) -> int:
    if mask is NONE or mask is ALL:
        return math.prod(shape) if mask else 0
    return int(mask.sum()) * (math.prod(shape) // mask.size)


def select(mask: Mask, inside: Any, outside: Any) -> Any:
    if mask is ALL or inside is outside:
        return inside
    return outside if mask is NONE else jnp.where(mask, inside, outside)


def broadcast(mask: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(np.asarray(mask, bool), shape)
