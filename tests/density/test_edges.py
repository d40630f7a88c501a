"""Atoms that are easily missed, singular labels, and limits that bind on the whole job."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from numpyro import distributions as dist
from scipy import stats

import ppl
from ppl._src.density import pipeline
from tests.density.scoring import check, keyed
from tests.inversion.oracles import run


@pytest.mark.parametrize("gamma", [random.gamma, ppl.random.gamma])
def test_a_gamma_of_shape_zero_is_an_atom(gamma):
    def claims(k, a):
        count = random.randint(next(k), (), 0, 3)
        return a * gamma(next(k), 1.5 * count)

    exact = lambda y, a: np.log((stats.gamma.pdf(y, [1.5, 3], scale=a).sum() if y else 1) / 3)
    check(keyed(claims), exact, [0.0, 0.4, 6.0])
    assert ppl.log_prob(gamma, reduce=False)(np.array([0, 1.0]), np.zeros(2)).tolist() == [0, -np.inf]


def test_a_chi_square_with_no_degrees_of_freedom_is_an_atom():
    sampler = keyed(lambda k, a: random.chisquare(next(k), a * random.bernoulli(next(k))))
    check(sampler, lambda y, a: np.log(0.5 * (stats.chi2.pdf(y, a) if y else 1)), [0.0, 1.3])


def test_a_rate_that_is_a_product_is_rounded_once(float32, optimised):
    exposures, y = np.float32([1e6, 2e6]), np.array([1_000_500, 1_999_000])
    shared = keyed(lambda k, a: random.poisson(next(k), random.gamma(next(k), a) / a * exposures))
    expected = stats.nbinom.logpmf(y.sum(), 1, 1 / (1 + 3e6)) + stats.binom.logpmf(y[0], y.sum(), 1 / 3)
    assert jax.value_and_grad(ppl.log_prob(shared), 1)(y, 1.0)[0] == pytest.approx(expected, abs=1e-3)
    factors = np.linspace(0.999, 1.001, 9, dtype=np.float32)
    both = jax.value_and_grad(ppl.log_prob(lambda key, c: random.poisson(key, c * exposures)), 1)
    expected = stats.poisson.logpmf(y, np.outer(factors.astype(float), exposures)).sum(1)
    np.testing.assert_allclose(jax.jit(jax.vmap(both, (None, 0)))(y, factors)[0], expected, atol=1e-3)


def test_a_label_may_overwrite_an_element():
    sampler = keyed(
        lambda k, a: (a + random.normal(next(k), (3,))).at[random.randint(next(k), (), 0, 3)].set(2)
    )
    exact = lambda y, a: stats.norm.logpdf(y[y != 2], a).sum() - np.log(3) if 2 in y else -np.inf
    check(sampler, exact, list(np.array([[2, 0.1, -1], [0.3, 0.2, 2], [0.1, 0.2, 0.3]])))


@pytest.mark.parametrize(
    "kept, chances",
    [
        (lambda key: jnp.arange(3) < random.randint(key, (), 0, 4), np.full(4, 0.25)),
        (lambda key: random.bernoulli(key, 0.4, (3,)), stats.binom.pmf(range(4), 3, 0.4)),
    ],
)
def test_a_sum_that_may_have_no_terms_has_an_atom(kept, chances):
    sampler = keyed(lambda k, a: 2 + jnp.sum(a * kept(next(k)) * random.normal(next(k), (3,))))
    density = lambda y, a: chances[1:] @ stats.norm.pdf(y, 2, a * np.sqrt([1, 2, 3]))
    check(sampler, lambda y, a: np.log(chances[0] if y == 2 else density(y, a)), [2.0, 0.5])


@pytest.mark.parametrize(
    "sampler",
    [
        lambda k: (
            jnp.array([np.ones((2, 2)), np.eye(2)])[random.randint(next(k), (), 0, 2)]
            @ random.logistic(next(k), (2,))
        ),
        lambda k: random.uniform(next(k), (2,)) ** random.randint(next(k), (), 0, 3),
        lambda k: random.normal(next(k)) + random.bernoulli(next(k)) * random.normal(next(k), (2,)),
        lambda k: jnp.where(random.bernoulli(next(k), 0.5, (2, 3)), random.normal(next(k), (2, 3)), 0).sum(1),
    ],
)
def test_any_other_label_that_makes_a_map_singular_is_refused(sampler):
    with pytest.raises(ppl.NoDensityError, match=r"(?s)some values of a hidden label.*test_edges\.py"):
        ppl.log_prob(keyed(sampler))(np.array([0.3, 0.6]))


def test_a_label_that_only_flips_a_sign_is_not_singular():
    sampler = keyed(
        lambda k, a: (2 * random.bernoulli(next(k)) - 1) * jnp.cumsum(a + random.normal(next(k), (2,)))
    )
    given = lambda y, a: stats.norm.pdf(np.diff(y, prepend=0), a).prod()
    check(sampler, lambda y, a: np.log((given(y, a) + given(-y, a)) / 2), [np.array([0.3, -1.0])])


def test_a_flag_that_zeroes_counts_with_one_gamma_is_refused():
    def sampler(k):
        return random.poisson(next(k), random.gamma(next(k), 3.0), (4,)) * random.bernoulli(
            next(k), 0.7, (4,)
        )

    with pytest.raises(ppl.NoDensityError, match=r"test_edges\.py"):
        ppl.log_prob(keyed(sampler))(np.array([1, 0, 2, 4]))


def test_a_step_without_noise_keeps_its_own_samples_possible(float32, optimised):
    mixing = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)

    def sampler(key):
        step = lambda x, row: (jnp.sin(mixing @ x) + jnp.where(row[0], row[1], 0.0),) * 2
        return lax.scan(step, jnp.ones(6), (np.array([1, 0, 1, 0], bool), random.normal(key, (4, 6))))[1]

    samples = jax.jit(jax.vmap(sampler))(random.split(random.key(0), 300))
    before = np.concatenate([np.ones((300, 1, 6)), samples[:, :-1]], 1)
    expected = stats.norm.logpdf(samples - np.sin(before @ mixing.T))[:, ::2].sum((1, 2))
    np.testing.assert_allclose(jax.vmap(ppl.log_prob(sampler))(samples), expected, 1e-4)


def test_picks_beyond_the_positive_weights_come_in_order():
    sampler = lambda key: random.choice(key, 4, (4,), False, jnp.array([0, 0.25, 0, 0.75]))
    samples, counts = np.unique(
        jax.vmap(sampler)(random.split(random.key(0), 40)), axis=0, return_counts=True
    )
    np.testing.assert_allclose(np.exp(run(jax.vmap(ppl.log_prob(sampler)), samples)), [0.25, 0.75])
    assert counts[0] < counts[1]


def test_a_generalized_normal_has_its_curvature_at_the_centre():
    density = ppl.log_prob(lambda key, p: random.generalized_normal(key, p))
    assert run(jax.vmap(jax.hessian(density), (None, 0)), 0.0, np.array([2.0, 4.0])).tolist() == [-2, 0]


def test_a_jump_of_the_density_inside_a_narrow_cell_is_kept():
    def sampler(k, a):
        first, second = (random.uniform(next(k), maxval=top) for top in (1000 + a, 5000))
        return jnp.floor(jnp.where(random.bernoulli(next(k)), first, second))

    exact = lambda y, a: np.log(np.clip(1000 + a - y, 0, 1) / (1000 + a) / 2 + 1e-4)
    check(keyed(sampler), exact, [999.0, 1000.0, 1001.0], 0.1)


@pytest.mark.parametrize(
    "law, y, expected",
    [
        (lambda: dist.Bernoulli(0.0), 1, -np.inf),
        (lambda: dist.Binomial(4, 1.0), 3, -np.inf),
        (lambda: dist.Categorical(jnp.array([0.5, 0, 0.5])), 1, -np.inf),
        (lambda: dist.Poisson(1e7), 10**7 + 900, stats.poisson.logpmf(10**7 + 900, 1e7)),
        (lambda: dist.Gamma(1e6, 1.0), 1e6, stats.gamma.logpdf(1e6, 1e6)),
        (lambda: dist.NegativeBinomial2(1e6, 1e5), 10**6, stats.nbinom.logpmf(1e6, 1e5, 1 / 11)),
    ],
)
def test_an_object_of_a_known_family_is_scored_by_the_librarys_law(law, y, expected, float32):
    assert run(ppl.log_prob(ppl.random_variable(law())), y) == pytest.approx(expected, abs=1e-3)


def test_a_sum_over_too_many_terms_in_all_is_refused_at_once():
    sampler = keyed(
        lambda k: random.binomial(next(k), 9999, 0.5, (10**5,)) + random.normal(next(k), (10**5,))
    )
    with pytest.raises(ppl.NoDensityError, match=r"(?s)2,000,100,001 in all.*test_edges\.py"):
        jax.eval_shape(ppl.log_prob(sampler), np.zeros(10**5))


def test_the_work_to_refuse_nested_branches_is_linear_in_their_depth(monkeypatch):
    def nested(key, x, depth):
        if not depth:
            return random.uniform(key, (2,)).sum()
        return lax.cond(x > depth, lambda: random.normal(key), lambda: nested(key, x, depth - 1))

    lifts, lift, counts = [], pipeline.lift, []
    monkeypatch.setattr(pipeline, "lift", lambda *args, **kw: lifts.append(None) or lift(*args, **kw))
    for depth in (2, 4, 8):
        with pytest.raises(ppl.NoDensityError):
            ppl.log_prob(nested)(0.5, 0.0, depth)
        counts.append(len(lifts) - sum(counts))
    assert 0 < counts[2] - counts[1] <= 2 * (counts[1] - counts[0])


def test_a_column_of_draws_that_a_label_scales_is_derived():
    def sampler(k, a):
        return (jnp.where(random.bernoulli(next(k), 0.3, (2,)), a, 1) * (1 + random.normal(next(k), (2,))))[
            :, None
        ]

    exact = lambda y, a: np.log(0.3 * stats.norm.pdf(y, a, a) + 0.7 * stats.norm.pdf(y, 1))
    check(keyed(sampler), exact, [np.array([[0.2], [1.5]])])


@pytest.mark.parametrize("is_traced", [False, True])
def test_effects_that_dwarf_the_noise_keep_their_slope(is_traced, float32, optimised):
    group, y = np.array([0, 0, 1, 1, 1]), np.float32([7.001, 6.99, -3.002, -2.995, -3.01])

    def sampler(k, spread, codes):
        effects = spread * random.normal(next(k), (2,))
        return effects[codes if is_traced else group] + 0.007 * random.normal(next(k), (5,))

    exact = lambda s: stats.multivariate_normal.logpdf(
        y, cov=s**2 * (group[:, None] == group) + 49e-6 * np.eye(5)
    )
    spreads = np.linspace(5, 9, 8, dtype=np.float32)
    slopes = jax.jit(jax.vmap(jax.grad(ppl.log_prob(keyed(sampler)), 1), (None, 0, None)))(y, spreads, group)
    np.testing.assert_allclose(
        slopes, [(exact(s + 0.01) - exact(s - 0.01)) / 0.02 for s in spreads.tolist()], atol=1e-4
    )


def test_an_atom_may_lie_where_a_later_map_is_flat():
    sampler = keyed(lambda k, a: (random.lognormal(next(k), a) * random.bernoulli(next(k), 0.4)) ** 2)
    check(sampler, lambda y, a: np.log(0.4 * stats.lognorm.pdf(y, 2 * a) if y else 0.6), [0.0, 2.0])


def test_a_cast_of_a_law_with_atoms_takes_whole_cells():
    sampler = lambda key, a: jnp.arcsinh(jnp.where((x := a + random.logistic(key)) > -0.6, x, -0.7)).astype(
        int
    )
    cdf = lambda y, a: stats.logistic.cdf(np.sinh(y), a) if y > 0 else 0
    check(sampler, lambda y, a: np.log(cdf(y + 1, a) - cdf(y, a)), [-1, 0, 2])


def test_a_cast_of_a_law_with_no_distribution_function_is_refused():
    sampler = lambda key: jnp.arcsinh(jnp.where(jnp.abs(x := random.logistic(key)) > 0.6, x, -0.7)).astype(
        int
    )
    with pytest.raises(ppl.NoDensityError, match=r"test_edges\.py"):
        ppl.log_prob(sampler)(0)


@pytest.mark.parametrize(
    "bend", [jnp.hypot, lambda n, c: c * jnp.cosh(n), lambda n, c: jnp.sqrt(n) + c, lambda n, c: n * n + c]
)
@pytest.mark.parametrize("transform", [ppl.log_prob, ppl.log_cdf])
def test_an_atom_at_the_end_of_a_maps_range_survives_a_shift(bend, transform, float32):
    program = lambda n, c, shift: bend(n, c) + shift
    sampler = lambda key, *args: program(random.poisson(key, 1.2).astype(float), *args)
    c, shift = np.float32(1.1), np.linspace(0.3, 9, 30, dtype=np.float32)
    score = jax.jit(jax.vmap(transform(sampler), (0, None, 0)))
    np.testing.assert_allclose(score(program(0.0, c, shift), c, shift), -1.2, rtol=1e-6)
    assert np.all(score(program(0.0, c, shift) - 1e-3, c, shift) == -np.inf)


def test_a_pole_on_an_atom_leaves_the_gradient_alone():
    sampler = keyed(lambda k, a: jnp.hypot((a + random.normal(next(k))) * random.bernoulli(next(k), a), 1.5))
    density = lambda x, y, a: a * (stats.norm.pdf(x, a) + stats.norm.pdf(-x, a)) * y / x
    check(
        sampler, lambda y, a: np.log(density(np.sqrt(y * y - 2.25), y, a) if y > 1.5 else 1 - a), [1.5, 2.0]
    )
