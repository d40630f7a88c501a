"""Independent draws with common parameters."""

import jax.numpy as jnp
import numpy as np
from jax import nn, random
from jax.scipy.special import gammaln

import ppl
from benchmarks.catalogue.common import (
    ROWS,
    Entry,
    normal_sum,
    safe_log,
    sum_unless,
)


def log_normal():
    def by_hand(p, y):
        log_y = safe_log(y)
        return normal_sum(log_y - p[0], p[1]) + sum_unless(y <= 0, -log_y)

    sampler = lambda key, p: jnp.exp(p[0] + p[1] * random.normal(key, (ROWS,)))
    return Entry("log-normal", sampler, by_hand, (0.3, 0.8))


def student():
    def by_hand(p, y):
        df, centre, scale = p
        constant = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(np.pi * df) / 2 - jnp.log(scale)
        return ROWS * constant - (df + 1) / 2 * jnp.log1p(((y - centre) / scale) ** 2 / df).sum()

    sampler = lambda key, p: p[1] + p[2] * random.t(key, p[0], (ROWS,))
    return Entry("Student's t", sampler, by_hand, (4.0, 0.5, 1.5))


def kumaraswamy():
    def by_hand(p, y):
        outside = (y <= 0) | (y >= 1)
        log_y = jnp.log(jnp.where(outside, 0.5, y))
        terms = (p[0] - 1) * log_y + (p[1] - 1) * jnp.log(-jnp.expm1(p[0] * log_y))
        return sum_unless(outside, terms) + ROWS * jnp.log(p[0] * p[1])

    sampler = lambda key, p: (1 - random.uniform(key, (ROWS,)) ** (1 / p[1])) ** (1 / p[0])
    return Entry("Kumaraswamy", sampler, by_hand, (2.0, 1.5))


def logit_normal():
    def by_hand(p, y):
        outside = (y <= 0) | (y >= 1)
        y = jnp.where(outside, 0.5, y)
        low, high = jnp.log(y), jnp.log1p(-y)
        return normal_sum(low - high - p[0], p[1]) + sum_unless(outside, -low - high)

    sampler = lambda key, p: nn.sigmoid(p[0] + p[1] * random.normal(key, (ROWS,)))
    return Entry("logit-normal", sampler, by_hand, (0.3, 0.8))


def inverse_gamma():
    def by_hand(p, y):
        terms = -(p[0] + 1) * safe_log(y) - p[1] / jnp.where(y > 0, y, 1)
        return sum_unless(y <= 0, terms) + ROWS * (p[0] * jnp.log(p[1]) - gammaln(p[0]))

    sampler = lambda key, p: p[1] / ppl.random.gamma(key, p[0], (ROWS,))
    return Entry("inverse gamma", sampler, by_hand, (3.0, 2.0))


def sinh_arcsinh():
    def by_hand(p, y):
        x = (y - p[0]) / p[1]
        z = jnp.sinh(p[3] * jnp.arcsinh(x) - p[2])
        slopes = 0.5 * jnp.log((1 + z**2) / (1 + x**2)).sum() + ROWS * jnp.log(p[3] / p[1])
        return normal_sum(z, 1.0) + slopes

    def sampler(key, p):
        return p[0] + p[1] * jnp.sinh((jnp.arcsinh(random.normal(key, (ROWS,))) + p[2]) / p[3])

    return Entry("sinh-arcsinh", sampler, by_hand, (0.2, 1.3, 0.4, 0.8))


def gompertz():
    def by_hand(p, y):
        return sum_unless(y < 0, p[1] * y - p[0] * jnp.expm1(p[1] * y)) + ROWS * jnp.log(p[0] * p[1])

    sampler = lambda key, p: jnp.log1p(random.exponential(key, (ROWS,)) / p[0]) / p[1]
    return Entry("Gompertz", sampler, by_hand, (0.4, 1.3))


def generalised_pareto():
    def by_hand(p, y):
        terms = -(1 + 1 / p[0]) * jnp.log1p(p[0] * jnp.maximum(y, 0) / p[1])
        return sum_unless(y < 0, terms) - ROWS * jnp.log(p[1])

    sampler = lambda key, p: p[1] * (random.uniform(key, (ROWS,)) ** -p[0] - 1) / p[0]
    return Entry("generalised Pareto", sampler, by_hand, (0.3, 1.5))


def half_cauchy():
    by_hand = lambda p, y: sum_unless(y < 0, -jnp.log1p((y / p) ** 2)) - ROWS * jnp.log(np.pi * p / 2)
    return Entry("half-Cauchy", lambda key, p: p * jnp.abs(random.cauchy(key, (ROWS,))), by_hand, 1.5)


def rayleigh():
    by_hand = lambda p, y: sum_unless(y <= 0, safe_log(y) - 0.5 * (y / p) ** 2) - 2 * ROWS * jnp.log(p)
    return Entry("Rayleigh", lambda key, p: random.rayleigh(key, p, (ROWS,)), by_hand, 1.5)


def burr():
    def by_hand(p, y):
        log_y = safe_log(y)
        terms = (p[0] - 1) * log_y - (p[1] + 1) * nn.softplus(p[0] * log_y)
        return sum_unless(y <= 0, terms) + ROWS * jnp.log(p[0] * p[1])

    sampler = lambda key, p: jnp.expm1(random.exponential(key, (ROWS,)) / p[1]) ** (1 / p[0])
    return Entry("Burr", sampler, by_hand, (2.5, 1.5))


def log_laplace():
    def by_hand(p, y):
        log_y = safe_log(y)
        return sum_unless(y <= 0, -jnp.abs(log_y - p[0]) / p[1] - log_y) - ROWS * jnp.log(2 * p[1])

    sampler = lambda key, p: jnp.exp(p[0] + p[1] * random.laplace(key, (ROWS,)))
    return Entry("log-Laplace", sampler, by_hand, (0.3, 0.8))


HELD_OUT = rayleigh, burr, log_laplace
TUNED = (
    log_normal,
    student,
    kumaraswamy,
    logit_normal,
    inverse_gamma,
    sinh_arcsinh,
    gompertz,
    generalised_pareto,
    half_cauchy,
)
