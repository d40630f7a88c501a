import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import ppl

harvest, reap, plant = (functools.partial(f, tag="t") for f in (ppl.harvest, ppl.reap, ppl.plant))


def sow(value, name="x", mode="strict"):
    return ppl.sow(value, tag="t", name=name, mode=mode)


def chain(x):
    return sow(ppl.sow(sow(x + 1, "a") * 2, tag="other", name="o") + 1, "b")


def test_plants_replace_and_the_rest_is_reaped():
    assert harvest(chain)({}, 1.0) == (5, {"a": 2, "b": 5})
    assert harvest(chain)({"a": 0, "unused": 1.0}, 1.0) == (1, {"b": 1})


def test_what_is_left_for_an_outer_harvest():
    assert reap(harvest(chain))({}, 1.0) == {}
    assert reap(plant(chain))({"a": 0.0}, 1.0) == {"b": 1}
    assert ppl.reap(harvest(chain), tag="other")({}, 1.0) == {"o": 4}
    assert ppl.reap(harvest(chain, exclusive=True), tag="other")({}, 1.0) == {}


def test_allowlist_and_blocklist():
    assert harvest(chain, allowlist=["b"])({"a": 0.0}, 1.0) == (5, {"b": 5})
    assert harvest(chain, blocklist=["b"])({"b": 0.0}, 1.0) == (5, {"a": 2})
    assert reap(plant(chain, blocklist=["b"]))({}, 1.0) == {"a": 2}
    assert reap(ppl.nest(chain, scope="s"), allowlist=["s"], blocklist=["s/a"])(1.0) == {"s": {"b": 5}}


def test_python_arguments_keys_and_empty_pytrees_pass_through():
    def f(key, size, *, kind):
        sow((), "nothing")
        return getattr(jax.random, kind)(sow(key, "key"), (size,))

    one, other = jax.random.split(jax.random.key(0))
    output, reaps = harvest(f)({"key": other}, one, 3, kind="normal")
    assert_array_equal(output, jax.random.normal(other, (3,)))
    assert reaps == {"nothing": ()}


def appending(xs):
    def step(total, x):
        total = sow(total + x, mode="append")
        return total, sow(10 * total, mode="append")

    total, ys = lax.scan(step, sow(0.5, mode="append"), xs)
    return sow(-total, mode="append"), ys


def test_append_is_in_the_order_of_execution():
    assert_array_equal(reap(appending)(np.array([1.0, 2.0]))["x"], [0.5, 1.5, 15, 3.5, 35, -3.5])
    last, ys = plant(appending)({"x": np.arange(6.0)}, np.zeros(2))
    assert (last, list(ys)) == (5, [2, 4])


def test_append_in_nested_and_reversed_scans():
    row = lambda _, xs: lax.scan(lambda _, x: (None, sow(x, mode="append")), None, xs, reverse=True)
    f, xs = lambda xs: lax.scan(row, None, xs)[1], np.arange(12.0).reshape(2, 3, 2)
    assert_array_equal(reap(f)(xs)["x"], xs.reshape(6, 2))
    assert_array_equal(plant(f)({"x": -xs.reshape(6, 2)}, xs), -xs)


def test_clobber_keeps_the_last():
    assert reap(lambda x: sow(sow(jnp.ones(2) * x, mode="clobber").sum(), mode="clobber"))(2.0) == {"x": 4}
    f = lambda n: lax.fori_loop(0, n, lambda _, x: sow(2 * x, mode="clobber"), sow(1.0, mode="clobber"))
    run = jax.jit(reap(f))
    assert (run(3), run(0), reap(f)(4)) == ({"x": 8}, {"x": 1}, {"x": 16})


def test_a_tag_in_the_test_of_a_while_loop():
    f = lambda x: lax.while_loop(lambda x: sow(x**2, mode="clobber") < 50, lambda x: 2 * x, x)
    assert harvest(f)({}, 1.0) == (8, {"x": 64})


def picking(xs, wanted):
    step = lambda i, x: (i + 1, ppl.sow_cond(x, i == wanted, tag="t", name="x"))
    return lax.scan(step, 0, xs)[1]


def test_sow_cond():
    xs = np.array([3.0, 4.0, 5.0])
    assert (reap(picking)(xs, 1), reap(picking)(xs, 7)) == ({"x": 4}, {"x": 0})
    assert_array_equal(plant(picking)({"x": 9.0}, xs, 1), [3, 9, 5])
    assert_array_equal(reap(jax.vmap(picking, (None, 0)))(xs, np.array([2, 0, 7]))["x"], [5, 3, 0])
    assert_array_equal(reap(jax.vmap(picking, (1, None)))(np.outer(xs, [1, 2]), 1)["x"], [4, 8])


def test_cond_reaps_the_branch_taken():
    branches = [lambda x: sow(x + 1), lambda x: sow(sow(x, "y", "clobber") * 10), lambda x: sow(-x)]
    run = jax.jit(jax.vmap(reap(lambda i: lax.switch(i, branches, 2.0))))(np.arange(3))
    assert (list(run["x"]), list(run["y"])) == ([3, 20, -2], [0, 2, 0])


def test_platform_dependent_code():
    f = lambda x: lax.platform_dependent(x, cpu=lambda x: sow(x + 1), default=lambda x: sow(x + 2))
    assert jax.jit(reap(f))(1.0) == {"x": 2}


def test_mapped_axes_come_first_whatever_in_axes_was():
    xs = np.arange(24.0).reshape(2, 3, 4)
    f = jax.vmap(jax.vmap(lambda x: 2 * sow(x), 1), 2)
    assert_array_equal(reap(f)(xs)["x"], xs.transpose(2, 1, 0))
    assert_array_equal(plant(f)({"x": -xs.transpose(2, 1, 0)}, xs), -f(xs))


def test_each_member_of_a_vmapped_while_loop_stops_on_its_own():
    f = lambda x: lax.while_loop(lambda x: x < 10, lambda x: sow(2 * x, mode="clobber"), x)
    output, reaps = harvest(jax.vmap(f))({}, np.array([1.0, 3.0, 20.0]))
    assert (list(output), list(reaps["x"])) == ([16, 12, 20], [16, 12, 0])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_cond_that_vmap_flattens_is_refused(wrap):
    f = lambda x: lax.cond(x > 0, lambda: sow(x, mode="clobber"), lambda: sow(-x, mode="clobber"))
    with pytest.raises(ValueError, match="every branch runs"):
        reap(jax.vmap(wrap(f)))(np.array([1.0, -2.0]))
    logging = lambda x: lax.cond(x > 0, lambda: [sow(x, mode="clobber")][:0], lambda: [])
    with pytest.raises(ValueError, match="every branch runs"):
        reap(jax.vmap(wrap(logging)))(np.array([1.0, -2.0]))

    def after(x):
        lax.cond(x > 0, lambda: None, lambda: None)
        return sow(lax.cond(x > 0, lambda: x, lambda: -x))

    assert_array_equal(reap(jax.vmap(wrap(after)))(np.array([1.0, -2.0]))["x"], [1, 2])


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_stacks_what_differs_between_devices(mesh, check_vma):
    def local(x):
        step = lambda total, item: (sow(total + item, "running", "clobber"), None)
        return sow(2 * x) + sow(lax.psum(lax.scan(step, 0 * x[0], x)[0], "devices"), "total")

    f = jax.shard_map(local, mesh=mesh, in_specs=P("devices"), out_specs=P("devices"), check_vma=check_vma)
    xs = jax.device_put(np.arange(8.0), NamedSharding(mesh, P("devices")))
    output, reaps = jax.jit(harvest(f))({"x": np.ones((4, 2))}, xs)
    assert_array_equal(output, np.full(8, 29))
    assert_array_equal(reaps["running"], [1, 5, 9, 13])
    assert_array_equal(reaps["total"], np.array(28.0) if check_vma else np.full(4, 28.0), strict=True)


def test_harvest_inside_shard_map(mesh):
    def f(x):
        return lax.scan(lambda c, y: (c, sow(y, "y", "clobber") * sow(2.0, "w", "clobber")), None, x)[1]

    local = lambda x: jax.tree.map(jnp.atleast_1d, harvest(f)({"w": x[0]}, x))
    xs = jax.device_put(np.arange(8.0), NamedSharding(mesh, P("devices")))
    output, reaps = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("devices"), out_specs=P("devices")))(
        xs
    )
    assert_array_equal(output, np.arange(8) * np.repeat([0, 2, 4, 6], 2))
    assert_array_equal(reaps["y"], [1, 3, 5, 7])


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_rule_survives_reaping_and_yields_to_planting(kind):
    f = getattr(jax, f"custom_{kind}")(lambda x: sow(x**2) * x)
    if kind == "jvp":
        f.defjvp(lambda primals, tangents: (f(*primals), 100 * tangents[0]))
    else:
        f.defvjp(lambda x: (f(x), None), lambda _, cotangent: (100 * cotangent,))
    assert jax.jacrev(lambda x: harvest(f)({}, x))(3.0) == (100, {"x": 6})
    assert jax.grad(lambda p, x: plant(f)({"x": p}, x), (0, 1))(5.0, 3.0) == (3, 5)


def test_a_second_harvest_can_plant_inside_a_custom_rule():
    f = jax.custom_jvp(lambda x: sow(ppl.sow(x**2, tag="other", name="o") + 1) * x)
    f.defjvp(lambda primals, tangents: (f(*primals), 100 * tangents[0]))
    planted = lambda p: ppl.plant(harvest(f), tag="other")({"o": p}, {}, 3.0)[0]
    assert jax.value_and_grad(planted)(5.0) == (18, 3)


def test_a_custom_vjp_whose_body_has_no_derivative():
    f = jax.custom_vjp(lambda x, n: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), float), sow(n * x)))
    f.defvjp(
        lambda x, n: (f(x, n), (x, n)), lambda saved, c: (c * saved[1] * jnp.cos(saved[1] * saved[0]), None)
    )
    slope, reaps = jax.grad(lambda x: harvest(f)({}, x, 2), has_aux=True)(0.5)
    assert_allclose([slope, reaps["x"]], [2 * np.cos(1), 1])


def test_remat_is_still_there():
    jaxpr = jax.make_jaxpr(
        jax.grad(lambda x: harvest(jax.checkpoint(lambda x: jnp.sin(sow(x**2))))({}, x)[0])
    )
    assert "remat2" in [equation.primitive.name for equation in jaxpr(1.0).eqns]


def test_a_tag_inside_custom_inverse_is_found():
    f = ppl.custom_inverse(lambda x: sow(x + 1) * 2)
    f.def_inverse_unary(lambda y: y / 2 - 1)
    assert harvest(f)({}, 1.0) == (4, {"x": 2})


def test_the_limits_under_an_inner_grad():
    f = lambda x: jnp.sin(sow(x**2))
    assert reap(jax.grad(f))(2.0) == {"x": 4}
    # The plant replaces the value, while the derivative still flows through the tag.
    assert_allclose(plant(jax.grad(f))({"x": 0.0}, 2.0), 4)
    # Rematerialisation repeats the tag.
    with pytest.raises(ValueError, match="used twice"):
        reap(jax.value_and_grad(jax.checkpoint(f)))(2.0)
    # A tag that nothing reads may be dropped.
    unread = jax.checkpoint(lambda x: (sow(x**2), jnp.sin(x))[1])
    assert reap(jax.grad(unread))(2.0) == {}


def test_float32_stays_float32():
    output, reaps = harvest(chain)({"a": np.float64(1)}, np.float32(1))
    assert output.dtype == reaps["b"].dtype == np.float32


def test_a_duplicate_gives_both_lines():
    def f(x):
        first = ppl.sow(x, tag="t", name="x")
        return ppl.sow(first + 1, tag="t", name="x")

    with pytest.raises(ValueError, match=r"(?s)'x' is used twice.*first = ppl.sow.*return ppl.sow"):
        reap(f)(1.0)

    def through_a_helper(x):
        first = sow(x)
        return sow(first + 1)

    with pytest.raises(ValueError, match=r"(?s)return ppl.sow.*first = sow.*return sow"):
        reap(through_a_helper)(1.0)


@pytest.mark.parametrize(
    "f, message",
    [
        (lambda x: lax.map(sow, x), 'every step of a `scan`.*\n.*\n.*mode="append"'),
        (lambda x: lax.while_loop(jnp.any, lambda x: sow(x, mode="append"), x), "`while_loop`"),
        (lambda x: lax.cond(x[0] > 0, sow, jnp.sin, x), "only some branches"),
        (lambda x: lax.cond(x[0] > 0, sow, lambda x: x * sow(x[0]), x), r"float64\[\] and as float64\[2\]"),
        (lambda x: sow(sow(x, mode="append"), mode="clobber"), "mode 'append' and as mode 'clobber'"),
        (lambda x: sow(sow(x, mode="append")[0], mode="append"), r"float64\[2\] and as float64\[\]"),
        (lambda x: sow(ppl.nest(sow, scope="x")(x)), "both to a value and to a scope"),
        (lambda x: lax.custom_linear_solve(sow, x, lambda _, b: b), "cannot look into"),
    ],
)
def test_misused_names(f, message):
    with pytest.raises(ValueError, match=message):
        reap(f)(np.ones(2))


@pytest.mark.parametrize(
    "plants, error, message",
    [
        ({"x": (1.0, 1)}, ValueError, r"value of 'x'\[0\] to have shape \(2,\), but got \(\)"),
        ({"x": np.ones(2)}, TypeError, "value of 'x' to have the structure"),
        ({"x": (np.ones(2), 0.5)}, TypeError, "to be int64, but got float64"),
        ({"x": "text"}, TypeError, "value of 'x': Expected numbers"),
        (1.0, TypeError, "Expected a dictionary"),
    ],
)
def test_bad_plants(plants, error, message):
    with pytest.raises(error, match=message):
        plant(lambda x: sow((x, 3)))(plants, np.ones(2))
