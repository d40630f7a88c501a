"""Waiting lines, teletraffic and stock control."""

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import special, stats

from tests.textbook.case import likelihood


def lindley_terms(y, lam, mu):
    before = np.r_[0.0, y[:-1]]
    jump = y - before
    busy = np.log(lam * mu / (lam + mu)) + np.where(jump > 0, -mu * jump, lam * jump)
    return np.where(y == 0, np.log(mu / (lam + mu)) - lam * before, busy)


@likelihood(lindley_terms, 0.8, 1.1, impossible=[[0.0, 1.0, -0.5, 0.0, 1.0]])
def lindley_waiting_times(key, lam, mu):
    k_gap, k_service = random.split(key)
    gaps = random.exponential(k_gap, (5,)) / lam
    services = random.exponential(k_service, (5,)) / mu

    def customer(wait, net):
        wait = jnp.maximum(wait + net, 0.0)
        return wait, wait

    return lax.scan(customer, 0.0, services - gaps)[1]


@likelihood(lambda y, lam, mu: stats.geom.logpmf(y + 1, mu / (lam + mu)), 2.0, 1.3, impossible=[-1])
def arrivals_during_one_service(key, lam, mu):
    k_service, k_arrivals = random.split(key)
    return random.poisson(k_arrivals, lam * random.exponential(k_service) / mu)


@likelihood(lambda y, lam, mu: stats.expon.logpdf(y, scale=1 / (mu - lam)), 0.7, 1.0, impossible=[-0.1])
def sojourn_time_at_a_single_server(key, lam, mu):
    k_line, k_work = random.split(key)
    found = random.geometric(k_line, 1 - lam / mu) - 1
    return random.gamma(k_work, found + 1.0) / mu


def busy_period_terms(y, lam, mu):
    p = lam / (lam + mu)
    paths = special.gammaln(2 * y - 1) - special.gammaln(y) - special.gammaln(y + 1)
    return paths + (y - 1) * np.log(p) + y * np.log1p(-p) if y >= 1 else -np.inf


@likelihood(busy_period_terms, 0.5, 1.0, impossible=[0])
def customers_served_in_a_busy_period(key, lam, mu):
    def event(state):
        k, present, served = state
        k, sub = random.split(k)
        arrival = random.bernoulli(sub, lam / (lam + mu))
        return k, present + jnp.where(arrival, 1, -1), served + jnp.where(arrival, 0, 1)

    return lax.while_loop(lambda state: state[1] > 0, event, (key, 1, 0))[2]


@likelihood(lambda y, lam: stats.poisson.logpmf(y, 2 * lam), 3.2, impossible=[-1])
def calls_in_two_minutes(key, lam):
    arrivals = jnp.cumsum(random.exponential(key, (60,)) / lam)
    return jnp.sum(arrivals <= 2.0)


def impatience_terms(y, mu, theta):
    wait, abandoned = y
    offered, patience = stats.gamma(3, scale=1 / mu), stats.expon(scale=1 / theta)
    ended, outlasted = (patience, offered) if abandoned else (offered, patience)
    return ended.logpdf(wait) + outlasted.logsf(wait)


@likelihood(impatience_terms, 1.5, 0.4)
def impatient_caller_third_in_line(key, mu, theta):
    k_ahead, k_patience = random.split(key)
    offered = random.exponential(k_ahead, (3,)).sum() / mu
    patience = random.exponential(k_patience) / theta
    return jnp.minimum(offered, patience), patience < offered


def fork_join_terms(y, rates):
    done = -np.expm1(-rates * y)
    return np.log(done).sum() + np.log(np.sum(rates * (1 - done) / done))


@likelihood(fork_join_terms, np.array([1.0, 1.6, 0.7, 2.2]), impossible=[-1.0])
def fork_join_response_time(key, rates):
    return jnp.max(random.exponential(key, rates.shape) / rates)


def coxian_terms(y, first, second, p):
    both = first * second / (second - first) * (np.exp(-first * y) - np.exp(-second * y))
    return np.log((1 - p) * first * np.exp(-first * y) + p * both)


@likelihood(coxian_terms, 2.0, 0.6, 0.35)
def coxian_service_with_rework(key, first, second, p):
    k1, k2, k3 = random.split(key, 3)
    time = random.exponential(k1) / first
    return lax.cond(random.bernoulli(k2, p), lambda: time + random.exponential(k3) / second, lambda: time)


def infinite_server_terms(y, lam, stay):
    terms = []
    for before, after in zip(np.r_[4, y[:-1]], y):
        kept = np.arange(before + 1)
        terms.append(np.log(stats.binom.pmf(kept, before, stay) @ stats.poisson.pmf(after - kept, lam)))
    return terms


@likelihood(infinite_server_terms, 2.0, 0.6)
def occupied_beds_at_midnight(key, lam, stay):
    def night(beds, k):
        k_stay, k_admit = random.split(k)
        beds = random.binomial(k_stay, beds, stay).astype(int) + random.poisson(k_admit, lam)
        return beds, beds

    return lax.scan(night, 4, random.split(key, 6))[1]


def modulated_terms(y, rates, flip):
    moves = np.array([[1 - flip[0], flip[0]], [flip[1], 1 - flip[1]]])
    forward = np.array([1.0, 0.0])
    for count in y:
        forward = forward @ moves * stats.poisson.pmf(count, rates)
    return np.log(forward.sum())


@likelihood(modulated_terms, np.array([1.0, 7.0]), np.array([0.25, 0.4]))
def markov_modulated_packet_counts(key, rates, flip):
    rates, flip = jnp.asarray(rates), jnp.asarray(flip)

    def slot(state, k):
        k_flip, k_count = random.split(k)
        state = jnp.where(random.bernoulli(k_flip, flip[state]), 1 - state, state)
        return state, random.poisson(k_count, rates[state])

    return lax.scan(slot, 0, random.split(key, 8))[1]


@likelihood(lambda y, p: stats.geom.logpmf(y, 6 * p * (1 - p) ** 5), 0.2, impossible=[0])
def aloha_slots_until_a_clear_transmission(key, p):
    def wasted(slot):
        return random.bernoulli(random.fold_in(key, slot), p, (6,)).sum() != 1

    return lax.while_loop(wasted, lambda slot: slot + 1, 1)


def newsvendor_terms(y, demand):
    return np.where(y == 12, stats.poisson.logsf(11, demand), stats.poisson.logpmf(y, demand))


@likelihood(newsvendor_terms, np.array([8.0, 10.0, 11.0, 14.0]), impossible=[[5, 12, 13, 12]])
def newsvendor_sales_with_stockouts(key, demand):
    return jnp.minimum(random.poisson(key, demand), 12)
