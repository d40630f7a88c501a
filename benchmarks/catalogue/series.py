"""Time series that are observed exactly."""

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.scipy import linalg
from jax.scipy.special import gammaln

from benchmarks.catalogue.common import (
    LOG_ROOT_2_PI,
    STEPS,
    Entry,
    normal_sum,
    safe_log,
    sum_unless,
)


def garch_sampler(key, p, steps):
    def step(variance, noise):
        y = jnp.sqrt(variance) * noise
        return p[0] + p[1] * y**2 + p[2] * variance, y

    return lax.scan(step, 1.0, random.normal(key, (steps,)))[1]


def garch():
    def by_hand(p, y):
        variances = lax.scan(lambda v, y: (p[0] + p[1] * y**2 + p[2] * v, v), 1.0, y)[1]
        return -0.5 * jnp.sum(y**2 / variances + jnp.log(variances)) - STEPS * LOG_ROOT_2_PI

    return Entry("GARCH(1,1)", lambda key, p: garch_sampler(key, p, STEPS), by_hand, (0.2, 0.3, 0.5))


def geometric_brownian():
    def by_hand(p, y):
        log_y = safe_log(y)
        steps = jnp.diff(log_y, prepend=jnp.zeros((len(y), 1)))
        return normal_sum(steps - p[0], p[1]) + sum_unless(y <= 0, -log_y)

    sampler = lambda key, p: jnp.exp(jnp.cumsum(p[0] + p[1] * random.normal(key, (100, 1000)), 1))
    return Entry("geometric Brownian motion", sampler, by_hand, (0.001, 0.02))


def arma():
    def sampler(key, p):
        def step(carry, error):
            y = p[0] * carry[0] + p[1] * carry[1] + error
            return (y, error), y

        return lax.scan(step, (0.0, 0.0), p[2] * random.normal(key, (STEPS,)))[1]

    def by_hand(p, y):
        pushes = y - p[0] * jnp.pad(y[:-1], (1, 0))
        return normal_sum(lax.scan(lambda error, push: (push - p[1] * error,) * 2, 0.0, pushes)[1], p[2])

    return Entry("ARMA(1,1)", sampler, by_hand, (0.6, -0.3, 0.5))


def square_root_diffusion():
    def sampler(key, p):
        step = lambda r, noise: (r + p[0] * (p[1] - r) + p[2] * jnp.sqrt(r) * noise,) * 2
        return lax.scan(step, 1.0, random.normal(key, (STEPS,)))[1]

    def by_hand(p, y):
        before = jnp.append(1.0, y[:-1])
        shocks = (y - before - p[0] * (p[1] - before)) * lax.rsqrt(before)
        return normal_sum(shocks, p[2]) - 0.5 * jnp.log(before).sum()

    return Entry("square-root diffusion", sampler, by_hand, (0.1, 1.0, 0.05))


def vector_autoregression():
    def sampler(key, p):
        step = lambda y, noise: (p[0] @ y + jnp.tril(p[1]) @ noise,) * 2
        return lax.scan(step, jnp.zeros(3), random.normal(key, (STEPS, 3)))[1]

    def by_hand(p, y):
        shocks = y - jnp.pad(y[:-1], [(1, 0), (0, 0)]) @ p[0].T
        noise = linalg.solve_triangular(p[1], shocks.T, lower=True)
        return normal_sum(noise, 1.0) - STEPS * jnp.log(jnp.abs(jnp.diag(p[1]))).sum()

    return Entry("VAR(1) of 3 series", sampler, by_hand, (0.5 * np.eye(3) + 0.1, np.eye(3) + 0.3))


def count_autoregression():
    def sampler(key, p):
        def step(rate, key):
            y = random.poisson(key, rate)
            return p[0] + p[1] * y + p[2] * rate, y

        return lax.scan(step, 2.0, random.split(key, STEPS))[1]

    def by_hand(p, y):
        rates = lax.scan(lambda rate, y: (p[0] + p[1] * y + p[2] * rate, rate), 2.0, y)[1]
        return sum_unless(y < 0, y * jnp.log(rates) - rates - gammaln(y + 1.0))

    return Entry("Poisson autoregression", sampler, by_hand, (1.0, 0.3, 0.4))


ENTRIES = garch, geometric_brownian, arma, square_root_diffusion, vector_autoregression, count_autoregression
