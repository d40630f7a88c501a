"""Life tests, system lifetimes, degradation and repair."""

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import special, stats

from tests.textbook.case import likelihood


def type_two_terms(y, shape, scale):
    life = stats.weibull_min(shape, scale=scale)
    return np.log(special.perm(10, 4)), life.logpdf(y), 6 * life.logsf(y[-1])


@likelihood(type_two_terms, 1.7, 900.0, impossible=[[100.0, 300.0, 200.0, 400.0]])
def life_test_stopped_at_the_fourth_failure(key, shape, scale):
    return jnp.sort(random.weibull_min(key, scale, shape, (10,)))[:4]


def voting_terms(y, rate):
    alive = np.exp(-rate * y)
    return np.log(6 * rate * alive**2 * (1 - alive))


@likelihood(voting_terms, 0.02, impossible=[-3.0])
def triple_modular_redundancy(key, rate):
    return jnp.median(random.exponential(key, (3,)) / rate)


def series_parallel_terms(y, rates):
    a, b, c = np.exp(-rates * y)
    return np.log(c * (rates[0] * a * (1 - b) + rates[1] * b * (1 - a) + rates[2] * (a + b - a * b)))


@likelihood(series_parallel_terms, np.array([0.5, 0.8, 0.2]))
def two_pumps_feeding_one_valve(key, rates):
    pump_a, pump_b, valve = -jnp.log(random.uniform(key, (3,))) / rates
    return jnp.minimum(jnp.maximum(pump_a, pump_b), valve)


def failure_mode_terms(y, shapes, scales):
    time, mode = y
    cumulative = (time / scales) ** shapes
    return np.log(shapes * cumulative / time)[mode] - cumulative.sum()


@likelihood(failure_mode_terms, np.array([0.8, 1.5, 3.2]), np.array([20.0, 12.0, 9.0]), impossible=[(2.0, 3)])
def competing_failure_modes(key, shapes, scales):
    latent = scales * random.exponential(key, (3,)) ** (1 / shapes)
    return latent.min(), latent.argmin()


@likelihood(lambda y, mttf: stats.gamma.logpdf(y, 4, scale=mttf), 120.0, impossible=[-1.0])
def cold_standby_with_three_spares(key, mttf):
    return jnp.sum(mttf * random.exponential(key, (4,)))


def crow_amsaa_terms(y, lam, beta):
    return np.log(lam * beta * y ** (beta - 1)), -lam * y[-1] ** beta


@likelihood(crow_amsaa_terms, 0.4, 0.7, impossible=[[1.0, 2.0, 5.0, 4.0, 8.0, 9.0]])
def crow_amsaa_failure_times(key, lam, beta):
    return (jnp.cumsum(random.exponential(key, (6,))) / lam) ** (1 / beta)


@likelihood(lambda y, alpha, beta: stats.fatiguelife.logpdf(y, alpha, scale=beta), 0.5, 130.0)
def birnbaum_saunders_fatigue_life(key, alpha, beta):
    w = alpha * random.normal(key, (3,)) / 2
    return beta * (w + jnp.sqrt(w**2 + 1)) ** 2


def wear_terms(y, shape_rate, scale):
    below = lambda n: special.gammainc(shape_rate * n, 5 / scale) if n else 1.0
    return np.log(below(y - 1) - below(y)) if y >= 1 else -np.inf


@likelihood(wear_terms, 1.5, 0.6, impossible=[0])
def inspections_until_wear_exceeds_the_limit(key, shape_rate, scale):
    def inspect(state):
        n, wear = state
        return n + 1, wear + scale * random.gamma(random.fold_in(key, n), shape_rate)

    return lax.while_loop(lambda state: state[1] <= 5.0, inspect, (0, 0.0))[0]


def interference_terms(y, strength, load):
    return stats.binom.logpmf(y, 20, stats.norm.cdf((load[0] - strength[0]) / np.hypot(load[1], strength[1])))


@likelihood(interference_terms, np.array([50.0, 5.0]), np.array([42.0, 7.0]), impossible=[21])
def stress_strength_failures(key, strength, load):
    k_strength, k_load = random.split(key)
    capacity = strength[0] + strength[1] * random.normal(k_strength, (20,))
    stress = load[0] + load[1] * random.normal(k_load, (20,))
    return jnp.count_nonzero(stress > capacity)


def step_stress_terms(y, low, high):
    return np.where(y < 10, -np.log(low) - y / low, -np.log(high) - 10 / low - (y - 10) / high)


@likelihood(step_stress_terms, 25.0, 6.0)
def step_stress_accelerated_test(key, mean_low, mean_high):
    life = mean_low * random.exponential(key, (5,))
    return jnp.where(life < 10, life, 10 + (life - 10) * mean_high / mean_low)


def load_sharing_terms(y, rate, surge):
    first, last = min(y), max(y)
    return np.log(rate) - 2 * rate * first + stats.expon.logpdf(last - first, scale=1 / (rate * surge))


@likelihood(load_sharing_terms, 0.3, 2.4)
def freund_load_sharing_pair(key, rate, surge):
    k_both, k_alone = random.split(key)
    lives = random.exponential(k_both, (2,)) / rate
    first = lives.min()
    remainder = random.exponential(k_alone) / (rate * surge)
    return jnp.where(lives == first, lives, first + remainder)


def readout_terms(y, mu, sigma):
    cdf = stats.lognorm.cdf([0, 168, 500, 1000, np.inf], sigma, scale=np.exp(mu))
    return stats.multinomial.logpmf(y, 30, np.diff(cdf))


@likelihood(readout_terms, 6.3, 1.1, impossible=[[10, 10, 10, 10]])
def failures_between_readouts(key, mu, sigma):
    hours = jnp.exp(mu + sigma * random.normal(key, (30,)))
    return jnp.bincount(jnp.digitize(hours, jnp.array([168.0, 500.0, 1000.0])), length=4)


def degradation_terms(y, drift, spread, sigma):
    t = np.arange(1, 6)
    cov = spread**2 * np.outer(t, t) + sigma**2 * np.minimum.outer(t, t)
    return stats.multivariate_normal.logpdf(y, drift * t, cov)


@likelihood(degradation_terms, 0.8, 0.2, 0.3)
def wiener_degradation_with_random_drift(key, drift, spread, sigma):
    k_unit, k_path = random.split(key)
    slope = drift + spread * random.normal(k_unit)
    return slope * jnp.arange(1, 6) + sigma * random.normal(k_path, (5,)).cumsum()
