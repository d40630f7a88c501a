"""Seconds for 1,000 effective samples of seven posteriors, against NumPyro with hand-written likelihoods.

Both libraries run their default NUTS, with 4 chains of 1000 draws. The clock runs from the call to the draws
as NumPy arrays, with JAX's caches cleared, so it includes tracing and compilation; ppl's also includes its
pointwise log likelihood and diagnostics. The ESS is the least bulk ESS of any parameter.
"""

import functools
import statistics
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax
from numpyro import deterministic, sample
from numpyro import distributions as dist
from numpyro.distributions import constraints

import ppl
from benchmarks.rows import Row
from examples import posteriors as examples

TITLE = "Posteriors: time for each effective sample"
NAMES = ("eight_schools", "kidiq_interaction", "arK", "arma11", "garch11", "gp_pois_regr", "lotka_volterra")


def eight_schools(sigma, y):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = deterministic("theta", mu + tau * sample("z", dist.Normal().expand(sigma.shape)))
    sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq_interaction(mom_hs, mom_iq, kid_score):
    beta = sample("beta", dist.ImproperUniform(constraints.real, (), (4,)))
    mean = beta[0] + beta[1] * mom_hs + beta[2] * mom_iq + beta[3] * mom_hs * mom_iq
    sample("kid_score", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=kid_score)


def ar_k(first, length, y):
    alpha, beta = sample("alpha", dist.Normal(0, 10)), sample("beta", dist.Normal(0, 10).expand(first.shape))
    lags = np.lib.stride_tricks.sliding_window_view(np.r_[first, y[:-1]], len(first))[:, ::-1]
    sample("y", dist.Normal(alpha + lags @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def arma11(length, y):
    mu, phi = sample("mu", dist.Normal(0, 10)), sample("phi", dist.Normal(0, 2))
    theta, sigma = sample("theta", dist.Normal(0, 2)), sample("sigma", dist.HalfCauchy(2.5))
    residuals = y - mu - phi * jnp.concatenate([mu[None], y[:-1]])
    shocks = lax.scan(lambda shock, residual: (residual - theta * shock,) * 2, 0.0, residuals)[1]
    numpyro.factor("y", dist.Normal(0, sigma).log_prob(shocks))


def garch11(sigma1, length, y):
    mu = sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    alpha0 = sample("alpha0", dist.ImproperUniform(constraints.positive, (), ()))
    shares = sample("shares", dist.Dirichlet(np.ones(3)))
    alpha1, beta1 = deterministic("alpha1", shares[0]), deterministic("beta1", shares[1])
    step = lambda variance, push: (push + beta1 * variance, variance)
    variances = lax.scan(step, sigma1**2, alpha0 + alpha1 * (y - mu) ** 2)[1]
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gp_pois_regr(x, k):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    factor = jnp.linalg.cholesky(examples.squared_exponential(x, alpha, rho))
    f = deterministic("f", factor @ sample("z", dist.Normal().expand(x.shape)))
    sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def lotka_volterra(years, y):
    theta = sample("theta", dist.TruncatedNormal(examples.RATE_MEANS, examples.RATE_SCALES, low=0))
    z_init = sample("z_init", dist.LogNormal(np.log(10), 1).expand([2]))
    sigma = sample("sigma", dist.LogNormal(-1, 1).expand([2]))
    sample("y", dist.LogNormal(jnp.log(examples.populations(theta, z_init, years)), sigma), obs=y)


PEERS = {
    f.__name__: f
    for f in (eight_schools, kidiq_interaction, ar_k, arma11, garch11, gp_pois_regr, lotka_volterra)
}


def with_ppl(model, args, observed, key, **sizes):
    return ppl.infer.nuts(model, key, *args, observed=observed, progress=False, **sizes).posterior


def with_numpyro(model, args, observed, key, num_warmup=1000, num_samples=1000):
    # A start near the prior's median keeps a stranded chain from flattering ppl.
    is_delicate = model.__name__ in ("arma11", "lotka_volterra")
    start = numpyro.infer.init_to_median if is_delicate else numpyro.infer.init_to_uniform
    kernel = numpyro.infer.NUTS(PEERS[model.__name__], init_strategy=start)
    # Its own "sequential" method compiles once for each chain, which takes three times as long.
    in_turn = lambda chain: jax.jit(functools.partial(lax.map, chain))
    sizes = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": 4}
    mcmc = numpyro.infer.MCMC(kernel, **sizes, chain_method=in_turn, progress_bar=False)
    mcmc.run(key, *args, **observed)
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


def seconds_per_thousand(run, problem):
    jax.clear_caches()
    start = time.perf_counter()
    posterior = run(*problem[:3], jax.random.key(0))
    seconds = time.perf_counter() - start
    errors, *_, sizes = zip(*examples.compare(posterior, problem[3]).values())
    if not np.abs(errors).max() < 5:
        raise ValueError(f"{run.__name__} has a mean {np.abs(errors).max():.1f} standard errors from Stan's")
    return 1000 * seconds / min(sizes)


_measured: dict[str, Row] = {}  # by this process


def one(name, folder):
    warnings.simplefilter("ignore", ppl.infer.InferenceWarning)
    runners = with_ppl, with_numpyro
    for run in () if _measured else runners:  # loads every module
        run(*examples.load(folder, NAMES[0])[:3], jax.random.key(0), num_warmup=10, num_samples=10)
    problem = examples.load(folder, name)
    _measured[name] = Row(name, "NumPyro", *(seconds_per_thousand(run, problem) for run in runners))
    return [_measured[name]]


def overall(folder):
    rows = [_measured.get(name) or one(name, folder)[0] for name in NAMES]
    means = (statistics.geometric_mean(side) for side in zip(*((row.ours, row.theirs) for row in rows)))
    return [Row("geometric mean", "NumPyro", *means)]


CASES = {name: functools.partial(one, name) for name in NAMES} | {"overall": overall}
