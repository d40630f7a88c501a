"""Loops whose steps depend on one another, and sums and extremes of unlike draws."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import linalg, special, stats

from tests.textbook.case import likelihood


def until(key, goes, advance, *start):
    def step(state):
        key, own = random.split(state[0])
        return key, advance(own, *state[1])

    return lax.while_loop(lambda state: goes(*state[1]), step, (key, start))[1]


def lanes(sampler):
    return lambda key, each: jax.vmap(sampler)(random.split(key, len(each)), each)


def bet(key, p):
    return jnp.where(random.bernoulli(key, p), 1, -1)


def ruin(key, p):
    return until(key, lambda x, n: (x > 0) & (x < 5), lambda own, x, n: (x + bet(own, p), n + 1), 2, 0)


def ruin_masses(n, p):
    """Of ending at 0 and at 5."""
    moves = p * np.eye(4, k=1) + (1 - p) * np.eye(4, k=-1)
    return np.linalg.matrix_power(moves, int(n) - 1)[1, [0, 3]] * [1 - p, p]


@likelihood(lambda y, p: np.log(ruin_masses(y[1], p)[y[0] // 5]), 0.55, impossible=[(0, 3), (2, 2), (5, 0)])
def ruin_and_its_length(key, p):
    return ruin(key, p)


@likelihood(lambda y, p: [np.log(ruin_masses(*row).sum()) for row in zip(y, p)], np.array([0.3, 0.5, 0.8]))
def lengths_of_unlike_games(key, p):
    return lanes(ruin)(key, p)[1]


@likelihood(lambda y, p: stats.bernoulli.logpmf(y, (1 - (1 / p - 1) ** 2) / (1 - (1 / p - 1) ** 5)), 0.55)
def whether_the_gambler_wins(key, p):
    return ruin(key, p)[0] == 5


@likelihood(lambda y, p: stats.geom.logpmf(y + 1, p**2), 0.6, impossible=[-1])
def tails_before_two_heads_in_a_row(key, p):
    def toss(own, run, tails):
        is_head = random.uniform(own) < p
        return jnp.where(is_head, run + 1, 0), tails + ~is_head

    return until(key, lambda run, _: run < 2, toss, 0, 0)[1]


def weeks_in_care(y, logits):
    moves = special.softmax(logits, 1)
    return np.log((np.array([0.7, 0.3]) @ np.linalg.matrix_power(moves[:, :2], int(y) - 1)) @ moves[:, 2])


@likelihood(weeks_in_care, np.array([[1.0, 0.2, -0.5], [0.1, 0.7, 0.4]]), impossible=[0])
def weeks_until_discharge(key, logits):
    one, other = random.split(key)
    week = lambda own, ward, n: (random.categorical(own, logits[ward]), n + 1)
    return until(other, lambda ward, _: ward != 2, week, random.bernoulli(one, 0.3).astype(int), 0)[1]


def hitting(n, p):
    return np.log(2 / n) + stats.binom.logpmf((n - 2) / 2, n, p)


@likelihood(hitting, np.array([0.2, 0.4]), impossible=[(3, 2), (2, 0)])
def steps_down_to_a_floor(key, p):
    walk = lambda key, p: until(key, lambda x, n: x > 0, lambda own, x, n: (x + bet(own, p), n + 1), 2, 0)[1]
    return lanes(walk)(key, p)


@likelihood(lambda y, p: hitting(2 * y - 2, 1 - p), 0.7, impossible=[1])
def wins_on_the_way_to_a_ceiling(key, p):
    def play(own, x, wins):
        has_lost = random.uniform(own) > p
        return x + 1 - 2 * has_lost, wins + ~has_lost

    return until(key, lambda x, _: x != 3, play, 1, 0)[1]


def borel(n, rate, k=1):
    return np.log(k / n) + stats.poisson.logpmf(n - k, rate * n)


@likelihood(borel, 0.7, impossible=[0])
def customers_in_a_busy_period(key, rate):
    return until(
        key, lambda x, _: x >= 1, lambda own, x, n: (x - 1 + random.poisson(own, rate), n + 1), 1, 0
    )[1]


@likelihood(lambda y, r: borel(y, r, 3), 0.6, impossible=[2])
def cases_of_an_outbreak(key, r):
    return until(key, lambda x, _: x != 0, lambda own, x, n: (random.poisson(own, r * x), n + x), 3, 0)[1]


@likelihood(lambda y, p: stats.binom.logpmf(y, 2 * (y + 1), p) - np.log(y + 1), 0.3, impossible=[-1])
def daughters_of_a_cell(key, p):
    def divide(own, cells, born):
        cells = random.binomial(own, 2 * cells, p).astype(int)
        return cells, born + cells

    return until(key, lambda cells, _: cells > 0, divide, 1, 0)[1]


def waning(n, first):
    hazards = first * 0.9 ** -np.arange(n)
    return np.log(-np.expm1(-hazards[-1])) - hazards[:-1].sum()


@likelihood(lambda y, h: list(map(waning, y, h)), np.array([0.002, 0.3]), impossible=[(0, 1)])
def years_at_a_rising_hazard(key, first):
    def life(key, first):
        year = lambda own, _, h, n: (random.exponential(own) > h, h / 0.9, n + 1)
        return until(key, lambda is_alive, *_: is_alive, year, True, first, 0)[2]

    return lanes(life)(key, first)


def greatest(y, rate, scale):
    past = np.exp(-np.maximum(y, 0.5) / scale)
    return np.where(y < 0.5, -np.inf, np.where(y > 0.5, np.log(rate * past / scale), 0) - rate * past)


@likelihood(greatest, 2.0, 0.8, impossible=[0.4])
def greatest_claim_above_an_excess(key, rate, scale):
    one, other = random.split(key)
    step = lambda i, most: jnp.maximum(most, scale * random.exponential(random.fold_in(other, i)))
    return lax.fori_loop(0, random.poisson(one, rate), step, 0.5)


def first_of_some(y, rate):
    return stats.geom.logpmf(y[0], 0.3) + stats.expon.logpdf(y[1], scale=1 / (y[0] * rate))


@likelihood(first_of_some, 1.5)
def least_of_a_number_that_is_seen(key, rate):
    one, other = random.split(key)
    step = lambda i, least: jnp.minimum(least, random.exponential(random.fold_in(other, i)) / rate)
    return (n := random.geometric(one, 0.3)), lax.fori_loop(0, n, step, jnp.inf)


@likelihood(lambda y, rate: stats.poisson.logpmf(y, rate * stats.norm.sf(1)), 9.0)
def claims_that_pass_a_limit(key, rate):
    one, other = random.split(key)
    step = lambda i, count: count + (random.normal(random.fold_in(other, i)) > 1)
    return lax.fori_loop(0, random.poisson(one, rate), step, 0)


def stages(y, rates):
    generator = np.diag(rates[:-1], 1) - np.diag(rates)
    return np.log(linalg.expm(generator * y)[0, -1] * rates[-1])


@likelihood(lambda y, size: stages(y, np.array([10, 6, 3, 1]) / size), 2.0, impossible=[-1.0])
def time_to_a_common_ancestor(key, size):
    return (size * random.exponential(key, (4,)) / jnp.array([10, 6, 3, 1])).sum()


def phases(y, rates, p):
    chances = 1 - p, p * (1 - p), p * p
    return np.log(sum(chance * np.exp(stages(y, rates[: n + 1])) for n, chance in enumerate(chances)))


@likelihood(phases, np.array([2.0, 0.5, 2.0]), 0.6)
def service_in_up_to_three_phases(key, rates, p):
    one, other = random.split(key)
    times, goes_on = random.exponential(one, (3,)) / rates, random.bernoulli(other, p, (2,))
    return times[0] + goes_on[0] * (times[1] + goes_on[1] * times[2])


def middle(y, means):
    below, each = stats.norm.cdf(y, means), stats.norm.pdf(y, means)
    return np.log(sum(each[i] * below[j] * (1 - below[k]) for i, j, k in itertools.permutations(range(3))))


@likelihood(middle, np.array([0.5, -1.0, 2.0]))
def median_of_unlike_judges(key, means):
    return jnp.sort(means + random.normal(key, (3,)))[1]


def claims(y, p, shape):
    return stats.binom.logpmf(y[0], 20, p) + (stats.gamma.logpdf(y[1], y[0] * shape) if y[0] else 0)


@likelihood(claims, 0.1, 2.5, impossible=[(0, 1.0)])
def number_and_cost_of_claims(key, p, shape):
    one, other = random.split(key)
    has_claimed = random.bernoulli(one, p, (20,))
    return has_claimed.sum(), (has_claimed * random.gamma(other, shape, (20,))).sum()


def recoveries(y, p):
    cells = 0.4 * stats.geom.pmf([1, 2, 3, 4, 5], p)
    return stats.multinomial.logpmf([*y, 30 - y.sum()], 30, [*cells, 1 - cells.sum()])


@likelihood(recoveries, 0.3)
def rings_found_in_each_year(key, p):
    one, other = random.split(key)
    year, is_found = random.geometric(one, p, (30,)), random.bernoulli(other, 0.4, (30,))
    return jnp.stack([(is_found & (year == n)).sum() for n in range(1, 6)])


def in_a_layer(y, scale):
    inside = stats.expon.logpdf(y + 1, scale=scale)
    return np.select([y == 0, y == 2], [stats.expon.logcdf(1 / scale), -3 / scale], inside)


@likelihood(in_a_layer, 2.0, impossible=[2.5])
def loss_in_a_layer(key, scale):
    loss = scale * random.exponential(key)
    return jnp.minimum(loss, 3.0) - jnp.minimum(loss, 1.0)


@likelihood(lambda y, rates: np.log(rates[y[0]]) - rates.sum() * y[1], np.array([1.0, 0.4, 2.0]))
def winners_and_their_times_by_index(key, rates):
    times = random.exponential(key, (4, 3)) / rates
    return (winner := times.argmin(1)), times[jnp.arange(4), winner]


def survivor(y, r):
    ends = [(1, r[0] + r[2]), (1, r[1] + r[2]), (-1, r.sum())]
    return np.log(sum(sign * rate * np.exp(-rate * y) for sign, rate in ends))


@likelihood(survivor, np.array([1.0, 0.4, 0.2]))
def later_of_two_lives_with_a_shock(key, rates):
    his, hers, shock = random.exponential(key, (3,)) / rates
    return jnp.maximum(jnp.minimum(his, shock), jnp.minimum(hers, shock))


@likelihood(lambda y, d: stats.binom.logpmf(y, 30, stats.norm.cdf(d / 2**0.5)), 0.8)
def trials_in_which_the_signal_is_stronger(key, d):
    return ((random.normal(key, (30, 2)) + jnp.array([0, d])).argmax(1) == 1).sum()


@likelihood(lambda y, rate: stats.poisson.logpmf(y, 2 * rate), 1.5)
def arrivals_by_a_search(key, rate):
    return jnp.searchsorted(jnp.cumsum(random.exponential(key, (50,))) / rate, 2.0)


@likelihood(
    lambda y, s: stats.gamma.logpdf(np.hypot(*y), 3, scale=-s) - np.log(2 * np.pi * np.hypot(*y)), -1.5
)
def a_point_at_a_scaled_distance(key, scale):
    one, other = random.split(key)
    angle = random.uniform(other, maxval=2 * jnp.pi)
    return scale * random.gamma(one, 3.0) * jnp.array([jnp.cos(angle), jnp.sin(angle)])


def highest(y, p):
    steps = np.array(list(itertools.product([-1, 1], repeat=8)))
    return np.log(np.where(steps > 0, p, 1 - p).prod(1)[steps.cumsum(1).max(1) == y].sum())


@likelihood(highest, 0.55, impossible=[-2])
def highest_point_of_a_short_walk(key, p):
    return jnp.where(random.bernoulli(key, p, (8,)), 1, -1).cumsum().max()


def search(y, rate):
    return stats.expon.logpdf(y[0], scale=1 / (rate * stats.norm.sf(rate))) + stats.truncnorm.logpdf(
        y[1], rate, 99
    )


@likelihood(search, 0.8)
def wait_for_a_good_offer_and_that_offer(key, rate):
    def offer(own, waited, _):
        one, other = random.split(own)
        return waited + random.exponential(one) / rate, random.normal(other)

    return until(key, lambda _, best: best < rate, offer, 0.0, 0.0)


@likelihood(
    lambda y, s: np.log(20 * stats.norm.pdf(y, 0, s) * stats.norm.cdf(y / s) ** 3 * stats.norm.sf(y / s)), 1.5
)
def second_best_of_each_row(key, scale):
    return lax.top_k(scale * random.normal(key, (3, 5)), 2)[0][:, 1]


@likelihood(lambda y, b: np.log(b * b * y ** (b - 1)).sum() - b * y[-1] ** b, 1.5)
def failures_at_a_power_of_time(key, b):
    return (random.exponential(key, (4,)).cumsum() / b) ** (1 / b)


def assurance(y, rate):
    return np.where(y == 0, -2 * rate, np.log(rate) + (rate - 1) * np.log(y))


@likelihood(assurance, 0.4, impossible=[0.1])
def value_of_a_payment_within_a_term(key, rate):
    death = random.exponential(key) / rate
    return jnp.exp(-death) * (death <= 2)


def some_stages(y, p):
    chosen = [np.array(own, bool) for own in itertools.product([0, 1], repeat=3)]
    each = [(p ** own.sum() * (1 - p) ** (~own).sum(), np.array([1, 0.5, 4])[own]) for own in chosen[1:]]
    return np.log(sum(chance * np.exp(stages(y, rates)) for chance, rates in each)) if y else 3 * np.log1p(-p)


@likelihood(some_stages, 0.4)
def stages_that_may_each_be_skipped(key, p):
    one, other = random.split(key)
    return (random.bernoulli(one, p, (3,)) * random.exponential(other, (3,)) * jnp.array([1, 2, 0.25])).sum()


@likelihood(some_stages, 0.4)
def skipped_stages_added_one_by_one(key, p):
    one, other = random.split(key)
    is_taken, times = random.bernoulli(one, p, (3,)), random.exponential(other, (3,))
    return is_taken[0] * times[0] + is_taken[1] * 2 * times[1] + is_taken[2] * times[2] / 4
