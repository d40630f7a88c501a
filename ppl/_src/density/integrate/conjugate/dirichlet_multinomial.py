"""Multinomial counts, or labels, whose chances are a hidden p ~ Dirichlet(alpha).

With N[k] of category k among all the draws that share one p, and A and T the totals of alpha and N:

    p(y) = prod(multinomial coefficients) * Gamma(A) / Gamma(A + T) * prod(Gamma(alpha + N) / Gamma(alpha)).

Labels come from `categorical(key, log(p))` or `choice(key, K, p=p)`, with replacement. Nothing else may
read p, and each vector of it must arrive whole and in order.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import axis_after
from ppl._src.density.integrate.conjugate.editing import Edit, Member
from ppl._src.density.integrate.conjugate.pooling import (
    dirichlet_posterior,
    group_sums,
    of_groups,
    pooled_law,
)
from ppl._src.density.model import Model
from ppl._src.density.trails import (
    Trail,
    arrivals_of,
    only_moves,
)
from ppl._src.ir.markers import batched
from ppl._src.ir.primitives import is_float
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.discrete import categorical
from ppl._src.laws.law import Law, counts, law_of
from ppl._src.laws.multivariate import DIRICHLET, MULTINOMIAL, log_multinomial


class _Vectors(NamedTuple):
    axis: int  # of the categories
    is_log: bool = False


def _shared_labels(y: Any, alpha: Any, firsts: Any) -> Any:
    tallies = group_sums(jnp.ones_like(y), firsts + y.astype(firsts.dtype), alpha)
    logs, ratio = dirichlet_posterior(alpha, tallies)
    return (tallies * logs).sum() + ratio.sum()


def _shared_counts(y: Any, alpha: Any, firsts: Any, n: Any) -> Any:
    places = firsts[..., None] + jnp.arange(y.shape[-1], dtype=firsts.dtype)
    logs, ratio = dirichlet_posterior(alpha, group_sums(y, places, alpha))
    return log_multinomial(y, y.sum(-1), of_groups(logs, places)).sum() + ratio.sum()


def _log_mass(y: Any, n: Any, alpha: Any) -> Any:
    logs, ratio = dirichlet_posterior(alpha, y)
    return log_multinomial(y, n, logs) + ratio


DIRICHLET_MULTINOMIAL = Law(
    "Dirichlet-multinomial",
    _log_mass,
    MULTINOMIAL.support,
    lambda n, alpha: (n < 0) | (alpha <= 0).any(-1),
    event_rank=1,
)
# In these two, an element's group is the flat index in alpha at which its vector begins.
_SHARED_LABELS = pooled_law(
    "labels with a shared Dirichlet",
    _shared_labels,
    counts(0, lambda alpha, _: alpha.shape[-1] - 1),
    lambda alpha, _: (alpha <= 0).any(),
)
_SHARED_COUNTS = pooled_law(
    "multinomial with a shared Dirichlet",
    _shared_counts,
    dataclasses.replace(
        MULTINOMIAL.support,
        outside=lambda y, alpha, _, n: MULTINOMIAL.support.outside(y, n, alpha),  # type: ignore[misc]
        point=lambda y, alpha, _, n: MULTINOMIAL.support.point(y, n, alpha),
        bounds=lambda alpha, _, n: MULTINOMIAL.bounds(n, alpha),
    ),
    lambda alpha, _, n: (alpha <= 0).any() | (n < 0).any(),
)


def _kept_whole(model: Model, equation: JaxprEqn, position: int, form: _Vectors) -> _Vectors | None:
    name, params = equation.primitive.name, equation.params
    if name == "log" and not form.is_log:
        return form._replace(is_log=True)
    if not only_moves(equation, position):
        return None
    axis: int | None = form.axis
    if name == "gather":
        numbers = params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [each for each in range(equation.invars[0].aval.ndim) if each not in dropped]
        axis = dict(zip(kept, numbers.offset_dims)).get(form.axis)
    elif name != "dynamic_slice":
        axis = axis_after(equation, model.graph, {0: form.axis})
    is_whole = (
        axis is not None and equation.outvars[0].aval.shape[axis] == equation.invars[0].aval.shape[form.axis]
    )
    return form._replace(axis=axis) if is_whole and axis is not None else None


def _axis_in_one_call(trail: Trail, draw: JaxprEqn) -> int:
    """The axis of the categories once `vmap` has taken its own, from the end; zero if it took that one."""
    axes = list(range(trail.end.aval.ndim))
    for mapped in draw.params["in_axes"]:
        if mapped[-1] is not None:
            del axes[mapped[-1]]
    return axes.index(trail.form.axis) - len(axes) if trail.form.axis in axes else 0


def _reads_as_chances(trail: Trail, draw: JaxprEqn) -> bool:
    if draw.invars[-1] is not trail.end or not (axis := _axis_in_one_call(trail, draw)):
        return False
    law = law_of(draw)
    if law is MULTINOMIAL:
        return axis == -1 and not trail.form.is_log
    if law.event_rank or not law.discrete or is_float(draw.outvars[0].aval) or len(draw.invars) != 2:
        return False
    if law.name == "categorical" and law.links and (of_weights := law.links[-1].law).invalid:
        # Two weights along this axis make a single event only if it is the axis of the law's categories.
        weights = np.ones((1,) * trail.end.aval.ndim + (2,) + (1,) * (-axis - 1))
        return trail.form.is_log and of_weights.invalid(weights).size == 1
    return law.name == "choice" and not trail.form.is_log


def dirichlet_multinomial(model: Model, hidden: JaxprEqn) -> Offer:
    is_goal = lambda trail, reader: model.is_draw(reader) and _reads_as_chances(trail, reader)
    if not model.is_draw(hidden, DIRICHLET):
        return None
    start = Trail(hidden, hidden.outvars[0], _Vectors(hidden.outvars[0].aval.ndim - 1))
    arrivals = arrivals_of(model, start, functools.partial(_kept_whole, model), is_goal)
    ranks = {law_of(draw).event_rank for _, draw in arrivals}
    if len(ranks) != 1 or not model.in_same_plates(hidden, *(draw for _, draw in arrivals)):
        return None
    (trail, draw), rank = arrivals[0], ranks.pop()
    edit, aval = Edit(model, draw), start.start.aval
    alpha = edit.call(lambda a, dtype=aval.dtype: a.astype(dtype), edit.aligned(hidden, 1))
    elements = draw.outvars[0].aval.size * (1 if rank else aval.shape[-1])
    repeats = trail.may_repeat and trail.end.aval.size > aval.shape[-1]
    if len(arrivals) == 1 and not repeats and elements <= trail.end.aval.size:
        values = [_private(edit, trail, draw, edit.moved(trail, alpha))]
    else:
        parts = [_part(edit, *arrival) for arrival in arrivals]
        values = edit.pooled(_SHARED_COUNTS if rank else _SHARED_LABELS, hidden, [alpha], parts, rank)
    for (_, draw), value in zip(arrivals, values):
        edit.define(draw.outvars[0], value)
    return edit.done()


def _private(edit: Edit, trail: Trail, draw: JaxprEqn, alpha: Var) -> Var:
    replaced, aval = [trail.draw, draw], draw.outvars[0].aval
    if law_of(draw) is MULTINOMIAL:
        parameters = [edit.aligned(draw, 1, rank=1), edit.aligned(draw, 2, alpha)]
        return edit.draw(DIRICHLET_MULTINOMIAL, replaced, parameters, aval)
    in_axes, axis = draw.params["in_axes"], _axis_in_one_call(trail, draw)
    last = batched(lambda _, a: jnp.moveaxis(a, axis, -1), tuple((0, axes[1]) for axes in in_axes))
    logits = lambda a: jnp.log(last(jnp.zeros(aval.shape[: len(in_axes)]), a).reshape(*aval.shape, -1))
    return edit.draw(categorical(-1, trail.start.aval.shape[-1]), replaced, [edit.call(logits, alpha)], aval)


def _part(edit: Edit, trail: Trail, draw: JaxprEqn) -> Member:
    rank, axis = law_of(draw).event_rank, _axis_in_one_call(trail, draw)
    first = lambda numbers: lax.index_in_dim(numbers, 0, numbers.ndim + axis, keepdims=False)
    firsts = edit.aligned(draw, -1, edit.numbers(trail), first, rank)
    return Member(draw, draw.outvars[0].aval, [firsts, edit.aligned(draw, 1, rank=1)] if rank else [firsts])
