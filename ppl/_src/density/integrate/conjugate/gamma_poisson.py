"""Poisson counts whose rates are known factors c times a hidden g ~ Gamma(a).

A count with a gamma of its own is negative binomial:

    p(y) = Gamma(a + y) / (Gamma(a) y!) * c**y / (1 + c)**(a + y).

Counts that share one, with totals Y and C, are scored together:

    p(y) = prod(c**y / y!) * Gamma(a + Y) / (Gamma(a) * (1 + C)**(a + Y)).

Nothing but the rates may read g, and no factor may depend on a count that shares its gamma.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.density.integrate.conjugate.editing import Edit, Member
from ppl._src.density.integrate.conjugate.pooling import (
    gamma_posterior,
    group_sums,
    of_groups,
    pooled_law,
)
from ppl._src.density.integrate.conjugate.powers import Power, as_gamma, concentration, powers, set_to_one
from ppl._src.density.model import Model
from ppl._src.density.trails import (
    Trail,
    arrivals_of,
    is_private,
)
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.discrete import GAMMA_POISSON, POISSON
from ppl._src.laws.law import counts


def _shared(y: Any, a: Any, groups: Any, c: Any) -> Any:
    c = jnp.broadcast_to(c, y.shape)
    mean, ratio = gamma_posterior(a, group_sums(y, groups, a), group_sums(c, groups, a))
    return POISSON.log_density(y, c * of_groups(mean, groups)).sum() + ratio.sum()


_SHARED = pooled_law(
    "Poisson with a shared gamma", _shared, counts(0), lambda a, _, c: (a <= 0).any() | (c < 0).any()
)


def gamma_poisson(model: Model, draw: JaxprEqn) -> Offer:

    def is_rate(trail: Trail, reader: JaxprEqn) -> bool:
        return model.is_draw(reader, POISSON) and trail.form == Power()

    if (hidden := as_gamma(model, draw)) is None:
        return None
    arrivals = arrivals_of(model, hidden, powers(model), is_rate)
    if not arrivals or not model.in_same_plates(hidden.draw, *(draw for _, draw in arrivals)):
        return None
    trail, draw = arrivals[0]
    edit = Edit(model, draw)
    set_to_one(edit, hidden)
    a = concentration(edit, hidden)
    if is_private(arrivals):
        parameters = [edit.aligned(draw, 1, edit.moved(trail, a)), edit.aligned(draw, 1)]
        values = [edit.draw(GAMMA_POISSON, [hidden.draw, draw], parameters, draw.outvars[0].aval)]
    else:
        parts = [
            Member(d, d.outvars[0].aval, [edit.aligned(d, 1, edit.numbers(t)), edit.aligned(d, 1)])
            for t, d in arrivals
        ]
        values = edit.pooled(_SHARED, hidden.draw, [a], parts)
    for (_, draw), value in zip(arrivals, values):
        edit.define(draw.outvars[0], value)
    return edit.done()
