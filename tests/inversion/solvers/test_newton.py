"""Maps that the user vouches are one-to-one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.test_util import check_grads
from scipy import stats

import ppl

X = np.array([0.3, -1.2, 2.0])
W = np.array([1.0, 2.0, -0.5])


def planar(x, a):
    w = W.astype(x.dtype)
    return x + a * w * jnp.tanh(w @ x + 0.3)


def runge_kutta(x, a):
    field = lambda x: a * jnp.sin(jnp.roll(x, 1)) - x**3 / 20
    return x + field(x + field(x) / 4) / 2


def solved(x, a, adjoint="DirectAdjoint"):
    diffrax = pytest.importorskip("diffrax")
    term = diffrax.ODETerm(lambda t, x, a: a * jnp.sin(jnp.roll(x, 1)) - x / 3)
    return diffrax.diffeqsolve(
        term, diffrax.Heun(), 0, 1, 0.25, x, a, max_steps=4, adjoint=getattr(diffrax, adjoint)()
    ).ys[0]


def far_from_the_identity(x, a):
    return 50 + jnp.arctan(x[::-1] - 6) + a * x[::-1] / 100


MAPS = planar, runge_kutta, far_from_the_identity


@pytest.mark.parametrize("f", [*MAPS, pytest.param(solved, marks=pytest.mark.sweep)])
def test_inverse_and_log_determinant_and_their_slopes(f):
    both = lambda y, a: ppl.inverse_and_ildj(ppl.invertible(f))(y, a=a)
    x, ildj = jax.jit(both)(y := f(jnp.asarray(X), 0.7), 0.7)
    np.testing.assert_allclose(x, X, 1e-10)
    np.testing.assert_allclose(ildj, -np.linalg.slogdet(jax.jacrev(f)(jnp.asarray(X), 0.7))[1], 1e-9)
    check_grads(jax.jit(both), (y, 0.7), 1, ["rev"], 1e-5, 1e-5, 1e-7)


@pytest.mark.sweep
def test_a_map_with_reverse_mode_alone():
    f = lambda x, a: solved(x, a, "RecursiveCheckpointAdjoint")
    both = lambda y, a: ppl.inverse_and_ildj(ppl.invertible(f))(y, a=a)
    x, ildj = jax.jit(both)(y := f(jnp.asarray(X), 0.7), 0.7)
    np.testing.assert_allclose(x, X, 1e-10)
    np.testing.assert_allclose(ildj, -np.linalg.slogdet(jax.jacrev(f)(jnp.asarray(X), 0.7))[1], 1e-9)
    check_grads(jax.jit(lambda y, a: both(y, a)[0]), (y, 0.7), 1, ["rev"], 1e-5, 1e-5, 1e-7)


def test_second_derivatives():
    first = lambda a: ppl.inverse(ppl.invertible(planar))(X, a=a)[0]
    check_grads(jax.jit(first), (0.7,), 2, ["fwd"])


def test_a_density_under_vmap_in_float32(float32):
    flow = lambda key, a: jax.vmap(ppl.invertible(planar), (0, None))(random.normal(key, (200, 3)), a)
    z = np.asarray(random.normal(random.key(0), (200, 3)), float)
    expected = stats.norm.logpdf(z).sum(1) - np.log1p(2 * (W @ W) / np.cosh(z @ W + 0.3) ** 2)
    found = ppl.log_prob(flow, reduce=False)(flow(random.key(0), 2.0), 2.0).sum(1)
    np.testing.assert_allclose(found, expected, 1e-4)


MIXING, SCALES = np.array([[1, 0.3], [0.2, 1]], np.float32), np.array([1e6, 1], np.float32)


@pytest.mark.parametrize(
    ("f", "outputs"),
    [
        (lambda x: SCALES * jnp.tanh(MIXING @ x), [[5e5, 20], [5e5, 1.5]]),
        (lambda x: jax.nn.sigmoid(MIXING @ x), [[-1e-5, 0.5], [1.00001, 0.5]]),
        (lambda x: jnp.exp(x) + jnp.exp(2 * x), [-1e-5, -1e-6]),
    ],
)
def test_outside_the_range_is_nan(f, outputs, float32):
    x, ildj = jax.vmap(ppl.inverse_and_ildj(ppl.invertible(f)))(jnp.array(outputs))
    assert np.isnan(x).all() and np.isnan(ildj).all()


@pytest.mark.parametrize("curve", [jnp.tanh, lambda x: x + x**3])
def test_outputs_of_unlike_sizes(curve, float32):
    f, x = lambda x: SCALES * curve(MIXING @ x), random.uniform(random.key(0), (200, 2), minval=-2, maxval=2)
    np.testing.assert_allclose(jax.vmap(ppl.inverse(ppl.invertible(f)))(jax.vmap(f)(x)), x, atol=2e-5)


def test_refusals():
    with pytest.raises(ppl.NonInvertibleError, match=r"ppl\.invertible"):
        ppl.inverse(runge_kutta)(X, a=0.7)
    with pytest.raises(ppl.NonInvertibleError, match="at most 2048"):
        ppl.inverse(ppl.invertible(lambda x: x + x[::-1] / 2))(jnp.ones(3000))
    with pytest.raises(TypeError, match="keeps the shape"):
        ppl.inverse(ppl.invertible(lambda x: x[1:]))(X)
