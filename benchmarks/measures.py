"""Densities with hidden or censored draws, against careful hand-written ones, and at a tenth of the data."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random
from jax.scipy.special import gammaln, log_ndtr

from benchmarks.rows import Entrant, Row, derived, require_agreement, simulated
from benchmarks.timing import compare

TITLE = "Hidden and censored draws"
SIZE, STEPS = 1_000_000, 100_000


def normal_table(y, means, scales):
    """A row for each component, which XLA runs faster than a column for each."""
    constants = jnp.log(scales) + np.log(2 * np.pi) / 2
    return -0.5 * ((y - means[:, None]) / scales[:, None]) ** 2 - constants[:, None]


def mixture(tenths):
    size = SIZE * tenths // 10

    def sampler(key, p):
        logits, means, scales = p
        keys = random.split(key)
        label = random.categorical(keys[0], logits, shape=(size,))
        return means[label] + scales[label] * random.normal(keys[1], (size,))

    def by_hand(p, y):
        return nn.logsumexp(nn.log_softmax(p[0])[:, None] + normal_table(y, p[1], p[2]), 0).sum()

    return sampler, by_hand, (np.log([0.5, 0.3, 0.2]), np.array([-2.0, 0.5, 3.0]), np.array([1.0, 0.5, 1.5]))


def hidden_markov(tenths):
    def sampler(key, p):
        logits, means, scales = p

        def step(state, key):
            keys = random.split(key)
            state = random.categorical(keys[0], logits[state])
            return state, means[state] + scales[state] * random.normal(keys[1])

        return lax.scan(step, 0, random.split(key, STEPS * tenths // 10))[1]

    def by_hand(p, y):
        transitions, emissions = nn.softmax(p[0]), normal_table(y, p[1], p[2])
        peaks = lax.stop_gradient(emissions.max(0))

        def step(belief, likelihoods):
            joint = belief @ transitions * likelihoods
            return joint / joint.sum(), joint.sum()

        return (peaks + jnp.log(lax.scan(step, jnp.eye(4)[0], jnp.exp(emissions - peaks).T)[1])).sum()

    logits = 2 * np.eye(4) + np.random.default_rng(0).normal(size=(4, 4)) / 2
    return sampler, by_hand, (logits, np.array([-3.0, -1, 1, 3]), np.array([1.0, 0.5, 0.8, 1.2]))


def local_level(tenths):
    def sampler(key, p):
        def step(level, key):
            keys = random.split(key)
            level += p[0] * random.normal(keys[0])
            return level, level + p[1] * random.normal(keys[1])

        return lax.scan(step, 0.0, random.split(key, STEPS * tenths // 10))[1]

    def by_hand(p, y):
        drift, noise = p[0] ** 2, p[1] ** 2

        def step(state, y):
            mean, variance = state[0], state[1] + drift
            total, surprise = variance + noise, y - mean
            gain = variance / total
            return (mean + gain * surprise, gain * noise), (surprise, total)

        surprises, totals = lax.scan(step, (0.0, 0.0), y)[1]
        return -0.5 * jnp.sum(surprises**2 / totals + jnp.log(2 * np.pi * totals))

    return sampler, by_hand, (0.3, 0.5)


def censored_weibull(tenths):
    def sampler(key, p, x, follow_up):
        time = jnp.exp(x @ p[1]) * random.weibull_min(key, 1.0, p[0], follow_up.shape)
        return jnp.minimum(time, follow_up)

    def by_hand(p, y, x, follow_up):
        log_y = jnp.log(jnp.where(y > 0, y, 1))
        log_hazard = p[0] * (log_y - x @ p[1])
        terms = jnp.where(y < follow_up, jnp.log(p[0]) + log_hazard - log_y, 0) - jnp.exp(log_hazard)
        return jnp.where((y <= 0) | (y > follow_up), -jnp.inf, terms).sum()

    rng, size = np.random.default_rng(0), SIZE * tenths // 10
    return (
        sampler,
        by_hand,
        (1.5, rng.normal(size=5) / 4),
        rng.normal(size=(size, 5)),
        rng.uniform(0.5, 2, size),
    )


def sums_of_coins(tenths):
    def sampler(key, beta, x):
        return random.bernoulli(key, nn.sigmoid(x @ beta)[:, None], (len(x), 50)).sum(1)

    def by_hand(beta, y, x):
        eta, k = x @ beta, y.astype(x.dtype)
        ways = gammaln(51.0) - gammaln(k + 1) - gammaln(51 - k)
        return jnp.where((y < 0) | (y > 50), -jnp.inf, ways + k * eta - 50 * nn.softplus(eta)).sum()

    rng = np.random.default_rng(0)
    return sampler, by_hand, rng.normal(size=5) / 4, rng.normal(size=(STEPS * tenths // 10, 5))


def capture_histories(tenths):
    def sampler(key, p):
        keys = random.split(key)
        alive = jnp.cumprod(random.bernoulli(keys[0], p[0], (1000 * tenths, 20)), axis=1)
        return random.bernoulli(keys[1], p[1] * alive)

    def by_hand(p, y):
        def step(state, seen):
            alive = state[0] * p[0] * jnp.where(seen, p[1], 1 - p[1])
            dead = jnp.where(seen, 0, state[1] + state[0] * (1 - p[0]))
            return (alive / (alive + dead), dead / (alive + dead)), alive + dead

        return jnp.log(lax.scan(step, (jnp.ones(len(y)), jnp.zeros(len(y))), y.T)[1]).sum()

    return sampler, by_hand, (0.9, 0.4)


def selection(tenths):
    def sampler(key, p, x):
        gamma, beta, scale, rho = p
        noise = random.multivariate_normal(key, jnp.zeros(2), jnp.array([[1, rho], [rho, 1]]), (len(x),))
        works = x @ gamma + noise[:, 0] > 0
        return works, jnp.where(works, x @ beta + scale * noise[:, 1], 0)

    def by_hand(p, sample, x):
        (gamma, beta, scale, rho), (works, wage) = p, sample
        z, index = (wage - x @ beta) / scale, x @ gamma
        chance = log_ndtr(jnp.where(works, (index + rho * z) / jnp.sqrt(1 - rho**2), -index))
        own = jnp.where(
            works, -0.5 * z**2 - jnp.log(scale) - np.log(2 * np.pi) / 2, jnp.where(wage == 0, 0, -jnp.inf)
        )
        return (chance + own).sum()

    rng = np.random.default_rng(0)
    return (
        sampler,
        by_hand,
        (*rng.normal(size=(2, 5)) / 3, 1.5, 0.6),
        rng.normal(size=(STEPS * tenths // 10, 5)),
    )


def competing_risks(tenths):
    def sampler(key, beta, x, follow_up):
        first, second = random.exponential(key, (2, len(x))) / jnp.exp(beta @ x.T)
        time = jnp.minimum(first, second)
        return jnp.minimum(time, follow_up), jnp.where(time > follow_up, 0, jnp.where(first < second, 1, 2))

    def by_hand(beta, sample, x, follow_up):
        (time, cause), (first, second) = sample, beta @ x.T
        terms = jnp.where(cause == 1, first, jnp.where(cause == 2, second, 0)) - time * (
            jnp.exp(first) + jnp.exp(second)
        )
        is_off = (
            (time < 0) | (time > follow_up) | (cause < 0) | (cause > 2) | ((cause == 0) & (time != follow_up))
        )
        return jnp.where(is_off, -jnp.inf, terms).sum()

    rng, size = np.random.default_rng(0), STEPS * tenths // 10
    return (
        sampler,
        by_hand,
        rng.normal(size=(2, 5)) / 4,
        rng.normal(size=(size, 5)),
        rng.uniform(0.5, 2, size),
    )


def measure(model, work, amount):
    entrants = {}
    for tenths in (10, 1):
        sampler, by_hand, *inputs = model(tenths)
        arguments = simulated(sampler, *inputs)
        pair = entrants["ppl", tenths], entrants["hand", tenths] = [
            Entrant(density, *arguments) for density in (derived(sampler), by_hand)
        ]
        require_agreement(*(entrant.result for entrant in pair))
    seconds = compare({name: entrant.call for name, entrant in entrants.items()})
    memory = [entrants["ppl", tenths].compiled.memory_analysis().temp_size_in_bytes for tenths in (10, 1)]
    ours, theirs, tenth = seconds["ppl", 10], seconds["hand", 10], "a tenth of the data"
    compiling = entrants["ppl", 10].compiling, entrants["hand", 10].compiling
    return [
        Row(f"{work}, {amount}", "hand-written", ours, theirs, compiling=compiling),
        Row(f"{work}: time", tenth, ours, seconds["ppl", 1]),
        Row(f"{work}: the hand-written one's time", tenth, theirs, seconds["hand", 1]),
        Row(f"{work}: temporary memory", tenth, *memory, unit="B"),
    ]


CASES = {
    model.__name__: functools.partial(measure, model, *words)
    for model, *words in (
        (mixture, "3-component mixture", "1e6 points"),
        (hidden_markov, "4-state hidden Markov model", "1e5 steps"),
        (local_level, "local level", "1e5 steps"),
        (censored_weibull, "censored Weibull regression", "1e6 rows"),
        (sums_of_coins, "sums of 50 coins", "1e5 rows"),
        (capture_histories, "capture histories by `cumprod`", "1e4 animals on 20 occasions"),
        (selection, "sample selection", "1e5 rows"),
        (competing_risks, "censored competing risks", "1e5 rows"),
    )
}
