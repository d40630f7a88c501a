"""Rejection sampling over an array, at a cost proportional to the number of rejections.

One fused pass tries every element. The rejected ones are recorded in one 32-bit mask per lane of 32
elements, and a loop has each lane retry one of its elements at a time. An element's result is its first
accepted attempt, whatever the layout.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LANE_SIZE = 32
# Up to this size it is quicker to retry the whole array, and that halves the code to compile.
_WHOLE_ARRAY_LIMIT = 64

# attempt(number, *operands) -> a draw or the rejection mark, elementwise.
Attempt = Callable[..., Array]


def rejection_mark(dtype: np.dtype) -> np.floating:
    """What an attempt returns in place of a draw. A flag would be a second output, which CPU fusions lack."""
    return np.finfo(dtype).min


def sample_by_rejection(attempt: Attempt, *operands: Array) -> Array:
    """Each element's first accepted attempt. The operands broadcast together; the last gives the dtype."""
    shape = jnp.broadcast_shapes(*(operand.shape for operand in operands))
    size = math.prod(shape)
    if size == 0:
        return jnp.zeros(shape, operands[-1].dtype)
    flat = [x.reshape(()) if x.size == 1 else jnp.broadcast_to(x, shape).reshape(size) for x in operands]
    retry = _retry_whole_array if size <= _WHOLE_ARRAY_LIMIT else _retry_by_lane
    # Every dtype below is explicit; this only admits 64-bit indices into very large arrays.
    with jax.enable_x64(True):
        return retry(attempt, flat, size).reshape(shape)


def _retry_whole_array(attempt: Attempt, operands: list[Array], size: int) -> Array:
    mark = rejection_mark(operands[-1].dtype)

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, draws = state
        return number + 1, jnp.where(draws == mark, attempt(number, *operands), draws)

    start = jnp.uint32(0), jnp.full(size, mark)
    return lax.while_loop(lambda state: jnp.any(state[1] == mark), retry, start)[1]


def _retry_by_lane(attempt: Attempt, operands: list[Array], size: int) -> Array:
    draws = attempt(np.uint32(0), *operands)
    mark = rejection_mark(draws.dtype)
    lanes = -(-size // _LANE_SIZE)
    index_dtype = np.int32 if lanes * _LANE_SIZE < 2**31 else np.int64

    rejected = jnp.pad(draws == mark, (0, lanes * _LANE_SIZE - size)).reshape(lanes, _LANE_SIZE)
    flags = rejected.astype(np.uint32) << lax.broadcasted_iota(np.uint32, rejected.shape, 1)
    masks = lax.reduce_or(flags, (1,))

    def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        masks, numbers, draws = state
        slot = _LANE_SIZE - 1 - lax.clz(masks | 1)
        index = lax.iota(index_dtype, lanes) * _LANE_SIZE + slot.astype(index_dtype)
        busy = masks != 0
        source = jnp.where(busy, index, 0)
        retried = attempt(numbers, *(_gather(x, source) if x.ndim else x for x in operands))
        draws = draws.at[jnp.where(busy, index, size)].set(retried, mode="drop", wrap_negative_indices=False)
        # Read back, because XLA would compute `retried` afresh for each of its users.
        accepted = _gather(draws, source) != mark
        masks = jnp.where(accepted, masks & ~(np.uint32(1) << slot), masks)
        return masks, jnp.where(accepted, 1, numbers + 1), draws

    start = masks, jnp.ones(lanes, np.uint32), draws
    return lax.while_loop(lambda state: jnp.any(state[0] != 0), retry, start)[2]


def _gather(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
