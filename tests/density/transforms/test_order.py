import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import special, stats

import ppl
from tests.density.scoring import check

A = np.array
MEANS = A([0.5, 1.0, 3.0])


def over_orderings(score, y):
    return special.logsumexp([score(A(x)).sum() for x in set(itertools.permutations(y))]) + np.log(
        all(np.diff(y) >= 0)
    )


CASES = {
    "unlike": (
        lambda k, a: jnp.sort(a * MEANS + random.normal(k, (3,))),
        lambda y, a: over_orderings(stats.norm(a * MEANS).logpdf, y),
        [A([-1.0, 0.2, 0.3]), A([0.2, -1.0, 0.3])],
    ),
    "counts with ties": (
        lambda k, a: jnp.sort(random.poisson(k, a * MEANS)),
        lambda y, a: over_orderings(stats.poisson(a * MEANS).logpmf, y),
        [A([1, 1, 1]), A([0, 2, 2]), A([0, 1, 4])],
    ),
    "many alike, down the columns": (
        lambda k, a: jnp.sort(a * MEANS + random.normal(k, (20, 3)), 0),
        lambda y, a: stats.norm.logpdf(y, a * MEANS).sum() + 3 * special.gammaln(21),
        [np.linspace(-1, 2, 60).reshape(20, 3)],
    ),
    "a censored order statistic": (
        lambda k, a: jnp.minimum(jnp.sort(a * random.uniform(k, (7,)))[2], 0.3),
        lambda y, a: (stats.beta.logpdf if y < 0.3 else stats.beta.logsf)(y, 3, 5, scale=a),
        [0.2, 0.3],
    ),
    "the top two": (
        lambda k, a: lax.top_k(a + random.normal(k, (5,)), 2)[0],
        lambda y, a: np.log(20) + 3 * stats.norm.logcdf(y[1], a) + stats.norm.logpdf(y, a).sum(),
        [A([1.0, 0.2])],
    ),
    "one order statistic": (
        lambda k, a: jnp.sort(a * random.uniform(k, (7,)))[2],
        lambda y, a: stats.beta.logpdf(y, 3, 5, scale=a),
        [0.2, 0.9],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_sorted_draws(name):
    check(*CASES[name])


def test_many_unlike_draws_are_refused():
    with pytest.raises(ppl.NoDensityError, match="limit is 12"):
        ppl.log_prob(lambda key, m: jnp.sort(m + random.normal(key, (13,))))(np.arange(13.0), np.zeros(13))
