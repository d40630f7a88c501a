"""Gammas as shares of their total.

For u ~ Gamma(a) and v ~ Gamma(b), u / (u + v) is Beta(a, b); known factors of u and v shift its logit.
For a vector g ~ Gamma(alpha), g / sum(g) is Dirichlet(alpha); it may have one scalar factor.
Nothing else may read the gammas or their total.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import nn
from jax.extend.core import JaxprEqn, Var
from jax.scipy.special import logit

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.conjugate.powers import (
    Power,
    as_gamma,
    concentration,
    powers,
    powers_of_gammas,
    set_to_one,
)
from ppl._src.density.model import Model
from ppl._src.density.trails import (
    Trail,
    axis_along,
    extensions,
    long_axes,
    only_moves,
)
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import BETA
from ppl._src.laws.law import law_of
from ppl._src.laws.multivariate import DIRICHLET


def gamma_shares(model: Model, draw: JaxprEqn) -> Offer:
    if (hidden := as_gamma(model, draw)) is None:
        return None
    is_plain = lambda trail: trail.form == Power() and not trail.may_repeat
    for trail in filter(is_plain, extensions(model, hidden, powers(model))):
        by_name = {reader and reader.primitive.name: reader for reader in model.readers[trail.end]}
        division, total = by_name.get("div"), by_name.get("add") or by_name.get("reduce_sum")
        if not (
            division and total and len(model.readers[trail.end]) == 2 and division.invars[0] is trail.end
        ):
            continue
        moves = lambda equation, position, form: form if only_moves(equation, position) else None
        divisor = extensions(model, Trail(trail.draw, total.outvars[0], True), moves)[-1]
        (result,) = division.outvars
        if model.only_reader(divisor.end) != division or result.aval.shape != trail.end.aval.shape:
            continue
        edit = Edit(model, division)
        if total.primitive.name == "reduce_sum":
            share = _dirichlet(model, edit, trail, [total, *divisor.steps])
        else:
            others = [
                other
                for other in filter(is_plain, powers_of_gammas(model))
                if model.only_reader(other.end) is total
            ]
            share = _beta(model, edit, trail, others[0]) if others and not divisor.steps else None
        if share:
            edit.define(result, share)
            return edit.done()
    return None


def _factors(trail: Trail) -> list[Var]:
    """The known operands of the arithmetic along the trail."""
    steps = [(step, var) for step, var in trail.links() if not only_moves(step, step.invars.index(var))]
    return [operand for step, var in steps for operand in step.invars if operand is not var]


def _is_bare(trail: Trail) -> bool:
    return all(only_moves(step, step.invars.index(var)) for step, var in trail.links())


def _beta(model: Model, edit: Edit, first: Trail, second: Trail) -> Var | None:
    aval = first.end.aval
    if second.end.aval.shape != aval.shape or not model.in_same_plates(first.draw, second.draw):
        return None
    shapes = [edit.moved(trail, concentration(edit, trail)) for trail in (first, second)]
    share = edit.draw(BETA, [first.draw, second.draw], shapes, aval)
    if law_of(first.draw) is law_of(second.draw) and _is_bare(first) and _is_bare(second):
        return share
    set_to_one(edit, first)
    set_to_one(edit, second)
    return edit.call(
        lambda share, c, d: nn.sigmoid(logit(share) + jnp.log(c / d)), share, first.end, second.end
    )


def _dirichlet(model: Model, edit: Edit, trail: Trail, steps: list[JaxprEqn]) -> Var | None:
    axis, *more = steps[0].params["axes"] or (0, 0)
    others = [other for other in long_axes(trail.end) if other != axis]
    is_aligned = all(axis_along(model, steps, trail.end, other) == other for other in others)
    if more or not is_aligned or any(factor.aval.size > 1 for factor in _factors(trail)):
        return None
    set_to_one(edit, trail)

    def last(alpha: Any, factor: Any) -> Any:
        return jnp.moveaxis(jnp.where(jnp.isfinite(factor) & (factor != 0), alpha, jnp.nan), axis, -1)

    alpha = edit.call(last, edit.moved(trail, concentration(edit, trail)), trail.end)
    like = edit.call(lambda factor: jnp.moveaxis(factor, axis, -1), trail.end)
    return edit.call(
        lambda x: jnp.moveaxis(x, -1, axis), edit.draw(DIRICHLET, [trail.draw], [alpha], like.aval)
    )
