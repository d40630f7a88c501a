"""Probit models: normals that are seen only by their signs, or by which of them is greatest.

For correlated normals, each is drawn in turn from what its sign allows, given the earlier ones (the device of
Geweke, Hajivassiliou and Keane). The product of those chances is smooth, and has one dimension fewer.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.gaussian import conditioning
from ppl._src.density.integrate.gaussian.factors import cholesky, times
from ppl._src.density.integrate.numerical.levels import MAX_DIMENSIONS
from ppl._src.density.integrate.numerical.peaks import Peaks
from ppl._src.density.integrate.numerical.rules import Functions, tolerance_for
from ppl._src.density.model import Model, is_elementwise
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import COMPARISONS, ordered
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import History, Offer, Phase, Rewrite, sweep
from ppl._src.laws.cdfs import elementary
from ppl._src.laws.continuous import NORMAL
from ppl._src.laws.law import Law, counts, law_of
from ppl._src.special.normal import log_normal, log_normal_cdf

MAX_SIGNS = MAX_DIMENSIONS + 1


def _over_normals(f: Callable[[Any], Any], like: Any, dimensions: int, tolerance: float | None) -> Any:
    """The log of the mean of `exp(f)` over standard normals, for each row of `like`."""
    rule = Peaks(len(like), like.dtype, tolerance_for(like.dtype, tolerance), like.size, dimensions)
    return rule.log_integral(Functions(lambda u: f(u) + log_normal(u).sum(-1)))


def log_all_positive(mean: Any, covariance: Any, tolerance: float | None) -> Any:
    rows, size = mean.shape[:-1], mean.shape[-1]
    mean, lower = mean.reshape(-1, size), cholesky(covariance).reshape(-1, size, size)

    def log_chances(u: Any) -> Any:
        total, drawn = 0, list[Any]()
        for i in range(size):
            margin = (mean[:, i] + sum(lower[:, i, j] * z for j, z in enumerate(drawn))) / lower[:, i, i]
            total += (chance := log_normal_cdf(margin))
            if i + 1 < size:
                below = jnp.logaddexp(log_normal_cdf(-margin), chance + log_normal_cdf(u[:, i]))
                drawn.append(elementary.NORMAL.inverse(below, chance + log_normal_cdf(-u[:, i])))  # type: ignore[misc]
        return total

    return _over_normals(log_chances, mean, size - 1, tolerance).reshape(rows)


def _signs(tolerance: float | None) -> Law:
    def log_mass(x: Any, mean: Any, weights: Any) -> Any:
        weights = (2 * x - 1)[..., None] * weights
        return log_all_positive((2 * x - 1) * mean, times(weights, weights.mT), tolerance)

    flag = counts(0, lambda *p: 1, lambda *p: 1)
    return Law(
        "multivariate probit",
        log_mass,
        dataclasses.replace(flag, outside=lambda x, *p: flag.outside(x).any(-1)),  # type: ignore[misc]
        event_rank=1,
        parameter_ranks=None,
    )


def _winner(size: int, are_independent: bool, tolerance: float | None) -> Law:
    def correlated(x: Any, mean: Any, weights: Any) -> Any:
        rivals = np.arange(size - 1) + (np.arange(size - 1) >= x[..., None])
        one_hot = lambda labels: (labels[..., None] == np.arange(size)).astype(x.dtype)
        leads = one_hot(x)[..., None, :] - one_hot(rivals)
        weights = times(leads, weights)
        return log_all_positive((leads * mean[..., None, :]).sum(-1), times(weights, weights.mT), tolerance)

    def independent(x: Any, mean: Any, scale: Any) -> Any:
        wins, mean, scale = (
            a.reshape(-1, size) for a in jnp.broadcast_arrays(x[..., None] == np.arange(size), mean, scale)
        )
        own = lambda array: jnp.where(wins, array, 0).sum(-1, keepdims=True)
        beats = lambda u: jnp.where(wins, 0, log_normal_cdf((own(mean) - mean + own(scale) * u) / scale)).sum(
            -1
        )
        return _over_normals(beats, mean, 1, tolerance).reshape(x.shape)

    support = counts(0, lambda *p: size - 1, lambda *p: size - 1)
    invalid = (lambda mean, scale: (scale == 0).any(-1)) if are_independent else None
    return Law(
        "multinomial probit",
        independent if are_independent else correlated,
        support,
        invalid,
        parameter_ranks=None,
    )


def _moments(model: Model, edit: Edit, step: JaxprEqn, var: Var) -> tuple[list[JaxprEqn], Var, Var] | None:
    """For rows of normals that only this step reads: their draws, their means, and their weights on those."""
    steps, ends = conditioning.region_of(model, var)
    draws, shape = [e for e in steps if e.primitive is draw_p], var.aval.shape[:-1]
    width = sum(draw.outvars[0].aval.size for draw in draws) // math.prod(shape)
    if ends != [var] or model.only_reader(var) is not step or width > conditioning.MAX_DRAWS:
        return None
    if not (found := conditioning.by_row(model, steps, ends, shape)):
        return None

    def moments(*values: Any) -> list[Any]:
        columns = conditioning.loadings(steps, ends, *found, len(shape), *values)
        spread = lambda own, more: jnp.stack([jnp.broadcast_to(x, shape + more) for x in own], len(shape))
        return [spread(columns[: len(columns) // 2], ()), spread(columns[len(columns) // 2 :], (width,))]

    return draws, *edit.calls(moments, *found[0])  # type: ignore[return-value]


def _is_independent(model: Model, var: Var) -> bool:
    """Whether each element is affine in one standard normal of its own."""
    steps, ends = conditioning.region_of(model, var)
    is_own = lambda e: (
        e.outvars[0].aval.shape == var.aval.shape and (e.primitive is not draw_p or law_of(e) is NORMAL)
    )
    is_plain = all(is_own(e) and (e.primitive is draw_p or is_elementwise(e)) for e in steps)
    return ends == [var] and is_plain and sum(e.primitive is draw_p for e in steps) == 1


def _compared(tolerance: float | None, model: Model, step: JaxprEqn) -> Offer:
    (smaller, larger, _), edit = ordered(step), Edit(model, step)
    for var, limit, sign in ((larger, smaller, 1), (smaller, larger, -1)):
        if var.aval.shape != step.outvars[0].aval.shape or not 1 < (var.aval.shape or [0])[-1] <= MAX_SIGNS:
            continue
        if (
            var in model.varying
            and not _is_independent(model, var)
            and (found := _moments(model, edit, step, var))
        ):
            mean = edit.call(lambda mean, limit, sign=sign: sign * (mean - limit), found[1], limit)
            edit.define(
                step.outvars[0],
                edit.draw(_signs(tolerance), found[0], [mean, found[2]], step.outvars[0].aval),
            )
            return edit.done()
    return None


def _mean_and_scale(model: Model, edit: Edit, var: Var) -> tuple[list[JaxprEqn], Var, Var]:
    draw, *steps = conditioning.region_of(model, var)[0]
    made = {step.outvars[0] for step in (draw, *steps)}
    known = list(dict.fromkeys(v for step in steps for v in step.invars if v not in made))
    affine = Program((*draw.outvars, *known), tuple(steps), (var,), {})
    zeros = lambda: jnp.zeros_like(draw.outvars[0].aval)
    at_zero = lambda *values: jax.jvp(lambda z: affine(z, *values)[0], [zeros()], [zeros() + 1])
    mean, slope = edit.calls(at_zero, *known)
    return [draw], mean, edit.call(jnp.abs, slope)


def _chosen(tolerance: float | None, model: Model, step: JaxprEqn) -> Offer:
    (var,), (axis,), edit = step.invars, step.params["axes"], Edit(model, step)
    size, are_independent = var.aval.shape[axis], _is_independent(model, var)
    if size < 3 or len(model.readers[var]) > 1:
        return None
    if are_independent:
        draws, *moments = _mean_and_scale(model, edit, var)
        mean, spread = (edit.call(lambda x: jnp.moveaxis(x, axis, -1), moment) for moment in moments)
    elif axis == var.aval.ndim - 1 and size <= MAX_SIGNS + 1 and (found := _moments(model, edit, step, var)):
        draws, mean, spread = found
    else:
        return None
    mean = edit.call(jnp.negative, mean) if step.primitive.name == "argmin" else mean
    law = _winner(size, are_independent, tolerance)
    edit.define(step.outvars[0], edit.draw(law, draws, [mean, spread], step.outvars[0].aval))
    return edit.done()


def _one_by_one(model: Model, step: JaxprEqn) -> Offer:
    """Correlated normals that are each cut into cells are drawn in turn, so that the first can be hidden."""
    for var in (var for var in step.invars if var in model.varying and var.aval.dtype.kind == "f"):
        steps, ends = conditioning.region_of(model, var)
        shape = var.aval.shape[: -1 if len(ends) == 1 else None]
        widths = [e.outvars[0].aval.size // math.prod(shape) for e in steps if e.primitive is draw_p]
        count = sum(end.aval.size for end in ends) // math.prod(shape)
        if not 1 < count <= min(sum(widths), MAX_SIGNS) or max(widths) == 1 or _is_independent(model, var):
            continue
        ends.sort(key=functools.partial(conditioning.is_lost, model))
        has_rows = (
            all(end.aval.shape[: len(shape)] == shape for end in ends)
            and max(widths) <= conditioning.MAX_DRAWS
        )
        if has_rows and (found := conditioning.by_row(model, steps, ends, shape)):
            return conditioning.in_order(model, step, steps, ends, *found, shape)
    return None


def with_orthants(program: Program, tolerance: float | None) -> tuple[Program, list[JaxprEqn]]:
    """The rewritten program, and its new draws whose laws are quadratures."""
    model, history = Model.of_sampler(program), History()
    offers = (COMPARISONS, _compared), (["argmax", "argmin"], _chosen)
    sweep(
        model,
        Phase("probit", [Rewrite(names, functools.partial(f, tolerance)) for names, f in offers]),
        history,
    )
    sweep(model, Phase("in order", [Rewrite(conditioning.LOSSY, _one_by_one)], revisits=False), History())
    return model.program, [
        step for change in history.changes for step in change.added if step.primitive is draw_p
    ]
