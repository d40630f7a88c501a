"""Descriptions of objects that are built from others."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.errors import Refusal
from ppl._src.laws.law import FromReals
from ppl._src.laws.objects.cumulative import mixed
from ppl._src.laws.objects.description import (
    KIND_REMEDY,
    Describe,
    Description,
    Function,
    SampleKind,
    Type,
    enforced_log_density,
    filled,
    is_off,
    typed_like,
    without_event,
)
from ppl._src.laws.objects.domains import INF, Domain, integers, nearest, on_domain, pick
from ppl._src.laws.objects.from_reals import onto_interval


def type_of(obj: Any, dtype: Any, leading: Sequence[int] = ()) -> Type:
    return Type(tuple(map(int, (*leading, *obj.batch_shape, *obj.event_shape))), dtype)


def repeated(describe_base: Callable[[Type], Description], axes: Sequence[int], x: Type) -> Description:
    """Independent repeats of a base along these axes of x, which the base expects in front."""
    front = tuple(range(len(axes)))
    inward, outward = (lambda a: jnp.moveaxis(a, axes, front)), (lambda a: jnp.moveaxis(a, front, axes))
    base = describe_base(typed_like(x, jax.eval_shape(inward, x).shape))
    if tuple(axes) == front:
        return base
    through = lambda f: f and (lambda value: outward(f(inward(value))))
    placed = lambda end: outward(jnp.broadcast_to(end, base.type.shape)) if np.ndim(end) else end
    free = base.from_reals
    return dataclasses.replace(
        base,
        type=x,
        log_density=through(base.log_density),
        point=lambda: outward(base.point()),
        outside=through(base.outside),
        snap=base.snap if base.domain and base.domain.is_fixed_box else through(base.snap),
        ends=lambda: (placed(base.ends()[0]), placed(base.ends()[1])),
        from_reals=free and FromReals(free.shape, lambda u: outward(free(u)), free.log_jacobian),
        domain=base.domain if base.domain and base.domain.is_fixed_box else None,
        cumulative=None,
    )


def mixture_of_family(describe: Describe, log_weights: Any, family: Any, x: Type) -> Description:
    """Describes a mixture whose components lie along the last axis of the batch of `family`."""
    rank = len(family.event_shape)
    events = without_event(x.shape, rank)
    stacked = describe(family, typed_like(x, (*events, np.shape(log_weights)[-1], *x.shape[len(events) :])))
    return mixture(log_weights, [stacked], rank, x)


def mixture_of_list(describe: Describe, log_weights: Any, components: Sequence[Any], x: Type) -> Description:
    rank = len(components[0].event_shape)
    return mixture(log_weights, [describe(component, x) for component in components], rank, x)


def mixture(log_weights: Any, parts: Sequence[Description], rank: int, x: Type) -> Description:
    """`p(x) = sum_k w_k p_k(x)`, each component on its own support. At an atom, densities count for nothing.

    There is a part for each component, or a single one that has an axis for them before the event's axes.
    """
    kinds, surfaces = {part.kind for part in parts}, {part.domain and part.domain.surface for part in parts}
    if SampleKind.OTHER in kinds and (len(surfaces) > 1 or None in surfaces):
        raise Refusal(
            "the components of a mixture are not known to share one kind of density", remedy=KIND_REMEDY
        )
    is_stacked, axis = parts[0].type.shape != x.shape, -1 - rank
    events = without_event(x.shape, rank)

    def over_components(function: Function, axis: int, *value: Any) -> Any:
        if is_stacked:
            beside = (jnp.broadcast_to(jnp.expand_dims(v, -1 - rank), parts[0].type.shape) for v in value)
            return function(parts[0], *beside)
        return jnp.stack([function(part, *value) for part in parts], axis)

    def excluded(value: Any) -> Any:
        return over_components(functools.partial(is_off, rank=rank), -1, value) | (log_weights == -INF)

    def log_density(value: Any) -> Any:
        terms = log_weights + over_components(functools.partial(enforced_log_density, rank=rank), -1, value)
        if len(kinds) > 1:
            is_mass = np.array([part.kind is SampleKind.DISCRETE for part in parts])
            at_an_atom = (is_mass & ~excluded(value)).any(-1, keepdims=True)
            terms = jnp.where(at_an_atom & ~is_mass, -INF, terms)
        return jax.nn.logsumexp(terms, -1)

    def point() -> Any:
        likeliest = jnp.broadcast_to(jnp.argmax(log_weights, -1), events)
        return filled(pick(over_components(lambda part: part.point(), axis), likeliest, rank), x)

    def snap(value: Any) -> Any:
        return nearest(over_components(lambda part, v: part.snap(v), axis, value), value, rank)

    def end(side: int) -> Any:
        found = [part.ends()[side] for part in parts]
        if all(isinstance(value, int | float) for value in found):
            return (min, max)[side](found)
        each = over_components(lambda part: jnp.broadcast_to(part.ends()[side], part.type.shape), axis)
        return (jnp.min, jnp.max)[side](each, axis)

    kind = next(iter(kinds)) if len(kinds) == 1 else SampleKind.OTHER
    shared, known = shared_domain(parts), [part.cumulative for part in parts if part.cumulative]
    from_reals: FromReals | None
    if kind is SampleKind.CONTINUOUS:
        from_reals = onto_interval(end(0), end(1), x)
    else:
        first = parts[0].domain if kinds == {SampleKind.OTHER} else None
        from_reals = first.from_reals(x) if first and first.from_reals else None
    return Description(
        x,
        kind,
        rank,
        log_density,
        point,
        (lambda value: excluded(value).all(-1)) if all(part.outside for part in parts) else None,
        (shared.snap if shared else snap) if kind is SampleKind.DISCRETE else None,
        lambda: (end(0), end(1)),
        from_reals,
        shared and dataclasses.replace(shared, point=None),
        cumulative=mixed(log_weights, known, is_stacked) if not rank and len(known) == len(parts) else None,
    )


def shared_domain(parts: Sequence[Description]) -> Domain | None:
    boxes = {(d.kind, d.low, d.high) if (d := part.domain) and d.is_fixed_box else None for part in parts}
    return parts[0].domain if len(boxes) == 1 and None not in boxes else None


def on_shared_domain(describe: Describe, obj: Any, inner: Sequence[Any], x: Type) -> Description:
    """Describes an object whose `log_prob` calls those of `inner`: safe only if they share a support."""
    domain = shared_domain([describe(part, type_of(part, getattr(part, "dtype", x.dtype))) for part in inner])
    if domain is None or domain.kind is SampleKind.OTHER:
        raise Refusal(
            f"the distributions inside `{type(obj).__name__}` do not all have one fixed support",
            remedy="Draw from each of them in the program.",
        )
    log_prob = lambda value: obj.log_prob(jnp.broadcast_to(value, x.shape))
    return on_domain(dataclasses.replace(domain, point=None), log_prob, x)


def own_domain(base: Description, wrapper: Any) -> Domain:
    """The domain of a base whose own methods the wrapper calls."""
    if base.domain is None or base.kind is SampleKind.OTHER:
        raise Refusal(
            f"the support of the distribution inside `{type(wrapper).__name__}` is not known exactly"
        )
    return base.domain


def quantized(base: Description, obj: Any) -> Description:
    """The law of `clip(ceil(x), low, high)`. The base's CDF is read only within its support."""
    own, inner = own_domain(base, obj), obj.distribution
    start = jnp.ceil(own.low) if own.kind is SampleKind.DISCRETE else jnp.floor(own.low) + 1
    first, last = (jnp.clip(end, obj.low, obj.high) for end in (start, jnp.ceil(own.high)))

    def log_mass(x: Any) -> Any:
        is_first, is_last, harmless = x <= first, x >= last, lax.stop_gradient(base.point())
        below, above = jnp.where(is_first, harmless, x - 1), jnp.where(is_last, harmless, x)
        left = jnp.where(is_last, 0, inner.log_cdf(above)), jnp.where(is_first, -INF, inner.log_cdf(below))
        beyond = inner.log_survival_function
        right = jnp.where(is_first, 0, beyond(below)), jnp.where(is_last, -INF, beyond(above))
        # The difference is taken in the smaller tail.
        larger, smaller = (jnp.where(left[0] < right[0], *pair) for pair in zip(left, right))
        return jnp.where(larger == -INF, -INF, larger + jnp.log(-jnp.expm1(smaller - larger)))

    point = lambda x: jnp.clip(jnp.ceil(base.point()), first, last)
    return on_domain(integers(first, last, point), log_mass, base.type)


def not_its_law(obj: Any, why: str, remedy: str = "") -> Refusal:
    name = type(obj).__name__.lstrip("_")
    return Refusal(f"the `log_prob` of `{name}` is not the law of its `sample`: {why}", remedy=remedy)


def unmasked(describe: Describe, obj: Any, base: Any, is_all_true: bool, x: Type) -> Description:
    if not is_all_true:
        remedy = "Score the distribution without its mask with `reduce=False`, and mask the terms."
        raise not_its_law(obj, "it leaves out the masked elements", remedy)
    return describe(base, x)
