"""The winner of a race: `argmax(offset + scale * gumbel)` is categorical, with logits `offset / scale`.

The scale must be positive, and the same along the axis; for `argmin` it must be negative. Entries may be
masked by `where` with an infinity. A Gumbel is minus the log of an exponential, so `-log(-log(uniform))` and
`argmin(exponential / rate)` are covered too. Nothing else may read the noise, and no two entries share it.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import varies_along
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.conjugate.powers import Power, as_gamma, raised, set_to_one
from ppl._src.density.model import Model
from ppl._src.density.trails import (
    Trail,
    axis_along,
    extensions,
    long_axes,
    places_read,
)
from ppl._src.ir.editor import Editor
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import EXPONENTIAL, GUMBEL, UNIFORM
from ppl._src.laws.discrete import categorical
from ppl._src.laws.law import law_of, safe_log


def _advance(model: Model, equation: JaxprEqn, position: int, form: Power) -> Power | None:
    """An `Advance` for the scores of a race.

    On the log scale the exponent leaves out the factors, which need not be known at trace time.
    """
    name = equation.primitive.name
    if not form.is_log:
        return raised(model, equation, position, form)
    if name == "select_n" and position:
        graph, others = model.graph, [v for i, v in enumerate(equation.invars) if i not in (0, position)]
        return form if all(graph.is_static(v) and np.isinf(graph.static(v)).all() for v in others) else None
    if name == "mul" or (name, position) == ("div", 0):
        return form
    return None if name == "exp" else raised(model, equation, position, form)


def arg_max(model: Model, draw: JaxprEqn) -> Offer:
    if law_of(draw) not in (GUMBEL, EXPONENTIAL, UNIFORM) or (noise := as_gamma(model, draw)) is None:
        return None
    trail = extensions(model, noise, functools.partial(_advance, model))[-1]
    race = model.only_reader(trail.end, "argmax", "argmin", "sort", "top_k")
    if race and race.primitive.name in ("sort", "top_k") and not _gives_places(model, race, trail.end):
        return None
    return _as_categorical(model, trail, race) if race and not trail.may_repeat else None


def _gives_places(model: Model, race: JaxprEqn, scores: Var) -> bool:
    """Whether only the order is read, as that of `argsort`."""
    if len(race.outvars) != 2 or model.readers[race.outvars[0]] or race.invars[0] is not scores:
        return False
    iota = model.graph.maker(race.invars[-1], ["iota"])
    return race.primitive.name == "top_k" or bool(
        iota and iota.params["dimension"] == race.params["dimension"]
    )


def _ranked(model: Model, edit: Edit, trail: Trail, race: JaxprEqn, logits: Var, axis: int) -> None:
    """The order of finishing is that of picks without replacement, as far as it is read."""
    order = race.outvars[1]
    count = 1 + max(places_read(model, order, axis))

    def ranking(keys: Any, logits: Any) -> Any:
        logits = jnp.moveaxis(jnp.broadcast_to(logits, trail.end.aval.shape), axis, -1)
        rows = logits.reshape(-1, logits.shape[-1])
        picks = jax.vmap(lambda key, row: random.categorical(key, row, shape=(count,), replace=False))
        first = picks(random.split(keys.ravel()[0], len(rows)), rows).reshape(*logits.shape[:-1], count)
        rest = [(0, 0)] * (first.ndim - 1) + [(0, order.aval.shape[axis] - count)]
        return jnp.moveaxis(jnp.pad(first, rest), -1, axis).astype(order.aval.dtype)

    edit.define(order, edit.call(ranking, trail.draw.invars[0], logits))


def _as_categorical(model: Model, trail: Trail, race: JaxprEqn) -> Offer:
    shape, params, winner = trail.end.aval.shape, race.params, race.outvars[-1]
    axis = params.get("axes", [params.get("dimension", params.get("axis", -1))])[0] % len(shape)
    edit, sign = Edit(model, race), 1 if race.primitive.name in ("argmax", "top_k") else -1
    set_to_one(edit, trail)  # which leaves the offsets, or else the factors of g**exponent
    slope, factor = -trail.form.exponent * sign, None
    if not trail.form.is_log:
        factor = edit.call(lambda c: c if slope > 0 else -c, trail.end)
        logits = edit.call(lambda c: safe_log(c) / -trail.form.exponent, factor)
    elif slope == sign == 1 and [step.primitive.name for step in trail.steps] == ["add"]:
        # The program's own logits, so that a `log` of weights, or of a Dirichlet, stays in sight.
        (own,) = (var for var in trail.steps[0].invars if var is not trail.start)
        logits = edit.call(lambda x: jnp.broadcast_to(x, shape), own)
    elif scale := _scale(model, edit, trail, axis):
        factor = edit.call(lambda scale: slope * scale, scale)
        logits = edit.call(lambda x, scale: _divided(sign * x, scale), trail.end, factor)
    else:
        return None
    if len(race.outvars) > 1:
        _ranked(model, edit, trail, race, logits, axis)
    else:
        edit.define(
            winner,
            edit.draw(categorical(axis - len(shape), shape[axis]), [trail.draw], [logits], winner.aval),
        )
    replacement, trial = edit.done(), Editor(model.snapshot())
    trial.apply(replacement)
    trial.tidy()  # the factor is only seen to be static once the noise is gone
    is_negative = factor and trial.graph.is_static(factor) and (trial.graph.static(factor) < 0).any()
    return None if is_negative else replacement


def _divided(offset: Any, scale: Any) -> Any:
    """`offset / scale`, with an infinite offset kept out of the scale's gradient."""
    is_masked = jnp.isinf(offset)
    quotient = jnp.where(is_masked, offset, jnp.where(is_masked, 0, offset) / scale)
    return jnp.where(scale > 0, quotient, jnp.nan)


def _scale(model: Model, edit: Edit, trail: Trail, axis: int) -> Var | None:
    """The product of the factors since the last `log`, unless one of them varies along the axis."""
    links = list(trail.links())
    first = max((i + 1 for i, step in enumerate(trail.steps) if step.primitive.name == "log"), default=0)
    scale = edit.call(lambda: jnp.ones((), trail.end.aval.dtype))
    for index, (step, var) in list(enumerate(links))[first:]:
        if step.primitive.name not in ("mul", "div"):
            scale = edit.moved(Trail(trail.draw, var, None, (step,)), scale)
            continue
        factor = step.invars[1 - step.invars.index(var)]
        for along in long_axes(factor):
            lands = axis_along(model, trail.steps[index + 1 :], step.outvars[0], along)
            if varies_along(model.graph, factor, along) and lands in (None, axis):
                return None
        apply = jnp.multiply if step.primitive.name == "mul" else jnp.divide
        shape = step.outvars[0].aval.shape if scale.aval.shape or factor.aval.shape else ()
        scale = edit.call(lambda s, c, f=apply, to=shape: jnp.broadcast_to(f(s, c), to), scale, factor)
    return scale
