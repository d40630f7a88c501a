"""Time `ppl.random` against JAX, TFP and NumPy: `python benchmarks/gamma.py [case ...]`.

Every draw has its own shape, log-uniform on 0.01 to 100. Each line gives the median time of a call and, for
each peer, how many times longer it takes in the same run.
"""

import argparse
import functools
import inspect
import statistics
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import compare, format_seconds, time_once

import ppl.random

LIBRARIES = {"ppl": ppl.random, "jax": jax.random}


def shapes(size, dtype):
    return np.exp(np.random.default_rng(0).uniform(np.log(0.01), np.log(100), size)).astype(dtype)


def jitted(function, key, alpha):
    return functools.partial(jax.jit(function), key, jnp.asarray(alpha))


def both(function_of, key, alpha):
    """A competitor for each library, from a function that is given the library."""
    return {name: jitted(function_of(library), key, alpha) for name, library in LIBRARIES.items()}


def million(dtype):
    from tensorflow_probability.substrates.jax import distributions as tfd

    key, alpha = jax.random.key(0), shapes(10**6, dtype)
    competitors = both(lambda library: library.gamma, key, alpha)
    if "method" in inspect.signature(jax.random.gamma).parameters:
        competitors["jax approximate"] = jitted(
            functools.partial(jax.random.gamma, method="approximate"), key, alpha
        )
    competitors["tfp"] = jitted(lambda key, a: tfd.Gamma(a, dtype(1)).sample(seed=key), key, alpha)
    competitors["numpy"] = functools.partial(np.random.default_rng(0).standard_gamma, alpha, dtype=dtype)
    return competitors


def odd_size(dtype):
    """A size that no number of threads divides, where XLA's kernels are apt to lose their vectorisation."""
    alpha = shapes(1_000_003, dtype)
    numpy = functools.partial(np.random.default_rng(0).standard_gamma, alpha, dtype=dtype)
    return {"ppl": jitted(ppl.random.gamma, jax.random.key(0), alpha), "numpy": numpy}


def gradient(dtype):
    def sample_and_gradient(library):
        return lambda key, a: jax.jvp(lambda a: library.gamma(key, a), (a,), (jnp.ones_like(a),))

    return both(sample_and_gradient, jax.random.key(0), shapes(50_000, dtype))


def thousand(dtype):
    return both(lambda library: library.gamma, jax.random.key(0), shapes(1000, dtype))


def vmap(dtype):
    keys = jax.random.split(jax.random.key(0), 10_000)
    return both(lambda library: jax.vmap(library.gamma), keys, shapes(10_000, dtype))


def dirichlet(dtype):
    return both(lambda library: library.dirichlet, jax.random.key(0), shapes((100_000, 10), dtype))


def scalar_loop(dtype):
    def chain(library):
        def step(key, a):
            key, subkey = jax.random.split(key)
            return key, library.gamma(subkey, a)

        return lambda key, alpha: jax.lax.scan(step, key, alpha)[1]

    return both(chain, jax.random.key(0), shapes(1000, dtype))


CASES = {
    case.__name__: case for case in (million, odd_size, gradient, thousand, vmap, dirichlet, scalar_loop)
}


def first_call(dtype, rounds=3):
    """Median seconds for the first call of the `gradient` case, each time in a new process."""
    seconds = {name: [] for name in LIBRARIES}
    for _ in range(rounds):
        for name in LIBRARIES:
            command = [sys.executable, __file__, "--time-first-call", name, "--dtype", dtype.__name__]
            seconds[name].append(float(subprocess.run(command, check=True, capture_output=True).stdout))
    return {name: statistics.median(times) for name, times in seconds.items()}


def report(case, dtype):
    if case == "first_call":
        seconds = first_call(dtype)
    else:
        seconds = {name: timing.median for name, timing in compare(CASES[case](dtype), rounds=7).items()}
    own = seconds.pop("ppl")
    ratios = ", ".join(f"{name} {time / own:.3g}x" for name, time in seconds.items())
    print(f"{case:12} {dtype.__name__}  ppl {format_seconds(own):>8}  {ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}, first_call; by default all")
    parser.add_argument("--dtype", choices=["float32", "float64"], help="by default both")
    parser.add_argument("--time-first-call", choices=LIBRARIES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - {*CASES, "first_call"}:
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    for name in [arguments.dtype] if arguments.dtype else ["float32", "float64"]:
        dtype = np.dtype(name).type
        jax.config.update("jax_enable_x64", name == "float64")
        if arguments.time_first_call:
            print(time_once(gradient(dtype)[arguments.time_first_call]))
            continue
        for case in arguments.cases or [*CASES, "first_call"]:
            report(case, dtype)


if __name__ == "__main__":
    main()
