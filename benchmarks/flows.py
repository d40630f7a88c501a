"""Flows written as their forward pass alone, against their own libraries, and a matrix against a solve."""

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flowjax.bijections import RationalQuadraticSpline
from flowjax.distributions import StandardNormal
from flowjax.flows import masked_autoregressive_flow
from jax import nn, random

import ppl
from benchmarks.catalogue.common import normal_sum
from benchmarks.rows import Entrant, Peer, race, race_sampler

TITLE = "Flows and matrices"
BATCH, LAYERS = 4096, 8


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


def coupling(outputs, transform, bijector):
    """A sampler, distrax's distribution for the same weights, and some weights."""
    masks = [np.arange(64) % 2 == parity % 2 for parity in range(LAYERS)]

    def sampler(key, layers):
        x = random.normal(key, (BATCH, 64))
        for mask, layer in zip(masks, layers):
            x = mask * x + ~mask * transform(x, network(layer, mask * x))
        return x

    def by_distrax(layers):
        steps = [
            distrax.MaskedCoupling(m, lambda x, w=w: network(w, x), bijector) for m, w in zip(masks, layers)
        ]
        base = distrax.MultivariateNormalDiag(jnp.zeros(64))
        return distrax.Transformed(base, distrax.Chain(steps[::-1]))

    rng = np.random.default_rng(0)
    shapes = [(64, 128), (128, 128), (128, 64 * outputs)]
    return sampler, by_distrax, [[np.float32(rng.normal(size=shape) / 16) for shape in shapes] for _ in masks]


def affine_coupling():
    affine = lambda x, raw: x * jnp.exp(raw[..., 1]) + raw[..., 0]
    return coupling(2, affine, lambda raw: distrax.ScalarAffine(raw[..., 0], log_scale=raw[..., 1]))


def spline_coupling():
    return coupling(25, spline, lambda raw: distrax.RationalQuadraticSpline(raw, -5.0, 5.0, "identity"))


def scored(work, sampler, by_distrax, layers, **budget):
    peer = Peer("distrax", lambda layers, y: by_distrax(layers).log_prob(y).sum())
    with jax.enable_x64(False):
        return race_sampler(work, sampler, [peer], layers, **budget)


def drawn(work, sampler, by_distrax, layers, **budget):
    """A variational bound, which reads both the sample and its density."""
    bound = lambda y, log_density: log_density.sum() + jnp.sum(y**2) / 2
    derived = lambda layers, key: bound(*ppl.sample_and_log_prob(sampler)(key, layers))
    own = lambda layers, key: bound(*by_distrax(layers).sample_and_log_prob(seed=key, sample_shape=BATCH))
    with jax.enable_x64(False):
        ours, theirs = (Entrant(f, layers, random.key(0)) for f in (derived, own))
        return race(work, ours, {Peer("distrax", own): theirs}, **budget)


def masked_coupling():
    return scored("8-layer masked coupling flow", *affine_coupling())


def spline_flow():
    return scored("8-layer spline flow, 8 bins", *spline_coupling(), min_rounds=2)


def sampled_coupling():
    return drawn("`sample_and_log_prob`, masked coupling", *affine_coupling())


def sampled_spline():
    return drawn("`sample_and_log_prob`, spline flow", *spline_coupling(), min_rounds=2)


def autoregressive(work, transformer=None, **budget):
    """FlowJAX's own flow, with its masks as arguments, as they are in training."""
    with jax.enable_x64(False):
        base = StandardNormal((64,))
        options = {"flow_layers": LAYERS, "nn_width": 128, "nn_depth": 2}
        flow = masked_autoregressive_flow(
            random.key(0), base_dist=base, transformer=transformer and transformer(), **options
        )
        arrays, static = eqx.partition(flow, eqx.is_array)
        weights, masks = eqx.partition(arrays, eqx.is_inexact_array)

        def derived(weights, y, masks):
            bijection = eqx.combine(weights, masks, static).bijection
            sampler = lambda key: bijection.transform(random.normal(key, (64,)))
            return jax.vmap(ppl.log_prob(sampler))(y).sum()

        own = lambda weights, y, masks: eqx.combine(weights, masks, static).log_prob(y).sum()
        arguments = weights, random.normal(random.key(1), (BATCH, 64)), masks
        ours = Entrant(derived, *arguments)
        return race(work, ours, {Peer("FlowJAX", own): Entrant(own, *arguments)}, **budget)


def masked_autoregressive():
    return autoregressive("8-layer masked autoregressive flow")


def autoregressive_spline():
    spline = lambda: RationalQuadraticSpline(knots=8, interval=4)
    return autoregressive("the same with splines, 9 bins", spline)


def plain_coupling():
    def network(layer, a):
        return jnp.split(jnp.tanh(a @ layer[0]) @ layer[1], 2, 1)

    def sampler(key, layers):
        a, b = jnp.split(random.normal(key, (15_625, 64)), 2, 1)
        for layer in layers:
            shift, log_scale = network(layer, a)
            a, b = b * jnp.exp(log_scale) + shift, a
        return jnp.concatenate([a, b], 1)

    def by_hand(layers, y):
        (a, b), total = jnp.split(y, 2, 1), 0.0
        for layer in reversed(layers):
            shift, log_scale = network(layer, b)
            a, b, total = b, (a - shift) * jnp.exp(-log_scale), total - log_scale.sum()
        return total + normal_sum(a, 1.0) + normal_sum(b, 1.0)

    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=(32, 32)) / 8, rng.normal(size=(32, 64)) / 30) for _ in range(10)]
    return race_sampler(
        "10-layer coupling flow, 15,625 by 64", sampler, [Peer("hand-written", by_hand)], layers
    )


def matrix():
    def by_hand(w, y):
        return normal_sum(jnp.linalg.solve(w.T, y.T), 1.0) - len(y) * jnp.linalg.slogdet(w)[1]

    sampler = lambda key, w: random.normal(key, (10_000, 256)) @ w
    weights = np.random.default_rng(0).normal(size=(256, 256))
    return race_sampler("`x @ W`, 10,000 by 256", sampler, [Peer("`solve` and `slogdet`", by_hand)], weights)


CASES = {
    case.__name__: case
    for case in (
        masked_coupling,
        spline_flow,
        masked_autoregressive,
        autoregressive_spline,
        sampled_coupling,
        sampled_spline,
        plain_coupling,
        matrix,
    )
}
