"""Plain functions as TFP objects, inside TFP's own wrappers. The oracle is SciPy."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from tensorflow_probability.substrates import jax as tfp

import ppl

tfd, tfb = tfp.distributions, tfp.bijectors
ONE = np.float64(1)
KEY = jax.random.key(0)
Y = np.array([[0.5, 2.0], [1.0, 3.0], [0.2, 0.7]])


def log_normal(key, scale):
    return jnp.exp(scale * jax.random.normal(key))


def test_bijector_in_a_transformed_distribution():
    def score(scale):
        return tfd.TransformedDistribution(
            tfd.Normal(0, ONE), ppl.as_bijector(lambda x: jnp.exp(scale * x))
        ).log_prob(Y)

    values, slopes = jax.jit(lambda scale: jax.jvp(score, [scale], [ONE]))(2 * ONE)
    np.testing.assert_allclose(values, stats.lognorm(2).logpdf(Y))
    np.testing.assert_allclose(slopes, np.log(Y) ** 2 / 8 - 1 / 2)


def test_bijector_of_vectors():
    b = ppl.as_bijector(lambda x: jnp.cumsum(jnp.exp(x)), event_ndims=1)
    steps = np.diff(Y, prepend=0)
    np.testing.assert_allclose(jax.jit(b.forward)(np.log(steps)), Y)
    np.testing.assert_allclose(jax.jit(b.forward_log_det_jacobian)(np.log(steps)), np.log(steps).sum(1))
    ordered = tfd.TransformedDistribution(tfd.Sample(tfd.Normal(0, ONE), 2), b)
    expected = stats.lognorm(1).logpdf(steps).sum(1)
    np.testing.assert_allclose(jax.jit(ordered.log_prob)(Y), expected)
    ours = jax.vmap(ppl.log_prob(ordered))(np.array([Y[0], Y[0, ::-1]]))
    np.testing.assert_allclose(ours, [expected[0], -np.inf])


def test_bijector_refusals():
    with pytest.raises(ppl.NonInvertibleError):
        ppl.as_bijector(jnp.square).inverse(4.0)
    with pytest.raises(ValueError, match="event_ndims=0"):
        ppl.as_bijector(jnp.cumsum).forward(Y)
    with pytest.raises(ValueError, match="event_ndims"):
        ppl.as_bijector(jnp.exp, event_ndims=-1)
    with pytest.raises(TypeError, match="expects a function"):
        ppl.as_bijector(2.0)


def test_distribution_samples_and_scores_batches():
    d = ppl.as_distribution(log_normal, 2.0)
    assert d.event_shape == d.batch_shape == ()
    samples = jax.jit(lambda key: d.sample((40, 50), seed=key))(KEY)
    assert samples.shape == (40, 50)
    assert stats.kstest(np.ravel(samples), stats.lognorm(2).cdf).pvalue > 0.01
    np.testing.assert_allclose(d.log_prob(Y - 0.6), stats.lognorm(2).logpdf(Y - 0.6))


def test_distribution_of_a_pytree_with_counts():
    def model(key, *, rate):
        first, second = jax.random.split(key)
        return {"n": jax.random.poisson(first, rate), "x": jax.random.normal(second, (2,))}

    d = ppl.as_distribution(model, rate=3.0)
    assert jax.eval_shape(lambda key: d.sample(5, seed=key), KEY)["x"].shape == (5, 2)
    expected = stats.poisson(3).logpmf([2, 2.5]) + stats.norm.logpdf(Y[0]).sum()
    np.testing.assert_allclose(d.log_prob({"n": [2, 2.5], "x": Y[0]}), expected)
    with pytest.raises(ValueError, match=r"end in \(2,\)"):
        d.log_prob({"n": 2, "x": Y.T})


def test_distribution_in_a_transformed_distribution():
    d = tfd.TransformedDistribution(ppl.as_distribution(log_normal, 2.0), tfb.Scale(3 * ONE))
    assert jax.eval_shape(lambda key: d.sample(5, seed=key), KEY).shape == (5,)
    np.testing.assert_allclose(jax.jit(d.log_prob)(Y), stats.lognorm(2, scale=3).logpdf(Y))
    np.testing.assert_allclose(ppl.log_prob(d)(0.5), stats.lognorm(2, scale=3).logpdf(0.5))


def test_a_batch_of_bijectors_does_not_share_one_draw():
    d = tfd.TransformedDistribution(
        ppl.as_distribution(lambda key: jax.random.uniform(key)), tfb.Shift(np.zeros(2))
    )
    first, second = jax.jit(ppl.rv(d))(KEY)
    assert first != second


def test_distribution_in_a_joint_distribution():
    joint = tfd.JointDistributionSequentialAutoBatched(
        [tfd.Exponential(ONE), lambda scale: ppl.as_distribution(log_normal, scale)]
    )
    assert [x.shape for x in jax.eval_shape(lambda key: joint.sample(5, seed=key), KEY)] == [(5,), (5,)]
    expected = -Y[:, 0] + stats.lognorm(Y[:, 0]).logpdf(Y[:, 1])
    np.testing.assert_allclose(jax.jit(joint.log_prob)(list(Y.T)), expected)
    np.testing.assert_allclose(ppl.log_prob(joint)(list(Y[0])), expected[0])


def test_a_stale_install_gives_the_fix(monkeypatch):
    def stale(name, load=importlib.import_module):
        if not name.startswith("tensorflow_probability"):
            return load(name)
        raise AttributeError("module 'jax.interpreters.xla' has no attribute 'pytype_aval_mappings'")

    monkeypatch.setattr(importlib, "import_module", stale)
    with pytest.raises(ImportError, match="pip install tfp-nightly"):
        ppl.as_bijector(jnp.exp)
