"""Adds up the terms that belong to each element of a label."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.analysis.owners import module_for
from ppl._src.density.joint import Chosen, Factor
from ppl._src.density.label import MAX_STATES, Label

Shape = tuple[int, ...]


def _kept_axes(owners: Any, size: int) -> list[int] | None:
    """The axes that the owners count along, slowest first, if they are simply the numbers up to `size`."""
    if not isinstance(owners, np.ndarray):
        return None
    for axis in range(owners.ndim):
        first = owners.take([0], axis)
        owners = first if owners.size > size and (owners == first).all() else owners
    axes = [axis for axis, length in enumerate(owners.shape) if length > 1]
    axes.sort(key=lambda axis: -owners.take(1, axis).flat[0])
    in_order = np.moveaxis(owners, axes, range(len(axes))).ravel()
    return axes if owners.size == size and (in_order == np.arange(size)).all() else None


def gathered(logs: Any, shape: Shape, owners: Any, target: Shape) -> Any:
    """Adds up the terms of each owner. `logs` has leading axes, and then axes that broadcast to `shape`."""
    lead, size = logs.shape[: logs.ndim - len(shape)], math.prod(target)
    if (kept := _kept_axes(owners, size)) is None:
        flat = jnp.broadcast_to(logs, (*lead, *shape)).reshape(*lead, -1)
        xp = module_for(owners)
        places = xp.broadcast_to(xp.where(owners < 0, size, owners), shape).ravel()
        return (
            jnp.zeros((*lead, size), logs.dtype)
            .at[..., places]
            .add(flat, mode="drop")
            .reshape(*lead, *target)
        )
    for axis in reversed([axis for axis in range(len(shape)) if axis not in kept]):
        logs = logs.sum(len(lead) + axis) * (shape[axis] // logs.shape[len(lead) + axis])
    logs = logs.transpose(*range(len(lead)), *(len(lead) + sorted(kept).index(axis) for axis in kept))
    if [shape[axis] for axis in kept] != [length for length in target if length > 1]:
        return jnp.broadcast_to(logs, (*lead, *(shape[axis] for axis in kept))).reshape(*lead, *target)
    lengths = iter(logs.shape[len(lead) :])
    return logs.reshape(*lead, *(next(lengths) if length > 1 else 1 for length in target))


def shared(pairs: Sequence[tuple[Any, Any]], size: int) -> tuple[Any, Any]:
    """Each pair holds the owners of some terms, and their other owners. Gives each owner's one other owner,
    and whether any has several."""
    xp = module_for(*(array for pair in pairs for array in pair))
    own, other = (
        xp.concatenate([x.ravel() for x in side]) for side in zip(*(xp.broadcast_arrays(*p) for p in pairs))
    )
    places, found = xp.where((own < 0) | (other < 0), size, own), xp.full(size + 1, -1, np.int32)
    if xp is np:
        found[places] = other
    else:
        found = found.at[places].max(other)
    return found[:size], ((found[places] != other) & (places < size)).any()


def other_owners(
    owners: Mapping[Factor, Any], own: Sequence[Label], shape: Shape
) -> tuple[dict[Label, Any], list[Any]] | None:
    """The other labels' owners for each element of `shape`, and run-time clashes; None if one has several."""
    others, clashes, size = {}, [], math.prod(shape)
    for other in dict.fromkeys(label for factor in owners for label in factor.owners if label not in own):
        pairs = [(mine, factor.owners[other]) for factor, mine in owners.items() if other in factor.owners]
        found, clash = shared(pairs, size)
        if other.size > size if isinstance(clash, jax.Array) else clash:
            return None
        others[other] = found.reshape(shape)
        clashes += [clash] if isinstance(clash, jax.Array) else []
    if math.prod(label.count for label in (*others, *own[:1])) > MAX_STATES:
        return None
    return others, clashes


def at_chosen(logs: Any, axis: int, others: Mapping[Label, Any], chosen: Chosen) -> Any:
    """Takes the chosen value of each other label. Their axes begin at `axis`."""
    for label, owners in others.items():
        index = chosen[label].ravel()[jnp.maximum(owners, 0)]
        index = index.reshape((1,) * (logs.ndim - index.ndim) + index.shape)
        logs = jnp.take_along_axis(logs, index, axis, mode="clip").squeeze(axis)
    return logs
