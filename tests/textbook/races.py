"""Flags, races, selection and polar forms."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import special, stats

from tests.textbook.case import likelihood

RATES, FAMILY, X = np.array([0.8, 0.5]), np.array([0, 0, 1, 1, 1, 2]), np.linspace(-1, 1, 6)


def competing_reference(y, rates, shape):
    time, cause = y
    hazard = np.append(1, rates)[cause] * shape * time ** (shape - 1)
    return np.where(cause > 0, np.log(hazard), 0) - rates.sum() * time**shape


competing = likelihood(
    competing_reference, RATES, 1.5, impossible=[([0.5] * 4, [0, 1, 1, 1]), ([0.5] * 4, [3, 1, 1, 1])]
)
lives = lambda key, rates, shape: (random.exponential(key, (4, 2)) / rates) ** (1 / shape)


@competing
def competing_along_an_axis(key, rates, shape):
    times = lives(key, rates, shape)
    return jnp.minimum(times.min(1), 1.0), (1 + times.argmin(1)) * (times.min(1) <= 1.0)


@competing
def competing_by_nested_where(key, rates, shape):
    a, b = lives(key, rates, shape).T
    code = jnp.where((a < b) & (a < 1), 1, jnp.where(b < 1, 2, 0))
    return jnp.where(code == 1, a, jnp.where(code == 2, b, 1.0)), code


@competing
def competing_by_equality(key, rates, shape):
    a, b = lives(key, rates, shape).T
    time = jnp.minimum(jnp.minimum(a, 1.0), b)
    return time, (time == a) + 2 * (time == b)


@competing
def competing_with_the_limit_stacked_first(key, rates, shape):
    times = jnp.column_stack([jnp.ones(4), lives(key, rates, shape)])
    return times.min(1), times.argmin(1)


@likelihood(
    lambda y, rates: competing_reference((y[0], y[1] + 2 * y[2]), rates, 1.0),
    RATES,
    impossible=[([0.5] * 4, [1] * 4, [1] * 4)],
)
def competing_with_a_flag_for_each_cause(key, rates):
    a, b = lives(key, rates, 1.0).T
    first = jnp.minimum(a, b)
    return jnp.minimum(first, 1.0), (first < 1) & (a < b), (first < 1) & (b <= a)


def tied_reference(y, p):
    time, code = y
    last = np.array([(1 - p).prod(), p[0], (1 - p[0]) * p[1]])[code]
    return (time - 1) * np.log1p(-p).sum() + np.log(last)


@likelihood(tied_reference, np.array([0.2, 0.3]))
def competing_in_whole_years(key, p):
    a, b = random.geometric(key, p[:, None], (2, 5))
    first = jnp.minimum(a, b)
    return jnp.minimum(first, 3), jnp.where(first > 3, 0, jnp.where(a <= b, 1, 2))


@likelihood(
    lambda y, p, rate: np.where(
        y[1], np.log((1 - p) * rate) - rate * y[0], np.log(p + (1 - p) * np.exp(-2 * rate))
    ),
    0.3,
    0.8,
)
def some_are_cured(key, p, rate):
    one, other = random.split(key)
    time = jnp.where(random.bernoulli(one, p, (5,)), jnp.inf, random.exponential(other, (5,)) / rate)
    return jnp.minimum(time, 2.0), time <= 2.0


def assay_reference(y, m):
    return np.choose(y[1] + 1, [stats.norm.logcdf(0, m), stats.norm.logpdf(y[0], m), stats.norm.logsf(1, m)])


@likelihood(assay_reference, 0.4, impossible=[([0.5] * 5, [1] * 5)])
def readings_with_two_limits_and_a_code(key, m):
    x = m + random.normal(key, (5,))
    return jnp.clip(x, 0, 1), jnp.where(x < 0, -1, jnp.where(x > 1, 1, 0))


def wins(chance):
    return likelihood(lambda y, a: np.log(np.where(y, chance(a), 1 - chance(a))), 1.6)


def duel(key, one, other):
    first, second = random.split(key)
    return one(first) > other(second)


@wins(lambda a: special.expit(1 / a))
def duel_of_gumbels(key, a):
    return duel(key, lambda key: 1 + a * random.gumbel(key, (4,)), lambda key: a * random.gumbel(key, (4,)))


@wins(lambda a: 2**a / (1 + 2**a))
def duel_of_weibulls(key, a):
    return duel(
        key,
        lambda key: random.weibull_min(key, 2.0, a, (4,)),
        lambda key: random.weibull_min(key, 1.0, a, (4,)),
    )


@wins(lambda a: stats.beta.sf(2 / 3, a, 3))
def duel_of_gammas(key, a):
    return duel(key, lambda key: random.gamma(key, a, (4,)), lambda key: 2 * random.gamma(key, 3.0, (4,)))


@wins(lambda a: stats.norm.cdf(0.5 / np.hypot(a, 1)))
def duel_of_lognormals(key, a):
    return duel(
        key,
        lambda key: jnp.exp(0.5 + a * random.normal(key, (4,))),
        lambda key: random.lognormal(key, shape=(4,)),
    )


@wins(lambda a: stats.skellam.sf(0, a, 1.1))
def duel_of_counts(key, a):
    return duel(key, lambda key: random.poisson(key, a, (4,)), lambda key: random.poisson(key, 1.1, (4,)))


@wins(lambda a: stats.norm.cdf(a - 1))
def flag_by_sign(key, a):
    return (jnp.sign(a - 1 + random.normal(key, (4,))) + 1) / 2


@likelihood(lambda y, rates: np.log(rates / rates.sum())[y], np.array([0.5, 1.0, 2.0]))
def winner_of_three_drawn_apart(key, rates):
    return jnp.argmin(
        jnp.array([random.exponential(own) / rates[i] for i, own in enumerate(random.split(key, 3))])
    )


def selection_reference(y, b, s, rho):
    z = (y - b * X) / s
    seen = stats.norm.logpdf(z) - np.log(s) + stats.norm.logcdf((X + rho * z) / np.sqrt(1 - rho**2))
    return np.where(y != 0, seen, stats.norm.logcdf(-X))


selection = likelihood(selection_reference, 0.7, 1.5, -0.6)


@selection
def selection_shown_by_a_zero(key, b, s, rho):
    u, v = random.normal(key, (2, 6))
    return (X + u > 0) * (b * X + s * (rho * u + jnp.sqrt(1 - rho**2) * v))


@selection
def selection_by_a_cholesky_factor(key, b, s, rho):
    factor = jnp.linalg.cholesky(jnp.array([[1, rho * s], [rho * s, s * s]]))
    noise = random.normal(key, (6, 2)) @ factor.T
    return jnp.where(X + noise[:, 0] <= 0, 0, b * X + noise[:, 1])


@selection
def selection_person_by_person(key, b, s, rho):
    def person(key, x):
        u, e = random.multivariate_normal(
            key, jnp.array([x, b * x]), jnp.array([[1, rho * s], [rho * s, s * s]])
        )
        return jnp.where(u > 0, e, 0)

    return jax.vmap(person)(random.split(key, 6), X)


def ability_reference(y, s):
    rho, spread = s * s / (1 + s * s), np.hypot(1, s)
    return stats.norm.logpdf(y[1], 0, spread) + stats.norm.logcdf(
        (2 * y[0] - 1) * (X + rho * y[1]) / np.sqrt(1 + rho)
    )


@likelihood(ability_reference, 0.9)
def a_flag_and_a_score_that_share_an_ability(key, s):
    ability, u, v = random.normal(key, (3, 6))
    return X + s * ability + u > 0, s * ability + v


def frailty_reference(y, a, rate, shape):
    time, seen = y
    events, exposure = np.bincount(FAMILY, seen), np.bincount(FAMILY, rate * np.exp(X) * time**shape)
    pooled = (
        special.gammaln(a + events) - special.gammaln(a) + a * np.log(a) - (a + events) * np.log(a + exposure)
    )
    return pooled.sum() + (seen * (np.log(rate * shape) + X + (shape - 1) * np.log(time))).sum()


def frail_times(key, a, rate, shape):
    one, other = random.split(key)
    frailty = random.gamma(one, a, (3,)) / a
    return (-jnp.log(random.uniform(other, (6,))) / (rate * frailty[FAMILY] * np.exp(X))) ** (1 / shape)


@likelihood(frailty_reference, 1.5, 0.8, 1.3, impossible=[([2.0] * 6, [1] * 6)])
def shared_frailty_with_flags(key, *args):
    time = frail_times(key, *args)
    return jnp.minimum(time, 1.0), time < 1.0


@likelihood(lambda y, *args: frailty_reference((y, y < 1), *args), 1.5, 0.8, 1.3)
def shared_frailty_without_flags(key, *args):
    return jnp.minimum(frail_times(key, *args), 1.0)


def twins_reference(y, a, rate):
    events = y[1].sum(1)
    return (
        special.gammaln(a + events)
        - special.gammaln(a)
        + events * np.log(rate)
        - (a + events) * np.log1p(rate * y[0].sum(1))
    )


@likelihood(twins_reference, 1.5, 0.8)
def frailty_pair_by_pair(key, a, rate):
    def pair(key):
        one, other = random.split(key)
        time = random.exponential(other, (2,)) / (rate * random.gamma(one, a))
        return jnp.where(time <= 1, time, 1.0), (time <= 1).astype(int)

    return jax.vmap(pair)(random.split(key, 3))


@likelihood(lambda y, s: stats.norm.logpdf(y, 1, s), 1.5)
def one_normal_by_box_and_muller(key, s):
    one, other = random.split(key)
    return 1 + s * jnp.sqrt(-2 * jnp.log(1 - random.uniform(one, (3,)))) * jnp.cos(
        2 * jnp.pi * random.uniform(other, (3,))
    )


@likelihood(lambda y, r: -3 * np.log(np.pi * r * r), 1.5, impossible=[np.full((3, 2), 2.0)])
def points_in_a_disc(key, r):
    u, v = random.uniform(key, (2, 3))
    angle = 2 * jnp.pi * v
    return r * (jnp.sqrt(u)[:, None] * jnp.stack([jnp.cos(angle), jnp.sin(angle)], -1))


def ranking_reference(y, logits):
    return [
        logits[place] - special.logsumexp(np.delete(logits, row[:i]))
        for row in y
        for i, place in enumerate(row)
    ]


@likelihood(ranking_reference, X)
def first_three_places(key, logits):
    return jnp.argsort(-(logits + random.gumbel(key, (2, 6))), axis=1)[:, :3]


@likelihood(ranking_reference, X)
def order_of_failure(key, logits):
    return jnp.argsort(random.exponential(key, (2, 6)) / jnp.exp(logits))


@likelihood(
    lambda y, m: (
        np.log(30) + stats.norm.logpdf(y, m) + 2 * (stats.norm.logcdf(y, m) + stats.norm.logsf(y, m))
    ),
    0.3,
)
def medians_of_five(key, m):
    return jnp.median(m + random.normal(key, (3, 5)), axis=1)


@likelihood(
    lambda y, m: np.log(30) + stats.norm.logpdf(y, m).sum() + 4 * np.log(np.diff(stats.norm.cdf(y, m))),
    0.3,
    impossible=[(1.0, 0.0)],
)
def least_and_greatest(key, m):
    x = m + random.normal(key, (6,))
    return x.min(), x.max()


@likelihood(lambda y, width: stats.beta.logpdf(y, 5, 2, scale=width), 2.0)
def ranges_of_uniforms(key, width):
    return jnp.ptp(random.uniform(key, (2, 6), maxval=width), axis=1)
