import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random
from scipy import stats
from scipy.stats import expon, norm, poisson

import ppl
from tests.density.scoring import check, keyed
from tests.inversion.oracles import assert_close

A = np.array
NO = -np.inf


def tobit(y, mean, limit=0.0):
    return np.where(y > limit, norm.logpdf(y, mean), np.where(y == limit, norm.logcdf(limit, mean), NO))


def survival(keys, a):
    time, end = (
        random.exponential(next(keys), (2,)) / a,
        jnp.minimum(random.gamma(next(keys), 2.0, (2,)), 3.0),
    )
    return jnp.minimum(time, end), time <= end


def survival_reference(sample, a):
    y, seen = sample
    ends = np.where(y == 3, stats.gamma.logsf(3, 2), stats.gamma.logpdf(y, 2))
    terms = np.where(seen, expon.logpdf(y, 0, 1 / a) + stats.gamma.logsf(y, 2), ends - a * y)
    return np.where(y > 3, NO, terms)


def causes(keys, a):
    times = jnp.stack([random.exponential(next(keys)) / a, random.lognormal(next(keys)), 2.0])
    return times.min(), times.argmin()


def causes_reference(sample, a):
    y, cause = sample
    each = [np.log(a) + norm.logsf(np.log(y)), stats.lognorm.logpdf(y, 1), norm.logsf(np.log(y))]
    return each[cause] - a * y if y <= 2 and (cause < 2 or y == 2) else NO


def flag_from_the_time(keys, a):
    y = jnp.minimum(random.weibull_min(next(keys), 2.0, a), 1.0)
    return y, y < 1.0


def cured(keys, a):
    time = 2 * jnp.where(random.bernoulli(next(keys), 0.3), np.inf, random.exponential(next(keys)) / a)
    return jnp.minimum(time, 2.0), time < 2.0


def looped(keys, a):
    step = lambda last, z: (nn.relu(a * last + z),) * 2
    return lax.scan(step, 1.0, random.normal(next(keys), (3,)))[1]


CASES = {
    "limits for each element": (
        lambda k, a: jnp.maximum(a + random.normal(next(k), (2,)), A([0.0, 1.0])),
        lambda y, a: tobit(y, a, A([0.0, 1.0])),
        [A([0.0, 1.5]), A([0.3, 1.0]), A([0.3, 0.9])],
    ),
    "an atom moves and takes no Jacobian": (
        lambda k, a: 3 * nn.relu(a + random.normal(next(k))) ** 2 + 0.1,
        lambda y, a: NO if y < 0.1 else tobit(x := np.sqrt((y - 0.1) / 3), a) - (np.log(6 * x) if x else 0),
        [0.1, 2.0, 0.0],
    ),
    "a falling map of a clip, reshaped": (
        lambda k, a: jnp.exp(-jnp.clip(a + random.normal(next(k), (1,)), -1, 2).reshape(())),
        lambda y, a: {np.e: norm.logcdf(-1, a), np.exp(-2): norm.logsf(2, a)}.get(
            y, stats.lognorm.logpdf(y, 1, scale=np.exp(-a)) if y < np.e else NO
        ),
        [np.e, np.exp(-2), 1.0, 3.0],
    ),
    "where with the limit": (
        lambda k, a: jnp.where((x := a + random.normal(next(k))) > 0, x, 0),
        tobit,
        [0.0, 0.4, -1.0],
    ),
    "where with another constant": (
        lambda k, a: jnp.where((x := a + random.normal(next(k))) > 0, jnp.exp(x), 0.5),
        lambda y, a: norm.logcdf(-a) if y == 0.5 else tobit(np.log(y), a) - np.log(y),
        [0.5, 2.0, 0.7],
    ),
    "a censored count": (
        lambda k, a: jnp.minimum(random.poisson(next(k), a), 3),
        lambda y, a: NO if y > 3 else poisson.logsf(2, a) if y == 3 else poisson.logpmf(y, a),
        [0, 3, 4],
    ),
    "a sum of normals": (
        lambda k, a: jnp.maximum(random.normal(next(k)) + a * random.normal(next(k)), 1),
        lambda y, a: (norm.logpdf if y > 1 else norm.logcdf)(y, 0, np.hypot(1, a)),
        [1.0, 2.0],
    ),
    "a random limit, itself censored": (
        survival,
        survival_reference,
        [
            (A([0.5, 3.0]), A([True, False])),
            (A([1.0, 2.0]), A([False, True])),
            (A([4.0, 1.0]), A([True, True])),
        ],
    ),
    "a flag made from the time": (
        flag_from_the_time,
        lambda s, a: (stats.weibull_min.logpdf if s[1] else stats.weibull_min.logsf)(s[0], a, scale=2),
        [(0.5, True), (1.0, False)],
    ),
    "a weibull censored on both sides": (
        lambda k, a: jnp.clip(jnp.exp(a) * random.exponential(next(k)) ** (1 / a), 0.5, 3.0),
        lambda y, a: {0.5: (w := stats.weibull_min(a, scale=np.exp(a))).logcdf, 3: w.logsf}.get(y, w.logpdf)(
            y
        ),
        [0.5, 1.0, 3.0],
    ),
    "some are cured": (
        cured,
        lambda s, a: np.log(0.7 * a) - a * s[0] / 2 - np.log(2) if s[1] else np.log(0.3 + 0.7 * np.exp(-a)),
        [(0.5, True), (2.0, False)],
    ),
    "competing causes": (causes, causes_reference, [(0.5, 0), (1.5, 1), (2.0, 2), (1.0, 2)]),
    "the greatest of unlike counts": (
        lambda k, a: random.poisson(next(k), a * A([1.0, 2.0, 3.0])).max(),
        lambda y, a: np.log(np.diff([poisson.cdf(n, a * A([1, 2, 3])).prod() for n in (y - 1, y)])),
        [0, 2, 5],
    ),
    "slices of one draw": (
        lambda k, a: jnp.minimum(jnp.minimum((e := random.exponential(next(k), (3,)))[0], e[1] / a), e[2]),
        lambda y, a: expon.logpdf(y, 0, 1 / (2 + a)),
        [0.3, -1.0],
    ),
    "in a loop": (
        looped,
        lambda y, a: tobit(y, a * np.r_[1, y[:-1]]),
        [A([0.0, 0.5, 0.0]), A([1.0, 0.0, 2.0]), A([1.0, -1.0, 2.0])],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_against_scipy(name):
    sampler, reference, points = CASES[name]
    check(keyed(sampler), reference, points)


@pytest.mark.parametrize("power", [0.5, 1.0, -2.0])
def test_a_censored_power_of_an_exponential(power):
    sampler = lambda key, p, limits: jnp.minimum(2 * random.exponential(key, (3,)) ** p, limits)
    law = (stats.weibull_min if power > 0 else stats.invweibull)(1 / abs(power), scale=2)
    log_prob, limits = ppl.log_prob(sampler, reduce=False), A([1.0, 5.0, 3.0])
    assert_close(log_prob(A([1.0, 0.3, 4.0]), power, limits), A([law.logsf(1), law.logpdf(0.3), NO]))
    assert_close(log_prob(A([0.0, -1.0, 3.0]), power, limits), A([law.logpdf(0), NO, law.logsf(3)]))


def test_a_weibull_with_no_follow_up_or_an_invalid_shape():
    sampler = lambda key, shape, limits: jnp.minimum(random.weibull_min(key, 2.0, shape, (2,)), limits)
    both = jax.vmap(jax.value_and_grad(ppl.log_prob(sampler), 1), (None, 0, None))
    values, slopes = both(A([0.0, 1.0]), A([1.5, -1.5]), A([0.0, 1.0]))
    assert_close((values[0], slopes[0]), (-(0.5**1.5), np.log(2) * 0.5**1.5))
    assert np.isnan(values[1])


def test_float32_atoms_are_found_again(float32, optimised):
    sampler = lambda key, s: jnp.log1p(s * jnp.maximum(random.normal(key, s.shape), 0.3)) / 7 + 100
    scales = jnp.linspace(30, 90, 500)
    terms = ppl.log_prob(sampler, reduce=False)(sampler(random.key(0), scales), scales)
    z = np.asarray(random.normal(random.key(0), (500,)))
    assert terms.dtype == np.float32
    assert_close(terms[z <= 0.3], np.full((z <= 0.3).sum(), norm.logcdf(0.3), np.float32), 1e-6)
    assert (terms[z > 0.31] != terms[z <= 0.3][0]).all() and np.isfinite(terms).all()


def test_an_atom_stored_in_float32_is_found_in_float64():
    sampler = lambda key: jnp.minimum(random.exponential(key), 0.1)
    assert_close(ppl.log_prob(sampler)(np.float32(0.1)), -0.1, 1e-7)


def test_second_derivative_far_in_the_tail():
    log_prob = ppl.log_prob(lambda key, m: nn.relu(m + random.normal(key)))
    hazard = np.exp(norm.logpdf(40) - norm.logsf(40))
    assert_close(jax.hessian(log_prob, 1)(0.0, 40.0), -hazard * (hazard - 40), 1e-7)


@pytest.mark.parametrize(
    "sampler, sample, words",
    [
        (lambda k: jnp.cumsum(nn.relu(random.normal(k, (2,)))), np.ones(2), "has atoms"),
        (lambda k: jnp.maximum(1 / random.normal(k), 0), 1.0, "not known to be monotone"),
        (
            lambda k: (jnp.minimum(t := random.exponential(k, (2,)), 1)[0], t < 1),
            (0.5, A([True, True])),
            "flag",
        ),
        (keyed(lambda k: nn.relu(random.normal(next(k))) + random.cauchy(next(k))), 1.0, "ppl.site"),
    ],
)
def test_refusals(sampler, sample, words):
    with pytest.raises(ppl.NoDensityError, match=rf"(?s)(?=.*{words}).*test_extrema.py:\d+"):
        ppl.log_prob(sampler)(sample)
