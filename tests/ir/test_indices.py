"""An index that is out of range means what it means in JAX, and the gradient is the slope of that."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

import ppl
from tests.density.scoring import check, keyed

Y, MEANS, ONE_BASED = np.array([0.3, 2.0, -1.0, 5.0]), np.array([0.5, 1.0, 2.0]), np.array([1, 3, 2, 3])
READS = {
    "indexing": lambda means, group: means[group],
    "in a jit": jax.jit(lambda means, group: means[group]),
    "in a vmap": lambda means, group: jax.vmap(lambda i: means[i])(group),
    "in a scan": lambda means, group: lax.map(lambda i: means[i], group),
}


def grouped(read):
    return lambda key, means, group: read(means, group) + random.normal(key, (4,))


@pytest.mark.parametrize("how", READS)
def test_one_based_codes_warn_and_keep_the_gradient_true(how):
    density, read = ppl.log_prob(grouped(READS[how])), np.minimum(ONE_BASED, 2)
    with pytest.warns(ppl.DataWarning, match=r"(?s)index 3 is out of range.*test_indices\.py:\d+.*1-based"):
        value = density(Y, MEANS, ONE_BASED)
    assert value == pytest.approx(stats.norm.logpdf(Y, MEANS[read]).sum())
    slope = jax.jit(jax.grad(density, 1))(Y, MEANS, ONE_BASED)
    np.testing.assert_allclose(slope, np.bincount(read, Y - MEANS[read]))


@pytest.mark.parametrize(
    "read, expected",
    [
        (lambda means, group: means[group - 1], MEANS[ONE_BASED - 1]),
        (lambda means, group: means[-group], MEANS[-ONE_BASED]),
        (lambda means, group: means.at[group].get(mode="clip"), [1, 2, 2, 2]),
        (lambda means, group: jnp.take(means, group, mode="wrap"), [1, 0.5, 2, 0.5]),
        (lambda means, group: jnp.take(means, group, fill_value=7), [1, 7, 2, 7]),
        (jnp.take, [1, np.nan, 2, np.nan]),
        (lambda means, group: jnp.take_along_axis(means, group, 0), [1, np.nan, 2, np.nan]),
    ],
)
def test_a_mode_that_was_asked_for_is_kept_with_no_warning(read, expected):
    with warnings.catch_warnings(action="error", category=ppl.DataWarning):
        found = ppl.log_prob(grouped(read), reduce=False)(Y, MEANS, ONE_BASED)
    np.testing.assert_allclose(found, stats.norm.logpdf(Y, expected))


def test_a_label_past_the_draws_gives_the_fill_value_an_atom():
    sampler = keyed(
        lambda k, a: jnp.take(
            a + random.normal(next(k), (3,)), random.randint(next(k), (), 0, 4), fill_value=9
        )
    )
    check(
        sampler, lambda y, a: np.log(0.25) if y == 9 else np.log(0.75) + stats.norm.logpdf(y, a), [9.0, 0.2]
    )


def test_components_picked_along_an_axis_are_a_mixture():
    def sampler(k, a):
        components = a * MEANS + random.normal(next(k), (4, 3))
        return jnp.take_along_axis(components, random.randint(next(k), (4, 1), 0, 3), 1)[:, 0]

    check(keyed(sampler), lambda y, a: np.log(stats.norm.pdf(y[:, None], a * MEANS).mean(1)), [Y])
