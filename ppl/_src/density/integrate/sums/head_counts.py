"""Several counts over the same individuals, who are alike: summed one-hots, or those who met each fate.

Each has a pattern of flags, and the patterns' tallies are multinomial. The counts must reveal those.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums.tabling import MAX_OUTCOMES, table_of
from ppl._src.density.model import Model
from ppl._src.density.rows import PROBES, Derive, Rows, made_up, rows_behind
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.count_sums import TALLIES
from ppl._src.laws.discrete import BINOMIAL_OF_LOGS
from ppl._src.laws.law import Law
from ppl._src.laws.logspace import log_sum
from ppl._src.special.logarithms import from_smaller

_MOST_OVERLAPPING = 4  # flags; of more than this, an individual may have only one


def _counts_like(model: Model, total: JaxprEqn) -> list[JaxprEqn]:
    """The sums of flags, of this one's shape, that read the same draws."""
    (flags,), axes = total.invars, total.params["axes"]
    is_like = lambda e: (
        e.primitive.name == "reduce_sum"
        and e.params["axes"] == axes
        and e.invars[0].aval.shape == flags.aval.shape
    )
    count, found = math.prod(flags.aval.shape[axis] for axis in axes), [total]
    for step in found:
        behind = model.graph.ancestry(step.invars, [e.outvars[0] for e in model.rank if is_like(e)])
        drawn = (e.outvars[0] for e in behind if model.is_draw(e) and e.outvars[0].aval.size >= count)
        readers = (e for var in model.downstream(drawn, lambda e: not is_like(e)) for e in model.readers[var])
        found += [e for e in dict.fromkeys(readers) if e and is_like(e) and e not in found]
    return sorted(found, key=model.rank.__getitem__)


def _probed(derive: Derive, model: Model, rows: Rows, codes: int) -> Any:
    """For each probe, the codes that can occur. Any other that can makes the density NaN."""

    def table(scale: Any) -> Any:
        return rows.table(derive, range(codes), *made_up(model, rows.leaves, scale))

    with jax.core.eval_context():
        return (np.asarray(jax.jit(jax.vmap(table))(PROBES)) > -np.inf).reshape(len(PROBES), -1, codes).any(1)


def _law(change: np.ndarray, base: np.ndarray) -> Law:
    """The law of `n * base + tallies @ change`."""
    if not base.any() and (change == np.eye(len(change))).all():
        return TALLIES
    back = np.linalg.inv(change)
    exact = lambda x, n: ((x - n[..., None] * base.astype(x.dtype))[..., None] * back.astype(x.dtype)).sum(-2)
    is_off = lambda x, n, logs: (jnp.abs(exact(x, n) - jnp.round(exact(x, n))) > 0.01).any(-1)
    outside: Any = TALLIES.support.outside
    support = dataclasses.replace(
        TALLIES.support,
        outside=lambda x, n, logs: outside(jnp.round(exact(x, n)), n, logs) | is_off(x, n, logs),
        point=lambda x, n, logs: n[..., None] * base.astype(x.dtype),
    )
    log_mass = lambda x, n, logs: TALLIES.log_density(jnp.round(exact(x, n)), n, logs)
    return dataclasses.replace(TALLIES, log_density=log_mass, support=support)


def counted(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    axes, shape = tuple(equation.params["axes"]), equation.invars[0].aval.shape
    count = math.prod(shape[axis] for axis in axes)
    sums = _counts_like(model, equation) if model.is_flag(equation.invars[0]) and count > 1 else []
    if not sums or sums[0] is not equation or not all(model.is_flag(step.invars[0]) for step in sums):
        return None
    operands = list(dict.fromkeys(step.invars[0] for step in sums))
    # One more axis may run over an individual's flags.
    for across in (None, *(axis for axis, size in enumerate(shape) if size > 1 and axis not in axes)):
        own = tuple(1 if axis == across else size for axis, size in enumerate(shape))
        rows = rows_behind(model, operands, own)
        if rows and not any(
            var in model.varying and var.aval.size >= count and model.ranges[var].is_integer
            for var in rows.leaves
        ):
            width = len(operands) * (1 if across is None else shape[across])
            is_alike = all(axis in rows.alike or shape[axis] == 1 for axis in axes)
            return (
                _replaced(derive, model, sums, operands, rows, across, width)
                if is_alike and 1 < width < MAX_OUTCOMES
                else None
            )
    return None


def _plan(patterns: np.ndarray, possible: np.ndarray) -> tuple[np.ndarray, list[int], list[int]] | None:
    """The patterns that are tallied, at most one whose count is a hidden label, and the telling flags."""
    if len(possible) < 2:
        return None
    if (patterns[possible].sum(1) == 1).all():
        possible = np.union1d([0], possible)  # with the empty pattern as the rest, each count is a tally
    change, told = patterns[possible[1:]] - patterns[possible[0]], list[int]()
    for column in range(patterns.shape[1]):
        told += [column] * int(np.linalg.matrix_rank(change[:, [*told, column]]) > len(told))
    if len(told) == len(change):
        return possible, [], told
    is_told = len(told) == len(change) - 1 == np.linalg.matrix_rank(change[:-1])
    return (possible[:-1], [possible[-1]], told) if is_told else None


def _replaced(
    derive: Derive,
    model: Model,
    sums: Sequence[JaxprEqn],
    operands: Sequence[Var],
    rows: Rows,
    across: int | None,
    width: int,
) -> Offer:
    may_overlap, axes, edit = width <= _MOST_OVERLAPPING, tuple(sums[0].params["axes"]), Edit(model, sums[0])

    def code(_: Any, *each: Any) -> Any:
        weights = 2 ** np.arange(width) if may_overlap else np.arange(1, width + 1)
        if across is None:
            total = lambda weights: functools.reduce(
                jnp.add, (x.astype(jnp.int32) * int(w) for x, w in zip(each, weights))
            )
        else:
            flags = jnp.expand_dims(jnp.concatenate([jnp.moveaxis(x, across, -1) for x in each], -1), across)
            total = lambda weights: (flags.astype(jnp.int32) * weights.astype(np.int32)).sum(-1)
        return (
            total(weights) if may_overlap else jnp.where(total(np.ones(width)) > 1, width + 1, total(weights))
        )

    patterns = (
        np.arange(2**width)[:, None] >> np.arange(width) & 1
        if may_overlap
        else np.eye(width + 2, width, -1, int)
    )
    rows = rows.then(code)
    if (logs := table_of(derive, edit, rows, range(len(patterns)))) is None:
        return None
    probes = _probed(derive, model, rows, len(patterns))
    # Two flags may overlap in any way.
    each = [
        *[np.ones(4, bool)] * (width == 2 and bool((probes.any(0) != probes[0]).any())),
        probes.any(0),
        probes[0],
    ]
    plans = (_plan(patterns, np.flatnonzero(own)) for own in each if may_overlap or not own[-1])
    if (plan := next(filter(None, plans), None)) is None:
        return None
    possible, hidden, told = plan
    base, change = patterns[possible[0]], patterns[possible[1:]] - patterns[possible[0]]

    def weights(logs: Any) -> Any:
        logs = logs.squeeze((*axes, *[across] * (across is not None)))
        others = jnp.where(np.isin(np.arange(len(patterns)), [*possible, *hidden]), -jnp.inf, logs)
        fault, own = (
            jnp.where(others.max(-1, keepdims=True) == -jnp.inf, 0, jnp.nan),
            logs[..., np.roll(possible, -1)],
        )
        if not hidden:
            return [own + fault]
        rest = log_sum(own, -1)
        return [
            jnp.where(rest[..., None] == -jnp.inf, 0, own) + fault,
            *from_smaller(logs[..., hidden[0]], rest),
        ]

    (result,), count = sums[0].outvars, operands[0].aval.size // sums[0].outvars[0].aval.size
    place = None if across is None else across - sum(axis < across for axis in axes)
    kept = [size for axis, size in enumerate(result.aval.shape) if axis != place]
    trials, (logs, *odds) = edit.call(lambda: jnp.asarray(count)), edit.calls(weights, logs)
    aval = result.aval.update(shape=(*kept, len(told)))
    if hidden:
        overlap = edit.draw(BINOMIAL_OF_LOGS, rows.draws, [trials, *odds], aval.update(shape=tuple(kept)), 1)
        trials = edit.call(jnp.subtract, trials, overlap)
    drawn = edit.draw(
        _law(change[:, told], base[told]), rows.draws, [trials, logs], aval, 0 if hidden else None
    )
    if hidden:
        drawn = edit.call(
            lambda x, k: x + k[..., None] * patterns[hidden[0], told].astype(x.dtype), drawn, overlap
        )
    follows = np.linalg.solve(change[:, told], change)

    def part(x: Any, columns: range, aval: Any) -> Any:
        if set(columns) <= set(told):
            own = x[..., told.index(columns[0]) : told.index(columns[-1]) + 1]
        else:
            other = lambda c: (
                jnp.round(((x - count * base[told]) * follows[:, c]).sum(-1)).astype(x.dtype)
                + count * int(base[c])
            )
            own = jnp.stack([x[..., told.index(c)] if c in told else other(c) for c in columns], -1)
        return (own[..., 0] if place is None else jnp.moveaxis(own, -1, place)).astype(aval.dtype)

    for step in sums:
        first = operands.index(step.invars[0]) * (size := width // len(operands))
        own = functools.partial(part, columns=range(first, first + size), aval=step.outvars[0].aval)
        edit.define(step.outvars[0], edit.call(own, drawn))
    return edit.done()
