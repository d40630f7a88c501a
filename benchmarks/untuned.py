"""The densities of the catalogue that were held out."""

from benchmarks.catalogue.groups import cases

TITLE = "Densities: untuned"
CASES = cases(are_tuned=False)
