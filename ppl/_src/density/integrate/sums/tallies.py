"""Dice that are only counted are multinomial: `bincount`, a histogram, or sums of one-hot codes.

The dice must be alike, and no die may be counted twice. Cells that are not returned are merged into one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import followed
from ppl._src.analysis.narrow import run_narrow
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums.tabling import MAX_OUTCOMES, table_of
from ppl._src.density.label import count_of
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive, rows_behind
from ppl._src.density.trails import long_axes
from ppl._src.ir.markers import draw_p
from ppl._src.ir.program import Program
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


def _counting(model: Model, dice: Var) -> tuple[list[JaxprEqn], list[JaxprEqn]] | None:
    """The steps from the dice to sums, and those sums, if they read nothing else but constants."""
    is_step = lambda e: e.primitive.name != "reduce_sum" and e.primitive is not draw_p and len(e.outvars) == 1
    reached = model.downstream([dice], is_step)
    readers = dict.fromkeys(step for var in reached for step in model.readers[var])
    if not all(
        step and all(v in reached or model.graph.is_static(v) for v in step.invars) for step in readers
    ):
        return None
    steps = sorted(filter(None, readers), key=model.rank.__getitem__)
    sums = [step for step in steps if not is_step(step)]
    return (
        ([*filter(is_step, steps)], sums)
        if all(step.primitive.name == "reduce_sum" for step in sums)
        else None
    )


def _dice_behind(model: Model, var: Var) -> Var | None:
    """The earliest value with few outcomes from which the variable follows, with constants alone."""
    found = None
    while (step := model.graph.producer.get(var)) and step.primitive is not draw_p:
        random = {v for v in step.invars if not model.graph.is_static(v)}
        while len(random) > 1:
            latest = max(random, key=lambda v: model.rank.get(model.graph.producer.get(v), ()))
            if (step := model.graph.producer.get(latest)) is None or step.primitive is draw_p:
                return found
            random = (random - {latest}) | {v for v in step.invars if not model.graph.is_static(v)}
        if not random or (var := random.pop()) not in model.varying:
            break
        found = (
            var
            if 2 < count_of(model.ranges[var]) <= MAX_OUTCOMES or (not found and model.is_flag(var))
            else found
        )
    return found


def counted(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    """Sums of codes of the same dice, where each outcome adds 1 to at most one of them."""
    dice = _dice_behind(model, equation.invars[0])
    if dice is None or (found := _counting(model, dice)) is None:
        return None
    (steps, sums), shape, along = found, dice.aval.shape, long_axes(dice)
    lands = [followed(steps, model.graph, {dice: axis}) for axis in along]
    if not all(lands) or not along:
        return None
    places = [[own[step.invars[0]] for own in lands if own] for step in sums]
    axes = [axis for axis, place in zip(along, places[0]) if place in sums[0].params["axes"]]
    kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    widths = [step.outvars[0].aval.size // math.prod(kept) for step in sums]
    is_summed = lambda step, own: (
        sorted(step.params["axes"]) == sorted(p for a, p in zip(along, own) if a in axes)
    )
    if sum(widths) < 2 or not axes or not all(map(is_summed, sums, places)):
        return None
    span, edit = model.ranges[dice], Edit(model, equation)
    values = np.arange(span.low, span.high + 1)
    codes = _codes(model, dice, steps, sums, places, values)
    rows = rows_behind(model, [dice], shape)
    if codes is None or not np.isin(codes, (0, 1)).all() or codes.sum(1).max() > 1:
        return None
    if (
        rows is None
        or not rows.alike.issuperset(axes)
        or (logs := table_of(derive, edit, rows, values)) is None
    ):
        return None
    cells = np.where(codes.any(1), codes.argmax(1), sum(widths))
    logs = edit.call(lambda logs: _merged(logs.squeeze(tuple(axes)), cells, sum(widths)), logs)
    count = edit.call(lambda: jnp.asarray(dice.aval.size // math.prod(kept)))
    drawn = edit.draw(
        TALLIES, rows.draws, [count, logs], sums[0].outvars[0].aval.update(shape=(*kept, sum(widths)))
    )
    for step, own, ends in zip(sums, places, itertools.pairwise(itertools.accumulate(widths, initial=0))):
        (result,) = step.outvars
        to = [p - sum(a < p for a in step.params["axes"]) for axis, p in zip(along, own) if axis not in axes]

        def part(x: Any, ends: Any = ends, to: list[int] = to, aval: Any = result.aval) -> Any:
            sizes = [aval.shape[a] for a in to] + [n for a, n in enumerate(aval.shape) if a not in to]
            return jnp.moveaxis(x[..., slice(*ends)].reshape(sizes), range(len(to)), to).astype(aval.dtype)

        edit.define(result, edit.call(part, drawn))
    return edit.done()


def _codes(
    model: Model, dice: Var, steps: Sequence[JaxprEqn], sums: Sequence[JaxprEqn], places: Any, values: Any
) -> np.ndarray | None:
    """What each outcome adds to each cell; None unless that is the same for all dice."""
    graph = model.graph
    constants = {var: graph.static(var) for step in steps for var in step.invars if graph.is_static(var)}
    program = Program((dice,), tuple(steps), tuple(step.invars[0] for step in sums), constants)
    with jax.core.eval_context():
        each = jax.vmap(lambda value: run_narrow(program, [value.reshape((1,) * dice.aval.ndim)], []))
        found = [np.asarray(x) for x in jax.jit(each)(values.astype(dice.aval.dtype))]
    codes = []
    for array, step, own in zip(found, sums, places):
        first = array[
            (slice(None), *(slice(1) if axis in own else slice(None) for axis in range(array.ndim - 1)))
        ]
        if (array != first).any():
            return None
        shape = [1 if axis in own else size for axis, size in enumerate(step.invars[0].aval.shape)]
        codes.append(np.broadcast_to(first, (len(values), *shape)).reshape(len(values), -1))
    return np.concatenate(codes, 1)


def some_cells(model: Model, draw: JaxprEqn) -> Offer:
    """A multinomial that is only read in slices of its cells."""
    (counts,), law = draw.outvars, law_of(draw)
    if not model.is_draw(draw, MULTINOMIAL, TALLIES):
        return None
    while reader := model.only_reader(counts, "copy", "convert_element_type"):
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
