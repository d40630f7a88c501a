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


def exponential_garch():
    def sampler(key, p):
        def step(log_variance, noise):
            after = p[0] + p[1] * log_variance + p[2] * jnp.abs(noise) + p[3] * noise
            return after, jnp.exp(log_variance / 2) * noise

        return lax.scan(step, 0.0, random.normal(key, (STEPS,)))[1]

    def by_hand(p, y):
        def step(log_variance, y):
            noise = y * jnp.exp(-log_variance / 2)
            return p[0] + p[1] * log_variance + p[2] * jnp.abs(noise) + p[3] * noise, noise**2 + log_variance

        return -0.5 * lax.scan(step, 0.0, y)[1].sum() - STEPS * LOG_ROOT_2_PI

    return Entry("exponential GARCH", sampler, by_hand, (-0.1, 0.8, 0.15, -0.05))


def threshold_autoregression():
    def sampler(key, p):
        step = lambda y, noise: (jnp.where(y > 0, p[0], p[1]) * y + p[2] * noise,) * 2
        return lax.scan(step, 0.0, random.normal(key, (STEPS,)))[1]

    def by_hand(p, y):
        before = jnp.pad(y[:-1], (1, 0))
        return normal_sum(y - jnp.where(before > 0, p[0], p[1]) * before, p[2])

    return Entry("threshold autoregression", sampler, by_hand, (0.7, -0.3, 0.5))


def ornstein_uhlenbeck():
    moments = lambda p, gaps: (jnp.exp(-p[0] * gaps), p[1] * jnp.sqrt(-jnp.expm1(-2 * p[0] * gaps)))

    def sampler(key, p, gaps):
        step = lambda y, each: (each[0] * y + each[1] * each[2],) * 2
        return lax.scan(step, 0.0, (*moments(p, gaps), random.normal(key, (STEPS,))))[1]

    def by_hand(p, y, gaps):
        kept, scales = moments(p, gaps)
        return normal_sum((y - kept * jnp.pad(y[:-1], (1, 0))) / scales, 1.0) - jnp.log(scales).sum()

    gaps = np.random.default_rng(6).uniform(0.1, 2, STEPS)
    return Entry("Ornstein-Uhlenbeck at uneven times", sampler, by_hand, (0.6, 1.2), (gaps,))


def asymmetric_garch():
    after = lambda p, variance, y: p[0] + (p[1] + p[2] * (y < 0)) * y**2 + p[3] * variance

    def sampler(key, p):
        step = lambda variance, noise: (after(p, variance, y := jnp.sqrt(variance) * noise), y)
        return lax.scan(step, 1.0, random.normal(key, (STEPS,)))[1]

    def by_hand(p, y):
        variances = lax.scan(lambda variance, y: (after(p, variance, y), variance), 1.0, y)[1]
        return -0.5 * jnp.sum(y**2 / variances + jnp.log(variances)) - STEPS * LOG_ROOT_2_PI

    return Entry("asymmetric GARCH", sampler, by_hand, (0.2, 0.1, 0.2, 0.5))


def exponential_smoothing():
    def sampler(key, p):
        step = lambda level, error: (level + p[0] * error, level + error)
        return lax.scan(step, 0.0, p[1] * random.normal(key, (STEPS,)))[1]

    def by_hand(p, y):
        return normal_sum(lax.scan(lambda level, y: (level + p[0] * (y - level), y - level), 0.0, y)[1], p[1])

    return Entry("exponential smoothing", sampler, by_hand, (0.3, 0.5))


def ricker():
    def sampler(key, p):
        step = lambda size, noise: (size * jnp.exp(p[0] * (1 - size / p[1]) + p[2] * noise),) * 2
        return lax.scan(step, 1.0, random.normal(key, (STEPS,)))[1]

    def by_hand(p, y):
        log_y, before = safe_log(y), jnp.append(1.0, y[:-1])
        shocks = jnp.diff(log_y, prepend=0.0) - p[0] * (1 - before / p[1])
        return normal_sum(shocks, p[2]) + sum_unless(y <= 0, -log_y)

    return Entry("Ricker's population", sampler, by_hand, (0.8, 3.0, 0.2))


HELD_OUT = asymmetric_garch, exponential_smoothing, ricker
TUNED = (
    garch,
    geometric_brownian,
    arma,
    square_root_diffusion,
    vector_autoregression,
    count_autoregression,
    exponential_garch,
    threshold_autoregression,
    ornstein_uhlenbeck,
)
