"""Claim counts, claim sizes, reinsurance and life contingencies."""

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import special, stats

from tests.textbook.case import likelihood


def layer_terms(y, alpha, scale):
    loss = stats.lomax(alpha, scale=scale)
    return np.select([y == 0, y == 8], [loss.logcdf(2), loss.logsf(10)], loss.logpdf(y + 2))


@likelihood(layer_terms, 1.6, 5.0, impossible=[[0.0, 1.0, 8.0, 9.0]])
def excess_of_loss_layer(key, alpha, scale):
    loss = scale * (random.pareto(key, alpha, (4,)) - 1)
    return jnp.clip(loss - 2.0, 0.0, 8.0)


def compound_terms(y, lam, mean):
    if y == 0:
        return -lam
    z = 2 * np.sqrt(lam * y / mean)
    return -lam - y / mean + 0.5 * np.log(lam / (mean * y)) + np.log(special.i1e(z)) + z


@likelihood(compound_terms, 1.8, 3.0, impossible=[-1.0])
def collective_risk_annual_total(key, lam, mean):
    k_count, k_size = random.split(key)
    claims = random.poisson(k_count, lam)
    add = lambda i, total: total + mean * random.exponential(random.fold_in(k_size, i))
    return lax.fori_loop(0, claims, add, 0.0)


def credibility_terms(y, a, exposure):
    n = y.sum()
    mixed = special.gammaln(a + n) - special.gammaln(a) + a * np.log(a) - (a + n) * np.log(a + exposure.sum())
    return mixed, y * np.log(exposure) - special.gammaln(y + 1)


@likelihood(credibility_terms, 1.5, np.array([0.8, 1.1, 1.3, 0.9]))
def claim_history_with_a_hidden_risk_level(key, a, exposure):
    k_risk, k_years = random.split(key)
    return random.poisson(k_years, exposure * random.gamma(k_risk, a) / a)


def bonus_malus_terms(y, lam):
    terms = []
    for before, after in zip(np.r_[2, y[:-1]], y):
        claims = np.arange(40)
        reached = np.where(claims == 0, max(before - 1, 0), np.minimum(before + 2 * claims, 5))
        terms.append(np.log(stats.poisson.pmf(claims, lam)[reached == after].sum()))
    return terms


@likelihood(bonus_malus_terms, 0.35, impossible=[[3, 2, 1, 0, 0, 0]])
def bonus_malus_classes(key, lam):
    def renew(level, claims):
        level = jnp.where(claims == 0, jnp.maximum(level - 1, 0), jnp.minimum(level + 2 * claims, 5))
        return level, level

    return lax.scan(renew, 2, random.poisson(key, lam, (6,)))[1]


def makeham_terms(y, a, b, c):
    survival = lambda t: np.exp(-a * t - b * np.exp(65 * c) * np.expm1(c * t) / c)
    return np.log(survival(y) - survival(y + 1))


@likelihood(makeham_terms, 0.004, 3e-5, 0.095, impossible=[-1])
def makeham_curtate_lifetime_at_65(key, a, b, c):
    k_accident, k_ageing = random.split(key)
    accident = random.exponential(k_accident) / a
    ageing = jnp.log1p(c * random.exponential(k_ageing) / (b * jnp.exp(65 * c))) / c
    return jnp.floor(jnp.minimum(accident, ageing)).astype(int)


def present_value_terms(y, mu, delta):
    return -20 * mu if y == 0 else np.log(mu / delta) + (mu / delta - 1) * np.log(y)


@likelihood(present_value_terms, 0.04, 0.05, impossible=[0.1, 1.2])
def present_value_of_a_term_assurance(key, mu, delta):
    death = random.exponential(key) / mu
    return jnp.exp(-delta * death) * (death <= 20)


def mack_terms(y, factors, sigma):
    return stats.gamma.logpdf(y[0], 25, scale=40), stats.norm.logpdf(
        y[1:], factors * y[:-1], sigma * np.sqrt(y[:-1])
    )


@likelihood(mack_terms, np.array([1.9, 1.3, 1.1, 1.03]), 1.5)
def mack_chain_ladder_row(key, factors, sigma):
    first, *later = random.split(key, 5)
    paid = [40 * random.gamma(first, 25.0)]
    for j, k in enumerate(later):
        paid.append(factors[j] * paid[-1] + sigma * jnp.sqrt(paid[-1]) * random.normal(k))
    return jnp.array(paid)


def spliced_terms(y, w, mean, xi, beta):
    body = np.log1p(-w) + stats.truncexpon.logpdf(y, 10 / mean, scale=mean)
    return np.where(y <= 10, body, np.log(w) + stats.genpareto.logpdf(y, xi, 10, beta))


@likelihood(spliced_terms, 0.25, 4.0, 0.4, 6.0)
def spliced_fire_losses(key, w, mean, xi, beta):
    k_large, k_size = random.split(key)
    u = random.uniform(k_size, (4,))
    attritional = -mean * jnp.log(1 - u * (1 - jnp.exp(-10 / mean)))
    large = 10 + beta / xi * ((1 - u) ** -xi - 1)
    return jnp.where(random.bernoulli(k_large, w, (4,)), large, attritional)


def largest_claim_terms(y, lam, alpha):
    return -lam if y == 0 else np.log(lam) + stats.pareto.logpdf(y, alpha) - lam * y**-alpha


@likelihood(largest_claim_terms, 2.0, 1.8, impossible=[0.5])
def largest_catastrophe_of_the_year(key, lam, alpha):
    k_count, k_size = random.split(key)
    happened = jnp.arange(40) < random.poisson(k_count, lam)
    return jnp.max(jnp.where(happened, random.pareto(k_size, alpha, (40,)), 0.0))


def clayton_terms(y, theta, means):
    u = np.exp(-y / means)
    copula = np.log1p(theta) - (1 + theta) * np.log(u).sum() - (2 + 1 / theta) * np.log(np.sum(u**-theta) - 1)
    return copula, stats.expon.logpdf(y, scale=means)


@likelihood(clayton_terms, 1.3, np.array([10.0, 2.5]))
def loss_and_expense_by_clayton_frailty(key, theta, means):
    k_frailty, k_pair = random.split(key)
    u = (1 + random.exponential(k_pair, (2,)) / random.gamma(k_frailty, 1 / theta)) ** (-1 / theta)
    return -means * jnp.log(u)


def individual_risk_terms(y, q):
    pmf = np.ones(1)
    for benefit, chance in zip([1, 2, 2, 3, 5], q):
        pmf = np.convolve(pmf, np.r_[1 - chance, np.zeros(benefit - 1), chance])
    return np.log(pmf[y]) if 0 <= y < len(pmf) else -np.inf


@likelihood(individual_risk_terms, np.array([0.3, 0.2, 0.25, 0.15, 0.1]), impossible=[14])
def group_life_benefits_paid(key, q):
    return jnp.dot(jnp.array([1, 2, 2, 3, 5]), random.bernoulli(key, q))


def common_shock_terms(y, own, shared):
    k = np.arange(min(y) + 1)
    pmf = stats.poisson.pmf
    return np.log(np.sum(pmf(k, shared) * pmf(y[0] - k, own[0]) * pmf(y[1] - k, own[1])))


@likelihood(common_shock_terms, np.array([2.0, 3.5]), 1.2)
def motor_and_home_claims_with_storms(key, own, shared):
    k_motor, k_home, k_storm = random.split(key, 3)
    storms = random.poisson(k_storm, shared)
    return random.poisson(k_motor, own[0]) + storms, random.poisson(k_home, own[1]) + storms
