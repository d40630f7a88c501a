"""Samplers as people write them, against their textbook likelihoods."""

import importlib

import pytest

from tests.textbook.case import cases_of, check

KINDS = ("sums", "stopping", "races", "walks")
CASES = {
    name: case
    for kind in KINDS
    for name, case in cases_of(importlib.import_module(f"tests.textbook.{kind}")).items()
}


@pytest.mark.parametrize("name", CASES)
def test_in_float32(name, float32):
    check(CASES[name])


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_in_float64(name):
    check(CASES[name])
