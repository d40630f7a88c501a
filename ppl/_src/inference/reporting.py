"""Makes a `Fit` of an optimum, with what it has to warn of."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ppl._src.inference.estimates import Estimates, shaped_like
from ppl._src.inference.fitted import Fit, Report, Study, fit_of
from ppl._src.inference.likelihood import Likelihood
from ppl._src.inference.optimise import Descent, skipped_steps
from ppl._src.inference.optimum import CLOSE, Optimum
from ppl._src.inference.starting import FLOAT64_ADVICE
from ppl._src.inference.tables import layouts_of

_NAMED = 4  # parameters in a warning


def reported_by_batches(
    descent: Descent, labels: Sequence[str], likelihood: Likelihood, args: Sequence[Any]
) -> Fit:
    params, losses = descent
    notes = skipped_steps(losses, "Try a lower learning rate, or a model whose support is fixed.")
    unknown = np.ones((len(labels), 1))
    estimates, rows = Estimates(params, labels, 0 * unknown, unknown, unknown), np.arange(len(labels))
    facts = False, True, len(labels), 0, likelihood.observed, layouts_of(args)
    fields = params, None, -float(np.nanmean(losses[-1 - len(losses) // 20 :])), losses
    return fit_of(fields, Report(estimates, rows, None, likelihood.method, notes, *facts), None)


def at_optimum(optimum: Optimum) -> Estimates:
    if optimum.factor is None:
        unknown = np.ones((optimum.position.size, 1))
        return Estimates.of_position(optimum.position, 0 * unknown, unknown)
    return Estimates.of_position(
        optimum.position, optimum.factor, np.hstack([optimum.boundary, optimum.flat])
    )


def _notes(study: Study, estimates: Estimates, rows: np.ndarray) -> list[str]:
    optimum, notes = study.optimum, []
    advice = f" {FLOAT64_ADVICE}" if study.objective.loss.dtype == np.float32 else ""

    def moved_by(columns: slice) -> str:
        own = dataclasses.replace(
            estimates, loose=estimates.loose[:, columns], reach=estimates.reach[:, columns]
        )
        labels = [estimates.labels[row] for row in rows[own.is_loose[rows]]] or ["a parameter"]
        return ", ".join(labels[:_NAMED]) + (
            f" and {len(labels) - _NAMED} more" if len(labels) > _NAMED else ""
        )

    if not optimum.has_converged:
        where = (
            "at a saddle"
            if optimum.distance <= CLOSE
            else f"{optimum.distance:.2g} standard errors from an optimum"
        )
        notes.append(
            f"The fit did not converge: it stopped {where}. Try more `num_steps`, or another start.{advice}"
        )
    if count := optimum.boundary.shape[1]:
        notes.append(
            f"The optimum lies on a boundary of the support, so there is no standard error for"
            f" {moved_by(slice(count))}."
        )
    if optimum.flat.size:
        notes.append(
            "The Hessian is not positive definite at the end, so there is no standard error for"
            f" {moved_by(slice(count, None))}. That may be unidentified: try a prior, or another"
            f" start.{advice}"
        )
    return notes


def reported(
    study: Study,
    losses: Any,
    estimates: Estimates,
    rows: np.ndarray,
    notes: Sequence[str] = (),
    restricted: int = 0,
    **facts: Any,
) -> Fit:
    optimum = study.optimum
    size = optimum.position.size - optimum.flat.shape[1] + restricted
    notes = [*_notes(study, estimates, rows), *notes]
    report = Report(
        estimates,
        rows,
        None if optimum.factor is None else optimum.has_converged,
        notes=notes,
        size=size,
        restricted=restricted,
        **facts,
    )
    errors = (
        None if optimum.factor is None else jax.device_put(shaped_like(estimates.values, estimates.errors))
    )
    return fit_of((estimates.values, errors, -optimum.value, np.asarray(losses)), report, study)
