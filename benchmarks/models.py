"""Joint log densities of models with named sites, against NumPyro's."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import random
from numpyro import distributions as dist
from numpyro.infer.util import log_density

import ppl
from benchmarks.rows import Entrant, Peer, Row, race

TITLE = "Models with named sites"


@dataclass(frozen=True)
class Case:
    """One model in both libraries. `data` holds the arguments, then the observed site "y"."""

    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    latents: dict[str, Any]
    data: tuple[Any, ...]


def densities(case: Case) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Each library's `(latents, data) -> joint log density`."""
    joint = ppl.joint_log_prob(case.ours)
    return (
        lambda latents, data: joint(latents | {"y": data[-1]}, *data[:-1]),
        lambda latents, data: log_density(case.theirs, data, {}, latents)[0],
    )


def eight_schools(centred: bool) -> Case:
    """The coaching experiments of Rubin (1981)."""

    def ours(key, sigma):
        keys = random.split(key, 4)
        mu = ppl.site("mu", 5 * random.normal(keys[0]))
        tau = ppl.random_variable(dist.HalfCauchy(5.0), name="tau")(keys[1])
        theta = ppl.site("theta", mu + tau * random.normal(keys[2], (8,)))
        return ppl.site("y", theta + sigma * random.normal(keys[3], (8,)))

    def theirs(sigma, y):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("schools", 8):
            if centred:
                theta = numpyro.sample("theta", dist.Normal(mu, tau))
            else:
                theta = mu + tau * numpyro.sample("theta_standard", dist.Normal())
            numpyro.sample("y", dist.Normal(theta, sigma), obs=y)

    effects = np.random.default_rng(0).normal(size=8)
    latents = {"mu": np.array(4.0), "tau": np.array(3.0), "theta" if centred else "theta_standard": effects}
    data = np.array([[15.0, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]])
    return Case(ours if centred else ppl.noncentre(ours, "theta"), theirs, latents, tuple(data))


def logistic_regression(rows: int = 10_000, groups: int = 50, features: int = 10) -> Case:
    def ours(key, x, group):
        keys = random.split(key, 4)
        scale = ppl.site("scale", random.exponential(keys[0]))
        intercepts = ppl.site("intercepts", scale * random.normal(keys[1], (groups,)))
        slopes = ppl.site("slopes", 2 * random.normal(keys[2], (features,)))
        return ppl.site("y", random.bernoulli(keys[3], jax.nn.sigmoid(intercepts[group] + x @ slopes)))

    def theirs(x, group, y):
        scale = numpyro.sample("scale", dist.Exponential(1.0))
        intercepts = numpyro.sample("intercepts", dist.Normal(0, scale).expand([groups]))
        slopes = numpyro.sample("slopes", dist.Normal(0, 2).expand([features]))
        numpyro.sample("y", dist.Bernoulli(logits=intercepts[group] + x @ slopes), obs=y)

    rng = np.random.default_rng(0)
    latents = {
        "scale": np.array(0.8),
        "intercepts": rng.normal(size=groups),
        "slopes": rng.normal(size=features),
    }
    data = (rng.normal(size=(rows, features)), rng.integers(groups, size=rows), rng.random(rows) < 0.5)
    return Case(ours, theirs, latents, data)


def stochastic_volatility(steps: int = 2_500) -> Case:
    """A random walk in the log volatility, under Student-t returns."""

    def ours(key):
        keys = random.split(key, 4)
        step = ppl.site("step", random.exponential(keys[0]) / 50)
        degrees = ppl.site("degrees", 10 * random.exponential(keys[1]))
        level = ppl.site("level", jnp.cumsum(step * random.normal(keys[2], (steps,))))
        return ppl.site("y", jnp.exp(level) * random.t(keys[3], degrees, (steps,)))

    def theirs(y):
        step = numpyro.sample("step", dist.Exponential(50.0))
        degrees = numpyro.sample("degrees", dist.Exponential(0.1))
        level = numpyro.sample("level", dist.GaussianRandomWalk(step, steps))
        numpyro.sample("y", dist.StudentT(degrees, 0.0, jnp.exp(level)), obs=y)

    rng = np.random.default_rng(0)
    level = np.cumsum(0.02 * rng.normal(size=steps))
    latents = {"step": np.array(0.02), "degrees": np.array(8.0), "level": level}
    return Case(ours, theirs, latents, (np.exp(level) * rng.standard_t(8, steps),))


MODELS: dict[str, Callable[[], Case]] = {
    "eight schools, centred": lambda: eight_schools(True),
    "eight schools, non-centred": lambda: eight_schools(False),
    "hierarchical logistic regression": logistic_regression,
    "stochastic volatility": stochastic_volatility,
}


def measure(name: str) -> list[Row]:
    case = MODELS[name]()
    ours, theirs = densities(case)
    entrant = lambda density: Entrant(density, case.latents, case.data)
    return race(name, entrant(ours), {Peer("NumPyro", theirs): entrant(theirs)})


CASES = {"_".join(re.findall(r"\w+", name)): functools.partial(measure, name) for name in MODELS}
