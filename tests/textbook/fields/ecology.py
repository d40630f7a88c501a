"""Models of animal abundance, survival, movement and population growth."""

import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random
from scipy import special, stats

from tests.textbook.case import likelihood

CANOPY = np.array([-1.2, -0.4, 0.1, 0.7, 1.5])


def occupancy_terms(y, beta, p):
    psi = special.expit(beta[0] + beta[1] * CANOPY)
    return np.log(psi * np.where(y, p, 1 - p).prod(1) + (1 - psi) * ~y.any(1))


@likelihood(occupancy_terms, np.array([0.3, 0.8]), 0.45)
def site_occupancy_histories(key, beta, p):
    k_state, k_visit = random.split(key)
    occupied = random.bernoulli(k_state, nn.sigmoid(beta[0] + beta[1] * CANOPY))
    return random.bernoulli(k_visit, occupied[:, None] * p, (5, 3))


def n_mixture_terms(y, lam, p):
    n = np.arange(150)
    return special.logsumexp(stats.poisson.logpmf(n, lam) + stats.binom.logpmf(y[:, None], n, p).sum(0))


@likelihood(n_mixture_terms, 7.0, 0.4, impossible=[[2, -1, 3]])
def n_mixture_point_counts(key, lam, p):
    k_n, k_y = random.split(key)
    abundance = random.poisson(k_n, lam)
    return random.binomial(k_y, abundance, p, shape=(3,))


def jolly_seber_terms(y, phi, p):
    last = np.flatnonzero(y)[-1] + 1 if y.any() else 0
    never_again = 1.0
    for _ in range(len(y) - last):
        never_again = 1 - phi + phi * (1 - p) * never_again
    return last * np.log(phi), np.log(np.where(y[:last], p, 1 - p)), np.log(never_again)


@likelihood(jolly_seber_terms, 0.8, 0.55)
def cormack_jolly_seber_history(key, phi, p):
    def year(alive, k):
        k_live, k_see = random.split(k)
        alive = alive & random.bernoulli(k_live, phi)
        return alive, alive & random.bernoulli(k_see, p)

    return lax.scan(year, jnp.array(True), random.split(key, 6))[1]


@likelihood(
    lambda y, p: (stats.binom.logpmf(y[0], 40, p), stats.hypergeom.logpmf(y[1], 40, y[0], 12)),
    0.3,
    impossible=[(3, 4)],
)
def petersen_mark_and_recapture(key, p):
    k_mark, k_net = random.split(key)
    marked = random.bernoulli(k_mark, p, (40,))
    netted = random.choice(k_net, 40, (12,), replace=False)
    return marked.sum(), marked[netted].sum()


@likelihood(lambda y, lam, p: stats.poisson.logpmf(y, lam * p * (1 - p) ** np.arange(3)), 45.0, 0.4)
def electrofishing_removal_passes(key, lam, p):
    keys = random.split(key, 4)
    left = random.poisson(keys[0], lam)
    catches = []
    for k in keys[1:]:
        caught = random.binomial(k, left, p)
        catches.append(caught)
        left = left - caught
    return jnp.stack(catches)


def ricker_terms(y, r, capacity, sigma):
    before = np.r_[20.0, y[:-1]]
    return stats.lognorm.logpdf(y, sigma, scale=before * np.exp(r * (1 - before / capacity)))


@likelihood(ricker_terms, 0.9, 100.0, 0.2)
def ricker_population_series(key, r, capacity, sigma):
    def generation(n, shock):
        n = n * jnp.exp(r * (1 - n / capacity) + shock)
        return n, n

    return lax.scan(generation, 20.0, sigma * random.normal(key, (10,)))[1]


def gompertz_terms(y, a, c, sigma, tau):
    lag = np.abs(np.subtract.outer(np.arange(6), np.arange(6)))
    cov = sigma**2 / (1 - c**2) * c**lag + tau**2 * np.eye(6)
    return stats.multivariate_normal.logpdf(np.log(y), np.full(6, a / (1 - c)), cov), -np.log(y)


@likelihood(gompertz_terms, 1.2, 0.65, 0.25, 0.15)
def gompertz_state_space_census(key, a, c, sigma, tau):
    k_process, k_count = random.split(key)
    e = sigma * random.normal(k_process, (6,))
    x = [a / (1 - c) + e[0] / jnp.sqrt(1 - c**2)]
    for t in range(1, 6):
        x.append(a + c * x[-1] + e[t])
    return jnp.exp(jnp.array(x) + tau * random.normal(k_count, (6,)))


@likelihood(lambda y, s: stats.truncnorm.logpdf(y, 0, 50 / s, scale=s), 22.0, impossible=[-1.0, 55.0])
def line_transect_first_sighting(key, sigma):
    def next_animal(state):
        k, k_where, k_seen = random.split(state[0], 3)
        distance = random.uniform(k_where, maxval=50.0)
        return k, distance, random.bernoulli(k_seen, jnp.exp(-(distance**2) / (2 * sigma**2)))

    return lax.while_loop(lambda state: ~state[2], next_animal, (key, 0.0, False))[1]


def track_terms(y, shape, scale, rho):
    moves = np.diff(y, axis=0, prepend=np.zeros((1, 2)))
    length = np.hypot(*moves.T)
    turn = np.diff(np.arctan2(moves[:, 1], moves[:, 0]), prepend=0.0)
    turning = (1 - rho**2) / (2 * np.pi * (1 + rho**2 - 2 * rho * np.cos(turn)))
    return stats.weibull_min.logpdf(length, shape, scale=scale) + np.log(turning / length)


@likelihood(track_terms, 1.8, 2.5, 0.6)
def correlated_random_walk_of_an_elk(key, shape, scale, rho):
    k_step, k_turn = random.split(key)
    length = random.weibull_min(k_step, scale, shape, (4,))
    heading = jnp.cumsum(-jnp.log(rho) * random.cauchy(k_turn, (4,)))
    moves = jnp.column_stack([length * jnp.cos(heading), length * jnp.sin(heading)])
    return moves.cumsum(axis=0)


def trawl_terms(y, p, mu, sigma):
    return np.where(y == 0, np.log1p(-p), np.log(p) + stats.lognorm.logpdf(y, sigma, scale=np.exp(mu)))


@likelihood(trawl_terms, 0.6, 2.0, 0.9, impossible=[[0.0, 1.0, -2.0, 3.0, 0.0]])
def delta_lognormal_trawl_catches(key, p, mu, sigma):
    k_hit, k_mass = random.split(key)
    return random.bernoulli(k_hit, p, (5,)) * jnp.exp(mu + sigma * random.normal(k_mass, (5,)))


@likelihood(lambda y, s: y * np.log(s) + (y < 21) * np.log1p(-s), 0.95, impossible=[22])
def mayfield_days_a_nest_survives(key, daily_survival):
    survives = random.uniform(key, (21,)) < daily_survival
    return jnp.cumprod(survives.astype(int)).sum()


@likelihood(lambda y, p, u: np.log(p / (np.pi * u)) - (p + 1) * np.log1p(y @ y / u), 1.7, 30.0)
def clark_seed_shadow(key, p, u):
    k_wind, k_fall = random.split(key)
    precision = random.gamma(k_wind, p) / u
    return random.normal(k_fall, (2,)) / jnp.sqrt(2 * precision)


def ewens_terms(y, theta):
    terms = []
    for i in range(1, len(y)):
        weight = theta if y[i] == y[:i].max() + 1 else np.sum(y[:i] == y[i])
        terms.append(np.log(weight / (theta + i)))
    return terms


@likelihood(ewens_terms, 2.2, impossible=[[0, 2, 1, 0, 0, 0, 0]])
def neutral_community_species_labels(key, theta):
    labels = jnp.zeros(7, int)
    for i in range(1, 7):
        k_new, k_parent = random.split(random.fold_in(key, i))
        novel = random.bernoulli(k_new, theta / (theta + i))
        parent = random.randint(k_parent, (), 0, i)
        labels = labels.at[i].set(jnp.where(novel, labels.max() + 1, labels[parent]))
    return labels
