"""`sort` of independent draws: the density of a sorted row is the permanent of the matrix p_j(y_i).

For draws that are alike, that is n! times the product of the densities; and a slice of the sorted row has
the law of those order statistics. Ties among integers divide by the count of their orderings.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import varies_along
from ppl._src.density.measures.finding import (
    as_draw,
    emitted,
    if_sound,
)
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.measures.pushforward import Pushforward
from ppl._src.density.model import Model
from ppl._src.density.transforms.columns import Columns, are_independent, columns_of
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.rewriting import Offer
from ppl._src.ir.source import location_of
from ppl._src.laws.discrete import log_binomial
from ppl._src.laws.law import Law, Support, nearest_integer, weighted
from ppl._src.laws.logspace import Pair, log_sum
from ppl._src.special.logarithms import from_smaller

MAX_UNLIKE = 12  # the permanent takes n 2^n steps


def _log_permanent(logs: Any) -> Any:
    """The log permanent over the last two axes. After row i, there is a sum for each set of i + 1 columns."""
    size, sums, earlier = logs.shape[-1], jnp.zeros_like(logs[..., 0, :1]), {(): 0}
    for row in range(size):
        sets = list(itertools.combinations(range(size), row + 1))
        rest = np.array([[earlier[(*s[:i], *s[i + 1 :])] for i in range(row + 1)] for s in sets])  # type: ignore[index]
        sums = log_sum(sums[..., rest] + logs[..., row, np.array(sets)], -1)
        earlier = {columns: index for index, columns in enumerate(sets)}  # type: ignore[misc]
    return sums[..., 0]


@dataclasses.dataclass(frozen=True, eq=False)
class Sorted(Measure):
    """The law of a sorted row, as one event. The sorted axis is the last, and holds the `kept` places."""

    columns: Sequence[Columns]
    alike: bool
    kept: range

    def support_point(self, at: Values) -> Any:
        row = jnp.concatenate([column.collect(column.part.support_point(at)) for column in self.columns], -1)
        return jnp.sort(row)[..., self.kept.start : self.kept.stop]

    def scored(self, y: Any, at: Values) -> Any:
        total = self._of_alike(y, at) if self.alike else self._of_unlike(y, at)
        if self.bounds.is_integer:
            places = jnp.broadcast_to(jnp.arange(y.shape[-1]), y.shape)
            starts = lax.cummax(jnp.where(y != jnp.roll(y, 1, -1), places, 0), y.ndim - 1)
            total -= jnp.log1p((places - starts).astype(self.real)).sum(-1)
        return jnp.where((y[..., 1:] < y[..., :-1]).any(-1), -jnp.inf, total)

    def _of_unlike(self, y: Any, at: Values) -> Any:
        row = lambda x: jnp.concatenate([c.collect(c.part.scored(c.spread(x), at)) for c in self.columns], -1)
        return _log_permanent(jax.vmap(row, -1, -2)(y))

    def _of_alike(self, y: Any, at: Values) -> Any:
        (column,), part = self.columns, self.parts[0]
        below, above = self.kept.start, column.count - self.kept.stop
        padded = jnp.moveaxis(
            jnp.pad(y, [(0, 0)] * (y.ndim - 1) + [(below, above)], "edge"), -1, column.axes[0]
        )
        total = column.collect(part.scored(padded, at))[..., self.kept.start : self.kept.stop].sum(-1)
        if below or above:
            lower, upper = map(column.collect, part.log_tails(padded, at))
            total += weighted(below, lower[..., 0]) + weighted(above, upper[..., -1])
        return total + math.lgamma(column.count + 1) - math.lgamma(below + 1) - math.lgamma(above + 1)

    def law(self, operands: Sequence[Any]) -> Law:
        at = lambda values: dict(zip(operands, values, strict=True))
        log_density = lambda x, *p: self.scored(x, at(p))
        support = Support(
            lambda x, *p: log_density(x, *p) == -jnp.inf,
            lambda x, *p: self.support_point(at(p)),
            lambda *_: self.bounds,
            nearest_integer if self.bounds.is_integer else None,
            is_implicit=True,
        )
        return Law(self.name, log_density, support, event_rank=1, takes_floats=False)


@dataclasses.dataclass(frozen=True, eq=False)
class OrderStatistic(Measure):
    """The law of one place in a sorted i.i.d. row: it is at most y if more than `rank` of the draws are."""

    column: Columns
    rank: int

    def _one(self, function: Callable[[Any], Any], y: Any) -> Any:
        column = self.column
        rows = [size for axis, size in enumerate(column.shape) if axis not in column.axes]
        found = function(column.spread(jnp.broadcast_to(y, self.aval.shape).reshape(rows)))
        return jax.tree.map(lambda array: column.collect(array)[..., 0].reshape(self.aval.shape), found)

    def support_point(self, at: Values) -> Any:
        return self._one(lambda _: self.parts[0].support_point(at), 0)

    def scored(self, y: Any, at: Values) -> Any:
        own, (lower, upper) = self._one(
            lambda x: (self.parts[0].scored(x, at), self.parts[0].log_tails(x, at)), y
        )
        below, above = self.rank, self.column.count - self.rank - 1
        others = log_binomial(jnp.asarray(below, self.real), jnp.asarray(above, self.real), lower, upper)
        return own + others + math.log(self.column.count)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        lower, upper = (tail[..., None] for tail in self._one(lambda x: self.parts[0].log_tails(x, at), y))
        below = np.arange(self.column.count + 1).astype(self.real)
        terms = log_binomial(below, below[::-1], lower, upper)
        return from_smaller(
            log_sum(terms[..., self.rank + 1 :], -1), log_sum(terms[..., : self.rank + 1], -1)
        )


def _is_alike(model: Model, noise: Measure, axis: int) -> bool:
    if not isinstance(noise, Pushforward) or not (noise.base.takes_floats or not noise.draw.invars[1:]):
        return False
    rank, mapped = noise.aval.ndim, noise.draw.params["in_axes"]

    def varies(var: Var, own_axis: int) -> bool:
        if own_axis < 0 or not varies_along(model.graph, var, own_axis):
            return False
        return not model.graph.is_static(var) or bool(np.diff(model.graph.static(var), axis=own_axis).any())

    for index, var in enumerate(noise.draw.invars[1:], 1):
        is_plain = not any(axes[index] is not None for axes in mapped) and noise.base.name != "categorical"
        if var.aval.size > 1 and (not is_plain or varies(var, axis - rank + var.aval.ndim)):
            return False
    return not any(varies(var, axis - rank + var.aval.ndim) for var in noise.map.known)


def in_order(model: Model, equation: JaxprEqn) -> Offer:
    if len(equation.invars) > 1:
        return None
    (operand,), axis = equation.invars, equation.params["dimension"]
    columns, cone = columns_of(model, operand, [axis], [equation])
    parts, size, last = [column.part for column in columns], operand.aval.shape[axis], equation
    bounds = model.ranges[operand]
    if not are_independent(columns) or any(not p.draws or p.has_atoms != bounds.is_integer for p in parts):
        return None
    alike, kept = len(parts) == 1 and _is_alike(model, parts[0], axis), range(size)
    if not alike and size > MAX_UNLIKE:
        reason = f"`sort` orders {size} draws that may differ in law, and the limit is {MAX_UNLIKE}"
        remedy = "Give them the same parameters."
        return Refusal(reason, location_of(equation), remedy=remedy, cause=Cause.TOO_LARGE)
    if alike and not bounds.is_integer and (cut := model.only_reader(equation.outvars[0], "slice")):
        shape, start = cut.outvars[0].aval.shape, cut.params["start_indices"][axis]
        is_rows = all(a == b for i, (a, b) in enumerate(zip(shape, operand.aval.shape)) if i != axis)
        if is_rows and cut.params["limit_indices"][axis] - start == shape[axis] > 0:
            kept, last = range(start, start + shape[axis]), cut
    rows = [n for i, n in enumerate(operand.aval.shape) if i != axis]
    name = f"sorted {' and '.join(dict.fromkeys(part.name for part in parts))}"
    if len(kept) == 1 < size:
        last = model.only_reader(last.outvars[0], "squeeze") or last
        one = OrderStatistic(name, last.outvars[0].aval, bounds, parts, columns[0], kept.start)
        return as_draw(model, last, one, cone, parts)
    measure = Sorted(name, operand.aval.update(shape=(*rows, len(kept))), bounds, parts, columns, alike, kept)

    def replace() -> Replacement:
        builder, where = Builder(), equation.source_info
        drawn = emitted(model, builder, measure, where)
        return model.define(
            builder, {last.outvars[0]: builder.call(lambda y: jnp.moveaxis(y, -1, axis), [drawn], where)[0]}
        )

    return if_sound(measure, cone, parts if len(kept) < size else [], replace)
