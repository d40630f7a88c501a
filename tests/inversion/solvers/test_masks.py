"""Autoregressive and coupling layers whose masks are traced, in both directions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import ppl
from tests.inversion.oracles import assert_close, dense_jacobian, run
from tests.inversion.solvers.test_elementwise_maps import spline

rng = np.random.default_rng(3)
X, ROWS, HIDDEN = rng.normal(size=4), rng.normal(size=(2, 4)), np.arange(6) % 3
WEIGHTS = rng.normal(size=(4, 6)), rng.normal(size=(6, 8)) / 3
ORDER = np.arange(4)
MASKS = ORDER[:, None] <= HIDDEN, HIDDEN[:, None] < np.tile(ORDER, 2)
CYCLIC = MASKS[0], HIDDEN[:, None] <= np.tile(ORDER, 2)
BACKWARDS = MASKS[0][::-1], MASKS[1][:, ::-1]


def made(x, weights, masks):
    return jnp.split(jnp.tanh(x @ (weights[0] * masks[0])) @ jnp.where(masks[1], weights[1], 0), 2, -1)


def parallel(x, weights, masks, given=None):
    shift, log_scale = made(x if given is None else given, weights, masks)
    return x * jnp.exp(log_scale) + shift


def in_place(x, weights, masks):
    return lax.fori_loop(0, 4, lambda i, y: y.at[..., i].set(parallel(y, weights, masks)[..., i]), x)


def recomputed(x, weights, masks, steps=4):
    return lax.fori_loop(0, steps, lambda _, y: parallel(x, weights, masks, y), jnp.zeros_like(x))


def stacked(layer):
    def flow(x, weights, masks):
        layers = jax.tree.map(lambda array: jnp.stack([array, array]), (weights, masks))
        return lax.scan(lambda x, each: (layer(x, *each)[..., ::-1], None), x, layers)[0]

    return flow


def into_zeros(x, weights, masks):
    def step(i, y):
        a, b = (jnp.outer(part, X[:3]) for part in made(y, weights, masks))
        return y.at[i].set(spline(x, a, b, nn.softplus(a + b)[:, 1:], search="sorted")[i])

    return lax.fori_loop(0, 4, step, jnp.zeros_like(x))


def coupling(x, weights, mask):
    shift, log_scale = made(mask * x, weights, (True, True))
    return mask * x + (1 - mask) * (x * jnp.exp(log_scale) + shift)


def pixels(x, weights, mask):
    return (
        x
        + jnp.tanh(
            lax.conv(
                x.reshape(1, 1, 2, 2), jnp.where(mask, weights[0][:3, :3], 0)[None, None], (1, 1), "SAME"
            )
        ).ravel()
    )


FLOWS = {
    "parallel": (parallel, ROWS, MASKS),
    "another order": (parallel, X, BACKWARDS),
    "masks of floats": (parallel, X, jax.tree.map(np.float64, MASKS)),
    "masked beforehand": (lambda x, w, _: parallel(x, w, (True, True)), X, None),
    "in place": (in_place, ROWS, MASKS),
    "recomputed": (recomputed, ROWS, BACKWARDS),
    "scanned": (stacked(parallel), X, MASKS),
    "scanned, in place": (stacked(in_place), X, MASKS),
    "a spline into zeros": (into_zeros, X, MASKS),
    "coupling": (stacked(coupling), ROWS, ORDER % 2 * 1.0),
    "coupling, with constant weights": (lambda x, _, mask: coupling(x, WEIGHTS, mask), X, ORDER % 2 * 1.0),
    "a mask for each row": (lambda x, _, mask: coupling(x, WEIGHTS, mask), ROWS, np.eye(2, 4)),
    "constant weights": (lambda x, _, m: x + jnp.tanh((WEIGHTS[0][:, :4] * m) @ x), X, np.tri(4, k=-1)),
    "a network with a domain": (
        lambda x, _, m: x + jnp.tanh((WEIGHTS[0][:, :4] * m) @ jnp.log(x - 3)),
        X + 9,
        np.tri(4, k=-1),
    ),
    "convolution": (pixels, X, np.arange(9).reshape(3, 3) < 4),
}


def solved(flow, y, weights, masks):
    return ppl.inverse_and_ildj(lambda x: flow(x, weights, masks))(y)


@pytest.mark.parametrize("name", FLOWS)
def test_against_the_dense_jacobian(name):
    flow, x, masks = FLOWS[name]

    def derived(weights, masks):
        f = lambda x: flow(x, weights, masks)
        return solved(flow, f(x), weights, masks), (x, -jnp.linalg.slogdet(dense_jacobian(f, x))[1])

    weights = WEIGHTS if masks is not None else tuple(map(np.multiply, WEIGHTS, MASKS))
    assert_close(*run(derived, weights, masks), 1e-9)


@pytest.mark.parametrize("flow", [parallel, in_place])
def test_two_derivatives_from_a_last_layer_of_zeros(flow):
    def total(step, masks):
        x, ildj = solved(flow, X, (WEIGHTS[0], step * WEIGHTS[1]), masks)
        return jnp.sum(x**3) + ildj

    def derived(masks):
        values, slopes = jax.vmap(jax.value_and_grad(total), (0, None))(np.array([-1e-6, 0, 1e-6]), masks)
        differences = [(each[2] - each[0]) / 2e-6 for each in (values, slopes)]
        return [slopes[1], jax.grad(jax.grad(total))(0.0, masks)], differences

    assert_close(*run(derived, MASKS), 1e-6)


@pytest.mark.parametrize(
    ("flow", "masks"),
    [
        (parallel, CYCLIC),
        (in_place, CYCLIC),
        (in_place, BACKWARDS),  # each step would read what is yet to be written
        (recomputed, CYCLIC),
        (lambda *args: recomputed(*args, steps=3), MASKS),
        (lambda x, w, keep: x + jnp.where(keep, jnp.tanh(x @ WEIGHTS[0][:, :4]), 0), np.ones(4, bool)),
        (coupling, np.array([1.0, 0.5, 0.0, 1.0])),
    ],
)
def test_masks_that_leave_no_order_give_nan(flow, masks):
    x, ildj = run(lambda masks: solved(flow, X, WEIGHTS, masks), masks)
    assert np.isnan(x).all() and np.isnan(ildj)


def runge_kutta(x, w):
    slope = lambda x: x * (x @ w)
    return x + (slope(x) + slope(x + slope(x))) / 2


@pytest.mark.parametrize(
    "f", [lambda x, w: x + jnp.tanh(x @ w), runge_kutta, lambda x, w: x * nn.sigmoid(x @ w)]
)
def test_a_network_with_no_masks_is_refused(f):
    with pytest.raises(ppl.NonInvertibleError, match=r"ppl\.invertible"):
        run(lambda w: ppl.inverse(lambda x: f(x, w))(X), WEIGHTS[0][:, :4])


@pytest.mark.parametrize("flow", [in_place, recomputed])
def test_the_sequential_direction_is_undone_with_no_loop(flow):
    code = str(jax.make_jaxpr(lambda weights: solved(flow, X, weights, MASKS))(WEIGHTS))
    assert "scan" not in code and "while" not in code
