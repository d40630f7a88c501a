"""Rounding and thresholds."""

import functools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import random
from scipy import stats
from scipy.stats import norm, poisson

import ppl
from tests.density.scoring import check, keyed
from tests.inversion.oracles import assert_close

A = np.array
CUTS = A([-1.0, 0.5, 2.0])
EDGES = np.r_[-np.inf, CUTS, np.inf]


def between(low, high, a):
    return np.log(norm.cdf(high, a) - norm.cdf(low, a))


def cell(k, a):
    return between(EDGES[k], EDGES[k + 1], a) if 0 <= k <= 3 else -np.inf


OF_A_NORMAL = {
    "ceil": (jnp.ceil, lambda y, a: between(y - 1, y, a) if y % 1 == 0 else -np.inf, [0.0, 2.0, 0.5]),
    "one decimal": (lambda x: jnp.round(x, 1), lambda y, a: between(y - 0.05, y + 0.05, a), [0.3, -1.7]),
    "a cast": (lambda x: x.astype(int), lambda y, a: between(y - (y <= 0), y + (y >= 0), a), [-1, 0, 2]),
    "trunc": (jnp.trunc, lambda y, a: between(y - (y <= 0), y + (y >= 0), a), [-1.0, 0.0]),
    "floor division": (lambda x: x // -0.5, lambda y, a: between(-(y + 1) / 2, -y / 2, a), [-2.0, 1.0]),
    "sign": (jnp.sign, lambda y, a: norm.logcdf(y * a) if y else -np.inf, [-1.0, 1.0, 0.0]),
    "of a fold": (
        lambda x: jnp.abs(x) < 1,
        lambda y, a: np.log(abs(1 - y - np.exp(between(-1, 1, a)))),
        [True, False],
    ),
    "digitize": (lambda x: jnp.digitize(x, CUTS), cell, [0, 2, 3, 4]),
    "falling bins": (lambda x: jnp.digitize(x, CUTS[::-1]), lambda y, a: cell(3 - y, a), [0, 2]),
    "thresholds not reached": (lambda x: (x < CUTS[::-1]).sum(), lambda y, a: cell(3 - y, a), [0, 1, 3]),
    "nested where": (
        lambda x: jnp.where(x < -1, 10.0, jnp.where(x < 0.5, 0.1, 10.0)),
        lambda y, a: np.log({0.1: (p := np.exp(cell(1, a))), 10: 1 - p}.get(y, 0)),
        [0.1, 10.0, 3.0],
    ),
    "a flag for each threshold": (
        lambda x: x > CUTS,
        lambda y, a: cell(y.sum(), a) if y[0] else -np.inf,
        [A([True, False, False]), A([False, True, False])],
    ),
}


@pytest.mark.parametrize("name", OF_A_NORMAL)
def test_of_a_normal(name):
    step, reference, points = OF_A_NORMAL[name]
    check(lambda key, a: step(a + random.normal(key)), reference, points)


OTHERS = {
    "traced bins": (
        lambda k, a: jnp.digitize(random.normal(next(k), (2,)), CUTS - a),
        lambda y, a: [cell(k, a) for k in y],
        [A([0, 3]), A([1, 2])],
    ),
    "cut points for each row": (
        lambda k, a: (random.normal(next(k), (2,))[:, None] > CUTS - a * A([[1], [2]])).sum(-1),
        lambda y, a: cell(y[0], a) + cell(y[1], 2 * a),
        [A([0, 3]), A([1, 2])],
    ),
    "halves round to even": (
        lambda k, a: jnp.round(random.poisson(next(k), a) / 2),
        lambda y, a: np.log(poisson.pmf([n for n in range(9) if round(n / 2) == y], a).sum()),
        [0.0, 1.0, 2.0],
    ),
    "a cast saturates": (
        lambda k, a: (1e9 * random.exponential(next(k)) / a).astype(np.int32),
        lambda y, a: -a * y / 1e9,
        [np.int32(2**31 - 1)],
    ),
    "no events": (
        lambda k, a: random.poisson(next(k), a) == 0,
        lambda y, a: np.log(abs(1 - y - np.exp(-a))),
        [True, False],
    ),
    "one normal beats another": (
        lambda k, a: a + random.normal(next(k)) > 2 * random.normal(next(k)),
        lambda y, a: norm.logcdf((2 * y - 1) * a / 5**0.5),
        [True, False],
    ),
    "of a mixture": (
        lambda k, a: jnp.floor(a * random.bernoulli(next(k), 0.3) + random.normal(next(k))),
        lambda y, a: np.logaddexp(np.log(0.3) + between(y, y + 1, a), np.log(0.7) + between(y, y + 1, 0)),
        [-1.0, 1.0],
    ),
    "of joined draws": (
        lambda k, a: jnp.floor(jnp.stack([a + random.normal(next(k)), random.exponential(next(k))])),
        lambda y, a: between(y[0], y[0] + 1, a) + stats.geom.logpmf(y[1] + 1, -np.expm1(-1)),
        [A([0.0, 2.0]), A([1.0, -1.0])],
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_others(name):
    sampler, reference, points = OTHERS[name]
    check(keyed(sampler), reference, points)


def test_far_and_narrow_cells_keep_their_digits(float32):
    points, scales = A([40.0, -40.0, 3.0, 1e4], np.float32), A([1, 1, 1e6, 1e4], np.float32)
    found = ppl.log_prob(lambda key, s: jnp.round(s * random.normal(key, (4,))), reduce=False)(points, scales)
    with mpmath.workdps(50):
        tail = lambda x, s: mpmath.ncdf(-mpmath.mpf(float(x)) / float(s))
        exact = [mpmath.log(tail(abs(y) - 0.5, s) - tail(abs(y) + 0.5, s)) for y, s in zip(points, scales)]
    assert_close(found, A(exact, np.float32), 2e-6)


def test_a_value_that_is_read_again_is_refused():
    with pytest.raises(ppl.NoDensityError, match=r"test_stairs.py:\d+"):
        ppl.log_prob(lambda key: (jnp.floor(x := random.normal(key)), jnp.floor(3 * x)))((0.0, 1.0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_logistic", [True, False])
def test_cells_with_a_closed_form_keep_their_digits_when_narrow_or_far(is_logistic, dtype):
    def sampler(key, log_scale):
        draw = -random.logistic(key, (6,), dtype) if is_logistic else random.exponential(key, (6,), dtype)
        return jnp.round(jnp.exp(log_scale) * draw)

    def exact(k, log_scale):
        beyond = lambda x: 1 / (1 + mpmath.exp(x)) if is_logistic else mpmath.exp(-max(x, 0))
        low, high = (beyond((k + half) / mpmath.exp(log_scale)) for half in (-0.5, 0.5))
        return mpmath.log(low - high)

    y, logs = np.array([0, 1, 7, 3e5, 0, 40], dtype), np.array([14, 14, 0, 9, -3, -2], dtype)
    terms = lambda logs: ppl.log_prob(sampler, reduce=False)(y, logs)
    found = jax.jit(lambda logs: jax.jvp(terms, [logs], [jnp.ones_like(logs)]))(logs)
    with mpmath.workdps(60):
        rows = [
            list(mpmath.diffs(functools.partial(exact, k), s, 1)) for k, s in zip(y.tolist(), logs.tolist())
        ]
    np.testing.assert_allclose(found, np.array(rows, float).T, rtol=64 * np.finfo(dtype).eps)
    assert ppl.log_prob(sampler)(y + 0.5, logs) == -np.inf


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("bins", [np.array([-1.0, 0.2, 1.1]), np.array([1.1, 0.2, -1.0])])
def test_traced_bins_may_rise_or_fall(bins, right):
    sampler = lambda key, bins: jnp.digitize(0.3 + random.normal(key, (6,)), bins, right)
    cells = np.log(np.diff(stats.norm.cdf(np.r_[-np.inf, np.sort(bins), np.inf], 0.3)))
    expected = np.r_[-np.inf, cells if bins[0] < 0 else cells[::-1], -np.inf]
    np.testing.assert_allclose(jax.jit(ppl.log_prob(sampler, reduce=False))(np.arange(-1, 5), bins), expected)
    count = lambda key, bins: random.poisson(
        random.fold_in(key, 1), 1.0 + sampler(random.fold_in(key, 0), bins)
    )
    mixture = np.exp(expected[1:-1]) @ stats.poisson.pmf(2, np.arange(1, 5))
    assert jax.jit(ppl.log_prob(count))(np.full(6, 2), bins) == pytest.approx(6 * np.log(mixture))
