"""Test theory, choice, memory and response times."""

import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random
from scipy import special, stats

from tests.textbook.case import likelihood


@likelihood(
    lambda y, theta, a, b: stats.bernoulli.logpmf(y, 0.25 + 0.75 * special.expit(a * (theta - b))),
    0.4,
    np.array([0.8, 1.2, 1.7, 1.0]),
    np.array([-1.0, 0.2, 0.7, 1.5]),
)
def three_parameter_items_known_or_guessed(key, theta, a, b):
    k_know, k_guess = random.split(key)
    knows = random.bernoulli(k_know, nn.sigmoid(a * (theta - b)))
    lucky = random.randint(k_guess, (4,), 0, 4) == 0
    return jnp.logical_or(knows, lucky)


def raw_score_terms(y, theta, b):
    easiness = np.exp(theta - b)
    return np.log(np.poly(-easiness)[y]) - np.log1p(easiness).sum() if 0 <= y <= len(b) else -np.inf


@likelihood(raw_score_terms, 0.3, np.linspace(-1.5, 2.0, 10), impossible=[11])
def rasch_raw_score(key, theta, b):
    return (theta + random.logistic(key, b.shape) > b).sum()


def graded_terms(y, theta, a, cuts):
    edges = np.r_[-np.inf, cuts, np.inf]
    return np.log(special.expit(a * (theta - edges[y])) - special.expit(a * (theta - edges[y + 1])))


@likelihood(
    graded_terms, 0.2, np.array([0.9, 1.4, 2.0]), np.array([-1.5, -0.4, 0.5, 1.6]), impossible=[[0, 5, 2]]
)
def graded_likert_responses(key, theta, a, cuts):
    feeling = theta + random.logistic(key, (3,)) / a
    return jnp.sum(feeling[:, None] > cuts, axis=1)


@likelihood(
    lambda y, lam, psi: stats.multivariate_normal.logpdf(y, cov=lam @ lam.T + np.diag(psi)),
    np.array([[0.8, 0.1], [0.7, 0.2], [0.6, -0.1], [0.2, 0.7], [0.1, 0.8]]),
    np.array([0.35, 0.45, 0.6, 0.5, 0.3]),
)
def two_factor_test_battery(key, loadings, unique):
    k_factor, k_error = random.split(key)
    factors = random.normal(k_factor, (3, 2))
    return factors @ loadings.T + jnp.sqrt(unique) * random.normal(k_error, (3, 5))


@likelihood(lambda y, mu, sigma, tau: stats.exponnorm.logpdf(y, tau / sigma, mu, sigma), 0.4, 0.05, 0.15)
def ex_gaussian_reaction_times(key, mu, sigma, tau):
    k_motor, k_decide = random.split(key)
    return mu + sigma * random.normal(k_motor, (6,)) + tau * random.exponential(k_decide, (6,))


def detection_terms(y, d, c):
    return (
        stats.binom.logpmf(y["hits"], 25, stats.norm.cdf(d / 2 - c)),
        stats.binom.logpmf(y["false_alarms"], 25, stats.norm.cdf(-d / 2 - c)),
    )


@likelihood(detection_terms, 1.4, 0.2, impossible=[{"hits": 26, "false_alarms": 3}])
def signal_detection_hits_and_false_alarms(key, d, c):
    evidence = random.normal(key, (50,)) + jnp.repeat(jnp.array([d / 2, -d / 2]), 25)
    yes = evidence > c
    return {"hits": yes[:25].sum(), "false_alarms": yes[25:].sum()}


def race_terms(y, drifts, bound, delay):
    choice, time = y
    finish = stats.invgauss(1 / (drifts * bound), loc=delay, scale=bound**2)
    return finish.logpdf(time)[choice] + finish.logsf(time)[1 - choice]


@likelihood(race_terms, np.array([2.5, 1.6]), 1.2, 0.25, impossible=[(0, 0.2)])
def racing_diffusion_choice_and_time(key, drifts, bound, delay):
    finish = bound**2 * random.wald(key, 1 / (bound * drifts), (2,))
    return jnp.argmin(finish), delay + jnp.min(finish)


@likelihood(
    lambda y, v: v[y] - np.log(np.cumsum(np.exp(v[y])[::-1])[::-1]),
    np.array([0.9, 0.3, -0.2, -0.8]),
    impossible=[[0, 1, 1, 3]],
)
def luce_ranking_of_four_options(key, value):
    return jnp.argsort(-(value + random.gumbel(key, (4,))))


Q_MATRIX = np.array([[1, 0], [0, 1], [1, 1], [1, 0], [1, 1]], bool)


def dina_terms(y, mastery, slip, guess):
    total = 0.0
    for skills in np.array([[0, 0], [0, 1], [1, 0], [1, 1]]):
        p = np.where((skills >= Q_MATRIX).all(1), 1 - slip, guess)
        total += stats.bernoulli.pmf(skills, mastery).prod() * np.where(y, p, 1 - p).prod()
    return np.log(total)


@likelihood(dina_terms, np.array([0.6, 0.45]), 0.1, 0.2)
def dina_cognitive_diagnosis(key, mastery, slip, guess):
    k_skill, k_item = random.split(key)
    skills = random.bernoulli(k_skill, mastery)
    able = jnp.all(skills | ~Q_MATRIX, axis=1)
    return random.bernoulli(k_item, (1 - slip) ** able * guess ** (1 - able))


def learning_terms(y, rate, beta):
    value, terms = np.zeros(2), []
    for arm, reward in zip(*y):
        terms += [special.log_softmax(beta * value)[arm], stats.bernoulli.logpmf(reward, [0.75, 0.3][arm])]
        value[arm] += rate * (float(reward) - value[arm])
    return terms


@likelihood(learning_terms, 0.3, 3.0)
def rescorla_wagner_bandit_session(key, rate, beta):
    def trial(value, k):
        k_arm, k_reward = random.split(k)
        arm = random.categorical(k_arm, beta * value)
        reward = random.bernoulli(k_reward, jnp.array([0.75, 0.3])[arm])
        return value.at[arm].add(rate * (reward - value[arm])), (arm, reward)

    return lax.scan(trial, jnp.zeros(2), random.split(key, 10))[1]


def colour_wheel_terms(y, memory, sd):
    wrapped = stats.norm.pdf(y + 360 * np.arange(-4, 5)[:, None], 320, sd).sum(0)
    return np.log(memory * wrapped + (1 - memory) / 360)


@likelihood(colour_wheel_terms, 0.7, 30.0, impossible=[[10.0, 300.0, 365.0, 320.0]])
def colour_wheel_recall_or_guess(key, memory, sd):
    k_stored, k_noise, k_guess = random.split(key, 3)
    recalled = (320 + sd * random.normal(k_noise, (4,))) % 360
    return jnp.where(random.uniform(k_stored, (4,)) < memory, recalled, 360 * random.uniform(k_guess, (4,)))


@likelihood(lambda y, a, b: stats.betabinom.logpmf(y, 20, a, b), 6.0, 3.0, impossible=[21])
def strong_true_score_number_correct(key, a, b):
    k_person, k_items = random.split(key)
    true_score = random.beta(k_person, a, b)
    return jnp.sum(random.uniform(k_items, (20,)) < true_score)
