"""Hidden normal draws, against SciPy's multivariate normal with the covariance that autodiff finds."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

import ppl
from ppl._src.density import phases
from ppl._src.density.integrate.gaussian import integral
from ppl._src.density.inverted import Density
from ppl._src.density.log_prob import staged_sampler
from ppl._src.density.model import Model
from ppl._src.ir.markers import draw_p
from ppl._src.ir.rewriting import History
from ppl._src.ir.rewriting import sweep as apply_phase

GROUP = np.array([2, 0, 1, 2, 2, 0, 3, 2])
OTHER = np.array([0, 1, 1, 0, 2, 2, 1, 0])
X = np.cos(np.arange(8.0) ** 2)
LOADINGS = np.sin(np.arange(1.0, 9.0) ** 2).reshape(4, 2)


class Table:
    """Stands in for `jax.random`: keys are row numbers, and the draws are an argument to differentiate."""

    def __init__(self, rows):
        self.rows = rows

    def split(self, key, count=2):
        return 8 * key + 1 + jnp.arange(count)

    def normal(self, key, shape=()):
        return self.rows[key, : math.prod(shape)].reshape(shape)

    def multivariate_normal(self, key, mean, covariance, shape=()):
        return mean + self.normal(key, (*shape, len(covariance))) @ jnp.linalg.cholesky(covariance).T


def normals(rng, key, *shapes):
    return [rng.normal(key, shape) for key, shape in zip(rng.split(key, len(shapes)), shapes)]


def flat(tree):
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])


@functools.partial(jax.jit, static_argnums=0)
def moments(model, s):
    run = lambda rows: flat(model(Table(rows), 0, s, GROUP, OTHER))
    rows = jnp.zeros((200, 16))
    matrix = jax.jacrev(run)(rows).reshape(-1, rows.size)
    return run(rows), matrix @ matrix.T


def sample_like(sampler, *args):
    generator = np.random.default_rng(0)
    shapes = jax.eval_shape(sampler, random.key(0), *args)
    return jax.tree.map(lambda leaf: generator.normal(size=leaf.shape).astype(leaf.dtype), shapes)


@pytest.fixture
def laws(monkeypatch):
    """The names of the laws that are derived; `ppl.explain` would derive each a second time."""
    names, emit = [], integral.emit_draw
    monkeypatch.setattr(integral, "emit_draw", lambda *args: names.append(args[1].name) or emit(*args))
    return names


MODELS = {}


def model(law):
    """Registers `f(rng, key, scale, group, other)`, whose groups are traced, with the law it should get."""
    return lambda f: MODELS.setdefault(f.__name__, (f, law))[0]


@model("normal")
def sums_within_one_draw(rng, key, s, *_):
    z = rng.normal(key, (4, 3))
    return 1 + s * z[0] - z[1] / X[:3], z[2:].mean(0)


@model("joint normal")
def outputs_share_draws(rng, key, s, *_):
    a, b, c = normals(rng, key, (3,), (3,), (4,))
    return {"a": a[:1], "b": s * a + b, "c": a[::-1] + jnp.diff(c)}


@model("low-rank normal")
def rows_share_loadings(rng, key, s, *_):
    factors, noise = normals(rng, key, (3, 2), (3, 4))
    return (factors @ (s * LOADINGS).T + (1 + X[:4]) * noise + X[4:]).T


@model("joint normal")
def gaussian_process(rng, key, s, *_):
    a, b = rng.split(key)
    kernel = jnp.exp(-jnp.abs(X[:, None] - X) / s)
    return (rng.multivariate_normal(a, jnp.asarray(X), kernel) + 0.3 * rng.normal(b, (8,)))[
        np.array([0, 5, 2])
    ]


@model("joint normal")
def solves_and_convolutions(rng, key, s, *_):
    a, b = normals(rng, key, (2, 4), (2, 6))
    smooth = jax.vmap(lambda row: jnp.convolve(row, jnp.array([1, s, 0.3]), "valid"))(b)
    return jnp.linalg.solve(2 * jnp.eye(4) + s * LOADINGS @ LOADINGS.T, a.T).T + smooth


@model("low-rank normal")
def unequal_static_groups(rng, key, s, *_):
    a, b, noise = normals(rng, key, (4,), (4,), (8,))
    return s * a[GROUP] + X * b[GROUP] + 0.5 * noise


@model("random-effects normal")
def correlated_slopes(rng, key, s, group, _):
    z, noise = normals(rng, key, (4, 2), (8,))
    u = 0.2 + z @ jnp.array([[s, 0.4], [0, 0.7]])
    return u[group, 0] + X * u[group, 1] + (1.2 + X) * noise


@model("random-effects normal")
def crossed_and_nested(rng, key, s, group, other):
    region, own, crossed, slope, noise = normals(rng, key, (3,), (4,), (3,), (), (8,))
    return (region[other[:4]] + s * own)[group] + jnp.take(crossed, other) + slope * X + 0.4 * noise


@model("Kalman-filtered normal")
def noise_inside_the_body(rng, key, s, *_):
    def step(level, key):
        shock, error = normals(rng, key, (), ())
        level = 0.1 + level + s * shock
        return level, level + 0.5 * error + 0.2 * shock

    return lax.scan(step, 0.3, rng.split(key, 6))[1]


@model("Kalman-filtered normal")
def vector_state_with_changing_coefficients(rng, key, s, *_):
    start, shocks, slope, errors = normals(rng, key, (2,), (4, 2), (), (4, 3))

    def step(carry, inputs):
        (state, decay), (shock, x) = carry, inputs
        return (decay * LOADINGS[:2] @ state + s * shock + slope * x, 0.9 * decay), state

    states = lax.scan(step, (1 + start, s), (shocks, X[:4]), reverse=True)[1]
    return states @ LOADINGS[1:].T + 0.5 * errors


@model("Kalman-filtered normal")
def mapped_series(rng, key, s, *_):
    def series(key, decay):
        start, shocks, errors = normals(rng, key, (), (4,), (4,))
        return lax.scan(lambda x, e: (decay * x + e[0], x + s * e[1]), start, (shocks, errors))[1]

    return jax.vmap(series)(rng.split(key, 3), X[:3])


@model("Kalman-filtered normal")
def trend_seen_now_and_then(rng, key, s, *_):
    a, b, errors = normals(rng, key, (7,), (8,), (5,))
    slope = jnp.concatenate([jnp.zeros(1), jnp.cumsum(0.1 + s * a)])
    return jnp.cumsum(slope + b)[np.array([0, 3, 3, 4, 6])] + errors


@model("Kalman-filtered normal")
def moving_average_that_reads_its_output(rng, key, s, *_):
    start, shocks = normals(rng, key, (), (6,))

    def step(carry, shock):
        y = s * carry[0] + 0.4 * carry[1] + shock
        return (y, shock), y

    return lax.scan(step, (0.5, start), shocks)[1]


@model("Kalman-filtered normal")
def walks_with_common_effects(rng, key, s, _, other):
    drift, effects, steps, errors = normals(rng, key, (), (3,), (4, 3), (4, 3))
    return jnp.cumsum(s * steps + drift * X[:3] + effects[other[:4], None], 1) + errors + effects[other[:3]]


@model("joint normal")
def walk_at_traced_times(rng, key, s, group, _):
    steps, errors = normals(rng, key, (4,), (8,))
    return jnp.cumsum(1 + s * steps)[group] + errors


def dense_log_density(f, y, s):
    return stats.multivariate_normal.logpdf(flat(y), *moments(f, s))


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_dense_normal(name, laws):
    f, law = MODELS[name]
    sampler, args = functools.partial(f, random), (0.8, GROUP, OTHER)
    y = sample_like(sampler, *args)
    np.testing.assert_allclose(ppl.log_prob(sampler)(y, *args), dense_log_density(f, y, 0.8), rtol=1e-10)
    assert laws[-1] == law


@pytest.mark.parametrize("f", [rows_share_loadings, crossed_and_nested, noise_inside_the_body])
def test_gradients_under_vmap(f):
    sampler, scales, h = functools.partial(f, random), [0.0, 1.7], 1e-5
    y = sample_like(sampler, 0.8, GROUP, OTHER)
    slope = jax.grad(lambda s: ppl.log_prob(sampler)(s * y, s, GROUP, OTHER))
    along = lambda s: dense_log_density(f, s * y, s)
    expected = [(along(s + h) - along(s - h)) / (2 * h) for s in scales]
    np.testing.assert_allclose(jax.jit(jax.vmap(slope))(np.array(scales)), expected, rtol=1e-7, atol=1e-8)


def test_static_groups_can_be_eliminated_too(monkeypatch, laws):
    monkeypatch.setattr(integral, "_CHEAP", 0)
    found = ppl.log_prob(lambda key, s: crossed_and_nested(random, key, s, GROUP, OTHER))(X, 0.8)
    np.testing.assert_allclose(found, dense_log_density(crossed_and_nested, X, 0.8))
    assert laws == ["random-effects normal"]


def local_level(key, step_size, noise, spread, length=6):
    start, shocks, errors = normals(random, key, (), (length,), (length,))
    return lax.scan(lambda x, shock: (x + step_size * shock,) * 2, spread * start, shocks)[1] + noise * errors


def local_level_density(y, step_size, noise, spread):
    """By first differences, in which a wide start touches one entry alone."""
    steps = np.diff(np.eye(len(y)), axis=0, prepend=0)
    covariance = step_size**2 * np.eye(len(y)) + noise**2 * steps @ steps.T
    covariance[0, 0] += spread**2
    factor = np.linalg.cholesky(covariance)
    return stats.norm.logpdf(np.linalg.solve(factor, steps @ y)).sum() - np.log(np.diag(factor)).sum()


def test_float32_with_a_diffuse_start_or_extreme_scales(float32):
    density = ppl.log_prob(local_level)
    for unit, *scales in [
        (1, 0.3, 0.5, 1e5),
        (1, 0.3, 1e-6, 1),
        (1, 0.3, 0, 0),
        (1e-15, 1, 2, 3),
        (1e15, 1, 2, 3),
    ]:
        y, scales = np.float32(unit * X[:6]), [float(unit * scale) for scale in scales]
        found = density(y, *scales)
        assert found.dtype == jnp.float32
        np.testing.assert_allclose(found, local_level_density(y.astype(float), *scales), rtol=1e-5)


@pytest.mark.parametrize(("width", "spread"), [(1, 1e4), (2, 1e4), (9, 1.0)])
def test_float32_vector_state_with_a_diffuse_start(width, spread):
    def trend(start, shocks, errors):
        step = lambda x, shock: (jnp.stack([x[0] + x[1], x[1]]) + 0.3 * shock, x[0])
        return lax.scan(step, spread * start, shocks)[1][:, None] + errors

    shapes = (2,), (5, 2), (5, width)
    y = np.cos(np.arange(5.0 * width)).reshape(5, width)
    parts = jax.jit(jax.jacfwd(trend, (0, 1, 2)))(*map(np.zeros, shapes))
    factor = np.linalg.qr(np.concatenate([np.reshape(part, (y.size, -1)) for part in parts], 1).T, "r").T
    expected = stats.norm.logpdf(np.linalg.solve(factor, y.ravel())).sum() - np.linalg.slogdet(factor)[1]
    with jax.enable_x64(False):
        found = ppl.log_prob(lambda key: trend(*normals(random, key, *shapes)))(y.astype(np.float32))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_nonlinear_steps_after_the_observation():
    def sampler(key):
        def step(carry, key):
            shock, error = normals(random, key, (), ())
            level = carry[0] + 0.3 * shock
            y = jnp.exp(level + jnp.sin(carry[1]) + 0.5 * error)
            return (level, y), y

        return lax.scan(step, (0.0, 0.0), random.split(key, 6))[1]

    y = np.exp(X[:6])
    expected = local_level_density(X[:6] - np.sin([0, *y[:-1]]), 0.3, 0.5, 0) - X[:6].sum()
    np.testing.assert_allclose(ppl.log_prob(sampler)(y), expected)
    assert ppl.log_prob(sampler)(y - 1) == -np.inf


def test_a_step_whose_shocks_all_vanish_has_a_gradient():
    def walk(rng, key, s, *_):
        shocks, errors = normals(rng, key, (3, 2), (3,))
        return jnp.cumsum((s * np.arange(3)[:, None] * shocks).sum(1)) + errors

    found = jax.grad(ppl.log_prob(functools.partial(walk, random)), 1)(X[:3], 0.8)
    expected = lambda s: stats.multivariate_normal.logpdf(
        X[:3], cov=np.eye(3) + s * s * np.minimum.outer(*[[0, 2, 10]] * 2)
    )
    np.testing.assert_allclose(found, (expected(0.80001) - expected(0.79999)) / 2e-5, rtol=1e-7)


def test_a_hidden_label_may_set_the_coefficients():
    def sampler(key):
        a, b = random.split(key)
        return local_level(b, jnp.where(random.bernoulli(a, 0.3), 2.0, 0.1), 0.5, 1.0)

    each = [np.log(p) + local_level_density(X[:6], size, 0.5, 1) for p, size in [(0.3, 2), (0.7, 0.1)]]
    np.testing.assert_allclose(ppl.log_prob(sampler)(X[:6]), np.logaddexp(*each))


def test_objects_in_a_loop():
    normal = pytest.importorskip("numpyro.distributions").Normal

    def sampler(key):
        def step(level, key):
            a, b = random.split(key)
            level = ppl.rv(normal(level, 0.3))(a)
            return level, ppl.rv(normal(level, 0.5))(b)

        return lax.scan(step, 0.0, random.split(key, 6))[1]

    np.testing.assert_allclose(ppl.log_prob(sampler)(X[:6]), local_level_density(X[:6], 0.3, 0.5, 0))


def test_a_recovered_draw_is_a_coefficient_and_rows_keep_their_terms():
    def sampler(key):
        log_scale, effects, noise = normals(random, key, (), (2, 1), (2, 4))
        return log_scale, jnp.exp(log_scale) * effects + noise

    y = X.reshape(2, 4)
    first, rows = ppl.log_prob(sampler, reduce=False)((0.4, y))
    np.testing.assert_allclose(first, stats.norm.logpdf(0.4))
    np.testing.assert_allclose(rows.sum(1), stats.multivariate_normal.logpdf(y, cov=np.exp(0.8) + np.eye(4)))


def two_by_three(key, s):
    return jnp.array([[0.1, 0.7, s], [0.3, 2.1, 0.9]]) @ random.normal(key, (3,))


def noiseless_trend(key, s):
    start, errors = normals(random, key, (2,), (4,))
    return lax.scan(lambda x, _: (LOADINGS[:2] @ x, x[0]), start, length=4)[1] + (s - 0.3) * errors


@pytest.mark.parametrize(
    "sampler", [two_by_three, noiseless_trend, lambda key, s: local_level(key, s - 0.3, 0, 0.7)]
)
def test_singular_at_run_time_is_nan(sampler):
    y, density = sample_like(sampler, 0.3), ppl.log_prob(sampler)
    assert np.isnan(density(y, 0.3))
    assert np.isfinite(density(y, 0.4))
    assert np.isnan(density(y * np.nan, 0.4))


@pytest.mark.parametrize(
    "f",
    [
        lambda a, b: a[0] + b[0] + X[:3],
        lambda a, b: LOADINGS @ (a + b)[:2],
        lambda a, b: jnp.cumsum(a)[np.array([0, 1, 2, 2, 1])] + b.sum(),
        lambda a, b: jnp.tanh(a[0]) + a[0] + b,
        lambda a, b: a[0] * b + a,
        lambda a, b: lax.scan(lambda x, e: (jnp.sin(x) + e[0], x + e[1]), 0.0, (a, b))[1],
        lambda a, b: (a + b, 2 * (a + b)),
    ],
)
def test_refuses_what_is_singular_or_not_affine(f):
    sampler = lambda key: f(*normals(random, key, (3,), (3,)))
    with pytest.raises(ppl.NoDensityError, match=r"test_gaussian\.py"):
        ppl.log_prob(sampler)(sample_like(sampler))


def test_refuses_a_dense_covariance_past_the_limit():
    sampler = lambda key: jnp.diff(random.normal(key, (5001,)))
    with pytest.raises(ppl.NoDensityError, match=r"(?s)5000-by-5000.*4096.*test_gaussian.py"):
        ppl.log_prob(sampler)(np.zeros(5000))


def test_a_plate_member_does_not_integrate_a_shared_draw():
    def member(key):
        a, b = random.split(key)
        return random.normal(a) + ppl.plate(random.normal, "members")(b)

    with pytest.raises(ppl.NoDensityError):
        jax.vmap(ppl.log_prob(member), axis_name="members")(X)


def sizes_in(jaxpr):
    """Of every array that is made, at any depth."""
    for equation in jaxpr.eqns:
        yield from (var.aval.size for var in equation.outvars)
        for body in equation.params.values():
            yield from sizes_in(body) if hasattr(body, "eqns") else ()


@pytest.mark.parametrize("kind", ["traced groups", "static groups", "factors", "loop", "panel"])
def test_large_models_build_nothing_square(kind):
    def sizes(count):
        static = np.arange(count) ** 2 % 101

        def sampler(key, group):
            effects, factors, noise, drift = normals(random, key, (101,), (count // 4, 2), (count,), ())
            if kind == "loop":
                return local_level(key, 0.3, 0.5, 1.0, count)
            if kind == "panel":
                return jnp.cumsum(drift + factors, 1) + noise[::2].reshape(-1, 2)
            if kind == "factors":
                return (factors @ LOADINGS.T).ravel() + noise
            return effects[static if kind == "static groups" else group] + noise

        y = sample_like(sampler, static)
        return list(sizes_in(jax.make_jaxpr(ppl.log_prob(sampler))(y, static)))

    small, large = sizes(10_000), sizes(40_000)
    assert len(small) == len(large)
    assert max(large) <= 4 * 40_000


def merged(program):
    model = Model.of_sampler(program)
    apply_phase(model, phases.NORMAL_SUMS, History())
    return model.circuit


def test_merged_leaves_one_plain_draw_for_each_sum():
    def sampler(key, s):
        shared, a, b, c = normals(random, key, (), (3,), (3,), (4, 3))
        return shared, jnp.exp(shared + s * a - b + c.mean(0))

    program = merged(staged_sampler(sampler, (0.5,), {})[0])
    draws = [
        (e.params["mark"].name, e.outvars[0].aval.shape) for e in program.equations if e.primitive is draw_p
    ]
    assert sorted(draws) == [("normal", ()), ("normal", (3,))]
    assert merged(program) is program
    found = jax.jit(lambda *sample: Density(Model.of_sampler(program), sample).total())(0.2, np.exp(X[:3]))
    expected = stats.norm.logpdf(0.2) + (stats.norm.logpdf(X[:3], 0.2, np.sqrt(1.5)) - X[:3]).sum()
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    "f", [lambda a, b: (a + b, a), lambda a, b: a[0] + b, lambda a, b: a * b + 1, lambda a, b: jnp.diff(a)]
)
def test_merged_spares_draws_that_are_shared(f):
    program = staged_sampler(lambda key: f(*normals(random, key, (3,), (3,))), (), {})[0]
    assert merged(program) is program


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_vague_intercept_on_data_far_from_zero_in_float32(float32, is_traced):
    rng = np.random.default_rng(0)
    group = rng.integers(30, size=600)
    y = np.float32(2000 + 3 * rng.normal(size=30)[group] + rng.normal(size=600)).astype(float)

    def sampler(key, traced):
        keys = random.split(key, 3)
        effects = (
            1000 * random.normal(keys[0]) + 3 * random.normal(keys[1], (30,))[traced if is_traced else group]
        )
        return effects + 1.01 * random.normal(keys[2], (600,))

    covariance = 1e6 + 9 * np.equal.outer(group, group) + 1.01**2 * np.eye(600)
    expected = -0.5 * (np.linalg.slogdet(2 * np.pi * covariance)[1] + y @ np.linalg.solve(covariance, y))
    assert ppl.log_prob(sampler)(y, group) == pytest.approx(expected, abs=0.02)


def test_every_derivative_of_random_effects_is_that_of_the_dense_law():
    group, y = np.arange(60) % 7, np.sin(np.arange(60.0))

    def sampler(key, scale, group):
        first, second = random.split(key)
        return (scale * random.normal(first, (7,)))[group] + scale**2 * random.normal(second, (60,))

    def dense(scale):
        covariance = scale**2 * (group == group[:, None]) + scale**4 * np.eye(60)
        return jax.scipy.stats.multivariate_normal.logpdf(y, np.zeros(60), covariance)

    derived = lambda scale: ppl.log_prob(sampler)(y, scale, group)
    for transforms in ([jax.grad, jax.grad], [jax.jacfwd, jax.grad, jax.jacfwd]):
        ours, theirs = (functools.reduce(lambda f, t: t(f), transforms, f) for f in (derived, dense))
        assert jax.jit(ours)(0.8) == pytest.approx(float(jax.jit(theirs)(0.8)), rel=1e-9)
