"""A hundred programs from applied fields, which a model wrote without sight of what the library accepts."""

import importlib
from pathlib import Path

import pytest

import ppl
from tests.textbook.case import cases_of, check

CASES = {
    name: case
    for path in sorted((Path(__file__).parent / "fields").glob("*.py"))
    for name, case in cases_of(importlib.import_module(f"tests.textbook.fields.{path.stem}")).items()
}
REFUSED = {
    "n_mixture_point_counts",
    "petersen_mark_and_recapture",
    "line_transect_first_sighting",
    "correlated_random_walk_of_an_elk",
    "neutral_community_species_labels",
    "onset_after_a_three_day_visit",
    "freund_load_sharing_pair",
    "motor_and_home_claims_with_storms",
    "coxian_service_with_rework",
    "merton_jump_diffusion_returns",
    "buffon_needle_crossings",
    "wait_of_the_first_to_arrive",
    "dart_thrown_until_it_hits_the_board",
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSED))
def test_is_right(name, float32):
    check(CASES[name])


@pytest.mark.sweep
@pytest.mark.parametrize("name", sorted(REFUSED))
def test_is_refused(name):
    with pytest.raises(ppl.NoDensityError):
        check(CASES[name])
