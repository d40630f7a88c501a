import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import special, stats

import ppl
from tests.density.scoring import check

TURNS = np.arange(-3000, 3000)


def wrapped(law, y, period, turns=TURNS):
    return special.logsumexp(law.logpdf(y + period * turns))


CASES = {
    "a wide normal": (
        lambda k, a: jnp.mod(1e4 + 40 * random.normal(k), a),
        lambda y, a: wrapped(stats.norm(1e4, 40), y, a, TURNS + 14285) if y < a else -np.inf,
        [0.3, 0.9],
    ),
    "cauchy": (
        lambda k, a: (a * random.cauchy(k)) % (2 * np.pi),
        lambda y, a: stats.wrapcauchy.logpdf(y, np.exp(-a)),
        [0.3, 4.0],
    ),
    "the fraction": (
        lambda k, a: (x := random.exponential(k) / a) - jnp.floor(x),
        lambda y, a: stats.truncexpon.logpdf(y, a, scale=1 / a),
        [0.3, -0.1],
    ),
    "rem keeps the sign": (
        lambda k, a: jnp.fmod(a + random.laplace(k), 2.0),
        lambda y, a: wrapped(stats.laplace(a), y, 2 * np.sign(y), np.arange(99)),
        [0.3, -1.5],
    ),
    "rem of a positive draw": (
        lambda k, a: jnp.fmod(random.exponential(k) / a, 1.0),
        lambda y, a: stats.truncexpon.logpdf(y, a, scale=1 / a),
        [0.3, -0.4],
    ),
    "cosine": (
        lambda k, a: jnp.cos(a + random.normal(k)),
        lambda y, a: (
            np.logaddexp(*(wrapped(stats.norm(a), s * np.arccos(y), 2 * np.pi) for s in (1, -1)))
            - np.log1p(-y * y) / 2
        ),
        [0.3, -0.9],
    ),
    "sine of a bounded draw": (
        lambda k, a: a * jnp.sin(random.uniform(k, maxval=4 * np.pi)),
        lambda y, a: stats.arcsine.logpdf(y, -a, 2 * a),
        [0.3, 0.9],
    ),
    "a count": (
        lambda k, a: random.poisson(k, 20 * a) % 3,
        lambda y, a: np.log(stats.poisson.pmf(np.arange(y, 300, 3), 20 * a).sum() * (y < 3)),
        [0, 2, 3],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_every_preimage_counts(name):
    check(*CASES[name])


def test_a_sum_that_does_not_converge_is_nan():
    assert np.isnan(ppl.log_prob(lambda key: random.t(key, 1.5) % 1.0)(0.3))


def test_a_sum_with_no_bound_is_refused():
    with pytest.raises(ppl.NoDensityError, match=r"(?s)no known error bound.*test_wrappings.py:\d+"):
        ppl.log_prob(lambda key: jnp.sinh(random.normal(key)) % 1.0)(0.3)
