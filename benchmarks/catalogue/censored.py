"""Censored, rounded and truncated outcomes."""

import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random, vmap
from jax.scipy.special import gammaln, log_ndtr

from benchmarks.catalogue.common import (
    LOG_ROOT_2_PI,
    ROWS,
    SLOPES,
    Entry,
    covariates,
    log_normal_between,
    normal_sum,
    safe_log,
    sum_unless,
)


def _follow_up():
    return np.random.default_rng(1).uniform(0.5, 2, ROWS)


def powered_exponential():
    def sampler(key, p, x, end):
        return jnp.minimum(jnp.exp(x @ p[1]) * random.exponential(key, (ROWS,)) ** (1 / p[0]), end)

    def by_hand(p, y, x, end):
        log_y = safe_log(y)
        log_hazard = p[0] * (log_y - x @ p[1])
        terms = jnp.where(y < end, jnp.log(p[0]) + log_hazard - log_y, 0) - jnp.exp(log_hazard)
        return sum_unless((y <= 0) | (y > end), terms)

    work = "censored Weibull, as `exponential ** p`"
    return Entry(work, sampler, by_hand, (1.5, SLOPES), (covariates(), _follow_up()))


def tobit():
    def by_hand(p, y, x):
        z = (y - x @ p[0]) / p[1]
        return sum_unless(y < 0, jnp.where(y > 0, -0.5 * z**2 - jnp.log(p[1]) - LOG_ROOT_2_PI, log_ndtr(z)))

    sampler = lambda key, p, x: jnp.maximum(x @ p[0] + p[1] * random.normal(key, (ROWS,)), 0)
    return Entry("Tobit", sampler, by_hand, (SLOPES, 0.7), (covariates(),))


def hurdle():
    def sampler(key, p, x):
        def count(key, mean):
            def attempt(state):
                key, first, second = random.split(state[0], 3)
                return key, random.poisson(first, mean * random.gamma(second, p[0]) / p[0])

            return lax.while_loop(lambda state: state[1] == 0, attempt, (key, 0))[1]

        keys = random.split(key)
        counts = vmap(count)(random.split(keys[0], ROWS), jnp.exp(x @ p[1]))
        return jnp.where(random.bernoulli(keys[1], p[2], (ROWS,)), counts, 0)

    def by_hand(p, y, x):
        odds = x @ p[1] - jnp.log(p[0])
        log_share = -nn.softplus(odds)
        plain = gammaln(y + p[0]) - gammaln(p[0]) - gammaln(y + 1.0) + y * odds + (y + p[0]) * log_share
        positive = jnp.log(p[2]) + plain - jnp.log(-jnp.expm1(p[0] * log_share))
        return sum_unless(y < 0, jnp.where(y > 0, positive, jnp.log1p(-p[2])))

    return Entry("hurdle negative binomial", sampler, by_hand, (2.5, SLOPES, 0.6), (covariates(),))


def log_logistic():
    def sampler(key, p, x, end):
        return jnp.minimum(jnp.exp(x @ p[1] + p[0] * random.logistic(key, (ROWS,))), end)

    def by_hand(p, y, x, end):
        log_y = safe_log(y)
        z = (log_y - x @ p[1]) / p[0]
        survival = -nn.softplus(z)
        terms = survival + jnp.where(y < end, z + survival - log_y - jnp.log(p[0]), 0)
        return sum_unless((y <= 0) | (y > end), terms)

    return Entry("censored log-logistic", sampler, by_hand, (0.6, SLOPES), (covariates(), _follow_up()))


def censored_log_normal():
    def sampler(key, p, x, end):
        return jnp.minimum(jnp.exp(x @ p[1] + p[0] * random.normal(key, (ROWS,))), end)

    def by_hand(p, y, x, end):
        log_y = safe_log(y)
        z = (log_y - x @ p[1]) / p[0]
        terms = jnp.where(y < end, -0.5 * z**2 - log_y - jnp.log(p[0]) - LOG_ROOT_2_PI, log_ndtr(-z))
        return sum_unless((y <= 0) | (y > end), terms)

    return Entry("censored log-normal", sampler, by_hand, (0.6, SLOPES), (covariates(), _follow_up()))


def whole_days():
    def by_hand(p, y, x):
        rate = jnp.exp(-x @ p)
        return sum_unless((y < 0) | (y != jnp.floor(y)), jnp.log(-jnp.expm1(-rate)) - rate * y)

    sampler = lambda key, p, x: jnp.floor(jnp.exp(x @ p) * random.exponential(key, (ROWS,)))
    return Entry("exponential times, rounded down", sampler, by_hand, SLOPES, (covariates(),))


def truncated_regression():
    def sampler(key, p, x):
        mean = x @ p[0]
        return mean + p[1] * random.truncated_normal(key, -mean / p[1], jnp.inf)

    def by_hand(p, y, x):
        mean = x @ p[0]
        return normal_sum(y - mean, p[1]) + sum_unless(y < 0, -log_ndtr(mean / p[1]))

    return Entry("truncated regression", sampler, by_hand, (SLOPES, 0.7), (covariates(),))


def rounded_logistic():
    def by_hand(p, y, x):
        z, half = (y - x @ p[0]) / p[1], 0.5 / p[1]
        terms = nn.log_sigmoid(z + half) + nn.log_sigmoid(half - z)
        return sum_unless(y != jnp.round(y), terms) + ROWS * jnp.log(-jnp.expm1(-2 * half))

    sampler = lambda key, p, x: jnp.round(x @ p[0] + p[1] * random.logistic(key, (ROWS,)))
    return Entry("logistic errors, rounded", sampler, by_hand, (SLOPES, 1.5), (covariates(),))


def detection_limit():
    def by_hand(p, y, x):
        z = (y - x @ p[0]) / p[1]
        return sum_unless(y < -0.5, jnp.where(y > -0.5, -z - jnp.log(p[1]), 0) - jnp.exp(-z))

    sampler = lambda key, p, x: jnp.maximum(x @ p[0] + p[1] * random.gumbel(key, (ROWS,)), -0.5)
    return Entry("Gumbel above a detection limit", sampler, by_hand, (SLOPES, 0.7), (covariates(),))


def whole_amounts():
    def by_hand(p, y, x):
        low, high = ((safe_log(edge) - x @ p[0]) / p[1] for edge in (y - 1, y))
        return sum_unless((y < 1) | (y != jnp.ceil(y)), log_normal_between(jnp.where(y > 1, low, -1e3), high))

    sampler = lambda key, p, x: jnp.ceil(jnp.exp(x @ p[0] + p[1] * random.normal(key, (ROWS,))))
    return Entry("log-normal, rounded up", sampler, by_hand, (SLOPES, 1.2), (covariates(),))


def assay():
    def by_hand(p, y, x):
        log_y = safe_log(y)
        z = (log_y - x @ p[0]) / p[1]
        terms = jnp.where(y > 0.5, -0.5 * z**2 - log_y - jnp.log(p[1]) - LOG_ROOT_2_PI, log_ndtr(z))
        return sum_unless(y < 0.5, terms)

    sampler = lambda key, p, x: jnp.maximum(jnp.exp(x @ p[0] + p[1] * random.normal(key, (ROWS,))), 0.5)
    return Entry("log-normal above a detection limit", sampler, by_hand, (SLOPES, 0.7), (covariates(),))


def censored_gompertz():
    def sampler(key, p, x, end):
        return jnp.minimum(jnp.log1p(p[0] * random.exponential(key, (ROWS,)) / jnp.exp(x @ p[1])) / p[0], end)

    def by_hand(p, y, x, end):
        eta = x @ p[1]
        terms = jnp.where(y < end, eta + p[0] * y, 0) - jnp.exp(eta) * jnp.expm1(p[0] * y) / p[0]
        return sum_unless((y < 0) | (y > end), terms)

    return Entry("censored Gompertz", sampler, by_hand, (0.4, SLOPES), (covariates(), _follow_up()))


def current_status():
    def by_hand(p, y, x, end):
        hazard = jnp.exp(p[0] * (jnp.log(end) - x @ p[1]))
        return jnp.where(y, jnp.log(-jnp.expm1(-hazard)), -hazard).sum()

    sampler = lambda key, p, x, end: jnp.exp(x @ p[1]) * random.weibull_min(key, 1.0, p[0], (ROWS,)) < end
    return Entry("Weibull, seen at one visit", sampler, by_hand, (1.5, SLOPES), (covariates(), _follow_up()))


HELD_OUT = assay, censored_gompertz, current_status
TUNED = (
    powered_exponential,
    tobit,
    hurdle,
    log_logistic,
    censored_log_normal,
    whole_days,
    truncated_regression,
    rounded_logistic,
    detection_limit,
    whole_amounts,
)
