"""Flax NNX modules are inverted as they are, and trained through their derived densities."""

import pytest

import ppl
from tests.ecosystem.test_modules import Z, by_autodiff, check_training, coupled, draw
from tests.inversion.oracles import assert_close, check_inverse, run

# Flax reads JAX's private names, so its releases can lag: 0.12.12 cannot be imported with JAX 0.12.2.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class FlaxFlow(nnx.Module):
    def __init__(self):
        options = {"rngs": nnx.Rngs(0), "param_dtype": float}
        self.mix = nnx.Linear(4, 4, **options)
        self.net = nnx.Sequential(nnx.Linear(2, 8, **options), nnx.relu, nnx.Linear(8, 4, **options))

    def __call__(self, z):
        return coupled(self, z)


def test_a_module_is_a_function():
    check_inverse(FlaxFlow(), Z)


def test_a_module_is_an_argument_under_its_own_transforms():
    check_training(FlaxFlow(), nnx.jit, nnx.value_and_grad)


def test_an_inverse_follows_a_module_that_is_updated_in_place():
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0), param_dtype=float)
    inverse, log_prob = ppl.inverse(layer), ppl.log_prob(draw)
    for _ in range(2):
        assert_close(inverse(layer(Z)), Z, 1e-9)
        assert_close(log_prob(layer(Z), layer), run(by_autodiff, layer, layer(Z)), 1e-9)
        layer.kernel[...] *= 2
