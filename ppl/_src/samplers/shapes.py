"""Bring arrays to a common rank."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def promote_shapes(*args: ArrayLike, shape: Sequence[int] = ()) -> list[Array]:
    """Pad the shapes of `args` with leading ones to a common rank, without broadcasting the data.

    Args:
      *args: arrays or scalars whose shapes broadcast with each other and with `shape`.
      shape: a further shape, whose rank the results reach too.

    Returns:
      The arrays, in order. With `shape=(2, 3)`, shapes `(3,)` and `()` become `(1, 3)` and `(1, 1)`.

    Raises:
      ValueError: if the shapes do not broadcast.
    """
    arrays = [jnp.asarray(arg) for arg in args]
    shapes = [array.shape for array in arrays]
    try:
        rank = len(np.broadcast_shapes(tuple(shape), *shapes))
    except ValueError:
        raise ValueError(
            f"promote_shapes: the shapes {shapes} and shape={tuple(shape)} do not broadcast together."
        ) from None
    return [lax.expand_dims(array, range(rank - array.ndim)) for array in arrays]
