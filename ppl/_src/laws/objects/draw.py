"""Binding a draw from an object, with a law that outlives the tracers in its parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.analysis.ranges import Interval
from ppl._src.errors import Refusal
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.source import location_of_caller
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.law import FromReals, Law, Support, nearest_integer
from ppl._src.laws.objects.classes import folding_if_needed
from ppl._src.laws.objects.description import KIND_REMEDY, Description, Function, SampleKind, Type
from ppl._src.laws.objects.operands import Operands


def bind_draw(name: str, key: Any, sample: Function, describe: Callable[[Type], Description]) -> Any:
    """`sample(key)`, which is one array. If it has no usable law, only an attempt to score it fails."""
    parameters = Operands()
    sampler, jaxpr = parameters.hoisted(lambda key: jnp.asarray(sample(key)), key)
    (x,) = (var.aval for var in jaxpr.outvars)
    try:
        with numpy_promotion():
            law = folding_if_needed(lambda: _law(name, describe(Type(x.shape, x.dtype)), x, parameters))
    except Exception as error:  # a library's `log_prob` may fail in any way
        reason, remedy = f"`{name}` cannot be scored ({type(error).__name__}: {error!s:.300})", ""
        if isinstance(error, Refusal):
            reason, remedy = error.reason, error.remedy
        law = _refusing(name, reason, remedy, location_of_caller())
    mark = Mark(name, lambda *operands: [sampler(*operands)], law, parameters.traces)
    return draw_p.bind(key, *parameters.arrays, mark=mark, in_axes=())[0]


def _refusing(name: str, reason: str, remedy: str, location: Any) -> Law:
    def refuse(*_: Any) -> Any:
        raise Refusal(reason, location, remedy=remedy)

    return Law(name, refuse, takes_floats=False)


def _law(name: str, description: Description, x: Any, parameters: Operands) -> Law:
    of_sample = lambda function: function and parameters.hoisted(function, x)[0]
    is_integer = description.snap is nearest_integer or not jnp.issubdtype(x.dtype, jnp.inexact)
    support = Support(
        outside=of_sample(description.outside),
        point=of_sample(lambda _: description.point()),
        bounds=_bounds(description, is_integer, parameters),
        snap=nearest_integer if is_integer else of_sample(description.snap),
        manifold=description.kind is SampleKind.OTHER,
        from_reals=description.from_reals and _from_reals(description.from_reals, x, parameters),
        remedy=KIND_REMEDY if description.is_unknown else "",
    )
    log_density = of_sample(description.log_density)
    log_tails = description.cumulative.as_tails(parameters.place_of) if description.cumulative else None
    links = description.cumulative.as_links(parameters.place_of) if description.cumulative else ()
    return Law(
        name,
        log_density,
        support,
        None,
        description.event_rank,
        links,
        takes_floats=False,
        log_tails=log_tails,
    )


def _bounds(description: Description, is_integer: bool, parameters: Operands) -> Function:
    """The bounds of the support, as a function of the parameters.

    An end that is an array becomes an operand, so that the range analysis of the program bounds it.
    """

    def bound(end: Any, side: int) -> Function:
        if isinstance(end, int | float | np.generic):
            return lambda p: float(end)
        place = parameters.place_of(lax.stop_gradient(jnp.asarray(end)))
        return lambda p: p[place][side]

    low, high = (bound(end, side) for side, end in enumerate(description.ends()))
    return lambda *p: Interval(low(p), high(p), is_integer)


def _from_reals(free: FromReals, x: Any, parameters: Operands) -> FromReals:
    u = Type(free.shape, x.dtype)
    forward, log_jacobian = (parameters.hoisted(f, u)[0] for f in (free.forward, free.log_jacobian))
    return FromReals(free.shape, forward, log_jacobian)
