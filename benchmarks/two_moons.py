"""Fits a coupling flow to two moons through its derived density, and through a hand-written inverse.

Run from the repository root: python benchmarks/two_moons.py [--steps N] [--plot FILE]
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import random
from jax.scipy import special, stats

import ppl

LAYERS, WIDTH, NOISE, BATCH = 8, 48, 0.1, 256


def arcs(angle):
    """The point at an angle on each of the two half circles."""
    upper = jnp.stack([jnp.cos(angle) - 0.5, jnp.sin(angle) - 0.25], -1)
    return jnp.stack([upper, -upper])


def moons(key, count):
    angle, side, noise = random.split(key, 3)
    both = arcs(random.uniform(angle, (count,), maxval=jnp.pi))
    return jnp.where(random.bernoulli(side, shape=(count, 1)), *both) + NOISE * random.normal(
        noise, (count, 2)
    )


def true_log_density(point):
    """By the midpoint rule along the arcs."""
    centres = arcs((jnp.arange(400) + 0.5) * jnp.pi / 400).reshape(-1, 2)
    return special.logsumexp(stats.norm.logpdf(point, centres, NOISE).sum(-1)) - jnp.log(len(centres))


def dense(key, x, size, scale):
    weights = ppl.variable(scale * random.normal(key, (x.size, size)) / np.sqrt(x.size), name="weights")
    return x @ weights + ppl.variable(jnp.zeros(size), name="bias")


def conditioner(key, x):
    for depth, (layer_key, size) in enumerate(zip(random.split(key, 3), (WIDTH, WIDTH, 2))):
        x = jnp.tanh(x) if depth else x
        x = ppl.nest(dense, scope=f"dense{depth}")(layer_key, x, size, 1.0 if depth < 2 else 0.0)
    return x[:1], jnp.tanh(x[1:])


def flow(key, z):
    """The whole flow: it makes its own variables, and only runs forward."""
    for number, layer_key in enumerate(random.split(key, LAYERS)):
        shift, log_scale = ppl.nest(conditioner, scope=f"coupling{number}")(layer_key, z[:1])
        z = jnp.concatenate([z[1:] * jnp.exp(log_scale) + shift, z[:1]])
    return z


def inverse_by_hand(variables, y):
    ildj = 0.0
    for number in reversed(range(LAYERS)):
        hidden = y[1:]
        for depth in range(3):
            layer = variables[f"coupling{number}"][f"dense{depth}"]
            hidden = (jnp.tanh(hidden) if depth else hidden) @ layer["weights"] + layer["bias"]
        log_scale = jnp.tanh(hidden[1:])
        y = jnp.concatenate([y[1:], (y[:1] - hidden[:1]) * jnp.exp(-log_scale)])
        ildj -= log_scale.sum()
    return y, ildj


def mean_log_likelihood(inverse):
    def one(variables, y):
        z, ildj = inverse(variables, y)
        return stats.norm.logpdf(z).sum() + ildj

    return lambda variables, ys: jax.vmap(one, (None, 0))(variables, ys).mean()


def fit(objective, variables, steps):
    """Every fit sees the same batches."""
    optimiser = optax.chain(
        optax.clip_by_global_norm(5.0), optax.adam(optax.cosine_decay_schedule(3e-3, steps))
    )

    def step(state, key):
        variables, moments = state
        slopes = jax.grad(lambda v: -objective(v, moons(key, BATCH)))(variables)
        updates, moments = optimiser.update(slopes, moments)
        return (optax.apply_updates(variables, updates), moments), None

    keys = random.split(random.key(1), steps)
    return jax.block_until_ready(jax.lax.scan(step, (variables, optimiser.init(variables)), keys)[0][0])


def plot(path, data, samples):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.5), sharex=True, sharey=True)
    for axis, points, title in zip(axes, (data, samples), ("data", "flow")):
        axis.scatter(*points.T, s=1)
        axis.set(title=title, xlim=(-2, 2), ylim=(-1.3, 1.3))
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--plot", help="where to save a picture of the data and the flow's samples")
    options = parser.parse_args()

    key = random.key(0)
    init, apply = ppl.unzip(flow, tag="variable")(key, jnp.zeros(2))
    derived = lambda variables, y: ppl.inverse_and_ildj(lambda z: apply(variables, z))(y)
    held_out = moons(random.key(2), 20_000)

    print(f"JAX {jax.__version__}, float32, {options.steps} steps\n")
    print("| density | held-out log likelihood | seconds, with compilation |\n|---|---|---|")
    print(f"| true | {jax.vmap(true_log_density)(held_out).mean():.4f} | |")
    initial = init(key)
    for name, inverse in (("hand-written inverse", inverse_by_hand), ("derived inverse", derived)):
        objective, start = mean_log_likelihood(inverse), time.perf_counter()
        variables = fit(objective, initial, options.steps)
        seconds = time.perf_counter() - start
        print(f"| {name} | {jax.jit(objective)(variables, held_out):.4f} | {seconds:.0f} |")
    if options.plot:
        samples = jax.vmap(apply, (None, 0))(variables, random.normal(random.key(3), (5000, 2)))
        plot(options.plot, held_out[:5000], samples)


if __name__ == "__main__":
    main()
