"""Counter-based random bits: each element's bits depend on its key, its position and nothing else.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011), JAX's default. It is written out here
because JAX's CPU lowering is a loop, which XLA can neither fuse nor vectorise with what follows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
# Set in every counter used here and in none that `split` or `fold_in` uses, so no draw repeats a subkey.
_DRAW_DOMAIN = 1 << 31


class Streams(NamedTuple):
    """An endless sequence of 64-bit blocks per element, as three `uint32` arrays that broadcast together."""

    key_high: Array
    key_low: Array
    position: Array


def threefry(key: tuple[Array, Array], counter: tuple[ArrayLike, ArrayLike]) -> tuple[Array, Array]:
    """Encrypt a counter; all words are `uint32` and broadcast together."""
    schedule = (*key, key[0] ^ key[1] ^ np.uint32(_KEY_PARITY))
    left, right = jnp.broadcast_arrays(key[0] + counter[0], key[1] + counter[1])
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            left = lax.add(left, right)
            rotated = lax.bitwise_or(
                lax.shift_left(right, np.uint32(rotation)),
                lax.shift_right_logical(right, np.uint32(32 - rotation)),
            )
            right = lax.bitwise_xor(left, rotated)
        left = lax.add(left, schedule[group % 3])
        right = lax.add(right, lax.add(schedule[(group + 1) % 3], np.uint32(group)))
    return left, right


def make_streams(key: Array, shape: tuple[int, ...]) -> Streams:
    """One stream for each element of `shape`, from a single typed key of any PRNG implementation."""
    # Given a constant key, XLA would work out part of a draw as it compiles, and round it differently.
    words = list(lax.optimization_barrier(jax.random.key_data(key)))
    words += [jnp.zeros_like(words[0])] * (len(words) % 2)
    pair = (words[0], words[1])
    for extra in zip(words[2::2], words[3::2]):
        pair = threefry(pair, extra)

    size = math.prod(shape)
    if size <= 2**32:
        high, low = (lax.expand_dims(word, range(len(shape))) for word in pair)
        return Streams(high, low, lax.iota(np.uint32, size).reshape(shape))
    # Positions have 32 bits, so each run of 2**32 elements gets a key of its own.
    with jax.enable_x64(True):
        position = lax.iota(np.uint64, size).reshape(shape)
        run = (position >> 32).astype(np.uint32)
        return Streams(*threefry(pair, (np.uint32(2**32 - 1), run)), position.astype(np.uint32))


def block(streams: Streams, number: ArrayLike) -> tuple[Array, Array]:
    """Block `number` of each stream, as its high and low words."""
    counter = jnp.asarray(number, np.uint32) | np.uint32(_DRAW_DOMAIN)
    return threefry((streams.key_high, streams.key_low), (counter, streams.position))


def folded_uniform(words: tuple[Array, Array], dtype: DTypeLike) -> tuple[Array, Array]:
    """A uniform `u` as `(u > 1/2, min(u, 1 - u))`, so that both ends keep a resolution of 2**-64."""
    high, low = words
    tail = (high & np.uint32(2**31 - 1)).astype(dtype) * 2.0**-32 + (low.astype(dtype) + 0.5) * 2.0**-64
    return high >= np.uint32(2**31), tail
