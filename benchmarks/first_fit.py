"""A first fit of random slopes to 18 subjects by 10 days, in a new process, by ppl and by hand."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import random

SUBJECTS, DAYS = 18, np.c_[np.ones(10), np.arange(10)]
START = np.array([250.0, 10, 3, 1.5, 0, 3])  # two means; the effects' factor; and the noise's log scale


def _factor(p):
    return jnp.array([[jnp.exp(p[2]), 0], [p[4], jnp.exp(p[3])]])


def with_ppl(y):
    import ppl

    def model(key, p):
        keys = random.split(key)
        lines = p[:2] + random.normal(keys[0], (SUBJECTS, 2)) @ _factor(p).T
        return lines @ DAYS.T + jnp.exp(p[5]) * random.normal(keys[1], y.shape)

    return ppl.infer.fit(model, random.key(0), observed=y, params=START, progress=False).log_density


def by_hand(y):
    from scipy import optimize

    def loss(p):
        loadings = DAYS @ _factor(p)
        covariance = loadings @ loadings.T + jnp.exp(2 * p[5]) * np.eye(len(DAYS))
        return -jax.scipy.stats.multivariate_normal.logpdf(y, DAYS @ p[:2], covariance).sum()

    found = optimize.minimize(
        jax.jit(jax.value_and_grad(loss)), START, jac=True, method="L-BFGS-B", tol=1e-12
    )
    np.linalg.inv(jax.jit(jax.hessian(loss))(found.x))
    return -found.fun


def print_figures(side, y=None):
    """The seconds, imports included, and the log likelihood."""
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal([250, 10], [25, 6], (SUBJECTS, 2)) @ DAYS.T, 25) if y is None else y
    start = time.perf_counter()
    height = {"ppl": with_ppl, "hand": by_hand}[side](y)
    print(time.perf_counter() - start, float(height))
