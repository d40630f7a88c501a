"""Posteriors, fits and forecasts from a simulator. Needs the `infer` extra."""

import ppl._api  # noqa: F401  (registers every rule and law)
from ppl._src.inference.fit import fit
from ppl._src.inference.fitted import Fit
from ppl._src.inference.nuts import LogDensity, log_density, nuts
from ppl._src.inference.predictive import predictive
from ppl._src.inference.running import InferenceWarning
from ppl._src.inference.vi import Approximation, vi

__all__ = [
    "Approximation",
    "Fit",
    "InferenceWarning",
    "LogDensity",
    "fit",
    "log_density",
    "nuts",
    "predictive",
    "vi",
]
