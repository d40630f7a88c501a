"""The sets on which the libraries' distributions live, and the description of an object that lives on one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.laws.law import ODD_FRACTION, nearest_integer
from ppl._src.laws.multivariate import off_simplex
from ppl._src.laws.objects import from_reals as maps
from ppl._src.laws.objects.description import (
    Description,
    Domain,
    Function,
    SampleKind,
    Type,
    filled,
    last_axes,
    where_events,
    without_event,
)
from ppl._src.laws.objects.families import cumulative_of
from ppl._src.laws.objects.from_reals import diagonal, finite_ends, is_infinite
from ppl._src.laws.objects.parameters import invalid_parameters

INF = math.inf


def interval(low: Any = -INF, high: Any = INF) -> Domain:
    return Domain(
        SampleKind.CONTINUOUS, low, high, from_reals=functools.partial(maps.onto_interval, low, high)
    )


def integers(low: Any = -INF, high: Any = INF, point: Callable[[Type], Any] | None = None) -> Domain:
    return Domain(SampleKind.DISCRETE, low, high, point=point, snap=nearest_integer)


REALS, POSITIVE, UNIT = interval(), interval(0), interval(0, 1)
CIRCLE = dataclasses.replace(
    interval(-math.pi, math.pi), from_reals=functools.partial(maps.onto_circle, -math.pi, 2 * math.pi)
)
COUNTS, BITS = integers(0), integers(0, 1)


def categories(weights: Any) -> Domain:
    """The domain of a label whose `weights` are probabilities or logits."""
    return integers(0, np.shape(weights)[-1] - 1, lambda x: jnp.argmax(weights, -1))


def tallies(total: Any, weights: Any) -> Domain:
    """Vectors of counts that add up to `total`."""

    def point(x: Type) -> Any:
        return jnp.expand_dims(total, -1) * jax.nn.one_hot(jnp.argmax(weights, -1), x.shape[-1], dtype=int)

    most = total if isinstance(total, int | float) else jnp.expand_dims(total, -1)
    return Domain(SampleKind.DISCRETE, 0, most, 1, lambda x: x.sum(-1) != total, point, nearest_integer)


def atoms(values: Any, rank: int = 0, likeliest: Any = 0) -> Domain:
    """A finite domain. `values` lists the atoms along the axis before their last `rank` axes."""
    axis = -1 - rank

    def point(x: Type) -> Any:
        return pick(values, jnp.broadcast_to(likeliest, without_event(x.shape, rank)), rank)

    snap = lambda x: nearest(values, x, rank)
    violates = lambda x: (snap(x) != x).any(last_axes(rank))
    return Domain(
        SampleKind.DISCRETE, jnp.min(values, axis), jnp.max(values, axis), rank, violates, point, snap
    )


def pick(options: Any, index: Any, rank: int) -> Any:
    """For each event, the option of this index along the axis before the event's axes."""
    options = jnp.broadcast_to(options, index.shape + np.shape(options)[-1 - rank :])
    index = jnp.expand_dims(index, last_axes(rank + 1))
    return jnp.take_along_axis(options, index, -1 - rank).squeeze(-1 - rank)


def nearest(options: Any, x: Any, rank: int) -> Any:
    x_beside = jnp.expand_dims(x, -1 - rank)
    distance = jnp.where(options == x_beside, 0, jnp.abs(options * 1.0 - x_beside)).sum(last_axes(rank))
    return pick(options, jnp.argmin(distance, -1), rank).astype(x.dtype)


def permutations(size: int) -> Domain:
    violates = lambda x: (jnp.sort(x, -1) != np.arange(size)).any(-1)
    return Domain(SampleKind.DISCRETE, 0, size - 1, 1, violates, lambda x: np.arange(size), nearest_integer)


def _differs(a: Any, b: Any, size: Any = 1.0) -> Any:
    """Whether a and b differ. The tolerance admits values that were once stored in float32."""
    return jnp.abs(a - b) > size * max(1e-5, 64 * float(jnp.finfo(a.dtype).eps))


def _not_cholesky(x: Any) -> Any:
    return (jnp.triu(x, 1) != 0).any((-2, -1)) | (diagonal(x) <= 0).any(-1)


def _not_positive_definite(x: Any) -> Any:
    scales = jnp.sqrt(jnp.abs(diagonal(x)))
    asymmetric = _differs(x, x.mT, scales[..., None] * scales[..., None, :]).any((-2, -1))
    return asymmetric | ~(diagonal(jnp.linalg.cholesky(x)) > 0).all(-1)


def _surface(
    name: str, rank: int, violates: Function, point: Function, onto: Function | None = None
) -> Domain:
    return Domain(SampleKind.OTHER, rank=rank, violates=violates, point=point, from_reals=onto, surface=name)


_identity = lambda x: np.eye(x.shape[-1])
SIMPLEX = dataclasses.replace(
    _surface("simplex", 1, off_simplex, lambda x: 1 / x.shape[-1], maps.onto_simplex), low=0
)
LOG_SIMPLEX = _surface(
    "log simplex",
    1,
    lambda x: off_simplex(jnp.exp(x)),
    lambda x: -math.log(x.shape[-1]),
    maps.onto_log_simplex,
)
SPHERE = _surface("sphere", 1, lambda x: _differs(jnp.square(x).sum(-1), 1), lambda x: x.shape[-1] ** -0.5)
CHOLESKY = _surface("Cholesky factors", 2, _not_cholesky, _identity, maps.onto_cholesky)
POSITIVE_DEFINITE = _surface("covariances", 2, _not_positive_definite, _identity, maps.onto_positive_definite)
CORRELATION_CHOLESKY = _surface(
    "Cholesky factors of correlations",
    2,
    lambda x: _not_cholesky(x) | _differs(jnp.square(x).sum(-1), 1).any(-1),
    _identity,
    maps.onto_correlation_cholesky,
)
CORRELATION = _surface(
    "correlations",
    2,
    lambda x: _not_positive_definite(x) | _differs(diagonal(x), 1).any(-1),
    _identity,
    maps.onto_correlation,
)


def zero_sum(rank: int) -> Domain:
    def violates(x: Any) -> Any:
        sums = (
            _differs(x.sum(axis), 0, jnp.abs(x).sum(last_axes(rank), keepdims=True)[..., 0])
            for axis in last_axes(rank)
        )
        return functools.reduce(jnp.logical_or, (flags.any(last_axes(rank - 1)) for flags in sums))

    return _surface(f"zero sums on {rank} axes", rank, violates, lambda x: 0)


def _between(low: Any, high: Any) -> Any:
    if is_infinite(low) and is_infinite(high):
        return ODD_FRACTION
    has_low, has_high, a, b = finite_ends(low, high)
    step = ODD_FRACTION * (1 + jnp.abs(a + b) / 1024)  # large enough to survive rounding
    beyond = jnp.where(has_low, a + step, jnp.where(has_high, b - step, ODD_FRACTION))
    return jnp.where(has_low & has_high, a + ODD_FRACTION * (b - a), beyond)


def on_domain(domain: Domain, log_prob: Function, x: Type, invalid: Any = False) -> Description:
    """Describes a `log_prob` that is right within `domain`. `invalid` flags parameters that give no law."""
    low, high = domain.low, domain.high
    rank = max(len(x.shape) - jax.eval_shape(lambda value: log_prob(value), x).ndim, domain.rank)
    events, is_integer = without_event(x.shape, rank), domain.snap is nearest_integer
    for_events = lambda flags, own_rank=0: flags.any(last_axes(rank - own_rank))

    def log_density(value: Any) -> Any:
        terms = jnp.broadcast_to(log_prob(value), events)
        if not (isinstance(low, int | float) and isinstance(high, int | float)):
            terms += jnp.where(for_events(jnp.broadcast_to(low > high, x.shape)), jnp.nan, 0)
        return terms if invalid is False else terms + jnp.where(invalid, jnp.nan, 0)

    def point() -> Any:
        if domain.point:
            return filled(domain.point(x), x)
        if not is_integer:
            return filled(_between(low, high), x)
        # The first count is impossible when, for example, a success is certain.
        first = filled(jnp.minimum(0, high) if is_infinite(low) else low, x)
        other = filled(first + 1 if is_infinite(high) else high, x)
        return where_events(log_density(first) == -INF, other, first)

    def outside(value: Any) -> Any:
        """Flags values off the domain, or where the density vanishes: its slope would make gradients NaN."""
        flags = (value < low) | (value > high) | jnp.isinf(value)
        if domain.kind is SampleKind.CONTINUOUS and not rank:
            for end in (end for end in (low, high) if not is_infinite(end)):
                edge = jnp.asarray(end).astype(x.dtype)
                flags |= (value == edge) & ~(log_prob(edge) > -INF)
            return flags
        on_edge, flags = for_events((value == low) | (value == high)), for_events(flags)
        if domain.violates:
            flags |= for_events(domain.violates(value), domain.rank)
        terms = log_density(where_events(flags, point(), value))
        return flags | (terms == -INF) | (on_edge & jnp.isnan(terms))

    is_everywhere = domain.kind is SampleKind.CONTINUOUS and is_infinite(low) and is_infinite(high)
    return Description(
        x,
        domain.kind,
        rank,
        log_density,
        point,
        None if is_everywhere and not domain.violates else outside,
        domain.snap,
        lambda: (low, high),
        domain.from_reals(x) if domain.from_reals else None,
        domain,
    )


def of_family(d: Any, name: str, domain: Domain, log_prob: Function, x: Type, given: Any) -> Description:
    """Describes an object of its library's class `name`, whose parameters are in the dict `given`."""
    invalid = invalid_parameters(d, name, given)
    if (own := cumulative_of(d, name)) is None:
        return on_domain(domain, log_prob, x, invalid)
    description = on_domain(domain, own.scored if own.log_density else log_prob, x, invalid)
    return dataclasses.replace(description, cumulative=own.unless(invalid))


def on_unknown_domain(log_prob: Function, sample: Function, x: Type) -> Description:
    """The support is wherever `log_prob` is above -inf, and one of the object's own samples stands in."""
    rank = len(x.shape) - jax.eval_shape(lambda value: log_prob(value), x).ndim
    is_integer = not jnp.issubdtype(x.dtype, jnp.inexact)
    return Description(
        x,
        SampleKind.DISCRETE if is_integer else SampleKind.OTHER,
        rank,
        log_prob,
        lambda: filled(sample(jax.random.key(0)), x),
        lambda value: ~(log_prob(value) > -INF),
        nearest_integer if is_integer else None,
        is_unknown=not is_integer,
    )
