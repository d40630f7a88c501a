"""Constants settle choices, and nothing else changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import special, stats

import ppl
from ppl._src.inversion.terms import overwritten
from ppl._src.ir.flatten import flat
from ppl._src.simplify.folding import with_constants_folded
from ppl._src.special.normal import log_normal_beyond

X = np.array([0.5, -1.0, np.inf, np.nan, 2.0])


def names_in(program):
    return [step.primitive.name for step in program.equations]


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: jnp.where(jnp.ones(5) * 2 > 1, jnp.sin(x), jnp.cos(x)), ["sin"]),
        (lambda x: jnp.where((x > 0) & np.zeros(5, bool), jnp.sin(x), x * 1 + 0), []),
        (lambda x: jnp.where(overwritten(jnp.ones(5, bool), 0.0, jnp.ones(5)) == 0, x, -x), []),
        (lambda x: jnp.where(jnp.isnan(x.astype(int)), 1, jnp.exp(x)), ["exp"]),
        (lambda x: x * 0, ["mul"]),
        (lambda x: x != x, ["ne"]),
        (lambda x: jnp.where(X > 0, x, -x), ["neg", "select_n"]),
        (lambda x: x * np.ones(5), ["mul"]),  # data that happen to be alike must not change the code
        (lambda x: log_normal_beyond(x) - log_normal_beyond(x), ["custom_jvp_call", "sub"]),
    ],
)
def test_what_is_left(function, left):
    program = with_constants_folded(flat(function, X))
    assert names_in(program) == left
    np.testing.assert_array_equal(program(X)[0], function(jnp.asarray(X)))


def test_a_users_rules_stay_apart():
    def scaled_slope(factor):
        same = jax.custom_jvp(lambda x: x)
        same.defjvps(lambda change, *_: factor * change)
        return same

    program = with_constants_folded(flat(lambda x: scaled_slope(2.0)(x) + scaled_slope(3.0)(x), 1.0))
    assert jax.grad(lambda x: program(x)[0])(1.0) == 5


def test_each_value_of_a_label_scores_only_its_own_case(float32):
    def sampler(key, share, rates):
        first, second = random.split(key)
        return random.bernoulli(first, share, rates.shape) * random.poisson(second, rates)

    rates, y = np.linspace(0.1, 40, 200), np.arange(200) % 7
    terms = np.log(0.7) + stats.poisson.logpmf(y, rates)
    expected = special.logsumexp([terms, np.where(y == 0, np.log(0.3), -np.inf)], 0).sum()
    density = lambda y, share: ppl.log_prob(sampler)(y, share, rates)
    assert jax.jit(density)(y, 0.7) == pytest.approx(expected, rel=1e-6)
    assert jax.jit(jax.value_and_grad(density, 1))(y - 1, 0.7) == (-np.inf, 0)
    plain = lambda y: ppl.log_prob(random.poisson)(y, rates)
    dear = lambda program: names_in(program).count("quick_log")
    assert dear(flat(density, y, 0.7)) == dear(flat(plain, y)) + 1
