"""Derived code is merged and pruned, and a shortcut's test is taken first."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.extend.core import jaxprs_in_params
from scipy import stats

import ppl
from ppl._src.simplify.passes import simplified
from tests.inversion.oracles import assert_close, run


def names(jaxpr):
    inner = (names(body) for equation in jaxpr.eqns for body in jaxprs_in_params(equation.params))
    return sum(inner, collections.Counter(equation.primitive.name for equation in jaxpr.eqns))


def test_repeats_are_merged_and_dead_code_goes():
    def f(x):
        jnp.cos(x)
        return {"y": jnp.sin(2 * x) * jnp.sin(2 * x) + jnp.sin(3 * x), "constant": 1.0}

    found = names(jax.make_jaxpr(simplified(f))(0.3).jaxpr)
    assert (found["sin"], found["cos"]) == (2, 0)
    assert_close(run(simplified(f), 0.3), {"y": np.sin(0.6) ** 2 + np.sin(0.9), "constant": 1.0})


def test_an_inverse_and_its_jacobian_share_their_work():
    assert names(jax.make_jaxpr(ppl.inverse_and_ildj(jnp.exp))(2.0).jaxpr)["log"] == 1


def test_both_sides_of_a_shortcut_have_two_derivatives():
    sampler = lambda key, p: jnp.minimum(random.exponential(key, (2,)) ** p, 1.5)
    y = np.array([0.7, 1.5])

    def reference(p):
        law = stats.weibull_min(1 / p) if p > 0 else stats.invweibull(-1 / p)
        return law.logpdf(y[0]) + law.logsf(y[1])

    density = lambda p: ppl.log_prob(sampler)(y, p)
    derivatives = jax.jit(lambda p: (density(p), jax.grad(density)(p), jax.hessian(density)(p)))
    for p in (0.8, -0.8):
        below, at, above = (reference(p + step) for step in (-1e-4, 0, 1e-4))
        assert_close(derivatives(p), (at, (above - below) / 2e-4, (above - 2 * at + below) / 1e-8), 1e-5)
    assert_close(run(jax.vmap(density), np.array([0.8, -0.8])), np.array([reference(0.8), reference(-0.8)]))
