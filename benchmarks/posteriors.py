"""Effective samples per second on seven posteriors, against NumPyro with hand-written likelihoods.

    python benchmarks/posteriors.py FOLDER [NAME ...] [--seeds 3] [--dense-peer]

Both libraries run their default NUTS: 4 chains of 1000 + 1000 steps on one device, in float64. The clock runs
from the call to the draws as NumPy arrays, with JAX's caches cleared, so it includes tracing and compilation;
ppl's also includes its pointwise log likelihood and diagnostics. The ESS is the least bulk ESS of any
parameter. At these sizes ppl may choose a dense mass matrix, while NumPyro's default is diagonal;
--dense-peer also runs NumPyro with a dense one.
"""

import argparse
import functools
import importlib.util
import pathlib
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

_spec = importlib.util.spec_from_file_location(
    "examples", pathlib.Path(__file__).parents[1] / "examples/posteriors.py"
)
examples = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(examples)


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


def with_numpyro(model, args, observed, key, dense_mass=False, num_warmup=1000, num_samples=1000):
    # A start near the prior's median keeps a stranded chain from flattering ppl.
    is_delicate = model.__name__ in ("arma11", "lotka_volterra")
    start = numpyro.infer.init_to_median if is_delicate else numpyro.infer.init_to_uniform
    kernel = numpyro.infer.NUTS(PEERS[model.__name__], dense_mass=dense_mass, init_strategy=start)
    # Its own "sequential" method compiles once for each chain, which takes three times as long.
    in_turn = lambda chain: jax.jit(functools.partial(lax.map, chain))
    sizes = {"num_warmup": num_warmup, "num_samples": num_samples, "num_chains": 4}
    mcmc = numpyro.infer.MCMC(kernel, **sizes, chain_method=in_turn, progress_bar=False)
    mcmc.run(key, *args, **observed)
    return jax.device_get(mcmc.get_samples(group_by_chain=True))


def measure(run, problem, seed):
    """The least ESS, the greatest R-hat, wall seconds and CPU seconds."""
    jax.clear_caches()
    wall, cpu = time.perf_counter(), time.process_time()
    posterior = run(*problem[:3], jax.random.key(seed))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    *_, r_hats, sizes = zip(*examples.compare(posterior, problem[3]).values())
    return min(sizes), max(r_hats), wall, cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*", metavar="name")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--dense-peer", action="store_true")
    options = parser.parse_args()
    runners = {"ppl": with_ppl, "NumPyro": with_numpyro}
    if options.dense_peer:
        runners["NumPyro, dense"] = functools.partial(with_numpyro, dense_mass=True)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    warnings.simplefilter("ignore", ppl.infer.InferenceWarning)
    problem = examples.load(options.folder, "eight_schools")
    for run in (with_ppl, with_numpyro):  # loads every module
        run(*problem[:3], jax.random.key(0), num_warmup=10, num_samples=10)

    print(f"JAX {jax.__version__}, NumPyro {numpyro.__version__}; medians of {options.seeds} seeds")
    print(f"Figures are for {' / '.join(runners)}; ratios are of ppl's to each of the others'.")
    print("| posterior | ESS | worst R-hat | seconds | CPU seconds | ESS/s ratio | ESS/CPU s ratio |")
    print("|---" * 7 + "|")
    cell = lambda figures, digits=2: " / ".join(f"{figure:.{digits}f}" for figure in figures)
    ratios = []
    for name in options.names or examples.PROBLEMS:
        problem = examples.load(options.folder, name)
        runs = np.array(
            [[measure(f, problem, seed) for f in runners.values()] for seed in range(options.seeds)]
        )
        rates = np.median(runs[..., :1] / runs[..., 2:], 0)
        ratios.append((rates[0] / rates[1:]).T)
        (ess, _, wall, cpu), r_hat = np.median(runs, 0).T, runs[..., 1].max(0)
        cells = [*map(cell, (ess, r_hat, wall, cpu), (0, 3, 1, 1)), *map(cell, ratios[-1])]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"| geometric mean | | | | | {' | '.join(map(cell, np.exp(np.log(ratios).mean(0))))} |")


if __name__ == "__main__":
    main()
