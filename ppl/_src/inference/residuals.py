"""Quantile residuals by simulation: where each observation falls among the model's own draws of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl._src.inference.estimates import labels_of
from ppl._src.inference.extra import optional
from ppl._src.inference.observations import missing

_BINS = 10


def residual_table(
    rng: np.random.Generator, observed: Mapping[str, np.ndarray], draws: Mapping[str, np.ndarray]
) -> Any:
    """An observation's rank among its draws, with ties broken at random, is uniform if the model is right."""
    pandas, frames = optional("pandas"), []
    for name, value in observed.items():
        simulated = draws[name].reshape(-1, value.size)
        own = np.where(missing(value), 0, value).ravel().astype(simulated.dtype)
        rank = (simulated < own).sum(0) + rng.uniform(size=own.size) * ((simulated == own).sum(0) + 1)
        is_unknown = missing(value).ravel() | missing(simulated).any(0)
        columns = {
            "observed": value.ravel().astype(float),
            "fitted": np.where(is_unknown, np.nan, simulated.mean(0, dtype=float)),
        }
        residual = np.where(is_unknown, np.nan, rank / (len(simulated) + 1))
        frames.append(pandas.DataFrame(columns | {"residual": residual}, labels_of(value, name)))
    return pandas.concat(frames)


def residual_plot(table: Any) -> Any:
    """The residuals against the uniform's quantiles, and against the rank of the fitted values."""
    table = table.dropna()
    figure, (left, right) = optional("matplotlib.pyplot").subplots(
        1, 2, figsize=(9, 3.6), layout="constrained"
    )
    residuals, ranks = table["residual"].to_numpy(), table["fitted"].rank(pct=True).to_numpy()
    left.plot([0, 1], [0, 1], color="grey", linewidth=1)
    left.plot((np.arange(len(table)) + 0.5) / len(table), np.sort(residuals), ".", markersize=4)
    left.set(xlabel="uniform quantile", ylabel="quantile residual", title="Distribution")
    right.plot(ranks, residuals, ".", markersize=4, alpha=min(1, 20 / len(table) ** 0.5))
    bins = np.array_split(np.argsort(ranks), np.clip(len(table) // 20, 1, _BINS))
    for level in (0.25, 0.5, 0.75):
        right.axhline(level, color="grey", linewidth=1, linestyle="--")
        right.plot(
            [ranks[own].mean() for own in bins], [np.quantile(residuals[own], level) for own in bins], "k-"
        )
    right.set(xlabel="rank of the fitted value", ylim=(-0.03, 1.03), title="Quartiles across the fit")
    return figure
