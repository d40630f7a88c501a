"""Models of transmission, surveillance and epidemiological studies."""

import jax.numpy as jnp
import numpy as np
from jax import lax, random
from scipy import special, stats

from tests.textbook.case import likelihood

SERIAL_INTERVAL = np.array([0.2, 0.5, 0.3])
AGES = np.array([2.0, 5.0, 10.0, 20.0, 35.0, 60.0])


def reed_frost_terms(y, p):
    susceptible = 15 - np.r_[0, np.cumsum(y)[:-1]]
    return stats.binom.logpmf(y, susceptible, 1 - (1 - p) ** np.r_[1, y[:-1]])


@likelihood(reed_frost_terms, 0.13, impossible=[[2, 0, 1, 0, 0]])
def reed_frost_chain(key, p):
    def generation(state, k):
        susceptible, infective = state
        new = random.binomial(k, susceptible, 1 - (1 - p) ** infective)
        return (susceptible - new, new), new

    return lax.scan(generation, (15.0, 1.0), random.split(key, 5))[1]


@likelihood(lambda y, r: stats.poisson.logpmf(y - 1, r * y) - np.log(y), 0.6, impossible=[0])
def size_of_a_stuttering_outbreak(key, r):
    def spread(state):
        k, active, total = state
        k, sub = random.split(k)
        new = random.poisson(sub, r * active)
        return k, new, total + new

    return lax.while_loop(lambda state: state[1] > 0, spread, (key, 1, 1))[2]


@likelihood(lambda y, r, k: stats.nbinom.logpmf(y, k, k / (k + r)), 2.5, 0.4)
def superspreading_secondary_cases(key, r, dispersion):
    k_nu, k_z = random.split(key)
    infectiousness = random.gamma(k_nu, dispersion, (8,)) * r / dispersion
    return random.poisson(k_z, infectiousness)


def renewal_terms(y, r):
    history = np.r_[3, 4, 6, y]
    return stats.poisson.logpmf(y, r * np.convolve(history, SERIAL_INTERVAL, "valid")[:-1])


@likelihood(renewal_terms, np.array([1.8, 1.6, 1.3, 1.1, 0.9, 0.8]))
def renewal_equation_incidence(key, r):
    def day(recent, inputs):
        k, r_t = inputs
        cases = random.poisson(k, r_t * jnp.dot(SERIAL_INTERVAL, recent))
        return jnp.roll(recent, 1).at[0].set(cases), cases

    return lax.scan(day, jnp.array([6, 4, 3]), (random.split(key, 6), r))[1]


def serosurvey_terms(y, force, sensitivity, specificity):
    naive = np.exp(-force * AGES)
    return stats.bernoulli.logpmf(y, (1 - naive) * sensitivity + naive * (1 - specificity))


@likelihood(serosurvey_terms, 0.06, 0.9, 0.96)
def catalytic_serosurvey(key, force, sensitivity, specificity):
    k_age, k_assay = random.split(key)
    infected = random.exponential(k_age, AGES.shape) / force < AGES
    return random.bernoulli(k_assay, jnp.where(infected, sensitivity, 1 - specificity))


def dorfman_terms(y, p):
    return np.where((y - 6) % 5 == 0, stats.binom.logpmf((y - 6) // 5, 6, 1 - (1 - p) ** 5), -np.inf)


@likelihood(dorfman_terms, 0.08, impossible=[5, 8, 41])
def dorfman_pooled_tests_used(key, prevalence):
    infected = random.bernoulli(key, prevalence, (6, 5))
    return 6 + 5 * jnp.any(infected, axis=1).sum()


def onset_terms(y, mu, sigma):
    incubation = stats.lognorm(sigma, scale=np.exp(mu))
    return np.log(incubation.cdf(y) - incubation.cdf(y - 3)) - np.log(3)


@likelihood(onset_terms, 1.6, 0.45, impossible=[-0.5])
def onset_after_a_three_day_visit(key, mu, sigma):
    k_exposure, k_incubation = random.split(key)
    exposure = random.uniform(k_exposure, minval=0.0, maxval=3.0)
    return exposure + jnp.exp(mu) * random.lognormal(k_incubation, sigma)


def gillespie_terms(y, beta, gamma):
    s, i, before, terms = 30, 5, 0.0, []
    for time, infection in zip(*y):
        up, down = beta * s * i / 35, gamma * i
        terms.append(np.log(up if infection else down) - (up + down) * (time - before))
        s, i, before = s - int(infection), i + (1 if infection else -1), time
    return terms


@likelihood(gillespie_terms, 1.4, 0.6)
def gillespie_sir_first_events(key, beta, gamma):
    def event(state, k):
        s, i, t = state
        k_wait, k_kind = random.split(k)
        up, down = beta * s * i / 35, gamma * i
        t = t + random.exponential(k_wait) / (up + down)
        infection = random.uniform(k_kind) * (up + down) < up
        return (s - infection, i + 2 * infection - 1, t), (t, infection)

    return lax.scan(event, (30, 5, 0.0), random.split(key, 5))[1]


@likelihood(lambda y, dose, r: stats.bernoulli.logpmf(y, -np.expm1(-r * dose)), np.array([5, 30, 90.0]), 0.02)
def single_hit_dose_response(key, dose, r):
    k_ingest, k_survive = random.split(key)
    organisms = random.poisson(k_ingest, dose)
    return random.binomial(k_survive, organisms, r) >= 1


def household_terms(y, community, within):
    def final_size(j, n):
        if j == n:
            return 1 - sum(final_size(i, n) for i in range(n))
        return special.comb(n, j) * final_size(j, j) * ((1 - community) * (1 - within) ** j) ** (n - j)

    return np.log(final_size(int(y), 3)) if 0 <= y <= 3 else -np.inf


@likelihood(household_terms, 0.25, 0.3, impossible=[4])
def longini_koopman_household_final_size(key, community, within):
    k_out, k_in = random.split(key)
    ill = random.bernoulli(k_out, community, (3,))
    contact = random.bernoulli(k_in, within, (3, 3))
    for _ in range(2):
        ill = ill | (contact & ill[:, None]).any(axis=0)
    return ill.sum()


def vaccine_trial_terms(y, hazard, efficacy):
    rate = hazard * np.where(y["vaccinated"], 1 - efficacy, 1)
    return np.log(0.5) + y["case"] * np.log(rate) - rate * y["follow_up"]


@likelihood(vaccine_trial_terms, 0.9, 0.7)
def leaky_vaccine_trial(key, hazard, efficacy):
    k_arm, k_time = random.split(key)
    vaccinated = random.bernoulli(k_arm, 0.5, (6,))
    time = random.exponential(k_time, (6,)) / (hazard * (1 - efficacy * vaccinated))
    return {"vaccinated": vaccinated, "case": time <= 1.5, "follow_up": jnp.minimum(time, 1.5)}


def two_stage_terms(y, sigma, gamma):
    return np.log(sigma * gamma / (gamma - sigma) * (np.exp(-sigma * y) - np.exp(-gamma * y)))


@likelihood(two_stage_terms, 0.3, 0.5, impossible=[-1.0])
def seir_time_from_infection_to_recovery(key, sigma, gamma):
    latent, infectious = random.exponential(key, (2,))
    return latent / sigma + infectious / gamma


@likelihood(
    lambda y, lam, w: stats.poisson.logpmf(y, lam * special.softmax(w)), 14.0, np.array([1.0, 0.6, -0.2, -1])
)
def notifications_by_reporting_delay(key, lam, logits):
    k_cases, k_delay = random.split(key)
    cases = random.poisson(k_cases, lam)
    return random.multinomial(k_delay, cases, jnp.exp(logits) / jnp.exp(logits).sum())
