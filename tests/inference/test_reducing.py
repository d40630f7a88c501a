"""The sampler's log density, once the data are reduced, against SciPy and against the plain one's slope."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from scipy import stats

from ppl._src.inference.covariates import applied
from ppl._src.inference.looped import Looped
from ppl._src.inference.target import simulator_of, target_of
from ppl._src.ir.matching import vocabulary

ROWS = 2000
RNG = np.random.default_rng(0)
X, GROUP, SPREADS = RNG.normal(size=(ROWS, 3)) + 30, RNG.integers(12, size=ROWS), RNG.uniform(1, 2, ROWS)
Y = X @ [1.0, -0.5, -0.5] + RNG.normal(size=ROWS)

# The mean for some coefficients, each row's scale, and what is done to the result.
MODELS = {
    "plain": (lambda b: b[3] + X.copy() @ b[:3], 1.0, None),
    "groups": (lambda b: b[GROUP.copy()] + b[0] * b[1] * X[:, 0], 1.0, None),
    "weighted": (lambda b: X.copy() @ b[:3] / 2 - 1, SPREADS, None),
    "log-normal": (lambda b: X.copy() @ b[:3], 1.0, jnp.exp),
}


def looped(mean, spreads, last, y):
    spreads = np.copy(spreads)  # JAX remembers an array's dtype from one precision to the next

    def model(key):
        keys = random.split(key, 3)
        sigma, b = random.exponential(keys[0]), random.normal(keys[1], (12,))
        value = mean(b) + sigma * spreads * random.normal(keys[2], (ROWS,))
        return {"sigma": sigma, "b": b, "y": last(value) if last else value}

    given = applied(model, (), {"y": y}, "nuts")
    return Looped(target_of(given, simulator_of(given), {"y": y}))


def largest_array(program):
    return max(var.aval.size for step in program.equations for var in (*step.invars, *step.outvars))


@pytest.mark.parametrize("is_wide", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_step_reads_no_row(name, is_wide):
    mean, spreads, last = MODELS[name]
    y = np.where(np.arange(ROWS) % 7 == 3, np.nan, Y) if name == "weighted" else Y
    position = np.r_[0.1, 1.0, -0.5, -0.5, np.linspace(-0.3, 0.3, 9)]
    terms = stats.norm.logpdf(y, mean(position[1:]), np.exp(0.1) * spreads) - (y if last else 0)
    expected = np.nansum(terms) + stats.norm.logpdf(position[1:]).sum() + 0.1 - np.exp(0.1)
    with jax.enable_x64(is_wide):
        found = looped(mean, spreads, last, np.exp(y) if last else y)
        position = position.astype(found.target.dtype)
        value, gradient = jax.jit(found.value_and_gradient)(position)
        slope = jax.jit(jax.grad(found.target.log_density))(position)
    assert largest_array(found.program) < ROWS / 2
    assert value == pytest.approx(expected, rel=1e-12 if is_wide else 2e-6)
    assert np.linalg.norm(gradient - slope) < (1e-10 if is_wide else 1e-3) * np.linalg.norm(slope)


def test_a_mean_that_is_not_linear_keeps_its_rows():
    found = looped(lambda b: jnp.tanh(X @ b[:3]), 1.0, None, Y)
    position = np.full(13, 0.01)
    expected = float(jax.jit(found.target.log_density)(position))
    assert jax.jit(found.value_and_gradient)(position)[0] == pytest.approx(expected, rel=1e-13)
    assert largest_array(found.program) >= ROWS


def test_a_value_that_no_row_reads_may_be_nan():
    found = looped(lambda b: jnp.sqrt(b)[GROUP % 11], 1.0, None, Y)
    position = np.r_[np.ones(12), -1.0]
    expected = stats.norm.logpdf(Y, 1, np.e).sum() + 12 * stats.norm.logpdf(1) + 1 - np.e
    assert jax.jit(found.value_and_gradient)(position)[0] == pytest.approx(expected, rel=1e-12)
    assert largest_array(found.program) < ROWS / 2


def test_an_impossible_observation_stays_impossible():
    found = looped(*MODELS["log-normal"], np.r_[-1.0, np.exp(Y[1:])])
    assert jax.jit(found.value_and_gradient)(np.zeros(13))[0] == -np.inf


def test_the_factorials_of_counts_are_worked_out_once():
    counts = RNG.poisson(20, ROWS)

    def model(key):
        first, second = random.split(key)
        b = random.normal(first, (3,))
        return {"b": b, "y": random.poisson(second, jnp.exp(X @ b))}

    given = applied(model, (), {"y": counts}, "nuts")
    program, b = (
        Looped(target_of(given, simulator_of(given), {"y": counts})).program,
        np.full(3, 0.03),
    )
    assert not {"log", "quick_log", "lgamma"} & vocabulary(program.equations)
    expected = stats.poisson.logpmf(counts, np.exp(X @ b)).sum() + stats.norm.logpdf(b).sum()
    assert jax.jit(program.__call__)(b)[0] == pytest.approx(expected, rel=1e-12)
