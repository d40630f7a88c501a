"""Reads measures off a model, and puts draws from them back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.label import count_of
from ppl._src.density.measures.maps import Map
from ppl._src.density.measures.measure import Fixed, Measure
from ppl._src.density.measures.powers import specialised
from ppl._src.density.measures.pushforward import Pushforward, working_dtype
from ppl._src.density.model import Cone, Model, is_elementwise
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import COMPARISONS, is_float
from ppl._src.ir.rewriting import Offer
from ppl._src.ir.source import location_of
from ppl._src.laws.law import Law, law_of

_DECIDING = ("select_n", "and", "or", "eq", "ne", "min", "max", *COMPARISONS)
MAX_DEPTH = 6  # of derived laws within derived laws; each at least doubles the derived code


def _is_scalar(law: Law) -> bool:
    return not (law.event_rank or law.support.manifold or law.refusal)


def _truncates(model: Model, step: JaxprEqn) -> bool:
    """Whether the step casts fractions to integers. A `Map` would take it for a copy."""
    is_cast = step.primitive.name == "convert_element_type" and step.outvars[0].aval.dtype.kind in "iu"
    return is_cast and is_float(step.invars[0].aval) and not model.ranges[step.invars[0]].is_integer


def pushforward(model: Model, var: Var, cone: Cone, with_flag: bool = False) -> Pushforward | None:
    """The variable as a function of one draw in the cone. Of several, the likeliest to be its noise."""
    needed, behind = {var}, []
    for equation in reversed(cone):
        result = equation.outvars[0]
        is_link = is_elementwise(equation) or equation.primitive is draw_p
        if is_link and result in needed and result.aval.shape == var.aval.shape:
            behind.append(equation)
            needed.update(equation.invars if is_elementwise(equation) else ())
    draws = [e for e in behind if e.primitive is draw_p and e.invars[0] in model.varying]
    draws = [e for e in draws if _is_scalar(law_of(e)) and (with_flag or not law_of(e).holds_a_flag)]
    if not draws:
        return None
    draw = min(draws, key=lambda e: (law_of(e).discrete, np.isfinite(model.ranges[e.outvars[0]].high)))
    own, steps = set(draw.outvars), []
    for equation in reversed(behind):
        if equation.primitive is not draw_p and not own.isdisjoint(equation.invars):
            steps.append(equation)
            own.update(equation.outvars)
    if any(_truncates(model, step) for step in steps):
        return None
    leaves = [v for v in (*draw.invars[1:], *(v for step in steps for v in step.invars)) if v not in own]
    constants = {v: model.graph.static(v) for v in leaves if model.graph.is_static(v)}
    intervals = {v: model.ranges[v] for v in (*draw.outvars, *leaves) if v not in constants}
    stretch = Map(draw.outvars[0], steps, constants, intervals, working_dtype(draw, steps))
    measure = Pushforward(law_of(draw).name, var.aval, model.ranges[var], (), draw, stretch)
    return specialised(measure, model.graph, model.ranges)


def is_private(model: Model, var: Var, *readers: JaxprEqn) -> bool:
    """Whether the variable is an elementwise function of a draw that only these equations read."""
    return pushforward(model, var, model.cone(*readers)) is not None


def fixed(model: Model, var: Var) -> Fixed:
    return Fixed("a known value", var.aval, model.ranges[var], (), var)


def part_of(model: Model, var: Var, cone: Cone, shape: tuple[int, ...]) -> Measure:
    """A pushforward of that shape, or else the variable as a known value. So is what a label only decides."""
    noise = pushforward(model, var, cone) if var.aval.shape == shape else None
    is_label = noise and count_of(noise.map.intervals[noise.map.source]) < math.inf
    if noise is None or (is_label and any(step.primitive.name in _DECIDING for step in noise.map.steps)):
        return fixed(model, var)
    return noise


def if_sound(
    measure: Measure, cone: Cone, needs: Sequence[Measure], replace: Callable[[], Replacement]
) -> Offer:
    """The replacement, if the measure's parameters are free of its draws and all `needs` have a log CDF."""
    own = {var for draw in measure.draws for var in draw.outvars}
    for equation in cone:
        own.update(() if own.isdisjoint(equation.invars) else equation.outvars)
    if not own.isdisjoint(measure.parameters):
        return None
    refusal = next(filter(None, (part.obstacle for part in needs)), None)
    if any(law_of(draw).depth >= MAX_DEPTH for draw in measure.draws):
        reason = f"more than {MAX_DEPTH} steps that lose information are applied to one draw"
        refusal = Refusal(reason, cause=Cause.TOO_LARGE)
    if refusal is None:
        return replace()
    refusal.locations = list(dict.fromkeys(filter(None, [*refusal.locations, location_of(cone[-1])])))
    return refusal


def emitted(model: Model, builder: Builder, measure: Measure, where: Any, keys: Sequence[Var] = ()) -> Var:
    """A draw from the measure, by default with the keys of the draws that it takes the place of."""
    keys = keys or list(dict.fromkeys(draw.invars[0] for draw in measure.draws))
    return measure.emit(builder, model.graph, keys, where, model.outputs)


def as_draw(
    model: Model, equation: JaxprEqn, measure: Measure, cone: Cone, needs: Sequence[Measure] = ()
) -> Offer:
    """Makes the equation's output a draw from the measure, if that is sound."""
    builder, (result,) = Builder(), equation.outvars
    replace = lambda: model.define(builder, {result: emitted(model, builder, measure, equation.source_info)})
    return if_sound(measure, cone, needs, replace)
