"""Dice that are only counted are multinomial, as in `bincount` or a histogram.

The dice must be alike. Cells that are not returned are merged into one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums.tabling import MAX_OUTCOMES, table_of
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive, rows_behind
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.count_sums import TALLIES
from ppl._src.laws.law import law_of, safe_log
from ppl._src.laws.logspace import log_sum
from ppl._src.laws.multivariate import MULTINOMIAL


def _merged(logs: Any, cells: np.ndarray, count: int) -> Any:
    """The log weights of `count` cells and then of the rest, from those of outcomes that fall in `cells`."""
    if len(set(cells[cells < count])) < (cells < count).sum():
        return log_sum(jnp.where(cells[:, None] == np.arange(count + 1), logs[..., None], -jnp.inf), -2)
    places = np.full(count + 1, -1)
    places[cells] = np.arange(cells.size)
    rest = log_sum(jnp.where(cells == count, logs, -jnp.inf), -1)
    return jnp.concatenate(
        [jnp.where(places[:-1] < 0, -jnp.inf, logs[..., places[:-1]]), rest[..., None]], -1
    )


def _weights(
    model: Model, edit: Edit, weight: Var, axes: Sequence[int], shape: tuple[int, ...]
) -> Var | None:
    """How many dice count in each row, if each counts once or not at all."""
    if not (model.ranges[weight].is_integer and model.ranges[weight].within(0, 1)):
        return None
    return edit.call(lambda w: jnp.broadcast_to(w, shape).astype(jnp.int32).sum(tuple(axes)), weight)


def scattered(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    """`counts.at[dice].add(1)`, perhaps for each of some rows."""
    (base, indices, weight), numbers = equation.invars, equation.params["dimension_numbers"]
    batch, shape, edit = len(numbers.operand_batching_dims), indices.aval.shape[:-1], Edit(model, equation)
    is_leading = (
        tuple(numbers.operand_batching_dims)
        == tuple(numbers.scatter_indices_batching_dims)
        == tuple(range(batch))
    )
    cells, axes = base.aval.shape[batch:], range(batch, len(shape))
    if (
        not is_leading
        or weight.aval.shape != shape
        or indices.aval.shape[-1] != len(cells)
        or not model.only_reader(indices)
    ):
        return None
    rows = rows_behind(model, [indices], shape)
    if rows is None or not rows.alike.issuperset(axis for axis in axes if shape[axis] > 1) or not axes:
        return None
    count, order = math.prod(cells), np.argsort(numbers.scatter_dims_to_operand_dims)

    def cell(_: Any, places: Any) -> Any:
        each = [places[..., column] for column in order]
        flat = jnp.ravel_multi_index(each, cells, mode="clip")
        if equation.params["mode"] is lax.GatherScatterMode.CLIP:
            return flat
        is_in = jnp.stack([(place >= 0) & (place < size) for place, size in zip(each, cells)]).all(0)
        return jnp.where(is_in, flat, count)

    dice = _weights(model, edit, weight, axes, shape) if count <= MAX_OUTCOMES else None
    if dice is None or (logs := table_of(derive, edit, rows.then(cell), range(count + 1))) is None:
        return None
    logs = edit.call(lambda logs: logs.squeeze(tuple(axes)), logs)
    drawn = edit.draw(
        TALLIES, rows.draws, [dice, logs], equation.outvars[0].aval.update(shape=(*shape[:batch], count))
    )
    value = edit.call(lambda x: x.reshape(base.aval.shape), drawn)
    edit.define(equation.outvars[0], value if model.value_of(base) == 0 else edit.call(jnp.add, base, value))
    return edit.done()


def some_cells(model: Model, draw: JaxprEqn) -> Offer:
    """A multinomial that is only read in slices of its cells."""
    (counts,), law = draw.outvars, law_of(draw)
    if not model.is_draw(draw, MULTINOMIAL, TALLIES):
        return None
    while (reader := model.only_reader(counts)) and model.is_copy(reader):
        (counts,) = reader.outvars
    (*rows, size), slices = counts.aval.shape, model.readers[counts]
    if not all(
        e and e.primitive.name == "slice" and list(e.outvars[0].aval.shape[:-1]) == rows for e in slices
    ):
        return None
    window = lambda p: range(p["start_indices"][-1], p["limit_indices"][-1], (p["strides"] or [1])[-1])
    seen = sorted({cell for step in slices for cell in window(step.params)})
    if not 0 < len(seen) < size:
        return None
    cells = np.full(size + (law is TALLIES), len(seen))
    cells[seen] = range(len(seen))
    edit = Edit(model, draw)
    n, weights = edit.parameter(draw, 1), edit.parameter(draw, 2)
    logs = edit.call(
        lambda w: _merged(
            w if law is TALLIES else safe_log(w) + jnp.where(w < 0, jnp.nan, 0), cells, len(seen)
        ),
        weights,
    )
    drawn = edit.draw(TALLIES, [draw], [n, logs], counts.aval.update(shape=(*rows, len(seen))))
    for step in slices:
        own = cells[list(window(step.params))]
        edit.define(step.outvars[0], edit.call(lambda x, own=own: x[..., own], drawn))
    return edit.done()
