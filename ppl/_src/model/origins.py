"""Follows the axes of an array through shifts, scalings and moves, to learn which ones a `vmap` made."""

from __future__ import annotations

from jax.extend.core import JaxprEqn

from ppl._src.ir.markers import Batching
from ppl._src.model.survey import axis_order

Origins = tuple[int | None, ...]  # for each axis of a value, the axis of the source that it came from


def _at_rank(origins: Origins, rank: int) -> Origins:
    """A `scan` takes the first axis from its inputs, and gives one to its outputs."""
    padded = (None,) * rank + origins
    return padded[len(padded) - rank :]


def origins_after(equation: JaxprEqn, operand: int, origins: Origins) -> Origins:
    """The origins of the equation's output, given those of one operand."""
    name, params = equation.primitive.name, equation.params
    before, after = equation.invars[operand].aval.shape, equation.outvars[0].aval.shape
    origins = _at_rank(origins, len(before))
    if name == "transpose":
        return tuple(origins[axis] for axis in params["permutation"])
    if name == "broadcast_in_dim":
        return tuple(map(dict(zip(params["broadcast_dimensions"], origins)).get, range(len(after))))
    if name == "squeeze":
        return tuple(origin for axis, origin in enumerate(origins) if axis not in params["dimensions"])
    if name == "reshape":
        kept = lambda axis: not params["dimensions"] and before[: axis + 1] == after[: axis + 1]
        return tuple(origins[axis] if kept(axis) else None for axis in range(len(after)))
    if name == "dot_general":
        contracted, batch = (sides[operand] for sides in params["dimension_numbers"])
        own = [origin for axis, origin in enumerate(origins) if axis not in (*contracted, *batch)]
        others = [None] * (len(after) - len(batch) - len(own))
        return (*(origins[axis] for axis in batch), *(others + own if operand else own + others))
    return origins


def batching_of_source(tag: JaxprEqn, origins: Origins, shape: tuple[int, ...]) -> Batching:
    """The `in_axes` that the tag would have on the source of its value, which has that shape."""
    sizes = tag.invars[0].aval.shape
    origins, mapped, rest = _at_rank(origins, len(sizes)), iter(axis_order(tag)), list(range(len(shape)))

    def take(axis: int) -> int | None:
        origin = origins[axis]
        if origin is None or shape[origin] != sizes[axis]:
            return None
        position = rest.index(origin)
        del rest[position]
        return position

    return tuple((None if axes[0] is None else take(next(mapped)),) for axes in tag.params["in_axes"])
