"""Standard normals z over the root of a hidden g ~ Gamma(a), times known factors.

With a gamma of its own, z / sqrt(g) is Student's t with 2a degrees of freedom, over sqrt(a). The d elements
x that share one have a multivariate t:

    p(x) = Gamma(a + d / 2) / (Gamma(a) * (2 pi)**(d / 2) * (1 + |x|**2 / 2)**(a + d / 2)).

Nothing else may read g or z. The normals may first be mixed by a matrix, or drawn by `multivariate_normal`
with a mean of zero, if each axis of g is an axis along which they are not mixed.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var
from jax.scipy.special import gammaln

from ppl._src.analysis.linearity import is_affine_at
from ppl._src.density.integrate.conjugate.editing import Edit, Member
from ppl._src.density.integrate.conjugate.pooling import group_sums, pooled_law
from ppl._src.density.integrate.conjugate.powers import Power, as_gamma, concentration, meetings, set_to_one
from ppl._src.density.model import Model
from ppl._src.density.trails import (
    Trail,
    axis_along,
    extensions,
    long_axes,
    only_moves,
)
from ppl._src.ir.markers import batched
from ppl._src.ir.primitives import ELEMENTWISE
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import NORMAL, STUDENT
from ppl._src.laws.law import Support, law_of, safe_log
from ppl._src.laws.multivariate import MULTIVARIATE_NORMAL
from ppl._src.special.logarithms import LOG_ROOT_2_PI
from ppl._src.special.saddle import log_beta


def _shared(x: Any, a: Any, groups: Any) -> Any:
    # Groups that hold a huge value are scaled down, lest its square overflow.
    unit = jnp.finfo(x.dtype).max ** 0.75
    huge = jnp.abs(x) > jnp.finfo(x.dtype).max ** 0.375
    large = group_sums(jnp.square(jnp.where(huge, x, 0) / unit), groups, a) / 2
    small = group_sums(jnp.square(jnp.where(huge, 0, x)), groups, a) / 2
    logs = jnp.logaddexp(jnp.log1p(small), safe_log(large) + 2 * math.log(unit))
    halves = group_sums(jnp.full_like(x, 0.5), groups, a)
    some = jnp.maximum(halves, 0.5)
    rising = jnp.where(halves > 0, gammaln(some) - log_beta(*jnp.broadcast_arrays(a, some)), 0)
    return (rising - (a + halves) * logs).sum() - x.size * LOG_ROOT_2_PI


_SHARED = pooled_law("multivariate t", _shared, Support(), lambda a, _: (a <= 0).any())


_HOMOGENEOUS = ("mul", "div", "neg", "dot_general", "cumsum", "triangular_solve")  # they add no offset


def _linear(equation: JaxprEqn, position: int, is_mixed: bool) -> bool | None:
    """An `Advance` whose form says whether an element may be a sum of several normals."""
    name = equation.primitive.name
    if only_moves(equation, position):
        return is_mixed
    if name not in _HOMOGENEOUS or not is_affine_at(equation, [position]):
        return None
    return is_mixed or name not in ELEMENTWISE


def _normals(model: Model) -> list[Trail]:
    is_zero = lambda var: model.graph.is_static(var) and not model.graph.static(var).any()
    draws = [*model.draws(NORMAL), *(d for d in model.draws(MULTIVARIATE_NORMAL) if is_zero(d.invars[1]))]
    starts = [Trail(draw, draw.outvars[0], law_of(draw) is not NORMAL) for draw in draws]
    return [trail for start in starts for trail in extensions(model, start, _linear)]


def student(model: Model, draw: JaxprEqn) -> Offer:
    if (hidden := as_gamma(model, draw)) is None:
        return None
    pairs = meetings(model, hidden, lambda: _normals(model), lambda form, _: form == Power(-0.5))
    if not pairs:
        return None
    edit = Edit(model, pairs[0][0].steps[-1])
    set_to_one(edit, hidden)
    a = concentration(edit, hidden)
    (trail, normal), *others = pairs
    if not (others or trail.may_repeat or normal.may_repeat or normal.form):
        _scale(edit, normal, _private(edit, trail, normal, edit.moved(trail, a)))
        return edit.done()
    parts = [part for pair in pairs if (part := _part(model, edit, *pair))]
    if len(parts) == len(pairs):
        for (_, normal), value in zip(pairs, edit.pooled(_SHARED, hidden.draw, [a], parts)):
            (_replace if normal.form or normal.may_repeat else _scale)(edit, normal, value)
        return edit.done()
    return None


def _private(edit: Edit, trail: Trail, normal: Trail, a: Var) -> Var:
    aval = trail.end.aval
    t = edit.draw(STUDENT, [trail.draw, normal.draw], [edit.call(lambda a: 2 * a, a)], aval)
    return edit.call(lambda t, a: t / jnp.sqrt(a).astype(aval.dtype), t, a)


def _part(model: Model, edit: Edit, trail: Trail, normal: Trail) -> Member | None:
    """The quotient, laid out as the product is; or if the normals are mixed, as they were drawn."""
    if not (normal.form or normal.may_repeat):
        return Member(normal.draw, trail.end.aval, [edit.numbers(trail)])
    aval, along = normal.start.aval, lambda each, axis: axis_along(model, each.steps, each.start, axis)
    apart = {along(normal, axis): axis for axis in range(aval.ndim - law_of(normal.draw).event_rank)}
    apart.pop(None, None)
    axes = [apart.get(along(trail, axis), -1) for axis in long_axes(trail.start)]
    if -1 in axes:
        return None
    sizes = [size for size in trail.start.aval.shape if size > 1]

    def groups() -> Any:
        numbers = jnp.arange(trail.start.aval.size, dtype="int32")
        return jnp.moveaxis(numbers.reshape(sizes + [1] * (aval.ndim - len(sizes))), range(len(axes)), axes)

    return Member(normal.draw, aval, [edit.call(groups)])


def _scale(edit: Edit, normal: Trail, quotient: Var) -> None:
    edit.fill(normal.start, 1)
    edit.define(normal.end, edit.call(jnp.multiply, edit.again(normal.steps[-1]), quotient))


def _replace(edit: Edit, normal: Trail, quotient: Var) -> None:
    draw = normal.draw
    if law_of(draw) is MULTIVARIATE_NORMAL:
        mixed = batched(_correlated, tuple((0, axes[2]) for axes in draw.params["in_axes"]))
        quotient = edit.call(mixed, quotient, draw.invars[2])
    edit.define(normal.start, quotient)


def _correlated(z: Any, covariance: Any) -> Any:
    return jnp.einsum("...ij,...j->...i", jnp.linalg.cholesky(covariance.astype(z.dtype)), z)
