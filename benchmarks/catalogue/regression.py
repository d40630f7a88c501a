"""Regressions on five covariates."""

import jax.numpy as jnp
import numpy as np
from jax import nn, random
from jax.scipy.special import gammaln, log_ndtr

import ppl
from benchmarks.catalogue.common import (
    ROWS,
    SLOPES,
    Entry,
    covariates,
    log_normal_between,
    normal_sum,
    safe_log,
    sum_unless,
)


def linear():
    sampler = lambda key, p, x: p[0] + x @ p[1] + p[2] * random.normal(key, (ROWS,))
    by_hand = lambda p, y, x: normal_sum(y - p[0] - x @ p[1], p[2])
    return Entry("linear regression", sampler, by_hand, (0.5, SLOPES, 0.7), (covariates(),))


def heteroscedastic():
    def by_hand(p, y, x):
        log_scale = x @ p[1]
        return normal_sum((y - x @ p[0]) * jnp.exp(-log_scale), 1.0) - log_scale.sum()

    sampler = lambda key, p, x: x @ p[0] + jnp.exp(x @ p[1]) * random.normal(key, (ROWS,))
    return Entry("regression with a modelled scale", sampler, by_hand, (SLOPES, -SLOPES), (covariates(),))


def logistic():
    sampler = lambda key, p, x: random.bernoulli(key, nn.sigmoid(x @ p))
    by_hand = lambda p, y, x: nn.log_sigmoid(jnp.where(y, 1.0, -1.0) * (x @ p)).sum()
    return Entry("logistic regression", sampler, by_hand, SLOPES, (covariates(),))


def poisson():
    def by_hand(p, y, x):
        eta = p[0] + x @ p[1]
        return sum_unless(y < 0, y * eta - jnp.exp(eta) - gammaln(y + 1.0))

    sampler = lambda key, p, x: random.poisson(key, jnp.exp(p[0] + x @ p[1]))
    return Entry("Poisson regression", sampler, by_hand, (1.0, SLOPES), (covariates(),))


def gamma():
    def by_hand(p, y, x):
        shape, eta = p[0], x @ p[1]
        terms = (shape - 1) * safe_log(y) - shape * (eta + y * jnp.exp(-eta))
        return sum_unless(y <= 0, terms) + ROWS * (shape * jnp.log(shape) - gammaln(shape))

    sampler = lambda key, p, x: ppl.random.gamma(key, p[0], (ROWS,)) * jnp.exp(x @ p[1]) / p[0]
    return Entry("gamma regression", sampler, by_hand, (2.5, SLOPES), (covariates(),))


def beta():
    def sampler(key, p, x):
        mean = nn.sigmoid(x @ p[1])
        return random.beta(key, p[0] * mean, p[0] * (1 - mean))

    def by_hand(p, y, x):
        a, b, outside = p[0] * nn.sigmoid(x @ p[1]), p[0] * nn.sigmoid(-x @ p[1]), (y <= 0) | (y >= 1)
        y = jnp.where(outside, 0.5, y)
        terms = (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) - gammaln(a) - gammaln(b)
        return sum_unless(outside, terms) + ROWS * gammaln(p[0])

    return Entry("beta regression", sampler, by_hand, (8.0, SLOPES), (covariates(),))


def negative_binomial():
    def sampler(key, p, x):
        keys = random.split(key)
        return random.poisson(keys[0], jnp.exp(x @ p[1]) * random.gamma(keys[1], p[0], (ROWS,)) / p[0])

    def by_hand(p, y, x):
        odds = x @ p[1] - jnp.log(p[0])
        terms = gammaln(y + p[0]) - gammaln(y + 1.0) + y * odds - (y + p[0]) * nn.softplus(odds)
        return sum_unless(y < 0, terms) - ROWS * gammaln(p[0])

    return Entry("negative binomial regression", sampler, by_hand, (2.5, SLOPES), (covariates(),))


def probit():
    sampler = lambda key, p, x: x @ p + random.normal(key, (ROWS,)) > 0
    by_hand = lambda p, y, x: log_ndtr(jnp.where(y, 1.0, -1.0) * (x @ p)).sum()
    return Entry("probit regression", sampler, by_hand, SLOPES, (covariates(),))


def median():
    by_hand = lambda p, y, x: -jnp.abs(y - x @ p[0]).sum() / p[1] - ROWS * jnp.log(2 * p[1])
    sampler = lambda key, p, x: x @ p[0] + p[1] * random.laplace(key, (ROWS,))
    return Entry("median regression", sampler, by_hand, (SLOPES, 0.7), (covariates(),))


def binomial():
    def by_hand(p, y, x, n):
        eta, ways = x @ p, gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
        return sum_unless((y < 0) | (y > n) | (y != jnp.floor(y)), ways + y * eta - n * nn.softplus(eta))

    sampler = lambda key, p, x, trials: random.binomial(key, trials, nn.sigmoid(x @ p))
    trials = np.random.default_rng(3).integers(5, 50, len(covariates())).astype(float)
    return Entry("binomial regression", sampler, by_hand, SLOPES, (covariates(), trials))


def ordered_logit():
    def sampler(key, p, x):
        return ((x @ p[0] + random.logistic(key, (ROWS,)))[:, None] > p[1]).sum(1)

    def by_hand(p, y, x):
        eta, top = x @ p[0], len(p[1])
        below = jnp.where(y < top, nn.log_sigmoid(jnp.append(p[1], 0)[y] - eta), 0)
        above = jnp.where(y > 0, nn.log_sigmoid(eta - jnp.append(0, p[1])[y]), 0)
        widths = jnp.pad(jnp.log(-jnp.expm1(-jnp.diff(p[1]))), 1)
        return sum_unless((y < 0) | (y > top), below + above + widths[y])

    return Entry("ordered logit", sampler, by_hand, (SLOPES, np.array([-1.0, 0.2, 1.1])), (covariates(),))


def ordered_probit():
    def by_hand(p, y, x):
        eta, cuts = x @ p[0], jnp.r_[-1e3, p[1], 1e3]
        return sum_unless((y < 0) | (y > len(p[1])), log_normal_between(cuts[y] - eta, cuts[y + 1] - eta))

    sampler = lambda key, p, x: jnp.digitize(x @ p[0] + random.normal(key, (ROWS,)), p[1])
    return Entry("ordered probit", sampler, by_hand, (SLOPES, np.array([-1.0, 0.2, 1.1])), (covariates(),))


def softplus_counts():
    def by_hand(p, y, x):
        rate = nn.softplus(p[0] + x @ p[1])
        return sum_unless(y < 0, y * jnp.log(rate) - rate - gammaln(y + 1.0))

    sampler = lambda key, p, x: random.poisson(key, nn.softplus(p[0] + x @ p[1]))
    return Entry("Poisson regression, softplus link", sampler, by_hand, (2.0, SLOPES), (covariates(),))


def saturating():
    mean = lambda p, x: p[0] * jnp.tanh(x @ p[1])
    sampler = lambda key, p, x: mean(p, x) + p[2] * random.normal(key, (ROWS,))
    by_hand = lambda p, y, x: normal_sum(y - mean(p, x), p[2])
    return Entry("nonlinear regression", sampler, by_hand, (2.0, SLOPES, 0.7), (covariates(),))


def log_normal_regression():
    def by_hand(p, y, x):
        log_y = safe_log(y)
        return normal_sum(log_y - x @ p[0], p[1]) + sum_unless(y <= 0, -log_y)

    sampler = lambda key, p, x: jnp.exp(x @ p[0]) * random.lognormal(key, p[1], (ROWS,))
    return Entry("log-normal regression", sampler, by_hand, (SLOPES, 0.7), (covariates(),))


HELD_OUT = softplus_counts, saturating, log_normal_regression
TUNED = (
    linear,
    heteroscedastic,
    logistic,
    poisson,
    gamma,
    beta,
    negative_binomial,
    probit,
    median,
    binomial,
    ordered_logit,
    ordered_probit,
)
