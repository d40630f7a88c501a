import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import special

import ppl
from tests.inversion.oracles import assert_close, run

LOGITS = np.array([[0.3, -1.0, 2.0], [1.0, 0.5, -40.0], [0.0, 0.7, -0.2]])
HEATS = np.array([[1.0], [2.0], [0.5]])
MASK = np.array([True, False, True])
Y = np.array([0, 2, 2])

gumbel = lambda key: random.gumbel(key, (3, 3))
exponential = lambda key: random.exponential(key, (3, 3))
uniform = lambda key: random.uniform(key, (3, 3))
weights = lambda t: jnp.exp(t * LOGITS)


def mapped(key, t):
    one = lambda key, logits, heat: jnp.argmax(logits + heat * t * random.gumbel(key, (3,)))
    return jax.vmap(one)(random.split(key, 3), LOGITS, HEATS[:, 0])


# A sampler, and its logits.
CASES = {
    "plain": (lambda k, t: (t * LOGITS + gumbel(k)).argmax(1), lambda t: t * LOGITS),
    "first axis": (lambda k, t: (t * LOGITS + gumbel(k)).argmax(0), lambda t: t * LOGITS.T),
    "a scale a row": (lambda k, t: (LOGITS + t * HEATS * gumbel(k)).argmax(1), lambda t: LOGITS / t / HEATS),
    "transposed": (lambda k, t: (LOGITS + t * HEATS * gumbel(k)).T.argmax(0), lambda t: LOGITS / t / HEATS),
    "a temperature changes nothing": (lambda k, t: ((LOGITS + gumbel(k)) / t).argmax(1), lambda t: LOGITS),
    "least cost": (lambda k, t: (LOGITS - gumbel(k) / t).argmin(1), lambda t: -LOGITS * t),
    "from uniforms": (
        lambda k, t: (t * LOGITS - jnp.log(-jnp.log(uniform(k)))).argmax(1),
        lambda t: t * LOGITS,
    ),
    "first to arrive": (lambda k, t: (exponential(k) / weights(t)).argmin(1), lambda t: t * LOGITS),
    "weights over times": (
        lambda k, t: (weights(t) / exponential(k) ** 2).argmax(1),
        lambda t: t * LOGITS / 2,
    ),
    "reservoir keys": (lambda k, t: (jnp.log(uniform(k)) / weights(t)).argmax(1), lambda t: t * LOGITS),
    "masked": (
        lambda k, t: jnp.where(MASK, LOGITS + t * gumbel(k), -jnp.inf).argmax(1),
        lambda t: np.where(MASK, LOGITS / t, -np.inf),
    ),
    "mapped": (mapped, lambda t: LOGITS / t / HEATS),
}


@pytest.mark.parametrize("name", CASES)
def test_the_winner_is_categorical(name):
    sampler, logits = CASES[name]
    expected = lambda t: special.log_softmax(logits(t), 1)[np.arange(3), Y]

    def derived(t):
        both = jax.vmap(jax.value_and_grad(ppl.log_prob(sampler), 1), (0, None))(np.stack([Y, Y + 1]), t)
        return ppl.log_prob(sampler, reduce=False)(Y, t), *both

    terms, values, slopes = run(derived, 0.7)
    assert_close((terms, values), (expected(0.7), np.array([expected(0.7).sum(), -np.inf])))
    assert_close(slopes, np.array([(expected(0.7 + 1e-6) - expected(0.7 - 1e-6)).sum() / 2e-6, 0]), 1e-6)


def test_a_scale_that_is_not_positive_gives_nan(float32):
    log_prob = ppl.log_prob(lambda key, t: (jnp.eye(3) + t * gumbel(key)).argmax(1))
    values = run(jax.vmap(lambda t: log_prob(np.int32([0, 2, 2]), t)), np.float32([1, 0, -1]))
    assert values.dtype == np.float32 and list(np.isnan(values)) == [False, True, True]


REFUSED = {
    "a scale for each entry": lambda k: (LOGITS + HEATS * gumbel(k)).argmax(0),
    "the wrong tail": lambda k: (LOGITS + gumbel(k)).argmin(1),
    "the last to arrive": lambda k: (exponential(k) / weights(1.0)).argmax(1),
    "shared noise": lambda k: (LOGITS + random.gumbel(k, (3,))).argmax(1),
    "two races": lambda k: (LOGITS + gumbel(k)).argmax(1) + 3 * gumbel(k).argmax(1),
    "a finite mask": lambda k: jnp.where(MASK, gumbel(k), 0.0).argmax(1),
    "other noise": lambda k: (LOGITS + random.loggamma(k, 2.0, (3, 3))).argmin(1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_races_are_refused(name):
    with pytest.raises(ppl.NoDensityError):
        ppl.log_prob(REFUSED[name])(Y)
