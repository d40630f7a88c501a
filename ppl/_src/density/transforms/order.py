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

from ppl._src.analysis.layout import layout_of
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums.terms import factor_of, terms_at
from ppl._src.density.measures.finding import (
    as_draw,
    emitted,
    if_sound,
    is_private,
)
from ppl._src.density.measures.measure import Measure, Values
from ppl._src.density.model import Model
from ppl._src.density.rows import rows_behind
from ppl._src.density.trails import places_read
from ppl._src.density.transforms.columns import Columns, are_independent, columns_of
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.primitives import READING, REARRANGING
from ppl._src.ir.rewriting import Offer
from ppl._src.ir.source import location_of
from ppl._src.laws.continuous import BETA, UNIFORM
from ppl._src.laws.count_sums import convolved
from ppl._src.laws.discrete import log_binomial
from ppl._src.laws.law import Law, Support, law_of, nearest_integer, weighted
from ppl._src.laws.logspace import Pair, log_between, log_sum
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
    kept: Sequence[int]

    def support_point(self, at: Values) -> Any:
        row = jnp.concatenate([column.collect(column.part.support_point(at)) for column in self.columns], -1)
        return jnp.sort(row)[..., np.array(self.kept)]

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
        """The draws that are not seen fall in the gaps between those that are."""
        (column,), part, kept = self.columns, self.parts[0], np.array(self.kept)
        unseen, ways = np.diff([-1, *kept, column.count]) - 1, math.lgamma(column.count + 1)
        if not unseen.any():
            return column.collect(part.scored(jnp.moveaxis(y, -1, column.axes[0]), at)).sum(-1) + ways
        padded = jnp.moveaxis(
            y[..., np.searchsorted(kept, range(column.count)).clip(max=len(kept) - 1)], -1, column.axes[0]
        )
        own, lower, upper = (
            column.collect(x)[..., kept] for x in (part.scored(padded, at), *part.log_tails(padded, at))
        )
        between = log_between((lower[..., :-1], upper[..., :-1]), (lower[..., 1:], upper[..., 1:]))
        gaps = weighted(
            unseen.astype(self.real), jnp.concatenate([lower[..., :1], between, upper[..., -1:]], -1)
        )
        return own.sum(-1) + gaps.sum(-1) + (ways - sum(math.lgamma(n + 1) for n in unseen))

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


@dataclasses.dataclass(frozen=True, eq=False)
class UnlikeOrderStatistic(Measure):
    """The same for draws that differ in law, whose count below y is a sum of unlike coins."""

    columns: Sequence[Columns]
    rank: int

    def _each(self, function: Callable[[Measure, Any], Any], y: Any) -> Any:
        rows = [size for axis, size in enumerate(self.columns[0].shape) if axis not in self.columns[0].axes]
        y = jnp.broadcast_to(y, self.aval.shape).reshape(rows)
        found = (jax.tree.map(c.collect, function(c.part, c.spread(y))) for c in self.columns)
        return jax.tree.map(lambda *xs: jnp.concatenate(xs, -1).reshape(*self.aval.shape, -1), *found)

    def _coins(self, y: Any, at: Values) -> Any:
        return jnp.stack(self._each(lambda part, x: part.log_tails(x, at), y)[::-1], -1)

    def support_point(self, at: Values) -> Any:
        return jnp.sort(self._each(lambda part, _: part.support_point(at), 0))[..., self.rank]

    def scored(self, y: Any, at: Values) -> Any:
        own = self._each(lambda part, x: part.scored(x, at), y)
        others = np.array([np.delete(np.arange(own.shape[-1]), i) for i in range(own.shape[-1])])
        return log_sum(own + convolved(self._coins(y, at)[..., others, :])[..., self.rank], -1)

    def log_tails(self, y: Any, at: Values, strict: bool = False) -> Pair:
        terms = convolved(self._coins(y, at))
        return from_smaller(
            log_sum(terms[..., self.rank + 1 :], -1), log_sum(terms[..., : self.rank + 1], -1)
        )


def both_ends(model: Model, least: JaxprEqn) -> Offer:
    """The least and the greatest of a row are the ends of it sorted."""
    (x,), axes = least.invars, least.params["axes"]
    others = [step for step in model.readers[x] if step is not least]
    most = others[0] if len(others) == 1 and others[0] and others[0].primitive.name == "reduce_max" else None
    if most is None or len(axes) != 1 or most.params["axes"] != axes or not is_private(model, x, least, most):
        return None
    builder = Builder()
    ends = builder.call(
        lambda x: [lax.index_in_dim(lax.sort(x, axes[0]), i, axes[0], False) for i in (0, -1)],
        [x],
        least.source_info,
    )
    return model.define(builder, dict(zip((*least.outvars, *most.outvars), ends)))


def _has_a_row_for_each(sort: JaxprEqn, result: Var) -> bool:
    aval = sort.invars[0].aval
    return len(sort.invars) == 1 and result.aval.size * aval.shape[sort.params["dimension"]] == aval.size


def spacing(model: Model, difference: JaxprEqn) -> Offer:
    """Of n sorted uniforms, the gap between two that are k places apart is Beta(k, n + 1 - k) in width."""
    sort, other = (model.graph.maker(var, ["sort"], (*REARRANGING, *READING)) for var in difference.invars)
    (result,) = difference.outvars
    if sort is None or other not in [sort] or not _has_a_row_for_each(sort, result):
        return None
    (x,), axis, steps = (
        sort.invars,
        sort.params["dimension"],
        model.graph.ancestry(difference.invars, sort.outvars),
    )
    steps = [step for step in steps if not model.graph.is_static(step.outvars[0])]
    terms = [
        term for term in terms_at(model, x, sort) if law_of(term.draw) is UNIFORM and not term.form.masks
    ]
    if (
        not terms
        or not set(steps) <= set(model.private([difference], bool))
        or sort not in model.private([difference], bool)
    ):
        return None
    numbers = {sort.outvars[0]: np.arange(x.aval.size).reshape(x.aval.shape)}
    for step in steps:
        if (layout := layout_of(step, model.graph)) is None:
            return None
        numbers[step.outvars[0]] = layout.forward([numbers[step.invars[0]]], -1)
    rows = np.moveaxis(numbers[sort.outvars[0]], axis, -1).reshape(result.aval.size, -1)
    high, low = (np.flatnonzero((rows == numbers[var].reshape(-1, 1)).all(0)) for var in difference.invars)
    if not (high.size and low.size and high[0] > low[0] and _is_alike(model, x, axis)):
        return None
    edit, apart, (term, *_) = Edit(model, difference), int(high[0] - low[0]), terms
    ends = (edit.parameter(term.draw, place) for place in (1, 2))
    width = lambda c, low, high: jnp.take(
        jnp.broadcast_to(jnp.abs(c) * (high - low), x.aval.shape), 0, axis
    ).reshape(result.aval.shape)
    shapes = edit.calls(lambda: [jnp.asarray(n, x.aval.dtype) for n in (apart, rows.shape[1] + 1 - apart)])
    share = edit.draw(BETA, [term.draw], shapes, result.aval)
    edit.define(
        result,
        edit.call(jnp.multiply, edit.call(width, factor_of(edit, term.form, x.aval.dtype), *ends), share),
    )
    return edit.done()


def _is_alike(model: Model, var: Var, axis: int) -> bool:
    rows = rows_behind(model, [var], var.aval.shape)
    return rows is not None and (axis in rows.alike or var.aval.shape[axis] == 1)


def in_order(model: Model, equation: JaxprEqn) -> Offer:
    if len(equation.invars) > 1:
        return None
    (operand,), axis = equation.invars, equation.params["dimension"]
    columns, cone = columns_of(model, operand, [axis], [equation])
    parts, size = [column.part for column in columns], operand.aval.shape[axis]
    bounds = model.ranges[operand]
    if not are_independent(columns) or any(not p.draws or p.has_atoms != bounds.is_integer for p in parts):
        return None
    alike, kept = len(parts) == 1 and _is_alike(model, operand, axis), list(range(size))
    kept = kept if bounds.is_integer else places_read(model, equation.outvars[0], axis)
    rows = [n for i, n in enumerate(operand.aval.shape) if i != axis]
    name = f"sorted {' and '.join(dict.fromkeys(part.name for part in parts))}"
    if not bounds.is_integer and size > 1 and (picked := _one_place(model, equation.outvars[0], axis)):
        last, place = picked
        common = name, last.outvars[0].aval, bounds, parts
        one = (
            OrderStatistic(*common, columns[0], place)
            if alike
            else UnlikeOrderStatistic(*common, columns, place)
        )
        return as_draw(model, last, one, cone, parts)
    if not alike and size > MAX_UNLIKE:
        reason = f"`sort` orders {size} draws that may differ in law, and the limit is {MAX_UNLIKE}"
        remedy = "Give them the same parameters."
        return Refusal(reason, location_of(equation), remedy=remedy, cause=Cause.TOO_LARGE)
    kept = kept if alike else list(range(size))
    measure = Sorted(name, operand.aval.update(shape=(*rows, len(kept))), bounds, parts, columns, alike, kept)

    def replace() -> Replacement:
        builder, where = Builder(), equation.source_info
        places = np.searchsorted(kept, range(size)).clip(max=len(kept) - 1)
        in_place = lambda y: jnp.moveaxis(y[..., places] if len(kept) < size else y, -1, axis)
        return model.define(
            builder,
            {
                equation.outvars[0]: builder.call(in_place, [emitted(model, builder, measure, where)], where)[
                    0
                ]
            },
        )

    return if_sound(measure, cone, parts if len(kept) < size else [], replace)


def _one_place(model: Model, ordered: Var, axis: int) -> tuple[JaxprEqn, int] | None:
    """If all that is read is one place of every row, in their order: the last step of that, and the place."""
    shape, found = ordered.aval.shape, None
    numbers = read = np.arange(math.prod(shape)).reshape(shape)
    while (step := model.only_reader(ordered, *REARRANGING, *READING)) and step.invars[0] is ordered:
        if (layout := layout_of(step, model.graph)) is None:
            break
        (ordered,), read = step.outvars, np.asarray(layout.forward([read], -1))
        if read.size * shape[axis] == numbers.size and read.size and read.min() >= 0:
            place = int(np.unravel_index(read.flat[0], shape)[axis])
            found = (step, place) if (read.ravel() == numbers.take(place, axis).ravel()).all() else found
    return found
