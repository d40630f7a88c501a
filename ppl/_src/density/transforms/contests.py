"""One draw compared with another, where only who won is seen.

If both are one power of a gamma, times known factors, then dividing by one leaves their ratio against a
known limit.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.conjugate.powers import (
    Power,
    as_gamma,
    concentration,
    number,
    raised,
    set_to_one,
)
from ppl._src.density.integrate.sums.terms import terms_at
from ppl._src.density.measures.finding import pushforward
from ppl._src.density.model import Model
from ppl._src.density.trails import MOVES, Trail, extensions
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import (
    CHI_SQUARE,
    EXPONENTIAL,
    FISHER,
    GAMMA,
    GUMBEL,
    LOG_GAMMA,
    LOGISTIC,
    NORMAL,
)
from ppl._src.laws.law import law_of


class _Scaled(NamedTuple):
    """A `Power` whose exponent is also multiplied or divided by values that are not known at trace time."""

    power: Power
    by: tuple[tuple[str, Var], ...] = ()


def _side(model: Model, var: Var, reader: JaxprEqn) -> Trail | None:
    def advance(step: JaxprEqn, position: int, form: _Scaled) -> _Scaled | None:
        name, other = step.primitive.name, step.invars[position - 1]
        if name in MOVES or step.outvars[0].aval.shape != step.invars[position].aval.shape:
            return None
        scales = (
            name == "mul" or (name, position) == ("div", 0)
            if form.power.is_log
            else (name, position) == ("pow", 0)
        )
        if scales and number(model, other) is None:
            return form._replace(by=(*form.by, ("div" if name == "div" else "mul", other)))
        power = raised(model, step, position, form.power)
        return power and form._replace(power=power)

    starts = filter(None, (as_gamma(model, draw) for draw in model.cone(reader)))
    trails = (t for s in starts for t in extensions(model, Trail(s.draw, s.start, _Scaled(s.form)), advance))
    return next((trail for trail in trails if trail.end is var and model.only_reader(var)), None)


def _have_one_form(model: Model, one: _Scaled, other: _Scaled) -> bool:
    same = lambda a, b: a[0] == b[0] and model.are_equal(a[1], b[1])
    return one.power == other.power and len(one.by) == len(other.by) and all(map(same, one.by, other.by))


def _set(edit: Edit, trail: Trail, log: Var) -> None:
    """Gives the trail's gamma the value whose log this is."""
    law = law_of(trail.draw)
    values = {
        LOG_GAMMA: lambda x: x,
        GUMBEL: jnp.negative,
        CHI_SQUARE: lambda x: 2 * jnp.exp(x),
        GAMMA: jnp.exp,
        EXPONENTIAL: jnp.exp,
    }
    edit.define(trail.start, edit.call(values.get(law, lambda x: -jnp.exp(x)), log))


def contest(model: Model, comparison: JaxprEqn) -> Offer:
    sides = comparison.invars
    if not model.varying.issuperset(sides) or sides[0].aval.shape != sides[1].aval.shape:
        return None
    one, other = (_side(model, var, comparison) for var in sides)
    if not (
        one
        and other
        and _have_one_form(model, one.form, other.form)
        and model.in_same_plates(one.draw, other.draw)
    ):
        return None
    edit, draws, aval = Edit(model, comparison), [one.draw, other.draw], one.start.aval
    if all(law_of(draw) not in (GAMMA, LOG_GAMMA, CHI_SQUARE) for draw in draws):
        log = edit.draw(LOGISTIC, draws, [], aval)
    else:
        a, b = (concentration(edit, trail) for trail in (one, other))
        ratio = edit.draw(FISHER, draws, [edit.call(lambda x: 2 * x, shape) for shape in (a, b)], aval)
        log = edit.call(lambda f, a, b: jnp.log(f * (a / b)), ratio, a, b)
    _set(edit, one, log)
    set_to_one(edit, other)
    return edit.done()


def stacked_field(model: Model, race: JaxprEqn) -> Offer:
    """`argmin` of exponentials that were drawn apart and then stacked: they become one draw."""
    joined = model.graph.maker(race.invars[0], ("concatenate", "stack"), ())
    if joined is None or not model.only_reader(race.invars[0]):
        return None
    ends = [model.graph.origin(var, ["broadcast_in_dim"]) for var in joined.invars]
    readers = [model.only_reader(var) for var in ends]
    sides = [
        reader and var.aval.size == part.aval.size and _side(model, var, reader)
        for var, part, reader in zip(ends, joined.invars, readers)
    ]
    trails = [side for side in sides if side and law_of(side.draw) not in (GAMMA, LOG_GAMMA, CHI_SQUARE)]
    if len(trails) < len(sides) or not all(
        _have_one_form(model, trails[0].form, trail.form) for trail in trails
    ):
        return None
    (exponent, is_log), by = trails[0].form
    if any(var.aval.size > 1 for _, var in by) or not model.in_same_plates(*(trail.draw for trail in trails)):
        return None
    edit = Edit(model, race)
    for trail in trails:
        set_to_one(edit, trail)

    def whole(known: Any, noise: Any, *factors: Any) -> Any:
        log = -exponent * noise
        for (name, _), factor in zip(by, factors):
            log = getattr(lax, name)(log, factor.reshape(()))
        return known + log if is_log else jnp.log(known) + log

    noise = edit.draw(GUMBEL, [trail.draw for trail in trails], [], race.invars[0].aval)
    edit.define(race.invars[0], edit.call(whole, edit.again(joined), noise, *(var for _, var in by)))
    return edit.done()


def of_logs(model: Model, comparison: JaxprEqn) -> Offer:
    """`exp(a) < exp(b)` is `a < b`."""
    makers = [model.graph.maker(var, ["exp"]) for var in comparison.invars]
    logs = [
        maker.invars[0]
        for maker in makers
        if maker and pushforward(model, maker.invars[0], model.cone(comparison))
    ]
    return (
        model.rewrite(comparison, getattr(lax, comparison.primitive.name), logs) if len(logs) == 2 else None
    )


def duel(model: Model, race: JaxprEqn) -> Offer:
    """`argmax` of two normals is a comparison."""
    (x,), (axis,), (winner,) = race.invars, race.params["axes"], race.outvars
    if x.aval.shape[axis] != 2 or not any(law_of(t.draw) is NORMAL for t in terms_at(model, x, race)):
        return None
    beats = lax.gt if race.primitive.name == "argmax" else lax.lt
    second_wins = lambda x: beats(*(lax.index_in_dim(x, place, axis, False) for place in (1, 0)))
    return model.rewrite(race, lambda x: second_wins(x).astype(winner.aval.dtype), [x])
