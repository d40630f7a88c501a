"""The half of the catalogue that was profiled."""

from benchmarks.catalogue.halves import half

TITLE = "Densities: the tuned half"
CASES = half(0)
