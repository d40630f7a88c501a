"""Laws of sums, far into their tails and in both precisions, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import random

import ppl
from tests.density.scoring import keyed


def normal(k, *shape):
    return random.normal(next(k), shape)


def exponential(k):
    return random.exponential(next(k))


def modified(y, t):
    term = mp.exp(1 / (2 * t * t) - y / t) * mp.ncdf(y - 1 / t)
    return term / t, mp.ncdf(y) - term, mp.ncdf(-y) + term


def skew(y, t):
    width = mp.hypot(1, t)
    density = lambda x: 2 * mp.npdf(x, 0, width) * mp.ncdf(t * x / width)
    # Owen's integral has no cancellation on the short side.
    short = (
        mp.quad(
            lambda s: mp.exp(-((y / width) ** 2) * (1 + s * s) / 2) / (1 + s * s),
            [t, 1.01 * t, 1.1 * t, 2 * t, 2 * t + 9, mp.inf],
        )
        / mp.pi
    )
    lower = short if y < 0 else mp.erf(y / width / mp.sqrt(2)) + short
    return density(y), lower, 1 - short if y < 0 else 2 * mp.ncdf(-y / width) - short


def stages(y, b):
    upper = (mp.exp(-y) - b * mp.exp(-y / b)) / (1 - b)
    return (mp.exp(-y) - mp.exp(-y / b)) / (1 - b), 1 - upper, upper


def opposed(y, b):
    tail = mp.exp(-y) / (1 + b) if y > 0 else b * mp.exp(y / b) / (1 + b)
    return (tail, 1 - tail, tail) if y > 0 else (tail / b, tail, 1 - tail)


def poisson(k, rate):
    return mp.exp(k * mp.log(rate) - rate - mp.loggamma(k + 1))


def skellam(y, rate):
    mass = lambda d: (
        mp.exp(-rate - 2) * (rate / 2) ** (mp.mpf(d) / 2) * mp.besseli(abs(d), 2 * mp.sqrt(2 * rate))
    )
    y = int(y)
    lower = mp.fsum(mass(d) for d in range(min(y, 0) - 40, y + 1))
    return mass(y), lower, 1 - lower


def mixed_gammas(x, rate, shape, first):
    terms = [(poisson(k, rate), shape(k)) for k in range(first, int(3 * (rate + mp.sqrt(rate * x))) + 60)]
    lower = mp.fsum(w * mp.gammainc(a, 0, x, regularized=True) for w, a in terms) + first * mp.exp(-rate)
    return mp.fsum(w * x ** (a - 1) * mp.exp(-x) / mp.gamma(a) for w, a in terms), lower, 1 - lower


CASES = {
    "normal plus exponential": (
        lambda k, t: normal(k) + t * exponential(k),
        modified,
        [(-30, 1), (0.5, 1e-3), (3, 1e3), (7, 1e3), (900, 9)],
    ),
    "skew normal": (
        lambda k, t: normal(k) + t * jnp.abs(normal(k)),
        skew,
        [(-12, 2), (0, 0.1), (0.5, 300), (40, 2), (-3, 50)],
    ),
    "two stages": (
        lambda k, b: exponential(k) + b * exponential(k),
        stages,
        [(1e-4, 0.5), (2, 0.9999), (80, 0.3), (0.2, 1e-4), (3, 40)],
    ),
    "opposed exponentials": (
        lambda k, b: exponential(k) - b * exponential(k),
        opposed,
        [(-50, 2), (1e-3, 1e4), (70, 0.1)],
    ),
    "Skellam": (
        lambda k, rate: random.poisson(next(k), rate) - random.poisson(next(k), 2.0),
        skellam,
        [(-25, 0.5), (0, 1e-3), (60, 9), (150, 200), (198, 200)],
    ),
    "noncentral chi-square": (
        lambda k, m: jnp.sum((normal(k, 3) + m * jnp.eye(3)[0]) ** 2) / 2,
        lambda y, m: mixed_gammas(y, m * m / 2, lambda k: k + 1.5, 0),
        [(1e-3, 2), (3, 0.01), (60, 3), (50, 10), (5, 10)],
    ),
    "Tweedie": (
        lambda k, rate: random.gamma(next(k), 0.7 * random.poisson(next(k), rate)),
        lambda y, rate: mixed_gammas(y, rate, lambda k: mp.mpf(0.7) * k, 1),
        [(1e-3, 2), (3, 0.01), (70, 3), (40, 60), (5, 60)],
    ),
}


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", CASES)
def test_density_and_tails(name, dtype):
    sampler, exact, rows = CASES[name]
    points, parameters = np.array(rows, dtype).T
    with mp.workdps(120 if name != "skew normal" else 30):
        expected = np.array(
            [
                [mp.log(p) for p in exact(*map(mp.mpf, row))]
                for row in zip(points.tolist(), parameters.tolist())
            ],
            float,
        )
    scores = lambda y, p: [f(keyed(sampler))(y, p) for f in (ppl.log_prob, ppl.log_cdf, ppl.log_survival)]
    with jax.enable_x64(dtype is np.float64):
        found = np.transpose(jax.jit(jax.vmap(scores))(points, parameters))
    np.testing.assert_allclose(found, expected, rtol=3e-5 if dtype is np.float32 else 1e-10, atol=1e-30)
