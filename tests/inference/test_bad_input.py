"""Each mistake gets an error that names its cause."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

import ppl

KEY = random.key(0)


def waiting(key):
    first, second = random.split(key)
    scale = random.exponential(first)
    return {"scale": scale, "twice": 2 * scale, "y": scale * random.exponential(second, (2, 2))}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"observed": {"y": np.ones(4)}}, ValueError, r"'y' has shape \(4,\), but .* \(2, 2\)"),
        ({"observed": {"scales": 1.0}}, ValueError, "no variable 'scales'. Did you mean 'scale'"),
        (
            {"observed": {"y": [[1, 2], [-3, 4]]}},
            ValueError,
            r"y\[1, 0\] = -3 is outside the model's support",
        ),
        ({"observed": {"y": "abc"}}, TypeError, "observed value of 'y': Expected numbers"),
        ({"observed": np.ones((2, 2))}, TypeError, "as a dictionary"),
        ({"observed": {"scale": 1.0, "twice": 2.0}}, ppl.NoDensityError, "no noise of its own"),
        ({"observed": {"scale": 1.0}}, ValueError, "nothing to infer"),
        ({"centre": "scal"}, ValueError, "no variable 'scal'"),
        ({"dims": {"y": ["row"]}, "coords": {"row": [1, 2, 3]}}, ValueError, "does not fit its dims"),
        ({"num_chains": 0}, ValueError, "num_chains"),
        ({"num_samples": 10.5}, ValueError, "num_samples"),
        ({"target_accept": 80}, ValueError, "target_accept"),
        ({"chain_method": "parallel"}, ValueError, "chain_method"),
    ],
)
def test_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ppl.infer.nuts(waiting, KEY, **options)


def test_a_seed_is_not_a_key():
    with pytest.raises(TypeError, match="expects one PRNG key after the model"):
        ppl.infer.nuts(waiting, 0)


def with_mean(mean):
    def model(key):
        first, second = random.split(key)
        mu = mean(first)
        return {"mu": mu, "y": mu + random.normal(second)}

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (
            with_mean(lambda key: random.normal(key) + random.laplace(key)),
            "key is used for more than one draw",
        ),
        (with_mean(lambda key: random.poisson(key, 2.0)), "`poisson` draw is discrete and not observed"),
        (lambda key: {"y": jnp.tanh(random.normal(key, (2,))).prod().round()}, "test_bad_input.py"),
    ],
)
def test_models_without_a_density(model, message):
    with pytest.raises(ppl.NoDensityError, match=message):
        ppl.infer.log_density(model, observed={"y": 1.0})


def test_no_finite_start_names_the_site_and_suggests_float64(float32):
    with pytest.raises(ValueError, match=r"(?s)No finite starting point.*of 'mu' is NaN.*jax_enable_x64"):
        ppl.infer.log_density(with_mean(lambda key: random.gamma(key, -1.0)), observed={"y": 1.0})


def test_a_gradient_that_is_never_finite_is_named():
    mean = lambda key: jnp.where(False, jnp.sqrt(-random.exponential(key)), 0.0)
    with pytest.raises(ValueError, match="gradient for 'mu' is not finite"):
        ppl.infer.log_density(with_mean(mean), observed={"y": 1.0})


def test_the_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "blackjax", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[infer\]'"):
        ppl.infer.nuts(waiting, KEY)


def test_flat_is_scored_but_never_sampled():
    bounded = lambda key: 2 * ppl.flat(key, 2, low=0)
    assert ppl.log_prob(bounded)(np.array([1.0, 9.0])) == pytest.approx(-2 * np.log(2))
    assert ppl.log_prob(bounded)(np.array([1.0, -9.0])) == -np.inf
    mapped = lambda key: jax.vmap(bounded)(random.split(key))
    for run in (bounded, jax.jit(bounded), mapped, lambda key: ppl.infer.predictive(bounded, key)):
        with pytest.raises(ValueError, match=r"(?s)improper prior, so it cannot be sampled.*test_bad_input"):
            run(KEY)
    with pytest.raises(ValueError, match="low < high"):
        ppl.flat(KEY, low=1, high=0)
    with pytest.raises(ValueError, match="posterior is improper"):
        ppl.infer.log_density(bounded)


def test_an_error_inside_the_model_is_given_with_its_line_and_a_remedy():
    def solved(rate):
        if np.abs(rate) > 0.01:
            raise RuntimeError("out of steps\n\n-----\nA library's advice")

    def model(key):
        first, second = random.split(key)
        rate = random.normal(first)
        checked = jax.pure_callback(
            lambda x: solved(x) or x, rate, jax.lax.stop_gradient(rate), vmap_method="sequential"
        )
        return {"rate": rate, "y": rate + checked + random.normal(second)}

    with pytest.raises(ValueError, match=r"(?s)model raised an error: out of steps.*test_bad_input\.py.*NaN"):
        ppl.infer.nuts(model, random.key(0), observed={"y": 1.0}, num_chains=1, progress=False)
