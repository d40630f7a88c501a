"""Linear Gaussian state-space models. The state is zero before the first step."""

import jax.numpy as jnp
import numpy as np
from jax import lax, random

from benchmarks.catalogue.common import (
    LOG_ROOT_2_PI,
    STEPS,
    Entry,
)


def _simulated(key, transition, shocks, reading, noise):
    def step(state, key):
        keys = random.split(key)
        state = transition @ state + shocks * random.normal(keys[0], state.shape)
        return state, reading @ state + noise * random.normal(keys[1], reading.shape[:-1])

    return lax.scan(step, jnp.zeros(len(transition)), random.split(key, STEPS))[1]


def _filtered(y, transition, shocks, reading, noise):
    """The textbook filter, which takes a step's observations one at a time."""
    reading, y = jnp.atleast_2d(reading), y.reshape(STEPS, -1)

    def step(state, y):
        mean, covariance = transition @ state[0], transition @ state[1] @ transition.T + jnp.diag(shocks**2)
        terms = []
        for row, value in zip(reading, y):
            cross, surprise = covariance @ row, value - row @ mean
            total = row @ cross + noise**2
            mean, covariance = mean + cross * surprise / total, covariance - jnp.outer(cross, cross) / total
            terms.append(jnp.stack([surprise, total]))
        return (mean, covariance), jnp.stack(terms, 1)

    found = lax.scan(step, (jnp.zeros(len(transition)), jnp.zeros_like(transition)), y)[1]
    return -0.5 * jnp.sum(found[:, 0] ** 2 / found[:, 1] + jnp.log(found[:, 1])) - y.size * LOG_ROOT_2_PI


def _entry(work, matrices, parameters):
    sampler = lambda key, p: _simulated(key, *matrices(p))
    return Entry(work, sampler, lambda p, y: _filtered(y, *matrices(p)), parameters)


def linear_trend():
    matrices = lambda p: (jnp.array([[1.0, 1], [0, 1]]), p[0], jnp.array([1.0, 0]), p[1])
    return _entry("local linear trend", matrices, (np.array([0.3, 0.02]), 0.5))


def noisy_autoregression():
    def sampler(key, p):
        keys = random.split(key)
        step = lambda state, shock: (p[0] * state + p[1] * shock,) * 2
        return lax.scan(step, 0.0, random.normal(keys[0], (STEPS,)))[1] + p[2] * random.normal(
            keys[1], (STEPS,)
        )

    def by_hand(p, y):
        def step(state, y):
            mean, variance = p[0] * state[0], p[0] ** 2 * state[1] + p[1] ** 2
            total, surprise = variance + p[2] ** 2, y - mean
            return (mean + variance / total * surprise, variance / total * p[2] ** 2), (surprise, total)

        surprises, totals = lax.scan(step, (0.0, 0.0), y)[1]
        return -0.5 * jnp.sum(surprises**2 / totals + jnp.log(totals)) - STEPS * LOG_ROOT_2_PI

    return Entry("AR(1) seen through noise", sampler, by_hand, (0.8, 0.4, 0.5))


def dynamic_factors():
    loadings = np.random.default_rng(5).normal(size=(2, 3))
    parameters = 0.6 * np.eye(3) + 0.1, np.array([0.5, 0.4, 0.3]), loadings, 0.5
    return _entry("3 hidden series, 2 observed", lambda p: p, parameters)


def noisy_cycle():
    def matrices(p):
        cosine, sine = p[0] * jnp.cos(p[1]), p[0] * jnp.sin(p[1])
        return jnp.array([[cosine, sine], [-sine, cosine]]), p[2] * jnp.ones(2), jnp.array([1.0, 0]), p[3]

    return _entry("damped cycle seen through noise", matrices, (0.9, 0.5, 0.3, 0.4))


def noisy_second_order():
    matrices = lambda p: (jnp.array([[p[0], p[1]], [1, 0]]), jnp.array([p[2], 0]), jnp.array([1.0, 0]), p[3])
    return _entry("AR(2) seen through noise", matrices, (0.5, 0.3, 0.4, 0.5))


def quarterly_level():
    transition = np.array([[1.0, 0, 0, 0], [0, -1, -1, -1], [0, 1, 0, 0], [0, 0, 1, 0]])
    matrices = lambda p: (transition, jnp.array([p[0], p[1], 0, 0]), jnp.array([1.0, 1, 0, 0]), p[2])
    return _entry("local level with quarters", matrices, (0.3, 0.1, 0.5))


def drifting_slope():
    def sampler(key, p, x):
        keys = random.split(key)
        return x * jnp.cumsum(p[0] * random.normal(keys[0], x.shape)) + p[1] * random.normal(keys[1], x.shape)

    def by_hand(p, y, x):
        def step(state, row):
            (y, x), mean, variance = row, state[0], state[1] + p[0] ** 2
            total, surprise = x**2 * variance + p[1] ** 2, y - x * mean
            return (mean + x * variance / total * surprise, variance / total * p[1] ** 2), (surprise, total)

        surprises, totals = lax.scan(step, (0.0, 0.0), (y, x))[1]
        return -0.5 * jnp.sum(surprises**2 / totals + jnp.log(totals)) - STEPS * LOG_ROOT_2_PI

    x = np.random.default_rng(8).normal(size=STEPS)
    return Entry("regression on a drifting slope", sampler, by_hand, (0.1, 0.5), (x,))


def damped_trend():
    matrices = lambda p: (jnp.array([[1, p[0]], [0, p[0]]]), p[1], jnp.array([1.0, 0]), p[2])
    return _entry("damped trend", matrices, (0.9, np.array([0.3, 0.05]), 0.5))


def common_level():
    matrices = lambda p: (jnp.eye(1), p[0] * jnp.ones(1), p[1][:, None], p[2])
    return _entry("one level behind 3 series", matrices, (0.3, np.array([1.0, 0.5, 2]), 0.5))


def two_speeds():
    matrices = lambda p: (jnp.diag(p[0]), p[1], jnp.ones(2), p[2])
    return _entry("two AR(1) series, added", matrices, (np.array([0.95, 0.4]), np.array([0.2, 0.5]), 0.3))


HELD_OUT = damped_trend, common_level, two_speeds
TUNED = (
    linear_trend,
    noisy_autoregression,
    dynamic_factors,
    noisy_cycle,
    noisy_second_order,
    quarterly_level,
    drifting_slope,
)
