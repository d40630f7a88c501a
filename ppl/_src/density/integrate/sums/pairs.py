"""Sums of two draws from different families, whose law is known all the same."""

from __future__ import annotations

import math
from typing import Any

from jax.extend.core import JaxprEqn

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums import terms
from ppl._src.density.integrate.sums.closed import operand_terms, with_offsets
from ppl._src.density.label import count_of
from ppl._src.density.model import Model
from ppl._src.density.trails import Trail
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import EXPONENTIAL, GUMBEL, LOGISTIC, NORMAL, TRUNCATED_NORMAL
from ppl._src.laws.convolutions import NORMAL_PLUS_EXPONENTIAL, SKEW_NORMAL, TWO_EXPONENTIALS, TWO_STAGES
from ppl._src.laws.count_sums import COUNTS, count_sum
from ppl._src.laws.law import law_of

_HALF_NORMAL = "abs"
# Each law's parameters are the two factors. Only the second may be masked.
_SCALED = {
    (NORMAL, EXPONENTIAL): NORMAL_PLUS_EXPONENTIAL,
    (NORMAL, _HALF_NORMAL): SKEW_NORMAL,
    (EXPONENTIAL, EXPONENTIAL): TWO_EXPONENTIALS,
}
_FEW = 64  # values of a count, up to which it is cheaper to sum it out as a label


def _kind(model: Model, term: Trail) -> Any:
    if law_of(term.draw) is TRUNCATED_NORMAL and list(map(model.value_of, term.draw.invars[1:])) == [
        0,
        math.inf,
    ]:
        return _HALF_NORMAL
    return term.form.fold_name or law_of(term.draw)


def paired(model: Model, equation: JaxprEqn) -> Offer:
    aval = equation.outvars[0].aval
    for pair in operand_terms(model, equation):
        for one, other in (pair, pair[::-1]):
            edit, draws, kinds = (
                Edit(model, equation),
                [one.draw, other.draw],
                (_kind(model, one), _kind(model, other)),
            )
            if one.form.masks or (other.form.masks and kinds not in _SCALED):
                continue
            has_one_size, sign = (
                terms.have_one_size(model, one.form, other.form),
                one.form.sign * other.form.sign,
            )
            if kinds in _SCALED:
                is_a_wait = kinds[0] is EXPONENTIAL and all(
                    terms.presumed_sign(model, t.form) > 0 for t in pair
                )
                value = edit.draw(
                    TWO_STAGES if is_a_wait else _SCALED[kinds],
                    draws,
                    [terms.factor_of(edit, t.form, aval.dtype) for t in (one, other)],
                    aval,
                )
            elif kinds == (GUMBEL, GUMBEL) and has_one_size and sign < 0:
                value = terms.scaled(edit, edit.draw(LOGISTIC, draws, [], aval), one.form)
            elif (
                set(kinds) <= COUNTS.keys()
                and has_one_size
                and all(count_of(model.ranges[t.start]) > _FEW for t in pair)
            ):
                parameters = [edit.parameter(d, place) for d in draws for place in range(1, len(d.invars))]
                value = terms.scaled(
                    edit, edit.draw(count_sum(*kinds, sign), draws, parameters, aval), one.form
                )
            else:
                continue
            return with_offsets(model, edit, equation, value, pair)
    return None
