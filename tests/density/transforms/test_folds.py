import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, run

Y = np.array([0.2, 0.9, 0.55])


def kumaraswamy(key, a):
    return (1 - (1 - random.uniform(key, (3,))) ** (1 / 3)) ** (1 / a)


CASES = {
    "folded normal": (
        lambda k, a: jnp.abs(a + random.normal(k, (3,))),
        lambda a: stats.foldnorm.logpdf(Y, a),
    ),
    "noncentral chi-square": (
        lambda k, a: (a + random.normal(k, (3,))) ** 2,
        lambda a: stats.ncx2.logpdf(Y, 1, a**2),
    ),
    "an exponent that is even": (kumaraswamy, lambda a: np.log(3 * a * Y ** (a - 1) * (1 - Y**a) ** 2)),
    "a rate of unknown sign": (
        lambda k, a: (random.exponential(k, (3,)) / a) ** (1 / a),
        lambda a: stats.weibull_min.logpdf(Y, a, scale=a ** (-1 / a)),
    ),
    "twice": (
        lambda k, a: jnp.abs(jnp.abs(random.normal(k, (3,))) - a),
        lambda a: np.log(stats.halfnorm.pdf(a + Y) + stats.halfnorm.pdf(a - Y)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_both_preimages_count(name):
    sampler, reference = CASES[name]

    def derived(a):
        both = jax.vmap(jax.value_and_grad(ppl.log_prob(sampler), 1), (0, None))(np.stack([Y, -Y]), a)
        return ppl.log_prob(sampler, reduce=False)(Y, a), *both

    terms, values, slopes = run(derived, 0.5)
    assert_close((terms, values), (reference(0.5), np.array([reference(0.5).sum(), -np.inf])), 1e-9)
    assert_close(slopes, np.array([(reference(0.5 + 1e-6) - reference(0.5 - 1e-6)).sum() / 2e-6, 0]), 1e-6)


def test_a_draw_whose_sign_matters_elsewhere_is_refused():
    def sampler(key):
        a, b = random.split(key)
        z = random.normal(a)
        return jnp.abs(z), z + random.normal(b)

    with pytest.raises(ppl.NoDensityError, match="many-to-one"):
        ppl.log_prob(sampler)((1.0, 1.0))
