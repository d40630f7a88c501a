"""Labels that switch off so much of the noise that too little is left, as in a sum of no terms."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from ppl._src.density.integrate.gaussian.regions import AffineRegion
from ppl._src.density.model import Model
from ppl._src.ir.markers import draw_p
from ppl._src.ir.program import bind


def may_be_silenced(model: Model, region: AffineRegion, known: Container[Var] = ()) -> bool:
    """Whether fewer draws than observations are left, with the labels all at their least or their greatest.

    The `known` draws do not count as labels.
    """
    drawn = (e.outvars[0] for e in model.graph.ancestry(region.coefficients) if e.primitive is draw_p)
    labels = [var for var in drawn if model.ranges[var].is_integer and var not in known]
    needed = sum(var.aval.size for var in region.observed)
    for side in (0, 1) if labels and not region.recurrences else ():
        ends = {var: model.ranges[var][side] for var in labels if math.isfinite(model.ranges[var][side])}
        if _draws_left(region, _values(model, region, ends)) < needed <= _draws_left(region, {}):
            return True
    return False


def _values(model: Model, region: AffineRegion, labels: dict[Var, float]) -> dict[Var, Any]:
    """Those that the labels settle."""
    graph, values = model.graph, {v: np.full(v.aval.shape, x, v.aval.dtype) for v, x in labels.items()}
    for step in graph.ancestry(region.coefficients, labels):
        settled = [values[var] for var in step.invars if var in values]
        if not settled or step.primitive is draw_p:
            continue
        if step.primitive.name == "mul" and not all(map(np.any, settled)):
            values[step.outvars[0]] = np.zeros(step.outvars[0].aval.shape, step.outvars[0].aval.dtype)
        elif all(var in values or graph.is_static(var) for var in step.invars):
            with jax.core.eval_context():
                results = bind(step, [values[v] if v in values else graph.static(v) for v in step.invars])
            values |= zip(step.outvars, map(np.asarray, results))
    return values


def _draws_left(region: AffineRegion, values: dict[Var, Any]) -> int:
    live = {var: {var} for var in region.sources}
    for step in region.equations:
        name, read = step.primitive.name, step.invars
        if name in ("mul", "dot_general") and not all(values[var].any() for var in read if var in values):
            read = []
        elif name == "select_n" and read[0] in values:
            read = [read[1 + int(case)] for case in np.unique(values[read[0]])]
        live |= dict.fromkeys(step.outvars, set().union(*(live.get(var, ()) for var in read)))
    return sum(var.aval.size for var in set().union(*(live.get(var, ()) for var in region.observed)))
