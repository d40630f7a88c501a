import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax, random
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import distributions
from scipy import stats

import ppl

KEY = random.key(0)


def chain(key):
    a, b, c = random.split(key, 3)
    level = ppl.random_variable(random.normal, name="level")(a)
    middle = ppl.rv(level + random.normal(b), name="middle")
    return ppl.rv(distributions.Normal(middle, 2.0), name="last")(c)


def test_transforms_keep_the_draws_of_the_plain_program():
    output, sites = ppl.trace(chain)(KEY)
    assert output == sites["last"]
    assert_allclose(output, chain(KEY), rtol=1e-14)
    assert list(ppl.joint_sample(chain)(KEY)) == ["level", "middle", "last"]
    assert ppl.block(chain, "middle")(KEY) == output


def test_an_intervention_moves_only_descendants():
    before, after = (ppl.joint_sample(f)(KEY) for f in (chain, ppl.intervene(chain, middle=5)))
    assert list(after) == ["level", "last"]
    assert after["level"] == before["level"]
    assert_allclose(after["last"] - 5, before["last"] - before["middle"])


def test_conditional_has_the_conditional_density():
    assert_allclose(ppl.log_prob(ppl.conditional(chain, "middle"))(1.0, 3.0), stats.norm.logpdf(1, 3, 2))
    assert ppl.conditional(chain, ["level", "last"])(KEY, 1.0, 7.0) == 7
    assert ppl.conditional(chain, [])(KEY) == ppl.trace(chain)(KEY)[0]


def test_graph_replace():
    middle = ppl.graph_replace(chain, "level", "middle")
    assert_allclose(ppl.log_prob(middle)(0.5, 2.0), stats.norm.logpdf(0.5, 2))
    assert list(ppl.joint_sample(ppl.graph_replace(chain, "level", "last"))(KEY, 1.0)) == ["middle"]


def pair(key):
    return [ppl.nest(chain, scope=scope)(k) for scope, k in zip("ab", random.split(key))]


def test_names_in_scopes():
    assert ppl.intervene(pair, a={"last": 1.0}, **{"b/last": 2.0})(KEY) == [1, 2]
    assert ppl.conditional(pair, "b/last")(KEY, 2.0)[1] == 2
    assert list(ppl.joint_sample(ppl.block(pair, "a"))(KEY)) == ["b"]
    sites = ppl.joint_sample(pair)(KEY)
    assert ppl.graph_replace(pair, [], ["a", "b/level"])(KEY) == [sites["a"], sites["b"]["level"]]


def walk(key):
    step = lambda x, key: 2 * (ppl.site("x", x + random.normal(key, (2,))),)
    return lax.scan(step, jnp.zeros(2), random.split(key, 3))[1]


def test_a_site_has_the_axes_of_the_loops_and_maps_around_it():
    keys = random.split(KEY, (3, 4))
    f = lambda keys: lax.map(jax.vmap(jax.jit(walk)), keys)
    output, sites = jax.jit(ppl.trace(f))(keys)
    assert sites["x"].shape == (3, 4, 3, 2)
    assert_array_equal(sites["x"], output)
    assert_array_equal(jax.jit(ppl.conditional(f, "x"))(keys, -output), -output)


def test_values_may_be_lists_series_or_whole_floats():
    f = lambda key: (ppl.site("x", random.normal(key, (2,))), ppl.site("n", random.randint(key, (), 0, 5)))
    for x in ([1, 2], pd.Series([1.0, 2.0]), np.array([1, 2], np.float32)):
        found, n = jax.jit(ppl.intervene(f, x=x, n=3.0))(KEY)
        assert_array_equal(found, np.array([1.0, 2.0]), strict=True)
        assert_array_equal(n, np.array(3), strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ppl.intervene(chain, midle=1.0)(KEY),
        lambda: ppl.conditional(chain, "midle")(KEY, 1.0),
        lambda: ppl.block(chain, ["midle"])(KEY),
        lambda: ppl.graph_replace(chain, "level", "midle")(KEY, 1.0),
        lambda: ppl.noncentre(chain, "midle")(KEY),
        lambda: ppl.joint_log_prob(chain)({"level": 0.0, "midle": 0.0, "last": 0.0}),
        lambda: ppl.trace_log_prob(chain)(0.0, {"level": 0.0, "midle": 0.0, "last": 0.0}),
    ],
)
def test_an_unknown_name_lists_the_sites_and_suggests_one(call):
    message = r"no site 'midle'. Did you mean 'middle'\? Its sites are 'level', 'middle', 'last'"
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ppl.intervene(pair, last=1.0)(KEY), ValueError, "Did you mean 'a/last'"),
        (lambda: ppl.intervene(pair, a=1.0)(KEY), TypeError, "dictionary .* for the scope 'a'"),
        (lambda: ppl.intervene(chain, last=np.ones(3))(KEY), ValueError, r"'last' to have shape \(\)"),
        (lambda: ppl.conditional(chain, "last")(KEY), TypeError, r"values for \['last'\]"),
        (lambda: ppl.conditional(chain, ["last", "last"]), ValueError, "each name once"),
        (lambda: ppl.random_variable(np.ones(2)), ValueError, "needs a name"),
        (lambda: ppl.random_variable(np.ones(2), "x", "rows"), ValueError, "cannot have a plate"),
        (lambda: ppl.joint_sample(None), TypeError, "ppl.joint_sample expects a function"),
        (lambda: ppl.joint_sample(lambda key: (chain(key), chain(key)))(KEY), ValueError, "used twice"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_draw_from_an_object_takes_only_a_key():
    class Coin:
        sample, log_prob = staticmethod(random.bernoulli), staticmethod(lambda x: jnp.log(0.5))

    with pytest.raises(TypeError, match="only a key for a draw of `Coin`"):
        ppl.rv(Coin())(random.key(0), sample_shape=(3,))


@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_a_traced_value_never_wraps_around(dtype):
    model = lambda key: ppl.site("n", random.randint(key, (), 0, 5, dtype))
    with pytest.raises(TypeError, match="may not convert exactly"):
        jax.jit(ppl.conditional(model, "n"))(random.key(0), -300)
