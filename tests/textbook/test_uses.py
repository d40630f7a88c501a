"""Sums, loops and races in `log_cdf`, `explain` and inference; and programs that only look like them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats
from scipy.integrate import quad

import ppl
from tests.density.scoring import check, keyed
from tests.textbook import races, stopping, sums, walks

RATES = np.array([10, 6, 3, 1])
TAILS = {
    "coins": (sums.coins_counted_by_fori_loop, lambda y, p: stats.binom.logcdf(y, 40, p), [-1, 3.5, 35]),
    "waits": (sums.waits_added_in_a_scan, lambda y, rate: stats.gamma.logcdf(y * rate, 6), [0.01, 9.0]),
    "first success": (sums.steps_survived_in_a_scan, lambda y, p: stats.geom.logcdf(y + 1, p), [0, 2]),
    "rejection": (
        stopping.rejection_after_a_first_try,
        lambda y, m: stats.truncnorm.logcdf(y, -m, 2 - m, m),
        [-1.0, 0.3, 1.9],
    ),
    "chain": (walks.tails_before_two_heads_in_a_row, lambda y, p: stats.geom.logcdf(y + 1, p**2), [-1, 0, 6]),
    "stages": (
        walks.time_to_a_common_ancestor,
        np.vectorize(lambda y, size: np.log(quad(lambda x: np.exp(walks.stages(x, RATES / size)), 0, y)[0])),
        [0.5, 4.0],
    ),
    "record": (
        walks.greatest_claim_above_an_excess,
        lambda y, rate: np.where(y < 0.5, -np.inf, -rate * np.exp(-y / 0.8)),
        [0.2, 0.5, 3.0],
    ),
    "arrivals": (stopping.arrivals_less_one, lambda y, rate: stats.poisson.logcdf(y, 3 * rate), [0, 5]),
}


@pytest.mark.parametrize("name", TAILS)
def test_distribution_function(name):
    case, reference, points = TAILS[name]
    check(
        lambda key, first: case.sampler(key, first, *case.args[1:]), reference, points, transform=ppl.log_cdf
    )


@pytest.mark.parametrize(
    "case",
    [
        sums.losses_of_those_who_claim,
        sums.summed_one_hots,
        sums.removals,
        stopping.tries_and_the_offer_taken,
        stopping.a_walk_to_a_barrier_and_its_length,
        stopping.three_compartments_from_their_start,
        stopping.counts_with_their_total_and_cost,
        races.competing_by_nested_where,
        races.selection_shown_by_a_zero,
        walks.ruin_and_its_length,
        walks.cases_of_an_outbreak,
        walks.years_at_a_rising_hazard,
        walks.greatest_claim_above_an_excess,
    ],
    ids=lambda case: case.sampler.__name__,
)
def test_a_posterior_has_the_exact_likelihood(case):
    def model(key):
        first, second = random.split(key)
        z = random.normal(first)
        return {"z": z, "y": case.sampler(second, case.args[0] * jnp.exp(z / 100), *case.args[1:])}

    sample = jax.jit(case.sampler)(random.key(1), *case.args)
    posterior = ppl.infer.log_density(model, observed={"y": sample})
    found = jax.jit(posterior.log_density)(jnp.zeros(1))
    np.testing.assert_allclose(found, case.exact(sample, case.args) + stats.norm.logpdf(0), rtol=1e-9)


def test_a_fit_of_an_exponentially_modified_normal():
    y = stats.exponnorm.rvs(3, 0, 0.1, 400, random_state=0)
    model = keyed(
        lambda k, p: p[0] * random.normal(next(k), y.shape) + p[1] * random.exponential(next(k), y.shape)
    )
    ratio, _, scale = stats.exponnorm.fit(y, floc=0)
    found = ppl.infer.fit(model, random.key(0), observed=y, params=np.array([0.2, 0.2]))
    np.testing.assert_allclose(found.values, [scale, ratio * scale], rtol=1e-3)


@pytest.mark.sweep
def test_hidden_states_are_drawn_given_their_count():
    def model(key):
        first, second = random.split(key)
        p = random.uniform(first, (2,), minval=0.2, maxval=0.8)
        days = sums.weather(second, p, 12)
        return {"p": p, "days": days, "wet": days.sum()}

    posterior = ppl.infer.log_density(model, observed={"wet": 5})
    drawn = jax.vmap(posterior.constrain, (None, 0))(jnp.zeros(2), random.split(random.key(0), 2000))["days"]
    assert (drawn.sum(1) == 5).all()
    np.testing.assert_allclose(drawn.mean(0), 5 / 12, atol=0.05)


def test_explain_names_the_law():
    assert "closed sums; draws binomial" in str(ppl.explain(sums.coins_by_uniforms.sampler, 0.3))
    assert "accepted try" in str(ppl.explain(stopping.counts_that_are_not_zero.sampler, 1.0))


def test_an_element_that_adds_nothing_has_a_term_of_zero():
    case, path = stopping.a_series_that_shows_its_state_before_each_step, np.array([2.0, 1, 0, 1, 0])
    terms = ppl.log_prob(case.sampler, reduce=False)
    np.testing.assert_allclose(terms(path, 0.6), [0, *case.reference(path, 0.6)], rtol=1e-12)
    assert terms(path + 1, 0.6)[0] == -np.inf and np.isnan(terms(path * np.nan, 0.6)[0])


def until_positive(key, advance):
    again = lambda state: (advance(state[0])[0], random.normal(advance(state[0])[1]))
    return lax.while_loop(lambda state: state[1] <= 0, again, (key, -1.0))[1]


def gaps_while(key, goes):
    return walks.until(key, goes, lambda own, x, n: (x + random.exponential(own), n + 1), 0.0, 0)[1]


def folded_tries(key, index, *most):
    again = lambda state: (state[0] + 1, random.bernoulli(random.fold_in(key, index(state[0])), 0.01))
    return lax.while_loop(
        lambda state: ~state[1] & (state[0] < most[0] if most else True), again, (0, False)
    )[0]


def brood_in_a_random_year(key):
    def year(own, parents, total):
        one, other = random.split(own)
        return random.poisson(one, parents * 0.7 * random.exponential(other)), total + parents

    return walks.until(key, lambda parents, _: parents > 0, year, 2, 0)[1]


def two_parts(key, next_hazards):
    def day(own, is_up, hazards, days):
        return is_up & ~random.bernoulli(own, hazards), next_hazards(is_up, hazards), days + is_up

    start = jnp.ones(2, bool), jnp.array([0.1, 0.4]), jnp.zeros(2, int)
    return walks.until(key, lambda is_up, *_: is_up.any(), day, *start)[2]


@pytest.mark.parametrize(
    ("test", "chances"),
    [(lambda z, w: w * z + 1 > 1, [0.841344746, 0]), (lambda z, w: z / w > 1, [0.5, 0.341344746])],
)
def test_a_draw_that_is_compared_after_a_scale_of_zero(test, chances):
    score = jax.jit(ppl.log_prob(lambda key, w: ((z := random.normal(key)) > 1, test(z, w))))
    np.testing.assert_allclose([np.exp(score((False, y), 0.0)) for y in (False, True)], chances, 1e-8)


def test_an_unsigned_excess_does_not_wrap():
    excess = lambda key: (x := random.randint(key, (), 0, 5, jnp.uint32)) - jnp.minimum(x, 2)
    np.testing.assert_allclose(ppl.log_prob(excess)(np.uint32(0)), np.log(0.6), 1e-12)


def test_a_high_power_of_a_scaled_draw(float32):
    found = ppl.log_cdf(lambda key, t: (random.gamma(key, 100.0) / t) ** 25.0)(1.0, 100.0)
    np.testing.assert_allclose(found, stats.gamma.logcdf(100, 100), 1e-5)


def total_of_some(key, draw):
    one, other = random.split(key)
    count = random.poisson(one, 2.0)
    return walks.until(other, lambda i, _: i < count, lambda own, i, x: (i + 1, x + draw(own)), 0, 0.0)[1]


@pytest.mark.parametrize(
    ("factor", "masses"),
    [(0.0, {0.0: 0.784, 8.0: 0.216}), (-0.5, {8.0: 0.216, -2.0: 0.432, 0.5: 0.288, -0.125: 0.064, 2.0: 0})],
)
def test_a_product_whose_factor_is_not_positive(factor, masses):
    score = jax.jit(ppl.log_prob(lambda key, a: jnp.where(random.bernoulli(key, 0.4, (3,)), a, 2.0).prod()))
    np.testing.assert_allclose([np.exp(score(y, factor)) for y in masses], list(masses.values()), 1e-12)


def test_a_wait_past_the_limit_of_a_changing_hazard_is_nan():
    def life(key, p):
        year = lambda own, _, n: (random.uniform(own) > p / jnp.sqrt(n + 1.0), n + 1)
        return walks.until(key, lambda is_alive, _: is_alive, year, True, 0)[1]

    hazards, score = 0.1 / np.sqrt(np.arange(1, 1025)), jax.jit(ppl.log_prob(life))
    np.testing.assert_allclose(score(1024, 0.1), np.log1p(-hazards[:-1]).sum() + np.log(hazards[-1]), 1e-6)
    assert np.isnan(score(1025, 0.1))


def test_stages_of_close_or_distant_rates(float32):
    score = jax.jit(ppl.log_prob(lambda key, rates: (random.exponential(key, (6,)) / rates).sum()))
    for y in (1e-6, 0.3, 6.0, 1e4):
        np.testing.assert_allclose(score(y, np.ones(6)), stats.gamma.logpdf(y, 6), 2e-6, 5e-6)
    rates = 10.0 ** np.arange(-2, 4)
    for y in (0.1, 50.0, 1e4):
        np.testing.assert_allclose(score(y, rates), walks.stages(y, rates), 2e-6, 1e-5)


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        (lambda key: until_positive(key, lambda key: (key, key)), "key"),
        (lambda key: until_positive(key, random.split) + random.normal(random.split(key)[1]), "key"),
        (lambda key: (random.exponential(key, (3,)) * jnp.array([1, -2, 3])).sum(), "no closed form"),
        (
            lambda key: ((x := random.normal(key, (3,))) - x.mean().astype(int)) ** 2 @ jnp.ones(3),
            "test_uses",
        ),
        (lambda key: ((x := random.permutation(key, 9)) > x[:1]).sum(), "test_uses"),
        (lambda key: random.multinomial(key, 4.0, jnp.ones(3) / 3).astype(bool)[:2], "test_uses"),
        (lambda key: gaps_while(key, lambda x, n: x.astype(int) <= 2), "no closed form"),
        (lambda key: folded_tries(key, lambda i: i % 70), "may recur"),
        (lambda key: folded_tries(key, lambda i: i % 70, 200), "more than one draw"),
        (
            lambda key: (folded_tries(key, lambda i: i), random.normal(random.fold_in(key, 100))),
            "bits recur",
        ),
        (
            lambda key: (n := folded_tries(key, lambda i: i), random.normal(random.fold_in(key, n - 1))),
            "folded",
        ),
        (lambda key: total_of_some(key, random.uniform), "no closed form"),
        (brood_in_a_random_year, "no closed form"),
        (lambda key: two_parts(key, lambda is_up, _: jnp.where(is_up[::-1], 0.2, 0.7)), "no closed form"),
        (lambda key: two_parts(key, lambda _, hazards: hazards[::-1]), "no closed form"),
        (lambda key: (x := random.poisson(key, 1.0, (3,)))[:2].sum() + x[1:].sum(), "no closed form"),
        (lambda key: random.bernoulli(key, jnp.linspace(0, 1, 20_000)).sum(), "limit"),
        (lambda key: (jnp.minimum((t := random.exponential(key, (2,))).min(), 1), t.argmin()), "test_uses"),
        (
            lambda key: jnp.sqrt(-jnp.log((u := random.uniform(key, (2,)))[0])) * jnp.cos(3 * u[1]),
            "no closed form",
        ),
    ],
)
def test_a_program_that_only_looks_like_one_is_refused(sampler, words):
    with pytest.raises(ppl.NoDensityError, match=words):
        ppl.log_prob(sampler)(jax.tree.map(jnp.ones_like, jax.eval_shape(sampler, random.key(0))))
