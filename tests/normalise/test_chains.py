"""A hidden Markov chain whose first state is drawn and observed too, held to a sum over its paths."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy.special import logsumexp
from scipy.stats import norm

from tests.density.scoring import check, keyed

Y = np.array([0.3, -1.2, 2.1, 0.8])
START, MOVES = np.log([0.3, 0.7]), jnp.log(np.array([[0.9, 0.1], [0.25, 0.75]]))


def move(state, key):
    return random.categorical(key, MOVES[state])


def old_states(first, keys):
    return lax.scan(lambda s, key: (move(s, key), s), first, keys)[1]


def joined(first, keys):
    return jnp.append(first, lax.scan(lambda s, key: (move(s, key),) * 2, first, keys[1:])[1])


def buffered(first, keys):
    step = lambda t, path: path.at[t].set(move(path[t - 1], keys[t]))
    return lax.fori_loop(1, len(Y), step, jnp.zeros(len(Y), int).at[0].set(first))


def over_paths(length, means):
    def log_joint(path, y, a):
        prior = START[path[0]] + np.asarray(MOVES)[path[:-1], path[1:]].sum()
        return prior + norm.logpdf(y, means(path, a)).sum()

    paths = np.array(list(itertools.product([0, 1], repeat=length)))
    return lambda y, a: logsumexp([log_joint(path, y, a) for path in paths])


@pytest.mark.parametrize("path_of", [old_states, joined, buffered])
def test_the_first_state_is_observed_like_the_rest(path_of):
    def sampler(keys, a):
        path = path_of(random.categorical(next(keys), START), random.split(next(keys), len(Y)))
        return a * path + random.normal(next(keys), Y.shape)

    check(keyed(sampler), over_paths(len(Y), lambda path, a: a * path), [Y])


def test_an_observation_may_read_both_sides_of_a_step():
    def step(old, key):
        new = move(old, key)
        return new, (old, new)

    def sampler(keys, a):
        old, new = lax.scan(step, random.categorical(next(keys), START), random.split(next(keys), len(Y)))[1]
        return a * old - new + random.normal(next(keys), Y.shape)

    check(keyed(sampler), over_paths(len(Y) + 1, lambda path, a: a * path[:-1] - path[1:]), [Y])
