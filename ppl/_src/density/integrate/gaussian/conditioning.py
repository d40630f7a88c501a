"""Correlated normals of which one is censored, rounded or compared, while the others are seen.

Each row is drawn again in order, with that one last: given the others, it is a normal of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.linearity import is_affine
from ppl._src.analysis.narrow import run_narrow
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.gaussian.opening import with_covariance
from ppl._src.density.measures.finding import pushforward
from ppl._src.density.model import Model
from ppl._src.density.rows import rows_behind
from ppl._src.ir.markers import batched, draw_p
from ppl._src.ir.primitives import COMPARISONS
from ppl._src.ir.program import Program, bind, reachable
from ppl._src.ir.rewriting import Offer
from ppl._src.ir.stage import program_of
from ppl._src.laws.continuous import NORMAL
from ppl._src.laws.law import law_of
from ppl._src.laws.multivariate import MULTIVARIATE_NORMAL

LOSSY = (*COMPARISONS, "max", "min", "floor", "ceil", "round", "sign", "lookup", "convert_element_type")
MAX_DRAWS = 16  # in a row


def _affine(model: Model, draws: Sequence[JaxprEqn]) -> dict[Var, None]:
    """The draws, and what is affine in them."""
    found = dict.fromkeys(draw.outvars[0] for draw in draws)
    reached = model.downstream(found, lambda step: step.primitive is not draw_p)
    for step in sorted(
        {model.graph.producer[var] for var in reached if var not in found}, key=model.rank.__getitem__
    ):
        if not found.keys().isdisjoint(step.invars) and is_affine(step, found):
            found[step.outvars[0]] = None
    return found


def region_of(model: Model, var: Var) -> tuple[list[JaxprEqn], list[Var]]:
    """The steps that are affine in the normals behind the variable, and their results that others read."""
    normals = [
        draw
        for draw in model.draws(NORMAL, MULTIVARIATE_NORMAL)
        if draw.outvars[0].aval.size >= var.aval.size
    ]
    affine = _affine(model, normals)
    inner = lambda v: [] if model.graph.producer[v].primitive is draw_p else model.graph.producer[v].invars
    around = lambda v: [
        *inner(v),
        *(e.outvars[0] for e in model.readers[v] if e and e.primitive is not draw_p),
    ]
    members = reachable([var], lambda v: filter(affine.__contains__, around(v))) if var in affine else {}
    steps = sorted((model.graph.producer[member] for member in members), key=model.rank.__getitem__)
    is_inner = lambda step: step and step.primitive is not draw_p and step.outvars[0] in members
    return steps, [
        step.outvars[0] for step in steps if not all(map(is_inner, model.readers[step.outvars[0]]))
    ]


def are_correlated(model: Model, one: Var, other: Var) -> bool:
    """Whether both are affine in normal draws of which they share some."""
    return other in (step.outvars[0] for step in region_of(model, one)[0])


def is_lost(model: Model, var: Var) -> bool:
    """Whether it goes on to a step that loses information, and is not returned on the way."""
    onward = model.downstream(
        [var],
        lambda e: e.primitive.name in ("exp", "logistic", "mul", "div", "add", "copy", "broadcast_in_dim"),
    )
    readers = [step for v in onward for step in model.readers[v]]
    loses = lambda e: e.primitive.name in (*LOSSY[:-1], "select_n") or e.outvars[0].aval.dtype.kind in "iub"
    return None not in readers and any(map(loses, readers))


def conditioned(model: Model, equation: JaxprEqn) -> Offer:
    for operand in (var for var in equation.invars if var in model.varying and var.aval.dtype.kind == "f"):
        last = model.graph.origin(operand, ("exp", "logistic", "broadcast_in_dim", "copy"))
        steps, ends = region_of(model, last)
        lost = [end for end in ends if is_lost(model, end)]
        if len(lost) != 1:
            continue
        (last,), seen = lost, [end for end in ends if end not in lost]
        shape, draws = last.aval.shape, [step for step in steps if step.primitive is draw_p]
        count, width = (
            sum(var.aval.size for var in own) // last.aval.size
            for own in (ends, (d.outvars[0] for d in draws))
        )
        is_done = count == width and pushforward(model, last, model.cone(model.graph.producer[last]))
        if (
            is_done
            or not count <= width <= MAX_DRAWS
            or any(end.aval.shape[: len(shape)] != shape for end in seen)
        ):
            continue
        if found := by_row(model, steps, ends, shape):
            return in_order(model, equation, steps, [*seen, last], *found, shape)
    return None


def by_row(
    model: Model, steps: Sequence[JaxprEqn], ends: Sequence[Var], shape: tuple[int, ...]
) -> tuple[list[Var], Any] | None:
    """If each row has normals of its own: what else the steps read, and each draw's axes of rows."""
    rows, made = rows_behind(model, ends, shape), {step.outvars[0] for step in steps}
    known = [var for step in steps for var in step.invars[step.primitive is draw_p :] if var not in made]
    draws = {step for step in steps if step.primitive is draw_p}
    if rows and draws <= set(rows.draws) and model.downstream(made).keys().isdisjoint(known):
        return list(dict.fromkeys(known)), dict(zip(rows.draws, rows.places))
    return None


def loadings(
    steps: Sequence[JaxprEqn], ends: Sequence[Var], known: Sequence[Var], places: Any, rank: int, *values: Any
) -> list[Any]:
    """Each row's means, and its weights on each of its standard normals, as narrow as they can be."""
    draws = [step for step in steps if step.primitive is draw_p]

    def coloured(noise: Sequence[Any], *values: Any) -> list[Any]:
        def binder(step: JaxprEqn, operands: list[Any]) -> list[Any]:
            if step.primitive is not draw_p or law_of(step) is NORMAL:
                return [noise[draws.index(step)]] if step.primitive is draw_p else bind(step, operands)
            in_axes = tuple((0, *axes[1:]) for axes in step.params["in_axes"])
            return [batched(with_covariance, in_axes)(noise[draws.index(step)], *operands[1:])]

        keys = dict.fromkeys(draw.invars[0] for draw in draws)
        return Program(tuple(known), tuple(steps), tuple(ends), dict(keys))(*values, binder=binder)

    types, given = [draw.outvars[0].aval for draw in draws], [var.aval for var in known]
    shapes = [
        [1 if axis in places[d] else size for axis, size in enumerate(d.outvars[0].aval.shape)] for d in draws
    ]
    slopes = lambda noise, *values: jax.jvp(
        lambda z: coloured(z, *values), [[jnp.zeros_like(z) for z in noise]], [noise]
    )[1]
    mean, slope = (program_of(function, types, *given)[0] for function in (coloured, slopes))

    def at(program: Program, flat: Any) -> Any:
        parts = jnp.split(flat, np.cumsum(list(map(math.prod, shapes)))[:-1])
        found = run_narrow(
            program, [*(x.reshape(s).astype(t.dtype) for x, s, t in zip(parts, shapes, types)), *values], []
        )
        spread = (
            jnp.broadcast_to(x, (x.shape or (1,) * rank)[:rank] + end.aval.shape[rank:])
            for x, end in zip(found, ends)
        )
        return [column for x in spread for column in jnp.moveaxis(x.reshape(*x.shape[:rank], -1), -1, 0)]

    basis = jnp.eye(sum(map(math.prod, shapes)), dtype=ends[-1].aval.dtype)
    return [*at(mean, 0 * basis[0]), *jax.vmap(lambda flat: at(slope, flat), out_axes=-1)(basis)]


def _triangular(*weights: Any) -> list[Any]:
    """By Gram and Schmidt's method: each row of the Cholesky factor of the weights' covariance, in turn."""
    directions, entries = list[Any](), []
    for rest in weights:
        for direction in directions:
            entries.append((rest * direction).sum(-1))
            rest = rest - entries[-1][..., None] * direction
        entries.append(jnp.sqrt(jnp.square(rest).sum(-1)))
        directions.append(rest / entries[-1][..., None])
    return entries


def in_order(
    model: Model,
    equation: JaxprEqn,
    steps: Sequence[JaxprEqn],
    ends: Sequence[Var],
    known: Sequence[Var],
    places: Any,
    shape: tuple[int, ...],
) -> Offer:
    """Draws each row's ends in turn, each with one normal of its own. The rows have this shape."""
    edit, aval = Edit(model, equation), ends[-1].aval.update(shape=shape, weak_type=False)
    found = edit.calls(lambda *values: loadings(steps, ends, known, places, len(shape), *values), *known)
    count, draws = len(found) // 2, [step for step in steps if step.primitive is draw_p]
    entries, noise, columns = iter(edit.calls(_triangular, *found[count:])), list[Var](), []
    for index, mean in enumerate(found[:count]):
        for z in noise:
            mean = edit.call(lambda mean, weight, z: mean + weight * z, mean, next(entries), z)
        noise.append(edit.draw(NORMAL, draws, [], aval, index))
        columns.append(edit.call(lambda mean, scale, z: mean + scale * z, mean, next(entries), noise[-1]))
    for end in ends:
        own = [columns.pop(0) for _ in range(end.aval.size // aval.size)]
        joined = lambda *xs, aval=end.aval: (
            (jnp.stack(xs, -1) if len(xs) > 1 else xs[0]).reshape(aval.shape).astype(aval.dtype)
        )
        edit.define(end, edit.call(joined, *own))
    return edit.done()
