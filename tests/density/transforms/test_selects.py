"""A choice between noise and a known value, however it is written."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy.stats import norm

import ppl
from tests.density.scoring import check, keyed

coin = lambda keys: random.bernoulli(next(keys), 0.4)
normal = lambda keys: random.normal(next(keys))
half = lambda key: jnp.abs(random.normal(key))
spike = lambda y, a: np.log(0.6) if y == 1 else np.log(0.4) + norm.logpdf(y, 1, a)

CASES = {
    "a flag inside a product": (lambda k, a: coin(k) * a * normal(k) + 1, spike, [1.0, 0.3]),
    "a scale of zero in a table": (
        lambda k, a: jnp.array([0, a])[1 * coin(k)] * normal(k) + 1,
        spike,
        [1.0, 0.3],
    ),
    "a returned flag": (
        lambda k, a: (flag := coin(k), flag * a * normal(k) + 1),
        lambda s, a: spike(s[1], a) if s[0] == (s[1] != 1) else -np.inf,
        [(False, 1.0), (True, 0.3), (False, 0.3)],
    ),
    "a traced mask": (
        lambda k, a: jnp.where(a > np.array([0, 1]), a + random.normal(next(k), (2,)), 0.0),
        lambda y, a: norm.logpdf(y[0], a) + np.log(y[1] == 0),
        [np.array([0.3, 0.0]), np.array([0.3, 0.1])],
    ),
    "a dead zone": (
        lambda k, a: jnp.where(jnp.abs(x := 1 + normal(k)) < a, 0, x),
        lambda y, a: np.log(norm.pdf(y, 1) * (abs(y) > a) if y else np.ptp(norm.cdf([-a, a], 1))),
        [0.0, -0.9, 0.3],
    ),
    "a mapped switch": (
        lambda k, a: (
            jax.vmap(lambda i, key: lax.switch(i, [random.normal, lambda _: 0.0, half], key))(
                random.randint(next(k), (2,), 0, 3), random.split(next(k))
            )
            * a
        ),
        lambda y, a: np.log(np.where(y == 0, 1, norm.pdf(y, 0, a) * (1 + 2 * (y > 0))) / 3),
        [np.array([0.0, 0.3]), np.array([-1.0, 0.3])],
    ),
    "one of two derived draws": (
        lambda k, a: jnp.stack([jnp.floor(a * normal(k)), random.uniform(next(k), (3,)).max()])[1 * coin(k)],
        lambda y, a: np.log(0.4 * 3 * y * y if y % 1 else 0.6 * np.ptp(norm.cdf([y, y + 1], 0, a))),
        [-1.0, 0.3],
    ),
    "heaping": (
        lambda k, a: jnp.where(coin(k), jnp.round(t := a + normal(k)), t),
        lambda y, a: np.log(0.6 * norm.pdf(y, a) if y % 1 else 0.4 * np.ptp(norm.cdf([y - 0.5, y + 0.5], a))),
        [1.0, 0.3],
    ),
    "drawn before a cond": (
        lambda k, a: (lambda x, z: lax.cond(coin(k), lambda: x, lambda: z))(a * normal(k) + 1, normal(k)),
        lambda y, a: np.log(0.4 * norm.pdf(y, 1, a) + 0.6 * norm.pdf(y)),
        [0.3],
    ),
    "a fold of counts at its crease": (
        lambda k, a: jnp.hypot(random.poisson(next(k), a) + 0.5 * coin(k), 0.9),
        lambda y, a: np.log(0.6) - a,
        [0.9],
    ),
    "a fold of atoms near its crease": (
        lambda k, a: jnp.hypot(jnp.round(a * normal(k), 1), 1.205),
        lambda y, a: np.log(np.ptp(norm.cdf([0.05, 0.15] if y > 1.205 else [0, 0.05], 0, a)) * 2),
        [np.hypot(0.1, 1.205), 1.205],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_scipy(name):
    sampler, reference, points = CASES[name]
    check(keyed(sampler), reference, points)


def test_the_tails_of_a_mapped_spike():
    sampler = keyed(lambda k, a: -jnp.exp(jnp.where(coin(k), a * normal(k), 0.0)))
    reference = lambda y, a: np.log(0.6 * (y >= -1) + 0.4 * norm.sf(np.log(-y), 0, a))
    check(sampler, reference, [-2.0, -1.0, -0.5], transform=ppl.log_cdf)


def test_a_choice_may_depend_on_the_noise():
    sampler = keyed(lambda k, a: jnp.where((e := normal(k)) + normal(k) > 0, a + e, 0.0))
    check(sampler, lambda y, a: norm.logpdf(y - a) + norm.logcdf(y - a) if y else np.log(0.5), [0.0, 0.3])


def test_a_key_that_a_lossy_branch_uses_twice_is_refused():
    twice = lambda key: jnp.maximum(random.normal(key), random.laplace(key))
    sampler = keyed(lambda k: lax.cond(coin(k), twice, random.normal, next(k)))
    with pytest.raises(ppl.NoDensityError, match="more than one draw"):
        ppl.log_prob(sampler)(0.3)


def test_a_hidden_draw_that_a_plate_shares_is_refused():
    sampler = keyed(lambda k: jnp.maximum(normal(k), ppl.plate(random.laplace, "rows")(next(k))))
    for transform in (ppl.log_prob, ppl.log_cdf):
        with pytest.raises(ppl.NoDensityError, match="shared by the members of a plate"):
            jax.vmap(transform(sampler), axis_name="rows")(np.ones(2))


@pytest.mark.parametrize(
    "noise, mass",
    [
        (lambda k: 0.3 * jnp.maximum(normal(k), 0), 0.5),
        (lambda k: 0.1 * random.poisson(next(k), 1.0), np.exp(-1)),
        (lambda k: 0.1 * coin(k) + 0.37 * coin(k), 0.36),
    ],
)
def test_an_atom_placed_by_a_sum_that_cancels(noise, mass):
    """The sample's sum was rounded another way."""
    terms = np.array([1000.0, 1e-3, -1000.0])
    sampler = keyed(lambda k, terms: terms @ np.ones(3) + noise(k))
    np.testing.assert_allclose(ppl.log_prob(sampler)(1e-3 + 2e-13, terms), np.log(mass))
