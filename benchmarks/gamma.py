"""`ppl.random` against JAX, TFP and NumPy. Every draw has its own shape, log-uniform on 0.01 to 100."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import ppl.random
from benchmarks.rows import Row
from benchmarks.timing import compare, in_new_process, interleaved, time_once

TITLE = "Gamma sampling"
LIBRARIES = {"ppl": ppl.random, "JAX": jax.random}
APPROXIMATE = "JAX, approximate"


def shapes(size, dtype):
    return np.exp(np.random.default_rng(0).uniform(np.log(0.01), np.log(100), size)).astype(dtype)


def jitted(function, key, alpha):
    return functools.partial(jax.jit(function), key, jnp.asarray(alpha))


def both(function_of, key, alpha):
    """A competitor for each library, from a function that is given the library."""
    return {name: jitted(function_of(library), key, alpha) for name, library in LIBRARIES.items()}


def require_uniform(name, levels, shape):
    """The samplers use their bits differently, so they agree in law. Draws of tiny shapes underflow."""
    if not stats.kstest(levels[shape > 0.2], "uniform").pvalue > 1e-4:
        raise ValueError(f"{name} draws from another law")


def check_gamma(name, draws, alpha):
    require_uniform(name, special.gammainc(alpha[:20_000], np.asarray(draws)[:20_000]), alpha[:20_000])


def timed(work, competitors, alpha, check=check_gamma):
    for name, function in competitors.items():
        draws = jax.block_until_ready(function())
        if name != APPROXIMATE:
            check(name, draws, alpha.astype(float))
    return rows(work, compare(competitors, budget=1.5), alpha.dtype)


def rows(work, seconds, dtype):
    own = seconds.pop("ppl")
    return [Row(f"{work}, {dtype}", name, own, theirs) for name, theirs in seconds.items()]


def by_numpy(alpha):
    return functools.partial(np.random.default_rng(1).standard_gamma, alpha, dtype=alpha.dtype)


def million(dtype):
    from tensorflow_probability.substrates.jax import distributions as tfd

    key, alpha = jax.random.key(0), shapes(10**6, dtype)
    competitors = both(lambda library: library.gamma, key, alpha)
    if "method" in inspect.signature(jax.random.gamma).parameters:
        competitors[APPROXIMATE] = jitted(
            functools.partial(jax.random.gamma, method="approximate"), key, alpha
        )
    competitors["TFP"] = jitted(lambda key, a: tfd.Gamma(a, dtype.type(1)).sample(seed=key), key, alpha)
    competitors["NumPy"] = by_numpy(alpha)
    return timed("1e6 draws", competitors, alpha)


def odd_size(dtype):
    """A size that no number of threads divides, where XLA's kernels are apt to lose their vectorisation."""
    alpha = shapes(1_000_003, dtype)
    competitors = {"ppl": jitted(ppl.random.gamma, jax.random.key(0), alpha), "NumPy": by_numpy(alpha)}
    return timed("1,000,003 draws", competitors, alpha)


def with_gradients(alpha):
    def sample_and_gradient(library):
        return lambda key, a: jax.jvp(lambda a: library.gamma(key, a), (a,), (jnp.ones_like(a),))

    return both(sample_and_gradient, jax.random.key(0), alpha)


def gradient(dtype):
    def check(name, found, alpha):
        draws, slopes = (np.asarray(array, float) for array in found)
        check_gamma(name, draws, alpha)
        a, x, slopes = (array[alpha > 0.2][:1000] for array in (alpha, draws, slopes))
        change = (special.gammainc(a * (1 + 1e-6), x) - special.gammainc(a * (1 - 1e-6), x)) / (2e-6 * a)
        if not np.allclose(slopes, -change / stats.gamma.pdf(x, a), rtol=1e-2, atol=0):
            raise ValueError(f"{name} has another gradient")

    alpha = shapes(50_000, dtype)
    return timed("5e4 draws with gradients", with_gradients(alpha), alpha, check)


def print_first_call(library, dtype):
    jax.config.update("jax_enable_x64", dtype == "float64")
    print(time_once(with_gradients(shapes(50_000, dtype))[library]))


def first_call(dtype):
    code = "from benchmarks import gamma; gamma.print_first_call('{}', '{}')"
    calls = {name: in_new_process(code.format(name, dtype)) for name in LIBRARIES}
    return rows("first call with gradients", interleaved(calls, 0, min_rounds=2), dtype)


def thousand(dtype):
    alpha = shapes(1000, dtype)
    competitors = both(lambda library: library.gamma, jax.random.key(0), alpha)
    return timed("1,000 draws", competitors, alpha)


def vmap(dtype):
    keys, alpha = jax.random.split(jax.random.key(0), 10_000), shapes(10_000, dtype)
    competitors = both(lambda library: jax.vmap(library.gamma), keys, alpha)
    return timed("`vmap` over 1e4 keys", competitors, alpha)


def dirichlet(dtype):
    def check(name, draws, alpha):
        own, rest = alpha[:5000, 0], alpha[:5000, 1:].sum(1)
        require_uniform(name, special.betainc(own, rest, np.asarray(draws)[:5000, 0]), np.minimum(own, rest))

    alpha = shapes((100_000, 10), dtype)
    competitors = both(lambda library: library.dirichlet, jax.random.key(0), alpha)
    return timed("`dirichlet`, 1e5 by 10", competitors, alpha, check)


def scalar_loop(dtype):
    def chain(library):
        def step(key, a):
            key, subkey = jax.random.split(key)
            return key, library.gamma(subkey, a)

        return lambda key, alpha: jax.lax.scan(step, key, alpha)[1]

    alpha = shapes(1000, dtype)
    return timed("1,000 scalar draws in a `scan`", both(chain, jax.random.key(0), alpha), alpha)


def in_both_widths(case):
    for name in ("float32", "float64"):
        with jax.enable_x64(name == "float64"):
            yield from case(np.dtype(name))


CASES = {
    case.__name__: functools.partial(in_both_widths, case)
    for case in (million, odd_size, gradient, first_call, thousand, vmap, dirichlet, scalar_loop)
}
