"""The draws follow their laws. Oracles are SciPy's distributions and exact moments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from ppl import random

DRAWS = 200_000
SHAPES = [1e-3, 0.05, 0.5, 0.999, 1.0, 1.5, 7.0, 300.0, 1e5, 1e7]
SIGMAS = 4.5
WIDTHS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def draw(sampler, seed, dtype, *parameters, x64=None):
    """`DRAWS` draws as float64. Parameters are passed whole, so that one compilation serves all values."""
    with jax.enable_x64(dtype == np.float64 if x64 is None else x64):
        arrays = [np.full((DRAWS, *np.shape(value)), value, dtype) for value in parameters]
        draws = sampler(jax.random.key(seed), *arrays, dtype=dtype)
    assert draws.dtype == dtype
    return np.asarray(draws, np.float64)


def assert_uniform(u, censored_below=0.0):
    """KS, both tails and serial independence of values that should be uniform above `censored_below`."""
    u = np.where(u <= censored_below, np.random.default_rng(0).uniform(0, censored_below, u.shape), u)
    assert stats.kstest(u, "uniform").pvalue > 1e-4
    for probability in (1e-2, 1e-3, 1e-4):
        for count in (np.sum(u < probability), np.sum(u > 1 - probability)):
            assert stats.binomtest(int(count), u.size, probability).pvalue > 1e-5
    for lag in (1, 2, 32):
        assert abs(np.corrcoef(u[lag:], u[:-lag])[0, 1]) < SIGMAS / np.sqrt(u.size)


def log_gamma_cdf(alpha, s):
    leading_term = np.exp(np.minimum(alpha * s - special.gammaln(alpha + 1), 0))
    return np.where(s < -100, leading_term, special.gammainc(alpha, np.exp(s)))


@pytest.mark.parametrize("dtype, x64", [(np.float32, False), (np.float32, True), (np.float64, True)])
@pytest.mark.parametrize("seed, alpha", list(enumerate(SHAPES)))
def test_gamma(seed, alpha, dtype, x64):
    z = draw(random.standard_gamma, seed, dtype, alpha, x64=x64)
    underflow = special.gammainc(alpha, 100 * float(np.finfo(dtype).tiny))
    assert_uniform(special.gammainc(alpha, z), censored_below=underflow)
    assert abs(z.mean() - alpha) < SIGMAS * np.sqrt(alpha / DRAWS)
    assert abs(z.var() - alpha) < SIGMAS * np.sqrt((2 * alpha**2 + 6 * alpha) / DRAWS)


@WIDTHS
@pytest.mark.parametrize("seed, alpha", list(enumerate([1e-30, 1e-10, 1e-3, 0.7, 4.0, 1e4])))
def test_loggamma(seed, alpha, dtype):
    s = draw(random.loggamma, seed, dtype, alpha)
    assert np.isfinite(s).all()
    assert_uniform(log_gamma_cdf(alpha, s))


@WIDTHS
def test_loggamma_is_the_logarithm_of_gamma(dtype):
    logs, draws = draw(random.loggamma, 0, dtype, 0.6), draw(random.standard_gamma, 0, dtype, 0.6)
    np.testing.assert_allclose(np.exp(logs), draws, rtol=200 * np.finfo(dtype).eps)


@WIDTHS
def test_limits_and_invalid_shapes_stay_in_their_elements(dtype):
    largest = np.finfo(dtype).max
    alpha = np.full(DRAWS, 2.0, dtype)
    alpha[:6] = [0, np.inf, -1, -np.inf, np.nan, largest]
    expected = np.array([0, np.inf, np.nan, np.nan, np.nan, largest])
    with jax.enable_x64(dtype == np.float64), np.errstate(divide="ignore"):
        for sampler, first in ((random.standard_gamma, expected), (random.loggamma, np.log(expected))):
            draws = np.asarray(sampler(jax.random.key(0), alpha, dtype=dtype))
            np.testing.assert_allclose(draws[:6], first, rtol=1e-6)
            np.testing.assert_array_equal(draws[6:], draw(sampler, 0, dtype, 2.0)[6:])


def test_both_widths_round_the_same_draws():
    narrow, wide = (draw(random.standard_gamma, 3, dtype, 2.5) for dtype in (np.float32, np.float64))
    assert np.mean(np.abs(narrow / wide - 1) > 1e-5) < 1e-4


@pytest.mark.parametrize("a, b", [(0.5, 0.5), (0.1, 3.0), (2.0, 5.0), (4e3, 1e3)])
def test_beta(a, b):
    assert_uniform(stats.beta.cdf(draw(random.beta, 1, np.float32, a, b), a, b))


@pytest.mark.parametrize("a, b, mean", [(1e-10, 3e-10, 0.25), (2e-38, 6e-38, 0.25), (0, 0, 0.5)])
def test_beta_of_tiny_parameters_is_a_coin(a, b, mean):
    x = draw(random.beta, 2, np.float32, a, b)
    assert set(np.unique(x)) == {0, 1}
    assert stats.binomtest(int(x.sum()), DRAWS, mean).pvalue > 1e-4


@pytest.mark.parametrize(
    "a, b, expected",
    [(0, 1, 0), (1e-30, 0, 1), (np.inf, 1, 1), (np.inf, np.inf, 0.5), (-1, 1, np.nan), (1, np.nan, np.nan)],
)
def test_beta_at_the_edges(a, b, expected):
    np.testing.assert_array_equal(draw(random.beta, 0, np.float32, a, b), expected)


def test_dirichlet():
    alpha = np.array([0.3, 2.0, 11.0])
    x = draw(random.dirichlet, 4, np.float64, alpha)
    np.testing.assert_allclose(x.sum(-1), 1, rtol=1e-15)
    # Stick breaking makes independent betas of a Dirichlet draw.
    first = stats.beta.cdf(x[:, 0], 0.3, 13.0)
    second = stats.beta.cdf(x[:, 1] / x[:, 1:].sum(-1), 2.0, 11.0)
    assert_uniform(np.stack([first, second], axis=-1).ravel())


def test_dirichlet_of_tiny_concentrations_picks_a_vertex():
    x = draw(random.dirichlet, 5, np.float64, [1e-307, 0, 3e-307])
    assert set(np.unique(x)) == {0, 1}
    assert not x[:, 1].any()
    assert stats.binomtest(int(x[:, 0].sum()), DRAWS, 0.25).pvalue > 1e-4


@pytest.mark.parametrize("df", [0.5, 3.0, 1e4])
def test_chisquare(df):
    assert_uniform(stats.chi2.cdf(draw(random.chisquare, 6, np.float64, df), df))


@pytest.mark.parametrize("df", [0.2, 1.0, 5.0, 1e7, np.inf])
def test_t(df):
    assert_uniform(stats.t.cdf(draw(random.t, 7, np.float32, df), df))


@pytest.mark.parametrize("df", [0, -1, np.nan])
def test_t_without_positive_degrees_of_freedom_is_nan(df):
    assert np.isnan(draw(random.t, 7, np.float32, df)).all()


def test_narrow_floats_round_the_float32_draw():
    narrow = random.gamma(jax.random.key(0), 3, (50,), jnp.bfloat16)
    assert narrow.dtype == jnp.bfloat16
    expected = draw(random.standard_gamma, 0, np.float32, 3.0)[:50]
    np.testing.assert_allclose(np.asarray(narrow, np.float64), expected, rtol=2**-8)
