"""Classical problems with coins, dice, urns, walks and random points."""

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import special, stats

from tests.textbook.case import likelihood


def ruin_terms(y, p):
    steps, won = y
    if steps < 1:
        return -np.inf
    inside = p * np.eye(5, k=1) + (1 - p) * np.eye(5, k=-1)
    where = np.linalg.matrix_power(inside, int(steps) - 1)[1]
    return np.log(where[4] * p if won else where[0] * (1 - p))


@likelihood(ruin_terms, 0.47, impossible=[(3, False), (2, True)])
def gamblers_ruin_duration_and_outcome(key, p):
    def bet(state):
        n, fortune = state
        return n + 1, fortune + 2 * random.bernoulli(random.fold_in(key, n), p) - 1

    n, fortune = lax.while_loop(lambda state: (state[1] > 0) & (state[1] < 6), bet, (0, 2))
    return n, fortune == 6


def collector_terms(y, weights):
    p = weights / weights.sum()
    subsets = (np.arange(1, 16)[:, None] >> np.arange(4)) & 1
    mass = subsets @ p
    signs = (-1.0) ** (subsets.sum(1) + 1)
    return np.log(np.sum(signs * mass * np.maximum(1 - mass, 0) ** (y - 1))) if y >= 4 else -np.inf


@likelihood(collector_terms, np.array([4.0, 3.0, 2.0, 1.5]), impossible=[3])
def coupon_collector_with_rare_coupons(key, weights):
    def buy(state):
        k, owned, boxes = state
        k, sub = random.split(k)
        return k, owned.at[random.choice(sub, 4, p=weights / weights.sum())].set(True), boxes + 1

    return lax.while_loop(lambda state: ~state[1].all(), buy, (key, jnp.zeros(4, bool), 0))[2]


@likelihood(lambda y, red, black: stats.betabinom.logpmf(y, 12, red, black), 2.0, 3.0, impossible=[13])
def polya_urn_red_draws(key, red, black):
    def draw(i, reds):
        return reds + random.bernoulli(random.fold_in(key, i), (red + reds) / (red + black + i))

    return lax.fori_loop(0, 12, draw, 0)


def matchbox_terms(y, p):
    if not 0 <= y <= 8:
        return -np.inf
    return np.log(stats.nbinom.pmf(8 - y, 9, p) + stats.nbinom.pmf(8 - y, 9, 1 - p))


@likelihood(matchbox_terms, 0.55, impossible=[9])
def banach_matches_left(key, p):
    def reach(state):
        k, left, right = state
        k, sub = random.split(k)
        side = random.bernoulli(sub, p).astype(int)
        return k, left - side, right - (1 - side)

    _, left, right = lax.while_loop(lambda state: jnp.minimum(state[1], state[2]) >= 0, reach, (key, 8, 8))
    return jnp.maximum(left, right)


@likelihood(lambda y, length: stats.binom.logpmf(y, 30, 2 * length / np.pi), 0.8, impossible=[31])
def buffon_needle_crossings(key, length):
    k_centre, k_angle = random.split(key)
    centre = random.uniform(k_centre, (30,), maxval=0.5)
    angle = random.uniform(k_angle, (30,), maxval=jnp.pi / 2)
    return jnp.sum(centre <= length / 2 * jnp.sin(angle))


@likelihood(lambda y, shore, out: stats.cauchy.logpdf(y, shore, out), 1.0, 2.0)
def lighthouse_flashes_on_the_shore(key, shore, out):
    return shore + out * jnp.tan(random.uniform(key, (5,), minval=-jnp.pi / 2, maxval=jnp.pi / 2))


def longest_run_terms(y, p):
    def at_most(m):
        if m < 0:
            return 0.0
        run = np.r_[1.0, np.zeros(m)]
        for _ in range(12):
            run = np.r_[(1 - p) * run.sum(), p * run[:-1]]
        return run.sum()

    return np.log(at_most(y) - at_most(y - 1)) if 0 <= y <= 12 else -np.inf


@likelihood(longest_run_terms, 0.55, impossible=[13])
def longest_run_of_heads(key, p):
    def toss(run, heads):
        run = (run + 1) * heads
        return run, run

    return lax.scan(toss, 0, random.bernoulli(key, p, (12,)))[1].max()


def dice_terms(y, weights):
    face = weights / weights.sum()
    return np.log(np.convolve(np.convolve(face, face), face)[y - 3]) if 3 <= y <= 18 else -np.inf


@likelihood(dice_terms, np.array([1.0, 1.1, 0.9, 1.0, 1.2, 1.8]), impossible=[2, 19])
def total_of_three_loaded_dice(key, weights):
    return random.choice(key, jnp.arange(1, 7), (3,), p=weights / jnp.sum(weights)).sum()


@likelihood(lambda y, hour: np.log(2 * (hour - y) / hour**2), 60.0, impossible=[-1.0, 61.0])
def wait_of_the_first_to_arrive(key, hour):
    first, second = hour * random.uniform(key, (2,))
    return jnp.abs(first - second)


@likelihood(lambda y, sigma: stats.maxwell.logpdf(y, scale=sigma), 1.4, impossible=[-0.2])
def speed_of_a_gas_molecule(key, sigma):
    return jnp.linalg.norm(sigma * random.normal(key, (3,)))


@likelihood(lambda y, r: -np.log(np.pi * r**2) if y @ y <= r**2 else -np.inf, 1.5, impossible=[[1.2, 1.2]])
def dart_thrown_until_it_hits_the_board(key, radius):
    def throw(state):
        k, sub = random.split(state[0])
        return k, random.uniform(sub, (2,), minval=-radius, maxval=radius)

    return lax.while_loop(lambda state: jnp.sum(state[1] ** 2) > radius**2, throw, throw((key, None)))[1]


def series_terms(y, p):
    if not 4 <= y <= 7:
        return -np.inf
    return np.log(special.comb(y - 1, 3) * (p**4 * (1 - p) ** (y - 4) + (1 - p) ** 4 * p ** (y - 4)))


@likelihood(series_terms, 0.58, impossible=[3, 8])
def games_in_a_best_of_seven(key, p):
    home = random.bernoulli(key, p, (7,))
    decided = (jnp.cumsum(home) == 4) | (jnp.cumsum(~home) == 4)
    return jnp.argmax(decided) + 1
