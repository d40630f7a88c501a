"""Derived functions under JAX's other settings, at empty sizes, in narrow types and from several threads."""

import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random
from jax.scipy import special
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, run

SCALES = np.array([[0.5, 2.0]])
SAMPLE = {"size": np.array([[0.4, 3.0]] * 3), "walk": np.array([0.3, -0.2, 0.5]), "hits": np.array([0, 2, 5])}


def program(key, slope, count=3):
    first, second, third = random.split(key, 3)

    def step(previous, key):
        value = slope * previous + random.normal(key)
        return value, value

    return {
        "size": SCALES * random.gamma(first, 2.5, (count, 2)),
        "walk": lax.scan(step, 0.0, random.split(second, count))[1],
        "hits": random.binomial(random.fold_in(third, 7), 5, nn.sigmoid(slope), (count,)),
    }


def exact(slope):
    walk = SAMPLE["walk"]
    return (
        stats.gamma.logpdf(SAMPLE["size"], 2.5, scale=SCALES).sum()
        + stats.norm.logpdf(walk, slope * np.append(0, walk[:-1])).sum()
        + stats.binom.logpmf(SAMPLE["hits"], 5, stats.logistic.cdf(slope)).sum()
    )


GENERATORS = {
    "rbg": lambda: jax.default_prng_impl("rbg"),
    "unsafe_rbg": lambda: jax.default_prng_impl("unsafe_rbg"),
    "older threefry": lambda: jax.threefry_partitionable(False),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_other_generators(name):
    with GENERATORS[name]():
        assert_close(run(ppl.log_prob(program), SAMPLE, 0.6), exact(0.6))


def test_debug_nans_and_strict_rank_promotion():
    censored = lambda key, rate: jnp.minimum(random.gamma(key, 1.0, (2,)) / rate, 2.0)
    with jax.debug_nans(True), jax.numpy_rank_promotion("raise"):
        value, slope = jax.value_and_grad(ppl.log_prob(program), 1)(SAMPLE, 0.6)
        by_rate = jax.grad(ppl.log_prob(censored), 1)(np.array([0.5, 2.0]), 1.0)
        by_y = jax.grad(ppl.ildj(nn.softplus))(0.7)
    assert_close([value, slope], [exact(0.6), (exact(0.60001) - exact(0.59999)) / 2e-5], 1e-8)
    assert_close([by_rate, by_y], [1 - 2.5, -1 / np.expm1(0.7)])


def test_empty_arrays_and_loops_of_no_steps():
    empty = jax.tree.map(lambda array: array[:0], SAMPLE)
    total = ppl.log_prob(lambda key, slope: program(key, slope, 0))
    assert_close(run(jax.value_and_grad(total, 1), empty, 0.6), (0.0, 0.0))
    filtered = lambda x: lax.scan(lambda c, v: (c / 2 + v, jnp.exp(c / 2 + v)), 0.0, x)[1]
    for f in (filtered, lambda x: jnp.cumsum(jnp.tanh(x)), lambda x: x + jnp.exp(x)):
        assert_close(run(ppl.inverse_and_ildj(f), np.zeros(0)), (np.zeros(0), 0.0))
    repeated = lambda x: lax.scan(lambda c, _: (jnp.exp(c), None), x, length=0)[0]
    assert_close(run(ppl.inverse_and_ildj(repeated), -0.4), (-0.4, 0.0))


def test_python_numbers_do_not_widen_float32():
    f = lambda key, scale: 2.0 + scale * random.gamma(key, 3, dtype=jnp.float32)
    found = run(ppl.log_prob(f), np.float32(3), 0.5)
    x, ildj = run(ppl.inverse_and_ildj(lambda x: 2 * jnp.exp(x) + 1.5), np.float32(3))
    assert found.dtype == x.dtype == ildj.dtype == np.float32
    assert_close([found, x, ildj], [stats.gamma.logpdf(3, 3, 2, 0.5), np.log(0.75), -np.log(1.5)], 1e-6)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision(dtype):
    y, eps = jnp.array([0.25, 0.75], dtype), float(jnp.finfo(dtype).eps)
    x, terms = run(ppl.inverse_and_ildj(special.erfc, reduce_ildj=False), y)
    law, exact_y = stats.norm(0, 0.5**0.5), np.float64(y)
    assert x.dtype == terms.dtype == dtype
    assert_close(
        np.float64([x, terms]),
        np.array([law.isf(exact_y / 2), -np.log(2 * law.pdf(law.isf(exact_y / 2)))]),
        eps,
    )
    found = run(ppl.log_prob(lambda key: random.beta(key, 2.0, 3.0, (2,), dtype)), y)
    assert_close(np.float64(found), stats.beta.logpdf(exact_y, 2, 3).sum(), eps)


def test_threads_derive_and_refuse_at_once():
    total, barrier = ppl.log_prob(program), threading.Barrier(4)

    def work(i):
        barrier.wait()
        if i % 2:
            derive, error = [(ppl.inverse, ppl.NonInvertibleError), (ppl.log_prob, ppl.NoDensityError)][
                i // 2
            ]
            with pytest.raises(error):
                derive([jnp.floor, lambda key: random.normal(key) + random.normal(key) ** 3][i // 2])(1.0)
        return total(SAMPLE, i / 5)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, range(4))), [exact(i / 5) for i in range(4)])


# name: (program of a parameter, a sample at which its density has overflowed or meets an edge)
EXTREMES = {
    "gumbel": (lambda k, loc: loc + random.gumbel(k), -800.0),
    "loggamma": (lambda k, a: random.loggamma(k, a), 800.0),
    "log of a gamma": (lambda k, a: jnp.log(random.gamma(k, a)), 800.0),
    "asinh of a laplace": (lambda k, loc: jnp.arcsinh(loc + random.laplace(k)), 800.0),
    "generalized normal": (lambda k, p: random.generalized_normal(k, p), 1e300),
    "poisson of a log": (lambda k, t: random.poisson(k, jnp.exp(1e3 * t)), 3.0),
    "f at zero": (lambda k, n: random.f(k, 2.0, n), 0.0),
    "beta at zero": (lambda k, b: random.beta(k, 1.0, b), 0.0),
    "triangular at an end": (lambda k, right: random.triangular(k, 0.0, 1.0, right), 0.0),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_no_nan_in_the_gradient_at_an_extreme(name):
    f, sample = EXTREMES[name]
    assert not np.isnan(jax.tree.leaves(run(jax.value_and_grad(ppl.log_prob(f), (0, 1)), sample, 2.0))).any()


def test_keys_that_coincide_only_under_another_generator_are_refused():
    fold = random.fold_in
    reordered = lambda k: (random.normal(fold(fold(k, 1), 2)), random.normal(fold(fold(k, 2), 1)))
    lone_split = lambda k: (random.normal(random.split(k, 1)[0]), random.normal(fold(k, 1)))
    for f, setting in [(reordered, GENERATORS["unsafe_rbg"]), (lone_split, GENERATORS["older threefry"])]:
        assert_close(run(ppl.log_prob(f), (0.3, 0.3)), 2 * stats.norm.logpdf(0.3))
        with setting():
            assert np.ptp(f(random.key(0))) == 0
            with pytest.raises(ppl.NoDensityError, match="key"):
                ppl.log_prob(f)((0.3, 0.3))
