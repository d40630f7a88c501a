"""Laplace's method, against the same formula with a dense Hessian."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.scipy.stats import norm, poisson
from scipy import optimize

import ppl
from tests.density.scoring import keyed

RNG = np.random.default_rng(0)
ROWS, COLUMNS, X = RNG.integers(0, 12, 60), RNG.integers(0, 5, 60), RNG.normal(size=60)
KERNEL = np.exp(-(np.subtract.outer(X[:20], X[:20]) ** 2)) + 0.01 * np.eye(20)

by_laplace = functools.partial(ppl.log_prob, integrate="laplace")


def dense(log_joint, size):
    """The approximation, as a function of the parameter."""
    both, hessian = (
        jax.jit(jax.value_and_grad(lambda u, a: -log_joint(u, a))),
        jax.jit(jax.hessian(log_joint)),
    )

    def at(a):
        u = optimize.minimize(both, np.zeros(size), (a,), jac=True).x
        for _ in range(3):
            u = u + np.linalg.solve(hessian(u, a), both(u, a)[1])
        return size * np.log(2 * np.pi) / 2 - both(u, a)[0] - np.linalg.slogdet(-hessian(u, a))[1] / 2

    return at


def second_order(shocks):
    step = lambda state, shock: ((new := 0.5 * state[0] + 0.2 * state[1] + shock, state[0]), new)
    return lax.scan(step, (jnp.zeros(shocks.shape[1:]),) * 2, shocks)[1]


# The shapes of some standard normals, the log rates of counts as a function of those, and traced arguments.
RATES = {
    "crossed": (
        [(12,), (5,)],
        lambda a, u, v, rows, columns: a * u[rows] + 0.5 * v[columns],
        (ROWS, COLUMNS),
    ),
    "slopes": ([(12, 2)], lambda a, u: a * u[ROWS, 0] + 0.4 * u[ROWS, 1] * X, ()),
    "traced slopes": ([(12, 2)], lambda a, u, rows: a * u[rows, 0] + 0.4 * u[rows, 1] * X, (ROWS,)),
    "two lags": ([(30,)], lambda a, u: second_order(a * u), ()),
    "nested": ([(12,), (3,)], lambda a, u, v: a * u[ROWS] + 0.5 * v[ROWS // 4], ()),
    "a walk about a level": ([(30,), ()], lambda a, u, v: jnp.cumsum(0.3 * a * u) + v, ()),
    "a process and groups": (
        [(20,), (12,)],
        lambda a, u, v: jnp.linalg.cholesky(a * KERNEL) @ u + v[ROWS[:20]],
        (),
    ),
    "a panel": ([(12, 3)], lambda a, u: second_order(a * u), ()),
    "contests": ([(12,)], lambda a, u, home, away: a * (u[home] - u[away]), (ROWS, COLUMNS)),
    "neighbours": ([(31,)], lambda a, u: a * u[1:] + 0.3 * u[:-1], ()),
    "a drifting trend": ([(15,), (15,)], lambda a, u, v: jnp.cumsum(0.2 * a * u + jnp.cumsum(0.02 * v)), ()),
}


@pytest.mark.parametrize("name", RATES)
def test_value_and_slope(name):
    shapes, log_rate, args = RATES[name]
    sampler = keyed(
        lambda k, a, *args: random.poisson(
            next(k), jnp.exp(log_rate(a, *(random.normal(next(k), s) for s in shapes), *args))
        )
    )
    y, edges = (
        jax.jit(sampler)(random.key(1), 0.7, *args),
        np.cumsum([np.prod(shape, dtype=int) for shape in shapes]),
    )
    cut = lambda u: [part.reshape(shape) for part, shape in zip(jnp.split(u, edges[:-1]), shapes)]
    expected = dense(
        lambda u, a: poisson.logpmf(y, jnp.exp(log_rate(a, *cut(u), *args))).sum() + norm.logpdf(u).sum(),
        edges[-1],
    )
    value, slope = jax.jit(jax.value_and_grad(lambda a: by_laplace(sampler)(y, a, *args)))(0.7)
    np.testing.assert_allclose(value, expected(0.7), rtol=1e-10)
    np.testing.assert_allclose(slope, (expected(0.70001) - expected(0.69999)) / 2e-5, rtol=1e-6)


def volatility(key, a, steps=30):
    def step(state, key):
        first, second = random.split(key)
        state = 0.9 * state + a * random.normal(first)
        return state, jnp.exp(state / 2) * random.normal(second)

    return lax.scan(step, 0.0, random.split(key, steps))[1]


def test_a_series_in_float32_with_second_derivatives():
    y = np.asarray(volatility(random.key(0), 0.5), np.float32)
    shocks = lambda h, a: norm.logpdf(h, 0.9 * jnp.pad(h[:-1], (1, 0)), a)
    at = dense(lambda h, a: (norm.logpdf(y, 0, jnp.exp(h / 2)) + shocks(h, a)).sum(), 30)
    expected = [(at(a + 1e-3) - 2 * at(a) + at(a - 1e-3)) / 1e-6 for a in (0.25, 0.5)]
    with jax.enable_x64(False):
        found = jax.jit(jax.vmap(jax.hessian(lambda a: by_laplace(volatility)(y, a))))(jnp.array([0.25, 0.5]))
    np.testing.assert_allclose(found, expected, rtol=2e-3)


def test_a_long_series_takes_linear_memory():
    score = jax.jit(lambda y: by_laplace(volatility)(y, 0.3, len(y)))
    assert score.lower(np.ones(10**5)).compile().memory_analysis().temp_size_in_bytes < 100 * 8 * 10**5


def test_no_proper_mode_is_nan_and_no_support_is_minus_infinity():
    separated = keyed(lambda k: random.bernoulli(next(k), jax.nn.sigmoid(ppl.flat(next(k))), (3,)))
    values = jax.vmap(by_laplace(separated))(np.array([[1, 1, 1], [1, 0, 1], [1, 2, 1]]))
    assert np.isnan(values[0]) and values[2] == -np.inf
    assert values[1] == pytest.approx(np.log(4 / 27) + np.log(2 * np.pi / (2 / 3)) / 2)


def test_separate_groups_have_separate_terms():
    sampler = keyed(lambda k: random.poisson(next(k), jnp.exp(random.normal(next(k), (2, 1))), (2, 3)))
    y = np.array([[0, 1, 0], [7, 4, 9]])
    one = dense(lambda u, row: poisson.logpmf(row, jnp.exp(u)).sum() + norm.logpdf(u).sum(), 1)
    np.testing.assert_allclose(by_laplace(sampler, reduce=False)(y), [[one(row) / 3] * 3 for row in y])


def test_counts_and_large_dense_problems_are_refused():
    thinned = keyed(lambda k: random.binomial(next(k), random.poisson(next(k), 5.0).astype(float), 0.3, (3,)))
    with pytest.raises(ppl.NoDensityError, match=r'(?s)is a count.*integrate="quadrature"'):
        by_laplace(thinned)(np.ones(3))
    centred = keyed(
        lambda k: random.poisson(next(k), jnp.exp((u := random.normal(next(k), (5000,))) - u.mean()))
    )
    with pytest.raises(ppl.NoDensityError, match="dense Hessian for 5,000"):
        by_laplace(centred)(np.ones(5000))
