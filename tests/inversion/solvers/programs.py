"""Random programs from the supported operations, invertible and not, held to the autodiff Jacobian.

The tests check a few. For more: python -m tests.inversion.solvers.programs COUNT [FIRST_SEED]
"""

import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

import ppl
from tests.inversion.oracles import run

SIZE = 4

# JAX's own rule tests each side for equality with the result, which fails if XLA rounds that side twice.
maximum = jax.custom_jvp(jnp.maximum)
maximum.defjvp(lambda sides, slopes: (maximum(*sides), jnp.where(sides[0] > sides[1], *slopes)))


def smooth(rng):
    a = rng.uniform(0.3, 1.5) * rng.choice([-1, 1])
    steps = [
        jnp.arcsinh,
        jnp.tanh,
        nn.softplus,
        nn.elu,
        jnp.arctan,
        lambda x: jnp.exp(x / 2),
        lambda x: a * x + 0.3,
    ]
    return steps[rng.integers(len(steps))]


def moved(rng):
    order, shift = rng.permutation(SIZE), int(rng.integers(1, SIZE))
    steps = [
        lambda x: x[order],
        lambda x: jnp.roll(x, shift),
        lambda x: x.reshape(2, -1).T.ravel(),
        lambda x: x.at[shift].add(jnp.sin(x[0])),
        jnp.cumsum,
        lambda x: jnp.diff(x, prepend=0.5),
    ]
    return steps[rng.integers(len(steps))]


def repeated(rng):
    """Some of these are one-to-one and some are not, as the coefficients fall."""
    f, g, (a, b) = smooth(rng), smooth(rng), rng.normal(size=2)
    steps = [
        lambda x: f(x) + abs(a) * g(x),
        lambda x: x + a * jnp.sin(x),
        lambda x: (x + a) / (b * x + 4),
        lambda x: jnp.where(x > a, f(x) - f(a), g(x) - g(a)),
        lambda x: jnp.where(x > a, x + b, x),
        lambda x: maximum(x, a * x + b),
        lambda x: x + a * jnp.abs(x - b),
    ]
    return steps[rng.integers(len(steps))]


def linear(rng):
    matrix = rng.normal(size=(SIZE, SIZE)) / 2 + np.eye(SIZE)
    steps = [
        lambda x: matrix @ x,
        lambda x: x @ np.tril(matrix),
        lambda x: jnp.linalg.solve(matrix, x),
        lambda x: x - matrix[0] * x.sum() + x[::-1] / 3,
        lambda x: jnp.convolve(x, matrix[1, :3], "same"),
    ]
    return steps[rng.integers(len(steps))]


def flow(rng):
    w, mask, f = rng.normal(size=(SIZE, SIZE)) / 2, rng.permutation(SIZE) < rng.integers(1, SIZE), smooth(rng)
    steps = [
        lambda x: mask * x + ~mask * (f(x) * jnp.exp(jnp.tanh(w @ (mask * x)))),
        lambda x: jnp.where(mask, x, x + w @ jnp.where(mask, x, 0)),
        lambda x: f(x) + jnp.tanh(np.tril(w, -1) @ x),
        lambda x: jnp.concatenate([x[:2], x[2:] * jnp.cosh(x[:2])]),
    ]
    return steps[rng.integers(len(steps))]


def looped(rng):
    f, g, reverse = (
        rng.choice([smooth, repeated])(rng),
        rng.choice([smooth, moved, linear, flow])(rng),
        bool(rng.integers(2)),
    )
    steps = [
        lambda x: lax.scan(lambda s, e: (jnp.sin(s) + f(e),) * 2, 0.1, x, reverse=reverse)[1],
        lambda x: lax.scan(lambda s, e: (s / 2 + jnp.cos(e), f(e + s)), 0.1, x, reverse=reverse)[1],
        lambda x: lax.fori_loop(0, 2, lambda i, v: g(v) + i, x),
        lambda x: x.at[1:].set(lax.cond(x[0] > 0, f, jnp.negative, x[1:])),
    ]
    return steps[rng.integers(len(steps))]


def lossy(rng):
    """None of these has an inverse."""
    steps = [
        lambda x: jnp.minimum(x, x[0]),
        jnp.sort,
        nn.softmax,
        lambda x: x - x.mean(),
        lambda x: x.at[0].set(x[1]),
        lambda x: x * (np.arange(SIZE) > 0),
        lambda x: np.ones((SIZE, 2)) @ x[:2] + np.arange(SIZE) * x.sum(),
        lambda x: lax.scan(lambda s, e: (e, s), 0.0, x)[1],
    ]
    return steps[rng.integers(len(steps))]


KINDS = {smooth: 3, moved: 3, repeated: 3, linear: 2, flow: 2, looped: 2, lossy: 0.5}


def verdict(seed):
    """One of "right", "refused" and "nan"; a wrong number fails an assertion."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(
        list(KINDS), rng.integers(1, 4), p=np.divide(list(KINDS.values()), sum(KINDS.values()))
    )
    steps, x = [kind(rng) for kind in kinds], rng.normal(size=SIZE)

    def f(x):
        for step in steps:
            x = step(x)
        return x

    def derived(x):
        jacobian, y = jax.jacfwd(lambda x: (f(x),) * 2, has_aux=True)(x)
        return *ppl.inverse_and_ildj(f)(y), jacobian

    try:
        found, ildj, jacobian = run(derived, x)
    except ppl.NonInvertibleError as refusal:
        assert "programs.py:" in str(refusal), seed
        return "refused"
    if np.isnan(ildj):
        assert np.isnan(found).any(), seed
        return "nan"
    assert lossy not in kinds, seed
    tolerance = 1e-10 * (1 + np.linalg.norm(np.linalg.inv(jacobian))) * np.linalg.cond(jacobian)
    np.testing.assert_allclose(found, x, rtol=tolerance, atol=tolerance, err_msg=f"seed {seed}")
    np.testing.assert_allclose(
        ildj, -np.linalg.slogdet(jacobian)[1], rtol=0, atol=tolerance, err_msg=f"seed {seed}"
    )
    return "right"


def main(count, first=0):
    jax.config.update("jax_enable_x64", True)
    tally = collections.Counter()
    for seed in range(first, first + count):
        try:
            tally[verdict(seed)] += 1
        except Exception as error:
            tally["FAILED"] += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
        if seed % 100 == 99:
            jax.clear_caches()
            print(seed + 1, dict(tally), flush=True)
    print(dict(tally))
    return bool(tally["FAILED"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
