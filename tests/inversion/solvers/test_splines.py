"""Splines as libraries write them, in both directions."""

import distrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from flowjax.bijections import RationalQuadraticSpline
from jax.flatten_util import ravel_pytree

import ppl
from tests.inversion.oracles import assert_close, run

RAW = np.random.default_rng(1).normal(size=(60, 16))
POINTS = np.linspace(-2.6, 2.6, 60)


def of_distrax(raw):
    spline = distrax.RationalQuadraticSpline(raw, -2.0, 2.0)
    return spline.forward, spline.inverse


def of_flowjax(raw):
    weights, rest = eqx.partition(RationalQuadraticSpline(knots=4, interval=2), eqx.is_inexact_array)
    start, unravel = ravel_pytree(weights)
    spline = paramax.unwrap(eqx.combine(unravel(start + raw), rest))
    return spline.transform, spline.inverse


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("library", [of_distrax, of_flowjax])
def test_values_and_gradients_are_the_librarys_own(library, backwards):
    def ours(raw):
        f = jax.vmap(lambda row, x: library(row)[backwards](x))
        x, ildj = ppl.inverse_and_ildj(lambda x: f(raw, x), reduce_ildj=False)(POINTS)
        return jnp.sum(x * ildj), (x, ildj)

    def theirs(raw):
        x, slope = jax.vmap(lambda row, y: jax.value_and_grad(library(row)[not backwards])(y))(raw, POINTS)
        return jnp.sum(x * jnp.log(slope)), (x, jnp.log(slope))

    raw = RAW * (np.arange(60) % 5)[:, None] / 2  # some are the identity, where the quadratic is a line
    assert_close(*(run(jax.grad(f, has_aux=True), raw) for f in (ours, theirs)), 1e-6)


@pytest.mark.parametrize("library", [of_distrax, of_flowjax])
def test_the_inverse_direction_keeps_its_digits_in_float32(library, optimised):
    raw, y = np.float32(2 * RAW), np.float32(POINTS)
    forward = jax.vmap(lambda row, y: jax.value_and_grad(library(row)[0])(y))
    x, slope = jax.jit(forward)(np.float64(raw), np.float64(y))
    with jax.enable_x64(False):
        derived = lambda row, y: ppl.inverse_and_ildj(library(row)[1])(y)
        found = jax.jit(jax.vmap(derived))(raw, y)
    assert_close(found[0], x, 1e-4)
    assert_close(found[1], np.log(slope), 1e-2)


def test_a_clip_that_cuts_into_a_piece_gives_nan():
    def cut(x, knots, limit):
        k = jnp.clip(jnp.searchsorted(knots, x) - 1, 0, 1)
        inside = knots[k] + (x - knots[k]) ** 2 / (knots[k + 1] - knots[k])
        return jnp.where((x > knots[0]) & (x < knots[2]), jnp.minimum(inside, limit), x)

    inverse = lambda limit: ppl.inverse(cut)(0.25, knots=jnp.array([0.0, 1.0, 3.0]), limit=limit)
    assert_close(run(jax.vmap(inverse), np.array([3.0, 2.9])), np.array([0.5, np.nan]))


@pytest.mark.parametrize(
    ("knots", "slopes", "shifts", "y", "x"),
    [
        ([0, 1e9], [1, 2, 1], [0, 0, 1e9], 0.6, 0.3),
        ([0, 2, 1e4], [1, 1, 2, 2], [0, 0, 0, 0], 3.0, np.nan),  # in a gap
        ([1, 2, 1e6], [1, -1, 1, 1], [0, 2, -2, -2], 0.5, np.nan),  # it has three preimages
    ],
)
def test_a_far_knot_hides_nothing_near_zero(knots, slopes, shifts, y, x, float32):
    def lines(x):
        k = jnp.searchsorted(np.float32(knots), x)
        return jnp.asarray(slopes, float)[k] * x + jnp.asarray(shifts, float)[k]

    assert_close(run(ppl.inverse(lines), np.float32(y)), np.float32(x), 1e-6)
