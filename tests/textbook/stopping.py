"""Loops that stop on their own draws, and outputs that add nothing."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import stats

from tests.textbook.case import likelihood


def redrawn(draw, is_bad, first):
    def sampler(key):
        def again(state):
            key, own = random.split(state[0])
            return key, draw(own)

        return lax.while_loop(lambda state: is_bad(state[1]), again, (key, first))[1]

    return sampler


within_limits = likelihood(lambda y, m: stats.truncnorm.logpdf(y, -m, 2 - m, m), 0.5)


@within_limits
def rejection_under_vmap(key, m):
    return jax.vmap(redrawn(lambda key: m + random.normal(key), lambda x: (x < 0) | (x > 2), -1.0))(
        random.split(key, 3)
    )


@within_limits
def rejection_after_a_first_try(key, m):
    one, other = random.split(key)
    draw = lambda key: m + random.normal(key)
    return redrawn(draw, lambda x: jnp.abs(x - 1) > 1, draw(one))(other)


@within_limits
def rejection_with_a_flag_and_a_counter(key, m):
    def again(state):
        z = random.normal(random.fold_in(key, state[0]))
        return state[0] + 1, m + z, (z > -m) & (z < 2 - m)

    return lax.while_loop(lambda state: ~state[2], again, (0, 0.0, False))[1]


@within_limits
def rejection_of_the_bad_elements(key, m):
    is_bad = lambda x: (x < 0) | (x > 2)

    def again(state):
        key, own = random.split(state[0])
        return key, jnp.where(is_bad(state[1]), m + random.normal(own, (4,)), state[1])

    return lax.while_loop(lambda state: is_bad(state[1]).any(), again, (key, -jnp.ones(4)))[1]


@within_limits
def rejection_of_the_whole_vector(key, m):
    return redrawn(
        lambda key: m + random.normal(key, (2,)), lambda x: ((x < 0) | (x > 2)).any(), -jnp.ones(2)
    )(key)


@likelihood(
    lambda y, m: stats.truncnorm.logpdf(np.diff(y, prepend=1.0), -np.append(1.0, y[:-1]) / m, np.inf, 0, m),
    0.8,
)
def rejection_within_a_scan(key, s):
    step = lambda x, key: (redrawn(lambda key: x + s * random.normal(key), lambda y: y <= 0, -1.0)(key),) * 2
    return lax.scan(step, 1.0, random.split(key, 4))[1]


@likelihood(lambda y, rate: stats.poisson.logpmf(y, rate) - np.log(-np.expm1(-rate)), 1.2, impossible=[0])
def counts_that_are_not_zero(key, rate):
    return redrawn(lambda key: random.poisson(key, rate), lambda n: n == 0, 0)(key)


@likelihood(
    lambda y, rate: stats.poisson.logpmf(y, rate) - np.log(stats.poisson.pmf([2, 3, 4], rate).sum()),
    2.5,
    impossible=[1, 5],
)
def counts_between_two_limits(key, rate):
    return redrawn(lambda key: random.poisson(key, rate), lambda n: (n < 2) | (n > 4), 0)(key)


@likelihood(lambda y, rate: np.where(y < 2, np.log(rate), 0) - rate * (y - 1), 0.7)
def truncated_and_then_censored(key, rate):
    return jnp.minimum(redrawn(lambda key: random.exponential(key) / rate, lambda t: t < 1, 0.0)(key), 2.0)


def tries(key, m, most=None):
    def again(state):
        key, own = random.split(state[0])
        return key, state[1] + 1, m + random.normal(own)

    goes_on = lambda state: state[2] < 1 if most is None else (state[2] < 1) & (state[1] < most)
    return lax.while_loop(goes_on, again, (key, 0, -jnp.inf))[1:]


@likelihood(
    lambda y, m: (y[0] - 1) * stats.norm.logcdf(1, m) + stats.norm.logpdf(y[1], m),
    0.2,
    impossible=[(2, 0.5), (0, 2.0)],
)
def tries_and_the_offer_taken(key, m):
    return tries(key, m)


@likelihood(
    lambda y, m: (y[0] - 1) * stats.norm.logcdf(1, m) + stats.norm.logpdf(y[1], m),
    0.2,
    impossible=[(2, 0.5), (4, 2.0)],
)
def at_most_three_tries(key, m):
    return tries(key, m, 3)


@likelihood(lambda y, m: (y - 1) * stats.norm.logcdf(1, m) + (y < 5) * stats.norm.logsf(1, m), 0.2)
def bounded_tries_under_vmap(key, m):
    return jax.vmap(lambda key: tries(key, m, 5)[0])(random.split(key, 4))


@likelihood(lambda y, p: stats.nbinom.logpmf(y[1], 4, p), 0.3, impossible=[(9, 4)])
def trials_until_four_successes(key, p):
    def trial(state):
        key, own = random.split(state[0])
        hit = random.uniform(own) < p
        return key, state[1] + hit, state[2] + 1, state[3] + ~hit

    return lax.while_loop(lambda state: state[1] < 4, trial, (key, 0, 0, 0))[2:]


poisson = likelihood(lambda y, rate: stats.poisson.logpmf(y, 3 * rate), 1.4, impossible=[-1])


def clock(rate, count):
    def tick(state):
        key, own = random.split(state[0])
        time = state[1] + random.exponential(own) / rate
        return key, time, count(state[2], time)

    return lambda key, start: lax.while_loop(lambda state: state[1] < 3, tick, (key, start, 0))[2]


@poisson
def arrivals_less_one(key, rate):
    return clock(rate, lambda n, _: n + 1)(key, 0.0) - 1


@poisson
def arrivals_counted_if_in_time(key, rate):
    return clock(rate, lambda n, time: n + (time <= 3))(key, 0.0)


@poisson
def arrivals_with_a_first_wait(key, rate):
    one, other = random.split(key)
    return clock(rate, lambda n, _: n + 1)(other, random.exponential(one) / rate)


@poisson
def product_of_uniforms(key, rate):
    def step(state):
        key, own = random.split(state[0])
        return key, state[1] + 1, state[2] * random.uniform(own)

    return lax.while_loop(lambda state: state[2] > jnp.exp(-3 * rate), step, (key, -1, 1.0))[1]


@poisson
def arrivals_in_a_long_buffer(key, rate):
    return (jnp.cumsum(random.exponential(key, (60,))) / rate < 3).sum()


@likelihood(
    lambda y, a: np.log(stats.gamma.sf(5, a * y) - (stats.gamma.sf(5, a * (y - 1)) if y > 1 else 0)), 1.7
)
def gamma_shocks_until_failure(key, a):
    def shock(state):
        key, own = random.split(state[0])
        return key, state[1] - random.gamma(own, a), state[2] + 1

    return lax.while_loop(lambda state: state[1] > 0, shock, (key, 5.0, 0))[2]


def times_reference(times, rate):
    return len(times) * np.log(rate) - rate * (times[-1] if len(times) == 6 else 2.0)


@likelihood(lambda y, rate: times_reference(y[0][: y[1]], rate), 1.5)
def arrival_times_padded_with_infinity(key, rate):
    times = jnp.cumsum(random.exponential(key, (6,)) / rate)
    return jnp.where(times < 2, times, jnp.inf), (times < 2).sum()


@likelihood(lambda y, rate: times_reference(y[y > 0], rate), 1.5, impossible=[[0, 1.0, 0, 0, 0, 0]])
def arrival_times_masked_in_a_scan(key, rate):
    def step(time, key):
        time = time + random.exponential(key) / rate
        return time, time * (time <= 2)

    return lax.scan(step, 0.0, random.split(key, 6))[1]


def walk_reference(y, drift):
    path = y[y != 0]
    return stats.norm.logpdf(np.diff(path, prepend=0), drift)


def walk(key, drift):
    def step(state):
        key, own = random.split(state[0])
        x = state[2] + drift + random.normal(own)
        return key, state[1] + 1, x, state[3].at[state[1]].set(x)

    return lax.while_loop(
        lambda state: (state[1] < 6) & (jnp.abs(state[2]) < 2), step, (key, 0, 0.0, jnp.zeros(6))
    )


@likelihood(
    lambda y, drift: walk_reference(y[1], drift),
    0.4,
    impossible=[(2, [3.0, 1.0, 0, 0, 0, 0]), (2, [3.0, 0, 0, 0, 0, 0])],
)
def a_walk_to_a_barrier_and_its_length(key, drift):
    return walk(key, drift)[1::2]


@likelihood(lambda y, drift: [walk_reference(row, drift) for row in y], 0.4)
def walks_to_a_barrier_under_vmap(key, drift):
    return jax.vmap(lambda key: walk(key, drift)[3])(random.split(key, 3))


@likelihood(walk_reference, 0.4)
def a_walk_masked_by_hand(key, drift):
    def step(state, z):
        x = state[0] + drift + z
        return (x, state[1] | (jnp.abs(x) >= 2)), jnp.where(state[1], 0, x)

    return lax.scan(step, (0.0, False), random.normal(key, (6,)))[1]


HAZARDS = np.linspace(0.01, 0.1, 70)


@likelihood(lambda y, h: np.log1p(-h[: y - 1]).sum() + (np.log(h[y - 1]) if y < 70 else 0), HAZARDS)
def years_until_death_by_a_table(key, h):
    year = lambda state: (state[0] + 1, random.bernoulli(random.fold_in(key, state[0]), h[state[0]]))
    return lax.while_loop(lambda state: ~state[1] & (state[0] < 70), year, (0, False))[0]


def epidemic_reference(y, rate, recovers):
    (s, i, r), (s2, _, r2) = y[:-1].T, y[1:].T
    return stats.binom.logpmf(s - s2, s, -np.expm1(-rate * i)) + stats.binom.logpmf(r2 - r, i, recovers)


@likelihood(epidemic_reference, 0.02, 0.3, impossible=[[[40, 5, 0]] * 4 + [[40, 5, 1]]])
def three_compartments_from_their_start(key, rate, recovers):
    def day(state, key):
        (s, i, r), (one, other) = state, random.split(key)
        new, gone = random.binomial(one, s, 1 - jnp.exp(-rate * i)), random.binomial(other, i, recovers)
        state = jnp.array([s - new, i + new - gone, r + gone])
        return state, state

    start = jnp.array([40.0, 5.0, 0.0])
    return jnp.vstack([start, lax.scan(day, start, random.split(key, 4))[1]])


@likelihood(lambda y, phi: stats.norm.logpdf(y[1:], phi * y[:-1]), 0.6, impossible=[np.zeros(5)])
def a_series_that_shows_its_state_before_each_step(key, phi):
    return lax.scan(lambda y, z: (phi * y + z, y), 2.0, random.normal(key, (5,)))[1]


@likelihood(
    lambda y, rate: stats.poisson.logpmf(y["count"], rate),
    3.0,
    impossible=[{"count": [1, 2], "total": 4, "cost": [0.1, 0.2], "unit": 1}],
)
def counts_with_their_total_and_cost(key, rate):
    count = random.poisson(key, rate, (2,))
    return {"count": count, "total": count.sum(), "cost": 0.1 * count, "unit": 1}
