"""Densities of programs: dependence, supports, lattices, transformations and bad input."""

import dataclasses

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from jax import lax, nn, random
from jax.sharding import Mesh, PartitionSpec
from scipy import special, stats

import ppl
from tests.inversion.oracles import assert_close, run

Y = np.array([0.5, 1.25, 2.0, 3.5])
COUNTS = np.array([0, 3, 1, 7])


def hierarchy(key, rate=2.0):
    a, b, c, d = random.split(key, 4)
    variance = random.gamma(a, 3.0) / rate
    effects = jnp.sqrt(variance) * random.normal(b, (4,))
    flag = random.bernoulli(c, nn.sigmoid(effects[0]))
    return {
        "variance": variance,
        "effects": effects,
        "seen": (flag, random.poisson(d, jnp.exp(effects + flag))),
    }


SAMPLE = {"variance": 0.7, "effects": Y - 2, "seen": (True, COUNTS)}


def test_dependent_draws_in_a_pytree():
    expected = {
        "variance": stats.gamma.logpdf(0.7, 3, scale=0.5),
        "effects": stats.norm.logpdf(Y - 2, 0, np.sqrt(0.7)),
        "seen": (special.log_expit(-1.5), stats.poisson.logpmf(COUNTS, np.exp(Y - 1))),
    }
    found = run(lambda x: [ppl.log_prob(hierarchy, reduce=r)(x, rate=2) for r in (False, True)], SAMPLE)
    assert_close(found, [expected, sum(map(np.sum, jax.tree.leaves(expected)))])


def test_an_impossible_value_puts_no_nan_in_the_gradient_of_later_code():
    def at(variance, effects, rate):
        return ppl.log_prob(hierarchy)(SAMPLE | {"variance": variance, "effects": effects}, rate)

    value, slopes = run(
        jax.vmap(jax.value_and_grad(at, (0, 1, 2)), (0, None, None)), np.array([-1, 0, np.nan]), Y, 2.0
    )
    assert_close(value, np.array([-np.inf, -np.inf, np.nan]))
    assert all((slope[:2] == 0).all() for slope in slopes)


uniform, normal = random.uniform, random.normal
# name: (program, SciPy's law, points inside and outside the support)
CONTINUOUS = {
    "tan": (lambda k: jnp.tan(jnp.pi * (uniform(k) - 0.5)), stats.cauchy, [-30, 0, 2]),
    "tan across a pole": (lambda k: jnp.tan(jnp.pi * uniform(k)), stats.cauchy, [-30, 0.1, 2]),
    "cos": (lambda k: jnp.cos(jnp.pi * uniform(k)), stats.arcsine(-1, 2), [-0.9, 0.3, 2]),
    "sin, a later branch": (
        lambda k: jnp.sin(jnp.pi * (uniform(k) + 2.5)),
        stats.arcsine(-1, 2),
        [-0.9, 0.3, 2],
    ),
    "square of negatives": (lambda k: uniform(k, minval=-1, maxval=0) ** 2, stats.beta(0.5, 1), [-1, 0.3, 2]),
    "even power of negatives": (lambda k: (-uniform(k)) ** 4.0, stats.beta(0.25, 1), [-1, 0.3, 2]),
    "abs of negatives": (lambda k: jnp.abs(-random.exponential(k)), stats.expon, [-1, 0.3]),
    "a bound never met": (lambda k: jnp.clip(nn.relu(uniform(k)), -1, 2), stats.uniform, [-0.5, 0.3, 1.5]),
    "reciprocal": (lambda k: 2 / random.gamma(k, 3.0), stats.invgamma(3, scale=2), [-1, 0, 0.4]),
    "-log": (lambda k: -jnp.log(uniform(k)), stats.expon, [-1, 0, 700]),
    "log of -log": (lambda k: -jnp.log(-jnp.log(uniform(k))), stats.gumbel_r, [-6, 0, 20]),
    "logit": (lambda k: jax.scipy.special.logit(uniform(k)), stats.logistic, [-600, 0, 600]),
    "ndtri": (lambda k: jax.scipy.special.ndtri(uniform(k)), stats.norm, [-50, 0, 50]),
    "ndtr": (lambda k: jax.scipy.special.ndtr(normal(k)), stats.uniform, [-1, 1e-200, 0.999]),
    "negative scale": (lambda k: 1 - 2 * random.exponential(k), stats.weibull_max(1, 1, 2), [-1, 1.5]),
    "sqrt": (lambda k: jnp.sqrt(random.chisquare(k, 3.0)), stats.chi(3), [-1, 0, 2]),
    "square": (lambda k: random.gamma(k, 3.0) ** 2, stats.gengamma(3, 0.5), [-1, 0, 2]),
    "power": (lambda k: random.gamma(k, 3.0) ** 2.5, stats.gengamma(3, 0.4), [-1, 0, 2]),
    "an element of a draw": (lambda k: normal(k, (3, 2))[1, 0], stats.norm, [0.3]),
    "an unused draw": (lambda k: [normal(s) for s in random.split(k)][1], stats.norm, [0.3]),
    "a foreign key": (
        lambda k: normal(k) + uniform(random.key(0), minval=1, maxval=1 + 1e-15),
        stats.norm(1),
        [0.3],
    ),
    "a float32 draw": (lambda k: normal(k, dtype=np.float32).astype(float), stats.norm, [0.5]),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_change_of_variables(name):
    f, law, points = CONTINUOUS[name]
    y = np.array([*points, np.inf, -np.inf, np.nan])
    value, slope = run(jax.vmap(jax.value_and_grad(ppl.log_prob(f))), y)
    expected = np.array([*law.logpdf(points), -np.inf, -np.inf, np.nan])
    assert_close(value, expected, 1e-7 if "float32" in name else 1e-11)
    assert (slope[value == -np.inf] == 0).all()


poisson = lambda key: random.poisson(key, 3.0)
# Maps of a count, as JAX computes them. Every image has the count's mass, and nothing between has any.
ON_A_LATTICE = {
    "tenths": lambda n: 0.1 * n,
    "affine": lambda n: 1000.1 - n / 3,
    "cancelling": lambda n: 0.1 * n - 0.3,
    "integers": lambda n: 7 - 3 * n,
    "cast": lambda n: n.astype(np.float32),
    "sqrt": jnp.sqrt,
    "log": jnp.log,
    "log1p": lambda n: jnp.log1p(n / 7),
    "reciprocal": lambda n: 1 / (n + 0.5),
    "compound": lambda n: 100 * 1.05**n,
    "exp": lambda n: jnp.exp(0.7 * n + 20),
    "log near one": lambda n: jnp.log(0.1 * n + 0.7),
    "square": lambda n: n**2,
    "xor": lambda n: n ^ 5,
}


@pytest.mark.parametrize("name", ON_A_LATTICE)
def test_mass_takes_no_jacobian(name):
    g, n = ON_A_LATTICE[name], np.arange(12)
    atoms = run(g, n)
    between = np.where(np.isfinite(atoms), atoms, -9).astype(float) + 1e-4 * np.maximum(abs(atoms[1]), 1)
    found = run(
        jax.vmap(ppl.log_prob(lambda key: g(poisson(key)))), np.concatenate([atoms, between, [np.nan]])
    )
    expected = np.concatenate([stats.poisson.logpmf(n, 3), np.full(12, -np.inf), [np.nan]])
    assert_close(found, expected, 1e-6 if atoms.dtype == np.float32 else 1e-11)


def test_atoms_written_by_hand_or_by_numpy():
    cases = [
        (lambda k: 0.1 * poisson(k), 0.3),
        (lambda k: 0.1 * poisson(k), np.float32(0.3)),
        (lambda k: 0.1 * poisson(k) - 0.3, 0.0),
        (lambda k: jnp.log(0.1 * poisson(k) + 0.7), 0.0),
        (lambda k: jnp.log(0.1 * poisson(k) + 0.71), np.log(1.01)),
        (lambda k: jnp.exp(0.1 * poisson(k) + 100.1), np.exp(100.4)),
        (lambda k: jnp.exp(33.3 * poisson(k)), np.exp(99.9)),
    ]
    found = run(lambda: [ppl.log_prob(f)(y) for f, y in cases])
    assert_close(found, [stats.poisson.logpmf(3, 3)] * len(cases))


def test_a_walk_of_counts_beside_a_continuous_value():
    def f(key):
        steps = 0.1 * random.poisson(random.fold_in(key, 0), 3.0, (4,))
        return jnp.cumsum(steps), 2 * random.normal(random.fold_in(key, 1)) + steps[1]

    walks = np.array([np.cumsum(COUNTS) / 10, np.cumsum(COUNTS) / 10 + [0, 0, 0, 0.05]])
    expected = stats.poisson.logpmf(COUNTS, 3).sum() + stats.norm.logpdf(1, 0.3, 2)
    assert_close(run(jax.vmap(lambda w: ppl.log_prob(f)((w, 1.0))), walks), np.array([expected, -np.inf]))


def test_a_cast_that_merges_counts_is_not_scored_as_if_it_did_not():
    density = ppl.log_prob(lambda k: random.randint(k, (), 0, 2**30).astype(np.float32))
    found = run(jax.vmap(density), np.float32([5, 2**29]))
    assert_close(found, np.array([-30 * np.log(2), np.nan]), 1e-6)


@pytest.mark.parametrize(
    "f",
    [
        lambda k: random.bits(k, dtype=np.uint32) * 2,
        lambda k: random.bits(k, dtype=np.uint64).astype(np.uint32),
        lambda k: random.randint(k, (), 0, 2**30, np.int32) * 16,
        lambda k: random.randint(k, (), 0, 2**20, np.int32) ** 2,
        lambda k: random.randint(k, (), 0, 2**40).astype(np.int32),
        lambda k: random.randint(k, (), 0, 60_000).astype(np.uint8),
    ],
)
def test_integer_steps_that_wrap_round_are_refused(f):
    with pytest.raises(ppl.NoDensityError):
        ppl.log_prob(f)(0)


def test_few_integers_that_wrap_round_are_summed():
    assert_close(ppl.log_prob(lambda k: random.randint(k, (), 0, 600).astype(np.uint8))(0), np.log(3 / 600))


def test_counts_and_flags_in_any_dtype():
    counts, flags = (
        ppl.log_prob(lambda k: random.poisson(k, Y)),
        ppl.log_prob(lambda k: random.bernoulli(k, Y / 4)),
    )
    as_counts = [
        COUNTS.tolist(),
        pd.Series(COUNTS),
        *(COUNTS.astype(t) for t in (np.uint8, np.float16, float)),
    ]
    as_flags = [COUNTS > 0, (COUNTS > 0).tolist(), [0, 1, 1, 1], [0.0, 1.0, 1.0, 1.0], pd.Series(COUNTS > 0)]
    impossible = [[0, 3, 1, 7.5], [0, 3, 1, 7 + 1e-9], [0, -3, 1, 7]]
    found = run(
        lambda: [list(map(counts, as_counts)), list(map(flags, as_flags)), list(map(counts, impossible))]
    )
    masses = stats.poisson.logpmf(COUNTS, Y).sum(), stats.bernoulli.logpmf(COUNTS > 0, Y / 4).sum()
    assert_close(found, [[masses[0]] * 5, [masses[1]] * 5, [-np.inf] * 3])


def test_counts_are_not_wrapped_or_rounded_without_x64(float32):
    density = ppl.log_prob(poisson)
    assert density(2**32 + 3) < -1e9 and density(np.array(2**32 + 3)) < -1e9 and density(3.5) == -np.inf


def regression(key, slope, x, scale=1.0):
    return jnp.exp(slope * x + scale * random.normal(key, x.shape))


def test_containers_of_data_agree():
    density = ppl.log_prob(regression)
    forms = [
        Y.tolist(),
        pd.Series(Y),
        pd.Series(Y, [3, 1, 0, 2]),
        Y.astype(np.float32),
        Y.astype(np.longdouble),
    ]
    found = run(lambda: [density(y, 2, x=y, scale=np.float16(0.5)) for y in forms])
    assert_close(found, [stats.lognorm.logpdf(Y, 0.5, scale=np.exp(2 * Y)).sum()] * len(forms))


def test_a_mutable_argument_is_read_afresh():
    @dataclasses.dataclass
    class Settings:
        scale: float

    density, settings = ppl.log_prob(lambda key, s: s.scale * normal(key)), Settings(1.0)
    first = density(0.0, settings)
    settings.scale = 2.0
    assert_close(first - density(0.0, settings), np.log(2))


GLOBAL_SCALE = 1.0


def test_a_variable_that_changes_is_read_afresh(monkeypatch):
    class Model:
        scale = 1.0

        def sample(self, key):
            return self.scale * GLOBAL_SCALE * local * table["scale"][0] * normal(key)

    model, local, table = Model(), 1.0, {"scale": np.ones(1)}
    density = ppl.log_prob(model.sample)
    found = [density(0.0)]
    model.scale = 2.0
    found.append(density(0.0))
    monkeypatch.setitem(globals(), "GLOBAL_SCALE", 2.0)
    found.append(density(0.0))
    local = 2.0
    found.append(density(0.0))
    table["scale"][0] = 2.0
    found.append(density(0.0))
    assert_close(np.array(found), stats.norm.logpdf(0, scale=2 ** np.arange(5)))


def test_float32_stays_float32():
    f = lambda key, scale: jnp.exp(scale * random.gamma(key, 2.0, (4,), np.float32) + 1)
    found = run(
        lambda y: [ppl.log_prob(f, reduce=r)(y, np.float32(2)) for r in (True, False)], np.float32(Y + 3)
    )
    assert [array.dtype for array in found] == [np.float32] * 2


def test_second_order_in_the_sample_arguments_and_closure():
    def derived(p):
        def f(key, shape):
            a, b = random.split(key)
            scale = random.gamma(a, shape) / p[3]
            return scale, nn.softplus(scale * random.normal(b))

        return ppl.log_prob(f)((p[0], p[1]), p[2])

    def exact(s, y, shape, rate):
        x = mp.log(mp.expm1(y))
        prior = (shape - 1) * mp.log(s) + shape * mp.log(rate) - rate * s - mp.loggamma(shape)
        return prior + mp.log(mp.npdf(x, 0, s) / mp.sigmoid(x))

    point, unit = [0.7, 1.1, 2.5, 1.5], np.eye(4, dtype=int)
    expected = np.array([[mp.diff(exact, point, (i + j).tolist()) for i in unit] for j in unit], float)
    assert_close(run(jax.hessian(derived), np.array(point)), expected)


def test_under_vmap_scan_and_shard_map():
    def f(key, rate):
        a, b = random.split(key)
        count = random.poisson(a, rate)
        return 0.5 * count, jnp.exp(ppl.random.gamma(b, 1.0 + count)) * rate

    density, spec = ppl.log_prob(f), PartitionSpec("i")
    sharded = lambda g, specs: jax.shard_map(
        g, mesh=Mesh(np.array(jax.devices()), "i"), in_specs=specs, out_specs=spec
    )

    def derived(sample, rate):
        return [
            jax.vmap(density)(sample, rate),
            lax.map(lambda pair: density(*pair), (sample, rate)),
            sharded(jax.vmap(density), spec)(sample, rate),
            sharded(lambda y, r: density((y[0][0], y[1][0]), r[0])[None], spec)(sample, rate),
            sharded(lambda r: density((1.5, 5.0), r[0])[None], spec)(rate),
            sharded(lambda r: ppl.log_prob(lambda key: f(key, r[0]))((1.5, 5.0))[None], spec)(rate),
        ]

    exact = lambda n: stats.poisson.logpmf(n, Y) + stats.gamma.logpdf(np.log(5 / Y), 1 + n) - np.log(5)
    assert_close(run(derived, (COUNTS / 2, np.full(4, 5.0)), Y), [exact(COUNTS)] * 4 + [exact(3)] * 2)


def test_with_explicit_sharding():
    spec = PartitionSpec("i")
    density = ppl.log_prob(lambda key, a: a + random.gamma(key, a))
    with jax.set_mesh(jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))):
        found = run(density, *jax.device_put((Y + 1, Y), spec))
    assert_close(found, stats.gamma.logpdf(1, Y).sum())


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_close(ppl.log_prob(random.gamma)(1.5, 2.0), stats.gamma.logpdf(1.5, 2))


def test_gradient_of_a_sum_over_devices():
    spec, mesh = PartitionSpec("i"), Mesh(np.array(jax.devices()), "i")
    density = ppl.log_prob(lambda key, a: random.gamma(key, a, (1,)) / a)
    total = jax.shard_map(
        lambda a, y: lax.psum(density(y, a), "i"),
        mesh=mesh,
        in_specs=(PartitionSpec(), spec),
        out_specs=PartitionSpec(),
    )
    assert_close(run(jax.grad(total), 2.0, Y), np.sum(np.log(2 * Y) + 1 - Y - special.digamma(2)))


def test_the_compiled_code_keeps_scopes_and_has_no_sampler():
    def f(key):
        with jax.named_scope("prior"):
            return random.gamma(random.fold_in(key, 3), 2.5, (4,))

    text = jax.jit(ppl.log_prob(f)).lower(Y).compile().as_text()
    assert any(" log(" in line and "prior" in line for line in text.splitlines())
    assert not any(word in text for word in (" while(", "threefry", " xor(", "rng-bit"))


def test_overflow_on_the_way_back_is_minus_infinity():
    density = ppl.log_prob(lambda key: jnp.arcsinh(jnp.arcsinh(normal(key))))
    assert run(density, 800.0) == -np.inf


def test_faults_at_run_time_are_nan():
    programs = [
        lambda k, c: c * normal(k),
        lambda k, c: random.gamma(k, c - 1),
        lambda k, c: uniform(k, maxval=c),
        lambda k, c: c * poisson(k),
        lambda k, c: random.poisson(k, c - 1),
    ]
    found = run(jax.vmap(lambda c: [ppl.log_prob(f)(1.0, c) for f in programs]), np.array([0.0, np.nan]))
    assert np.isnan(found).all()


def test_a_manifold_may_be_rearranged_but_not_mapped():
    alpha, y = np.array([1.0, 2.0, 3.0]), np.array([0.2, 0.3, 0.5])
    assert_close(
        run(ppl.log_prob(lambda k: random.dirichlet(k, alpha)[::-1]), y),
        stats.dirichlet.logpdf(y[::-1], alpha),
    )
    with pytest.raises(ppl.NoDensityError, match="own convention"):
        ppl.log_prob(lambda k: 2 * random.dirichlet(k, alpha))(2 * y)


NO_DENSITY = {
    "a constant": (lambda k: 1.0, "constant"),
    "a repeat": (lambda k: (lambda x: (x, x))(normal(k)), "No density exists"),
    "a curve": (lambda k: (lambda x: (x, jnp.exp(x)))(normal(k)), "No density exists"),
    "one draw broadcast": (lambda k: normal(k) + Y, "No density exists"),
    "a key": (lambda k: random.split(k), "PRNG key"),
    "control flow": (lambda k: 1.0 if normal(k) > 0 else 2.0, "Python control flow"),
}


@pytest.mark.parametrize("name", NO_DENSITY)
def test_refusals(name):
    f, words = NO_DENSITY[name]
    sample = 1.0 if name in ("a key", "control flow") else jax.eval_shape(f, random.key(0))
    with pytest.raises(ppl.NoDensityError, match=words) as caught:
        jax.eval_shape(ppl.log_prob(f), sample)
    assert "test_log_prob.py:" in str(caught.value)


vector = ppl.log_prob(lambda key: normal(key, (4,)))
BAD_CALLS = {
    "not callable": (lambda: ppl.log_prob([1.0]), TypeError, "expects a function, but got list"),
    "shape": (lambda: vector(Y[:3]), ValueError, r"shape \(4,\), but got \(3,\)"),
    "a scalar for a vector": (lambda: vector(1.0), ValueError, r"shape \(4,\), but got \(\)"),
    "leading axes": (lambda: vector(Y[None]), ValueError, "jax.vmap"),
    "a column": (lambda: vector(pd.DataFrame({"y": Y})), ValueError, r"but got \(4, 1\)"),
    "a tuple": (lambda: vector((Y, Y)), TypeError, "structure"),
    "ragged": (lambda: vector([[1.0, 2.0], [3.0]]), (TypeError, ValueError), "Expected the sample"),
    "None": (lambda: vector(None), TypeError, "None"),
    "a missing name": (lambda: ppl.log_prob(hierarchy)({"variance": 1.0}), TypeError, "effects"),
    "a leaf's shape": (
        lambda: ppl.log_prob(hierarchy)(SAMPLE | {"effects": 1.0}),
        ValueError,
        r"\['effects'\]",
    ),
    "complex": (lambda: vector(Y + 1j), TypeError, "real"),
    "dates": (lambda: vector(np.arange(4).astype("datetime64[D]")), TypeError, "numbers"),
    "a key for a sample": (lambda: ppl.log_prob(normal)(random.key(0)), TypeError, "got a PRNG key"),
    "no key": (lambda: ppl.log_prob(lambda x: x + 1.0)(1.0), TypeError, "first argument is a PRNG key"),
    "no arguments": (lambda: ppl.log_prob(lambda: 1.0)(1.0), TypeError, "first argument is a PRNG key"),
    "key second": (
        lambda: ppl.log_prob(lambda mu, k: mu + normal(k))(1.0, 0.0),
        TypeError,
        "first argument is",
    ),
    "a missing argument": (lambda: ppl.log_prob(regression)(Y, 1.0), TypeError, "missing.*'x'"),
    "the user's own error": (lambda: ppl.log_prob(lambda k: normal(k, (2,)) + Y)(Y), TypeError, "^add got"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input(name):
    call, error, words = BAD_CALLS[name]
    with pytest.raises(error, match=words):
        call()
