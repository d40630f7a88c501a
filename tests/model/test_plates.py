import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import distributions
from scipy import stats

import ppl

KEY = random.key(0)
X, Y = np.linspace(-1, 1, 8), np.linspace(3, -2, 8) ** 2
norm = stats.norm.logpdf


def model(key, x):
    a, b = random.split(key)
    slope = ppl.site("slope", 3 * random.normal(a))
    return ppl.rv(lambda key: slope * x + 2 * random.normal(key, jnp.shape(x)), name="y", plate="devices")(b)


def expected(slope):
    value = norm(slope, 0, 3) + norm(Y, slope * X, 2).sum()
    return value, -slope / 9 + ((Y - slope * X) * X).sum() / 4


def score(slope, x, y):
    return ppl.joint_log_prob(model)({"slope": slope, "y": y}, x)


def over_members(f, in_axes=0, out_axes=None, **options):
    return jax.vmap(f, in_axes, out_axes, axis_name="devices", **options)


def test_members_draw_independently_from_one_key(mesh):
    draw = ppl.plate(name="devices")(lambda key: random.normal(key, (1,)))
    wanted = np.concatenate([random.normal(random.fold_in(KEY, i), (1,)) for i in range(4)])
    assert_array_equal(over_members(draw, None, 0, axis_size=4)(KEY)[:, 0], wanted)
    assert_array_equal(
        jax.jit(jax.shard_map(draw, mesh=mesh, in_specs=P(), out_specs=P("devices")))(KEY), wanted
    )


def test_the_density_is_summed_over_a_vmap_outside():
    assert_allclose(jax.value_and_grad(over_members(score, (None, 0, 0)))(0.5, X, Y), expected(0.5))
    terms = over_members(lambda x, y: ppl.joint_log_prob(model, per_site=True)({"slope": 0.5, "y": y}, x))(
        X, Y
    )
    assert_allclose([terms["slope"], terms["y"]], [norm(0.5, 0, 3), norm(Y, 0.5 * X, 2).sum()])


def test_a_vmap_inside_the_model_is_not_summed_twice():
    whole = over_members(model, (None, 0), 0)
    assert_allclose(ppl.joint_log_prob(whole)({"slope": 0.5, "y": Y}, X), expected(0.5)[0])


def test_data_parallel_value_and_gradient_gather_no_data(mesh, optimised):
    sharded = jax.shard_map(score, mesh=mesh, in_specs=(P(), P("devices"), P("devices")), out_specs=P())
    data = jax.device_put((X, Y), NamedSharding(mesh, P("devices")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(jax.value_and_grad(sharded)).lower(0.5, *data).compile()
        assert_allclose(compiled(0.5, *data), expected(0.5))
    text = compiled.as_text()
    assert "all-reduce" in text
    assert not any(word in text for word in ("all-gather", "all-to-all", "collective-permute", "f64[8]"))


def test_objects_counts_and_factors_in_a_sharded_plate(mesh):
    def local(key, rate):
        a, b = random.split(key)
        ppl.site("half", random.bernoulli(a, 0.5 / rate, (1,)) / 2)
        ppl.rv(distributions.Laplace(jnp.zeros(1), rate), name="x")(b)
        ppl.factor("each", -rate)

    def f(key, rate):
        ppl.factor("once", 10.0)
        ppl.plate(local, "devices")(key, rate)

    sites = {"half": np.array([0.0, 0.5, 0.0, 0.0]), "x": X[:4]}
    sharded = jax.shard_map(ppl.joint_log_prob(f), mesh=mesh, in_specs=(P("devices"), P()), out_specs=P())
    found = jax.jit(sharded)(jax.device_put(sites, NamedSharding(mesh, P("devices"))), 2.0)
    wanted = stats.bernoulli.logpmf([0, 1, 0, 0], 0.25).sum() + stats.laplace.logpdf(X[:4], 0, 2).sum()
    assert_allclose(found, wanted - 4 * 2 + 10)


def test_a_factor_counts_for_each_member_only_inside_the_plate(mesh):
    def f(key):
        ppl.factor("once", 1.0)
        ppl.plate(lambda key: ppl.factor("each", 10.0), "devices")(key)

    sharded = jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P())
    assert over_members(lambda: ppl.joint_log_prob(f)({}), axis_size=4)() == 41
    assert ppl.joint_log_prob(over_members(f, None, axis_size=4))({}) == 41
    assert ppl.joint_log_prob(lambda _: sharded(KEY))({}) == 41


def test_a_contraction_over_the_axis_runs_forward(mesh):
    def f(key, x):
        a, b = random.split(key)
        w = ppl.rv(lambda key: random.normal(key, jnp.shape(x)), plate="devices")(a)
        return w, lax.psum(jnp.sum(w * x), "devices") + random.normal(b)

    local, wanted = lambda w, y, x: ppl.log_prob(f)((w, y), x), norm(Y).sum() + norm(1.5, X @ Y)
    assert_allclose(over_members(local, (0, None, 0))(Y, 1.5, X), wanted)
    sharded = jax.shard_map(local, mesh=mesh, in_specs=(P("devices"), P(), P("devices")), out_specs=P())
    w, x = jax.device_put((Y, X), NamedSharding(mesh, P("devices")))
    assert_allclose(jax.jit(sharded)(w, 1.5, x), wanted)


def test_nested_plates():
    @ppl.plate(name="groups")
    def f(key):
        a, b = random.split(key)
        mean = random.normal(a)
        return mean, mean + ppl.rv(random.normal, plate="rows")(b)

    inner = jax.vmap(lambda mean, y: ppl.log_prob(f)((mean, y)), (None, 0), None, axis_name="rows")
    found = jax.vmap(inner, out_axes=None, axis_name="groups")(X[:2], Y.reshape(2, 4))
    assert_allclose(found, norm(X[:2]).sum() + norm(Y.reshape(2, 4), X[:2, None]).sum())


def test_a_plate_around_a_cond_but_not_inside_one():
    choose = lambda draw: lambda key, flag: lax.cond(flag, draw, random.laplace, key)
    around = ppl.log_prob(ppl.plate(choose(random.normal), "devices"))
    assert_allclose(over_members(around)(Y, X > 0), norm(Y[4:]).sum() + stats.laplace.logpdf(Y[:4]).sum())
    with pytest.raises(ppl.NoDensityError, match="plate around the `cond`"):
        over_members(ppl.log_prob(choose(ppl.plate(random.normal, "devices"))))(Y, X > 0)


def test_a_plate_inside_a_loop():
    f = lambda key: lax.map(ppl.plate(random.normal, "devices"), random.split(key))
    assert_allclose(over_members(ppl.log_prob(f))(Y.reshape(4, 2)), norm(Y).sum())


@pytest.mark.parametrize(
    "shared", [lambda key, x: x + random.normal(key), lambda key, x: random.t(key, 3 + x)]
)
def test_one_draw_cannot_give_each_member_its_own_value(shared):
    def f(key):
        a, b = random.split(key)
        x = ppl.plate(random.normal, "devices")(a)
        return x, shared(b, x)

    with pytest.raises(ppl.NoDensityError, match="shared by a plate"):
        over_members(ppl.log_prob(f))((X, Y))


def test_two_plates_on_one_key_give_nan():
    f = lambda key: tuple(ppl.plate(draw, "devices")(key) for draw in (random.normal, random.laplace))
    assert np.isnan(over_members(ppl.log_prob(f))((X, Y)))


def test_a_plate_without_its_axis():
    with pytest.raises(NameError, match=r"plate 'devices' needs a `jax.vmap\(..., axis_name='devices'\)`"):
        model(KEY, 1.0)


def test_an_unchecked_shard_map_cannot_say_how_often_a_factor_counts(mesh):
    pooled = lambda x: ppl.factor("f", jax.lax.psum(x, "devices"))
    sharded = jax.shard_map(pooled, mesh=mesh, in_specs=jax.P("devices"), out_specs=None, check_vma=False)
    x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh, jax.P("devices")))
    with pytest.raises(ppl.NoDensityError, match="share a factor"):
        ppl.joint_log_prob(lambda key, x: sharded(x))({}, x)
