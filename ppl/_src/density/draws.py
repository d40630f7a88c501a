"""The two things done to a recovered draw: it is confined to its support, and then scored."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.inversion.derivation import Derivation
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.terms import (
    Flags,
    Terms,
    any_of,
    collapsed,
    overwritten,
    per_element,
    plus,
    spread,
    total,
)
from ppl._src.ir.caching import traced_once
from ppl._src.ir.markers import Batching, Mark, batched, late_p
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import attributed_to
from ppl._src.laws.law import ULPS, Atom, Law, law_of, nearest_integer
from ppl._src.laws.logspace import certain, either
from ppl._src.special.quick import FEW


def whole_events(mask: Mask, law: Law) -> Mask:
    if mask is ALL or mask is NONE or not law.event_rank:
        return mask
    return masks.tidy(mask.all(tuple(range(-law.event_rank, 0)), keepdims=True))


def _in_working_precision(law: Law, x: Any, parameters: Sequence[Any]) -> list[Any]:
    if not law.takes_floats:
        return [x, *parameters]
    dtype = jnp.result_type(1.0, *(array for array in (x, *parameters) if is_float(array)))
    dtype = jnp.promote_types(dtype if law.discrete else x.dtype, jnp.float32)
    return [array.astype(dtype) for array in (x, *parameters)]


def for_each_call(function: Any, in_axes: Batching, x: Any, parameters: Sequence[Any]) -> Any:
    """The draw's result takes the place of its key, and is mapped over its leading axes."""
    return batched(function, tuple((0, *axes[1:]) for axes in in_axes))(x, *parameters)


def at_atom(x: Any, atoms: Sequence[Atom], eps: float = 0.0) -> tuple[Any, Any]:
    """Whether x is one of the atoms but for rounding, and x with that rounding undone."""
    found, snapped = jnp.zeros(jnp.shape(x), bool), x
    for place, size, present in atoms:
        tolerance = ULPS * max(eps, float(jnp.finfo(jnp.result_type(place)).eps)) * size
        hit = present & ((x == place) | (jnp.abs(x - place) < tolerance))
        found, snapped = found | hit, jnp.where(hit, place, snapped)
    return found, snapped


@traced_once(1, 2)
def log_tails_of(
    law: Law, in_axes: Batching, strict: bool, x: Any, parameters: Sequence[Any]
) -> tuple[Any, Any]:
    """Both log tails at a float x. If `strict`, an atom at x counts in the upper."""

    def of_one_call(x: Any, *parameters: Any) -> tuple[Any, Any]:
        assert law.log_tails
        if law.log_tails.both:
            return law.log_tails.both(x, strict, *parameters)
        typed = [p.astype(x.dtype) if law.takes_floats else p for p in parameters]
        x, fault = jnp.ceil(x) - 1 if strict else x, law.fault(*typed)
        if law.collapses:
            is_point = law.collapses(*typed)
            typed = [jnp.where(is_point, 1, p) for p in typed]
        tails = law.log_tails.lower(x, *typed) + fault, law.log_tails.upper(x, *typed) + fault
        return either(is_point & ~jnp.isnan(x), certain(x >= 0, x.dtype), tails) if law.collapses else tails

    lower, upper = for_each_call(of_one_call, in_axes, x, parameters)
    return jnp.broadcast_to(lower, x.shape).astype(x.dtype), jnp.broadcast_to(upper, x.shape).astype(x.dtype)


@traced_once(1, 2, 6)
def _confined(
    law: Law,
    in_axes: Batching,
    eps: float | None,
    x: Any,
    parameters: Sequence[Any],
    mask: Any,
    checks_support: bool = True,
) -> Any:
    """x with stand-ins, and its flags. An `eps` also flags values that lie between atoms."""

    def confine(x: Any, *parameters: Any) -> tuple[Any, Any]:
        working, *parameters = lax.stop_gradient(_in_working_precision(law, x, parameters))  # type: ignore[assignment]
        support, flags = law.support, jnp.zeros(x.shape, bool)
        if support.snap and is_float(x):
            snapped = jnp.where(jnp.isnan(x), working, support.snap(working, *parameters))
            flags |= jnp.abs(working - snapped) > (jnp.inf if eps is None else ULPS * eps * jnp.abs(snapped))
            x, working = snapped.astype(x.dtype), snapped
        if law.atoms and eps:
            x = working = at_atom(x, law.atoms(working, *parameters), eps)[1].astype(x.dtype)
        if support.outside and checks_support:
            outside = support.outside(working, *parameters) & ~jnp.isnan(x).any(_event_axes(law))
            flags |= jnp.expand_dims(outside, _event_axes(law))
        flags = jnp.broadcast_to(flags.any(_event_axes(law), keepdims=True), x.shape)
        return jnp.zeros_like(x) + jnp.asarray(support.point(working, *parameters), x.dtype), (x, flags)

    point, (x, flags) = for_each_call(confine, in_axes, x, parameters)
    flags = flags if mask is None else flags & mask
    return overwritten(flags if mask is None else flags | ~mask, point, x), flags


def support_point_of_draw(draw: JaxprEqn, parameters: Sequence[Any]) -> Any:
    """A possible result of the draw."""
    aval = draw.outvars[0].aval
    x = jnp.ones(aval.shape, aval.dtype)
    return _confined(law_of(draw), draw.params["in_axes"], None, x, parameters, np.False_, False)[0]


def _event_axes(law: Law) -> tuple[int, ...]:
    return tuple(range(-law.event_rank, 0))


def confine(derivation: Derivation, draw: JaxprEqn, inputs: Cells, outputs: Cells, eps: float) -> None:
    """The rule for a draw: settles its given elements, before any later code can read an impossible one."""
    law, (y,), (var,) = law_of(draw), outputs, draw.outvars
    mask = whole_events(y.given, law)
    if masks.without(mask, y.settled) is NONE or not all(cell.top() for cell in inputs[1:]):
        return
    value, flags = y.value, None
    is_filled = law.support.fills is not None and law.support.fills == var.aval.dtype
    own_eps = float(jnp.finfo(var.aval.dtype).eps) if is_float(var.aval) else None
    # A derived law's own score shows its support, unless the Jacobian of the way back may have a pole.
    has_no_pole = y.only_moved or law.discrete or 0 < max(map(np.size, y.terms), default=0) < var.aval.size
    is_unread = has_no_pole and not derivation.is_read_forward(var) and not derivation.unguarded
    checks_support = law.support.outside is not None and not (law.support.is_implicit and is_unread)
    is_coarser = law.atoms is not None and own_eps is not None and eps > own_eps
    if (checks_support or is_coarser or law.discrete) and not is_filled:
        parameters = [cell.value for cell in inputs[1:]]
        exactness = None
        if y.only_moved and own_eps and (is_coarser or not law.atoms):
            # An integer is exact in any dtype, but other atoms are rounded.
            exactness = 0.0 if law.support.snap is nearest_integer else max(eps, own_eps)
        in_axes, part = draw.params["in_axes"], None if mask is ALL else mask
        value, flags = _confined(law, in_axes, exactness, value, parameters, part, checks_support)
    derivation.settle(var, mask, value, any_of([flags, y.outside]))


def _has_infinity(array: Any) -> list[Any]:
    """For a large array by a sum, which XLA takes in place: `isinf` costs an array of flags."""
    if array.size <= FEW or array.dtype.itemsize < 4:
        return [jnp.isinf(array).any()]
    return [jnp.square(array * jnp.finfo(array.dtype).tiny).sum() == jnp.inf]


HAS_INFINITY = Mark("has_infinity", _has_infinity, None)


def has_infinity(array: Any) -> Any:
    return late_p.bind(lax.stop_gradient(array), mark=HAS_INFINITY, in_axes=())[0]


class Score(NamedTuple):
    """One draw's share of the log density. Only the elements in `mask` count: the others integrate to one."""

    shape: tuple[int, ...]
    mask: Mask
    terms: Terms
    outside: Flags
    # The draw's value, if it may have overflowed: its Jacobian term may then be infinite with the other sign.
    unbounded: Any = None

    def per_element(self) -> jax.Array:
        terms = per_element(self.terms, self.outside, self.shape)
        terms = terms if self.unbounded is None else jnp.where(jnp.isinf(self.unbounded), -jnp.inf, terms)
        return masks.select(self.mask, terms, 0)

    def total(self) -> Any:
        """Where this is -inf, the caller must discard its gradient."""
        if self.mask is not ALL:
            return self.per_element().sum()
        summed = total(self.terms, self.outside, self.shape, overwritten)
        return (
            summed if self.unbounded is None else overwritten(has_infinity(self.unbounded), -jnp.inf, summed)
        )


@traced_once(1)
def _log_density(law: Law, in_axes: Batching, x: Any, parameters: Sequence[Any]) -> Terms:
    def terms_of(x: Any, *parameters: Any) -> Terms:
        working, *parameters = _in_working_precision(law, x, parameters)  # type: ignore[assignment]
        addends = law.addends(working, *parameters)
        if is_float(x) and (law.support.outside or law.discrete):  # the density may not read x
            addends.append(jnp.where(jnp.isnan(x).any(_event_axes(law)), jnp.nan, 0))
        rank = x.ndim - law.event_rank
        padded = (jnp.reshape(a, (1,) * (rank - np.ndim(a)) + np.shape(a)) for a in addends)
        return plus((), *(spread(addend, x.shape) for addend in padded))

    return for_each_call(terms_of, in_axes, x, parameters)


def collapsed_at(derivation: Derivation, draw: JaxprEqn) -> Any:
    """Where the draw is sure to be zero, so that it has a mass; None if it is nowhere."""
    law, parameters, in_axes = law_of(draw), draw.invars[1:], draw.params["in_axes"]
    if law.collapses is None or all(derivation.ranges[var].low > 0 for var in parameters):
        return None
    x, *values = (derivation.cells[var].value for var in (*draw.outvars, *parameters))
    flags = lambda x, *p: jnp.asarray(law.collapses(*p))[(None,) * (x.ndim - np.ndim(p[0]))]
    return for_each_call(flags, in_axes, x, values)


def score(derivation: Derivation, draw: JaxprEqn) -> Score:
    """For a draw whose given elements are all settled."""
    y, in_axes = derivation.cells[draw.outvars[0]], draw.params["in_axes"]
    law, parameters = law_of(draw), draw.invars[1:]
    values = [derivation.cells[var].value for var in parameters]
    with attributed_to(draw):
        x, jacobian, outside = y.value, y.terms, y.outside
        if y.given is not ALL:
            x = _confined(law, in_axes, None, x, values, y.given)[0]
        if law.discrete and jacobian:  # mass takes no Jacobian, but a fault on the way back still counts
            jacobian = (jnp.where(jnp.isnan(collapsed(jacobian)), jnp.nan, 0.0),)
        if (is_point := collapsed_at(derivation, draw)) is not None:
            jacobian = plus((), *(jnp.where(is_point & ~jnp.isnan(term), 0, term) for term in jacobian))
        may_overflow = not (law.discrete or law.support.outside) and any(t.shape == x.shape for t in jacobian)
        if derivation.mode.track_stand_ins and not in_axes and not law.event_rank:
            flags = (derivation.cells[var].outside for var in parameters if var.aval.shape in ((), x.shape))
            outside = any_of([outside, *flags])
        terms = plus(jacobian, *_log_density(law, in_axes, x, values))
        return Score(x.shape, y.given, terms, outside, x if may_overflow else None)


def atoms_of(derivation: Derivation, draw: JaxprEqn) -> list[Atom]:
    """The atoms on which each element of a scored draw could lie."""
    x, *parameters = (derivation.cells[var].value for var in (*draw.outvars, *draw.invars[1:]))
    return for_each_call(functools.partial(spread_atoms, law_of(draw)), draw.params["in_axes"], x, parameters)


def spread_atoms(law: Law, x: Any, *parameters: Any) -> list[Atom]:
    """A mixed law's atoms, each with the shape of x."""
    return [Atom(*jnp.broadcast_arrays(*atom, x)[:3]) for atom in law.atoms(x, *parameters)]  # type: ignore[misc]


def log_terms(draw: JaxprEqn, x: Any, parameters: Sequence[Any]) -> Any:
    """The log density's term for each element of a value that is assumed for a hidden draw."""
    law, in_axes = law_of(draw), draw.params["in_axes"]
    with attributed_to(draw):
        x, flags = _confined(law, in_axes, None, x, parameters, None, not law.support.is_implicit)
        return per_element(_log_density(law, in_axes, x, parameters), flags, x.shape)


def log_total(law: Law, x: Any, parameters: Sequence[Any]) -> Any:
    """The log density of one call's value. It takes no stand-ins, so where it is -inf it has no gradient."""
    is_checked = law.support.outside and not law.support.is_implicit
    flags = _confined(law, (), None, x, parameters, None)[1] if is_checked else None
    return total(_log_density(law, (), x, parameters), flags, x.shape)
