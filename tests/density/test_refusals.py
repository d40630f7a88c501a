"""Each cause of a refusal has a remedy that works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import special, stats

import ppl
from ppl._src.density.log_prob import staged_sampler
from ppl._src.density.pipeline import density_of
from ppl._src.errors import Cause, Refusal
from tests.density.scoring import keyed

norm, COUNTS = stats.norm, np.arange(91)


def normal(k):
    return random.normal(next(k))


def walk(k, bound):
    def step(state):
        key, own = random.split(state[0])
        x = state[2] + random.normal(own)
        return key, state[1] + 1, x, state[3].at[state[1]].set(x)

    goes_on = lambda state: (state[2] < 1) & (state[1] < bound) if bound else state[2] < 1
    return lax.while_loop(goes_on, step, (next(k), 0, 0.0, jnp.zeros(3)))


def bumpy(x):
    return x + jnp.sin(x) * jnp.cos(x) / (1 + jnp.exp(-jnp.cos(x)))


@ppl.custom_inverse
def trigamma(x):
    return lax.zeta(2.0, x)


def trigamma_undone(y):
    slope = lambda x: -2 * lax.zeta(3.0, x)
    x = lax.fori_loop(0, 20, lambda _, x: x - (lax.zeta(2.0, x) - y) / slope(x), jnp.ones_like(y))
    return x, -jnp.log(-slope(x))


trigamma.def_inverse_unary(lambda y: trigamma_undone(y)[0], lambda y: trigamma_undone(y)[1])

# The cause, the program, the words of the remedy, the mended program, and a sample with its score.
CASES = {
    "a hidden draw": (
        Cause.HIDDEN_DRAW,
        lambda k: random.poisson(next(k), jnp.exp(normal(k))),
        "Return the hidden draw too",
        lambda k: (z := normal(k), random.poisson(next(k), jnp.exp(z))),
        ((0.0, 2), norm.logpdf(0) + stats.poisson.logpmf(2, 1)),
    ),
    "a hidden count": (
        Cause.HIDDEN_DRAW,
        lambda k: random.t(next(k), 1.0 + random.poisson(next(k), 3.0)),
        "upper limit",
        lambda k: random.t(next(k), 1.0 + jnp.minimum(random.poisson(next(k), 3.0), 90)),
        (0.5, np.log(stats.poisson.pmf(COUNTS, 3) @ stats.t.pdf(0.5, 1 + COUNTS))),
    ),
    "a count and noise": (
        Cause.ENTANGLED,
        lambda k: random.poisson(next(k), 3.0) + normal(k),
        "upper limit",
        lambda k: jnp.minimum(random.poisson(next(k), 3.0), 90) + normal(k),
        (0.5, np.log(stats.poisson.pmf(COUNTS, 3) @ norm.pdf(0.5, COUNTS))),
    ),
    "a sum with no closed form": (
        Cause.ENTANGLED,
        lambda k: random.logistic(next(k), (3,)).sum(),
        "`sum` combines .* Return what it combines",
        lambda k: random.logistic(next(k), (3,)),
        (np.ones(3), 3 * stats.logistic.logpdf(1)),
    ),
    "a rounded value that is read again": (
        Cause.LOSSY,
        lambda k: (jnp.floor(x := random.laplace(next(k))), jnp.floor(x / 0.7)),
        "`floor` loses .* before this step",
        lambda k: random.laplace(next(k)),
        (0.5, stats.laplace.logpdf(0.5)),
    ),
    "a choice by the draws themselves": (
        Cause.LOSSY,
        lambda k: jnp.where((x := random.laplace(next(k), (2,)))[::-1] > 0, x, 0.0),
        "`where` loses .* before this step",
        lambda k: random.laplace(next(k), (2,)),
        (np.ones(2), 2 * stats.laplace.logpdf(1)),
    ),
    "an output that follows": (
        Cause.REDUNDANT,
        lambda k: (z := normal(k), jnp.exp(z)),
        "No density exists. Return each drawn quantity once",
        normal,
        (0.5, norm.logpdf(0.5)),
    ),
    "a flag that follows": (
        Cause.REDUNDANT,
        lambda k: (z := normal(k), z > 0),
        "does not derive .* Return each drawn quantity once",
        normal,
        (0.5, norm.logpdf(0.5)),
    ),
    "a wrapping that is rounded": (
        Cause.NO_CDF,
        lambda k: jnp.floor(4 * (random.cauchy(next(k)) % 1)),
        "Score the value as it is before",
        lambda k: random.cauchy(next(k)) % 1,
        (0.5, np.log(np.tanh(np.pi))),
    ),
    "a map that may not be monotone": (
        Cause.NO_CDF,
        lambda k: bumpy(normal(k)) > 0,
        "ppl.monotone",
        lambda k: ppl.monotone(bumpy)(normal(k)) > 0,
        (True, np.log(0.5)),
    ),
    "an endless loop": (
        Cause.ENDLESS_LOOP,
        lambda k: walk(k, None)[2],
        "greatest number of steps, and return a buffer",
        lambda k: walk(k, 3)[3],
        (np.array([0.5, 1.5, 0.0]), norm.logpdf([0.5, 1.0]).sum()),
    ),
    "a key that is used twice": (
        Cause.SHARED_KEY,
        lambda k: (random.normal(key := next(k)), random.normal(key, (1,))),
        "a key of its own",
        lambda k: (normal(k), random.normal(next(k), (1,))),
        ((0.0, np.zeros(1)), 2 * norm.logpdf(0)),
    ),
    "a sampler with no law": (
        Cause.UNKNOWN_SAMPLER,
        lambda k: random.orthogonal(next(k), 1),
        "a distribution object",
        lambda k: random.rademacher(next(k), (1, 1), float),
        (np.ones((1, 1)), np.log(0.5)),
    ),
    "too many labels at once": (
        Cause.TOO_LARGE,
        lambda k: random.bernoulli(next(k), 0.5, (20,)) @ np.linspace(0, 1, 20) ** 0.5 + normal(k),
        "depend on few labels",
        lambda k: random.bernoulli(next(k), 0.5, (2,)) @ np.array([0.0, 0.3]) + normal(k),
        (0.5, np.log(norm.pdf(0.5, [0, 0.3]).mean())),
    ),
    "a step with no rule": (
        Cause.NO_RULE,
        lambda k: lax.zeta(2.0, 1 + random.exponential(next(k))),
        "ppl.custom_inverse",
        lambda k: trigamma(1 + random.exponential(next(k))),
        (np.pi**2 / 6 - 1, -1 - np.log(-special.polygamma(2, 2))),
    ),
    "a cast that rounds": (
        Cause.UNSUPPORTED,
        lambda k: normal(k).astype(jnp.float32),
        "Keep one dtype",
        lambda k: random.normal(next(k), dtype=jnp.float32),
        (0.5, norm.logpdf(0.5)),
    ),
}


def test_every_cause_has_a_case():
    assert {case[0] for case in CASES.values()} == set(Cause)


@pytest.mark.parametrize("name", CASES)
def test_the_remedy_works(name):
    cause, program, words, mended, (sample, expected) = CASES[name]
    own = jax.tree.map(jnp.zeros_like, jax.eval_shape(keyed(program), random.key(0)))
    with pytest.raises(Refusal) as refusal:
        jax.eval_shape(
            lambda y: density_of(staged_sampler(keyed(program), (), {})[0], y).total(), jax.tree.leaves(own)
        )
    assert refusal.value.cause is cause
    with pytest.raises(ppl.NoDensityError, match=f"(?s){words}") as error:
        ppl.log_prob(keyed(program))(own)
    assert "test_refusals.py:" in str(error.value)
    np.testing.assert_allclose(ppl.log_prob(keyed(mended))(sample), expected, rtol=1e-6)
