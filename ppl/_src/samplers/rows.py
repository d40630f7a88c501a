"""Lay an array out in short rows, so that a long kernel over it vectorises on CPU.

XLA shares a kernel's leading axis among its threads. If that is the only axis and they do not divide it, each
element gets a bounds check, and the kernel runs unvectorised and six times slower. With rows, only a row
gets the check. A short last axis defeats vectorisation too.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

# Also the number of bits in a row's mask of rejections.
ROW_LENGTH = 32
_FEWEST_ROWS = 8


def to_rows(x: Array) -> Array:
    """The elements of `x` in order, with zeros to fill the last row."""
    return jnp.pad(x.reshape(-1), (0, -x.size % ROW_LENGTH)).reshape(-1, ROW_LENGTH)


def from_rows(rows: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `to_rows`, for an array of this shape."""
    return rows.reshape(-1)[: math.prod(shape)].reshape(shape)


def map_by_rows(kernel: Callable[..., Array], *operands: Array) -> Array:
    """`kernel(*operands)`, for an elementwise kernel whose operands broadcast and have its result's dtype."""
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    if math.prod(shape) < _FEWEST_ROWS * ROW_LENGTH or (len(shape) > 1 and shape[-1] >= ROW_LENGTH):
        return kernel(*operands)
    rows = [to_rows(jnp.broadcast_to(x, shape)) for x in operands]
    # A branch that is always taken keeps XLA from fusing the rows away. In JAX 0.10 a barrier does not.
    corner = rows[0][0, 0]
    always = (corner == corner) | (corner != corner)
    return from_rows(lax.cond(always, kernel, lambda first, *_: first, *rows), shape)
