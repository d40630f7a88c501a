"""Guides whose best member is known in closed form."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import stats

import ppl

KEY = random.key(0)
DESIGN = np.c_[np.ones(6), np.arange(100.0, 700, 100)]
Y = np.array([31.0, 32.5, 32.9, 34.2, 35.3, 35.8])


@pytest.mark.parametrize("guide", ["mean_field", "full_rank"])
def test_gaussian_guides_on_a_badly_scaled_gaussian(guide):
    def model(key):
        first, second = random.split(key)
        beta = 100 * random.normal(first, (2,))
        return {"beta": beta, "y": DESIGN @ beta + random.normal(second, (6,))}

    result, params, elbo = ppl.infer.vi(model, KEY, observed={"y": Y}, guide=guide, progress=False)
    precision = DESIGN.T @ DESIGN + np.eye(2) / 1e4
    mean, covariance = np.linalg.solve(precision, DESIGN.T @ Y), np.linalg.inv(precision)
    joint = stats.norm.logpdf(mean, 0, 100).sum() + stats.norm.logpdf(Y, DESIGN @ mean).sum()
    evidence = joint + np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    if guide == "full_rank":
        np.testing.assert_allclose(1e4 * params["scale"] @ params["scale"].T, covariance, rtol=1e-3)
        np.testing.assert_allclose(elbo[-100:], evidence, atol=1e-3)
    else:
        covariance = np.diag(1 / np.diag(precision))
        np.testing.assert_allclose(100 * params["scale"], np.sqrt(np.diag(covariance)), rtol=0.05)
    draws, sd = result.posterior["beta"].values[0], np.sqrt(np.diag(covariance))
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=0.2)
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.12)


def counts(key):
    k = random.split(key, 4)
    rate, shares = random.gamma(k[0], 2.0) / 2, random.dirichlet(k[1], jnp.ones(3))
    labels = random.categorical(k[3], jnp.log(shares), shape=(6,))
    return {"rate": rate, "shares": shares, "n": random.poisson(k[2], rate, (3,)), "labels": labels}


DATA = {"n": [3, 5, 4], "labels": [0, 0, 0, 0, 1, 1]}


@pytest.mark.sweep
def test_gamma_and_dirichlet_guides_find_the_conjugate_posterior():
    def guide(key, logs):
        first, second = random.split(key)
        rate = ppl.site("rate", ppl.random.gamma(first, jnp.exp(logs[0])) / jnp.exp(logs[1]))
        return {"rate": rate, "shares": ppl.random.dirichlet(second, jnp.exp(logs[2:]))}

    found = ppl.infer.vi(counts, KEY, observed=DATA, guide=guide, params=np.zeros(5), progress=False)
    np.testing.assert_allclose(np.exp(found.params), [14, 5, 5, 3, 1], rtol=0.1)
    predicted = ppl.infer.predictive(counts, KEY, posterior=found.result).posterior_predictive
    np.testing.assert_allclose(predicted["rate"], found.result.posterior["rate"])
    np.testing.assert_allclose(predicted["n"].mean(), 14 / 5, rtol=0.08)


@pytest.mark.parametrize(
    ("guide", "message"),
    [
        (lambda key, p: {"rate": p * random.exponential(key)}, r"leaves out \['shares'\]"),
        (lambda key, p: {"rates": p * random.exponential(key)}, "Did you mean 'rate'"),
        (
            lambda key, p: {"rate": p * random.exponential(key, (2,))},
            r"shape \(2,\), but the model with shape \(\)",
        ),
        (lambda key, p: {"rate": 1.0 + random.poisson(key, p)}, "no reparameterised gradient"),
        ("laplace", "one of"),
    ],
)
def test_a_bad_guide_is_refused(guide, message):
    with pytest.raises(ValueError, match=message):
        ppl.infer.vi(counts, KEY, observed=DATA, guide=guide, params=1.0)
