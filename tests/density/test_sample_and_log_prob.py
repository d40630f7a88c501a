"""A sample that is scored as it is drawn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

import ppl
from tests.density.scoring import keyed

KEY = random.key(3)


def steps(key, advance):
    return lax.scan(lambda x, own: (advance(own, x),) * 2, 0.0, random.split(key, 5))[1]


def until_positive(key, a):
    again = lambda state: (state[0] + 1, a + random.normal(random.fold_in(key, state[0])))
    return lax.while_loop(lambda state: state[1] < 1, again, (0, 0.0))[1]


SAMPLERS = {
    "hierarchy": keyed(
        lambda k, a: {"s": (s := ppl.random.gamma(next(k), a)), "y": s * random.normal(next(k), (3,))}
    ),
    "series": lambda key, a: steps(key, lambda own, x: a * jnp.tanh(x) + random.normal(own)),
    "hybrid": keyed(
        lambda k, a: (
            n := random.bernoulli(next(k), jax.nn.sigmoid(a)),
            jnp.exp(n + a * random.normal(next(k))),
        )
    ),
    "matrix": lambda key, a: (jnp.eye(3) + a) @ random.laplace(key, (3,)),
    "a part": lambda key, a: a * random.normal(key, (4,))[:2],
    "censored": lambda key, a: jnp.minimum(random.exponential(key, (6,)) / a, 1.0),
    "fold": lambda key, a: jnp.abs(a + random.normal(key)),
    "mixture": keyed(lambda k, a: a * random.bernoulli(next(k)) + random.normal(next(k))),
    "gate": keyed(
        lambda k, a: (n := random.bernoulli(next(k), 0.5, (8,)), n * a * random.normal(next(k), (8,)))
    ),
    "branch": keyed(
        lambda k, a: (
            n := random.bernoulli(next(k)),
            lax.cond(n, lambda s: a * random.normal(s), random.gumbel, next(k)),
        )
    ),
    "copula": lambda key, a: -jnp.log1p(-jax.scipy.stats.norm.cdf(a * random.normal(key))),
    "constant": lambda key, a: (a * random.normal(key), 1.0),
    "folds in a loop": lambda key, a: steps(key, lambda own, x: jnp.abs(a * x + random.normal(own))),
    "fresh folds in a loop": lambda key, a: steps(key, lambda own, x: jnp.abs(a + random.normal(own))),
    "state as a parameter": lambda key, a: steps(key, lambda own, x: ppl.random.gamma(own, a + x)),
    "rejection": until_positive,
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_it_is_the_samplers_own_sample_with_its_density_and_their_gradient(name):
    f = SAMPLERS[name]
    apart = lambda a: (ppl.log_prob(f)(y := f(KEY, a), a), y)
    together = lambda a: ppl.sample_and_log_prob(f)(KEY, a)[::-1]
    found, expected = (jax.jit(lambda a, g=g: jax.jvp(g, [a], [1.0]))(0.7) for g in (together, apart))
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for pair in zip(*(jax.tree.leaves((value, slopes[0])) for value, slopes in (found, expected))):
        np.testing.assert_allclose(*pair, 1e-9, 1e-12, equal_nan=False)


def test_a_policy_that_saturates_has_the_right_entropy_and_slope(float32):
    policy = lambda key, mean: jnp.tanh(mean + random.normal(key, (3,)))
    keys = random.split(KEY, 50)
    scored = lambda mean: jax.vmap(ppl.sample_and_log_prob(policy), (0, None))(keys, mean)
    z = np.asarray(jax.vmap(lambda key: random.normal(key, (3,)))(keys), float)
    actions, logs = scored(12.0)
    assert np.median(actions) == actions.max()
    np.testing.assert_allclose(logs, (stats.norm.logpdf(z) + 2 * np.log(np.cosh(12 + z))).sum(1), 1e-5)
    np.testing.assert_allclose(jax.grad(lambda mean: scored(mean)[1].mean())(12.0), 6, 1e-5)


def test_nothing_is_inverted():
    f = lambda key: ppl.invertible(lambda x: x + jnp.tanh(x[::-1]) / 2)(random.normal(key, (2,)))
    assert "while" in jax.jit(ppl.log_prob(f)).lower(jnp.ones(2)).as_text()
    assert "custom_root" not in (text := str(jax.make_jaxpr(ppl.sample_and_log_prob(f))(KEY)))
    assert "while" not in text


@pytest.mark.parametrize("key", [random.PRNGKey(3), random.key(3, impl="rbg")], ids=["raw", "rbg"])
def test_other_kinds_of_key(key):
    y, log = ppl.sample_and_log_prob(lambda key, scale: scale * random.normal(key))(key, scale=2.0)
    np.testing.assert_allclose([y, log], [2 * random.normal(key), stats.norm.logpdf(y, 0, 2)], 1e-12)


def test_a_program_with_no_density_is_refused():
    with pytest.raises(ppl.NoDensityError, match="more than one draw"):
        ppl.sample_and_log_prob(lambda key: (random.normal(key), random.gumbel(key)))(KEY)


def test_a_distribution_object_uses_it(float32):
    law = ppl.as_distribution(lambda key: jnp.tanh(12 + random.normal(key)))
    z = np.asarray(jax.vmap(random.normal)(random.split(KEY, 4)), float)
    logs = law.experimental_sample_and_log_prob(4, seed=KEY)[1]
    np.testing.assert_allclose(logs, stats.norm.logpdf(z) + 2 * np.log(np.cosh(12 + z)), 1e-5)
