"""Guards are seen through; a clip that cuts off real mass is not one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn, random
from scipy import special, stats

import ppl
from tests.inversion.oracles import assert_close, run

TINY, EPS, LARGEST = (float(getattr(np.finfo(np.float32), name)) for name in ("tiny", "eps", "max"))
X = np.float32([0.3, 1.2, 2.5])

GUARDED = {
    "sigmoid": (lambda x: jnp.clip(nn.sigmoid(x), TINY, 1 - EPS), nn.sigmoid),
    "sigmoid, by eps": (lambda x: jnp.clip(nn.sigmoid(x), 1e-7, 1 - 1e-7), nn.sigmoid),
    "tanh": (lambda x: jax.lax.clamp(-1 + EPS, jnp.tanh(x), 1 - EPS), jnp.tanh),
    "before tanh": (lambda x: jnp.tanh(jnp.clip(x, -15, 15)), jnp.tanh),
    "before exp": (lambda x: jnp.exp(jnp.clip(x, -87, 88)), jnp.exp),
    "softplus": (lambda x: jnp.maximum(nn.softplus(x), TINY), nn.softplus),
    "nan_to_num": (lambda x: jnp.nan_to_num(jnp.exp(x)), jnp.exp),
    "infinity": (lambda x: jnp.where(jnp.isinf(jnp.exp(x)), LARGEST, jnp.exp(x)), jnp.exp),
    "saturated": (lambda x: jnp.where(jnp.abs(x) > 15, jnp.sign(x), jnp.tanh(x)), jnp.tanh),
    "domain": (lambda x: jnp.where(x > 0, jnp.log(x), jnp.nan), jnp.log),
    "error": (lambda x: eqx.error_if(x, x < 0, "negative") ** 3, lambda x: x**3),
    "error, of the input": (lambda x: eqx.error_if(jnp.exp(x), x > 50, "large"), jnp.exp),
    "error, mapped": (jax.vmap(lambda x: eqx.error_if(x, x < 0, "negative") ** 3), lambda x: x**3),
    "error as NaN": (lambda x: eqx.error_if(x, x < 0, "negative", on_error="nan") ** 3, lambda x: x**3),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_guard_changes_nothing(name, float32):
    guarded, plain = GUARDED[name]
    ildj = -np.log(np.diag(jax.jacfwd(plain)(X))).sum()
    assert_close(run(ppl.inverse_and_ildj(guarded), plain(X)), (X, ildj), 1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.clip(nn.sigmoid(x), 1e-3, 1 - 1e-3),
        lambda x: jnp.tanh(jnp.clip(x, -3, 3)),
        lambda x: jnp.maximum(x, TINY),
        lambda x: jnp.maximum(1e-9 * jnp.exp(x), 1e-8),
        lambda x: jnp.minimum(1e6 + nn.sigmoid(x), 1e6 + 0.75),
        lambda x: jnp.nan_to_num(jnp.log(x)),
        lambda x: jnp.where(x > 15, -1.0, jnp.tanh(x)),
        lambda x: jnp.where(x > 17, 1.0, nn.sigmoid(jnp.cumsum(x))),  # it tests another element
    ],
)
def test_a_flat_stretch_is_no_guard(f, float32):
    with pytest.raises(ppl.NonInvertibleError, match=r"flat|not shown one-to-one"):
        ppl.inverse(f)(X)


def test_what_a_check_would_stop_is_outside_the_range():
    x, ildj = run(ppl.inverse_and_ildj(GUARDED["error"][0], reduce_ildj=False), np.array([8.0, -8.0]))
    assert_close((x, ildj), (np.array([2.0, np.nan]), np.array([-np.log(12), -np.inf])))


@pytest.mark.parametrize("floor", [1e-3, 1e-7])
def test_a_clip_of_one_draw_keeps_its_mass(floor, float32):
    sampler = lambda key: jnp.maximum(nn.sigmoid(20 * random.normal(key)), floor)
    expected = stats.norm.logcdf(special.logit(floor) / 20)
    assert_close(run(ppl.log_prob(sampler), np.float32(floor)), expected, 1e-5)


def test_the_density_of_a_guarded_flow(float32):
    w, y = np.float32([[1.0, 0.5], [-0.3, 2.0]]), np.float32([0.2, 0.9])
    sampler = lambda key: GUARDED["sigmoid, by eps"][0](w @ random.normal(key, (2,)))
    expected = stats.multivariate_normal(cov=w @ w.T).logpdf(special.logit(y)) - np.log(y * (1 - y)).sum()
    assert_close(run(ppl.log_prob(sampler), y), expected, 1e-5)


def test_a_clip_that_only_runs_forward_stays(float32):
    sampler = lambda key, z: random.normal(key) * jnp.log(jnp.maximum(jnp.exp(z), TINY))
    assert_close(run(ppl.log_prob(sampler), 1.0, -200.0), stats.norm.logpdf(1, 0, -np.log(TINY)), 1e-5)


def test_a_bound_with_floats_beyond_it_stays_in_force_in_a_flow(float32):
    sampler = lambda key: jnp.log(jnp.maximum(nn.sigmoid(20 * np.eye(1) @ random.normal(key, (1,))), 1e-7))
    y = np.float32([[-10], [np.log(1e-7)], [-30]])
    inside = stats.norm.logpdf(special.logit(np.exp(-10)), 0, 20) - np.log1p(-np.exp(-10))
    assert_close(run(jax.vmap(ppl.log_prob(sampler)), y), np.array([inside, np.nan, -np.inf]), 1e-5)
