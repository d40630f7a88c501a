"""Inference for models whose data lose information."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import special, stats
from scipy.stats import norm

import ppl
from tests.density.scoring import keyed
from tests.inversion.oracles import assert_close

Y, SEEN = np.array([0.0, 0.4, 2.0]), np.array([True, False, True])
MOVES = np.array([[0.9, 0.1], [0.4, 0.6]])


def model_of(observations):
    def model(keys):
        mu = random.normal(next(keys))
        return {"mu": mu, **observations(keys, mu)}

    return keyed(model)


def noise(keys):
    return random.normal(next(keys), (3,))


def survival(keys, mu):
    time, end = jnp.exp(mu) * random.exponential(next(keys), (3,)), random.exponential(next(keys), (3,))
    return {"y": jnp.minimum(time, end), "seen": time < end}


def inflated(keys, mu):
    one = lambda flag, key: lax.cond(flag, lambda: mu + random.normal(key), lambda: 0.0)
    flags = random.bernoulli(next(keys), 0.3, (3,))
    return {"y": lax.map(lambda pair: one(*pair), (flags, random.split(next(keys), 3)))}


def regimes(keys, mu):
    step = lambda state, key: (random.categorical(key, jnp.log(MOVES)[state]),) * 2
    states = lax.scan(step, 0, random.split(next(keys), 3))[1]
    return {"states": states, "y": mu * states + noise(keys)}


def path_weights(mu):
    paths = np.array(list(itertools.product((0, 1), repeat=3)))
    moves = MOVES[np.c_[np.zeros(8, int), paths[:, :-1]], paths]
    return paths, (np.log(moves) + norm.logpdf(Y, mu * paths)).sum(1)


CASES = {
    "scaled tobit": (
        lambda k, mu: {"y": jnp.exp(mu) * jnp.maximum(noise(k), 0)},
        lambda mu: np.where(Y > 0, norm.logpdf(Y, 0, np.exp(mu)), np.log(0.5)),
    ),
    "random censoring": (survival, lambda mu: -mu * SEEN - Y * (1 + np.exp(-mu))),
    "a coin from a uniform": (
        lambda k, mu: {"y": mu * (random.uniform(next(k), (3,)) > 0.3) + noise(k)},
        lambda mu: np.log(0.7 * norm.pdf(Y, mu) + 0.3 * norm.pdf(Y)),
    ),
    "a blend": (
        lambda k, mu: {
            "y": (b := random.bernoulli(next(k), 0.7, (3,))) * (mu + noise(k)) + (1 - b) * noise(k)
        },
        lambda mu: np.log(0.7 * norm.pdf(Y, mu) + 0.3 * norm.pdf(Y)),
    ),
    "zeros by cond": (inflated, lambda mu: np.log(np.where(Y == 0, 0.7, 0.3 * norm.pdf(Y, mu)))),
    "regimes": (regimes, lambda mu: special.logsumexp(path_weights(mu)[1])),
}


@pytest.mark.parametrize("name", CASES)
def test_the_log_density(name):
    observations, likelihood = CASES[name]
    observed = {"y": Y, "seen": SEEN} if observations is survival else {"y": Y}
    posterior = ppl.infer.log_density(model_of(observations), observed=observed)
    assert_close(posterior.log_density(np.array([0.6])), norm.logpdf(0.6) + np.sum(likelihood(0.6)))


def test_labels_are_drawn_jointly_given_the_data():
    posterior = ppl.infer.log_density(model_of(regimes), observed={"y": Y})
    draw = lambda key: posterior.constrain(np.array([1.5]), key)["states"]
    states = np.asarray(jax.jit(jax.vmap(draw))(random.split(random.key(0), 20_000)))
    paths, weights = path_weights(1.5)
    counts = (states[:, None] == paths).all(-1).sum(0)
    assert stats.chisquare(counts, 20_000 * special.softmax(weights)).pvalue > 0.01


def test_a_limit_that_is_a_parameter_is_refused():
    with pytest.raises(ppl.NoDensityError, match=r"(?s)place is itself unknown.*test_lossy.py:\d+"):
        ppl.infer.log_density(model_of(lambda k, mu: {"y": jnp.minimum(noise(k), mu)}), observed={"y": Y})


def test_a_label_that_a_rewrite_takes_in_is_still_drawn():
    def observations(keys, mu):
        label = random.categorical(next(keys), jnp.zeros(3)) > 0
        return {"label": label, "y": mu * label + noise(keys)}

    posterior = ppl.infer.log_density(model_of(observations), observed={"y": Y})
    draw = lambda key: posterior.constrain(np.array([2.0]), key)["label"]
    odds = 2 * np.exp((norm.logpdf(Y, 2) - norm.logpdf(Y)).sum())
    assert abs(jax.vmap(draw)(random.split(random.key(0), 20_000)).mean() - odds / (1 + odds)) < 0.01
