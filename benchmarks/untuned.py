"""The half of the catalogue that was never profiled."""

from benchmarks.catalogue.halves import half

TITLE = "Densities: the untuned half"
CASES = half(1)
