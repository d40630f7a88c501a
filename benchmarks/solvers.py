"""Densities derived through loops, flows and matrices, against hand-written code and other libraries."""

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax, nn, random
from numpyro.contrib.control_flow import scan as numpyro_scan
from numpyro.infer.util import log_density
from pairs import is_chosen, race
from timing import compare

import ppl

KEY, STEPS = random.key(0), 100_000
rng = np.random.default_rng(0)


def normal_terms(x, variance):
    return -0.5 * (x**2 / variance + jnp.log(2 * np.pi * variance))


def against(title, sampler, peers, parameters):
    derived = lambda parameters, y: ppl.log_prob(sampler)(y, parameters)
    race(title, {"ppl": derived, **peers}, parameters, jax.jit(sampler)(KEY, parameters))


def ar_sampler(key, p, steps=STEPS):
    def step(history, key):
        y = p[0] @ history + p[1] * random.normal(key)
        return jnp.append(y, history[:-1]), y

    return lax.scan(step, jnp.zeros(5), random.split(key, steps))[1]


def autoregression():
    def vectorised(p, y):
        padded = jnp.pad(y, (5, 0))
        mean = sum(p[0][lag] * padded[4 - lag : -1 - lag] for lag in range(5))
        return normal_terms(y - mean, p[1] ** 2).sum()

    def model(p, y):
        def step(history, value):
            value = numpyro.sample("y", numpyro.distributions.Normal(p[0] @ history, p[1]), obs=value)
            return jnp.append(value, history[:-1]), None

        numpyro_scan(step, jnp.zeros(5), y)

    peers = {
        "hand-vectorised": vectorised,
        "NumPyro's scan": lambda p, y: log_density(model, (p, y), {}, {})[0],
    }
    against("AR(5)", ar_sampler, peers, (np.array([0.5, -0.2, 0.1, 0.1, -0.1]), 0.7))


def garch_sampler(key, p, steps=STEPS):
    def step(variance, noise):
        y = jnp.sqrt(variance) * noise
        return p[0] + p[1] * y**2 + p[2] * variance, y

    return lax.scan(step, 1.0, random.normal(key, (steps,)))[1]


def garch():
    def by_hand(p, y):
        variances = lax.scan(lambda v, y: (p[0] + p[1] * y**2 + p[2] * v, v), 1.0, y)[1]
        return normal_terms(y, variances).sum()

    against("GARCH(1,1)", garch_sampler, {"hand-written scan": by_hand}, (0.2, 0.3, 0.5))


def arma():
    def sampler(key, p):
        def step(carry, error):
            y = p[0] * carry[0] + p[1] * carry[1] + error
            return (y, error), y

        return lax.scan(step, (0.0, 0.0), p[2] * random.normal(key, (STEPS,)))[1]

    def by_hand(p, y):
        def step(carry, y):
            error = y - p[0] * carry[0] - p[1] * carry[1]
            return (y, error), error

        return normal_terms(lax.scan(step, (0.0, 0.0), y)[1], p[2] ** 2).sum()

    against("ARMA(1,1)", sampler, {"hand-written scan": by_hand}, (0.6, -0.3, 0.5))


def network(layer, x):
    return (nn.relu(nn.relu(x @ layer[0]) @ layer[1]) @ layer[2]).reshape(*x.shape, -1)


def spline(x, raw, bound=5.0):
    """Rational-quadratic, parametrised as distrax's is, with the identity for tails."""
    bins = raw.shape[-1] // 3

    def edges(part):
        sizes = nn.softmax(part) * (2 * bound - bins * 1e-4) + 1e-4
        return jnp.pad(
            jnp.cumsum(sizes[..., :-1], -1) - bound, [(0, 0), (0, 0), (1, 1)], constant_values=(-bound, bound)
        )

    xs, ys = edges(raw[..., :bins]), edges(raw[..., bins : 2 * bins])
    slopes = nn.softplus(raw[..., 2 * bins + 1 : -1] + np.log(np.expm1(1 - 1e-4)).item()) + 1e-4
    slopes = jnp.pad(slopes, [(0, 0), (0, 0), (1, 1)], constant_values=1.0)
    inside = jnp.clip(x, -bound, bound)
    k = jnp.sum(inside[..., None] >= xs[..., 1:-1], -1, keepdims=True)
    (x0, x1), (y0, y1), (d0, d1) = (
        [jnp.take_along_axis(t, i, -1)[..., 0] for i in (k, k + 1)] for t in (xs, ys, slopes)
    )
    s, t = (y1 - y0) / (x1 - x0), (inside - x0) / (x1 - x0)
    y = y0 + (y1 - y0) * (s * t**2 + d0 * t * (1 - t)) / (s + (d0 + d1 - 2 * s) * t * (1 - t))
    return jnp.where(jnp.abs(x) < bound, y, x)


def flow(title, outputs, transform, bijector):
    masks = [np.arange(64) % 2 == parity % 2 for parity in range(8)]

    def sampler(key, layers):
        x = random.normal(key, (4096, 64))
        for mask, layer in zip(masks, layers):
            x = mask * x + ~mask * transform(x, network(layer, mask * x))
        return x

    def by_distrax(layers, y):
        steps = [
            distrax.MaskedCoupling(m, lambda x, w=w: network(w, x), bijector) for m, w in zip(masks, layers)
        ]
        base = distrax.MultivariateNormalDiag(jnp.zeros(64))
        return distrax.Transformed(base, distrax.Chain(steps[::-1])).log_prob(y).sum()

    shapes = [(64, 128), (128, 128), (128, 64 * outputs)]
    with jax.enable_x64(False):
        layers = [[jnp.asarray(rng.normal(size=shape) / 16) for shape in shapes] for _ in masks]
        against(title, sampler, {"distrax": by_distrax}, layers)


def masked_coupling():
    affine = lambda x, raw: x * jnp.exp(raw[..., 1]) + raw[..., 0]
    flow(
        "masked coupling flow",
        2,
        affine,
        lambda raw: distrax.ScalarAffine(raw[..., 0], log_scale=raw[..., 1]),
    )


def spline_flow():
    flow("spline flow", 25, spline, lambda raw: distrax.RationalQuadraticSpline(raw, -5.0, 5.0, "identity"))


def matrix():
    def by_hand(w, y):
        return normal_terms(jnp.linalg.solve(w.T, y.T), 1.0).sum() - len(y) * jnp.linalg.slogdet(w)[1]

    sampler = lambda key, w: random.normal(key, (10_000, 256)) @ w
    against("x @ W", sampler, {"solve and slogdet": by_hand}, rng.normal(size=(256, 256)))


def compiling():
    def derive(sampler, p, steps):
        y = jax.ShapeDtypeStruct((steps,), float)
        return lambda: (
            jax.jit(jax.value_and_grad(lambda p, y: ppl.log_prob(sampler)(y, p, steps))).lower(p, y).compile()
        )

    for name, sampler, p in (
        ("AR(5)", ar_sampler, (np.ones(5), 1.0)),
        ("GARCH", garch_sampler, (0.2, 0.3, 0.5)),
    ):
        times = compare({steps: derive(sampler, p, steps) for steps in (100, STEPS)}, rounds=3)
        print(f"derive and compile {name:<9}{times[STEPS].best / times[100].best:6.2f} x 100 steps")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for benchmark in (autoregression, garch, arma, masked_coupling, spline_flow, matrix, compiling):
        if is_chosen(benchmark.__name__):
            benchmark()
