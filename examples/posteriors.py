"""Nine posteriors of posteriordb, each written as a simulator and checked against Stan's reference draws.

    python examples/posteriors.py FOLDER [NAME ...]

FOLDER holds NAME.json for each, with the `data` and the `reference` moments under Stan's names.
"""

import argparse
import json
import pathlib
import sys

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import lax, random

import ppl


def half_cauchy(key, scale):
    return scale * jnp.abs(random.cauchy(key))


def eight_schools(key, sigma):
    keys = random.split(key, 4)
    mu, tau = 5 * random.normal(keys[0]), half_cauchy(keys[1], 5)
    theta = mu + tau * random.normal(keys[2], sigma.shape)
    return {"mu": mu, "tau": tau, "theta": theta, "y": theta + sigma * random.normal(keys[3], sigma.shape)}


def kidiq_interaction(key, mom_hs, mom_iq):
    keys = random.split(key, 3)
    beta, sigma = ppl.flat(keys[0], 4), half_cauchy(keys[1], 2.5)
    mean = beta[0] + beta[1] * mom_hs + beta[2] * mom_iq + beta[3] * mom_hs * mom_iq
    return {"beta": beta, "sigma": sigma, "kid_score": mean + sigma * random.normal(keys[2], mean.shape)}


def ar_k(key, first, length):
    keys = random.split(key, 4)
    alpha, beta = 10 * random.normal(keys[0]), 10 * random.normal(keys[1], first.shape)
    sigma = half_cauchy(keys[2], 2.5)

    def step(recent, shock):
        y = alpha + beta @ recent + shock
        return jnp.concatenate([y[None], recent[:-1]]), y

    y = lax.scan(step, first[::-1], sigma * random.normal(keys[3], (length,)))[1]
    return {"alpha": alpha, "beta": beta, "sigma": sigma, "y": y}


def arma11(key, length):
    keys = random.split(key, 5)
    mu, phi, theta = 10 * random.normal(keys[0]), 2 * random.normal(keys[1]), 2 * random.normal(keys[2])
    sigma = half_cauchy(keys[3], 2.5)

    def step(previous, shock):
        y = mu + phi * previous[0] + theta * previous[1] + shock
        return (y, shock), y

    y = lax.scan(step, (mu, 0.0), sigma * random.normal(keys[4], (length,)))[1]
    return {"mu": mu, "phi": phi, "theta": theta, "sigma": sigma, "y": y}


def garch11(key, sigma1, length):
    keys = random.split(key, 4)
    mu, alpha0 = ppl.flat(keys[0]), ppl.flat(keys[1], low=0)
    alpha1, beta1, _ = random.dirichlet(keys[2], jnp.ones(3))

    def step(variance, noise):
        y = mu + jnp.sqrt(variance) * noise
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, y

    y = lax.scan(step, sigma1**2, random.normal(keys[3], (length,)))[1]
    return {"mu": mu, "alpha0": alpha0, "alpha1": alpha1, "beta1": beta1, "y": y}


def squared_exponential(x, alpha, rho):
    return alpha**2 * jnp.exp(-0.5 * ((x[:, None] - x) / rho) ** 2) + 1e-10 * jnp.eye(len(x))


def gp_pois_regr(key, x):
    keys = random.split(key, 4)
    rho, alpha = random.gamma(keys[0], 25.0) / 4, 2 * jnp.abs(random.normal(keys[1]))
    f = jnp.linalg.cholesky(squared_exponential(x, alpha, rho)) @ random.normal(keys[2], x.shape)
    return {"rho": rho, "alpha": alpha, "f": f, "k": random.poisson(keys[3], jnp.exp(f))}


def populations(theta, start, years, steps_a_year=4):
    """Prey and predators at the start and after each year, by the classical Runge-Kutta method."""
    h = 1 / steps_a_year
    slope = lambda z: z * (theta[::2] * np.array([1, -1]) + theta[1::2] * np.array([-1, 1]) * z[::-1])

    def step(z, _):
        a = slope(z)
        b = slope(z + h / 2 * a)
        c = slope(z + h / 2 * b)
        return z + h / 6 * (a + 2 * b + 2 * c + slope(z + h * c)), z

    return lax.scan(step, start, length=years * steps_a_year + 1)[1][::steps_a_year]


RATE_MEANS, RATE_SCALES = np.array([1, 0.05, 1, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])


def lotka_volterra(key, years):
    keys = random.split(key, 4)
    theta = RATE_MEANS + RATE_SCALES * random.truncated_normal(keys[0], -RATE_MEANS / RATE_SCALES, jnp.inf)
    z_init, sigma = 10 * random.lognormal(keys[1], shape=(2,)), jnp.exp(random.normal(keys[2], (2,)) - 1)
    z = populations(theta, z_init, years)
    y = z * jnp.exp(sigma * random.normal(keys[3], z.shape))
    return {"theta": theta, "z_init": z_init, "sigma": sigma, "y": y}


def low_dim_gauss_mix(key, size):
    keys = random.split(key, 5)
    mu, sigma = jnp.sort(2 * random.normal(keys[0], (2,))), 2 * jnp.abs(random.normal(keys[1], (2,)))
    theta = random.beta(keys[2], 5.0, 5.0)
    label = random.bernoulli(keys[3], 1 - theta, (size,)).astype(int)
    return {
        "mu": mu,
        "sigma": sigma,
        "theta": theta,
        "y": mu[label] + sigma[label] * random.normal(keys[4], (size,)),
    }


def hmm_example(key, length):
    keys = random.split(key, 6)
    theta1, theta2 = (random.dirichlet(k, jnp.ones(2)) for k in keys[:2])
    mu = jnp.array([3.0, 10.0]) + random.normal(keys[2], (2,))
    ppl.factor("ordered", jnp.where((mu[0] > 0) & (mu[0] < mu[1]), 0.0, -jnp.inf))

    def step(state, key):
        return random.categorical(key, jnp.log(jnp.stack([theta1, theta2])[state])), state

    states = lax.scan(step, random.categorical(keys[3], jnp.zeros(2)), random.split(keys[4], length))[1]
    return {"theta1": theta1, "theta2": theta2, "mu": mu, "y": mu[states] + random.normal(keys[5], (length,))}


# From a file's data: the simulator, its arguments and the observed values.
PROBLEMS = {
    "eight_schools": lambda d: (eight_schools, [d["sigma"]], {"y": d["y"]}),
    "kidiq_interaction": lambda d: (
        kidiq_interaction,
        [d["mom_hs"], d["mom_iq"]],
        {"kid_score": d["kid_score"]},
    ),
    "arK": lambda d: (ar_k, [d["y"][: d["K"]], d["T"] - d["K"]], {"y": d["y"][d["K"] :]}),
    "arma11": lambda d: (arma11, [d["T"]], {"y": d["y"]}),
    "garch11": lambda d: (garch11, [d["sigma1"], d["T"]], {"y": d["y"]}),
    "gp_pois_regr": lambda d: (gp_pois_regr, [d["x"]], {"k": d["k"]}),
    "low_dim_gauss_mix": lambda d: (low_dim_gauss_mix, [d["N"]], {"y": d["y"]}),
    "hmm_example": lambda d: (hmm_example, [d["N"]], {"y": d["y"]}),
    "lotka_volterra": lambda d: (lotka_volterra, [d["N"]], {"y": np.vstack([d["y_init"], d["y"]])}),
}


def load(folder, name):
    """The simulator, its arguments, the observed values and the reference moments."""
    contents = json.loads((pathlib.Path(folder) / f"{name}.json").read_text())
    data = {key: np.array(x) if isinstance(x, list) else x for key, x in contents["data"].items()}
    return *PROBLEMS[name](data), contents["reference"]


def draws_of(posterior, stan_name):
    """By chain and draw, for a name such as "beta[1]"."""
    name, _, index = stan_name.rstrip("]").partition("[")
    return np.asarray(posterior[name])[:, :, *([int(index) - 1] if index else [])]


def compare(posterior, reference):
    """For each parameter: the mean's error in standard errors, the sd's relative error, R-hat and ESS."""
    table = xr.Dataset({name: (("chain", "draw"), draws_of(posterior, name)) for name in reference})
    mcse, r_hat, ess = az.mcse(table), az.rhat(table), az.ess(table)
    return {
        name: (
            (float(table[name].mean()) - stan["mean"]) / np.hypot(float(mcse[name]), stan["mcse_mean"]),
            float(table[name].std()) / stan["sd"] - 1,
            float(r_hat[name]),
            float(ess[name]),
        )
        for name, stan in reference.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(PROBLEMS)}")
    options = parser.parse_args()
    for name in options.names or PROBLEMS:
        if name not in PROBLEMS or not (options.folder / f"{name}.json").is_file():
            parser.error(f"found no simulator or no file for {name!r} in {options.folder}")
    jax.config.update("jax_enable_x64", True)
    failures = []
    for name in options.names or PROBLEMS:
        model, args, observed, reference = load(options.folder, name)
        result = ppl.infer.nuts(
            model,
            random.key(0),
            *args,
            observed=observed,
            num_samples=1500,
            target_accept=0.95,
            progress=False,
        )
        print(f"\n{name:<20}{'mean: errors':>14}{'sd: error':>11}{'R-hat':>8}{'ESS':>8}")
        for parameter, (errors, spread, r_hat, ess) in compare(result.posterior, reference).items():
            passed = abs(errors) < 4 and abs(spread) < 0.1 and r_hat < 1.01
            failures += [] if passed else [f"{name}: {parameter}"]
            row = f"  {parameter:<18}{errors:>+14.2f}{spread:>+11.1%}{r_hat:>8.3f}{ess:>8.0f}"
            print(row if passed else f"{row}  FAILED", flush=True)
    print(f"\nFailed: {', '.join(failures)}" if failures else "\nEvery parameter matches the reference.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
