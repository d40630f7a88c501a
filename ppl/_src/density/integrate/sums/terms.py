"""A value as `offset + mask * factor * draw`, where the mask is 0 or 1 and nothing else reads the draw."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.flags import is_binary, root_flag
from ppl._src.analysis.narrow import bind_elementwise
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.model import Model
from ppl._src.density.trails import Advance, Trail, extensions
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_float, is_key
from ppl._src.laws.continuous import NORMAL
from ppl._src.laws.law import law_of


class Factor(NamedTuple):
    """`(var - less) ** power`."""

    var: Var
    power: int = 1
    less: Var | None = None


class Form(NamedTuple):
    """What a trail has done to its draw. A normal may have gone through a `fold`, after the form `inner`."""

    factors: tuple[Factor, ...] = ()
    sign: int = 1
    masks: tuple[tuple[Var, bool], ...] = ()  # each with the value at which it lets the draw through
    is_shifted: bool = False
    fold: JaxprEqn | None = None
    inner: Form | None = None

    @property
    def fold_name(self) -> str | None:
        return self.fold and ("abs" if self.fold.primitive.name == "abs" else "square")


def _times(model: Model, form: Form, var: Var, depth: int = 3) -> Form:
    """A product is taken apart if a mask is among its factors."""
    if is_binary(model, var):
        return form._replace(masks=(*form.masks, root_flag(model, var)))
    if depth and (
        step := model.graph.maker(model.unspread(var), ["mul", "div"] if is_float(var.aval) else ["mul"])
    ):
        own = _times(model, form, step.invars[0], depth - 1)
        if step.primitive.name == "mul":
            own = _times(model, own, step.invars[1], depth - 1)
        else:
            own = own._replace(factors=(*own.factors, Factor(step.invars[1], -1)))
        if len(own.masks) > len(form.masks):
            return own
    return form._replace(factors=(*form.factors, Factor(var)))


def _folded(step: JaxprEqn, form: Form) -> Form | None:
    is_abs = step.primitive.name == "abs"
    if form.fold or (form.is_shifted and (is_abs or form.masks)) or step.params.get("y", 2) != 2:
        return None
    factors = tuple(factor._replace(power=2 * factor.power) for factor in form.factors)
    return Form(() if is_abs else factors, 1, form.masks, False, step, form)


def _advanced(model: Model, draw: JaxprEqn, step: JaxprEqn, position: int, form: Form) -> Form | None:
    name, x, result = step.primitive.name, step.invars[position], step.outvars[0]
    other, dtype = step.invars[position - 1], result.aval.dtype
    is_plain = not is_key(result.aval) and (dtype.kind == "b" or (dtype.kind in "if" and dtype.itemsize >= 4))
    if result.aval.shape != x.aval.shape or step.invars.count(x) > 1 or not is_plain:
        return None
    if name in ("pvary", "name") or model.is_copy(step):
        return form
    if name == "mul" or (name == "and" and dtype.kind == "b"):
        return _times(model, form, other)
    if name == "div" and position == 0 and is_float(result.aval):
        return form._replace(factors=(*form.factors, Factor(other, -1)))
    if name == "neg":
        return form._replace(sign=-form.sign)
    if name in ("add", "sub") or (name == "not" and dtype.kind == "b"):
        falls = name == "not" or (name == "sub" and position == 1)
        return form._replace(sign=-form.sign if falls else form.sign, is_shifted=True)
    if name == "select_n" and len(step.invars) == 3 and position:
        is_shifted = form.is_shifted or model.value_of(step.invars[3 - position]) != 0
        return form._replace(
            masks=(*form.masks, root_flag(model, step.invars[0], position == 2)), is_shifted=is_shifted
        )
    if name == "select_n" and len(step.invars) == 3 and dtype.kind != "b":
        return form._replace(
            factors=(*form.factors, Factor(step.invars[2], 1, step.invars[1])), is_shifted=True
        )
    if name in ("square", "integer_pow", "abs") and law_of(draw) is NORMAL:
        return _folded(step, form)
    return None


def presumed_sign(model: Model, form: Form) -> int:
    """The factor's sign, if those that are not known at trace time are positive; 0 for both."""
    known = (var for var, _, _ in form.factors if model.graph.is_static(var))
    if any(model.ranges[var].low < 0 < model.ranges[var].high for var in known):
        return 0
    falls = (not less and model.ranges[var].high <= 0 and power % 2 for var, power, less in form.factors)
    return form.sign * (-1) ** sum(falls)


def affine(model: Model, draw: JaxprEqn) -> Advance:
    return functools.partial(_advanced, model, draw)


def start(draw: JaxprEqn) -> Trail:
    return Trail(draw, draw.outvars[0], Form())


def terms_at(model: Model, var: Var, reader: JaxprEqn) -> list[Trail]:
    """The ways in which a variable that only the reader reads is a term."""
    draws = (e for e in model.cone(reader) if e.primitive is draw_p and model.is_draw(e))
    trails = (trail for draw in draws for trail in extensions(model, start(draw), affine(model, draw)))
    return [trail for trail in trails if trail.end is var and model.only_reader(var) is reader]


def known_operands(trail: Trail) -> list[Var]:
    return [operand for step, var in trail.links() for operand in step.invars if operand is not var]


def offset(edit: Edit, trail: Trail, form: Form | None = None) -> Var | None:
    """The term where its draw or fold is zero; None for zero. With the `inner` form, the fold's operand."""
    links, fold = list(trail.links()), trail.form.fold
    at = trail.steps.index(fold) if fold else -1
    links = links[at + 1 :] if form is None else links[:at]
    if not (form or trail.form).is_shifted:
        return None
    value = edit.call(lambda: jnp.zeros((), links[0][1].aval.dtype))
    for step, var in links:
        operands = [value if operand is var else edit.narrow(operand) for operand in step.invars]
        is_same = step.primitive.name in ("sow", "pvary", "name")
        value = value if is_same else edit.call(lambda *xs, step=step: bind_elementwise(step, xs), *operands)
    return value


def mask_of(edit: Edit, masks: Sequence[tuple[Var, bool]]) -> Var | None:
    def joined(*flags: Any) -> Any:
        flags = tuple(flag.astype(bool) for flag in flags)
        return functools.reduce(
            jnp.logical_and, (x if passes else ~x for x, (_, passes) in zip(flags, masks))
        )

    return edit.call(joined, *(edit.narrow(var) for var, _ in masks)) if masks else None


def scaled(edit: Edit, value: Var, form: Form, read: Any = None) -> Var:
    """The value times the form's factors, as `read` gives them. Each keeps a step, for later sums to see."""
    read, dtype = read or edit.narrow, value.aval.dtype
    for var, power, less in form.factors:
        by = edit.call(jnp.subtract, read(var), read(less)) if less else read(var)
        for _ in range(abs(power)):
            value = edit.call(
                lambda x, c, up=power > 0: x * c.astype(dtype) if up else x / c.astype(dtype), value, by
            )
    return value if form.sign > 0 else edit.call(jnp.negative, value)


def factor_of(edit: Edit, form: Form, dtype: Any) -> Var:
    """The product of the factors and the masks."""
    value = scaled(edit, edit.call(lambda: jnp.ones((), dtype)), form)
    if form.fold_name == "abs":
        assert form.inner
        value = edit.call(lambda c, inner: c * jnp.abs(inner), value, factor_of(edit, form.inner, dtype))
    mask = mask_of(edit, form.masks)
    return edit.call(lambda c, passes: jnp.where(passes, c, 0), value, mask) if mask else value


def have_one_size(model: Model, one: Form, other: Form, ratio: float = 1) -> bool:
    """Whether one form's factors are seen to be the other's times the ratio, but for their signs."""
    rest, numbers = [list[Factor](), list[Factor]()], [1.0, ratio]
    for side, form in enumerate((one, other)):
        for factor in form.factors:
            if factor.less is None and (number := model.value_of(factor.var)):
                numbers[side] *= number**factor.power
            else:
                rest[side].append(factor)
    same = lambda a, b: a is b or bool(a and b and model.are_equal(a, b))
    for var, power, less in rest[0]:
        twin = next(
            (f for f in rest[1] if f.power == power and same(f.var, var) and same(f.less, less)), None
        )
        if twin is None:
            return False
        rest[1].remove(twin)
    return not rest[1] and numbers[0] == numbers[1]
