"""Equinox modules are inverted as they are, and trained through their derived densities."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

Z = np.array([0.3, -1.2, 0.8, 0.1])


def coupled(module, z):
    kept, changed = jnp.split(module.mix(z), 2)
    shift, log_scale = jnp.split(module.net(kept), 2)
    return jax.nn.leaky_relu(jnp.concatenate([kept, shift + jnp.exp(log_scale) * changed]), 0.5)


class EquinoxFlow(eqx.Module):
    mix: eqx.nn.Linear
    net: eqx.nn.MLP

    def __init__(self):
        self.mix = eqx.nn.Linear(4, 4, key=random.key(0))
        self.net = eqx.nn.MLP(2, 4, 8, 1, key=random.key(1))

    def __call__(self, z):
        return coupled(self, z)


def draw(key, flow):
    return flow(random.normal(key, (4,)))


def by_autodiff(flow, y):
    """One Newton step from the exact preimage gives its derivative in the weights."""
    z = Z - jnp.linalg.solve(jax.jacfwd(flow)(Z), flow(Z) - y)
    return jax.scipy.stats.norm.logpdf(z).sum() - jnp.linalg.slogdet(jax.jacfwd(flow)(z))[1]


def check_training(flow, jit, value_and_grad):
    y = run(lambda: flow(Z))
    derived = jit(value_and_grad(lambda flow, y: ppl.log_prob(draw)(y, flow)))(flow, y)
    assert_close(jax.tree.leaves(derived), jax.tree.leaves(jit(value_and_grad(by_autodiff))(flow, y)), 1e-9)


def test_a_module_is_a_function():
    check_inverse(EquinoxFlow(), Z)


def test_a_module_is_an_argument_under_its_own_transforms():
    check_training(EquinoxFlow(), eqx.filter_jit, eqx.filter_value_and_grad)


def test_a_module_that_loses_information_is_refused():
    with pytest.raises(ppl.NonInvertibleError):
        ppl.inverse(eqx.nn.MLP(4, 4, 4, 1, key=random.key(0)))(Z)
