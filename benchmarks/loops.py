"""The density of an autoregression written with `scan`, against hand-written code and NumPyro."""

import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax, random
from numpyro.contrib.control_flow import scan as numpyro_scan
from numpyro.infer.util import log_density

from benchmarks.rows import Peer, race_sampler

TITLE = "A loop that can be vectorised"
STEPS = 100_000


def normal_terms(x, variance):
    return -0.5 * (x**2 / variance + jnp.log(2 * np.pi * variance))


def ar_sampler(key, p, steps=STEPS):
    def step(history, key):
        y = p[0] @ history + p[1] * random.normal(key)
        return jnp.append(y, history[:-1]), y

    return lax.scan(step, jnp.zeros(5), random.split(key, steps))[1]


def autoregression():
    def vectorised(p, y):
        padded = jnp.pad(y, (5, 0))
        mean = sum(p[0][lag] * padded[4 - lag : -1 - lag] for lag in range(5))
        return normal_terms(y - mean, p[1] ** 2).sum()

    def model(p, y):
        def step(history, value):
            value = numpyro.sample("y", numpyro.distributions.Normal(p[0] @ history, p[1]), obs=value)
            return jnp.append(value, history[:-1]), None

        numpyro_scan(step, jnp.zeros(5), y)

    peers = [
        Peer("hand-vectorised", vectorised),
        Peer("NumPyro's `scan`", lambda p, y: log_density(model, (p, y), {}, {})[0]),
    ]
    return race_sampler("AR(5), 1e5 steps", ar_sampler, peers, (np.array([0.5, -0.2, 0.1, 0.1, -0.1]), 0.7))


CASES = {"autoregression": autoregression}
