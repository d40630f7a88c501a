"""The densities of the catalogue that were profiled."""

from benchmarks.catalogue.groups import cases

TITLE = "Densities: tuned"
CASES = cases(are_tuned=True)
