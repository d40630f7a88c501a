"""Trains FlowJAX's flows through a density that is derived from their sampling direction alone."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
from flowjax.bijections import RationalQuadraticSpline
from flowjax.distributions import StandardNormal
from flowjax.flows import masked_autoregressive_flow
from flowjax.train.losses import MaximumLikelihoodLoss
from jax import random

import ppl
from tests.inversion.oracles import assert_close


def derived_loss(params, static, x):
    flow = paramax.unwrap(eqx.combine(params, static))
    sampler = lambda key: flow.bijection.transform(random.normal(key, flow.shape))
    return -jax.vmap(ppl.log_prob(sampler))(x).mean()


def trained(flow, x, steps):
    """At each step: the derived loss and gradient, which drive the training, and the library's own."""
    params, static = eqx.partition(flow, eqx.is_inexact_array)
    optimiser = optax.adam(0.02)

    @eqx.filter_jit
    def step(params, static, state):
        both = [
            eqx.filter_value_and_grad(f)(params, static, x) for f in (derived_loss, MaximumLikelihoodLoss())
        ]
        updates, state = optimiser.update(both[0][1], state)
        return eqx.apply_updates(params, updates), state, list(map(jax.tree.leaves, both))

    state, history = optimiser.init(params), []
    for _ in range(steps):
        params, state, found = step(params, static, state)
        history.append(found)
    return zip(*history)


@pytest.mark.parametrize("invert", [True, pytest.param(False, marks=pytest.mark.sweep)])
@pytest.mark.sweep
def test_a_masked_autoregressive_spline_flow_trains_as_by_its_own_density(invert, float32):
    spline, base = RationalQuadraticSpline(knots=4, interval=3), StandardNormal((3,))
    flow = masked_autoregressive_flow(
        random.key(0), base_dist=base, transformer=spline, flow_layers=2, nn_width=8, invert=invert
    )
    noise = np.random.default_rng(0).normal(size=(64, 3))
    x = jnp.asarray(noise * [1, 0.3, 2] + np.outer(noise[:, 0] ** 2, [0, 0.5, 0]))
    ours, theirs = trained(flow, x, 20)
    assert_close(ours, theirs, 2e-4)
    assert ours[-1][0] < ours[0][0] - 0.1
