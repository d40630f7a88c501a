"""The law of a bijector applied to a draw: `p(y) = p(x) |det dx/dy|`, and `P(y) = P(x)` for atoms.

The libraries' own versions apply a Jacobian to atoms, ignore the base's support, and take one preimage
of a map that has two. So the law is rebuilt here from the base's, one step at a time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.analysis.ranges import Ranges
from ppl._src.errors import Refusal
from ppl._src.ir.graph import Graph
from ppl._src.ir.stage import program_of
from ppl._src.laws.law import ODD_FRACTION, FromReals
from ppl._src.laws.objects.cumulative import Cumulative, through
from ppl._src.laws.objects.description import (
    KIND_REMEDY,
    Description,
    SampleKind,
    Type,
    enforced_log_density,
    filled,
    is_off,
    last_axes,
    where_events,
    without_event,
)
from ppl._src.laws.objects.domains import POSITIVE
from ppl._src.laws.objects.from_reals import is_infinite, onto_interval
from ppl._src.laws.objects.operands import Operands
from ppl._src.laws.objects.steps import Bijection, Reach

_FOLDS = ("AbsoluteValue", "AbsTransform")
_IN_THE_PROGRAM = "Draw from the base distribution, and write the map in the program."


def transformed(
    describe_base: Callable[[Type], Description], steps: Sequence[Bijection], y: Type
) -> Description:
    if not steps:
        return describe_base(y)
    *earlier, step = steps
    if step.name in _FOLDS:
        return _folded(transformed(describe_base, earlier, y))
    if not step.is_one_to_one:
        raise Refusal(f"`{step.name}` is not known to have an exact inverse", remedy=_IN_THE_PROGRAM)
    if not all(isinstance(rank, int) for rank in (step.rank_in, step.rank_out)):
        raise Refusal(f"`{step.name}` works on several arrays at once", remedy=_IN_THE_PROGRAM)
    x = jax.eval_shape(lambda value: step.inverse(value), y)
    base = transformed(describe_base, earlier, Type(x.shape, x.dtype))
    if base.kind is SampleKind.OTHER:
        reason = f"`{step.name}` maps a draw that is not known to have a density by volume, or a mass"
        raise Refusal(reason, remedy=KIND_REMEDY)
    is_projection = math.prod(x.shape) > math.prod(y.shape)
    if not step.keeps_volume and (is_projection or step.rank_in > 1):
        raise Refusal(f"`{step.name}` is one-to-one only on a surface, where its base does not lie")
    return _stepped(base, step, y)


def _stepped(base: Description, step: Bijection, y: Type) -> Description:
    extra = max(base.event_rank - step.rank_in, 0)  # axes that the base joins and the step does not
    rank, base_rank = step.rank_out + extra, step.rank_in + extra
    misplaced = _beyond_domain(base, step)
    is_onto = step.reach is Reach.EVERYWHERE

    def log_jacobian(value: Any) -> Any:
        return jnp.broadcast_to(step.ildj(value), without_event(y.shape, step.rank_out)).sum(last_axes(extra))

    def preimage(value: Any) -> Any:
        x = step.inverse(value)
        return base.snap(x) if base.snap else x

    def log_density(value: Any) -> Any:
        terms = base.log_density(preimage(value)).sum(last_axes(base_rank - base.event_rank))
        jacobian = log_jacobian(value)
        # Mass takes no Jacobian, but a step that collapses, such as a scale of zero, is still a fault.
        terms += jnp.where(jnp.isnan(jacobian), jnp.nan, 0) if base.snap else jacobian
        return terms if misplaced is None else terms + jnp.where(misplaced, jnp.nan, 0)

    def point() -> Any:
        return filled(ODD_FRACTION if is_onto and not base.outside else step.forward(base.point()), y)

    def unreachable(value: Any) -> Any:
        if is_onto:
            return jnp.zeros(without_event(y.shape, rank), bool)
        return step.unreachable(value, step.inverse(value)).any(last_axes(extra))

    def outside(value: Any) -> Any:
        return unreachable(value) | is_off(base, preimage(value), base_rank)

    def snap(value: Any) -> Any:
        return where_events(unreachable(value), point(), filled(step.forward(preimage(value)), y))

    def ends() -> tuple[Any, Any]:
        if not step.is_monotone:
            return -math.inf, math.inf
        a, b = (step.forward(jnp.asarray(end, base.type.dtype)) for end in base.ends())
        return jnp.minimum(a, b), jnp.maximum(a, b)

    return Description(
        y,
        base.kind if step.keeps_volume or base.snap else SampleKind.OTHER,
        rank,
        log_density,
        point,
        None if is_onto and not base.outside else outside,
        snap if base.snap else None,
        ends,
        base.from_reals and _followed_by(base.from_reals, step),
        cumulative=_cumulative(base, step, y, False if misplaced is None else misplaced),
    )


def _cumulative(base: Description, step: Bijection, y: Type, misplaced: Any) -> Cumulative | None:
    if not (base.cumulative and step.is_monotone and base.kind is SampleKind.CONTINUOUS):
        return None

    def preimage(value: Any) -> tuple[Any, Any]:
        a, b = lax.stop_gradient([step.forward(filled(end, base.type)) for end in base.ends()])
        below, above = value <= jnp.minimum(a, b), value >= jnp.maximum(a, b)
        x = step.inverse(jnp.where(below | above, lax.stop_gradient(step.forward(base.point())), value))
        x = jnp.where(below | above, jnp.where(below == (a < b), -math.inf, math.inf), x)
        return jnp.where((a < b) | (a > b), x, jnp.nan), jnp.broadcast_to(a < b, y.shape)

    operands = Operands()
    bare = operands.hoisted(preimage, y)[0]
    return through(base.cumulative, bare, operands.arrays, y).unless(misplaced)


def _followed_by(first: FromReals, step: Bijection) -> FromReals:
    def log_jacobian(u: Any) -> Any:
        x = first(u)
        return (
            first.log_jacobian(u) + jnp.broadcast_to(step.fldj(x), without_event(x.shape, step.rank_in)).sum()
        )

    return FromReals(first.shape, lambda u: step.forward(first(u)), log_jacobian)


def _beyond_domain(base: Description, step: Bijection) -> Any:
    """Refuses a base that is seen to leave the step's domain; else a flag for a check at run time."""
    if step.domain is None:
        return None
    first, last = step.domain

    def margins() -> list[Any]:
        low, high = base.ends()
        return [jnp.asarray(low - first)] + ([] if is_infinite(last) else [jnp.asarray(last - high)])

    program, _ = program_of(margins)
    ranges = Ranges(Graph(program))
    if any(ranges[var].high < 0 for var in program.outputs):
        reason = (
            f"`{step.name}` is one-to-one only on part of the line, and its base may fall outside that part"
        )
        raise Refusal(reason, remedy=_IN_THE_PROGRAM)
    return ~jnp.stack([jnp.all(margin >= 0) for margin in margins()]).all()


def _folded(base: Description) -> Description:
    """The law of `abs(x)`: the sum over both preimages."""
    if base.kind is not SampleKind.CONTINUOUS or base.event_rank:
        raise Refusal("an absolute value is scored only for independent, continuous elements")
    log_density = lambda y: jnp.logaddexp(*(enforced_log_density(base, x, 0) for x in (y, -y)))
    return dataclasses.replace(
        base,
        log_density=log_density,
        point=lambda: jnp.abs(base.point()),
        outside=lambda y: (y < 0) | (is_off(base, y, 0) & is_off(base, -y, 0)),
        ends=lambda: (POSITIVE.low, POSITIVE.high),
        from_reals=onto_interval(POSITIVE.low, POSITIVE.high, base.type),
        domain=None,
        cumulative=None,
    )
