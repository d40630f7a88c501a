"""`log_cdf`, `log_survival`, `quantile` and `truncate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import nn, random
from scipy import stats
from scipy.stats import norm

import ppl
from tests.density.scoring import check, keyed
from tests.inversion.oracles import assert_close

A = np.array
LEVELS = A([1e-12, 0.3, 0.9, 1 - 1e-9])


class Mixture:
    def __init__(self, a):
        self.logcdf = lambda y: np.logaddexp(np.log(0.3) + norm.logcdf(y, a), np.log(0.7) + norm.logcdf(y))
        self.logsf = lambda y: np.logaddexp(np.log(0.3) + norm.logsf(y, a), np.log(0.7) + norm.logsf(y))


class Negated:
    def __init__(self, law):
        self.logcdf, self.logsf = lambda y: law.logsf(-y), lambda y: law.logcdf(-y)


CONTINUOUS = {
    "falling": (lambda k, a: 1 - a * random.normal(k), lambda a: norm(1, a), [-27.0, 0.5, 29.0, np.inf]),
    "a pole at the end": (
        lambda k, a: a / random.gamma(k, 3.0),
        lambda a: stats.invgamma(3, scale=a),
        [-1.0, 0.01, 50.0],
    ),
    "exp": (lambda k, a: jnp.exp(a * random.normal(k)), stats.lognorm, [-1.0, 0.0, 2.0, 1e12]),
    "weibull": (lambda k, a: random.weibull_min(k, 1.0, a), stats.weibull_min, [-1.0, 0.3, 1e5]),
    "a falling weibull": (
        lambda k, a: -jnp.exp(a) * random.exponential(k) ** -a,
        lambda a: Negated(stats.invweibull(1 / a, scale=np.exp(a))),
        [-1e30, -2.0, -0.2, 0.0, 1.0],
    ),
    "a traced power": (
        lambda k, a: (random.exponential(k) / a) ** (-a),
        lambda a: stats.invweibull(1 / a, scale=a**a),
        [-1.0, 0.3, 9.0],
    ),
    "a fold": (lambda k, a: jnp.abs(a + random.normal(k)), stats.foldnorm, [-1.0, 0.3, 5.0]),
    "a maximum": (
        lambda k, a: (a * random.uniform(k, (5,))).max(),
        lambda a: stats.beta(5, 1, scale=a),
        [0.1, 0.8],
    ),
    "a mixture": (
        keyed(lambda k, a: a * random.bernoulli(next(k), 0.3) + random.normal(next(k))),
        Mixture,
        [-40.0, 0.3, 40.0],
    ),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_tails_and_quantiles(name):
    sampler, law, points = CONTINUOUS[name]
    check(sampler, lambda y, a: law(a).logcdf(y), points, transform=ppl.log_cdf)
    assert_close(jax.vmap(ppl.log_survival(sampler), (0, None))(A(points), 0.7), law(0.7).logsf(A(points)))
    levels = LEVELS[1:3]
    x, slopes = jax.jit(lambda a: jax.jvp(lambda a: ppl.quantile(sampler)(levels, a), [a], [1.0]))(0.7)
    assert_close(law(0.7).logcdf(x), np.log(levels))
    assert_close(law(0.7 + 1e-6).logcdf(x + 1e-6 * slopes), np.log(levels), 1e-9)


def test_far_tails(float32):
    assert_close(ppl.log_cdf(random.cauchy)(-1e16), np.float32(-np.log(np.pi * 1e16)), 1e-6)
    assert_close(ppl.log_survival(lambda key: 2 * random.normal(key))(80.0), np.float32(norm.logsf(40)), 1e-6)
    assert_close(ppl.quantile(lambda key: -random.normal(key))(1e-30), np.float32(norm.ppf(1e-30)), 1e-5)


def test_atoms_under_a_falling_map():
    def sampler(keys):
        count, level = random.poisson(next(keys), 3.0), nn.relu(random.normal(next(keys)))
        return {"both": jnp.stack([-0.1 * count, 1 - level]), "count": random.poisson(next(keys), 3.0)}

    cdf = jax.vmap(ppl.log_cdf(keyed(sampler), reduce=False))
    found = cdf({"both": A([[-0.3, 1.0], [-0.31, 0.999]]), "count": A([2.5, -1.0])})
    assert_close(
        found["both"], A([[stats.poisson.logsf(2, 3), 0], [stats.poisson.logsf(3, 3), norm.logsf(0.001)]])
    )
    assert_close(found["count"], stats.poisson.logcdf([2, -1], 3))
    x = ppl.quantile(keyed(sampler))({"both": A([[0.3], [0.7]]), "count": A([0.0, 0.3, 1.0, 2.0])})
    assert_close(x["both"], A([[-0.4, 1 + norm.ppf(0.3)], [-0.2, 1]]))
    np.testing.assert_array_equal(x["count"], [0, 2, np.inf, np.nan])


@pytest.mark.parametrize(
    "sampler, words",
    [
        (lambda k: jnp.cumsum(random.normal(next(k), (2,))), "not independent"),
        (lambda k: random.bernoulli(next(k)) + random.normal(next(k), (2,)), "share a hidden label"),
        (lambda k: 1 / random.normal(next(k), (2,)), "not known to be monotone"),
        (lambda k: jnp.stack([x := random.normal(next(k)), x]), "not independent"),
    ],
)
def test_refusals(sampler, words):
    with pytest.raises(ppl.NoDensityError, match=rf"(?s){words}.*test_log_cdf.py:\d+"):
        ppl.log_cdf(keyed(sampler))(np.ones(2))


def test_a_map_that_is_undefined_at_run_time_gives_nan():
    log_cdf = ppl.log_cdf(lambda key, a: jnp.log(a + random.exponential(key)))
    assert_close(log_cdf(1.0, 0.5), stats.expon.logcdf(np.e - 0.5))
    assert np.isnan(log_cdf(1.0, -0.5))


def test_a_truncated_normal_far_in_the_tail():
    sampler = ppl.truncate(lambda key, a: a + random.normal(key), 40.0, 40.1)
    law = lambda a: stats.truncnorm(40 - a, 40.1 - a, a)
    y = np.asarray(jax.vmap(sampler, (0, None))(random.split(random.key(0), 2000), 0.7))
    assert stats.kstest(y, law(0.7).cdf).pvalue > 0.01
    check(sampler, lambda y, a: law(a).logpdf(y), [y[0], 39.99])
    assert_close(ppl.log_cdf(sampler)(y[0], 0.7), law(0.7).logcdf(y[0]), 1e-7)


def test_a_truncated_count_within_a_program():
    counts = ppl.truncate(lambda key, a: random.poisson(key, a, (2000,)), low=1)
    y = np.asarray(counts(random.key(0), 0.7))
    assert y.min() == 1 and abs(y.mean() + 0.7 / np.expm1(-0.7)) < 0.05
    reference = lambda y, a: np.where(y > 0, stats.poisson.logpmf(y / 2, a) - np.log(-np.expm1(-a)), -np.inf)
    check(lambda key, a: 2.0 * counts(key, a), reference, [2.0 * y, 2.0 * y - 2])


def test_a_traced_limit_has_a_reparameterised_gradient():
    draw = lambda low: ppl.truncate(random.exponential, low)(random.key(0))
    assert_close(jax.grad(draw)(3.0), 1.0)


def test_bad_limits():
    with pytest.raises(ValueError, match="no mass between"):
        ppl.truncate(random.exponential, high=-1.0)(random.key(0))
    with pytest.raises(ValueError, match="does not broadcast"):
        ppl.truncate(random.exponential, np.ones(3))(random.key(0))
    with pytest.raises(TypeError, match="one array"):
        ppl.truncate(lambda key: (random.normal(key),), 0)(random.key(0))
