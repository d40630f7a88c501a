"""Derived code grows in proportion to the program, where a naive derivation would multiply it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import stats

import ppl
from ppl._src.ir.flatten import flatten
from ppl._src.ir.matching import vocabulary


def size_of(function, *args):
    return len(flatten(jax.make_jaxpr(function)(*args)).pruned().equations)


def folded(fold, depth):
    def sampler(key, shift):
        x = random.normal(key)
        for level in range(depth):
            x = fold(x - shift * 0.7**level)
        return x

    return sampler


@pytest.mark.parametrize(("fold", "root"), [(jnp.abs, lambda y: y), (jnp.square, jnp.sqrt)])
def test_nested_folds(fold, root):
    def by_recursion(y, shift, level=4):
        if level < 0:
            return jax.scipy.stats.norm.pdf(y)
        size, slope = jax.value_and_grad(root)(jnp.where(y > 0, y, 1.0))
        sides = sum(by_recursion(side * size + shift * 0.7**level, shift, level - 1) for side in (1, -1))
        return jnp.where(y > 0, slope * sides, 0)

    density = ppl.log_prob(folded(fold, 5))
    ours, theirs = (
        jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1)), (0, None)))(np.array([0.01, 0.1, 0.9]), 1.0)
        for f in (density, lambda y, shift: jnp.log(by_recursion(y, shift)))
    )
    np.testing.assert_allclose(jax.tree.leaves(ours), jax.tree.leaves(theirs), rtol=1e-9)
    assert jax.jit(jax.value_and_grad(density, 1))(-0.1, 1.0) == (-np.inf, 0)
    assert size_of(density, 0.1, 1.0) < 2.5 * size_of(ppl.log_prob(folded(fold, 3)), 0.1, 1.0)


def test_the_distribution_function_of_nested_folds():
    sampler = folded(jnp.abs, 4)
    draws = jax.vmap(sampler, (0, None))(random.split(random.key(0), 200_000), 1.0)
    assert np.exp(ppl.log_cdf(sampler)(0.2, 1.0)) == pytest.approx(float((draws <= 0.2).mean()), abs=0.005)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_python_loop_of_hidden_normals(is_compiled):
    def density(steps):
        def sampler(key, phi):
            state, seen = 1.0, []
            for own in random.split(key, steps):
                first, second = random.split(own)
                state = phi * state + random.normal(first)
                seen.append(state + 0.5 * random.normal(second))
            return jnp.stack(seen)

        return lambda phi: ppl.log_prob(sampler)(np.sin(np.arange(steps)), phi)

    times = np.arange(24)
    loadings = np.tri(24) * 0.9 ** np.subtract.outer(times, times)
    law = stats.multivariate_normal(0.9 ** (times + 1), loadings @ loadings.T + 0.25 * np.eye(24))
    assert density(24)(0.9) == pytest.approx(law.logpdf(np.sin(times)), rel=1e-12)
    assert size_of(density(24), 0.9) < 2.2 * size_of(density(12), 0.9)
    if is_compiled:  # XLA may repeat a chain of steps in each of its readers
        lines = lambda steps: jax.jit(jax.grad(density(steps))).lower(0.9).compile().as_text().count("\n")
        assert lines(72) < 2.2 * lines(36)


def test_a_python_loop_with_a_diffuse_start_in_float32(float32):
    def sampler(key, drift):
        keys = iter(random.split(key, 49))
        state, seen = 1000 * random.normal(next(keys)), []
        for _ in range(24):
            state += drift * random.normal(next(keys))
            seen.append(state + 0.125 * random.normal(next(keys)))
        return jnp.stack(seen)

    y, times = 2000 + np.arange(24) % 3.0, np.arange(1, 25)
    covariance = 1e6 + np.minimum.outer(times, times) + np.eye(24) / 64
    expected = -0.5 * (np.linalg.slogdet(2 * np.pi * covariance)[1] + y @ np.linalg.solve(covariance, y))
    assert ppl.log_prob(sampler)(y, 1.0) == pytest.approx(expected, rel=1e-4)


def test_to_cut_off_zero_takes_no_incomplete_integral():
    def counts(key, shape):
        first, second = random.split(key)
        return random.poisson(first, 1e-3 * random.gamma(second, shape, (3,)))

    density, y = ppl.log_prob(ppl.truncate(counts, low=1), reduce=False), np.array([0, 1, 4])
    law = stats.nbinom(2.5, 1 / 1.001)
    assert density(y, 2.5) == pytest.approx(np.where(y > 0, law.logpmf(y) - law.logsf(0), -np.inf), rel=1e-10)
    assert not {"scan", "while"} & vocabulary(jax.make_jaxpr(density)(y, 2.5).eqns)


@pytest.mark.parametrize(
    "test", [lambda n: n > 0, lambda n: n >= 1, lambda n: n != 0, lambda n: ~(n < 1), lambda n: n > 1]
)
def test_whether_a_count_is_zero(test, float32):
    rates, least = np.float32([1e-20, 0.3, 80]), 1 if test(np.int32(1)) else 2
    density = ppl.log_prob(lambda key, rates: test(random.poisson(key, rates)), reduce=False)
    for flag, tail in ((True, stats.poisson.logsf), (False, stats.poisson.logcdf)):
        assert density(np.full(3, flag), rates) == pytest.approx(
            tail(least - 1, rates.astype(float)), rel=1e-5
        )
    assert ("scan" in vocabulary(jax.make_jaxpr(density)(np.ones(3, bool), rates).eqns)) == (least == 2)
