"""A key gives the same draws however the program is transformed or laid out."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import stats

from ppl import random

ALPHA = np.exp(np.random.default_rng(0).normal(size=(8, 250))).astype(np.float32)
COLLECTIVES = re.compile("all-reduce|all-gather|all-to-all|collective-permute")

pytestmark = pytest.mark.usefixtures("float32")


@functools.cache
def keys_and_draws():
    """A key per row of `ALPHA`, and the draws of a plain loop over them."""
    keys = jax.random.split(jax.random.key(0), len(ALPHA))
    return keys, np.stack([random.gamma(key, row) for key, row in zip(keys, ALPHA)])


def test_raw_keys_and_disabled_jit():
    keys, expected = keys_and_draws()
    np.testing.assert_array_equal(random.gamma(jax.random.key_data(keys[0]), ALPHA[0]), expected[0])
    with jax.disable_jit():
        np.testing.assert_array_equal(random.gamma(keys[0], ALPHA[0]), expected[0])


def test_a_constant_shape_in_a_loop_rounds_alike():
    keys, _ = keys_and_draws()
    draws = jax.lax.map(lambda key: random.gamma(key, 0.7, (250,)), keys)
    expected = [random.gamma(key, np.full(250, 0.7, np.float32)) for key in keys]
    np.testing.assert_array_equal(draws, expected)


def test_constant_key_and_parameters_round_alike():
    key = jax.random.key(0)
    np.testing.assert_array_equal(jax.jit(lambda: random.t(key, ALPHA[0]))(), random.t(key, ALPHA[0]))


def test_nested_vmap_over_keys_and_shapes_separately():
    keys, expected = keys_and_draws()
    draws = jax.vmap(jax.vmap(random.gamma, (None, 1)), (0, None))(keys, ALPHA.T)
    np.testing.assert_array_equal(np.einsum("iij->ij", draws), expected)


def test_other_prng_implementation_under_vmap():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 2)
    twice = jnp.concatenate([keys, keys[::-1]])
    draws = jax.vmap(lambda key: random.gamma(key, 0.7, (5000,)))(twice)
    np.testing.assert_array_equal(draws, draws[::-1])
    assert stats.kstest(np.ravel(draws[:2]), "gamma", args=(0.7,)).pvalue > 1e-4


def run_without_communication(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    return compiled(*arguments)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_shapes(axis_type):
    keys, expected = keys_and_draws()
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    by_row, by_element = NamedSharding(mesh, P("x")), NamedSharding(mesh, P("x", "y"))

    def with_gradient(keys, alpha):
        return jax.jvp(functools.partial(jax.vmap(random.gamma), keys), (alpha,), (jnp.ones_like(alpha),))

    placed = jax.device_put((keys, ALPHA), (by_row, by_element))
    draws, gradient = run_without_communication(with_gradient, *placed)
    assert draws.sharding.is_equivalent_to(by_element, 2)
    np.testing.assert_array_equal(draws, expected)
    np.testing.assert_allclose(gradient, random.standard_gamma_grad(ALPHA, expected), rtol=3e-6)


def test_out_sharding_and_shard_map():
    keys, expected = keys_and_draws()

    def both(keys, alpha, first_key, first_row):
        whole = random.gamma(first_key, first_row, out_sharding=P("x"))
        local = jax.shard_map(jax.vmap(random.gamma), out_specs=P("x"))
        return whole, local(*jax.sharding.reshard((keys, alpha), P("x")))

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (AxisType.Explicit,))):
        whole, rows = run_without_communication(both, keys, ALPHA, keys[0], ALPHA[0, :248])
    assert whole.sharding.spec == P("x")
    np.testing.assert_array_equal(whole, expected[0, :248])
    np.testing.assert_array_equal(rows, expected)


def test_more_elements_than_32_bit_indices_lower():
    lowered = jax.jit(lambda key: random.gamma(key, 2.0, (3, 2**31))).lower(jax.random.key(0))
    assert "xi64>" in lowered.as_text()


def test_lowers_for_a_gpu_without_callbacks():
    function = jax.jit(jax.value_and_grad(lambda a, key: random.gamma(key, a).sum()))
    text = function.trace(ALPHA, jax.random.key(0)).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert "custom_call" not in text
