"""Hidden normal draws, against SciPy's multivariate normal with the covariance that autodiff finds."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

import ppl

GROUP = np.array([2, 0, 1, 2, 2, 0, 3, 2])
OTHER = np.array([0, 1, 1, 0, 2, 2, 1, 0])
X = np.cos(np.arange(8.0) ** 2)
LOADINGS = np.sin(np.arange(1.0, 9.0) ** 2).reshape(4, 2)


class Table:
    """Stands in for `jax.random`: keys are row numbers, and the draws are an argument to differentiate."""

    def __init__(self, rows):
        self.rows = rows

    def split(self, key, count=2):
        return 8 * key + 1 + jnp.arange(count)

    def normal(self, key, shape=()):
        return self.rows[key, : math.prod(shape)].reshape(shape)

    def multivariate_normal(self, key, mean, covariance, shape=()):
        return mean + self.normal(key, (*shape, len(covariance))) @ jnp.linalg.cholesky(covariance).T


def normals(rng, key, *shapes):
    return [rng.normal(key, shape) for key, shape in zip(rng.split(key, len(shapes)), shapes)]


def flat(tree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


def moments(model, s):
    run = lambda rows: flat(model(Table(rows), 0, s, GROUP, OTHER))
    rows = jnp.zeros((200, 16))
    matrix = jax.jacrev(run)(rows).reshape(-1, rows.size)
    return run(rows), matrix @ matrix.T


def sample_like(sampler, *args):
    generator = np.random.default_rng(0)
    shapes = jax.eval_shape(sampler, random.key(0), *args)
    return jax.tree.map(lambda leaf: generator.normal(size=leaf.shape).astype(leaf.dtype), shapes)


def law_names(sampler, *args):
    explanation = ppl.explain(sampler, *args)
    return " ".join(row.term for row in explanation.rows if row.operation.startswith("draw"))


MODELS = {}


def model(law):
    """Registers `f(rng, key, scale, group, other)`, whose groups are traced, with the law it should get."""
    return lambda f: MODELS.setdefault(f.__name__, (f, law))[0]


@model("normal")
def sums_within_one_draw(rng, key, s, *_):
    z = rng.normal(key, (4, 3))
    return 1 + s * z[0] - z[1] / X[:3], z[2:].mean(0)


@model("joint normal")
def outputs_share_draws(rng, key, s, *_):
    a, b, c = normals(rng, key, (3,), (3,), (4,))
    return {"a": a[:1], "b": s * a + b, "c": a[::-1] + jnp.diff(c)}


@model("low-rank normal")
def rows_share_loadings(rng, key, s, *_):
    factors, noise = normals(rng, key, (3, 2), (3, 4))
    return (factors @ (s * LOADINGS).T + (1 + X[:4]) * noise + X[4:]).T


@model("joint normal")
def gaussian_process(rng, key, s, *_):
    a, b = rng.split(key)
    kernel = jnp.exp(-jnp.abs(X[:, None] - X) / s)
    return (rng.multivariate_normal(a, jnp.asarray(X), kernel) + 0.3 * rng.normal(b, (8,)))[
        np.array([0, 5, 2])
    ]


@model("joint normal")
def solves_and_convolutions(rng, key, s, *_):
    a, b = normals(rng, key, (2, 4), (2, 6))
    smooth = jax.vmap(lambda row: jnp.convolve(row, jnp.array([1, s, 0.3]), "valid"))(b)
    return jnp.linalg.solve(2 * jnp.eye(4) + s * LOADINGS @ LOADINGS.T, a.T).T + smooth


@model("low-rank normal")
def unequal_static_groups(rng, key, s, *_):
    a, b, noise = normals(rng, key, (4,), (4,), (8,))
    return s * a[GROUP] + X * b[GROUP] + 0.5 * noise


@model("random-effects normal")
def correlated_slopes(rng, key, s, group, _):
    z, noise = normals(rng, key, (4, 2), (8,))
    u = 0.2 + z @ jnp.array([[s, 0.4], [0, 0.7]])
    return u[group, 0] + X * u[group, 1] + (1.2 + X) * noise


@model("random-effects normal")
def crossed_and_nested(rng, key, s, group, other):
    region, own, crossed, slope, noise = normals(rng, key, (3,), (4,), (3,), (), (8,))
    return (region[other[:4]] + s * own)[group] + jnp.take(crossed, other) + slope * X + 0.4 * noise


@model("Kalman")
def noise_inside_the_body(rng, key, s, *_):
    def step(level, key):
        shock, error = normals(rng, key, (), ())
        level = 0.1 + level + s * shock
        return level, level + 0.5 * error + 0.2 * shock

    return lax.scan(step, 0.3, rng.split(key, 6))[1]


@model("Kalman")
def vector_state_with_changing_coefficients(rng, key, s, *_):
    start, shocks, slope, errors = normals(rng, key, (2,), (4, 2), (), (4, 3))

    def step(carry, inputs):
        (state, decay), (shock, x) = carry, inputs
        return (decay * LOADINGS[:2] @ state + s * shock + slope * x, 0.9 * decay), state

    states = lax.scan(step, (1 + start, s), (shocks, X[:4]), reverse=True)[1]
    return states @ LOADINGS[1:].T + 0.5 * errors


@model("Kalman")
def mapped_series(rng, key, s, *_):
    def series(key, decay):
        start, shocks, errors = normals(rng, key, (), (4,), (4,))
        return lax.scan(lambda x, e: (decay * x + e[0], x + s * e[1]), start, (shocks, errors))[1]

    return jax.vmap(series)(rng.split(key, 3), X[:3])


@model("Kalman")
def trend_seen_now_and_then(rng, key, s, *_):
    a, b, errors = normals(rng, key, (7,), (8,), (5,))
    slope = jnp.concatenate([jnp.zeros(1), jnp.cumsum(0.1 + s * a)])
    return jnp.cumsum(slope + b)[np.array([0, 3, 3, 4, 6])] + errors


@model("Kalman")
def moving_average_that_reads_its_output(rng, key, s, *_):
    start, shocks = normals(rng, key, (), (6,))

    def step(carry, shock):
        y = s * carry[0] + 0.4 * carry[1] + shock
        return (y, shock), y

    return lax.scan(step, (0.5, start), shocks)[1]


@model("joint normal")
def walk_at_traced_times(rng, key, s, group, _):
    steps, errors = normals(rng, key, (4,), (8,))
    return jnp.cumsum(1 + s * steps)[group] + errors


def check(f, s=0.8):
    sampler = functools.partial(f, random)
    y = sample_like(sampler, s, GROUP, OTHER)
    mean, covariance = jax.jit(functools.partial(moments, f))(s)
    expected = stats.multivariate_normal.logpdf(flat(y), mean, covariance)
    np.testing.assert_allclose(ppl.log_prob(sampler)(y, s, GROUP, OTHER), expected, rtol=1e-10)


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_dense_normal(name):
    check(MODELS[name][0])
