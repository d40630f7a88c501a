"""Shapes, dtypes and the errors for bad arguments."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppl import random

SAMPLERS = {
    "standard_gamma": random.standard_gamma,
    "gamma": random.gamma,
    "loggamma": random.loggamma,
    "beta": lambda key, a, **options: random.beta(key, a, 2, **options),
    "dirichlet": lambda key, a, **options: random.dirichlet(key, np.stack([a, a], -1), **options)[..., 0],
    "chisquare": random.chisquare,
    "t": random.t,
}
each_sampler = pytest.mark.parametrize("name", SAMPLERS)


@pytest.mark.parametrize("name", ["gamma", "loggamma", "beta", "dirichlet", "chisquare", "t"])
def test_signatures_cover_jaxs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (random, jax.random))
    described = lambda parameters: [
        (p.name, p.kind, p.default) for p in parameters.values() if p.name in theirs
    ]
    assert described(ours) == described(theirs)


@each_sampler
def test_integer_parameters_broadcast_under_strict_promotion(name):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        function = lambda key: SAMPLERS[name](key, np.arange(1, 4), shape=(50, 3), dtype=np.float32)
        result = jax.jit(function).lower(jax.random.key(0)).out_info
    assert (result.shape, result.dtype) == ((50, 3), np.float32)


@each_sampler
def test_empty_arrays(name):
    draws = SAMPLERS[name](jax.random.key(0), np.ones((0, 3)))
    assert (draws.shape, draws.dtype) == ((0, 3), np.float64)


@each_sampler
def test_bad_arguments(name):
    sampler, key = SAMPLERS[name], jax.random.key(0)
    with pytest.raises(
        ValueError, match=rf"{name}: .* of shape \(3,\).* cannot be broadcast to shape=\(2,\)"
    ):
        sampler(key, np.ones(3), shape=(2,))
    with pytest.raises(ValueError, match="negative size"):
        sampler(key, 1.0, shape=(-1,))
    with pytest.raises(TypeError, match="tuple of static integers"):
        sampler(key, 1.0, shape=(2.5,))
    with pytest.raises(ValueError, match="must be a float dtype, but it is int32"):
        sampler(key, 1.0, dtype=jnp.int32)
    with pytest.raises(TypeError, match="must be real"):
        sampler(key, 1j)
    with pytest.raises(TypeError, match="must be a PRNG key"):
        sampler(0, 1.0)
    with pytest.raises(ValueError, match="must be a single key"):
        sampler(jax.random.split(key), 1.0)


def test_errors_of_single_samplers():
    key = jax.random.key(0)
    with pytest.raises(ValueError, match="do not broadcast together"):
        random.beta(key, np.ones(2), np.ones(3))
    with pytest.raises(ValueError, match="do not broadcast together"):
        random.standard_gamma_grad(np.ones(2), np.ones(3))
    with pytest.raises(ValueError, match="last axis must hold the concentrations"):
        random.dirichlet(key, 1.0)
    with pytest.raises(ValueError, match="`method` must be"):
        random.gamma(key, 1.0, method="fast")


def test_an_empty_shape_means_alphas_own_in_standard_gamma_only():
    key = jax.random.key(0)
    assert jax.eval_shape(lambda: random.standard_gamma(key, np.ones(3), ())).shape == (3,)
    with pytest.raises(ValueError, match="cannot be broadcast"):
        random.gamma(key, np.ones(3), ())


@each_sampler
def test_a_draw_is_one_named_call_on_the_key_and_parameters(name):
    parameters = [jnp.ones(3)] * (2 if name == "beta" else 1)
    jaxpr = jax.make_jaxpr(getattr(random, name))(jax.random.key(0), *parameters).jaxpr
    (call,) = jaxpr.eqns
    assert call.params["name"] == f"_{name}"
    assert list(call.invars) == list(jaxpr.invars)
