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
from jax.scipy.special import gammaln

from ppl._src.density.integrate.conjugate.editing import Edit, Member
from ppl._src.density.integrate.conjugate.pooling import (
    group_sums,
    log_gamma_mixture,
    log_multisets,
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
from ppl._src.laws.cdfs import steps
from ppl._src.laws.discrete import POISSON
from ppl._src.laws.law import Law, counts, safe_log, weighted
from ppl._src.special.logarithms import times_log


def _log_share(c: Any) -> Any:
    """log(c / (1 + c))."""
    return jnp.where(c > 1, -jnp.log1p(1 / jnp.where(c > 1, c, 1)), safe_log(c) - jnp.log1p(c))


def _shared(y: Any, a: Any, groups: Any, c: Any) -> Any:
    c = jnp.broadcast_to(c, y.shape)
    own = (times_log(y, c) - gammaln(y + 1)).sum()
    return own + log_gamma_mixture(a, group_sums(y, groups, a), jnp.log1p(group_sums(c, groups, a)))


NEGATIVE_BINOMIAL = Law(
    "gamma-Poisson",
    lambda y, a, c: (log_multisets(a, y) + weighted(y, _log_share(c)), -a * jnp.log1p(c)),
    counts(0),
    lambda a, c: (a <= 0) | (c < 0),
    log_tails=steps.negative_binomial(lambda c: (_log_share(c), -jnp.log1p(c))),
)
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
        values = [edit.draw(NEGATIVE_BINOMIAL, [hidden.draw, draw], parameters, draw.outvars[0].aval)]
    else:
        parts = [
            Member(d, d.outvars[0].aval, [edit.aligned(d, 1, edit.numbers(t)), edit.aligned(d, 1)])
            for t, d in arrivals
        ]
        values = edit.pooled(_SHARED, hidden.draw, [a], parts)
    for (_, draw), value in zip(arrivals, values):
        edit.define(draw.outvars[0], value)
    return edit.done()
