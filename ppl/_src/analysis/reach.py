"""Which elements of a result can be computed from some elements of the operands."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.staging.graph import Graph
from ppl._src.staging.primitives import CUMULATIVE, ELEMENTWISE, is_key


def reach(equation: JaxprEqn, layout: Layout | None, known: Sequence[Mask]) -> Mask:
    """For one equation. Most primitives need all of their operands."""
    if all(mask is ALL for mask in known):
        return ALL
    name = equation.primitive.name
    if layout is not None:
        steering = [mask for i, mask in enumerate(known) if i not in layout.operands]
        if any(mask is not ALL for mask in steering) or is_key(equation.outvars[0].aval):
            return NONE
        return layout.reach([known[i] for i in layout.operands])
    if name in ELEMENTWISE:
        return masks.both(*known)
    if name in CUMULATIVE and known[0] is not NONE:
        axis = equation.params["axis"]
        in_order = functools.partial(np.flip, axis=axis) if equation.params["reverse"] else np.asarray
        return masks.tidy(in_order(np.logical_and.accumulate(in_order(known[0]), axis)))
    return NONE


def reached(equations: Iterable[JaxprEqn], graph: Graph, known: dict[Var, Mask]) -> dict[Var, Mask]:
    """For several equations. A variable that is not in `known`, or in the result, is wholly known."""
    known = dict(known)
    for equation in equations:
        if not known.keys().isdisjoint(equation.invars):
            mask = reach(
                equation, layout_of(equation, graph), [known.get(var, ALL) for var in equation.invars]
            )
            known.update(dict.fromkeys(equation.outvars, mask))
    return known
