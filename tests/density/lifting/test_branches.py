import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, run

FLAGS, Y = np.array([True, False, False]), np.array([-0.5, 0.3, 1.4])


def one(key, scale):
    a, b = random.split(key)
    flag = random.bernoulli(a, 0.25)
    return flag, lax.cond(flag, lambda k: scale * random.normal(k), lambda k: random.gamma(k, scale), b)


def by_where(key, scale):
    a, b, c = random.split(key, 3)
    flags = random.bernoulli(a, 0.25, (3,))
    return flags, jnp.where(flags, scale * random.normal(b, (3,)), random.gamma(c, scale, (3,)))


def mapped(key, scale):
    return jax.vmap(one, (0, None))(random.split(key, 3), scale)


def looped(key, scale):
    return lax.map(lambda k: one(k, scale), random.split(key, 3))


@pytest.mark.parametrize("sampler", [by_where, mapped, looped])
def test_the_branch_that_ran_is_scored(sampler):
    def reference(scale):
        chosen = np.where(FLAGS, stats.norm.logpdf(Y, 0, scale), stats.gamma.logpdf(np.abs(Y), scale))
        return (chosen + stats.bernoulli.logpmf(FLAGS, 0.25)).sum()

    both = jax.vmap(jax.value_and_grad(lambda scale, y: ppl.log_prob(sampler)((FLAGS, y), scale)), (None, 0))
    values, slopes = run(both, 2.0, np.stack([Y, -Y]))
    assert_close(values, np.array([reference(2.0), -np.inf]))
    assert_close(slopes, np.array([(reference(2 + 1e-6) - reference(2 - 1e-6)) / 2e-6, 0]), 1e-6)


def test_a_branch_with_several_outputs():
    def sampler(key, wide):
        def pair(scale):
            z = scale * random.normal(key, (2,))
            return z[0], jnp.exp(z[1:] + z[0]), scale

        first, second, scale = lax.cond(wide > 0, lambda: pair(3.0), lambda: pair(1.0))
        return first * scale, second

    expected = stats.norm.logpdf(0.9, 0, 9) + stats.lognorm.logpdf(2, 3, scale=np.exp(0.3))
    assert_close(run(ppl.log_prob(sampler), (0.9, np.array([2.0])), 1.0), expected)


def test_a_hidden_index_is_summed_out():
    expected = np.log(0.25 * stats.norm.pdf(1, 0, 2) + 0.75 * stats.gamma.pdf(1, 2))
    assert_close(run(ppl.log_prob(lambda key: one(key, 2.0)[1]), 1.0), expected)


def test_refusals():
    walk = lambda key: jnp.cumsum(random.normal(key, (3,)))
    counts = lambda key: 1.0 * random.poisson(key, 2.0, (3,))
    either = lambda keys: lax.cond(random.bernoulli(keys[0]), walk, counts, keys[1])
    with pytest.raises(ppl.NoDensityError, match=r"(?s)mix atoms with densities.*test_branches.py"):
        ppl.log_prob(lambda key: either(random.split(key)))(Y)
    shared = lambda key, flags: jnp.where(flags, random.normal(key, (3,)), random.gamma(key, 2.0, (3,)))
    with pytest.raises(ppl.NoDensityError, match="more than one draw"):
        ppl.log_prob(shared)(Y, FLAGS)
