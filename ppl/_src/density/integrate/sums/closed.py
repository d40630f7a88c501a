"""A sum within one of the `FAMILIES` is one draw, at a cost that does not grow with the number of terms.

Terms that are tables of a few values, and need not be alike, are convolved.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.cancellation import Accumulated
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums import terms
from ppl._src.density.integrate.sums.families import FAMILIES, Family, family_of, sizes_of
from ppl._src.density.integrate.sums.summation import AlongAxes, summation_of
from ppl._src.density.model import Model
from ppl._src.density.trails import Trail, arrivals_of
from ppl._src.errors import Refusal
from ppl._src.ir.primitives import is_float
from ppl._src.ir.rewriting import Offer
from ppl._src.ir.source import location_of
from ppl._src.laws.continuous import CAUCHY, NORMAL
from ppl._src.laws.convolutions import NONCENTRAL_GAMMA
from ppl._src.laws.count_sums import convolved
from ppl._src.laws.discrete import BINOMIAL, COINS, tabled
from ppl._src.laws.law import law_of


def is_table(draw: JaxprEqn) -> bool:
    return (
        len(draw.invars) == 2
        and draw.invars[1].aval.ndim > 0
        and law_of(draw) is tabled(draw.invars[1].aval.shape[-1])
    )


def _member(
    edit: Edit,
    family: Family,
    draws: Sequence[JaxprEqn],
    sizes: Sequence[Var],
    shared: Sequence[Var],
    aval: Any,
    index: int = 0,
) -> Var:
    if family.law is CAUCHY:
        return edit.call(lambda size, x: size * x, sizes[0], edit.draw(CAUCHY, draws, [], aval, index))
    return edit.draw(
        NONCENTRAL_GAMMA if len(sizes) > 1 else family.law, draws, [*sizes, *shared], aval, index
    )


def _finished(
    model: Model, edit: Edit, value: Var, shifts: Sequence[Var | None], result: Var, count: int
) -> Var:
    for shift in filter(None, shifts):
        value = edit.call(lambda x, shift: x + shift.astype(x.dtype), value, shift)
    if count > 1 and is_float(result.aval) and not model.ranges[result].is_integer:
        value = edit.call(lambda x: checkpoint_name(x, Accumulated(count)), value)
    return value


def _times(edit: Edit, value: Var, number: int) -> Var:
    return value if number == 1 else edit.call(lambda x: x * number, value)


def _same_masks(model: Model, one: Trail, other: Trail) -> bool:
    within = lambda a, b: all(
        any(p == q and model.are_equal(u, v) for v, q in b.form.masks) for u, p in a.form.masks
    )
    return within(one, other) and within(other, one)


def _are_apart(model: Model, one: Trail, other: Trail) -> bool:
    """Whether no element passes the masks of both."""
    graph = model.graph
    for (u, p), (v, q) in itertools.product(one.form.masks, other.form.masks):
        if p != q and model.are_equal(u, v):
            return True
        if (
            graph.is_static(u)
            and graph.is_static(v)
            and not ((graph.static(u) == p) & (graph.static(v) == q)).any()
        ):
            return True
    return False


def _drawn_sum(model: Model, edit: Edit, term: Trail, summation: AlongAxes, index: int) -> Var | None:
    """The sum of the masked draws, before their factor."""
    draw, aval = term.draw, summation.equation.outvars[0].aval
    if family := family_of(term):
        shared = [edit.parameter(draw, place) for place in family.shared]
        if not all(map(summation.is_alike, shared)):
            return None
        sizes = [summation.total(edit, size) for size in sizes_of(model, edit, term, family, aval.dtype)]
        value = _member(
            edit, family, [draw], sizes, [summation.one(edit, var) for var in shared], aval, index
        )
        if family.counts_trials:
            value = edit.call(lambda x, trials: x + trials.astype(x.dtype), value, sizes[0])
        return _times(edit, value, family.unit)

    def summed(logs: Any, *mask: Any) -> Any:
        blank = jnp.where(np.arange(logs.shape[-1]) == 0, 0, -jnp.inf).astype(logs.dtype)
        rows = summation.in_rows(jnp.where(mask[0][..., None], logs, blank) if mask else logs, blank)
        return [] if rows is None else [convolved(rows)]

    found = edit.calls(summed, draw.invars[1], *filter(None, [terms.mask_of(edit, term.form.masks)]))
    return edit.draw(tabled(found[0].aval.shape[-1]), [draw], found, aval, index) if found else None


def summed(model: Model, draw: JaxprEqn) -> Offer:
    """A draw that is only read in sums. Any two must take the same terms, or none in common."""

    def is_sum(trail: Trail, reader: JaxprEqn) -> bool:
        found = summation_of(model, reader)
        return bool(found and found.operand is trail.end and reader.invars.count(trail.end) == 1)

    if not model.is_draw(draw) or not (law_of(draw) in (*FAMILIES, NORMAL) or is_table(draw)):
        return None
    groups: list[list[tuple[Trail, AlongAxes]]] = []
    for term, reader in arrivals_of(
        model, terms.start(draw), terms.affine(model, draw), is_sum, as_one=False
    ):
        summation, family = summation_of(model, reader), family_of(term)
        assert summation
        factors = (var for factor in term.form.factors for var in (factor.var, factor.less) if var)
        if not (family or is_table(draw)) or not (
            (family and family.law is CAUCHY) or all(map(summation.is_alike, factors))
        ):
            return None
        is_same = [summation.matches(own) and _same_masks(model, term, other) for (other, own), *_ in groups]
        if law_of(draw).discrete and any(is_same):
            groups[is_same.index(True)].append((term, summation))
        elif all(_are_apart(model, term, group[0][0]) for group in groups):
            groups.append([(term, summation)])
        else:
            return None
    if (
        not groups
        or not model.in_same_plates(draw)
        or len({model.plates.of(v) for v in (draw.invars[0], *(s.operand for g in groups for _, s in g))}) > 1
    ):
        return None
    edit = Edit(model, groups[0][0][1].equation)
    for index, group in enumerate(groups):
        group.sort(key=lambda member: is_float(member[1].operand.aval))  # a count is drawn as an integer
        try:
            total = _drawn_sum(model, edit, *group[0], index)
        except Refusal as refusal:
            refusal.locations = list(filter(None, map(location_of, (group[0][1].equation, draw))))
            return refusal
        if total is None:
            return None
        for term, summation in group:
            read = lambda var, summation=summation: summation.one(edit, edit.narrow(var))
            shift, (result,) = terms.offset(edit, term), summation.equation.outvars
            value = edit.call(lambda x, dtype=result.aval.dtype: x.astype(dtype), total)
            value = value if law_of(draw) is CAUCHY else terms.scaled(edit, value, term.form, read)
            shifts = [shift and summation.total(edit, shift)]
            value = _finished(model, edit, value, shifts, result, summation.most * law_of(draw).discrete)
            edit.define(result, summation.finished(edit, value))
    return edit.done()


def operand_terms(model: Model, equation: JaxprEqn) -> list[tuple[Trail, Trail]]:
    """For `a + b` or `a - b`: the ways to read both operands as terms, with their signs in the result."""
    (result,), sides = equation.outvars, equation.invars
    if not model.varying.issuperset(sides) or any(var.aval.shape != result.aval.shape for var in sides):
        return []
    left, right = (terms.terms_at(model, var, equation) for var in sides)
    if equation.primitive.name == "sub":
        right = [Trail(t.draw, t.start, t.form._replace(sign=-t.form.sign), t.steps) for t in right]
    return [
        pair for pair in itertools.product(left, right) if model.in_same_plates(pair[0].draw, pair[1].draw)
    ]


def with_offsets(
    model: Model, edit: Edit, equation: JaxprEqn, value: Var, pair: Sequence[Trail], count: int = 1
) -> Offer:
    """Sets the result of `a + b` or `a - b` to the value plus the terms' offsets."""
    first, second = (terms.offset(edit, term) for term in pair)
    if second and equation.primitive.name == "sub":
        second = edit.call(jnp.negative, second)
    edit.define(
        equation.outvars[0], _finished(model, edit, value, [first, second], equation.outvars[0], count)
    )
    return edit.done()


def added(model: Model, equation: JaxprEqn) -> Offer:
    """Two members of one family, across `+`."""
    aval = equation.outvars[0].aval
    for pair in operand_terms(model, equation):
        (one, other), (family, kin) = pair, map(family_of, pair)
        if (
            not family
            or not kin
            or (family.law is not kin.law and {family.law, kin.law} != {COINS, BINOMIAL})
        ):
            continue
        shared = [[term.draw.invars[place] for place in own.shared] for term, own in zip(pair, (family, kin))]
        is_aligned = not one.draw.params["in_axes"] and not other.draw.params["in_axes"]
        if not all(
            model.are_equal(u, v) and (u.aval.size == 1 or (is_aligned and u.aval.shape == v.aval.shape))
            for u, v in zip(*shared)
        ):
            continue
        has_one_factor = one.form.sign == other.form.sign and terms.have_one_size(
            model, one.form, other.form, kin.unit / family.unit
        )
        if not has_one_factor and family.law is not CAUCHY:
            continue
        edit = Edit(model, equation)
        each = [sizes_of(model, edit, term, own, aval.dtype) for term, own in zip(pair, (family, kin))]
        sizes = [
            edit.call(jnp.add, *two) if all(two) else two[0] or two[1] for two in itertools.zip_longest(*each)
        ]
        parameters = [edit.parameter(one.draw, place) for place in family.shared]
        value = _member(
            edit, kin if kin.law is BINOMIAL else family, [one.draw, other.draw], sizes, parameters, aval
        )
        for own, (trials, *_) in zip((family, kin), each):
            value = (
                edit.call(lambda x, n: x + n.astype(x.dtype), value, trials) if own.counts_trials else value
            )
        value = (
            value if family.law is CAUCHY else terms.scaled(edit, _times(edit, value, family.unit), one.form)
        )
        return with_offsets(model, edit, equation, value, pair, 2 * law_of(one.draw).discrete)
    return None
