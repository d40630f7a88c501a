"""A hidden count of which each item is kept by chance.

A Poisson count splits into independent Poisson counts. Of a binomial's trials, each is kept, dropped or was
never a success. A gamma-Poisson stays one, if what was dropped is not seen.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import nn
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.model import Model
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.count_sums import TALLIES
from ppl._src.laws.discrete import BINOMIAL, BINOMIAL_OF_LOGS, COINS, GAMMA_POISSON, POISSON
from ppl._src.laws.law import law_of, parameter_axes
from ppl._src.laws.multivariate import MULTINOMIAL


def _copies(model: Model, var: Var) -> dict[Var, None]:
    return model.downstream([var], lambda step: model.is_copy(step) and step.outvars[0].aval.dtype != bool)


def _chance(model: Model, edit: Edit, draw: JaxprEqn) -> Var:
    """The last parameter, as the draw's law reads it. A plain curve is left in sight of the links."""
    p = edit.parameter(draw, 2)
    if law_of(draw) is BINOMIAL_OF_LOGS:
        return edit.call(jnp.exp, p)
    if model.ranges[draw.invars[2]].within(0, 1):
        return p
    if law_of(draw) is COINS:
        return edit.call(lambda p: jnp.where(p < 0, 0, jnp.where(p > 1, 1, p)), p)
    return edit.call(lambda p: p * jnp.where((p < 0) | (p > 1), jnp.nan, jnp.ones_like(p)), p)


def thinned(model: Model, hidden: JaxprEqn) -> Offer:
    if not model.is_draw(hidden, POISSON, GAMMA_POISSON, BINOMIAL, COINS):
        return None
    counts = _copies(model, hidden.outvars[0])
    readers = [
        step for var in counts for step in model.readers[var] if not step or step.outvars[0] not in counts
    ]
    keeps = lambda step: (
        step
        and model.is_draw(step, BINOMIAL, BINOMIAL_OF_LOGS, COINS, MULTINOMIAL, TALLIES)
        and step.invars[2] not in counts
    )
    if (draw := next(filter(keeps, readers), None)) is None or not model.in_same_plates(hidden, draw):
        return None
    (kept,), law, edit = draw.outvars, law_of(hidden), Edit(model, draw)
    shape, own = hidden.outvars[0].aval.shape, _copies(model, kept)
    is_rest = lambda step: (
        step and step.primitive.name == "sub" and step.invars[0] in counts and step.invars[1] in own
    )
    rests = [step for step in readers if step is not draw]
    is_aligned = (
        all(own == axis or shape[axis] == 1 for axis, own in parameter_axes(draw, 1).items())
        if kept.aval.shape[: kept.aval.ndim - law_of(draw).event_rank] == shape
        else False
    )
    if (
        not is_aligned
        or not all(map(is_rest, rests))
        or (rests and (law is GAMMA_POISSON or law_of(draw).event_rank))
    ):
        return None
    if rests and draw.invars[2] in model.downstream(step.outvars[0] for step in rests):
        return None
    *first, scale = (edit.parameter(hidden, place) for place in range(1, len(hidden.invars)))
    if law_of(draw).event_rank:
        if law is not POISSON:
            return None
        shares = lambda w: (
            nn.softmax(w)[..., :-1]
            if law_of(draw) is TALLIES
            else w / jnp.where((w < 0).any(-1, keepdims=True), jnp.nan, w.sum(-1, keepdims=True))
        )
        rates = edit.call(lambda rate, w: rate[..., None] * shares(w), scale, edit.parameter(draw, 2))
        edit.define(kept, edit.draw(POISSON, [hidden, draw], [rates], kept.aval))
        return edit.done()
    p, scale = _chance(model, edit, draw), _chance(model, edit, hidden) if law in (BINOMIAL, COINS) else scale
    value = edit.draw(law, [hidden, draw], [*first, edit.call(jnp.multiply, scale, p)], kept.aval, 0)
    edit.define(kept, value)
    if rests and law is POISSON:
        parameters = [edit.call(lambda rate, p: rate * (1 - p), scale, p)]
    elif rests:
        left = lambda n, y, q, p: (jnp.floor(n) - y, q * (1 - p) / jnp.where(q * p == 1, 1, 1 - q * p))
        parameters = edit.calls(left, *first, value, scale, p)
    for step in rests[:1]:
        rest = edit.draw(
            COINS if law is BINOMIAL else law, [hidden, draw], parameters, step.outvars[0].aval, 1
        )
    for step in rests:
        edit.define(
            step.outvars[0], edit.call(lambda x, step=step: x.astype(step.outvars[0].aval.dtype), rest)
        )
    return edit.done()
