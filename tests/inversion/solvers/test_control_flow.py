import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

rng = np.random.default_rng(3)
V, M, A = rng.normal(size=5), rng.normal(size=(4, 2)), rng.normal(size=(2, 2))
twice = lambda value: (value, value)


def lags(x):
    def step(history, noise):
        y = history @ V[:3] / 3 + jnp.sinh(noise)
        return jnp.roll(history, 1).at[0].set(y), y

    return lax.scan(step, V[2:], x, reverse=True)[1]


def emits_the_old_state(x):
    return lax.scan(lambda s, e: (jnp.tanh(s) + 2 * e, s), x[0], jnp.append(x[1:], 0.0))[1]


def state_read_later(x):
    last, ys = lax.scan(lambda s, e: (0.5 * s + e**2, s + e), 0.1, x[:-1])
    return ys, x[-1] * (1 + last)


MAPS = {
    "lags in reverse": (lags, V),
    "vector state": (lambda x: lax.scan(lambda s, e: twice(jnp.tanh(A @ s) + A @ e), jnp.zeros(2), x)[1], M),
    "mapped": (jax.vmap(lambda x: lax.scan(lambda s, e: (s + e**2, e * jnp.exp(-s)), 0.0, x)[1], 1), M),
    "terms of two shapes come in": (
        lambda x: jnp.exp(lax.scan(lambda s, e: twice(s + jnp.tanh(e)), 0.0, x)[1] / 2),
        V,
    ),
    "emits the old state": (emits_the_old_state, V),
    "state read later": (state_read_later, V),
    "solver in the body": (lambda x: lax.scan(lambda s, e: twice(s / 2 + e + jnp.exp(e)), 0.0, x)[1], V),
    "backward with a counter": (lambda x: lax.fori_loop(1, 4, lambda i, v: jnp.arcsinh(A @ v) * i, x), M[0]),
    "backward over a pair": (
        lambda x: lax.scan(lambda s, w: ((s[1], s[0] + w * jnp.sin(s[1])), None), x, V)[0],
        (0.3, 0.8),
    ),
    "map in batches": (lambda x: lax.map(jnp.sinh, x, batch_size=2), V),
    "no steps": (lambda x: lax.scan(lambda s, _: (jnp.floor(s), None), x, length=0)[0], V),
    "cond in a loop": (
        lambda x: lax.scan(lambda s, e: twice(lax.cond(s > 0, jnp.sinh, lambda v: 3 * v, e)), 0.1, x)[1],
        V,
    ),
    "switch on arrays": (
        lambda x: (x[0], lax.switch((x[0] > 0) + 1, [jnp.exp, jnp.flip, jnp.cumsum], x[1:])),
        V,
    ),
    "mapped cond": (jax.vmap(lambda x: (x[0], lax.cond(x[0] > 0, jnp.exp, jnp.negative, x[1]))), M),
    "cond on the unknown": (jax.vmap(lambda x: lax.cond(x > 0, jnp.sinh, jnp.tanh, x)), V),
    "while on known values": (
        lambda x: (x[0], x[1] * lax.while_loop(lambda v: v < 9, lambda v: 2 * v, 1 + x[0] ** 2)),
        M[0],
    ),
}


@pytest.mark.parametrize("name", MAPS)
def test_against_the_dense_jacobian(name):
    check_inverse(*MAPS[name])


def test_outside_the_range_at_one_step():
    f = lambda x: lax.scan(lambda s, e: twice(jnp.sqrt(s) * jnp.exp(e)), 1.0, x)[1]
    x, ildj = run(ppl.inverse_and_ildj(f), np.array([1.0, -1.0, 2.0]))
    assert x[0] == 0 and np.isnan(x[1:]).all() and ildj == -np.inf
    assert_close(
        run(ppl.inverse_and_ildj(lambda x: lax.fori_loop(0, 3, lambda _, v: jnp.exp(v), x)), 0.5),
        (np.nan, -np.inf),
    )


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: lax.while_loop(lambda v: v[0] < 9, jnp.exp, x), "lax.scan"),
        (lambda x: lax.scan(lambda s, e: twice(s + jnp.floor(e)), 0.0, x)[1], "`floor`"),
        (lambda x: lax.scan(lambda s, e: (e, s * 2), 0.0, x)[1], "follow from"),
        (lambda x: lax.scan(lambda s, _: (s, x[0] + s), 0.0, length=5)[1], "same unknown"),
        (lambda x: x.at[1:].set(lax.cond(x[0] > 0, jnp.exp, jnp.zeros_like, x[1:])), "constant"),
    ],
)
def test_refusals_name_the_line(f, words):
    with pytest.raises(ppl.NonInvertibleError, match=words) as refusal:
        ppl.inverse(f)(V)
    assert "test_control_flow.py:" in str(refusal.value)


@pytest.mark.parametrize(
    "step",
    [
        lambda a, x: x + a * x,
        lambda a, x: x + a * x[::-1] / 9,
        lambda a, x: lax.scan(lambda s, e: twice(s + e), a, x)[1],
        lambda a, x: lax.cond(a > 0, jnp.sinh, jnp.negative, x),
    ],
)
def test_nothing_is_recovered_from_an_impossible_value(step):
    (a, x), ildj = run(ppl.inverse_and_ildj(lambda a, x: (jnp.exp(a), step(a, x))), -1.0, V)
    assert np.isnan(a) and np.isnan(x).all() and ildj == -np.inf


@pytest.mark.parametrize("reverse", [False, True])
def test_what_needs_only_the_outputs_leaves_the_loop(reverse):
    weights = np.array([[0.5, -0.2], [0.3, 0.1]])

    def f(noises):
        def step(carry, noise):
            last, level = carry
            y = level + last + noise
            return (y, jnp.tanh(weights @ y + level * last)), y

        return lax.scan(step, (jnp.ones(2), jnp.zeros(2)), noises, reverse=reverse)[1]

    x = np.linspace(-1, 1, 10).reshape(5, 2)
    check_inverse(f, x)
    assert "dot_general" not in str(jax.make_jaxpr(ppl.inverse(f))(x)).partition("scan[")[2]
