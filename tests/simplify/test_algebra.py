"""Large arrays take other code than small ones. Both must give SciPy's and NumPy's numbers."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

import ppl
from benchmarks.catalogue import censored, elementwise, kalman, mixed, regression, series
from benchmarks.catalogue.groups import FAMILIES
from benchmarks.rows import derived, simulated
from ppl._src.ir.flatten import flat
from ppl._src.ir.matching import vocabulary
from ppl._src.simplify.passes import simplified
from ppl._src.special import quick
from ppl._src.special.logarithms import log_complement

ROWS = 2 * quick.LARGE
X = np.random.default_rng(0).normal(size=(ROWS, 3))


@pytest.mark.parametrize(("name", "ends"), [("log", [0, -0.0, 1]), ("log1p", [-1, 0, -0.0])])
def test_the_vector_logarithms_are_within_three_roundings(name, ends, optimised):
    rng, most = np.random.default_rng(0), np.finfo(float).max
    sizes = np.concatenate([np.exp(rng.uniform(-700, 709, 50_000)), rng.uniform(0, 3, 50_000)])
    near = np.exp(rng.uniform(-40, 0, 50_000)) * rng.choice([-1, 1], 50_000) + (name == "log")
    x = np.concatenate([sizes, near, ends, [most, np.inf, -np.inf, np.nan, -2.0]])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(float)
    np.testing.assert_allclose(jax.jit(getattr(quick, name))(x), expected, rtol=3 * np.finfo(float).eps)


@pytest.mark.parametrize(
    ("function", "gone"),
    [
        (lambda x: jnp.log(jnp.exp(x)), "exp"),
        (lambda x: jnp.log(3 * jnp.exp(x)), "exp"),
        (lambda x: jnp.log(jnp.sqrt(x)), "sqrt"),
        (lambda x: jnp.where(jnp.exp(x) < 0, jnp.sin(x), x), "sin"),
        (lambda x: x.sum(1), "reduce_sum"),
        (lambda x: x @ x[0], "dot_general"),
    ],
)
def test_a_rewrite_keeps_the_value_and_the_slope(function, gone):
    assert gone not in vocabulary(jax.make_jaxpr(simplified(function))(X).eqns)
    both = lambda f: jax.jit(lambda x: jax.jvp(f, [x], [x[::-1]]))(np.abs(X))
    np.testing.assert_allclose(both(simplified(function)), both(function), rtol=1e-12, atol=1e-14)


def test_logaddexp_keeps_its_ends_and_its_curvature():
    ends = np.array([-np.inf, -800, -1e-3, 0, 2, 800, np.inf, np.nan])
    a, b = np.meshgrid(ends, ends)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(jax.jit(quick.logaddexp)(a, b), np.logaddexp(a, b), rtol=1e-15)
    np.testing.assert_allclose(
        jax.hessian(lambda x: quick.logaddexp(*x))(np.zeros(2)), 0.5 * np.eye(2) - 0.25
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_log_of_a_complement_keeps_its_digits(dtype, optimised):
    log_p = -np.geomspace(1e-30, 80, ROWS).astype(dtype)
    with mpmath.workdps(80):
        exact = [(mpmath.log(-mpmath.expm1(x)), -1 / mpmath.expm1(-x)) for x in log_p.tolist()]
    found = jax.jit(jax.vmap(jax.value_and_grad(log_complement)))(log_p)
    np.testing.assert_allclose(found, np.array(exact, float).T, rtol=8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(jax.jit(log_complement)(log_p), found[0], rtol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("power", [2.0, 3.0, 0.7])
def test_a_large_power_takes_a_second_preimage_only_if_it_is_even(power):
    sampler = lambda key, power: (0.3 + random.normal(key, (ROWS,))) ** power
    y = np.geomspace(1e-200, 30, ROWS)

    def by_hand(y, exponent):
        root = y ** (1 / exponent)
        own, mirrored = (jax.scipy.stats.norm.logpdf(x, 0.3) for x in (root, -root))
        sides = jnp.logaddexp(own, mirrored) if power == 2 else own
        return (sides - jnp.log(exponent) + (1 / exponent - 1) * jnp.log(y)).sum()

    ours, theirs = (jax.jit(jax.value_and_grad(f, 1))(y, power) for f in (ppl.log_prob(sampler), by_hand))
    np.testing.assert_allclose(ours, theirs, rtol=1e-13)


def test_a_nan_under_a_large_power_stays_nan(optimised):
    y = np.r_[np.nan, np.full(ROWS - 1, 0.5)]
    sampler = lambda key, shape: random.weibull_min(key, 2.0, shape, y.shape)
    assert np.isnan([ppl.log_prob(sampler)(y, 0.5), ppl.inverse(lambda x: x**5)(y)[0]]).all()


@pytest.mark.parametrize(("dtype", "subnormal"), [(np.float32, 1e-40), (np.float64, 1e-310)])
def test_a_subnormal_in_a_sample_is_zero_to_every_test(dtype, subnormal, optimised):
    y = np.r_[subnormal, np.full(49, 0.5)].astype(dtype)
    assert ppl.log_prob(lambda key, m: jnp.exp(m + random.normal(key, y.shape, dtype)))(y, 1.0) == -np.inf


@pytest.mark.parametrize("ends", [lambda a: (a, np.inf), lambda a: (-np.inf, a), lambda a: (a, a + 0.01)])
def test_a_large_truncated_normal_is_scipys_in_both_tails(ends):
    limits = np.linspace(-40, 40, 64)
    y = limits + (0.005 if np.all(ends(limits)[1] > limits) else -0.005)
    terms = ppl.log_prob(lambda key, a: random.truncated_normal(key, *ends(a), a.shape), reduce=False)
    np.testing.assert_allclose(terms(y, limits), stats.truncnorm.logpdf(y, *ends(limits)), rtol=1e-9)


def test_a_scaled_fold_of_an_even_law_is_scored_once():
    sampler = lambda key, scale: scale * jnp.abs(-2 * random.cauchy(key, (ROWS,)))
    density, y = jax.jit(jax.value_and_grad(ppl.log_prob(sampler), 1)), np.r_[0, np.abs(X[1:, 0])]
    assert density(y, 1.5)[0] == pytest.approx(stats.halfcauchy.logpdf(y, 0, 3).sum())
    assert density(y - 1, 1.5) == (-np.inf, 0)
    steps = flat(ppl.log_prob(sampler), y, 1.5).equations
    assert sum("log1p" in step.primitive.name for step in steps) == 1


def test_a_sum_of_repeated_terms_is_a_product():
    function = simplified(lambda x: jnp.broadcast_to(x, (10**6, 10**6, 3)).sum())
    assert function(X[0]) == pytest.approx(1e12 * X[0].sum())


def test_a_logarithm_that_is_rounded_or_compared_stays_jaxs_own():
    has_own = lambda f: "quick_log" in vocabulary(jax.make_jaxpr(simplified(f))(X).eqns)
    assert has_own(lambda x: jnp.log(x).sum())
    assert not has_own(lambda x: jnp.floor(jnp.log(x) / np.log(2)))
    assert not has_own(lambda x: jnp.log(x) > np.log(10))


def test_a_large_density_composes_with_vmap_and_second_derivatives():
    sampler = lambda key, b: jnp.exp(X @ b + random.normal(key, (ROWS,)))
    y, b = np.exp(X[:, 0] + X[::-1, 1]), np.array([[0.5, 0.1, -0.2], [0.0, 1, 2]])
    density = lambda b, y=y: ppl.log_prob(sampler)(y, b)
    assert jax.vmap(density)(b) == pytest.approx(stats.lognorm.logpdf(y, 1, scale=np.exp(b @ X.T)).sum(1))
    assert jax.jit(jax.hessian(density))(b[0]) == pytest.approx(-X.T @ X)
    for bad, expected in ((np.inf, -np.inf), (-1.0, -np.inf), (np.nan, np.nan)):
        np.testing.assert_equal(float(density(b[0], np.r_[bad, y[1:]])), expected)


@pytest.mark.parametrize(
    "entry", [f for family in FAMILIES for f in family.TUNED + family.HELD_OUT], ids=lambda f: f.__name__
)
def test_the_catalogue_agrees_with_its_hand_written_densities(entry, monkeypatch):
    odd = ROWS - 1  # so that signs cannot add up to a gradient of zero
    for family in (censored, elementwise, kalman, mixed, regression, series):
        for name, value in {
            "ROWS": odd,
            "STEPS": odd,
            "covariates": lambda: np.c_[X, X[::-1, :2]][1:],
        }.items():
            monkeypatch.setattr(family, name, value, raising=False)
    _, sampler, by_hand, parameters, data = entry()
    arguments = simulated(sampler, parameters, *data)
    ours, theirs = (jax.jit(jax.value_and_grad(f))(*arguments) for f in (derived(sampler), by_hand))
    for got, expected in zip(*map(jax.tree.leaves, (ours, theirs))):
        assert np.linalg.norm(np.ravel(got - expected)) < 1e-8 * np.linalg.norm(np.ravel(expected))


def test_a_filter_in_one_kernel_composes_with_vmap_and_second_derivatives(optimised):
    def trend(key, scales):
        def step(state, key):
            noise = scales * random.normal(key, (3,))
            state = jnp.array([state[0] + state[1], state[1]]) + noise[:2]
            return state, state[0] + noise[2]

        return lax.scan(step, jnp.zeros(2), random.split(key, 70))[1]

    def dense(scales):
        walk = np.tri(70)
        parts = (walk, walk @ np.tri(70, k=-1), np.eye(70))
        covariance = sum(scale**2 * part @ part.T for scale, part in zip(scales, parts))
        return jax.scipy.stats.multivariate_normal.logpdf(y, np.zeros(70), covariance)

    y, scales = X[:70, 0].cumsum(), np.array([[0.3, 0.1, 0.5], [1.0, 0.02, 0.1]])
    density = lambda scales: ppl.log_prob(trend)(y, scales)
    for transform, at in (
        (jax.value_and_grad, scales[0]),
        (lambda f: jax.vmap(jax.grad(f)), scales),
        (jax.hessian, scales[0]),
    ):
        ours, theirs = (jax.tree.leaves(jax.jit(transform(f))(at)) for f in (density, dense))
        np.testing.assert_allclose(np.hstack(ours), np.hstack(theirs), rtol=1e-7)
