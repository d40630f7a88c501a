import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import random
from numpy.testing import assert_allclose
from scipy import stats

import ppl
from benchmarks import models

norm = stats.norm.logpdf


def regression(key, x, *, spread=2.0):
    a, b, c = random.split(key, 3)
    slope = ppl.site("slope", spread * random.normal(a))
    noise = ppl.site("noise", random.exponential(b))
    mean = ppl.site("mean", slope * x)
    return ppl.site("y", mean + jnp.sqrt(noise) * random.normal(c, x.shape))


X, SITES = np.array([1.0, 2.0]), {"slope": 0.7, "noise": 0.25, "y": np.array([1.0, 1.0])}
EXPECTED = norm(0.7, 0, 2) - 0.25 + norm([1, 1], 0.7 * X, 0.5).sum()


def test_deterministic_sites_may_be_given_or_left_out():
    score = ppl.joint_log_prob(regression)
    assert_allclose(score(SITES, X), EXPECTED)
    assert_allclose(score(SITES | {"mean": 0.7 * X}, X), EXPECTED)
    assert_allclose(score(SITES | {"y": pd.Series([1, 1])}, [1.0, 2.0], spread=2), EXPECTED)


def test_float32(float32):
    found = ppl.joint_log_prob(regression)(SITES, X)
    assert found.dtype == np.float32
    assert_allclose(found, EXPECTED, rtol=1e-6)


def test_the_compiled_density_draws_nothing():
    assert "threefry" not in jax.jit(ppl.joint_log_prob(regression)).lower(SITES, X).as_text()


def test_a_site_that_earlier_ones_give_away_is_deterministic():
    def model(key):
        z = random.normal(key, (3,))
        ppl.site("first", jnp.exp(z[0]))
        ppl.site("again", 2 * z[0])
        ppl.site("sum", z[1] + z[2])
        ppl.site("second", z[1])
        ppl.site("third", z[2])

    terms = ppl.joint_log_prob(model, per_site=True)({"first": 2.0, "sum": 1.0, "second": 0.3})
    assert terms["again"] == terms["third"] == 0
    assert_allclose(sum(terms.values()), stats.lognorm.logpdf(2, 1) + norm([0.3, 0.7]).sum())


def test_a_site_that_loses_a_sign_does_not_determine_its_draw():
    def model(key):
        z = random.normal(key)
        ppl.site("square", z**2)
        ppl.site("z", z)

    with pytest.raises(ValueError, match="none for 'z'"):
        ppl.joint_log_prob(model)({"square": 4.0})


def test_pytrees_scopes_and_discrete_sites():
    def part(key):
        a, b = random.split(key)
        count = random.randint(a, (), 0, 7)
        return ppl.site("both", {"count": count, "value": count + random.normal(b), "twice": 2 * count})

    model = lambda key: [ppl.nest(part, scope=s)(k) for s, k in zip("ab", random.split(key))]
    sites = jax.jit(ppl.joint_sample(model))(random.key(0))
    terms = ppl.joint_log_prob(model, per_site=True)(sites)
    for scope in "ab":
        count, value = (sites[scope]["both"][name] for name in ("count", "value"))
        assert_allclose(terms[scope]["both"], -np.log(7) + norm(value, count))


def penalised(key, weight):
    z = random.exponential(key)
    ppl.site("x", 2 * z)
    jax.vmap(lambda _: ppl.factor("penalty", -weight * jnp.sqrt(z)))(jnp.arange(3))


def test_factors():
    value, slopes = jax.value_and_grad(ppl.joint_log_prob(penalised), (0, 1))({"x": 8.0}, 0.5)
    assert_allclose(value, stats.expon.logpdf(8, scale=2) - 3)
    assert_allclose([slopes[0]["x"], slopes[1]], [-0.5 - 1.5 / 8, -6])
    assert_allclose(ppl.joint_log_prob(penalised, per_site=True)({"x": 8.0}, 0.5)["penalty"], -3)
    assert_allclose(ppl.joint_log_prob(ppl.block(penalised, "penalty"))({"x": 8.0}, 0.5), value + 3)
    assert ppl.joint_log_prob(lambda key: ppl.factor("wall", -np.inf))({}) == -np.inf


def test_outside_the_support_a_factor_leaves_no_nan():
    value, slopes = jax.value_and_grad(ppl.joint_log_prob(penalised), (0, 1))({"x": -8.0}, 0.5)
    assert (value, slopes) == (-np.inf, ({"x": 0}, 0))


def test_trace_log_prob_scores_an_output_with_noise_of_its_own():
    def model(key):
        a, b = random.split(key)
        z = ppl.site("z", random.normal(a))
        return {"y": z + 2 * random.normal(b), "echo": jnp.tanh(z)}

    found = ppl.trace_log_prob(model)({"y": 1.0, "echo": np.tanh(0.5)}, {"z": 0.5})
    assert_allclose(found, norm(0.5) + norm(1, 0.5, 2))


def volatility(key):
    def step(level, key):
        a, b = random.split(key)
        level = ppl.site("level", 0.9 * level + random.normal(a))
        scale = ppl.site("scale", jnp.exp(level))
        ppl.factor("penalty", -scale)
        return level, ppl.site("y", scale * random.normal(b))

    return jax.lax.scan(step, 0.0, random.split(key, 3))[1]


def test_sites_and_factors_in_a_scan():
    level, y = np.array([0.2, -0.5, 0.4]), np.array([1.0, 0.1, -2.0])
    terms = ppl.joint_log_prob(volatility, per_site=True)({"level": level, "y": y})
    assert_allclose(terms["level"], norm(level, 0.9 * np.array([0, *level[:-1]])).sum())
    assert_allclose(terms["y"], norm(y, 0, np.exp(level)).sum())
    assert_allclose([terms["penalty"], terms["scale"]], [-np.exp(level).sum(), 0])


def test_a_site_in_the_branches_of_a_cond():
    def model(key):
        a, b = random.split(key)
        wide = lambda: ppl.site("x", 3 * random.normal(b))
        return jax.lax.cond(
            ppl.site("flag", random.bernoulli(a, 0.25)), wide, lambda: ppl.site("x", random.laplace(b))
        )

    found = jax.vmap(ppl.joint_log_prob(model))({"flag": np.array([True, False]), "x": np.ones(2)})
    assert_allclose(found, [np.log(0.25) + norm(1, 0, 3), np.log(0.75) + stats.laplace.logpdf(1)])


def test_later_sites_read_what_a_cond_or_a_scan_returns():
    def model(key):
        a, b, c = random.split(key, 3)
        start = jax.lax.cond(True, *(lambda s=s: ppl.site("start", s * random.normal(a)) for s in (2.0, 3.0)))
        step = lambda x, noise: 2 * (ppl.site("path", x + noise),)
        last, path = jax.lax.scan(step, start, random.normal(b, (2,)))
        ppl.site("y", path + last + random.normal(c, (2,)))

    found = ppl.joint_log_prob(model)({"start": 1.0, "path": np.array([0.5, 2.5]), "y": X})
    assert_allclose(found, norm(1, 0, 2) + norm([-0.5, 2]).sum() + norm(X, [3, 5]).sum())


def test_a_model_that_needs_a_raw_key():
    model = lambda key: ppl.site("x", random.normal(jnp.stack([key[0], key[1]])))
    assert_allclose(ppl.joint_log_prob(model)({"x": 0.5}), norm(0.5))


def test_a_blocked_or_unnamed_draw_that_matters_is_refused_with_its_line():
    def unnamed(key):
        a, b = random.split(key)
        hidden = random.gamma(a, 2.0)
        ppl.site("x", random.laplace(b) * hidden)

    def only_in_a_factor(key):
        hidden = random.gamma(key, 2.0)
        ppl.factor("f", -hidden)

    with pytest.raises(ppl.NoDensityError, match=r"test_joint.py:\d+, in .*unnamed:  hidden = random.gamma"):
        ppl.joint_log_prob(unnamed)({"x": 1.0})
    with pytest.raises(ppl.NoDensityError, match=r"hidden = random.gamma"):
        ppl.joint_log_prob(only_in_a_factor)({})
    with pytest.raises(ppl.NoDensityError, match=r"random.exponential\(b\)"):
        ppl.joint_log_prob(ppl.block(regression, "noise"))({"slope": 0.7, "y": X}, X)


def test_a_blocked_draw_that_nothing_reads_integrates_out():
    found = ppl.joint_log_prob(ppl.block(regression, "y"))({"slope": 0.7, "noise": 0.25}, X)
    assert_allclose(found, norm(0.7, 0, 2) - 0.25)


@pytest.mark.parametrize(
    "sites, error, message",
    [
        ({"slope": 0.7, "y": X}, ValueError, "none for 'noise'. The model's sites are 'slope', 'noise'"),
        (SITES | {"y": np.ones((5, 2))}, ValueError, r"'y' to have shape \(2,\), but got \(5, 2\).*vmap"),
        (SITES | {"mean": 1.0}, ValueError, r"'mean' to have shape \(2,\)"),
        (SITES | {"y": "text"}, TypeError, "value of 'y': Expected numbers"),
        ([0.7, 0.25], TypeError, "dictionary from site names"),
    ],
)
def test_bad_input(sites, error, message):
    with pytest.raises(error, match=message):
        ppl.joint_log_prob(regression)(sites, X)


@pytest.mark.parametrize("make", models.MODELS.values(), ids=models.MODELS)
def test_agreement_with_numpyro(make, optimised):
    case = make()
    ours, theirs = (jax.jit(jax.value_and_grad(f))(case.latents, case.data) for f in models.densities(case))
    jax.tree.map(lambda one, other: assert_allclose(one, other, rtol=1e-9, atol=1e-9), ours, theirs)


def test_an_impossible_scale_is_handled_without_running_the_model_again():
    case = models.stochastic_volatility(steps=5)
    ours = jax.value_and_grad(models.densities(case)[0])
    value, slopes = ours(case.latents | {"step": np.array(-1.0)}, case.data)
    assert value == -np.inf and not any(np.any(slope) for slope in slopes.values())
    assert "cumsum" not in str(jax.make_jaxpr(ours)(case.latents, case.data))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_arrays_of_a_site_count_in_the_order_computed(wrap):
    def state(key):
        z = random.normal(key)
        return {"z": z, "exp": jnp.exp(z), "floor": jnp.floor(z)}

    score = ppl.joint_log_prob(ppl.rv(wrap(state), name="state"))
    assert_allclose(score({"state": {"z": 0.5, "exp": np.exp(0.5), "floor": 0.0}}), norm(0.5))


def test_jacfwd_does_not_repeat_a_factor():
    def slopes(weight):
        return jax.jacfwd(lambda x: (ppl.factor("f", weight), x**2)[1])(jnp.ones(3))

    assert ppl.joint_log_prob(lambda key: slopes(2.0))({}) == 2
    assert ppl.joint_log_prob(lambda key: jax.vmap(slopes)(jnp.array([2.0, 5.0])))({}) == 7
    with pytest.raises(ppl.NoDensityError, match="outside the derivative"):
        ppl.joint_log_prob(lambda key: jax.vmap(lambda _: slopes(2.0))(jnp.ones(4)))({})


def test_sites_that_a_loop_or_a_matrix_determines():
    def walk(key):
        steps = random.normal(key, (3,))
        ppl.site("x", jax.lax.scan(lambda x, step: (x / 2 + step,) * 2, 0.0, steps)[1])
        ppl.site("steps", steps)

    def mixed(key):
        z = random.normal(key, (2,))
        ppl.site("x", jnp.array([[2.0, 1.0], [1.0, 2.0]]) @ z)
        ppl.site("size", jnp.sum(z**2))

    assert_allclose(ppl.joint_log_prob(walk)({"x": [1.0, 1.0, 2.0]}), norm([1, 0.5, 1.5]).sum())
    assert_allclose(ppl.joint_log_prob(mixed)({"x": [3.0, 3.0]}), 2 * norm(1) - np.log(3))


def test_a_loop_may_name_its_noise_after_its_state():
    def walk(key):
        def step(x, key):
            noise = random.normal(key)
            x = ppl.site("x", x / 2 + noise)
            return x, ppl.site("noise", noise)

        ppl.site("energy", jnp.sum(jax.lax.scan(step, 0.0, random.split(key, 3))[1] ** 2))

    assert_allclose(ppl.joint_log_prob(walk)({"x": [1.0, 1.0, 2.0]}), norm([1, 0.5, 1.5]).sum())


def test_a_constant_factor_keeps_float32():
    def model(key):
        ppl.site("z", random.normal(key, dtype=jnp.float32))
        ppl.factor("half", -0.5), ppl.factor("two", 2)

    total = ppl.joint_log_prob(model)({"z": np.float32(1)})
    assert total.dtype == np.float32
    assert_allclose(total, norm(1) + 1.5, atol=1e-6)


def weighed(x):
    ppl.factor("f", -(x**2))
    return jnp.sin(x)


def in_a_loop(x):
    return jax.lax.scan(lambda x, _: (weighed(x), None), x, length=2)[0]


@pytest.mark.parametrize(
    ("f", "steps"),
    [
        (jax.jit(weighed), 1),
        (jax.checkpoint(weighed), 1),
        (lambda x: jax.lax.cond(x > 0, weighed, weighed, x), 1),
        (lambda x: jax.lax.map(jnp.sin, weighed(x)[None])[0], 1),
        (in_a_loop, 2),
        (jax.jit(jax.checkpoint(in_a_loop)), 2),
    ],
)
def test_a_factor_counts_in_a_function_that_the_model_differentiates(f, steps):
    joint = ppl.joint_log_prob(lambda key, x: jax.grad(f)(x))
    expected = -np.array([[1, np.sin(1) ** 2], [2, np.sin(2)]])[:, :steps].sum(1)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(joint, 1))({}, 1.0), expected)


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit])
def test_a_factor_that_grad_may_take_out_of_its_loop_counts_at_every_step_or_is_refused(outer, inner):
    looped = outer(lambda x: jax.lax.map(lambda y: y * inner(weighed)(x), jnp.ones(3)).sum())
    try:
        assert ppl.joint_log_prob(lambda key, x: jax.grad(looped)(x))({}, 1.0) == -3
    except ValueError as error:  # whether `grad` moves it depends on the version of JAX
        assert "moved it out of the loop" in str(error)
