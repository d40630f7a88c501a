"""Sums, tallies and thinned counts, in several spellings each."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random
from scipy import special, stats

from tests.textbook.case import likelihood

GROUP = np.array([0, 2, 0, 1, 2, 2, 0])
SIZES = np.bincount(GROUP)
ROW_CHANCES, CHANCES, LOGITS = (
    np.array([0.2, 0.7]),
    np.linspace(0.1, 0.8, 30),
    np.array([0.3, -0.4, 0.9, 0.0]),
)


def convolved(tables):
    total = np.ones(1)
    for table in tables:
        total = np.convolve(total, table)
    return np.log(total)


forty_coins = likelihood(lambda y, p: stats.binom.logpmf(y, 40, p), 0.3, impossible=[41, -1])


@forty_coins
def coins_by_uniforms(key, p):
    return jnp.count_nonzero(random.uniform(key, (5, 8)) < p)


@forty_coins
def coins_by_vmap(key, p):
    return jax.vmap(lambda key: jnp.where(random.bernoulli(key, 1 - p), 0, 1))(random.split(key, 40)).sum()


@forty_coins
def coins_in_a_python_loop(key, p):
    return sum(random.bernoulli(own, p, (10,)).sum() for own in random.split(key, 4))


@forty_coins
def coins_in_a_stacked_list(key, p):
    return jnp.stack([random.bernoulli(own, p, (10,)) for own in random.split(key, 4)]).sum()


@forty_coins
def coins_counted_by_fori_loop(key, p):
    return lax.fori_loop(0, 40, lambda i, count: count + random.bernoulli(random.fold_in(key, i), p), 0)


@forty_coins
def coins_counted_by_where(key, p):
    return lax.scan(
        lambda count, u: (jnp.where(u < p, count + 1, count), None), 0, random.uniform(key, (40,))
    )[0]


@forty_coins
def coins_by_the_last_running_total(key, p):
    return jnp.cumsum(random.bernoulli(key, p, (40,)))[-1]


@forty_coins
def coins_by_a_dot_product(key, p):
    return random.bernoulli(key, p, (40,)).astype(float) @ jnp.ones(40)


@forty_coins
def coins_by_thresholds(key, p):
    return (random.normal(key, (40,)) < jax.scipy.special.ndtri(p)).sum()


@forty_coins
def coins_that_take_two_successes(key, p):
    one, other = random.bernoulli(key, jnp.sqrt(p), (2, 40))
    return (one & other).sum()


@likelihood(lambda y, p: stats.binom.logpmf(np.round(y * 300), 300, p), 0.3, impossible=[0.3001])
def share_of_coins(key, p):
    return random.bernoulli(key, p, (300,)).mean(dtype=float)


@likelihood(lambda y, p: stats.binom.logpmf(y, 30, p), ROW_CHANCES)
def coins_with_a_chance_for_each_row(key, p):
    return random.bernoulli(key, p[:, None], (2, 30)).sum(1)


@likelihood(lambda y, p: stats.binom.logpmf(y, SIZES, p), np.array([0.2, 0.5, 0.7]))
def coins_in_segments(key, p):
    return jax.ops.segment_sum(random.bernoulli(key, p[GROUP]).astype(int), GROUP, 3)


@likelihood(lambda y, p: [stats.poisson_binom.logpmf(y[g], p[g == GROUP]) for g in range(3)], CHANCES[:7])
def unlike_coins_in_segments(key, p):
    return jnp.zeros(3).at[GROUP].add(random.bernoulli(key, p))


@likelihood(lambda y, p: stats.poisson_binom.logpmf(y, p), CHANCES[::3])
def unlike_coins_added_one_by_one(key, p):
    return sum(random.bernoulli(own, p[i]).astype(int) for i, own in enumerate(random.split(key, 10)))


@likelihood(lambda y, p: stats.binom.logpmf((y + 30) // 2, 30, p), 0.6, impossible=[1])
def end_of_a_random_walk(key, p):
    return jnp.where(random.bernoulli(key, p, (30,)), 1, -1).sum()


@likelihood(lambda y, p: stats.binom.logpmf(np.round(np.log(y / 0.9**50) / np.log(1.1 / 0.9)), 50, p), 0.6)
def price_on_a_binomial_tree(key, p):
    return jnp.prod(jnp.where(random.bernoulli(key, p, (50,)), 1.1, 0.9))


@likelihood(lambda y, p: convolved([1 - p, *[0] * (w - 1), p] for w in range(1, 13))[y], 0.4)
def signed_ranks(key, p):
    return (random.bernoulli(key, p, (12,)) * jnp.arange(1, 13)).sum()


@likelihood(lambda y: convolved([np.ones(6) / 6] * 10)[y - 10], impossible=[9, 61])
def ten_dice(key):
    return random.randint(key, (10,), 1, 7).sum()


@likelihood(lambda y, a: stats.betabinom.logpmf(y, 30, a, 2.0), 1.5)
def coins_that_share_a_beta(key, a):
    one, other = random.split(key)
    return (random.uniform(other, (3, 30)) < random.beta(one, a, 2.0, (3, 1))).sum(1)


@likelihood(
    lambda y, p, q: stats.binom.logpmf(y[0], 30, p) + stats.binom.logpmf(y[1], y[0], q),
    0.5,
    0.3,
    impossible=[(2, 3)],
)
def cases_and_deaths(key, p, q):
    one, other = random.split(key)
    ill = random.bernoulli(one, p, (30,))
    return ill.sum(), (ill & random.bernoulli(other, q, (30,))).sum()


@likelihood(lambda y, p: stats.binom.logpmf(y[0], 30, p), 0.4, impossible=[(10, 10)])
def heads_and_tails(key, p):
    heads = random.bernoulli(key, p, (30,))
    return heads.sum(), (~heads).sum()


@likelihood(lambda y, p: np.where(y, stats.binom.logsf(11, 21, p), stats.binom.logcdf(11, 21, p)), 0.5)
def majority(key, p):
    return random.bernoulli(key, p, (3, 21)).sum(1) > 11


@likelihood(lambda y, rate: stats.poisson.logpmf(y, np.bincount(GROUP, rate)), np.linspace(1, 3, 7))
def poissons_by_a_matrix_of_groups(key, rate):
    return (np.arange(3)[:, None] == GROUP).astype(int) @ random.poisson(key, rate)


@likelihood(lambda y, a, b: stats.poisson.logpmf(y, 2 * a + b), 1.5, 3.0)
def poissons_across_plus(key, a, b):
    keys = random.split(key, 3)
    return random.poisson(keys[0], a) + random.poisson(keys[1], b) + random.poisson(keys[2], a)


@likelihood(lambda y, p: stats.nbinom.logpmf(y - 6, 6, p), 0.3, impossible=[5])
def geometric_waits(key, p):
    return random.geometric(key, p, (6,)).sum()


@likelihood(lambda y, a, rate: stats.gamma.logpdf(y, a.sum() + 1, scale=1 / rate), np.array([0.5, 2.0]), 3.0)
def gammas_of_one_rate(key, a, rate):
    one, other = random.split(key)
    return (random.gamma(one, a) / rate).sum() - jnp.log(random.uniform(other)) / rate


@likelihood(lambda y, rate: stats.gamma.logpdf(y, SIZES, scale=1 / rate), np.array([0.5, 2.0, 1.0]))
def exponentials_in_segments(key, rate):
    return jax.ops.segment_sum(random.exponential(key, (7,)) / rate[GROUP], GROUP, 3)


@likelihood(lambda y, rate: stats.gamma.logpdf(y, 6, scale=1 / rate), 2.0)
def waits_added_in_a_scan(key, rate):
    return lax.scan(lambda t, key: (t + random.exponential(key) / rate, None), 0.0, random.split(key, 6))[0]


def losses_reference(y, p, mean):
    counts = np.arange(1, 21)
    return np.log(
        stats.binom.pmf(counts, 20, p) @ stats.gamma.pdf(y, counts, scale=mean) if y else (1 - p) ** 20
    )


@likelihood(losses_reference, 0.05, 2.0)
def losses_of_those_who_claim(key, p, mean):
    one, other = random.split(key)
    return jnp.sum(random.bernoulli(one, p, (20,)) * mean * random.exponential(other, (20,)))


@likelihood(lambda y, s: stats.chi.logpdf(y, 3, scale=s), 1.5, impossible=[[-1.0, 1.0]])
def speeds(key, s):
    return jnp.linalg.norm(s * random.normal(key, (2, 3)), axis=1)


@likelihood(lambda y, s: stats.chi2.logpdf(y, 5, scale=s * s), 1.5)
def a_vector_times_itself(key, s):
    z = s * random.normal(key, (5,))
    return z @ z


@likelihood(lambda y, m, s: stats.rice.logpdf(y, m / s, scale=s), 2.0, 0.7)
def signal_amplitude(key, m, s):
    x, y = random.normal(key, (2, 4))
    return jnp.hypot(m + s * x, s * y)


@likelihood(lambda y, s: stats.t.logpdf(y, 4, scale=s), 1.5)
def student_from_five_normals(key, s):
    z = random.normal(key, (5,))
    return s * z[0] / jnp.sqrt(jnp.mean(z[1:] ** 2))


@likelihood(lambda y, m, s: stats.cauchy.logpdf(y, m, s.mean()), 1.0, np.array([0.5, 2.0, 1.0]))
def mean_of_cauchys(key, m, s):
    return (m + s * random.cauchy(key, (3,))).mean()


@likelihood(lambda y, s, t: stats.exponnorm.logpdf(y, t / s, 0.4, s), 0.1, 0.3)
def reaction_times(key, s, t):
    one, other = random.split(key)
    return 0.4 + s * random.normal(one, (5,)) + t * random.exponential(other, (5,))


@likelihood(lambda y, s, t: stats.skewnorm.logpdf(y, -t / s, 1.0, np.hypot(s, t)), 0.4, 0.9)
def production_frontier(key, s, t):
    noise = random.normal(key, (2, 5))
    return 1 + s * noise[0] - jnp.abs(t * noise[1])


@likelihood(lambda y, a, b: np.log(a * b / (b - a) * (np.exp(-a * y) - np.exp(-b * y))), 0.5, 2.0)
def two_stages(key, a, b):
    one, other = random.split(key)
    return random.exponential(one, (4,)) / a + random.exponential(other, (4,)) / b


@likelihood(
    lambda y, a, b: stats.skellam.logpmf(y, a, b), np.array([0.1, 3.0, 4000.0]), np.array([2.0, 90.0, 3900.0])
)
def differences_of_counts(key, a, b):
    one, other = random.split(key)
    return random.poisson(one, a) - random.poisson(other, b)


def survivors_reference(y, p, rate):
    kept = np.arange(y.max() + 1)[:, None]
    return np.log((stats.binom.pmf(kept, np.append(3, y[:-1]), p) * stats.poisson.pmf(y - kept, rate)).sum(0))


@likelihood(survivors_reference, 0.6, 2.0)
def survivors_and_immigrants(key, p, rate):
    def step(count, key):
        one, other = random.split(key)
        return (random.binomial(one, count, p).astype(int) + random.poisson(other, rate),) * 2

    return lax.scan(step, 3, random.split(key, 6))[1]


@likelihood(lambda y, rate, p: stats.poisson.logpmf(y, rate * p * (1 - p) ** np.arange(3)), 30.0, 0.4)
def removals(key, rate, p):
    keys, caught = random.split(key, 4), []
    left = random.poisson(keys[0], rate)
    for own in keys[1:]:
        caught.append(random.binomial(own, left, p))
        left = left - caught[-1]
    return jnp.stack(caught)


@likelihood(lambda y, p, q: stats.binom.logpmf(y, 500, p * q), 0.4, 0.3)
def thinned_binomial(key, p, q):
    one, other = random.split(key)
    return random.binomial(other, random.binomial(one, 500, p, (3,)), q)


@likelihood(lambda y, rate, p: stats.poisson.logpmf(y, rate * p), 20.0, 0.4)
def a_coin_for_each_of_a_poisson_number(key, rate, p):
    one, other = random.split(key)
    return lax.fori_loop(
        0, random.poisson(one, rate), lambda i, n: n + random.bernoulli(random.fold_in(other, i), p), 0
    )


@likelihood(lambda y, rate, logits: stats.poisson.logpmf(y, rate * special.softmax(logits)), 20.0, LOGITS)
def poisson_split_into_kinds(key, rate, logits):
    one, other = random.split(key)
    return random.multinomial(other, random.poisson(one, rate).astype(float), nn.softmax(logits))


dice = likelihood(
    lambda y, logits: stats.multinomial.logpmf(y, 25, special.softmax(logits)),
    LOGITS,
    impossible=[[1, 1, 1, 1]],
)


@dice
def summed_one_hots(key, logits):
    return nn.one_hot(random.categorical(key, logits, shape=(25,)), 4).sum(0)


@dice
def a_count_for_each_face(key, logits):
    faces = random.choice(key, 4, (25,), p=nn.softmax(logits))
    return jnp.array([(faces == face).sum() for face in range(4)])


@dice
def rows_of_the_identity(key, logits):
    return jnp.eye(4, dtype=int)[random.categorical(key, logits, shape=(25,))].sum(0)


@likelihood(lambda y, logits: stats.multinomial.logpmf(y, 25, special.softmax(logits)), LOGITS)
def tallies_under_vmap(key, logits):
    return jax.vmap(lambda key: jnp.bincount(random.categorical(key, logits, shape=(25,)), length=4))(
        random.split(key, 2)
    )


def histogram_reference(y, m):
    shares = np.diff(stats.norm.cdf(np.arange(-1, 3), m))
    return stats.multinomial.logpmf([*y, 30 - y.sum()], 30, [*shares, 1 - shares.sum()])


@likelihood(histogram_reference, 0.4)
def histogram(key, m):
    return jnp.histogram(m + random.normal(key, (30,)), jnp.arange(-1.0, 3.0))[0]


@likelihood(lambda y: stats.hypergeom.logpmf(y, 50, 20, 12), impossible=[13])
def red_balls_without_replacement(key):
    return random.permutation(key, jnp.arange(50) < 20)[:12].sum()


@likelihood(lambda y: stats.hypergeom.logpmf(y, 50, 20, 12))
def low_numbers_without_replacement(key):
    return (random.choice(key, 50, (12,), replace=False) < 20).sum()


first_of_eighty = likelihood(lambda y, p: y * np.log1p(-p) + (y < 80) * np.log(p), 0.02)


@first_of_eighty
def first_success_or_none(key, p):
    hits = random.uniform(key, (3, 80)) < p
    return jnp.where(hits.any(1), hits.argmax(1), 80)


@first_of_eighty
def steps_survived_in_a_scan(key, p):
    def step(state, key):
        alive = state[0] & ~random.bernoulli(key, p)
        return (alive, state[1] + alive), None

    return lax.scan(step, (True, 0), random.split(key, 80))[0][1]


@likelihood(lambda y, p: np.log(np.where(y, p.prod(), 1 - p.prod())), CHANCES**0.02)
def all_parts_work(key, p):
    return random.bernoulli(key, p).prod()


def wet_days_reference(y, p, days):
    table = np.zeros((2, days + 1))
    table[0, 0] = 1
    for _ in range(days):
        table = np.stack([(1 - p) @ table, np.roll(p @ table, 1)])
    return np.log(table.sum(0)[y])


def weather(key, p, days):
    return lax.scan(
        lambda wet, key: (random.bernoulli(key, p[wet.astype(int)]),) * 2,
        jnp.array(False),
        random.split(key, days),
    )[1]


@likelihood(lambda y, p: wet_days_reference(y, p, 30), ROW_CHANCES)
def wet_days_in_a_month(key, p):
    return weather(key, p, 30).sum()


@likelihood(lambda y, p: wet_days_reference(y, p, 365), ROW_CHANCES)
def wet_days_counted_for_a_year(key, p):
    def day(state, key):
        wet = random.bernoulli(key, jnp.where(state[0], p[1], p[0]))
        return (wet, state[1] + wet), None

    return lax.scan(day, (False, 0), random.split(key, 365))[0][1]


@likelihood(lambda y, p: stats.nbinom.logpmf(y - 2, 3, p) if y else stats.binom.logcdf(2, 20, p), 0.2)
def place_of_the_third_success(key, p):
    return jnp.argmax(jnp.cumsum(random.bernoulli(key, p, (20,))) >= 3)


def two_head_counts(y, t):
    low, high = stats.norm.cdf(np.sort([t, 0.5]))
    return stats.multinomial.logpmf([8 - max(y), max(y) - min(y), min(y)], 8, [low, high - low, 1 - high])


@likelihood(two_head_counts, 0.7, impossible=[(3, 2)])
def head_counts_past_a_limit_that_is_given(key, t):
    x = random.normal(key, (8,))
    return (x > t).sum(), (x > 0.5).sum()


def overlapping_counts(y, p):
    chances = [p[0] * p[1], p[0] * (1 - p[1]), 1 - p[0], 0]
    chances[2:] = (1 - p[0]) * p[2], (1 - p[0]) * (1 - p[2])
    cells = [[k, y[0] - k, y[1] - k, 9 - y[0] - y[1] + k] for k in range(10)]
    return np.log(sum(stats.multinomial.pmf(x, 9, chances) for x in cells if min(x) >= 0))


@likelihood(overlapping_counts, np.array([0.4, 0.8, 0.3]))
def head_counts_that_overlap(key, p):
    one, other = random.split(key)
    first = random.bernoulli(one, p[0], (9,))
    return first.sum(), random.bernoulli(other, jnp.where(first, p[1], p[2])).sum()


@likelihood(lambda y, t: np.where(y < 8, stats.poisson.logpmf(y, 2 * t), stats.poisson.logsf(7, 2 * t)), 0.7)
def logs_of_uniforms_above_a_floor(key, t):
    return (jnp.cumsum(jnp.log(random.uniform(key, (8,)))) > -2 * t).sum()


@likelihood(lambda y, t: np.where(y < 8, stats.poisson.logpmf(y, 3 / t), stats.poisson.logsf(7, 3 / t)), 0.7)
def withdrawals_that_a_stock_covers(key, t):
    return (3 - jnp.cumsum(t * random.exponential(key, (8,))) > 0).sum()
