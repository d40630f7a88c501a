"""Derivatives of draws. Oracles are mpmath and the known derivatives of expectations."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from ppl import random
from ppl._src.samplers.gradient import gamma_gradient

oracle = runpy.run_path(str(Path(__file__).with_name("gamma_oracle.py")))

# Shapes and draws either side of every switch between formulas are among these.
SHAPES = [1e-3, 0.03, 0.4, 1.0, 2.99, 3.0, 6.0, 9.99, 10.0, 30.0, 3162.0, 1e6]
QUANTILES = [1e-6, 1e-2, 0.3, 0.5, 0.9, 1 - 1e-6]
SWITCHES = [(a, z) for a in (1e-3, 0.5) for z in (0.99, 1.01, 1.74, 1.76)]
TOLERANCES = {np.float32: (3e-6, 1e-3), np.float64: (1e-13, 1e-9)}


def along(function, *tangents):
    return lambda *primals: jax.jvp(function, primals, tuple(map(jnp.full_like, primals, tangents)))[1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_first_and_second_derivatives_against_mpmath(dtype):
    points = [(a, np.exp(oracle["log_quantile"](a, q))) for a in SHAPES for q in QUANTILES] + SWITCHES
    alpha, z = np.array([point for point in points if point[1] > np.finfo(dtype).tiny], dtype).T
    first, second = np.array([oracle["derivatives"](*point) for point in zip(alpha, z)]).T
    curvature = jax.jit(functools.partial(gamma_gradient, log_space=False, directions=("path",)))
    with jax.enable_x64(dtype == np.float64):
        np.testing.assert_allclose(random.standard_gamma_grad(alpha, z), first, rtol=TOLERANCES[dtype][0])
        np.testing.assert_allclose(curvature(alpha, z), second, rtol=TOLERANCES[dtype][1])


def test_log_space_derivatives_of_draws_against_mpmath():
    def draw(alpha):
        return random.loggamma(jax.random.key(0), alpha)

    alpha = np.array([1e-30, 1e-10, *SHAPES])
    s, first, second = jax.jit(lambda a: (draw(a), *jax.jvp(along(draw, 1), (a,), (jnp.ones_like(a),))))(
        alpha
    )
    expected = np.array(
        [oracle["derivatives"](*point, log_space=True) for point in zip(alpha, np.asarray(s))]
    )
    np.testing.assert_allclose(first, expected[:, 0], rtol=1e-13)
    np.testing.assert_allclose(second, expected[:, 1], rtol=1e-9)


def test_hessian_through_a_draw_against_mpmath(float32):
    def total(alpha):
        z = random.gamma(jax.random.key(1), alpha)
        return z.sum(), z

    alpha = np.array([1e-6, 0.1, 0.8, 2.0, 20.0, 1e6], np.float32)
    hessian, z = jax.jit(jax.hessian(total, has_aux=True))(alpha)
    assert z[0] == 0
    expected = [0] + [oracle["derivatives"](*point)[1] for point in zip(alpha[1:], np.asarray(z)[1:])]
    np.testing.assert_allclose(hessian, np.diag(expected), rtol=1e-3)


def test_third_derivative_against_differences_of_mpmath(float32):
    def draw(alpha):
        return random.gamma(jax.random.key(3), alpha)

    alpha, step = np.array([0.3, 1.5, 20.0], np.float32), 1e-4
    z, third = jax.jit(lambda a: (draw(a), along(along(along(draw, 1), 1), 1)(a)))(alpha)
    a = alpha.astype(float)
    quantile = special.gammainc(a, np.asarray(z, float))
    above, below = (
        np.array([oracle["derivatives"](*point)[1] for point in zip(b, special.gammaincinv(b, quantile))])
        for b in (a + step, a - step)
    )
    np.testing.assert_allclose(third, (above - below) / (2 * step), rtol=1e-3)


def test_tiny_shapes_in_float32_log_space(float32):
    # Below 1e-19 the derivative in the shape, about alpha**-2, exceeds float32; that in its log does not.
    alpha = np.array([1e-30, 1e-18, 1e-3, 0.5, 50.0], np.float32)
    draw = functools.partial(random.loggamma, jax.random.key(0))
    s, by_log_alpha = jax.jit(lambda a: jax.jvp(draw, (a,), (a,)))(alpha)
    expected = [
        float(a) * oracle["derivatives"](a, x, log_space=True)[0] for a, x in zip(alpha, np.asarray(s))
    ]
    np.testing.assert_allclose(by_log_alpha, expected, rtol=3e-6)


def test_partial_derivatives_of_the_gradient(float32):
    alpha, z = np.array([[0.2, 0.2, 2.0, 8.0, 8.0], [0.1, 3.0, 1.5, 6.0, 30.0]], np.float32)
    by_alpha, by_sample = jax.jit(jax.vmap(jax.grad(random.standard_gamma_grad, (0, 1))))(alpha, z)
    first, second = np.array([oracle["derivatives"](*point) for point in zip(alpha, z)]).T
    # From differentiating pdf * gradient = -dP/da in z.
    expected = special.digamma(alpha) - np.log(z) - first * ((alpha - 1) / z - 1)
    np.testing.assert_allclose(by_sample, expected, rtol=1e-4)
    np.testing.assert_allclose(by_alpha, second - first * expected, rtol=1e-4)


def test_gradient_at_the_edges(float32):
    alpha = np.array([0, 1e-3, np.inf, 1e30, 1e30, -1, 1, np.nan, 1])
    z = np.array([0, 0, np.inf, 1e30, 1e31, 1, -1, 1, np.nan])
    expected = [0, 0, 1, 1, np.log(10) * 10 / 9] + [np.nan] * 4
    np.testing.assert_allclose(random.standard_gamma_grad(alpha, z), expected, rtol=3e-6)


def test_gradients_of_beta_are_unbiased_and_never_nan(float32):
    a = np.repeat(np.array([[2.0], [1e-30], [0.0]], np.float32), 20_000, axis=1)

    def draw(a):
        return random.beta(jax.random.key(2), a, 1.5 * jax.lax.stop_gradient(a))

    forward, reverse = jax.jit(lambda a: (along(draw, 1)(a), jax.grad(lambda a: draw(a).sum())(a)))(a)
    for gradients in map(np.asarray, (forward, reverse)):
        assert abs(gradients[0].mean() - 3 / 25) < 4.5 * gradients[0].std() / np.sqrt(20_000)
        np.testing.assert_array_equal(gradients[1:], 0)


@pytest.mark.parametrize(
    "statistic, expected",
    [
        # E[t**2] = df / (df - 2), and E[x_0] = a / (a + 3).
        (lambda key, df: random.t(key, df) ** 2, -2 / 10**2),
        (lambda key, a: random.dirichlet(key, jnp.stack(jnp.broadcast_arrays(a, 1, 2), -1))[:, 0], 3 / 15**2),
    ],
    ids=["t", "dirichlet"],
)
def test_gradients_of_expectations(statistic, expected, float32):
    gradient = jax.jit(jax.grad(lambda a: statistic(jax.random.key(4), a).sum()))
    gradients = np.asarray(gradient(np.full(20_001, 12.0, np.float32)))
    assert abs(gradients.mean() - expected) < 4.5 * gradients.std() / np.sqrt(gradients.size)
