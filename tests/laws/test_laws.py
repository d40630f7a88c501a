"""The laws at extreme parameters and far in their tails, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import nn, random

import ppl
from tests.inversion.oracles import assert_close, run

log, lgamma = mp.log, mp.loggamma


def log_beta(a, b):
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def student(x, df):
    return -(df + 1) / 2 * mp.log1p(x**2 / df) - log(df) / 2 - log_beta(df / 2, 0.5)


def truncated(x, low, high):
    return log(mp.npdf(x) / (mp.ncdf(-low) - mp.ncdf(-high) if low > 0 else mp.ncdf(high) - mp.ncdf(low)))


def binomial(x, n, p):
    return log(mp.binomial(n, x)) + x * log(p) + (n - x) * mp.log1p(-p)


def poisson(x, rate):
    return x * log(rate) - rate - lgamma(x + 1)


def gamma(x, a):
    return (a - 1) * log(x) - x - lgamma(a)


def typed(sampler):
    return lambda key, *p: sampler(key, *p, dtype=p[0].dtype)


INF = np.inf
# name: (program, log density, rows of the sample and the parameters)
TAILS = {
    "t": (
        typed(random.t),
        student,
        [(1e30, 0.5), (2, 1e-3), (2, 17), (2, 70), (2, 1e3), (2, 3e4), (2, 1e12)],
    ),
    "beta": (
        typed(random.beta),
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b),
        [
            (1e-30, 1e-3, 1e-3),
            (1 - 2**-22, 3, 0.5),
            (1e-6, 2, 1e6),
            (0.1, 7, 40),
            (0.3, 9, 12),
            (1e-3, 9, 9e3),
        ],
    ),
    "f": (
        typed(random.f),
        lambda x, m, n: (
            (m / 2 - 1) * log(x)
            + m / 2 * log(m / n)
            - (m + n) / 2 * mp.log1p(m * x / n)
            - log_beta(m / 2, n / 2)
        ),
        [(1e-30, 3, 5), (1e30, 3, 5), (1.5, 4, 1e9)],
    ),
    "gamma": (typed(random.gamma), gamma, [(1e-30, 1e-3), (1e30, 2), (30, 25)]),
    "wald": (
        typed(random.wald),
        lambda x, m: -log(2 * mp.pi * x**3) / 2 - (x / m - 1) ** 2 / (2 * x),
        [(1e-6, 1), (1e25, 1), (3, 1e9)],
    ),
    "truncated_normal": (
        typed(random.truncated_normal),
        truncated,
        [
            (0, -1e-9, 2e-9),
            (1e-6, 0, 2e-6),
            (5.5, 5, 6),
            (11, 10.5, INF),
            (21, 20.5, 22),
            (-41, -INF, -40),
            (0, -INF, INF),
        ],
    ),
    "binomial": (
        typed(random.binomial),
        binomial,
        [(3, 1e6, 1e-6), (0, 1e6, 1e-12), (9, 9, 1 - 2**-22), (6, 35, 0.2)],
    ),
    "binomial of a logit": (
        lambda k, n, t: typed(random.binomial)(k, n, nn.sigmoid(t)),
        lambda x, n, t: binomial(x, n, mp.sigmoid(t)),
        [(3, 5, 60), (3, 5, -200)],
    ),
    "bernoulli of a logit": (
        lambda k, t: random.bernoulli(k, nn.sigmoid(t)),
        lambda x, t: -mp.log1p(mp.exp(t - 2 * x * t)),
        [(0, 60), (1, -2000), (1, 3)],
    ),
    "geometric": (random.geometric, lambda x, p: log(p) + (x - 1) * mp.log1p(-p), [(1e6, 1e-12), (9, 0.99)]),
    "poisson": (random.poisson, poisson, [(0, 1e-30), (300, 1e-30), (2, 1e30)]),
    "poisson of a log": (
        lambda k, t: random.poisson(k, jnp.exp(t)),
        lambda x, t: poisson(x, mp.exp(t)),
        [(2, -900)],
    ),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails(name):
    f, exact, rows = TAILS[name]
    single = np.float32(rows).T
    found = run(
        lambda *both: [jax.vmap(ppl.log_prob(f))(*columns) for columns in both], single.astype(float), single
    )
    with mp.workdps(60):
        expected = np.array([float(exact(*map(mp.mpf, row))) for row in single.T.tolist()])
    assert found[1].dtype == np.float32
    assert_close(found[0], expected, 1e-13)
    assert_close(found[1], expected, 2e-5)


# name: (program, sample, parameter, log density, its gradient in the parameter)
EDGES = {
    "gamma at zero": (lambda k, a: random.gamma(k, 1.0) / a, 0.0, 2.0, np.log(2), 0.5),
    "beta at one": (lambda k, a: random.beta(k, a, 1.0), 1.0, 2.0, np.log(2), 0.5),
    "poisson with no rate": (random.poisson, 0, 0.0, 0.0, -1.0),
    "a count with no rate": (random.poisson, 2, 0.0, -INF, 0.0),
    "certain success": (lambda k, p: random.binomial(k, 3, p), 3, 1.0, 0.0, 3.0),
    "certain failure": (random.bernoulli, 1, 0.0, -INF, 0.0),
    "first trial": (random.geometric, 1, 1.0, 0.0, 1.0),
    "half-normal": (
        lambda k, a: random.truncated_normal(k, a, INF),
        0.0,
        0.0,
        np.log(2 / np.pi) / 2,
        np.sqrt(2 / np.pi),
    ),
    "a label of weight zero": (
        lambda k, p: random.categorical(k, jnp.log(p)),
        0,
        np.array([1.0, 0, 3]),
        np.log(0.25),
        np.array([3, -1, -1]) / 4,
    ),
    "an item of weight zero": (
        lambda k, p: random.choice(k, 3, p=p),
        0,
        np.array([1.0, 0, 3]),
        np.log(0.25),
        np.array([3, -1, -1]) / 4,
    ),
    "a category of weight zero": (
        lambda k, p: random.multinomial(k, 1, p),
        np.array([1, 0, 0]),
        np.array([1.0, 0, 3]),
        np.log(0.25),
        np.array([3, -1, -1]) / 4,
    ),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges_of_the_parameter_space(name):
    f, sample, parameter, *expected = EDGES[name]
    assert_close(run(jax.value_and_grad(ppl.log_prob(f), 1), sample, parameter), tuple(expected))
