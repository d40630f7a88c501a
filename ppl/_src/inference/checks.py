"""Predictions of the fitted data themselves, laid out as ArviZ's predictive checks pair them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ppl._src.inference.observations import missing
from ppl._src.inference.results import Arrays, Axes, as_result, group_of, groups_of, uses_data_trees

_JITTER = 1e-9  # ArviZ refuses a log likelihood that is the same in every draw


def _with_gaps(terms: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """A term for each element. That of a missing one is zero, but for the jitter."""
    present = ~missing(observed)
    if present.all() or terms.shape[2:] != (present.sum(),):
        return terms
    full = _JITTER * np.random.default_rng(0).normal(size=(*terms.shape[:2], *observed.shape))
    full[:, :, present] = terms
    return full  # in float64, where the jitter survives `exp`


def checking(posterior: Any, predicted: Any, axes: Axes) -> Any:
    """The posterior's groups beside a dataset of predictions that have the shapes of its data."""
    observed, terms = group_of(posterior, "observed_data"), group_of(posterior, "log_likelihood")
    groups = groups_of(posterior)
    for name, value in observed.items():
        # ArviZ takes no flags, and no NaN among counts.
        if missing(value).any() and predicted[name].dtype.kind != "f":
            predicted[name] = predicted[name].astype(value.dtype)
        elif predicted[name].dtype == bool:
            predicted[name] = predicted[name].astype(np.int32)
    numbers: Arrays = {name: x.astype(np.int32) if x.dtype == bool else x for name, x in observed.items()}
    groups["observed_data"] = axes.dataset(numbers, sampled=False)
    if terms:
        full = {name: _with_gaps(own, observed[name]) for name, own in terms.items()}
        flat = [name for name, own in full.items() if own is terms[name] and missing(observed[name]).any()]
        old = groups["log_likelihood"]
        groups["log_likelihood"] = axes.dataset(full, flattened=flat).assign_coords(
            chain=old.chain, draw=old.draw
        )
    others = [name for name in predicted.data_vars if name not in observed]
    if not others or not uses_data_trees():
        return as_result(groups | {"posterior_predictive": predicted})
    from ppl._src.inference.trees import Predictions

    return Predictions.from_dict(
        groups | {"posterior_predictive": predicted[list(observed)], "predictions": predicted[others]}
    )
