"""Exponentials of unlike rates that are added up, along an axis or across `+`. Any may be masked."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums import terms
from ppl._src.density.integrate.sums.closed import operand_terms, with_offsets
from ppl._src.density.integrate.sums.summation import AlongAxes
from ppl._src.density.model import Model
from ppl._src.density.trails import Trail
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import EXPONENTIAL
from ppl._src.laws.convolutions import TWO_STAGES
from ppl._src.laws.law import law_of
from ppl._src.laws.stages import MAX_STAGES, STAGES


def _scales(model: Model, edit: Edit, term: Trail) -> Var | None:
    """The means of the term's stages, along a last axis."""
    law, dtype = law_of(term.draw), term.end.aval.dtype
    if law not in (EXPONENTIAL, TWO_STAGES, STAGES) or terms.presumed_sign(model, term.form) <= 0:
        return None

    def scaled(factor: Any, *own: Any) -> Any:
        means = own[0] if law is STAGES else jnp.stack(jnp.broadcast_arrays(*own), -1) if own else jnp.ones(1)
        return factor[..., None] * means.astype(dtype)

    parameters = (edit.parameter(term.draw, place) for place in range(1, len(term.draw.invars)))
    return edit.call(scaled, terms.factor_of(edit, term.form, dtype), *parameters)


def in_turn(model: Model, equation: JaxprEqn) -> Offer:
    """Across `+`. Two plain exponentials have a law of their own."""
    for pair in operand_terms(model, equation):
        edit = Edit(model, equation)
        one, other = (_scales(model, edit, term) for term in pair)
        if not (one and other) or all(law_of(t.draw) is EXPONENTIAL for t in pair) > all(
            t.form.masks for t in pair
        ):
            continue

        def joined(*each: Any) -> Any:
            rows = jnp.broadcast_shapes(*(x.shape[:-1] for x in each))
            return jnp.concatenate([jnp.broadcast_to(x, (*rows, x.shape[-1])) for x in each], -1)

        if (scales := edit.call(joined, one, other)).aval.shape[-1] <= MAX_STAGES:
            value = edit.draw(STAGES, [term.draw for term in pair], [scales], equation.outvars[0].aval)
            return with_offsets(model, edit, equation, value, pair)
    return None


def along_axes(model: Model, total: JaxprEqn) -> Offer:
    summation, edit, (result,) = AlongAxes(model, total), Edit(model, total), total.outvars
    for term in terms.terms_at(model, summation.operand, total) if summation.most > 1 else ():
        if not (scales := _scales(model, edit, term)) or summation.most * scales.aval.shape[-1] > MAX_STAGES:
            continue

        def in_rows(x: Any) -> Any:
            rows = summation.in_rows(
                x.reshape((1,) * (summation.operand.aval.ndim + 1 - x.ndim) + x.shape), 0
            )
            return rows.reshape(*rows.shape[:-2], -1)

        value = edit.draw(STAGES, [term.draw], [edit.call(in_rows, scales)], result.aval)
        shift = terms.offset(edit, term)
        edit.define(result, edit.call(jnp.add, value, summation.total(edit, shift)) if shift else value)
        return edit.done()
    return None
