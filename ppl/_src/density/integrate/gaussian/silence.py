"""Labels that switch off so much of the noise that too little is left, as in a sum of no terms."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import numpy as np
from jax.extend.core import Var

from ppl._src.density.integrate.gaussian.regions import AffineRegion
from ppl._src.density.model import Model
from ppl._src.density.singular import settled_by
from ppl._src.ir.markers import draw_p


def may_be_silenced(model: Model, region: AffineRegion, known: Container[Var] = ()) -> bool:
    """Whether fewer draws than observations are left, with the labels all at their least or their greatest.

    The `known` draws do not count as labels.
    """
    drawn = (e.outvars[0] for e in model.graph.ancestry(region.coefficients) if e.primitive is draw_p)
    labels = [var for var in drawn if model.ranges[var].is_integer and var not in known]
    needed = sum(var.aval.size for var in region.observed)
    for side in (0, 1) if labels and not region.recurrences else ():
        ends = {var: model.ranges[var][side] for var in labels if math.isfinite(model.ranges[var][side])}
        if (
            _draws_left(region, settled_by(model, ends, region.coefficients))
            < needed
            <= _draws_left(region, {})
        ):
            return True
    return False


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
