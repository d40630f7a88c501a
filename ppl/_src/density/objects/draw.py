"""Binding a draw from an object, with a law that outlives the tracers in its parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.analysis.ranges import Interval
from ppl._src.density.law import FromReals, Law, Support, nearest_integer
from ppl._src.density.objects.classes import folding_if_needed
from ppl._src.density.objects.description import KIND_REMEDY, Description, Function, Kind, Type
from ppl._src.errors import Refusal
from ppl._src.inversion.api import numpy_promotion
from ppl._src.staging.markers import Mark, draw_p, hoist
from ppl._src.staging.source import location_of_caller


class _Parameters:
    """The arrays that a draw's functions close over. They become its operands.

    Concrete arrays do too: JAX's caches hold on to a law, which therefore holds no array.
    """

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._places: dict[int, int] = {}

    def place_of(self, array: Any) -> int:
        if id(array) not in self._places:
            self._places[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return self._places[id(array)]

    def hoisted(self, function: Function, *examples: Any) -> tuple[Function, Any]:
        """`function` as one of `(*arguments, *parameters)`, and its jaxpr."""
        traced, tracers = hoist(function, *examples)
        remaining = iter(tracers)
        places = [self.place_of(next(remaining) if value is None else value) for value in traced.constants]
        bare = dataclasses.replace(traced, constants=[None] * len(places), num_captured=len(places))
        count = len(examples)
        return lambda *args: bare(*(args[count + place] for place in places), *args[:count]), bare.jaxpr


def bind_draw(name: str, key: Any, sample: Function, describe: Callable[[Type], Description]) -> Any:
    """`sample(key)`, which is one array. If it has no usable law, only an attempt to score it fails."""
    parameters = _Parameters()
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
    mark = Mark(name, lambda *operands: [sampler(*operands)], law)
    return draw_p.bind(key, *parameters.arrays, mark=mark, in_axes=())[0]


def _refusing(name: str, reason: str, remedy: str, location: Any) -> Law:
    def refuse(*_: Any) -> Any:
        raise Refusal(reason, location, remedy=remedy)

    return Law(name, refuse, takes_floats=False)


def _law(name: str, description: Description, x: Any, parameters: _Parameters) -> Law:
    of_sample = lambda function: function and parameters.hoisted(function, x)[0]
    is_whole = description.snap is nearest_integer or not jnp.issubdtype(x.dtype, jnp.inexact)
    support = Support(
        outside=of_sample(description.outside),
        point=of_sample(lambda _: description.point()),
        bounds=_bounds(description, is_whole, parameters),
        snap=nearest_integer if is_whole else of_sample(description.snap),
        manifold=description.kind is Kind.OTHER,
        from_reals=description.from_reals and _from_reals(description.from_reals, x, parameters),
        remedy=KIND_REMEDY if description.is_unknown else "",
    )
    log_density = of_sample(description.log_density)
    return Law(name, log_density, support, event_rank=description.event_rank, takes_floats=False)


def _bounds(description: Description, is_whole: bool, parameters: _Parameters) -> Function:
    """An end that is an array becomes an operand, so that the range analysis of the program bounds it."""

    def bound(end: Any, side: int) -> Function:
        if isinstance(end, int | float | np.generic):
            return lambda p: float(end)
        place = parameters.place_of(lax.stop_gradient(jnp.asarray(end)))
        return lambda p: p[place][side]

    low, high = (bound(end, side) for side, end in enumerate(description.ends()))
    return lambda *p: Interval(low(p), high(p), is_whole)


def _from_reals(free: FromReals, x: Any, parameters: _Parameters) -> FromReals:
    u = Type(free.shape, x.dtype)
    forward, log_jacobian = (parameters.hoisted(f, u)[0] for f in (free.forward, free.log_jacobian))
    return FromReals(free.shape, forward, log_jacobian)
