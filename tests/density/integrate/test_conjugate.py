import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax, random
from scipy import special, stats

import ppl
from tests.inversion.oracles import assert_close, run

C = np.array([0.5, 2.0, 1.3, 4.0])
COUNTS = np.array([0, 3, 1, 7])
TRIALS = np.array([4, 5, 1, 7])
FLAGS = np.array([True, False, False, True])
LABELS = np.array([2, 0, 2, 1])
TABLE = np.array([[1.0, 0.0, 3.0], [2.0, 2.0, 1.0], [0.0, 1.0, 0.0], [3.0, 3.0, 1.0]])
REALS = np.array([-1.2, 0.3, 2.5, -0.1])
SHARES = np.array([0.2, 0.05, 0.45, 0.3])
GROUP = np.array([2, 0, 2, 2])  # the second group is empty
ALPHA = np.array([[0.7, 2.0, 1.5], [1.0, 1.0, 4.0], [3.0, 0.4, 1.1], [1.0, 2.0, 3.0]])
FACTOR = np.array([[1.0, 0.0], [0.6, 0.5]])
ONE = np.zeros(4, int)


def two_keys(f):
    return lambda key, *args: f(*random.split(key), *args)


def by_quadrature(prior, log_likelihood, groups):
    """Each group's hidden value is integrated out numerically, on the scale of its logit or its log."""
    t = np.linspace(-60, 30 if prior.support()[1] == 1 else 8, 3000)[:, None]
    h = special.expit(t) if prior.support()[1] == 1 else np.exp(t)
    slope = np.log(h) + (special.log_expit(-t) if prior.support()[1] == 1 else 0)
    weights = (prior.logpdf(h) + slope)[:, 0] + np.log(t[1, 0] - t[0, 0])
    each = log_likelihood(h)
    return sum(special.logsumexp(weights + each[:, groups == g].sum(1)) for g in set(groups))


def shared_counts(a, groups):
    return by_quadrature(stats.gamma(a), lambda g: stats.poisson.logpmf(COUNTS, g * C), groups)


def shared_trials(a, groups, y=COUNTS, n=TRIALS, flipped=False):
    chance = lambda p: np.where(flipped, 1 - p, p)
    return by_quadrature(stats.beta(a, 3), lambda p: stats.binom.logpmf(y, n, chance(p)), groups)


def by_urn(alpha, groups, rows):
    """Each row is scored given the earlier rows of its group."""
    alpha, total = alpha.copy(), 0
    for group, row in zip(groups, rows):
        total += stats.dirichlet_multinomial.logpmf(row.astype(int), alpha[group], int(row.sum()))
        alpha[group] += row
    return total


def two_arrays(j, k, a):
    g, (k, m) = random.gamma(j, a), random.split(k)
    return jnp.append(random.poisson(k, g * C[:3]), random.poisson(m, C[3] * g))


def opposite_coins(j, k, a):
    p, (k, m) = random.beta(j, a, 3.0), random.split(k)
    return jnp.append(random.bernoulli(k, p, (3,)), random.bernoulli(m, 1 - p))


def mapped_counts(j, k, a):
    one = lambda j, k, c: random.poisson(k, random.gamma(j, a) * c)
    return jax.vmap(one, (0, 0, 1))(random.split(j), random.split(k), C.reshape(2, 2).T).ravel()


def looped_counts(j, k, a):
    def step(last, key):
        j, k = random.split(key)
        y = random.poisson(k, random.gamma(j, a) * (1 + last))
        return y, y

    return lax.scan(step, 0, random.split(k, 4))[1]


def two_normals(j, k, a):
    scale, (k, m) = lax.rsqrt(random.gamma(j, a) / a), random.split(k)
    return jnp.append(scale * random.normal(k, (3,)), random.normal(m) * scale)


def share(u, v):
    return u / (u + v)


def normalised(g, axis=None):
    return g / g.sum(axis, keepdims=axis is not None)


def pairs_of_t(a):
    return stats.multivariate_t([0, 0], FACTOR @ FACTOR.T, 2 * a).logpdf(REALS.reshape(2, 2)).sum()


gamma4 = lambda key, a: random.gamma(key, a, (4,))
root = lambda key, a, shape=(): jnp.sqrt(random.gamma(key, a, shape) / a)

# A sampler of two keys and a parameter, a sample, and its log density as a function of that parameter.
CASES = {
    "negative binomial": (
        lambda j, k, a: random.poisson(k, random.gamma(j, a * C) / C),
        COUNTS,
        lambda a: stats.nbinom.logpmf(COUNTS, a * C, C / (1 + C)),
    ),
    "a chi-square on the log scale": (
        lambda j, k, a: random.poisson(k, jnp.exp(a + jnp.log(random.chisquare(j, a, (4,))))),
        COUNTS,
        lambda a: stats.nbinom.logpmf(COUNTS, a / 2, 1 / (1 + 2 * np.exp(a))),
    ),
    "an exponential rate": (
        lambda j, k, a: random.poisson(k, -a * jnp.log(random.uniform(j, (4,)))),
        COUNTS,
        lambda a: stats.geom.logpmf(COUNTS + 1, 1 / (1 + a)),
    ),
    "one rate": (
        lambda j, k, a: random.poisson(k, random.gamma(j, a) * C),
        COUNTS,
        lambda a: shared_counts(a, ONE),
    ),
    "one rate and no factor": (
        lambda j, k, a: random.poisson(k, random.gamma(j, a), (4,)),
        COUNTS,
        lambda a: by_quadrature(stats.gamma(a), lambda g: stats.poisson.logpmf(COUNTS, g), ONE),
    ),
    "a rate a group": (
        lambda j, k, a: random.poisson(k, ppl.random.gamma(j, a, (3,))[GROUP + (0 * a).astype(int)] * C),
        COUNTS,
        lambda a: shared_counts(a, GROUP),
    ),
    "two arrays of counts": (two_arrays, COUNTS, lambda a: shared_counts(a, ONE)),
    "mapped counts": (mapped_counts, COUNTS, lambda a: shared_counts(a, np.array([0, 0, 1, 1]))),
    "counts in a loop": (
        looped_counts,
        COUNTS,
        lambda a: stats.nbinom.logpmf(COUNTS, a, 1 / (2 + np.append(0, COUNTS[:-1]))),
    ),
    "beta-binomial": (
        lambda j, k, a: random.binomial(k, TRIALS, 1 - random.beta(j, a, C)),
        COUNTS * 1.0,
        lambda a: stats.betabinom.logpmf(COUNTS, TRIALS, C, a),
    ),
    "a coin each": (
        lambda j, k, a: random.bernoulli(k, random.beta(j, a, C)),
        FLAGS,
        lambda a: stats.bernoulli.logpmf(FLAGS, a / (a + C)),
    ),
    "a chance a group": (
        lambda j, k, a: random.binomial(k, TRIALS, random.beta(j, a, 3.0, (3,))[GROUP]),
        COUNTS * 1.0,
        lambda a: shared_trials(a, GROUP),
    ),
    "opposite coins": (opposite_coins, FLAGS, lambda a: shared_trials(a, ONE, FLAGS, 1, np.arange(4) == 3)),
    "a uniform chance": (
        lambda j, k, a: random.binomial(k, TRIALS, random.uniform(j, (4,))),
        COUNTS * 1.0,
        lambda a: -np.log(TRIALS + 1),
    ),
    "a chance made of gammas": (
        lambda j, k, a: random.binomial(
            k, TRIALS, two_keys(lambda i, j: share(gamma4(i, a), gamma4(j, 3.0)))(j)
        ),
        COUNTS * 1.0,
        lambda a: stats.betabinom.logpmf(COUNTS, TRIALS, a, 3),
    ),
    "Dirichlet-multinomial": (
        lambda j, k, a: random.multinomial(k, TABLE.sum(1), random.dirichlet(j, a * ALPHA)),
        TABLE,
        lambda a: by_urn(a * ALPHA, range(4), TABLE),
    ),
    "tallies by group": (
        lambda j, k, a: random.multinomial(k, TABLE.sum(1), random.dirichlet(j, a * ALPHA)[GROUP]),
        TABLE,
        lambda a: by_urn(a * ALPHA, GROUP, TABLE),
    ),
    "a label each": (
        lambda j, k, a: random.categorical(k, jnp.log(random.dirichlet(j, a + ALPHA)).T, axis=0),
        LABELS,
        lambda a: np.log(normalised(a + ALPHA, 1))[range(4), LABELS],
    ),
    "labels by group": (
        lambda j, k, a: jax.vmap(random.categorical)(
            random.split(k, 4), jnp.log(random.dirichlet(j, a * ALPHA))[GROUP]
        ),
        LABELS,
        lambda a: by_urn(a * ALPHA, GROUP, np.eye(3)[LABELS]),
    ),
    "races": (
        lambda j, k, a: (jnp.log(random.dirichlet(j, a * ALPHA[0])) + random.gumbel(k, (4, 3))).argmax(1),
        LABELS,
        lambda a: by_urn(a * ALPHA, ONE, np.eye(3)[LABELS]),
    ),
    "choices": (
        lambda j, k, a: random.choice(k, 3, (4,), p=random.dirichlet(j, a * ALPHA[0])),
        LABELS,
        lambda a: by_urn(a * ALPHA, ONE, np.eye(3)[LABELS]),
    ),
    "Student": (
        lambda j, k, a: 1 + C * random.normal(k, (4,)) / jnp.sqrt(random.chisquare(j, a, (4,)) / a),
        REALS,
        lambda a: stats.t.logpdf(REALS, a, 1, C),
    ),
    "an inverse-gamma variance a group": (
        lambda j, k, a: (C / random.gamma(j, a, (3,))[GROUP]) ** 0.5 * random.normal(k, (4,)),
        REALS,
        lambda a: by_quadrature(stats.gamma(a), lambda g: stats.norm.logpdf(REALS, 0, np.sqrt(C / g)), GROUP),
    ),
    "two normals": (two_normals, REALS, lambda a: stats.multivariate_t(np.zeros(4), df=2 * a).logpdf(REALS)),
    "mixed normals": (
        lambda j, k, a: (FACTOR @ random.normal(k, (2, 2))).T / root(j, a, (2, 1)),
        REALS.reshape(2, 2),
        pairs_of_t,
    ),
    "a multivariate normal": (
        lambda j, k, a: (
            random.multivariate_normal(k, np.zeros(2), FACTOR @ FACTOR.T, (2,)) / root(j, a, (2, 1))
        ),
        REALS.reshape(2, 2),
        pairs_of_t,
    ),
    "beta prime": (
        lambda j, k, a: 2 / gamma4(j, a) * random.gamma(k, C),
        SHARES,
        lambda a: stats.betaprime.logpdf(SHARES, C, a, scale=2),
    ),
    "a difference of Gumbels": (
        lambda j, k, a: a + random.gumbel(j, (4,)) - random.gumbel(k, (4,)),
        REALS,
        lambda a: stats.logistic.logpdf(REALS, a),
    ),
    "a shared frailty": (
        lambda j, k, a: jnp.sqrt(random.exponential(k, (4,)) / (C * random.gamma(j, a, (3,))[GROUP])),
        SHARES,
        lambda a: by_quadrature(
            stats.gamma(a), lambda g: stats.weibull_min.logpdf(SHARES, 2, 0, (g * C) ** -0.5), GROUP
        ),
    ),
    "beta": (
        lambda j, k, a: share(gamma4(j, a), random.gamma(k, C)),
        SHARES,
        lambda a: stats.beta.logpdf(SHARES, a, C),
    ),
    "a share of unlike scales": (
        lambda j, k, a: share(a * gamma4(j, 2.0), random.chisquare(k, 2 * C)),
        SHARES,
        lambda a: stats.betaprime.logpdf(SHARES / (1 - SHARES), 2, C, scale=a / 2) - 2 * np.log1p(-SHARES),
    ),
    "Dirichlet": (
        lambda j, k, a: normalised(random.gamma(j, a * ALPHA) / a, 0),
        np.tile(SHARES[:, None], 3),
        lambda a: sum(stats.dirichlet.logpdf(SHARES, alpha) for alpha in a * ALPHA.T),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    sampler, y, reference = CASES[name]
    value, slope = run(jax.value_and_grad(lambda a: ppl.log_prob(two_keys(sampler))(y, a)), 1.7)
    expected = lambda a: np.sum(reference(a))
    assert_close(value, expected(1.7), 1e-9)
    assert_close(slope, (expected(1.7 + 1e-5) - expected(1.7 - 1e-5)) / 2e-5, 1e-6)


@pytest.mark.parametrize(
    "name", ["negative binomial", "a rate a group", "a chance a group", "tallies by group"]
)
def test_impossible_samples_and_faults_in_float32(name, float32, monkeypatch):
    for table in ("C", "TRIALS", "GROUP", "ALPHA"):  # JAX remembers an array's type from when x64 was on
        monkeypatch.setitem(globals(), table, globals()[table].copy())
    sampler, y, reference = CASES[name]
    samples = np.float32([y, y - 1, y + 0.5, y * np.nan, y])
    both = jax.vmap(jax.value_and_grad(ppl.log_prob(two_keys(sampler)), 1))
    values, slopes = run(both, samples, np.float32([1.7, 1.7, 1.7, 1.7, -0.3]))
    assert values.dtype == np.float32 and list(slopes[1:3]) == [0, 0]
    assert_close(values, np.array([np.sum(reference(1.7)), -np.inf, -np.inf, np.nan, np.nan]), 1e-5)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_negative_factor_gives_nan_and_a_zero_one_gives_no_counts(shape):
    log_prob = ppl.log_prob(
        two_keys(lambda j, k, c: random.poisson(k, c * random.gamma(j, 2.0, shape), (2,)))
    )
    values = run(jax.vmap(log_prob), np.array([[0, 0], [0, 1], [0, 0]]), np.array([0.0, 0.0, -0.1]))
    assert_close(values, np.array([0, -np.inf, np.nan]))


def test_far_tails_in_float32(float32):
    counts = ppl.log_prob(two_keys(lambda j, k, a, c: random.poisson(k, c * random.gamma(j, a))))
    rows = np.float32([[3, 1e7, 2e-7], [1e6, 0.5, 1e5]])
    expected = [
        float(mpmath.log(mpmath.binomial(a + y - 1, y) * (c / (1 + c)) ** y / (1 + c) ** a))
        for y, a, c in (map(mpmath.mpf, row) for row in rows.tolist())
    ]
    assert_close(run(jax.vmap(counts), *rows.T), np.array(expected), 1e-5)
    y = np.float32([[1e30, -1e25, 1, 0], [1e15, 2e14, 1e14, 0]])
    found = run(jax.vmap(lambda y: ppl.log_prob(two_keys(two_normals))(y, 2.0)), y)
    assert_close(found, stats.multivariate_t(np.zeros(4), df=4).logpdf(y.astype(float)), 1e-5)


def test_counts_with_their_own_gammas_are_scored_one_by_one():
    sampler, y, reference = CASES["negative binomial"]
    assert_close(run(lambda a: ppl.log_prob(two_keys(sampler), reduce=False)(y, a), 1.7), reference(1.7))


def test_a_returned_gamma_is_not_integrated_out():
    def sampler(j, k):
        g = random.gamma(j, 2.0)
        return g, random.poisson(k, g * C)

    expected = stats.gamma.logpdf(0.8, 2) + stats.poisson.logpmf(COUNTS, 0.8 * C).sum()
    assert_close(run(ppl.log_prob(two_keys(sampler)), (0.8, COUNTS)), expected, 1e-6)


def chained_counts(j, k):
    g, (k, m) = random.gamma(j, 2.0), random.split(k)
    first = random.poisson(k, g, (2,))
    return jnp.append(first, random.poisson(m, g * (1 + first)))


def twice(g):
    return g * (g + 1)


chances = lambda key: random.dirichlet(key, np.ones((4, 4)))
REFUSED = {
    "one key for both": (lambda j, k: random.poisson(j, gamma4(j, 2.0)), COUNTS),
    "a shifted rate": (lambda j, k: random.poisson(k, 1 + gamma4(j, 2.0)), COUNTS),
    "a squared rate": (lambda j, k: random.poisson(k, gamma4(j, 2.0) ** 2), COUNTS),
    "a factor made of the gamma": (lambda j, k: random.poisson(k, twice(gamma4(j, 2.0))), COUNTS),
    "a factor made of a count": (chained_counts, COUNTS),
    "a filled rate": (
        lambda j, k: random.poisson(k, gamma4(j, 2.0).at[GROUP * 2].get(mode="fill", fill_value=1)),
        COUNTS,
    ),
    "a scaled chance": (lambda j, k: random.binomial(k, TRIALS, random.beta(j, 2.0, C) / 2), COUNTS * 1.0),
    "chances as logits": (lambda j, k: random.categorical(k, chances(j)), LABELS),
    "chances along the wrong axis": (lambda j, k: random.categorical(k, jnp.log(chances(j)), axis=0), LABELS),
    "some of the chances": (lambda j, k: random.categorical(k, jnp.log(chances(j))[:, :3]), LABELS),
    "no replacement": (lambda j, k: random.choice(k, 4, (4,), False, chances(j)[0]), np.arange(4)),
    "no root": (lambda j, k: random.normal(k, (4,)) / gamma4(j, 2.0), REALS),
    "a scale for each mixed normal": (
        lambda j, k: FACTOR @ random.normal(k, (2,)) / root(j, 2.0, (2,)),
        REALS[:2],
    ),
    "a product of gammas": (lambda j, k: gamma4(j, 2.0) * gamma4(k, 2.0), SHARES),
    "a shared rival": (lambda j, k: share(gamma4(j, 2.0), random.gamma(k, 2.0)), SHARES),
    "unlike scales on a simplex": (lambda j, k: normalised(C * gamma4(j, 2.0)), SHARES),
    "the other axis's totals": (
        lambda j, k: (g := random.gamma(j, 2.0, (2, 2))) / g.sum(1),
        np.full((2, 2), 0.5),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    sampler, y = REFUSED[name]
    with pytest.raises(ppl.NoDensityError):
        ppl.log_prob(two_keys(sampler))(y)


def test_a_gamma_shared_by_a_plate_is_not_taken_for_each_members_own():
    def sampler(j, k):
        g = random.gamma(j, 2.0)
        return ppl.plate(lambda key: random.poisson(key, g), "rows")(k)

    with pytest.raises(ppl.NoDensityError):
        jax.vmap(ppl.log_prob(two_keys(sampler)), axis_name="rows")(COUNTS)
