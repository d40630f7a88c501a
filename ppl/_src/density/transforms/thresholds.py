"""Comparisons, `searchsorted` and `digitize`: all that they see of a value is the cell that it falls in.

One comparison, one search, or a count of the thresholds passed, becomes a draw of that cell. If a
value is asked several things, its cell becomes a hidden label, and a point of the cell stands in
for it. Nothing else may read the value, and it must have a distribution function.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.ranges import Interval
from ppl._src.density.label import count_of
from ppl._src.density.measures.finding import (
    emitted,
    if_sound,
    pushforward,
)
from ppl._src.density.measures.pushforward import Pushforward
from ppl._src.density.model import Model
from ppl._src.density.transforms.stairs import Stairs
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.primitives import COMPARISONS, ordered
from ppl._src.ir.rewriting import Offer

_FEW = 64  # values of a count, up to which it is summed out as it is


class Question(NamedTuple):
    """A comparison of x with thresholds, or a search for x among them.

    `axes` are the result's axes that x lacks. `ties_are_above` says whether x counts as above a threshold
    that it equals.
    """

    equation: JaxprEqn
    limits: Var
    axes: tuple[int, ...]
    ties_are_above: bool
    holds_above: bool

    @property
    def is_search(self) -> bool:
        return self.equation.primitive.name == "lookup"

    def thresholds(self, limits: Any, x: Var) -> Any:
        """The thresholds along one last axis, after axes that broadcast to the shape of x."""
        if self.is_search:
            return limits.reshape((1,) * x.aval.ndim + (-1,))
        shape = self.equation.outvars[0].aval.shape
        own = limits.shape or (1,) * len(shape)
        limits = jnp.broadcast_to(limits, [shape[a] if a in self.axes else n for a, n in enumerate(own)])
        rows = iter(n for axis, n in enumerate(own) if axis not in self.axes and shape[axis] > 1)
        limits = jnp.moveaxis(limits, self.axes, range(-len(self.axes), 0))
        return limits.reshape(*(next(rows) if size > 1 else 1 for size in x.aval.shape), -1)


def _question(model: Model, x: Var, reader: JaxprEqn | None) -> list[Question] | None:
    if reader is None or 0 in reader.outvars[0].aval.shape:
        return None
    if reader.primitive.name == "lookup":
        mark, in_axes = reader.params["mark"], reader.params["in_axes"]
        if (
            mark.name != "searchsorted"
            or reader.invars[0] is x
            or any(a[0] is not None or a[1] for a in in_axes)
        ):
            return None
        return [Question(reader, reader.invars[0], (), mark.meaning["side"] == "right", True)]
    seen, dimensions, comparisons = x, range(x.aval.ndim), [reader]
    if reader.primitive.name == "broadcast_in_dim":
        (seen,), dimensions = reader.outvars, reader.params["broadcast_dimensions"]
        comparisons = model.readers[seen]
    if list(dimensions) != sorted(dimensions):
        return None
    questions = []
    for comparison in comparisons:
        if (
            not comparison
            or comparison.primitive.name not in COMPARISONS
            or comparison.invars.count(seen) > 1
        ):
            return None
        smaller, larger, is_strict = ordered(comparison)
        shape, is_larger = comparison.outvars[0].aval.shape, seen is larger
        kept = [axis for axis, size in zip(dimensions, x.aval.shape) if size == shape[axis]]
        axes = tuple(axis for axis in range(len(shape)) if axis not in kept)
        questions.append(
            Question(comparison, smaller if is_larger else larger, axes, is_strict != is_larger, is_larger)
        )
    return questions


def _counted(model: Model, question: Question, x: Var) -> list[JaxprEqn] | None:
    """The steps from the question to a count of the thresholds passed, if that is all that is made of it."""
    (answer,) = question.equation.outvars
    if question.is_search or answer.aval.shape == x.aval.shape:
        return [question.equation]
    counted = answer
    while cast := model.only_reader(counted, "convert_element_type"):
        (counted,) = cast.outvars
    total = model.only_reader(counted, "reduce_sum")
    extra = {axis for axis in question.axes if answer.aval.shape[axis] > 1}
    if not total or not extra <= set(total.params["axes"]) or total.outvars[0].aval.size != x.aval.size:
        return None
    return [question.equation, total]


def _cells(part: Pushforward, thresholds: Var, aval: Any, ties_are_above: bool, is_reversed: bool) -> Stairs:
    count = thresholds.aval.shape[-1]

    def step(x: Any, edges: Any) -> Any:
        return (x[..., None] >= edges if ties_are_above else x[..., None] > edges).sum(-1)

    def edge(k: Any, edges: Any) -> tuple[Any, bool]:
        if count == 1:
            return edges[..., 0], not ties_are_above
        index = jnp.broadcast_to(k, aval.shape).astype(int)[..., None]
        fault = jnp.where((edges[..., :-1] <= edges[..., 1:]).all(-1), 0, jnp.nan)
        return jnp.take_along_axis(edges, index, -1, mode="clip")[..., 0] + fault, not ties_are_above

    name = f"{part.name} against {'a threshold' if count == 1 else f'{count} thresholds'}"
    top = count if is_reversed else None
    return Stairs(name, aval, Interval(0, count, True), [part], step, edge, [thresholds], top)


def _inside(cell: Any, edges: Any, is_count: bool) -> Any:
    if is_count:
        points = jnp.clip(jnp.concatenate([edges[..., :1] - 0.5, edges + 0.5], -1), -(2**30), 2**30)
        return jnp.take_along_axis(points, cell[..., None], -1, mode="clip")[..., 0]
    far = jnp.finfo(edges.dtype).max
    edges = jnp.clip(edges, -far / 2, far / 2)
    ends = jnp.full_like(edges[..., :1], far)
    points = jnp.concatenate([-ends, edges[..., :-1] / 2 + edges[..., 1:] / 2, ends], -1)
    return jnp.take_along_axis(points, cell[..., None], -1, mode="clip")[..., 0]


def _ask(model: Model, x: Var, questions: Sequence[Question]) -> Offer:
    if x not in model.graph.producer:
        return None
    cone, (first, *others) = model.cone(model.graph.producer[x]), questions
    part, steps = pushforward(model, x, cone), None if others else _counted(model, first, x)
    is_count = steps is None and part is not None and part.bounds.is_integer
    if part is None or (steps is None and part.has_atoms and not is_count):
        return None
    if is_count and count_of(part.bounds) <= _FEW:
        return None
    builder, where = Builder(), first.equation.source_info

    def thresholds(*limits: Any) -> Any:
        each = [question.thresholds(own, x).astype(part.real) for question, own in zip(questions, limits)]
        if is_count:  # between integers, ties need no rule
            each = [
                jnp.ceil(t) - 0.5 if q.ties_are_above else jnp.floor(t) + 0.5 for q, t in zip(questions, each)
            ]
        rows = jnp.broadcast_shapes(*(array.shape[:-1] for array in each))
        joined = jnp.concatenate([jnp.broadcast_to(array, (*rows, array.shape[-1])) for array in each], -1)
        return joined if joined.shape[-1] == 1 or (steps and first.is_search) else jnp.sort(joined)

    (edges,) = builder.call(thresholds, [question.limits for question in questions], where)
    result = steps[-1].outvars[0] if steps else x
    aval = x.aval.update(dtype=result.aval.dtype if steps else jnp.dtype(jnp.int32), weak_type=False)
    measure = _cells(part, edges, aval, first.ties_are_above, bool(steps) and not first.holds_above)
    limit = None if others or first.is_search or not part.has_exact_zero else model.value_of(first.limits)
    if limit == (1 if first.ties_are_above else 0) and edges.aval.shape[-1] == 1:
        measure = dataclasses.replace(measure, parts_zero=True)

    def replace() -> Replacement:
        cell = emitted(model, builder, measure, where)
        shown = lambda cell, edges: (
            cell.reshape(result.aval.shape) if steps else _inside(cell, edges, is_count)
        )
        (value,) = builder.call(lambda *a: shown(*a).astype(result.aval.dtype), [cell, edges], where)
        return model.define(builder, {result: value})

    return if_sound(measure, [*cone, first.equation], [part], replace)


def thresholded(model: Model, equation: JaxprEqn) -> Offer:
    """Rewrites a comparison or a search as a draw of the cell that a value falls in.

    If both sides are draws, the one with more elements is tried first.
    """
    operands = [model.graph.origin(var, ["broadcast_in_dim"]) for var in equation.invars[::-1]]
    decline = None
    for x in sorted(filter(model.varying.__contains__, operands), key=lambda var: -var.aval.size):
        asked = [_question(model, x, reader) for reader in model.readers[x]]
        offer = (
            _ask(model, x, [question for some in asked for question in some or ()]) if all(asked) else None
        )
        if isinstance(offer, Replacement):
            return offer
        decline = offer or decline
    return decline
