"""Hidden labels, against sums over every joint value."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random
from scipy import stats
from scipy.special import logsumexp
from scipy.stats import norm

import ppl
from tests.density.scoring import check, keyed
from tests.inversion.oracles import assert_close

A = np.array
WEIGHTS, MEANS, GROUPS = A([0.2, 0.5, 0.3]), A([-1.0, 0.5, 2.0]), A([0, 1, 1, 0])
MOVES = A([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])
Y = A([0.3, -1.2, 2.5, 0.9])


def label(keys, shape=()):
    return random.categorical(next(keys), np.log(WEIGHTS), shape=shape)


def noise(keys, shape=(4,)):
    return random.normal(next(keys), shape)


def summed(joint, *counts):
    return logsumexp([np.sum(joint(A(values))) for values in itertools.product(*map(range, counts))])


def mixed(y, mean, number):
    """For `number` independent labels, of which `mean` makes the observations' means."""
    return summed(lambda k: np.log(WEIGHTS[k]).sum() + norm.logpdf(y, mean(k)).sum(), *[3] * number)


def chain(keys, first, length=4, reverse=False):
    def step(state, key):
        return (random.categorical(key, jnp.log(MOVES)[state]).astype(state.dtype),) * 2

    return lax.scan(step, first, random.split(next(keys), length), reverse=reverse)[1]


def of_path(path):
    with np.errstate(divide="ignore"):
        return np.log(MOVES[path[:-1], path[1:]]).sum()


def hidden_markov(y, mean):
    return summed(lambda k: np.log(WEIGHTS[k[0]]) + of_path(k) + norm.logpdf(y, mean(k[1:])).sum(), *[3] * 5)


def switching_autoregression(keys, a):
    def step(carry, key):
        first, second = random.split(key)
        state = random.categorical(first, jnp.log(MOVES)[carry[0]])
        y = a * jnp.asarray(MEANS)[state] * carry[1] + random.normal(second)
        return (state, y), y

    return lax.scan(step, (label(keys), 1.0), random.split(next(keys), 4))[1]


def flipping(keys, a):
    def step(state, drawn):
        return state ^ (drawn[0] < jnp.where(state, 0.3, 0.1)), a * state + drawn[1]

    return lax.scan(step, False, (random.uniform(next(keys), (4,)), noise(keys)))[1]


def flipping_reference(y, a):
    def joint(flips):
        states = np.r_[0, np.cumsum(flips)[:-1] % 2]
        return stats.bernoulli.logpmf(flips, np.where(states, 0.3, 0.1)) + norm.logpdf(y, a * states)

    return summed(joint, *[2] * 4)


def by_switch(keys, a):
    branches = [lambda k: 0.0, lambda k: 1.0 * random.poisson(k, a), lambda k: a + random.normal(k)]
    return lax.switch(label(keys), branches, next(keys))


def vectors_by_cond(keys, a):
    walk = lambda k: jnp.cumsum(random.normal(k, (4,)))
    return lax.cond(random.bernoulli(next(keys), 0.3), walk, lambda k: a * random.normal(k, (4,)), next(keys))


FACTORS = A([[[1, 0], [0.5, 1]], [[2, 0], [0, 1]], [[1, 0.3], [-0.4, 1]]])
means = lambda a, k: a * jnp.asarray(MEANS)[k]

CASES = {
    "a label for each": (
        lambda k, a: means(a, label(k, (4,))) + noise(k),
        lambda y, a: mixed(y, lambda k: a * MEANS[k], 4),
    ),
    "one label for all": (
        lambda k, a: means(a, label(k)) + noise(k),
        lambda y, a: mixed(y, lambda k: a * MEANS[k], 1),
    ),
    "groups within a shared label": (
        lambda k, a: means(a, label(k, (2,)))[GROUPS] * label(k) + noise(k),
        lambda y, a: mixed(y, lambda k: a * MEANS[k[GROUPS]] * k[2], 3),
    ),
    "crossed groups": (
        lambda k, a: a * label(k, (2,))[GROUPS] + label(k, (2,))[A([0, 0, 1, 1])] + noise(k),
        lambda y, a: mixed(y, lambda k: a * k[GROUPS] + k[[2, 2, 3, 3]], 4),
    ),
    "labels that act together": (
        lambda k, a: a * jnp.cumsum(label(k, (4,))) + noise(k),
        lambda y, a: mixed(y, lambda k: a * np.cumsum(k), 4),
    ),
    "a later linear map": (
        lambda k, a: jnp.cumsum(nn.one_hot(label(k, (4,)), 3) @ (a * MEANS) + noise(k)),
        lambda y, a: mixed(np.diff(y, prepend=0), lambda k: a * MEANS[k], 4),
    ),
    "picked components": (
        lambda k, a: (a * MEANS + noise(k, (4, 3)))[jnp.arange(4), label(k, (4,))],
        lambda y, a: mixed(y, lambda k: a * MEANS[k], 4),
    ),
    "stacked components": (
        lambda k, a: jnp.stack([a * mean + noise(k) for mean in MEANS])[label(k)],
        lambda y, a: mixed(y, lambda k: a * MEANS[k], 1),
    ),
    "a choice among equal items": (
        lambda k, a: (
            random.choice(next(k), a * MEANS[A([0, 1, 2, 2])], (4,), p=A([0.2, 0.5, 0.1, 0.2])) + noise(k)
        ),
        lambda y, a: mixed(y, lambda k: a * MEANS[k], 4),
    ),
    "a blend": (
        lambda k, a: (b := random.uniform(next(k), (4,)) < 0.3) * noise(k) + (1 - b) * (a + noise(k)),
        lambda y, a: np.log(0.3 * norm.pdf(y) + 0.7 * norm.pdf(y, a)),
    ),
    "vectors": (
        lambda k, a: jnp.einsum(
            "nij,nj->ni", a * jnp.asarray(FACTORS)[label(k, (2,))], noise(k, (2, 2))
        ).ravel(),
        lambda y, a: logsumexp(
            [
                np.log(w) + stats.multivariate_normal.logpdf(y.reshape(2, 2), cov=a * a * f @ f.T)
                for w, f in zip(WEIGHTS, FACTORS)
            ],
            0,
        ),
    ),
    "vectors by cond": (
        vectors_by_cond,
        lambda y, a: np.log(0.3 * norm.pdf(np.diff(y, prepend=0)).prod() + 0.7 * norm.pdf(y, 0, a).prod()),
    ),
    "emissions after the loop": (
        lambda k, a: means(a, chain(k, label(k))) + noise(k),
        lambda y, a: hidden_markov(y, lambda k: a * MEANS[k]),
    ),
    "a reversed chain under a shared label": (
        lambda k, a: means(a, chain(k, label(k), reverse=True)) + label(k) + noise(k),
        lambda y, a: summed(
            lambda c: np.log(WEIGHTS[c]) + hidden_markov(y[::-1] - c, lambda k: a * MEANS[k]), 3
        ),
    ),
    "a switching autoregression": (
        switching_autoregression,
        lambda y, a: hidden_markov(y, lambda k: a * MEANS[k] * np.r_[1, y[:-1]]),
    ),
    "jumps in an autoregression": (
        lambda k, a: lax.scan(
            lambda x, e: (a * x + e,) * 2, 0.0, noise(k) + random.bernoulli(next(k), 0.3, (4,)) * 2 * noise(k)
        )[1],
        lambda y, a: np.log(A([0.7, 0.3]) @ norm.pdf(y, a * np.r_[0, y[:-1]], A([[1], [5**0.5]]))),
    ),
    "a state that flips": (flipping, flipping_reference),
}


@pytest.mark.parametrize("name", CASES)
def test_against_every_joint_value(name):
    sampler, reference = CASES[name]
    check(keyed(sampler), reference, [Y])


def test_an_atom_outweighs_a_density():
    def reference(y, a):
        mass = 0.2 * (y == 0) + 0.5 * stats.poisson.pmf(y, a)
        return np.log(mass or 0.3 * norm.pdf(y, a))

    check(keyed(by_switch), reference, [0.0, 2.0, 0.5, -1.0])


def test_outputs_that_labels_decide():
    sampler = keyed(lambda k, a: random.bernoulli(next(k), a, (2, 3)).sum(1) / 10)
    check(
        sampler, lambda y, a: stats.binom.logpmf(np.round(10 * y, 6), 3, a), [A([0.3, 0.1]), A([0.1, 0.15])]
    )


def test_a_batch_of_chains_shares_out_its_terms():
    one = keyed(lambda k: means(0.7, chain(k, label(k))) + noise(k))
    terms = ppl.log_prob(lambda key: jax.vmap(one)(random.split(key)), reduce=False)(np.stack([Y, -Y]))
    assert_close(terms.sum(1), A([hidden_markov(y, lambda k: 0.7 * MEANS[k]) for y in (Y, -Y)]))


def test_groups_that_are_known_only_at_run_time():
    sampler = keyed(lambda k, one, other: (c := label(k, (2,)))[one] + 0.5 * c[other] + noise(k))
    log_prob = ppl.log_prob(sampler)
    assert_close(log_prob(Y, GROUPS, GROUPS), mixed(Y, lambda k: 1.5 * k[GROUPS], 2))
    assert np.isnan(log_prob(Y, GROUPS, 1 - GROUPS))


def test_a_long_chain_in_float32_matches_a_plain_filter(float32):
    y, state, expected = np.random.default_rng(0).normal(size=20_000), A([1.0, 0, 0]), 0.0
    for likelihoods in norm.pdf(y[:, None], MEANS):
        state = state @ MOVES * likelihoods
        expected, state = expected + np.log(state.sum()), state / state.sum()

    def sampler(keys, moves, centres):
        step = lambda s, key: (random.categorical(key, jnp.log(moves[s])),) * 2
        return centres[lax.scan(step, 0, random.split(next(keys), y.size))[1]] + noise(keys, y.shape)

    value, slope = jax.value_and_grad(ppl.log_prob(keyed(sampler)), 1)(
        y.astype("f"), MOVES.astype("f"), MEANS.astype("f")
    )
    assert_close(value, np.float32(expected), 1e-6)
    assert np.isfinite(slope).all()


def test_the_curvature_of_a_chain():
    log_prob = ppl.log_prob(keyed(lambda k, a: means(a, chain(k, label(k))) + noise(k)))
    values = [hidden_markov(Y, lambda k, a=a: a * MEANS[k]) for a in (0.699, 0.7, 0.701)]
    assert_close(jax.jit(jax.hessian(log_prob, 1))(Y, 0.7), np.diff(values, 2)[0] / 1e-6, 1e-5)


def test_label_probabilities_of_a_chain():
    def sampler(keys):
        states = chain(keys, label(keys))
        return {"state": states}, means(1.0, states) + noise(keys)

    found = ppl.label_probabilities(keyed(sampler))(Y)["state"]
    only = lambda t, k: hidden_markov(Y, lambda path: np.where(path[t] == k, MEANS[path], 1e3))
    expected = np.exp(
        A([[only(t, k) for k in range(3)] for t in range(4)]) - hidden_markov(Y, MEANS.__getitem__)
    )
    assert_close(found, expected)
    with pytest.raises(ppl.NoDensityError, match="labels must be whole numbers"):
        ppl.label_probabilities(keyed(lambda k: (noise(k), noise(k))))(Y)


def test_explain_shows_each_rewrite():
    text = str(ppl.explain(keyed(lambda k: jnp.maximum(means(1.0, chain(k, label(k))) + noise(k), 0))))
    assert all(
        words in text for words in ("normal censored from below", "3 values summed out", "forward algorithm")
    )


def path_dependent(keys):
    step = lambda level, k: (0.5 * level + k,) * 2
    return lax.scan(step, 0.0, label(keys, (50,)))[1] + noise(keys, (50,))


@pytest.mark.parametrize(
    "sampler, words",
    [
        (lambda k: (s := chain(k, label(k), 50)) + jnp.roll(s, 1) + noise(k, (50,)), "several steps"),
        (path_dependent, "limit of 10,000"),
        (lambda k: random.randint(next(k), (), 0, 10**6) + noise(k, (50,)), "limit of 10,000"),
        (lambda k: random.poisson(next(k), 3.0) + noise(k, (50,)), "`poisson`.*inference can sample it"),
    ],
)
def test_refusals(sampler, words):
    with pytest.raises(ppl.NoDensityError, match=rf"(?s)(?=.*{words}).*test_discrete.py:\d+"):
        ppl.log_prob(keyed(sampler))(np.zeros(50))
