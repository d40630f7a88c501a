"""Gammas u ~ Gamma(b) over a hidden g ~ Gamma(a), to any fixed power and times known factors.

With a gamma of its own, u / g is b / a times a draw from Fisher's F(2b, 2a). The elements x that share one,
with totals B and X, have an inverted Dirichlet law:

    p(x) = prod(x**(b - 1) / Gamma(b)) * Gamma(a + B) / (Gamma(a) * (1 + X)**(a + B)).

Nothing else may read u or g. An exponential over a gamma, which has the Lomax law, is the case b = 1.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit, Member
from ppl._src.density.integrate.conjugate.pooling import (
    gamma_posterior,
    group_sums,
    of_groups,
    pooled_law,
)
from ppl._src.density.integrate.conjugate.powers import (
    Power,
    as_gamma,
    concentration,
    meetings,
    powers_of_gammas,
    set_to_one,
)
from ppl._src.density.model import Model, is_elementwise
from ppl._src.density.trails import (
    Trail,
)
from ppl._src.ir.primitives import COMPARISONS, REARRANGING
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import FISHER
from ppl._src.laws.law import positive
from ppl._src.special.saddle import log_gamma_density


def _shared(x: Any, a: Any, groups: Any, b: Any) -> Any:
    b = jnp.broadcast_to(b, x.shape)
    mean, ratio = gamma_posterior(a, group_sums(b, groups, a), group_sums(x, groups, a))
    rates = of_groups(mean, groups)
    return (sum(log_gamma_density(x * rates, b)) + jnp.log(rates)).sum() + ratio.sum()


_SHARED = pooled_law(
    "inverted Dirichlet",
    _shared,
    positive(lambda a, _, b: b > 1),
    lambda a, _, b: (a <= 0).any() | (b <= 0).any(),
)


def _are_opposite(form: Power, other: Power) -> bool:
    return form == other._replace(exponent=-other.exponent)


def ratios_over(model: Model, hidden: Trail) -> list[tuple[Trail, Trail]]:
    """The trails of the hidden gamma and of each numerator, if nothing else reads it."""
    numerators = lambda: [trail for trail in powers_of_gammas(model) if not trail.may_repeat]
    return meetings(model, hidden, numerators, _are_opposite)


def _is_censored(model: Model, var: Var) -> bool:
    """Then the gamma is a frailty, and is integrated out once the censoring is known."""
    later = model.downstream([var], lambda step: is_elementwise(step) or step.primitive.name in REARRANGING)
    return any(
        step and step.primitive.name in ("min", "reduce_min", *COMPARISONS)
        for v in later
        for step in model.readers[v]
    )


def gamma_ratio(model: Model, draw: JaxprEqn) -> Offer:
    if (hidden := as_gamma(model, draw)) is None:
        return None
    if not (pairs := ratios_over(model, hidden)):
        return None
    (trail, numerator), *others = pairs
    is_private = not (others or trail.may_repeat)
    if is_private and numerator.form.exponent < 0:  # it is simpler the other way up
        return None
    if not is_private and _is_censored(model, trail.end) and not model.readers[trail.end].count(None):
        return None
    edit = Edit(model, trail.steps[-1])
    set_to_one(edit, hidden)
    a = concentration(edit, hidden)
    shape_of = lambda trail, edit=edit: edit.moved(trail, concentration(edit, trail))
    if is_private:
        ratios = [_private(edit, trail, numerator, edit.moved(trail, a), shape_of(numerator))]
    else:
        parts = [Member(top.draw, top.end.aval, [edit.numbers(t), shape_of(top)]) for t, top in pairs]
        ratios = edit.pooled(_SHARED, hidden.draw, [a], parts)
    for (_, numerator), ratio in zip(pairs, ratios):
        _scale(edit, numerator, ratio)
    return edit.done()


def _private(edit: Edit, trail: Trail, numerator: Trail, a: Var, b: Var) -> Var:
    freedoms = [edit.call(lambda shape: 2 * shape, shape) for shape in (b, a)]
    f = edit.draw(FISHER, [trail.draw, numerator.draw], freedoms, trail.end.aval)
    return edit.call(lambda f, a, b: f * (b / a).astype(f.dtype), f, a, b)


def _scale(edit: Edit, numerator: Trail, ratio: Var) -> None:
    exponent, is_log = numerator.form

    def scaled(known: Any, ratio: Any) -> Any:
        if is_log:
            return known + exponent * jnp.log(ratio)
        return known * (ratio if exponent == 1 else ratio ** float(exponent))

    set_to_one(edit, numerator)
    edit.define(numerator.end, edit.call(scaled, edit.again(numerator.steps[-1]), ratio))
