"""Quadrature, against SciPy's integrals and closed forms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import integrate, special, stats

import ppl
from tests.density.integrate.programs import verdict
from tests.density.scoring import check, keyed

NORMAL, COUNTS = stats.norm, np.arange(300)
UTILITY, COVARIANCE = np.array([0.3, -0.4, 1.0, 0.0]), 0.4 + 0.6 * np.eye(4)
CUTS = np.array([-np.inf, -0.5, 0.6, np.inf])

by_quadrature = functools.partial(ppl.log_prob, integrate="quadrature")


def quad(f, low, high, points=None):
    return np.log(integrate.quad(f, low, high, epsabs=0, epsrel=1e-12, limit=500, points=points)[0])


def over_normal(f, points=None):
    return quad(lambda z: NORMAL.pdf(z) * np.prod(f(z)), -12, 12, points)


def nested_counts(y, a):
    grid = np.linspace(-8, 8, 241)
    weights, rates = NORMAL.pdf(grid) * (grid[1] - grid[0]), np.exp(a * grid[:, None] + 0.5 * grid)
    return [np.log(weights @ np.prod([stats.poisson.pmf(n, rates) @ weights for n in row], 0)) for row in y]


def jumps(k, a):
    count = random.poisson(next(k), a)
    return 0.2 * random.normal(next(k)) + 0.1 * count + 0.5 * jnp.sqrt(count) * random.normal(next(k))


def claims(k, a):
    count = random.poisson(next(k), a)
    return jnp.where(count > 0, random.gamma(next(k), 0.4 * jnp.maximum(count, 1) ** 2), 0.0)


def two_flags(k, a):
    shared = random.normal(next(k))
    return a * UTILITY[0] + shared > 0, a * UTILITY[1] + 0.4 * shared + 0.84**0.5 * random.normal(next(k)) > 0


def signs(y, a):
    return over_normal(
        lambda z: NORMAL.cdf((2 * np.array(y) - 1) * (a * UTILITY[: len(y)] + 0.4**0.5 * z) / 0.6**0.5)
    )


def cells(y, a):
    below = lambda cut, z: NORMAL.cdf((cut - a * UTILITY[:2] - 0.4**0.5 * z) / 0.6**0.5)
    return over_normal(lambda z: below(CUTS[y + 1], z) - below(CUTS[y], z))


CASES = {
    "a moving edge": (
        lambda k, a: random.uniform(next(k)) + a * random.uniform(next(k)),
        lambda y, a: stats.trapezoid.logpdf(y, a / (1 + a), 1 / (1 + a), scale=1 + a),
        [1e-4, 0.5, 1.6, -0.1, 1.8],
    ),
    "an edge that is a parameter": (
        lambda k, a: random.normal(next(k)) + random.uniform(next(k), (2,), maxval=a),
        lambda y, a: np.log((NORMAL.cdf(y.min()) - NORMAL.cdf(y.max() - a)) / a**2),
        [np.array([1.0, 1.4])],
    ),
    "heavy tails": (
        lambda k, a: a * random.normal(next(k)) + 0.3 * random.cauchy(next(k)),
        lambda y, a: np.log(special.voigt_profile(y, a, 0.3)),
        [0.0, 50.0, 1e4],
    ),
    "two narrow modes": (
        lambda k, a: random.normal(next(k)) ** 2 + a / 1000 * random.normal(next(k)),
        lambda y, a: quad(lambda z: stats.chi2.pdf(y + a * z / 1000, 1) * NORMAL.pdf(z), -12, 12),
        [0.5, 9.0],
    ),
    "one peak": (
        lambda k, a: random.bernoulli(next(k), jax.nn.sigmoid(30 * a * random.normal(next(k))), (3,)),
        lambda y, a: over_normal(
            lambda z: special.expit((2 * y - 1) * 30 * a * z), [-0.5, -0.1, 0, 0.1, 0.5]
        ),
        [np.array([1, 1, 1]), np.array([1, 0, 1])],
    ),
    "a narrow window": (
        lambda k, a: 1e-3 * random.uniform(next(k), (2,)) + a * random.normal(next(k)),
        lambda y, a: np.log(max(NORMAL.cdf(y.min() / a) - NORMAL.cdf((y.max() - 1e-3) / a), 0) * 1e6),
        [np.array([1.0, 1.0004]), np.array([1.0, 1.002])],
    ),
    "a pole": (
        lambda k, a: a * random.gamma(next(k), 0.5) + random.uniform(next(k)),
        lambda y, a: np.log(stats.gamma.cdf(y / a, 0.5) - stats.gamma.cdf((y - 1) / a, 0.5)),
        [0.3, 2.0],
    ),
    "a count": (
        jumps,
        lambda y, a: special.logsumexp(
            stats.poisson.logpmf(COUNTS, a) + NORMAL.logpdf(y, 0.1 * COUNTS, (0.04 + COUNTS / 4) ** 0.5)
        ),
        [0.0, 9.0],
    ),
    "a far, narrow mode with heavy tails": (
        lambda k, a: a * random.t(next(k), 3.0) + 0.05 * random.t(next(k), 4.0, (4,)),
        lambda y, a: quad(
            lambda u: stats.t.pdf(u, 3, 0, a) * stats.t.pdf(y, 4, u, 0.05).prod(), 80, 120, [99, 100, 101]
        ),
        [np.array([100, 100, 100.1, 0])],
    ),
    "a population": (
        lambda k, a: random.binomial(next(k), random.poisson(next(k), 20 * a).astype(float), 0.3, (2,)),
        lambda y, a: special.logsumexp(
            stats.poisson.logpmf(COUNTS, 20 * a) + stats.binom.logpmf(y, COUNTS[:, None], 0.3).sum(1)
        ),
        [np.array([60.0, 55]), np.array([3.0, -1]), np.array([0.5, 2])],
    ),
    "a kink": (
        lambda k, a: random.poisson(next(k), 1 + a * jax.nn.relu(random.normal(next(k)))),
        lambda y, a: over_normal(lambda z: stats.poisson.pmf(y, 1 + a * max(z, 0)), [0]),
        [0, 6],
    ),
    "labels": (
        lambda k, a: jnp.where(
            random.bernoulli(next(k), 0.3, (3,)),
            0,
            random.poisson(next(k), jnp.exp(a * random.normal(next(k))), (3,)),
        ),
        lambda y, a: over_normal(lambda z: 0.3 * (y == 0) + 0.7 * stats.poisson.pmf(y, np.exp(a * z))),
        [np.array([0, 0, 5]), np.array([0, 0, 0])],
    ),
    "a choice": (
        lambda k, a: jnp.argmax(a * UTILITY + random.normal(next(k), (4,))),
        lambda y, a: over_normal(lambda z: NORMAL.cdf(z + a * UTILITY[y] - a * np.delete(UTILITY, y))),
        [0, 1],
    ),
    "a spike in a mixture": (
        lambda k, a: (
            a * random.cauchy(next(k))
            + jnp.where(random.bernoulli(next(k), 0.5, (1,)), 1.0, 1e-4) * random.normal(next(k), (1,))
        ),
        lambda y, a: np.log((special.voigt_profile(y, 1, a) + special.voigt_profile(y, 1e-4, a)) / 2),
        [np.array([0.8])],
    ),
    "an atom": (
        claims,
        lambda y, a: (
            special.logsumexp(
                stats.poisson.logpmf(COUNTS[1:], a) + stats.gamma.logpdf(y, 0.4 * COUNTS[1:] ** 2)
            )
            if y
            else -a
        ),
        [0.0, 3.0],
    ),
    "nested blocks": (
        lambda k, a: random.poisson(
            next(k), jnp.exp(a * random.normal(next(k), (2, 1)) + 0.5 * random.normal(next(k), (2, 3)))
        ),
        nested_counts,
        [np.array([[0, 3, 1], [9, 2, 0]])],
    ),
    "censoring": (
        lambda k, a: jnp.maximum(a * random.normal(next(k)) + random.logistic(next(k), (3,)), 0),
        lambda y, a: over_normal(
            lambda z: np.where(y > 0, stats.logistic.pdf(y - a * z), special.expit(-a * z))
        ),
        [np.array([0, 1.0, 2.0])],
    ),
    "columns of one draw": (
        lambda k, a: jnp.exp(a * random.normal(next(k), (2,))).sum(),
        lambda y, a: quad(lambda x: stats.lognorm.pdf(x, a) * stats.lognorm.pdf(y - x, a), 0, y),
        [0.3, 30.0],
    ),
    "a gap": (
        lambda k, a: lax.scan(lambda x, z: (jnp.sin(x) + a * z,) * 2, 0.0, random.normal(next(k), (4,)))[1][
            ::2
        ],
        lambda y, a: (
            NORMAL.logpdf(y[0], 0, a)
            + over_normal(lambda z: NORMAL.pdf(y[1], np.sin(np.sin(y[0]) + a * z), a))
        ),
        [np.array([0.3, 1.0])],
    ),
    "a beta": (
        lambda k, a: random.poisson(next(k), 5 * random.beta(next(k), a, 2.0)),
        lambda y, a: quad(lambda p: stats.beta.pdf(p, a, 2) * stats.poisson.pmf(y, 5 * p), 0, 1),
        [0, 9],
    ),
    "two flags": (two_flags, signs, [(True, False)]),
    "a product": (
        lambda k, a: a * random.normal(next(k)) * random.normal(next(k)),
        lambda y, a: np.log(special.k0(abs(y) / a) / np.pi / a),
        [0.3, -5.0],
    ),
    "three signs": (
        lambda k, a: (
            a * UTILITY[:3] + np.linalg.cholesky(COVARIANCE[:3, :3]) @ random.normal(next(k), (3,)) > 0
        ),
        signs,
        [np.array([True, False, True])],
    ),
    "a correlated choice": (
        lambda k, a: jnp.argmax(random.multivariate_normal(next(k), a * UTILITY, COVARIANCE)),
        lambda y, a: over_normal(
            lambda z: NORMAL.cdf(z + a * (UTILITY[y] - np.delete(UTILITY, y)) / 0.6**0.5)
        ),
        [0, 1],
    ),
    "a count and a normal": (
        lambda k, a: a * random.normal(next(k)) + random.geometric(next(k), 0.3),
        lambda y, a: special.logsumexp(stats.geom.logpmf(COUNTS, 0.3) + NORMAL.logpdf(y, COUNTS, a)),
        [1.0, 60.0],
    ),
    "correlated cells": (
        lambda k, a: jnp.digitize(
            random.multivariate_normal(next(k), a * UTILITY[:2], COVARIANCE[:2, :2]), CUTS[1:-1]
        ),
        cells,
        [np.array([1, 2])],
    ),
    "edges in two dimensions": (
        lambda k, a: a * (random.uniform(next(k)) + random.uniform(next(k)) + random.beta(next(k), 1.0, 1.0)),
        lambda y, a: stats.irwinhall.logpdf(y / a, 3) - np.log(a),
        [0.3, 1.0],
    ),
}


SLOW = ("three signs", "correlated cells")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in SLOW)) for name in CASES]
)
def test_value_and_slope(name):
    sampler, reference, points = CASES[name]
    check(keyed(sampler), reference, points, tolerance=1e-8, transform=by_quadrature)


@pytest.mark.parametrize("seed", [471, *range(1, 12)])
def test_a_random_program_agrees_with_mpmath(seed):
    assert verdict(seed) == ("right", "")


@pytest.mark.parametrize("name", [pytest.param("a moving edge", marks=pytest.mark.sweep), "one peak"])
def test_second_derivatives_in_float32(name, float32):
    sampler, reference, (_, y, *_) = CASES[name]
    found = jax.jit(jax.hessian(lambda a: by_quadrature(keyed(sampler))(y, a)))(0.7)
    expected = (reference(y, 0.701) - 2 * reference(y, 0.7) + reference(y, 0.699)) / 1e-6
    assert found.dtype == np.float32 and found == pytest.approx(expected, rel=2e-3)


def test_a_hurdle_in_float32(float32):
    def hurdle(k):
        u = random.normal(next(k))
        return jnp.where(
            random.bernoulli(next(k), jax.nn.sigmoid(u), (2,)), u + random.normal(next(k), (2,)), 0.0
        )

    y = np.array([1.0, 2.0])
    expected = over_normal(lambda u: special.expit(u) * NORMAL.pdf(y, u))
    assert by_quadrature(keyed(hurdle))(y) == pytest.approx(expected, abs=1e-5)


def test_the_slope_of_a_narrow_peak_in_float32(float32):
    counts = keyed(lambda k, a: random.poisson(next(k), jnp.exp(a + 10 * random.normal(next(k))), (3,)))
    slope = jax.grad(by_quadrature(counts), 1)(np.full(3, 20_000), 0.2)
    assert slope == pytest.approx((special.digamma(60_000) - np.log(3) - 0.2) / 100, rel=1e-3)


GROUP, X = np.array([2, 0, 2, 0, 0]), np.array([0.3, -1.0, 1.2, 0.4, 0.0])


def slopes(key, a, group):
    first, second = random.split(key)
    effects = random.normal(first, (3, 2))[group]
    return random.poisson(second, jnp.exp(a * effects[:, 0] + 0.4 * effects[:, 1] * X))


def test_traced_groups_share_their_blocks_evenly():
    y, grid = np.array([0, 3, 1, 2, 0]), np.linspace(-8, 8, 161)
    rates = np.exp(0.7 * grid[:, None, None] + 0.4 * grid[:, None] * X)
    terms, weights = stats.poisson.pmf(y, rates), NORMAL.pdf(grid) / 10
    blocks = [np.log(weights @ terms[..., g == GROUP].prod(-1) @ weights) / (g == GROUP).sum() for g in GROUP]
    np.testing.assert_allclose(by_quadrature(slopes, reduce=False)(y, 0.7, GROUP), blocks, rtol=1e-8)


def crossed(key, rows, columns):
    a, b, c = random.split(key, 3)
    return random.poisson(c, jnp.exp(random.normal(a, (5,))[rows] + random.normal(b, (4,))[columns]))


def test_crossed_groups_are_refused_or_nan():
    rows, columns = np.indices((5, 4)).reshape(2, -1)
    with pytest.raises(ppl.NoDensityError, match=r'(?s)groups are crossed.*integrate="laplace"'):
        by_quadrature(lambda key: crossed(key, rows, columns))(rows)
    with pytest.raises(ppl.NoDensityError, match='Pass integrate="laplace"'):
        ppl.log_prob(lambda key: crossed(key, rows, columns))(rows)
    assert np.isnan(by_quadrature(crossed)(rows, rows, columns))


def test_a_hidden_draw_may_not_smear_an_atom():
    sampler = keyed(
        lambda k: (
            jnp.maximum(random.normal(next(k)), 0)
            + random.poisson(next(k), 2.0, (2,)) * random.uniform(next(k))
        )
    )
    with pytest.raises(ppl.NoDensityError):
        by_quadrature(sampler)(np.array([0.5, 0.5]))


@pytest.mark.parametrize("kind", ["count", "censored"])
def test_a_gap_with_atoms_is_not_taken_for_a_real_number(kind):
    def step(last, key):
        if kind == "count":
            return (random.poisson(key, 1 + last / 2).astype(float),) * 2
        return (jnp.maximum(last / 2 + random.normal(key), 0),) * 2

    if kind == "count":
        expected = -1 + np.log(stats.poisson.pmf(COUNTS, 1.5) @ stats.poisson.pmf(2, 1 + COUNTS / 2))
    else:
        expected = NORMAL.logpdf(1) + over_normal(lambda z: NORMAL.pdf(2 - max(0.5 + z, 0) / 2), [-0.5])
    sampler = lambda key: lax.scan(step, 0.0, random.split(key, 3))[1][::2]
    try:
        assert by_quadrature(sampler)(np.array([1.0, 2.0])) == pytest.approx(expected, abs=1e-8)
    except ppl.NoDensityError:
        assert kind == "censored"


def test_what_misses_the_tolerance_is_nan():
    teeth = keyed(lambda k, rate: jnp.sin(rate * random.normal(next(k))) + 0.1 * random.normal(next(k)))
    assert np.isnan(by_quadrature(teeth)(0.3, 1e4))
    negative_rate = keyed(lambda k, mean: random.poisson(next(k), mean + random.normal(next(k))))
    values = jax.vmap(by_quadrature(negative_rate), (None, 0))(3, np.array([1.0, 12.0, np.nan]))
    assert np.isnan(values[::2]).all()
    assert values[1] == pytest.approx(over_normal(lambda z: stats.poisson.pmf(3, 12 + z)), abs=1e-8)


def test_an_edge_that_cannot_be_followed_gives_no_slope():
    def hidden_jump(k, a):
        step = lambda level, _: (1.0 + (level > 1.5), None)
        return random.poisson(next(k), lax.scan(step, 1.5 + random.normal(next(k)) - a, length=2)[0])

    value, slope = jax.jit(jax.value_and_grad(lambda a: by_quadrature(keyed(hidden_jump))(2, a)))(0.7)
    expected = np.log(NORMAL.cdf([0.7, -0.7]) @ stats.poisson.pmf(2, [1, 2]))
    assert value == pytest.approx(expected, abs=1e-8) and np.isnan(slope)


def test_distribution_functions():
    sampler = keyed(lambda k: random.uniform(next(k), (2,)) + 2.5 * random.uniform(next(k), (2,)))
    law, y = stats.trapezoid(1 / 3.5, 2.5 / 3.5, scale=3.5), np.array([1e-3, 3.2])
    np.testing.assert_allclose(
        ppl.log_cdf(sampler, integrate="quadrature", reduce=False)(y), law.logcdf(y), atol=1e-8
    )
    np.testing.assert_allclose(ppl.log_survival(sampler, integrate="quadrature")(y), law.logsf(y).sum())
    with pytest.raises(ppl.NoDensityError, match="not known to be independent"):
        ppl.log_cdf(lambda key: slopes(key, 0.7, GROUP), integrate="quadrature", reduce=False)(np.ones(5))


def test_the_method_is_named_only_where_it_runs():
    said = lambda f, **options: repr(ppl.explain(f, 0.7, GROUP, **options))
    assert 'Pass integrate="quadrature"' in said(slopes)
    assert "by quadrature, to 1e-06" in said(slopes, integrate="quadrature", tolerance=1e-6)
    assert "Laplace's method, approximately" in said(slopes, integrate="laplace")
    plain = lambda key, a, group: a * random.normal(key)
    assert "quadrature," not in said(plain, integrate="quadrature")


@pytest.mark.parametrize(
    "options, words",
    [
        ({"integrate": "gauss"}, "Expected integrate"),
        ({"integrate": "quadrature", "tolerance": 0}, "between 0 and 1"),
        ({"integrate": "laplace", "tolerance": 1e-3}, "only with"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        ppl.log_prob(slopes, **options)
