"""Layout primitives, running totals, casts and transformed functions, against dense Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.custom_derivatives import linear_call
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

X = np.linspace(0.2, 1.7, 12).reshape(3, 4) ** 2 % 1.3 + 0.1
ORDER = np.array([2, 0, 3, 1])
MASK = np.arange(12).reshape(3, 4) % 3 == 0
WEIGHTS = np.arange(1.0, 5.0)

MOVES = {
    "reshape": lambda x: x.reshape(2, 1, 6).squeeze(1),
    "reshape in Fortran order": lambda x: x.reshape(2, 6, order="F"),
    "reshape with dimensions": lambda x: lax.reshape(x, (6, 2), (1, 0)),
    "transpose": lambda x: x.reshape(2, 3, 2).transpose(1, 2, 0),
    "flip and rotate": lambda x: jnp.rot90(x[::-1]),
    "roll": lambda x: jnp.roll(x, (1, -3), (0, 1)),
    "split": lambda x: jnp.split(x, [1, 1, 3], 1)[::-1],
    "unstack and stack": lambda x: jnp.stack(jnp.unstack(x, axis=1)[::-1], -1),
    "strides": lambda x: (x[:, 1::2], x[::-1, ::2]),
    "elements": lambda x: jnp.array([x[i, j] for j in range(4) for i in (2, -3, 1)]),
    "gather": lambda x: x[:, ORDER],
    "gather of pairs": lambda x: x[np.arange(12) % 3, np.arange(12) % 4],
    "take_along_axis": lambda x: jnp.take_along_axis(x, np.argsort(np.sin(X * 9)), 1),
    "boolean index": lambda x: {"in": x[MASK], "out": x[~MASK]},
    "triangles": lambda x: (x[np.tril_indices(3, m=4)], x[np.triu_indices(3, 1, 4)]),
    "dynamic_slice": lambda x: (lax.dynamic_slice(x, (0, 9), (3, 3)), x[:, 0]),
    "dynamic_update_slice": lambda x: lax.dynamic_update_slice(x, jnp.exp(x[1:, 1:3]), (1, 1)),
    "pad and crop": lambda x: jnp.pad(x, 1)[1:-1, 1:-1],
    "interior padding": lambda x: lax.pad(x, 0.0, [(0, 0, 1), (0, 0, 0)])[::2],
    "reflected padding": lambda x: jnp.pad(x, ((0, 0), (3, 0)), "reflect")[:, :4],
    "tile and crop": lambda x: jnp.tile(x, 2)[:, 1:5],
    "broadcast and pick": lambda x: jnp.broadcast_to(x, (2, 3, 4))[1],
    "sum of one": lambda x: x[None].sum(0)[..., None].max(-1),
    "scatter": lambda x: jnp.zeros_like(x).at[:, ORDER].set(x),
    "swap": lambda x: x.at[0].set(x[2]).at[2].set(x[0]),
    "scatter-add of a constant": lambda x: x.at[np.array([0, 0, 2])].add(WEIGHTS),
    "scatter-multiply": lambda x: x.at[1].multiply(WEIGHTS).at[2, 1].divide(3.0).at[0].subtract(1.0),
    "scatter-add of another part": lambda x: x.at[0].add(jnp.sin(x[1] * x[2])),
    "where": lambda x: jnp.where(MASK, jnp.exp(x), 3 * x),
    "masked coupling": lambda x: jnp.where(MASK, x, x * jnp.exp(x[MASK].sum())),
    "coupling": lambda x: jnp.concatenate([x[:1], x[1:] * nn.softplus(x[:1]) + jnp.floor(9 * x[:1])]),
    "any primitive forward": lambda x: (x[0], x[1:] * jnp.sort(x[0]) + jnp.linalg.norm(jnp.fft.fft(x[0]))),
    "chain of rows": lambda x: jnp.stack([x[0], x[1] * x[0], x[2] ** x[1]]),
    "differences": lambda x: jnp.concatenate([x[:1], x[1:] - x[:-1]]),
    "row and column scales": lambda x: x * WEIGHTS / WEIGHTS[:3, None] * 2,
    "cumsum": lambda x: jnp.cumsum(x, 1),
    "flat cumsum": jnp.cumsum,
    "cumprod, reversed": lambda x: lax.cumprod(-x, 0, reverse=True),
    "cumlogsumexp": lambda x: lax.cumlogsumexp(x, 1),
    "cumlogsumexp, reversed": lambda x: lax.cumlogsumexp(x, 0, reverse=True),
    "cumsum in pieces": lambda x: (lambda s: (s[:, :2], s[:, 2:] * s[:, 1:2]))(jnp.cumsum(x, 1)),
    "ppl.cumprod": ppl.cumprod,
    "copies": lambda x: jax.device_put((jnp.copy(x[0]), x[1:] + jnp.zeros_like(x[1:]) * x[0])),
    "barrier": lax.optimization_barrier,
    "jit and remat": jax.jit(jax.checkpoint(jax.jit(jnp.tanh))),
    "vmap": jax.vmap(lambda v: jnp.cumsum(nn.softplus(v))[::-1], 1, 0),
    "vmap with a known operand": lambda x: jax.vmap(jnp.logaddexp, (1, 0))(x, WEIGHTS),
    "vmap with a square known operand": lambda x: (jax.vmap(nn.elu, (0, 1))(-x[:, :3], X[:, 1:]), x[:, 3]),
    "grad": jax.grad(lambda x: jnp.sum(jnp.exp(2 * x) + 3 * x)),
    "grad of a logarithm": jax.grad(lambda x: jnp.log1p(x).sum()),
    "transposed cumsum": lambda x: jax.linear_transpose(lambda v: jnp.cumsum(v, 1), x)(x)[0],
    "linear_call": lambda x: linear_call(lambda c, v: c * v, lambda c, v: c * v, WEIGHTS, x),
    "sharding": lambda x: lax.with_sharding_constraint(
        x, NamedSharding(Mesh(np.array(jax.devices()), "i"), PartitionSpec(None, "i"))
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_against_the_dense_jacobian(name):
    """Each element gets a term of its own after the move, so one that is misplaced shows."""
    bend = lambda y: jnp.sinh(y / 4)
    f = lambda x: jax.tree.map(bend, MOVES[name](x))
    check_inverse(f, X, same_values=(lambda x: bend(WEIGHTS * x)) if name == "linear_call" else None)


def test_terms_and_flags_stay_with_their_input_elements():
    f = lambda x: jnp.exp(jnp.roll(x[:, ORDER], 1, 0).T)
    y = np.exp(np.roll(X[:, ORDER], 1, 0).T)
    y[y == np.exp(X[1, 2])] = -1
    bad = X[1, 2] == X
    found = run(ppl.inverse_and_ildj(f, X, reduce_ildj=False), y)
    assert_close(found, (np.where(bad, np.nan, X), np.where(bad, -np.inf, -X)))


def test_what_depends_on_an_impossible_element_is_impossible_too():
    f = lambda x: jnp.stack([jnp.exp(x[0]), x[1] * jnp.sqrt(x[0]), x[2]])
    y = np.array([[-1.0, np.e], [2.0, 2.0], [3.0, 3.0]])
    x, slope = run(lambda y: (ppl.inverse(f)(y), jax.grad(ppl.ildj(f))(y)), y)
    assert_close(x, np.array([[np.nan, 1], [np.nan, 2], [3, 3]]))
    assert np.isfinite(slope).all()


def test_traced_permutation():
    inverse = ppl.inverse_and_ildj(lambda x, order: jnp.exp(x)[order], reduce_ildj=False)
    orders = np.array([ORDER, ORDER - 4, [0, 0, 1, 2]])
    x, terms = run(jax.vmap(lambda order: inverse(np.exp(X[0, ORDER]), order=order)), orders)
    assert_close(x, np.array([X[0], X[0], [np.nan] * 4]))
    assert_close(terms, -x)


def test_widening_cast():
    x, ildj = run(ppl.inverse_and_ildj(lambda x: 2 * x.astype(float), np.float32(1)), 3.0)
    assert x.dtype == np.float32 and x == 1.5
    assert_close(ildj, np.float32(-np.log(2)), 1e-7)


def test_stop_gradient_does_not_hide_the_slope():
    check_inverse(lambda x: lax.stop_gradient(x**3), X, same_values=lambda x: x**3)


NO_INVERSE = {
    "floor": (jnp.floor, "floor"),
    "relu": (nn.relu, "max"),
    "clip": (lambda x: jnp.clip(x, 0, 1), "min|max"),
    "hard_tanh": (nn.hard_tanh, ""),
    "sort": (jnp.sort, "sort"),
    "cummax": (lax.cummax, "cummax"),
    "remainder": (lambda x: x % 2, ""),
    "zero scale": (lambda x: x * np.array([1, 0, 1, 1]), "mul"),
    "zeroth power": (lambda x: x**0, ""),
    "narrowing": (lambda x: x.astype(np.float32), "rounds"),
    "to integers": (lambda x: x.astype(int), "rounds"),
    "dropped element": (lambda x: x[1:], "4 of the 12"),
    "repeated index": (lambda x: x[:, np.array([0, 0, 1, 2])], ""),
    "index out of bounds": (lambda x: x.at[:, np.array([0, 1, 2, 9])].get(mode="fill"), ""),
    "overwritten": (lambda x: x.at[0].set(1.0), ""),
    "sum": (lambda x: x.sum(0), "12 numbers to 4"),
    "softmax": (nn.softmax, ""),
    "gelu": (nn.gelu, ""),
}


@pytest.mark.parametrize("name", NO_INVERSE)
def test_refusals(name):
    f, words = NO_INVERSE[name]
    with pytest.raises(ppl.NonInvertibleError, match=f"^Cannot invert function.*({words})"):
        jax.eval_shape(ppl.inverse(f, X), jax.eval_shape(f, X))
