"""Probabilities that round to 0 or 1 are scored from their logs: the value and two derivatives, to mpmath."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax, nn, random
from jax.scipy import special, stats
from numpyro import distributions as dist
from tensorflow_probability.substrates.jax import distributions as tfd

import ppl

Z = np.array([-40, -9, -0.7, 0, 1.3, 9, 40], np.float32)
logistic = lambda z: 1 / (1 + mp.exp(-z))
OFFSETS = np.array([0.0, 1.0, -2.0], np.float32)


def assert_expansion(f, exact, points=Z, digits=1300):
    found = jax.jit(jax.vmap(functools.partial(expansion, f)))(points)
    assert_exact(found, exact, points, digits)


def expansion(f, z):
    (value, slope), (_, curvature) = jax.jvp(jax.value_and_grad(f), (z,), (jnp.ones_like(z),))
    return jnp.stack([value, slope, curvature])


def assert_exact(found, exact, points=Z, digits=1300):
    with mp.workdps(digits):
        step = mp.mpf(10) ** -30
        at = [[exact(mp.mpf(float(z)) + k * step) for k in (-1, 0, 1)] for z in points]
        expected = np.array([[b, (c - a) / 2 / step, (a - 2 * b + c) / step**2] for a, b, c in at], float)
    assert found.dtype == np.float32
    # A curvature is a difference of numbers as large as the slope.
    scale = np.abs(expected) + np.abs(expected[:, 1:2]) * [0, 0, 0.1] + 0.05
    assert (np.abs(found - expected) <= 3e-4 * scale).all(), np.hstack([found, expected])


CURVES = {
    "ndtr": (special.ndtr, mp.ncdf),
    "norm.sf": (lambda z: stats.norm.sf(z, 1, 2), lambda z: mp.ncdf((1 - z) / 2)),
    "erf": (lambda z: 0.5 * (1 + special.erf(z / np.sqrt(2))), mp.ncdf),
    "erfc": (lambda z: special.erfc(-z / jnp.sqrt(2)) / 2, mp.ncdf),
    "sigmoid": (lambda z: nn.sigmoid(5 * z), lambda z: logistic(5 * z)),
    "by hand": (lambda z: 1 / (1 + jnp.exp(-5 * z)), lambda z: logistic(5 * z)),
    "odds": (lambda z: jnp.exp(5 * z) / (1 + jnp.exp(5 * z)), lambda z: logistic(5 * z)),
    "reciprocal": (lambda z: (1 + jnp.exp(z)) ** -1, lambda z: logistic(-z)),
    "tanh": (lambda z: 0.5 + 0.5 * jnp.tanh(z), lambda z: logistic(2 * z)),
    "cauchit": (lambda z: 0.5 + jnp.arctan(z**3 * 100) / jnp.pi, lambda z: 0.5 + mp.atan(z**3 * 100) / mp.pi),
    "small tanh": (lambda z: jnp.tanh(jnp.exp(z / 3 - 12)), lambda z: mp.tanh(mp.exp(z / 3 - 12))),
    "small erf": (lambda z: special.erf(jnp.exp(z / 3 - 11)), lambda z: mp.erf(mp.exp(z / 3 - 11))),
    "cloglog": (lambda z: 1 - jnp.exp(-jnp.exp(4 * z - 157)), lambda z: -mp.expm1(-mp.exp(4 * z - 157))),
    "exposure": (lambda z: -jnp.expm1(-2.5 * jnp.exp(z / 8)), lambda z: -mp.expm1(-2.5 * mp.exp(z / 8))),
    "gamma": (lambda z: special.gammainc(3.0, 3 * z + 121), lambda z: mp.gammainc(3, 0, 3 * z + 121, True)),
    "softmax": (
        lambda z: nn.softmax(jnp.stack([4 * z, 0, 1]))[0],
        lambda z: 1 / (1 + (1 + mp.e) / mp.exp(4 * z)),
    ),
    "product": (lambda z: special.ndtr(z) * nn.sigmoid(z), lambda z: mp.ncdf(z) * logistic(z)),
    "square": (lambda z: special.ndtr(z) ** 2, lambda z: mp.ncdf(z) ** 2),
    "guessing": (lambda z: 0.1 + 0.9 * special.ndtr(z), lambda z: mp.mpf("0.1") + mp.mpf("0.9") * mp.ncdf(z)),
    "either": (
        lambda z: 1 - (1 - special.ndtr(z)) * (1 - special.ndtr(z - 1)),
        lambda z: 1 - mp.ncdf(-z) * mp.ncdf(1 - z),
    ),
    "any": (
        lambda z: 1 - jnp.prod(1 - special.ndtr(z + OFFSETS)),
        lambda z: 1 - mp.ncdf(-z) * mp.ncdf(-z - 1) * mp.ncdf(2 - z),
    ),
    "mixed": (
        lambda z: nn.sigmoid(z) * special.ndtr(z) + (1 - nn.sigmoid(z)) * special.ndtr(z / 2),
        lambda z: logistic(z) * mp.ncdf(z) + logistic(-z) * mp.ncdf(z / 2),
    ),
    "chosen": (
        lambda z: jnp.where(z > 1, special.ndtr(z), nn.sigmoid(4 * z)),
        lambda z: mp.ncdf(z) if z > 1 else logistic(4 * z),
    ),
    "indexed": (lambda z: special.ndtr(z + OFFSETS)[jnp.array([1, 2])][0], lambda z: mp.ncdf(z + 1)),
    "clipped": (lambda z: jnp.clip(special.ndtr(z), 0, 1), mp.ncdf),
    "contacts": (lambda z: 1 - (1 - nn.sigmoid(z)) ** 7, lambda z: 1 - logistic(-z) ** 7),
    "mean": (
        lambda z: special.ndtr(z + OFFSETS).mean(),
        lambda z: sum(mp.ncdf(z + x) for x in (0, 1, -2)) / 3,
    ),
    "weighted sum": (
        lambda z: (np.array([0.1, 0.2, 0.7]) * nn.sigmoid(z + OFFSETS)).sum(),
        lambda z: (logistic(z) + 2 * logistic(z + 1) + 7 * logistic(z - 2)) / 10,
    ),
    "dot": (
        lambda z: (np.array([[0.25, 0.75, 0], [1, 0, 0]]) @ nn.sigmoid(z + OFFSETS))[0],
        lambda z: (logistic(z) + 3 * logistic(z + 1)) / 4,
    ),
    "some shares": (lambda z: nn.softmax(jnp.stack([0, z, z]))[1:].sum(), lambda z: logistic(z + mp.log(2))),
    "reference class": (
        lambda z: ((odds := jnp.exp(jnp.stack([z, z]))) / (1 + odds.sum())).sum(),
        lambda z: logistic(z + mp.log(2)),
    ),
    "Aranda-Ordaz": (lambda z: 1 - (1 + jnp.exp(z) / 2) ** -2.0, lambda z: 1 - (1 + mp.exp(z) / 2) ** -2),
    "dose": (
        lambda z: 1 - (1 + 1e-9 * (z + 41)) ** -0.25,
        lambda z: 1 - (1 + mp.mpf("1e-9") * (z + 41)) ** -0.25,
    ),
    "Elo": (lambda z: 1 / (1 + 10**-z), lambda z: logistic(z * mp.log(10))),
    "Bayes": (
        lambda z: (hit := 0.9 * (s := nn.sigmoid(z))) / (hit + 0.2 * (1 - s)),
        lambda z: logistic(z + mp.log(4.5)),
    ),
    "plain numbers": (
        lambda z: 1 - (1 - 1e-12 * (z + 41)) ** 3,
        lambda z: 1 - (1 - mp.mpf("1e-12") * (z + 41)) ** 3,
    ),
}


@pytest.mark.parametrize("name", CURVES)
def test_every_curve(name, float32):
    curve, exact = CURVES[name]
    density = ppl.log_prob(lambda key, z: random.bernoulli(key, curve(z)))
    expand = jax.jit(jax.vmap(lambda y, z: expansion(functools.partial(density, y), z), (None, 0)))
    assert_exact(expand(True, Z), lambda z: mp.log(exact(z)))
    assert_exact(expand(False, Z), lambda z: mp.log(1 - exact(z)))


def test_a_traced_weight(float32):
    density = ppl.log_prob(lambda key, z, c: random.bernoulli(key, c + (1 - c) * special.ndtr(z), (2,)))
    exact = lambda z, c: mp.log((c + (1 - c) * mp.ncdf(z)) * (1 - c) * mp.ncdf(-z))
    assert_expansion(lambda z: density([True, False], z, 0.25), lambda z: exact(z, 0.25))
    assert_expansion(lambda c: density([True, False], 30.0, c), lambda c: exact(30, c), np.float32([0, 0.3]))


CUTS = np.array([-np.inf, -1, 0, 1.5, np.inf], np.float32)
cell = lambda z: mp.ncdf(-z) - mp.ncdf(-1 - z)


def passed_in(key, z):
    chance = special.ndtr(z)
    return lax.cond(z > -50, lambda: random.bernoulli(key, chance), lambda: random.bernoulli(key))


def beta_regression(key, z):
    return random.beta(key, 10 * nn.sigmoid(z / 2), 10 * (1 - nn.sigmoid(z / 2)))


@pytest.mark.parametrize(
    "sampler, y, exact",
    [
        (
            lambda key, z: random.categorical(
                key, jnp.log(jnp.diff(special.ndtr(CUTS[1:-1] - z), prepend=0, append=1))
            ),
            1,
            cell,
        ),
        (lambda key, z: (random.uniform(key) > special.ndtr(CUTS[1:-1] - z)).sum(), 1, cell),
        (
            lambda key, z: jnp.searchsorted(jnp.cumsum(nn.softmax(z * jnp.arange(3))), random.uniform(key)),
            1,
            lambda z: 1 / (1 + 2 * mp.cosh(z)),
        ),
        (passed_in, False, lambda z: mp.ncdf(-z)),
        (beta_regression, 0.5, lambda z: 2**-8 / mp.beta(10 * logistic(z / 2), 10 * logistic(-z / 2))),
    ],
)
def test_a_probability_on_its_way_to_a_draw(sampler, y, exact, float32):
    assert_expansion(functools.partial(ppl.log_prob(sampler), y), lambda z: mp.log(exact(z)))


def test_infinite_cuts_have_no_slope(float32):
    ordinal = lambda key, z: random.categorical(key, jnp.log(jnp.diff(special.ndtr(CUTS - z))))
    slopes = jax.vmap(jax.grad(ppl.log_prob(ordinal), 1), (None, 0))(0, Z)
    np.testing.assert_allclose(
        slopes, [float(-mp.npdf(z + 1) / mp.ncdf(-z - 1)) for z in Z.tolist()], 1e-4, 1e-9
    )


def mixture(key, z):
    first, second = random.split(key)
    return jnp.where(random.bernoulli(first, special.ndtr(z)), 0.0, 60.0) + random.normal(second)


def inflated(key, z):
    first, second = random.split(key)
    return jnp.where(random.bernoulli(first, 0.5), 0, random.binomial(second, 2, special.ndtr(z)))


def chain(key, z):
    def step(alive, inputs):
        key, p = inputs
        alive = random.bernoulli(key, alive * p)
        return alive, alive

    return lax.scan(step, True, (random.split(key, 2), special.ndtr(jnp.stack([z, z]))))[1]


def autoregression(key, z):
    step = lambda last, key: (random.bernoulli(key, special.ndtr(z + 0.0 * last)),) * 2
    return lax.scan(step, True, random.split(key, 2))[1]


def weighed(key, z):
    ppl.factor("f", jnp.log(special.ndtr(z)) + jnp.log1p(-special.ndtr(z)))
    return ppl.site("x", random.bernoulli(key, 1.0))


def both(z):
    return mp.ncdf(z) * mp.ncdf(-z)


pair = lambda z: jnp.stack([1 - special.ndtr(z), special.ndtr(z)])
cells = lambda z: jnp.diff(special.ndtr(jnp.array([0.0, 1.0]) - z), prepend=0, append=1)
USES = {
    "binomial": (lambda k, z: random.binomial(k, 2, special.ndtr(z)), 1, lambda z: 2 * both(z)),
    "geometric": (lambda k, z: random.geometric(k, special.ndtr(z)), 2, both),
    "categorical": (lambda k, z: random.categorical(k, jnp.log(pair(z)), shape=(2,)), [0, 1], both),
    "choice": (lambda k, z: random.choice(k, 2, (2,), p=pair(z)), [0, 1], both),
    "multinomial": (lambda k, z: random.multinomial(k, 2, pair(z)), [1, 1], lambda z: 2 * both(z)),
    "ordinal": (
        lambda k, z: random.categorical(k, jnp.log(cells(z))),
        1,
        lambda z: mp.ncdf(1 - z) - mp.ncdf(-z),
    ),
    "softmax": (
        lambda k, z: random.categorical(k, jnp.log(nn.softmax(jnp.stack([0, 5 * z]))), shape=(2,)),
        [0, 1],
        lambda z: logistic(5 * z) * logistic(-5 * z),
    ),
    "uniform": (lambda k, z: random.uniform(k, (2,)) < special.ndtr(z), [0, 1], both),
    "mapped uniform": (
        lambda k, z: jax.vmap(lambda k: special.ndtr(z) > random.uniform(k))(random.split(k)),
        [0, 1],
        both,
    ),
    "mixture": (mixture, 60.0, lambda z: mp.ncdf(z) * mp.npdf(60) + mp.ncdf(-z) * mp.npdf(0)),
    "inflated": (inflated, 1, both),
    "chain": (chain, [1, 0], both),
    "autoregression": (autoregression, [1, 0], both),
    "NumPyro": (lambda k, z: ppl.rv(dist.Bernoulli(special.ndtr(z)).expand([2]))(k), [0, 1], both),
    "TFP": (lambda k, z: ppl.rv(tfd.Binomial(2, probs=special.ndtr(z)))(k), 1, lambda z: 2 * both(z)),
}


@pytest.mark.parametrize("name", USES)
def test_wherever_it_goes(name, float32):
    f, sample, exact = USES[name]
    assert_expansion(lambda z: ppl.log_prob(f)(sample, z), lambda z: mp.log(exact(z)))


def test_a_factor_and_a_tail(float32):
    assert_expansion(lambda z: ppl.joint_log_prob(weighed)({"x": True}, z), lambda z: mp.log(both(z)))
    tail = ppl.log_cdf(lambda k, z: random.binomial(k, 2, special.ndtr(z)))
    assert_expansion(lambda z: tail(0, z), lambda z: 2 * mp.log(mp.ncdf(-z)))


def test_a_value_that_is_no_probability():
    of = lambda sampler, x, c: ppl.log_prob(lambda k, c: sampler(k, c * special.ndtr(c)))(x, c)
    binomial = lambda k, p: random.binomial(k, 2, p)
    assert np.isnan([of(binomial, 1, 3.0), of(binomial, 1, -1.0), of(random.bernoulli, 1, np.nan)]).all()
    assert [of(random.bernoulli, x, c) for c in (3.0, -1.0) for x in (1, 0)] == [0, -np.inf, -np.inf, 0]


def test_a_returned_probability_is_taken_as_it_is():
    def f(key):
        first, second = random.split(key)
        p = jnp.minimum(nn.sigmoid(random.normal(first)), 0.5)
        return p, random.bernoulli(second, p)

    assert ppl.log_prob(f)((0.5, True)) == pytest.approx(np.log(0.25))


MARGINS = {  # the quantile function, and the chance that it exceeds y
    "exponential": (lambda u: -jnp.log1p(-u), lambda y: mp.exp(-y), [1e-3, 2, 50, 800]),
    "Weibull": (lambda u: 2 * jnp.sqrt(-jnp.log(1 - u)), lambda y: mp.exp(-y * y / 4), [0.1, 2, 56]),
    "Gumbel": (lambda u: -jnp.log(-jnp.log(u)), lambda y: -mp.expm1(-mp.exp(-y)), [-6, 0.5, 30]),
    "logistic": (special.logit, lambda y: logistic(-y), [-800, 0, 3, 800]),
    "log odds": (lambda u: jnp.log(u / (1 - u)), lambda y: logistic(-y), [-800, 0.5, 800]),
    "two logs": (lambda u: jnp.log(u) - jnp.log1p(-u), lambda y: logistic(-y), [-800, 0.5, 800]),
    "normal": (special.ndtri, lambda y: mp.ncdf(-y), [-40, 0, 40]),
    "Pareto": (lambda u: (1 - u) ** -0.1, lambda y: y**-10, [1.5, 1e3, 1e12]),
}


@pytest.mark.parametrize("name", MARGINS)
def test_a_copulas_margin(name, float32):
    quantile, survival, points = MARGINS[name]

    def exact(y):
        tail = min(survival(y), 1 - survival(y))
        z = mp.findroot(lambda z: mp.log(mp.ncdf(z) / tail), -mp.sqrt(-2 * mp.log(2 * tail)))
        z = z if survival(y) > 0.5 else -z
        return mp.log(-mp.diff(survival, y) * mp.npdf(z, 0.5, 2) / mp.npdf(z))

    density = ppl.log_prob(lambda key: quantile(special.ndtr(0.5 + 2 * random.normal(key))))
    assert_expansion(density, exact, np.float32(points), 450)
