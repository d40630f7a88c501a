"""The half of the catalogue that was held out from tuning."""

from benchmarks.catalogue.halves import half

TITLE = "Densities: the untuned half"
CASES = half(1)
