"""The tails' derivatives and edges. Their values are in the sweep of tests/test_accuracy.py."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import random

from benchmarks.accuracy.laws import CASES
from ppl._src.analysis.ranges import REALS, Interval
from ppl._src.ir.markers import draw_p
from ppl._src.ir.stage import program_of
from ppl._src.laws import continuous, discrete
from tests.inversion.oracles import assert_close, run

INF = np.inf
# Each branch of the two incomplete ratios: the series, and the quadrature on either side of the mode.
ROWS = {
    "gamma": [(0.3, 0.02), (1e-20, 3), (2, 6), (900, 2.5), (1e4, 1e4)],
    "beta": [(0.1, 0.03, 2), (0.97, 4, 0.5), (0.2, 12, 30), (0.9, 300, 900)],
}


@pytest.mark.parametrize(
    ("name", "output", "order"), [("gamma", 0, 2), ("beta", 0, 2), ("gamma", 2, 2), ("beta", 2, 1)]
)
def test_derivatives_of_the_density_and_the_upper_tail(name, output, order):
    """Along a direction in which every argument moves at a pace of its own."""
    rows, law = np.array(ROWS[name]), getattr(continuous, name.upper())
    paces = 1 / np.arange(1, rows.shape[1] + 1)

    def along(t, row):
        moved = row * (1 + t * paces)
        return law.log_tails.upper(*moved) if output else sum(law.log_density(*moved))

    def derivatives(row):
        if order == 1:
            return (jax.grad(along)(0.0, row),)
        return jax.jvp(lambda t: jax.grad(along)(t, row), (0.0,), (1.0,))

    with mp.workdps(60):
        for row, found in zip(rows, np.transpose(run(jax.vmap(derivatives), rows))):
            exact = lambda t, row=row: CASES[name].exact(
                *(v * (1 + t * p) for v, p in zip(row.tolist(), paces.tolist()))
            )[output]
            expected = [float(mp.diff(exact, 0, n + 1, h=mp.mpf("1e-12"))) for n in range(order)]
            np.testing.assert_allclose(found, expected, 1e-10)


# law: (parameters, a point with no mass at or below it, a point with none above)
EDGES = {
    continuous.NORMAL: ((), -INF, INF),
    continuous.CAUCHY: ((), -INF, INF),
    continuous.GUMBEL: ((), -800, INF),
    continuous.EXPONENTIAL: ((), 0, INF),
    continuous.UNIFORM: ((-1, 2), -1, 2),
    continuous.TRIANGULAR: ((0, 0, 2), 0, 2),
    continuous.LOG_GAMMA: ((0.5,), -INF, 800),
    discrete.BERNOULLI: ((0.3,), -0.5, 1),
    discrete.GEOMETRIC: ((1,), 0.5, 1),
}


@pytest.mark.parametrize("law", EDGES, ids=lambda law: law.name)
def test_ends_and_nan_with_no_nan_in_a_gradient(law):
    parameters, below, above = EDGES[law]
    x = np.float32([-INF, below - 1, below, above, above + 1, INF, np.nan])

    def evaluated(x, p):
        both, pull_back = jax.vjp(
            lambda x, p: jnp.stack([law.log_tails.lower(x, *p), law.log_tails.upper(x, *p)]), x, p
        )
        return both, pull_back(jnp.ones_like(both))

    both, (by_x, by_p) = run(jax.vmap(evaluated, (0, None)), x, np.float32(parameters))
    assert both.dtype == np.float32
    assert_close(both, np.array([[-INF, 0]] * 3 + [[0, -INF]] * 3 + [[np.nan] * 2]))
    assert not np.isnan(by_x[:-1]).any() and not np.isnan(by_p[:-1]).any()


def test_slopes_where_a_log_of_the_argument_would_lose_them():
    at_centre = lambda x: continuous.STUDENT.log_tails.lower(x, 1.0)
    with_no_rate = lambda rate: discrete.POISSON.log_tails.lower(jnp.zeros(()), rate)
    slopes = run(lambda zero: [jax.jvp(f, (zero,), (zero + 1,))[1] for f in (at_centre, with_no_rate)], 0.0)
    assert_close(slopes, [2 / np.pi, -1.0])


@pytest.mark.parametrize("name", ["NORMAL", "CAUCHY", "LAPLACE", "LOGISTIC", "GUMBEL"])
def test_inverses_hold_in_both_far_tails(name):
    log_tails, x = (
        getattr(continuous, name).log_tails,
        np.array([-INF, -600, -11, -0.7, 0.3, 2, 40, 1e16, INF]),
    )
    back = run(lambda x: log_tails.inverse(log_tails.lower(x), log_tails.upper(x)), x)
    np.testing.assert_allclose(back, x, 1e-13)


WEIGHTS = np.array([0.5, 0, 0.2, 0.3])
# name: (program, its last label)
LABELS = {
    "categorical": (lambda k: random.categorical(k, np.zeros((5, 2)), 0), 4),
    "categorical without replacement": (lambda k: random.categorical(k, WEIGHTS, replace=False), 3),
    "choice": (lambda k: random.choice(k, 4, p=WEIGHTS), 3),
}


def law_of(f):
    program, _ = program_of(f, jax.typeof(random.key(0)))
    return next(e for e in program.equations if e.primitive is draw_p).params["mark"].meaning


@pytest.mark.parametrize("name", LABELS)
def test_labels_have_tight_bounds(name):
    f, last = LABELS[name]
    assert law_of(f).bounds(REALS) == Interval(0, last, True)


def test_cdfs_of_items_that_repeat_and_are_out_of_order():
    items, x = np.array([2.5, 9, -1, 2.5]), np.array([-2, -1, 0, 2.5, 9, np.nan])
    log_tails = law_of(lambda k: random.choice(k, items, p=WEIGHTS)).log_tails
    found = run(lambda x: jnp.exp(log_tails.lower(x, jnp.array(items), jnp.array(WEIGHTS))), x)
    assert_close(found, np.array([0, 0.2, 0.2, 1, 1, np.nan]))
