"""A derived likelihood inside other libraries' samplers. The posterior is a known gamma law."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import random
from numpyro import distributions as dist
from numpyro.infer.util import log_density
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, run

TIMES = np.linspace(0.2, 1.4, 12)
POSTERIOR = stats.gamma(2 + len(TIMES), scale=1 / (1 + np.sum(TIMES**2)))


def lifetimes(key, rate):
    return jnp.sqrt(random.exponential(key, TIMES.shape) / rate)


def assert_posterior(rates):
    assert abs(rates.mean() - POSTERIOR.mean()) < 0.15 * POSTERIOR.std()
    assert abs(rates.std() / POSTERIOR.std() - 1) < 0.1


def test_as_the_likelihood_of_a_numpyro_model():
    def model(times):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        numpyro.factor("times", ppl.log_prob(lifetimes)(times, rate))

    expected = stats.gamma.logpdf(1.3, 2) + stats.weibull_min.logpdf(TIMES, 2, scale=1.3**-0.5).sum()
    assert_close(run(lambda rate: log_density(model, (TIMES,), {}, {"rate": rate})[0], 1.3), expected)
    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=200, num_samples=3000, progress_bar=False)
    mcmc.run(random.key(0), TIMES)
    assert_posterior(np.asarray(mcmc.get_samples()["rate"]))


def test_as_a_blackjax_target():
    def model(key):
        first, second = random.split(key)
        log_rate = random.loggamma(first, 2.0)
        return log_rate, lifetimes(second, jnp.exp(log_rate))

    nuts = blackjax.nuts(lambda log_rate: ppl.log_prob(model)((log_rate, TIMES)), 0.2, jnp.ones(1))

    def step(state, key):
        state, _ = nuts.step(key, state)
        return state, state.position

    chain = lambda key: jax.lax.scan(step, nuts.init(jnp.zeros(())), random.split(key, 3000))[1]
    assert_posterior(np.exp(run(chain, random.key(0))))
