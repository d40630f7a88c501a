"""Mixtures, and effects that are integrated out."""

import jax.numpy as jnp
import numpy as np
from jax import nn, random
from jax.scipy import linalg
from jax.scipy.special import betaln, gammaln, logsumexp

from benchmarks.catalogue.common import (
    LOG_ROOT_2_PI,
    ROWS,
    SLOPES,
    STEPS,
    Entry,
    covariates,
    normal_sum,
    safe_log,
    sum_unless,
)

GROUPS = 2000


def _groups():
    return np.random.default_rng(2).integers(GROUPS, size=ROWS)


def random_intercepts():
    def sampler(key, p, x, group):
        keys = random.split(key)
        effects = p[1] * random.normal(keys[0], (GROUPS,))
        return x @ p[0] + effects[group] + p[2] * random.normal(keys[1], (ROWS,))

    def by_hand(p, y, x, group):
        residuals, ratio = y - x @ p[0], (p[1] / p[2]) ** 2
        sums, counts = (jnp.zeros(GROUPS).at[group].add(each) for each in (residuals, 1.0))
        effects = ratio * sums / (1 + ratio * counts)
        penalty = jnp.sum(effects**2) / p[1] ** 2 + jnp.log1p(ratio * counts).sum()
        return normal_sum(residuals - effects[group], p[2]) - 0.5 * penalty

    return Entry("random intercepts", sampler, by_hand, (SLOPES, 0.8, 0.5), (covariates(), _groups()))


def zero_inflated():
    def sampler(key, p, x):
        keys = random.split(key)
        return random.bernoulli(keys[0], p[0], (ROWS,)) * random.poisson(keys[1], jnp.exp(x @ p[1]))

    def by_hand(p, y, x):
        eta = x @ p[1]
        counted = jnp.log(p[0]) + y * eta - jnp.exp(eta) - gammaln(y + 1.0)
        return sum_unless(y < 0, jnp.where(y > 0, counted, jnp.logaddexp(counted, jnp.log1p(-p[0]))))

    return Entry("zero-inflated Poisson", sampler, by_hand, (0.7, SLOPES), (covariates(),))


def beta_binomial():
    def sampler(key, p, trials):
        keys = random.split(key)
        return random.binomial(keys[0], trials, random.beta(keys[1], p[0], p[1], (ROWS,)))

    def by_hand(p, y, n):
        ways = gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
        terms = ways + gammaln(y + p[0]) + gammaln(n - y + p[1]) - gammaln(n + p[0] + p[1])
        return sum_unless((y < 0) | (y > n) | (y != jnp.floor(y)), terms) - ROWS * betaln(*p)

    trials = np.random.default_rng(3).integers(5, 50, ROWS).astype(float)
    return Entry("beta-binomial", sampler, by_hand, (2.0, 3.0), (trials,))


def regression_mixture():
    def sampler(key, p, x):
        keys = random.split(key)
        is_first = random.bernoulli(keys[0], p[0], (ROWS,))
        return jnp.where(is_first, x @ p[1], x @ p[2]) + p[3] * random.normal(keys[1], (ROWS,))

    def by_hand(p, y, x):
        first, second = (-0.5 * ((y - x @ slopes) / p[3]) ** 2 for slopes in p[1:3])
        terms = jnp.logaddexp(first + jnp.log(p[0]), second + jnp.log1p(-p[0]))
        return terms.sum() - ROWS * (jnp.log(p[3]) + LOG_ROOT_2_PI)

    return Entry("mixture of two regressions", sampler, by_hand, (0.3, SLOPES, -SLOPES, 0.4), (covariates(),))


def normal_mixture():
    def sampler(key, p):
        keys = random.split(key)
        label = random.categorical(keys[0], p[0], shape=(ROWS,))
        return p[1][label] + p[2][label] * random.normal(keys[1], (ROWS,))

    def by_hand(p, y):
        weights = nn.log_softmax(p[0]) - jnp.log(p[2]) - LOG_ROOT_2_PI
        return logsumexp(weights[:, None] - 0.5 * ((y - p[1][:, None]) / p[2][:, None]) ** 2, 0).sum()

    parameters = np.array([0.0, 0.5, -0.5]), np.array([-2.0, 0, 3]), np.array([1.0, 0.5, 0.8])
    return Entry("mixture of three normals", sampler, by_hand, parameters)


def factor_analysis():
    def sampler(key, p):
        keys = random.split(key)
        return random.normal(keys[0], (STEPS, 2)) @ p[0] + p[1] * random.normal(keys[1], (STEPS, 10))

    def by_hand(p, y):
        lower = jnp.linalg.cholesky(p[0].T @ p[0] + jnp.diag(p[1] ** 2))
        noise = linalg.solve_triangular(lower, y.T, lower=True)
        return normal_sum(noise, 1.0) - STEPS * jnp.log(jnp.diag(lower)).sum()

    parameters = np.random.default_rng(4).normal(size=(2, 10)), np.linspace(0.5, 1, 10)
    return Entry("factor analysis", sampler, by_hand, parameters)


def meta_regression():
    def sampler(key, p, x, errors):
        keys = random.split(key)
        return x @ p[0] + p[1] * random.normal(keys[0], (ROWS,)) + errors * random.normal(keys[1], (ROWS,))

    def by_hand(p, y, x, errors):
        variances = p[1] ** 2 + errors**2
        return -0.5 * jnp.sum((y - x @ p[0]) ** 2 / variances + jnp.log(variances)) - ROWS * LOG_ROOT_2_PI

    errors = np.random.default_rng(7).uniform(0.2, 1, ROWS)
    return Entry("meta-regression", sampler, by_hand, (SLOPES, 0.4), (covariates(), errors))


def two_part():
    def sampler(key, p, x):
        keys = random.split(key)
        amount = jnp.exp(x @ p[1] + p[2] * random.normal(keys[1], (ROWS,)))
        return jnp.where(random.bernoulli(keys[0], nn.sigmoid(x @ p[0])), amount, 0)

    def by_hand(p, y, x):
        log_y = safe_log(y)
        amount = -0.5 * ((log_y - x @ p[1]) / p[2]) ** 2 - log_y - jnp.log(p[2]) - LOG_ROOT_2_PI
        terms = nn.log_sigmoid(jnp.where(y > 0, 1.0, -1.0) * (x @ p[0])) + jnp.where(y > 0, amount, 0)
        return sum_unless(y < 0, terms)

    return Entry("zero or log-normal", sampler, by_hand, (SLOPES, -SLOPES, 0.6), (covariates(),))


def poisson_mixture():
    def sampler(key, p):
        keys = random.split(key)
        return random.poisson(keys[1], p[1][random.categorical(keys[0], p[0], shape=(ROWS,))])

    def by_hand(p, y):
        terms = (nn.log_softmax(p[0]) - p[1])[:, None] + y * jnp.log(p[1])[:, None]
        return sum_unless(y < 0, logsumexp(terms, 0) - gammaln(y + 1.0))

    parameters = np.array([0.0, 0.5, -0.5]), np.array([1.0, 5, 12])
    return Entry("mixture of three Poisson laws", sampler, by_hand, parameters)


def exponential_mixture():
    def sampler(key, p):
        keys = random.split(key)
        rate = jnp.where(random.bernoulli(keys[0], p[0], (ROWS,)), p[1], p[2])
        return random.exponential(keys[1], (ROWS,)) / rate

    def by_hand(p, y):
        parts = jnp.log(p[0] * p[1]) - p[1] * y, jnp.log((1 - p[0]) * p[2]) - p[2] * y
        return sum_unless(y < 0, jnp.logaddexp(*parts))

    return Entry("mixture of two exponentials", sampler, by_hand, (0.3, 0.5, 4.0))


def occupancy():
    def sampler(key, p, x):
        keys = random.split(key)
        return random.bernoulli(keys[0], nn.sigmoid(x @ p[0])) * random.binomial(keys[1], 4, p[1], (ROWS,))

    def by_hand(p, y, x):
        eta, ways = x @ p[0], jnp.log(jnp.array([1.0, 4, 6, 4, 1]))[y.astype(int)]
        seen = ways + y * jnp.log(p[1]) + (4 - y) * jnp.log1p(-p[1]) + eta
        terms = jnp.where(y > 0, seen, nn.softplus(seen)) - nn.softplus(eta)
        return sum_unless((y < 0) | (y > 4) | (y != jnp.floor(y)), terms)

    return Entry("occupancy over four visits", sampler, by_hand, (SLOPES, 0.4), (covariates(),))


def repeated_measures():
    def sampler(key, p):
        keys = random.split(key)
        return p[0] + p[1] * random.normal(keys[0], (STEPS, 1)) + p[2] * random.normal(keys[1], (STEPS, 10))

    def by_hand(p, y):
        means, ratio = (y - p[0]).mean(1, keepdims=True), 1 + 10 * (p[1] / p[2]) ** 2
        between = 10 * jnp.sum(means**2) / (ratio * p[2] ** 2) + STEPS * jnp.log(ratio)
        return normal_sum(y - p[0] - means, p[2]) - 0.5 * between

    return Entry("repeated measures", sampler, by_hand, (np.linspace(0, 1, 10), 0.8, 0.5))


HELD_OUT = exponential_mixture, occupancy, repeated_measures
TUNED = (
    random_intercepts,
    zero_inflated,
    beta_binomial,
    regression_mixture,
    normal_mixture,
    factor_analysis,
    meta_regression,
    two_part,
    poisson_mixture,
)
