"""Values of a hidden label at which a map has no inverse, so that the sum over them would be NaN."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.model import Model, is_computed
from ppl._src.errors import Refusal
from ppl._src.ir.graph import evaluate
from ppl._src.ir.markers import draw_p
from ppl._src.ir.source import location_of
from ppl._src.laws.law import ODD_FRACTION

_TRIED = 8  # of a label's values, from the least


def settled_by(model: Model, labels: Mapping[Var, float], targets: Iterable[Var]) -> dict[Var, Any]:
    """What follows from the labels. A factor or a case that is not known counts as some odd number."""
    graph, values = model.graph, {v: np.full(v.aval.shape, x, v.aval.dtype) for v, x in labels.items()}
    is_known = lambda var: var in values or graph.is_static(var)

    def value(var: Var) -> Any:
        if is_known(var):
            return values[var] if var in values else graph.static(var)
        return np.full(var.aval.shape, 1 + ODD_FRACTION).astype(var.aval.dtype)

    for step in graph.ancestry(targets, labels):
        needed = {"mul": (), "div": (), "select_n": step.invars[:1]}.get(step.primitive.name, step.invars)
        if step.primitive is not draw_p and values.keys() & step.invars and all(map(is_known, needed)):
            values |= zip(step.outvars, map(np.asarray, evaluate(step, list(map(value, step.invars)))))
    return values


def _loses(step: JaxprEqn, var: Var, value: np.ndarray) -> bool:
    if step.primitive.name != "dot_general":
        return not value.all()
    summed, batch = (axes[step.invars.index(var)] for axes in step.params["dimension_numbers"])
    free = [axis for axis in range(value.ndim) if axis not in (*summed, *batch)]
    sizes = [int(np.prod([value.shape[axis] for axis in axes])) for axes in (batch, free, summed)]
    matrices = value.transpose(*batch, *free, *summed).reshape(sizes).astype(float)
    return bool((np.linalg.slogdet(matrices).sign == 0).any()) if sizes[1] == sizes[2] else False


def singular_step(
    model: Model, labels: Sequence[Var], inverted: Container[Var], is_recovered: Callable[[Var], bool]
) -> Refusal | None:
    """Why some value of the hidden labels would leave no way back, if one would.

    `inverted` holds the results of the steps that inversion went back through.
    """
    labelled, factors = model.downstream(labels, is_computed), []
    for step in (step for step in model.equations if step.outvars[:1] and step.outvars[0] in inverted):
        if step.primitive.name == "gather" and step.invars[1] in labelled:
            return singular_by_label(step)
        if step.primitive.name in ("mul", "div", "pow", "dot_general"):
            factors += [(step, var) for var in step.invars if var in labelled and not is_recovered(var)]
    spans = {label: model.ranges[label] for label in labels}
    for offset in range(int(min(_TRIED, 1 + max(s.high - s.low for s in spans.values()))) if factors else 0):
        at = {label: min(span.low + offset, span.high) for label, span in spans.items()}
        values = settled_by(model, at, [var for _, var in factors])
        for step, var in factors:
            if var in values and _loses(step, var, values[var]):
                return singular_by_label(step)
    return None


def singular_by_label(step: JaxprEqn) -> Refusal:
    return Refusal(
        f"for some values of a hidden label, `{step.primitive.name}` loses the draws that it reads",
        location_of(step),
        remedy="Return the label too; or let it set a law's parameters, as in `poisson(key, flag * rate)`.",
    )
