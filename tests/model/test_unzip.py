import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ppl

KEY, X = random.key(0), np.array([[1.0, -2.0]])


def unzip(f, *args, key_args=0, **kwargs):
    return ppl.unzip(f, tag="variable", key_args=key_args)(*args, **kwargs)


@jax.jit
def dense(key, x):
    w = ppl.variable(random.orthogonal(key, x.shape[-1]) / 2, name="w")
    return x @ w + ppl.variable(jnp.linalg.inv(jnp.eye(2))[0], name="b")


def network(key, x, depth, *, activation=jnp.tanh):
    for i, layer_key in enumerate(random.split(key, depth)):
        x = activation(ppl.nest(dense, scope=f"layer{i}")(layer_key, x))
    return x


def test_init_then_apply_is_the_function():
    init, apply = unzip(network, KEY, jax.ShapeDtypeStruct((1, 2), float), 2, activation=jnp.sin)
    variables, batch = init(KEY), np.arange(6.0).reshape(3, 2)
    assert jax.tree.map(jnp.shape, variables) == {f"layer{i}": {"w": (2, 2), "b": (2,)} for i in range(2)}
    assert_allclose(apply(variables, batch, 2), network(KEY, batch, 2, activation=jnp.sin), rtol=1e-14)
    (call,) = jax.make_jaxpr(lambda v, x: apply(v, x, 2))(variables, X).eqns
    left = {equation.primitive.name for equation in call.params["jaxpr"].eqns}
    assert left <= {"dot_general", "broadcast_in_dim", "add", "sin"}


def recurrent(key, xs):
    def step(state, x):
        return ppl.variable(random.normal(key), name="decay", mode="clobber") * state + x, None

    layer = lambda x, key: (x * ppl.variable(random.uniform(key), name="gains", mode="append"), None)
    return lax.scan(layer, lax.scan(step, 0.0, xs)[0], random.split(key, 3))[0]


def test_variables_made_inside_scans():
    init, apply = unzip(recurrent, KEY, np.ones(2))
    assert_allclose(init(KEY)["decay"], random.normal(KEY))
    assert_allclose(init(KEY)["gains"], jax.vmap(random.uniform)(random.split(KEY, 3)))
    variables = {"decay": 0.5, "gains": np.array([2.0, 3.0, 4.0])}
    assert jax.value_and_grad(apply)(variables, np.ones(2))[0] == 36
    assert "random" not in str(jax.make_jaxpr(apply)(variables, np.ones(2)))


def test_several_keys_or_none():
    f = lambda a, x, b: ppl.variable(random.normal(a) - random.normal(b), name="w") * x
    init, apply = unzip(f, KEY, 1.0, KEY, key_args=(0, 2))
    assert_allclose(init(KEY, random.PRNGKey(1))["w"], random.normal(KEY) - random.normal(random.key(1)))
    assert apply({"w": 2.0}, 3.0) == 6
    init, apply = unzip(lambda x: x + ppl.variable(1.0, name="b"), 1.0, key_args=None)
    assert (init(), apply({"b": 5.0}, 1.0)) == ({"b": 1}, 6)


def test_a_flow_is_one_plain_function():
    def flow(key, z):
        return jnp.exp(ppl.variable(random.normal(key), name="log_scale")) * z + ppl.variable(
            0.0, name="shift"
        )

    _, apply = unzip(flow, KEY, 1.0)

    def log_density(variables, y):
        z, ildj = ppl.inverse_and_ildj(lambda z: apply(variables, z))(y)
        return jax.scipy.stats.norm.logpdf(z) + ildj

    value, slopes = jax.value_and_grad(log_density)({"log_scale": np.log(2), "shift": 1.0}, 5.0)
    assert_allclose([value, slopes["shift"], slopes["log_scale"]], [stats.norm.logpdf(5, 1, 2), 1, 3])


def test_apply_keeps_other_tags_and_draws_from_other_keys():
    def f(init_key, key):
        scale = ppl.variable(ppl.site("initial", random.exponential(init_key)), name="scale")
        ppl.site("unread", scale * random.gamma(key, 2.0))

    _, apply = unzip(f, KEY, KEY)
    found = ppl.joint_log_prob(lambda key, variables: apply(variables, key))({"unread": 1.0}, {"scale": 3.0})
    assert_allclose(found, stats.gamma.logpdf(1, 2, scale=3))


def test_an_ensemble_by_vmap():
    member = lambda key, x: (
        ppl.variable(random.normal(key), name="w") * x + ppl.variable(0.0, name="b", key=key)
    )
    keys = random.split(KEY, 3)
    init, apply = unzip(jax.vmap(member, (0, None)), keys, 1.0)
    assert jax.tree.map(jnp.shape, init(keys)) == {"w": (3,), "b": (3,)}
    assert_array_equal(apply({"w": np.arange(3.0), "b": np.ones(3)}, 2.0), [1, 3, 5])


@pytest.mark.parametrize(
    "f, message",
    [
        (lambda key, x: ppl.variable(x.mean(), name="centre"), "variable 'centre' depends on argument 1"),
        (
            lambda key, x: lax.cond(
                x.sum() > 0, *(lambda v=v: ppl.variable(v, name="v") for v in (1.0, 2.0))
            ),
            "variable 'v' depends on argument 1",
        ),
        (lambda key, x: x + random.normal(key), r"(?s)output depends on a key.*x \+ random.normal\(key\)"),
        (
            lambda key, x: lax.while_loop(
                jnp.any, lambda x: x * ppl.variable(0.0, name="v", mode="clobber"), x
            ),
            "'v' is made inside a `while_loop`",
        ),
    ],
)
def test_functions_that_do_not_split(f, message):
    with pytest.raises(ValueError, match=message):
        unzip(f, KEY, X)


def test_bad_input():
    init, apply = unzip(dense, KEY, X)
    with pytest.raises(ValueError, match="none for 'b'"):
        apply({"w": np.eye(2)}, X)
    with pytest.raises(ValueError, match=r"no variable 'ww'. Did you mean 'w'"):
        apply({"ww": np.eye(2), "b": np.ones(2)}, X)
    with pytest.raises(ValueError, match=r"'w' to have shape \(2, 2\)"):
        apply({"w": np.eye(3), "b": np.ones(2)}, X)
    with pytest.raises(TypeError, match="1 key argument"):
        init(KEY, X)
    with pytest.raises(ValueError, match="key_args"):
        unzip(dense, KEY, X, key_args=2)
