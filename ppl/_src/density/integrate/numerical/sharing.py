"""Shares the log density of each independent block evenly among the observations in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ppl._src.analysis.owners import module_for


class Block(NamedTuple):
    """`members()` numbers some arrays of terms, and gives their elements' flat places in `logs`, or -1."""

    logs: Any
    members: Callable[[], Iterable[tuple[int, Any]]]


def shared_out(blocks: Sequence[Block], shown: Sequence[np.ndarray]) -> list[Any]:
    """A term for each element that is `shown` of the first arrays."""
    shares: list[Any] = [jnp.zeros(mask.shape, blocks[0].logs.dtype) for mask in shown]
    for logs, members in blocks:
        owners = [(i, module_for(own).where(shown[i], own, -1)) for i, own in members() if i < len(shown)]
        sizes = jnp.zeros(logs.size + 1, np.int32)
        for _, own in owners:
            sizes = sizes.at[own.ravel()].add(1)
        each = jnp.append(logs.ravel() / jnp.maximum(sizes[:-1], 1).astype(logs.dtype), 0)
        for index, own in owners:
            shares[index] += each[own]
    return shares
