"""Every transform, with every JAX wrapper inside it and around it. The oracles are closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy import stats

import ppl

X = np.array([0.3, -1.2])
PLANTED = np.array([2.0, 0.5])
KEY = jax.random.key(0)
REPEATING = ("vmap", "scan")  # each adds an axis, of length one, to a site inside it


def close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert np.shape(one) == np.shape(other)
        assert_allclose(one, other, rtol=1e-12)


def tagged(x):
    pair = ppl.sow({"sin": jnp.sin(x), "x": x}, tag="t", name="pair", mode="clobber")
    inner = ppl.nest(lambda v: ppl.sow_cond(v, True, tag="t", name="square"), scope="scope")(x**2)
    return pair["sin"] * inner + ppl.tie_in(x, 1.0)


def harvests(f, x, planted):
    plants = {"scope": {"square": planted}}
    return (
        ppl.harvest(f, tag="t")(plants, x),
        ppl.plant(f, tag="t")(plants, x),
        ppl.reap(f, tag="t")(x),
        ppl.call_and_reap(f, tag="t")(x),
    )


def expected_harvests(axes=()):
    pair = {"pair": {"sin": np.sin(X)[axes], "x": X[axes]}}
    reaps = pair | {"scope": {"square": X[axes] ** 2}}
    planted = np.sin(X) * PLANTED + 1
    return (planted, pair), planted, reaps, (np.sin(X) * X**2 + 1, reaps)


def test_harvest_of_a_wrapper(wrapper):
    name, wrap = wrapper
    axes = (None,) if name == "vmap" else ()
    close(jax.jit(lambda x, p: harvests(wrap(tagged), x, p))(X, PLANTED[axes]), expected_harvests(axes))


def test_wrapper_of_a_harvest(wrapper):
    close(jax.jit(wrapper[1](lambda x, p: harvests(tagged, x, p)))(X, PLANTED), expected_harvests())


def test_gradient_of_a_harvest_of_a_wrapper(wrapper):
    name, wrap = wrapper

    def total(x, planted):
        plants = {"scope": {"square": planted[None] if name == "vmap" else planted}}
        output, reaps = ppl.call_and_reap(wrap(tagged), tag="t")(x)
        return output.sum() + reaps["pair"]["sin"].sum() + ppl.plant(wrap(tagged), tag="t")(plants, x).sum()

    differentiate = jax.jacfwd if name == "while_loop" else jax.grad  # JAX cannot transpose a while_loop
    slopes = jax.jit(differentiate(total, (0, 1)))(X, PLANTED)
    close(slopes, (np.cos(X) * (X**2 + 1 + PLANTED) + 2 * X * np.sin(X), np.sin(X)))


def test_effect_handler_with_a_wrapper(wrapper):
    counting = ppl.make_effect_handler({lax.sin_p: lambda count, x, **_: (lax.cos(x), count + 1)})
    f, wrap = lambda x: jnp.sin(2 * jnp.sin(x)), wrapper[1]
    both = jax.jit(lambda x: (counting(wrap(f))(0, x), wrap(lambda x: counting(f)(0, x)[0])(x)))(X)
    close(both, ((np.cos(2 * np.cos(X)), 2), np.cos(2 * np.cos(X))))


def model(key, shift):
    first, second = jax.random.split(key)
    z = ppl.site("z", shift + 2 * jax.random.normal(first, (2,)))
    scale = ppl.site("scale", jnp.exp(z))
    return ppl.random_variable(lambda key: z + scale * jax.random.normal(key, (2,)), name="x")(second)


def programs(f, key, shift, z):
    return {
        "joint_sample": ppl.joint_sample(f)(key, shift),
        "trace": ppl.trace(f)(key, shift),
        "intervene": ppl.trace(ppl.intervene(f, z=z))(key, shift),
        "conditional": ppl.conditional(f, "z")(key, shift, z),
        "block": ppl.joint_sample(ppl.block(f, ["z", "scale"]))(key, shift),
        "graph_replace": ppl.graph_replace(f, "z", ["scale", "x"])(key, shift, z),
        "noncentre": ppl.joint_sample(ppl.noncentre(f, "z"))(key, shift),
    }


@pytest.fixture(scope="module")
def noises():
    return [np.asarray(jax.random.normal(key, (2,))) for key in jax.random.split(KEY)]


def expected_programs(noises, axes=()):
    z = X + 2 * noises[0]
    x, forced = z + np.exp(z) * noises[1], PLANTED + np.exp(PLANTED) * noises[1]
    sites = {"z": z[axes], "scale": np.exp(z)[axes], "x": x[axes]}
    return {
        "joint_sample": sites,
        "trace": (x, sites),
        "intervene": (forced, {"scale": np.exp(PLANTED)[axes], "x": forced[axes]}),
        "conditional": forced,
        "block": {"x": x[axes]},
        "graph_replace": [np.exp(PLANTED)[axes], forced[axes]],
        "noncentre": sites | {"z_standard": noises[0][axes]},
    }


def test_programs_of_a_wrapper(wrapper, noises):
    name, wrap = wrapper
    axes = (None,) if name in REPEATING else ()
    run = jax.jit(lambda *xs: programs(wrap(model), *xs))
    if name == "while_loop":
        with pytest.raises(ValueError, match=r"(?s)'z' is tagged inside a `while_loop`.*lax.scan"):
            run(KEY, X, PLANTED)
    else:
        close(run(KEY, X, PLANTED[axes]), expected_programs(noises, axes))


def test_wrapper_of_programs(wrapper, noises):
    close(jax.jit(wrapper[1](lambda *xs: programs(model, *xs)))(KEY, X, PLANTED), expected_programs(noises))


SITES = {"z": np.array([0.4, -0.1]), "x": np.array([1.5, 0.2])}
TERMS = {
    "z": stats.norm.logpdf(SITES["z"], X, 2).sum(),
    "scale": 0.0,
    "x": stats.norm.logpdf(SITES["x"], SITES["z"], np.exp(SITES["z"])).sum(),
}


def densities(f, sites, output, shift):
    return (
        ppl.joint_log_prob(f)(sites, shift),
        ppl.joint_log_prob(f, per_site=True)(sites, shift),
        ppl.trace_log_prob(f)(output, sites, shift),
    )


EXPECTED_DENSITIES = (sum(TERMS.values()), TERMS, sum(TERMS.values()))


def test_densities_of_a_wrapper(wrapper):
    name, wrap = wrapper
    sites = {key: value[None] if name in REPEATING else value for key, value in SITES.items()}
    run = jax.jit(lambda *xs: densities(wrap(model), *xs))
    if name in ("while_loop", "shard_map"):
        with pytest.raises(ValueError, match=f"`{name}`"):
            run(sites, SITES["x"], X)
        return
    shared = dict.fromkeys("zx", EXPECTED_DENSITIES[0] / 2) if name == "cond" else {}  # one joint draw
    close(run(sites, SITES["x"], X), (EXPECTED_DENSITIES[0], TERMS | shared, EXPECTED_DENSITIES[2]))


def test_wrapper_of_densities(wrapper):
    close(jax.jit(wrapper[1](lambda *xs: densities(model, *xs)))(SITES, SITES["x"], X), EXPECTED_DENSITIES)


def layer(key, x):
    return ppl.variable(jax.random.normal(key, (2,)), name="w") * x


def split_and_run(f, key, x, w):
    init, apply = ppl.unzip(f, tag="variable")(key, x)
    assert "random" not in str(jax.make_jaxpr(apply)({"w": w}, x))
    return init(key), apply({"w": w}, x)


def test_unzip_of_a_wrapper(wrapper):
    name, wrap = wrapper
    axes = (None,) if name == "vmap" else ()
    run = jax.jit(lambda *xs: split_and_run(wrap(layer), *xs))
    if name in ("scan", "while_loop"):
        with pytest.raises(ValueError, match=f"'w' is tagged .* `{name}`"):
            run(KEY, X, PLANTED)
    else:
        close(run(KEY, X, PLANTED[axes]), ({"w": jax.random.normal(KEY, (2,))[axes]}, PLANTED * X))


def test_unzip_of_a_wrapper_that_reads_a_variable(wrapper):
    def f(key, x):
        return wrapper[1](jnp.multiply)(ppl.variable(jax.random.normal(key, (2,)), name="w"), x)

    expected = ({"w": jax.random.normal(KEY, (2,))}, PLANTED * X)
    close(jax.jit(lambda *xs: split_and_run(f, *xs))(KEY, X, PLANTED), expected)


def test_wrapper_of_unzip(wrapper):
    expected = ({"w": jax.random.normal(KEY, (2,))}, PLANTED * X)
    close(jax.jit(wrapper[1](lambda *xs: split_and_run(layer, *xs)))(KEY, X, PLANTED), expected)


def test_graph_of_a_wrapper(wrapper):
    name, wrap = wrapper
    if name == "while_loop":
        with pytest.raises(ValueError, match="`while_loop`"):
            ppl.graph(wrap(model), X)
        return
    graph = ppl.graph(wrap(model), X)
    assert graph.nodes == {"z": "random", "scale": "deterministic", "x": "random"}
    assert graph.edges == [("z", "scale"), ("z", "x"), ("scale", "x")]
    assert graph.plates["x"] == ((f"{name}: 1",) if name in REPEATING else ())


def test_inversion_sees_through_tags_in_a_wrapper(wrapper):
    name, wrap = wrapper

    def f(x):
        y = ppl.sow([2 * x], tag="t", name="y", key=x)[0]
        return ppl.sow_cond(jnp.exp(y), False, tag="t", name="z")

    try:
        found = ppl.inverse_and_ildj(wrap(f))(PLANTED)
    except ppl.NonInvertibleError:
        assert name in ("while_loop", "shard_map")
    else:
        close(found, (np.log(PLANTED) / 2, -np.log(2 * PLANTED).sum()))
