"""Derived densities against careful hand-written ones, and the cost of deriving them."""

import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.scipy import special
from pairs import is_chosen, race
from timing import compare

import ppl

KEY, SIZE = random.key(0), 1_000_000
rng = np.random.default_rng(0)


def normal_log_density(z):
    return -0.5 * jnp.sum(z**2) - z.size * np.log(2 * np.pi) / 2


def against_hand(title, sampler, by_hand, parameters, *data):
    sample = sampler(KEY, parameters, *data)
    derived = lambda parameters, y, *data: ppl.log_prob(sampler)(y, parameters, *data)
    race(title, {"ppl": derived, "hand-written": by_hand}, parameters, sample, *data)


def log_normal():
    def by_hand(p, y):
        log_y = jnp.log(jnp.where(y > 0, y, 1))
        terms = -0.5 * ((log_y - p[0]) / p[1]) ** 2 - log_y
        return jnp.where(y <= 0, -jnp.inf, terms).sum() - SIZE * (jnp.log(p[1]) + np.log(2 * np.pi) / 2)

    sampler = lambda key, p: jnp.exp(p[0] + p[1] * random.normal(key, (SIZE,)))
    against_hand("log-normal", sampler, by_hand, (0.3, 0.8))


def gamma_regression():
    def sampler(key, p, x):
        return ppl.random.gamma(key, p[0], (SIZE,)) * jnp.exp(x @ p[1]) / p[0]

    def by_hand(p, y, x):
        shape, eta, safe = p[0], x @ p[1], jnp.where(y > 0, y, 1)
        terms = (shape - 1) * jnp.log(safe) - shape * (eta + safe * jnp.exp(-eta))
        return jnp.where(y <= 0, -jnp.inf, terms).sum() + SIZE * (
            shape * jnp.log(shape) - special.gammaln(shape)
        )

    against_hand(
        "gamma regression", sampler, by_hand, (2.5, rng.normal(size=5) / 4), rng.normal(size=(SIZE, 5))
    )


def walk():
    def by_hand(p, y):
        steps = jnp.diff(y, prepend=jnp.zeros((len(y), 1)))
        return normal_log_density((steps - p[0]) / p[1]) - y.size * jnp.log(p[1])

    sampler = lambda key, p: jnp.cumsum(p[0] + p[1] * random.normal(key, (SIZE // 1000, 1000)), 1)
    against_hand("1,000-step walk", sampler, by_hand, (0.1, 0.5))


def coupling():
    def network(layer, a):
        return jnp.split(jnp.tanh(a @ layer[0]) @ layer[1], 2, 1)

    def sampler(key, layers):
        a, b = jnp.split(random.normal(key, (SIZE // 64, 64)), 2, 1)
        for layer in layers:
            shift, log_scale = network(layer, a)
            a, b = b * jnp.exp(log_scale) + shift, a
        return jnp.concatenate([a, b], 1)

    def by_hand(layers, y):
        (a, b), total = jnp.split(y, 2, 1), 0.0
        for layer in reversed(layers):
            shift, log_scale = network(layer, b)
            a, b, total = b, (a - shift) * jnp.exp(-log_scale), total - log_scale.sum()
        return total + normal_log_density(a) + normal_log_density(b)

    layers = [(rng.normal(size=(32, 32)) / 8, rng.normal(size=(32, 64)) / 30) for _ in range(10)]
    against_hand("10-layer coupling flow", sampler, by_hand, layers)


def chain(equations, size):
    def sampler(key, scale):
        x = random.normal(key, (size,))
        for _ in range(equations // 4):
            x = jnp.arcsinh(jnp.sinh(x * scale + 0.1))
        return x

    return sampler


def deriving():
    def derive(equations, size=10):
        y = jax.ShapeDtypeStruct((size,), float)
        return lambda: jax.eval_shape(ppl.log_prob(chain(equations, size)), y, 0.9)

    trace = lambda: jax.eval_shape(chain(10_000, 10), KEY, 0.9)
    calls = {"trace": trace, "large": derive(10_000), "small": derive(1000), "wide": derive(1000, 10**8)}
    best = {name: timing.best for name, timing in compare(calls, rounds=2).items()}
    print(f"deriving 10,000 equations   {best['large'] / best['trace']:6.2f} x JAX's tracing")
    print(f"deriving 10,000 equations   {best['large'] / best['small']:6.2f} x 1,000 equations")
    print(f"deriving for 1e8 elements   {best['wide'] / best['small']:6.2f} x 10 elements")


def importing():
    code = "import jax, time; t = time.process_time(); import ppl; print(time.process_time() - t)"
    with tempfile.TemporaryDirectory() as bytecode:  # an installed package has its bytecode
        command = [sys.executable, "-E", "-X", f"pycache_prefix={bytecode}", "-c", code]
        seconds = min(float(subprocess.check_output(command)) for _ in range(5))
    print(f"import ppl, after jax       {seconds:6.3f} s")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for benchmark in (log_normal, gamma_regression, walk, coupling, deriving, importing):
        if is_chosen(benchmark.__name__):
            benchmark()
