"""Samplers as people write them, against their textbook likelihoods."""

import runpy
from types import SimpleNamespace

import pytest

from tests.textbook.case import cases_of, check

KINDS = ("sums", "stopping", "races", "walks")


def loaded():
    """Each precision has a copy, since JAX remembers the dtype that it gave a NumPy constant."""
    modules = (SimpleNamespace(**runpy.run_module(f"tests.textbook.{kind}")) for kind in KINDS)
    return {name: case for module in modules for name, case in cases_of(module).items()}


CASES, IN_FLOAT32 = loaded(), loaded()


@pytest.mark.parametrize("name", CASES)
def test_in_float32(name, float32):
    check(IN_FLOAT32[name])


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_in_float64(name):
    check(CASES[name])
