import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose
from numpyro import distributions as npd
from scipy import stats
from tensorflow_probability.substrates.jax import distributions as tfd

import ppl

KEY, Z = random.key(0), np.array([0.5, -1.5])


def funnel(draw):
    def model(key):
        a, b = random.split(key)
        scale = jnp.exp(ppl.site("log_scale", random.normal(a)))
        return ppl.site("x", draw(b, 3.0, scale))

    return model


def of_object(make):
    return lambda key, loc, scale: ppl.rv(make(loc, scale))(key)


DRAWS = {
    "plain": (lambda key, loc, scale: loc + scale * random.normal(key, (2,)), stats.norm),
    "jitted t": (jax.jit(lambda key, loc, scale: loc + random.t(key, 4.0, (2,)) / (1 / scale)), stats.t(4)),
    "matrix": (lambda key, loc, scale: loc + scale * jnp.eye(2) @ random.laplace(key, (2,)), stats.laplace),
    "tfp": (
        of_object(lambda loc, scale: tfd.Sample(tfd.StudentT(4 * jnp.ones(()), loc, scale), 2)),
        stats.t(4),
    ),
    "numpyro": (of_object(lambda loc, scale: npd.Cauchy(loc, scale).expand([2]).to_event(1)), stats.cauchy),
    "distrax": (of_object(lambda loc, scale: distrax.Logistic(loc * jnp.ones(2), scale)), stats.logistic),
    "vmapped": (
        lambda key, *p: jax.vmap(lambda key: ppl.rv(npd.Normal(*p))(key))(random.split(key)),
        stats.norm,
    ),
}


@pytest.mark.parametrize("draw, law", DRAWS.values(), ids=DRAWS)
def test_the_site_moves_to_its_standard_noise(draw, law):
    model = ppl.noncentre(funnel(draw), ["x"])
    forward = ppl.graph_replace(model, ["log_scale", "x_standard"], "x")
    # At this scale the centred site has no digits left to recover the noise from.
    score = lambda: ppl.joint_log_prob(model)({"log_scale": -60.0, "x_standard": Z})
    x, density = jax.jit(lambda: (forward(KEY, 1.0, Z), score()))()
    assert_allclose(x, 3 + np.e * Z)
    assert_allclose(density, stats.norm.logpdf(-60) + law.logpdf(Z).sum(), rtol=1e-12)


def test_noise_drawn_before_a_loop_and_outside_a_scope():
    def model(key):
        step = lambda x, noise: 2 * (ppl.site("x", 0.5 * x + 2 * noise),)
        noise = random.normal(key, (2,))
        return ppl.nest(lambda: lax.scan(step, 0.0, noise)[1], scope="walk")()

    moved = ppl.noncentre(model, "walk/x")
    assert_allclose(ppl.intervene(moved, walk={"x_standard": Z})(KEY), [1, -2.5])
    assert_allclose(ppl.joint_log_prob(moved)({"walk": {"x_standard": Z}}), stats.norm.logpdf(Z).sum())


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, loc, scale: random.gamma(key, scale),
        lambda key, loc, scale: jnp.exp(loc + scale * random.normal(key)),
        lambda key, loc, scale: 2 * jnp.tanh(scale * random.normal(key)),
        lambda key, loc, scale: loc + random.poisson(key, scale),
        lambda key, loc, scale: loc + scale,
    ],
)
def test_other_sites_are_refused(draw):
    with pytest.raises(ValueError, match="'x' is not a location-scale draw"):
        ppl.noncentre(funnel(draw), "x")(KEY)


def _walks(key):
    step = lambda x, key: (ppl.site("x", 1 + 2 * random.normal(key)), None)
    jax.vmap(lambda key: lax.scan(step, 0.0, random.split(key, 3)))(random.split(key, 2))


def _columns(key):
    one = lambda key: ppl.site("x", 1 + 2 * jnp.eye(4) @ random.normal(key, (4,)))
    jax.vmap(jax.vmap(one), in_axes=1)(random.split(key, (3, 2)))


@pytest.mark.parametrize("model", [_walks, _columns])
def test_the_standard_site_has_its_axes_in_the_sites_order(model):
    sites = ppl.joint_sample(ppl.noncentre(model, "x"))(KEY)
    assert sites["x"].shape[:2] == (2, 3)
    assert_allclose(sites["x"], 1 + 2 * sites["x_standard"])
