"""The sweep against mpmath covers every rule and law, and a thin sample of it still holds."""

import json

import mpmath as mp
import numpy as np
import pytest
from jax.scipy.stats import poisson

from benchmarks.accuracy import laws, rules, sweep
from benchmarks.accuracy.cases import CASES
from ppl._src.laws.samplers import SAMPLERS

LIMIT = 80  # a log tail next to zero is an exponential, so it inherits the absolute error of the other tail


def test_every_rule_and_law_has_a_recorded_row_within_the_limit():
    assert set(rules.CASES) == set(rules.FORMULAS) - rules.ON_INTEGERS
    samplers = {name.split(".")[-1] for name in SAMPLERS}
    assert samplers - set(laws.CASES) == {"standard_gamma", "bits", "permutation"}  # an alias, and constants
    record = json.loads(sweep.RECORD.read_text())
    assert {name: tuple(row) for name, row in record.items()} == {n: c.outputs for n, c in CASES.items()}
    assert [name for name, row in record.items() if np.max(list(row.values())) > LIMIT] == []


@pytest.mark.parametrize("name", [name for name in CASES if name not in rules.CASES] + list(rules.CASES)[::4])
def test_a_sample_of_the_sweep(name):
    """In float32, which cancels first. tests/inversion/test_formulas.py tries every rule in both types."""
    rows, errors = sweep.errors(CASES[name], "float32", sample=4)
    assert errors.max() <= LIMIT, rows[errors.max(1).argmax()]


def test_the_sweep_notices_cancellation():
    exact = lambda x, rate: (x * mp.log(rate) - rate - mp.loggamma(x + 1),)
    plain = sweep.Case(("density",), lambda *a: (poisson.logpmf(*a),), exact, lambda _: [(1e6, 1e6)], (0,))
    assert sweep.errors(plain, "float32")[1].max() > 100 * LIMIT
