"""The bits, and the uniforms and normals made from them, out to their extremes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry2x32_p
from scipy import special

from ppl._src.samplers.bits import block, make_streams, threefry
from ppl._src.samplers.marsaglia_tsang import log_uniform
from ppl._src.samplers.normal import normal_from_bits


def test_threefry_is_jaxs():
    words = jnp.asarray(np.random.default_rng(0).integers(2**32, size=(4, 100), dtype=np.uint32))
    ours = jax.jit(lambda w: threefry((w[0], w[1]), (w[2], w[3])))(words)
    np.testing.assert_array_equal(ours, threefry2x32_p.bind(*words))


def test_blocks_repeat_no_subkey():
    key = jax.random.key(0)
    first_block = jax.jit(lambda key: jnp.stack(block(make_streams(key, (100,)), 0)))(key)
    assert not np.isin(first_block, jax.random.key_data(jax.random.split(key, 100))).any()


def test_streams_differ_beyond_32_bit_positions(float32):
    def first_blocks(key):
        streams = make_streams(key, (2, 2**32))
        return jnp.stack(block(jax.tree.map(lambda x: jax.lax.slice(x, (0, 0), (2, 3)), streams), 0))

    assert len(np.unique(jax.jit(first_blocks)(jax.random.key(0)))) == 12


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tails_reach_two_to_the_minus_65(dtype):
    counts = np.unique(np.concatenate([[0], 2 ** np.linspace(0, 62.9, 3000)]).astype(np.uint64))
    tail = (counts + 0.5) * 2.0**-64
    high, low = (counts >> 32).astype(np.uint32), counts.astype(np.uint32)
    both = jax.jit(lambda words: (normal_from_bits(words, dtype), log_uniform(words, np.dtype(dtype))))
    tolerance = 4 * np.finfo(dtype).eps
    for upper in (False, True):
        normal, log_u = both((high | np.uint32(upper << 31), low))
        expected = -special.ndtri(tail) if upper else special.ndtri(tail)
        np.testing.assert_allclose(normal, expected, rtol=tolerance, atol=tolerance)
        np.testing.assert_allclose(log_u, np.log1p(-tail) if upper else np.log(tail), rtol=tolerance)
