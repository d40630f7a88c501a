"""Rejection sampling over an array, at a cost proportional to the number of rejections.

One fused pass tries every element, and the rejected ones are recorded in one bit mask per row of 32. A lane
is a run of rows; a loop has each lane work through its masks, retrying one element a turn. An element's
result is its first accepted attempt, whatever the layout.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl._src.samplers.rows import ROW_LENGTH, from_rows, to_rows

# Longer lanes stand idle less, as their loads even out; but a turn needs enough lanes to repay its overhead.
_FEWEST_LANES = 256
# Up to this size it is as quick to retry the whole array, and that halves the code to compile.
_WHOLE_ARRAY_LIMIT = 256

# attempt(number, *operands) -> a draw or the rejection mark, elementwise.
Attempt = Callable[..., Array]


def rejection_mark(dtype: np.dtype) -> np.floating:
    """What an attempt returns in place of a draw. A flag would be a second output, which CPU fusions lack."""
    return np.finfo(dtype).min


def sample_by_rejection(attempt: Attempt, *operands: Array, longest_lane: int) -> Array:
    """Each element's first accepted attempt.

    The operands broadcast together, and the last is the parameter, which gives the dtype. They are padded
    with zeros, at which an attempt must be able to succeed. `longest_lane`, in rows, affects only speed.
    """
    shape = jnp.broadcast_shapes(*(operand.shape for operand in operands))
    size = math.prod(shape)
    if size == 0:
        return jnp.zeros(shape, operands[-1].dtype)
    flat = [x.reshape(()) if x.size == 1 else jnp.broadcast_to(x, shape).reshape(size) for x in operands]
    # XLA would fold a constant parameter into the arithmetic, and round the draws differently.
    flat[-1] = lax.optimization_barrier(flat[-1])
    # Every dtype below is explicit; this only admits 64-bit indices into very large arrays.
    with jax.enable_x64(True):
        if size <= _WHOLE_ARRAY_LIMIT:
            return _retry_whole_array(attempt, flat, size).reshape(shape)
        rows = [to_rows(x) if x.ndim else x for x in flat]
        return from_rows(_retry_by_lane(attempt, rows, longest_lane), shape)


def _retry_whole_array(attempt: Attempt, operands: list[Array], size: int) -> Array:
    mark = rejection_mark(operands[-1].dtype)

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, draws = state
        return number + 1, jnp.where(draws == mark, attempt(number, *operands), draws)

    start = jnp.uint32(0), jnp.full(size, mark)
    return lax.while_loop(lambda state: jnp.any(state[1] == mark), retry, start)[1]


class _Lanes(NamedTuple):
    """Each lane's row, that row's unsettled elements, and its latest attempt at the last of them."""

    row: Array
    pending: Array
    number: Array
    outcome: Array


def _retry_by_lane(attempt: Attempt, operands: list[Array], longest_lane: int) -> Array:
    draws = attempt(np.uint32(0), *operands)
    mark = rejection_mark(draws.dtype)
    flags = (draws == mark).astype(np.uint32) << lax.broadcasted_iota(np.uint32, draws.shape, 1)
    masks = lax.reduce_or(flags, (1,))

    # The lanes are laid out in rows too, for the same reason as the draws.
    lane_length = min(longest_lane, max(1, len(masks) // _FEWEST_LANES))
    lane_count = -(-len(masks) // lane_length)
    width = min(ROW_LENGTH, lane_count + -lane_count % 8)
    lane_count += -lane_count % width
    masks = jnp.pad(masks, (0, lane_count * lane_length - len(masks)))
    index_dtype = np.int32 if len(masks) * ROW_LENGTH < 2**31 else np.int64
    first = lax.iota(index_dtype, lane_count).reshape(-1, width) * lane_length
    last = first + (lane_length - 1)

    def element(row: Array, pending: Array, idle: int) -> Array:
        return jnp.where(pending != 0, row * ROW_LENGTH + _top_bit(pending).astype(index_dtype), idle)

    def remaining(lanes: _Lanes) -> Array:
        cleared = lanes.pending & ~(np.uint32(1) << _top_bit(lanes.pending))
        return jnp.where(lanes.outcome == mark, lanes.pending, cleared)

    def record(lanes: _Lanes, draws: Array) -> Array:
        target = draws.reshape(-1).at[element(lanes.row, lanes.pending, idle=draws.size)]
        return target.set(lanes.outcome, mode="drop", wrap_negative_indices=False).reshape(draws.shape)

    def unfinished(state: tuple[_Lanes, Array]) -> Array:
        lanes, _ = state
        return jnp.any((remaining(lanes) != 0) | (lanes.row != last))

    def turn(state: tuple[_Lanes, Array]) -> tuple[_Lanes, Array]:
        lanes, draws = state
        row, pending = lanes.row, remaining(lanes)
        number = jnp.where((pending == lanes.pending) & (pending != 0), lanes.number + 1, 1)
        if lane_length > 1:
            advance = (pending == 0) & (row != last)
            row += advance.astype(index_dtype)
            pending = jnp.where(advance, _gather(masks, row), pending)
        source = element(row, pending, idle=0)
        outcome = attempt(number, *(_gather(x, source) if x.ndim else x for x in operands))
        # An outcome is recorded a turn late; else XLA would compute it afresh for each of its users.
        return _Lanes(row, pending, number, outcome), record(lanes, draws)

    start = _Lanes(
        first, _gather(masks, first), jnp.zeros_like(first, np.uint32), jnp.full(first.shape, mark)
    )
    return record(*lax.while_loop(unfinished, turn, (start, draws)))


def _top_bit(mask: Array) -> Array:
    return 31 - lax.clz(mask | 1)


def _gather(values: Array, index: Array) -> Array:
    return values.reshape(-1).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
