"""Simulation-based calibration of `ppl.infer.nuts` on a small hierarchical model.

Draw parameters and data from the model, and then draws from the posterior of those data. If the sampler is
right, the true parameter's rank among the draws is uniform.

    python examples/calibration.py [--runs 8]
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import stats

import ppl

GROUPS, MEMBERS = 4, 3
STUDIES_A_RUN = 50  # independent data sets that share one call, and so one compilation
DRAWS, THINNING, BINS = 99, 10, 10


def study(key):
    keys = random.split(key, 5)
    mu, tau = 2 * random.normal(keys[0]), jnp.abs(random.normal(keys[1]))
    sigma = random.gamma(keys[2], 8.0) / 8
    theta = mu + tau * random.normal(keys[3], (GROUPS,))
    y = jnp.exp(theta[:, None] + sigma * random.normal(keys[4], (GROUPS, MEMBERS)))
    return {"mu": mu, "tau": tau, "sigma": sigma, "theta[0]": theta[0], "y": y}


def studies(key):
    return jax.vmap(study)(random.split(key, STUDIES_A_RUN))


def ranks(key):
    simulating, sampling = random.split(key)
    truth = jax.device_get(jax.jit(studies)(simulating))
    options = {"num_chains": 1, "num_samples": DRAWS * THINNING, "target_accept": 0.9, "progress": False}
    posterior = ppl.infer.nuts(studies, sampling, observed={"y": truth.pop("y")}, **options).posterior
    print(f"integrated out: {posterior.attrs.get('ppl_collapsed', 'nothing')}", flush=True)
    return {name: (posterior[name].values[0, ::THINNING] < value).sum(0) for name, value in truth.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=8)
    jax.config.update("jax_enable_x64", True)
    runs = [ranks(key) for key in random.split(random.key(0), parser.parse_args().runs)]
    print(
        f"{len(runs) * STUDIES_A_RUN} data sets; ranks in {BINS} bins, and the p-value of a chi-squared test"
    )
    p_values = []
    for name in runs[0]:
        counts = np.bincount(
            np.concatenate([run[name] for run in runs]) * BINS // (DRAWS + 1), minlength=BINS
        )
        p_values.append(stats.chisquare(counts).pvalue)
        print(f"{name:<10}{counts}  p = {p_values[-1]:.2f}")
    return bool(min(p_values) < 0.01 / len(p_values))


if __name__ == "__main__":
    sys.exit(main())
