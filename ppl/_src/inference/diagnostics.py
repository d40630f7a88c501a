"""What to tell the user about a run that went badly."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl._src.inference.chains import Settings
from ppl._src.inference.extra import optional
from ppl._src.inference.metric import MAX_DENSE
from ppl._src.inference.starting import FLOAT64_ADVICE
from ppl._src.ir.data import element

MAX_R_HAT = 1.01
MIN_ESS_PER_CHAIN = 100
MAX_CHECKED = 200  # elements of each variable, evenly spread, since each costs a millisecond or two


def _worst(posterior: Any) -> tuple[tuple[float, str], tuple[float, str]]:
    """The highest R-hat and the lowest bulk ESS, each with its element's name."""
    arviz, columns = optional("arviz"), {}
    for name, variable in posterior.data_vars.items():
        values, size = variable.values, int(np.prod(variable.shape[2:]))
        for flat in np.unique(np.linspace(0, size - 1, min(size, MAX_CHECKED)).astype(int)):
            index = np.unravel_index(flat, values.shape[2:])
            column = values[:, :, *index].astype(float)
            if np.ptp(column) > 1e-6 * np.abs(column).max():  # else it is a constant, up to rounding
                columns[element(name, index)] = column
    if not columns:
        return (1.0, ""), (np.inf, "")
    table = optional("xarray").Dataset(
        {"x": (["chain", "draw", "element"], np.stack([*columns.values()], -1))}
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        r_hat = arviz.rhat(table)["x"].values if table.sizes["chain"] > 1 else np.ones(len(columns))
        ess = arviz.ess(table)["x"].values
    return max(zip(np.nan_to_num(r_hat, nan=1), columns)), min(zip(np.nan_to_num(ess), columns))


def complaints(
    posterior: Any, stats: Mapping[str, np.ndarray], settings: Settings, size: int, gaps: np.ndarray
) -> list[str]:
    messages, (chains, draws) = [], stats["lp"].shape
    is_dense = size <= MAX_DENSE if settings.dense_mass is None else settings.dense_mass
    dense = "" if is_dense else " `dense_mass=True`,"
    if gaps.size:
        messages.append(
            f"In warmup, {gaps.size} of {chains} chains lay at least {gaps.min():.0f} below the best in log"
            " density, and restarted from it. The posterior may have a minor mode that the draws leave out."
            " To explore it, pass `init`: chains are then never moved."
        )
    if divergences := int(stats["diverging"].sum()):
        messages.append(
            f"{divergences} of {chains * draws} transitions diverged, so the draws may be biased. Try a"
            f" `target_accept` above {settings.target_accept}, tighter priors, or the other form of a"
            " hierarchy: `centre=[name]` where the data pin each group down, and `loc + scale * noise` where"
            " they do not."
        )
        if non_finite := int(stats["non_finite"].sum()):
            messages[-1] += f" In {non_finite} of them the log density was not finite."
            messages[-1] += f" {FLOAT64_ADVICE}" if stats["lp"].dtype == np.float32 else ""
    if (saturated := stats["reached_max_treedepth"].mean()) > 0.1:
        messages.append(
            f"{saturated:.0%} of the transitions reached the greatest tree depth, so sampling is slow."
            f" Try{dense} centring and scaling the covariates, or a higher `max_tree_depth`."
        )
    if draws < 4:  # too few for ArviZ
        return [*messages, f"{draws} draws a chain are too few to check. Raise `num_samples`."]
    (r_hat, name), (ess, slowest) = _worst(posterior)
    if r_hat > MAX_R_HAT:
        messages.append(
            f"R-hat is {r_hat:.3f} for {name}, above {MAX_R_HAT}: the chains disagree. Try a higher"
            " `num_warmup` and `num_samples`, and look for several modes with `az.plot_trace`."
        )
    if ess < MIN_ESS_PER_CHAIN * chains:
        messages.append(
            f"The effective sample size is {ess:.0f} for {slowest}, under {MIN_ESS_PER_CHAIN} a chain."
            f" Try a higher `num_samples`,{dense} or `centre` for a hierarchy with much data in each group."
        )
    return messages
