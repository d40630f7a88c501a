"""The table of families that are closed under addition.

A sum of members with one factor and the same `shared` parameters is a member whose size is the sum of theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums import terms
from ppl._src.density.model import Model
from ppl._src.density.trails import Trail
from ppl._src.laws import continuous, discrete
from ppl._src.laws.convolutions import NONCENTRAL_GAMMA
from ppl._src.laws.law import Law, law_of


class Family(NamedTuple):
    """A member is `unit` times a draw from `law`, whose parameters are its size and then the shared ones."""

    law: Law
    size: Callable[[Any], Any] | float  # from the member's first parameter, unless it is a number
    shared: Sequence[int] = ()  # places among the member's operands
    unit: int = 1
    counts_trials: bool = False  # the size is added to the draw


def _same(size: Any) -> Any:
    return size


def _whole(trials: Any) -> Any:
    return jnp.floor(trials) if jnp.issubdtype(trials.dtype, jnp.floating) else trials


FAMILIES = {
    discrete.BERNOULLI: Family(discrete.COINS, 1, [1]),
    discrete.BERNOULLI_OF_LOGS: Family(discrete.BINOMIAL_OF_LOGS, 1, [1, 2]),
    discrete.COINS: Family(discrete.COINS, _whole, [2]),
    discrete.BINOMIAL: Family(discrete.BINOMIAL, _whole, [2]),
    discrete.BINOMIAL_OF_LOGS: Family(discrete.BINOMIAL_OF_LOGS, _whole, [2, 3]),
    discrete.POISSON: Family(discrete.POISSON, _same),
    discrete.GEOMETRIC: Family(discrete.FAILURES, 1, [1], counts_trials=True),
    discrete.GEOMETRIC_OF_LOGS: Family(discrete.FAILURES_OF_LOGS, 1, [1, 2], counts_trials=True),
    discrete.FAILURES_OF_LOGS: Family(discrete.FAILURES_OF_LOGS, _same, [2, 3]),
    discrete.FAILURES: Family(discrete.FAILURES, _same, [2]),
    discrete.GAMMA_POISSON: Family(discrete.GAMMA_POISSON, _same, [2]),
    continuous.EXPONENTIAL: Family(continuous.GAMMA, 1),
    continuous.GAMMA: Family(continuous.GAMMA, _same),
    continuous.CHI_SQUARE: Family(continuous.GAMMA, lambda df: df / 2, unit=2),
    NONCENTRAL_GAMMA: Family(continuous.GAMMA, _same),
    # Its size is its factor, so that need not be shared.
    continuous.CAUCHY: Family(continuous.CAUCHY, 1),
}
_SQUARED_NORMAL = Family(continuous.GAMMA, 0.5, unit=2)


def family_of(term: Trail) -> Family | None:
    if term.form.fold:
        return _SQUARED_NORMAL if term.form.fold_name == "square" else None
    return FAMILIES.get(law_of(term.draw))


def sizes_of(model: Model, edit: Edit, term: Trail, family: Family, dtype: Any) -> list[Var]:
    """The term's size, and for a noncentral square its noncentrality. Each is zero where it is masked."""
    form, draw = term.form, term.draw
    if family.law is continuous.CAUCHY:
        return [edit.call(jnp.abs, terms.factor_of(edit, form, dtype))]
    if callable(family.size):
        sizes = [edit.call(family.size, edit.parameter(draw, 1))]
        if model.ranges[draw.invars[1]].low < 0:  # a sum would hide it
            sizes = [edit.call(lambda size: jnp.where(size < 0, jnp.nan, size), *sizes)]
    else:
        sizes = [edit.call(lambda: jnp.asarray(family.size))]
    if law_of(draw) is NONCENTRAL_GAMMA:
        sizes.append(edit.parameter(draw, 2))
    elif form.inner and (centre := terms.offset(edit, term, form.inner)):
        sizes.append(
            edit.call(lambda m, s: jnp.square(m / s) / 2, centre, terms.factor_of(edit, form.inner, dtype))
        )
    mask = terms.mask_of(edit, form.masks)
    return (
        [edit.call(lambda x, passes: jnp.where(passes, x, 0), size, mask) for size in sizes]
        if mask
        else sizes
    )
