"""Quadrature and Laplace's method, against the same methods written by hand for one model each."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

import ppl
from benchmarks.rows import Entrant, Peer, Row, race, simulated

TITLE = "Numerical integrals"
ROWS_IN_GROUP = 100


def _rows(work, sampler, method, peer, arguments_for, size):
    derived = lambda p, y, *data: ppl.log_prob(sampler, integrate=method)(y, p, *data)
    arguments = arguments_for(size)
    ours, tenth = Entrant(derived, *arguments), Entrant(derived, *arguments_for(size // 10))
    memory = (entrant.compiled.memory_analysis().temp_size_in_bytes for entrant in (ours, tenth))
    return [
        *race(work, ours, {peer: Entrant(peer.log_density, *arguments)}),
        Row(f"{work}: temporary memory", "a tenth of the data", *memory, "B"),
    ]


def logistic_sampler(key, p, x, group):
    first, second = random.split(key)
    effects = p["spread"] * random.normal(first, (len(group) // ROWS_IN_GROUP,))
    return random.bernoulli(second, jax.nn.sigmoid(x @ p["beta"] + effects[group]))


def logistic_by_hand(p, y, x, group):
    """Five of Newton's steps in every group, and then 15 Gauss-Hermite nodes. It does not check its error."""
    count, sign = len(group) // ROWS_IN_GROUP, jnp.where(y, 1.0, -1.0)
    fixed, spread = x @ p["beta"], p["spread"]
    by_group = lambda terms: jax.ops.segment_sum(terms, group, count)

    def newton(_, state):
        offset, scale = lax.stop_gradient((fixed, spread))
        chance = jax.nn.sigmoid(offset + scale * state[0][group])
        sums = by_group(jnp.stack([y - chance, chance * (1 - chance)], 1))
        curvature = 1 + scale**2 * sums[:, 1]
        return state[0] + (scale * sums[:, 0] - state[0]) / curvature, curvature

    mode, curvature = lax.fori_loop(0, 5, newton, (jnp.zeros(count), jnp.ones(count)))
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    z = mode[:, None] + lax.rsqrt(curvature)[:, None] * nodes
    terms = by_group(jax.nn.log_sigmoid(sign[:, None] * (fixed[:, None] + (spread * z)[group])))
    logs = terms + (nodes**2 - z**2) / 2 + np.log(weights / np.sqrt(2 * np.pi))
    return (jax.nn.logsumexp(logs, 1) - jnp.log(curvature) / 2).sum()


def logistic():
    def arguments_for(rows):
        rng, p = np.random.default_rng(0), {"beta": np.array([0.3, -0.5, 0.8]), "spread": 0.7}
        return simulated(
            logistic_sampler, p, rng.normal(size=(rows, 3)), rng.integers(0, rows // ROWS_IN_GROUP, rows)
        )

    peer = Peer("hand-written adaptive Gauss-Hermite", logistic_by_hand)
    return _rows(
        "logistic, 1e6 rows in 1e4 groups", logistic_sampler, "quadrature", peer, arguments_for, 10**6
    )


def volatility_sampler(key, p, times):
    shocks, noise = (random.normal(own, times.shape) for own in random.split(key))
    states = lax.scan(lambda h, shock: (p["phi"] * h + p["sigma"] * shock,) * 2, 0.0, shocks)[1]
    return jnp.exp((p["mu"] + states) / 2) * noise


def volatility_by_hand(p, y, times):
    """Newton's method on the states, with LAPACK's tridiagonal solver. One more step carries the gradient."""

    def expansion(p, h):
        pull, link = y**2 * jnp.exp(-p["mu"] - h) / 2, jnp.full_like(h, -p["phi"] / p["sigma"] ** 2)
        shocks = (h - p["phi"] * jnp.pad(h[:-1], (1, 0))) / p["sigma"]
        value = -(pull + (p["mu"] + h + shocks**2) / 2 + jnp.log(p["sigma"])).sum()
        gradient = pull - 0.5 - (shocks - p["phi"] * jnp.pad(shocks[1:], (0, 1))) / p["sigma"]
        diagonal = pull + (1 + p["phi"] ** 2 * (jnp.arange(len(h)) < len(h) - 1)) / p["sigma"] ** 2
        return value, gradient, (link.at[0].set(0), diagonal, link.at[-1].set(0))

    def advance(p, h):
        _, gradient, bands = expansion(p, h)
        solve = lambda _, b: lax.linalg.tridiagonal_solve(*lax.stop_gradient(bands), b[:, None])[:, 0]
        below, middle, above = lax.stop_gradient(bands)
        product = lambda v: below * jnp.roll(v, 1) + middle * v + above * jnp.roll(v, -1)
        step = lax.custom_linear_solve(product, gradient, solve, symmetric=True)
        return h + step, step @ gradient

    fixed = lax.stop_gradient(p)
    mode = lax.while_loop(
        lambda state: state[1] > 1e-4, lambda state: advance(fixed, state[0]), (0 * y, 1.0)
    )[0]
    value, _, (below, middle, _) = expansion(p, advance(p, mode)[0])
    pivots = lax.scan(lambda last, now: (now[0] - now[1] / last,) * 2, 1.0, (middle, below**2))[1]
    return value - (jnp.log(pivots).sum() + len(y) * np.log(2 * np.pi)) / 2


def volatility():
    p = {"mu": -1.0, "phi": 0.95, "sigma": 0.25}
    arguments_for = lambda steps: simulated(volatility_sampler, p, np.arange(steps))
    peer = Peer("hand-written Laplace", volatility_by_hand)
    return _rows(
        "stochastic volatility, 1e5 steps", volatility_sampler, "laplace", peer, arguments_for, 10**5
    )


CASES = {"logistic": logistic, "volatility": volatility}
