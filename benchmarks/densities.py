"""Derived densities against careful hand-written ones."""

import jax.numpy as jnp
import numpy as np
from jax import random
from jax.scipy import special

import ppl
from benchmarks.rows import Peer, race_sampler

TITLE = "Densities"
SIZE = 1_000_000


def normal_log_density(z):
    return -0.5 * jnp.sum(z**2) - z.size * np.log(2 * np.pi) / 2


def against_hand(work, sampler, by_hand, parameters, *data):
    return race_sampler(work, sampler, [Peer("hand-written", by_hand, 1.1)], parameters, *data)


def log_normal():
    def by_hand(p, y):
        log_y = jnp.log(jnp.where(y > 0, y, 1))
        terms = -0.5 * ((log_y - p[0]) / p[1]) ** 2 - log_y
        return jnp.where(y <= 0, -jnp.inf, terms).sum() - SIZE * (jnp.log(p[1]) + np.log(2 * np.pi) / 2)

    sampler = lambda key, p: jnp.exp(p[0] + p[1] * random.normal(key, (SIZE,)))
    return against_hand("log-normal, 1e6 points", sampler, by_hand, (0.3, 0.8))


def gamma_regression():
    rng = np.random.default_rng(0)

    def sampler(key, p, x):
        return ppl.random.gamma(key, p[0], (SIZE,)) * jnp.exp(x @ p[1]) / p[0]

    def by_hand(p, y, x):
        shape, eta, safe = p[0], x @ p[1], jnp.where(y > 0, y, 1)
        terms = (shape - 1) * jnp.log(safe) - shape * (eta + safe * jnp.exp(-eta))
        return jnp.where(y <= 0, -jnp.inf, terms).sum() + SIZE * (
            shape * jnp.log(shape) - special.gammaln(shape)
        )

    return against_hand(
        "gamma regression, 1e6 rows",
        sampler,
        by_hand,
        (2.5, rng.normal(size=5) / 4),
        rng.normal(size=(SIZE, 5)),
    )


def walk():
    def by_hand(p, y):
        steps = jnp.diff(y, prepend=jnp.zeros((len(y), 1)))
        return normal_log_density((steps - p[0]) / p[1]) - y.size * jnp.log(p[1])

    sampler = lambda key, p: jnp.cumsum(p[0] + p[1] * random.normal(key, (SIZE // 1000, 1000)), 1)
    return against_hand("1,000 walks of 1,000 steps", sampler, by_hand, (0.1, 0.5))


def coupling():
    def network(layer, a):
        return jnp.split(jnp.tanh(a @ layer[0]) @ layer[1], 2, 1)

    def sampler(key, layers):
        a, b = jnp.split(random.normal(key, (SIZE // 64, 64)), 2, 1)
        for layer in layers:
            shift, log_scale = network(layer, a)
            a, b = b * jnp.exp(log_scale) + shift, a
        return jnp.concatenate([a, b], 1)

    def by_hand(layers, y):
        (a, b), total = jnp.split(y, 2, 1), 0.0
        for layer in reversed(layers):
            shift, log_scale = network(layer, b)
            a, b, total = b, (a - shift) * jnp.exp(-log_scale), total - log_scale.sum()
        return total + normal_log_density(a) + normal_log_density(b)

    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=(32, 32)) / 8, rng.normal(size=(32, 64)) / 30) for _ in range(10)]
    return against_hand("10-layer coupling flow, 15,625 by 64", sampler, by_hand, layers)


CASES = {case.__name__: case for case in (log_normal, gamma_regression, walk, coupling)}
