"""Per-element sums of log terms, and the flags of elements that lie outside a range.

A sum is a tuple of arrays that broadcast to the shape in question. Arrays of different shapes are kept
apart, so that the log of one scale is taken once and multiplied, however many elements it scales.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Terms = tuple[jax.Array, ...]
Flags = jax.Array | None  # None when no element can be flagged
Shape = tuple[int, ...]


def plus(terms: Terms, *more: Any) -> Terms:
    by_shape: dict[Shape, jax.Array] = {}
    for term in (*terms, *more):  # slicing or padding may have given two of the terms one shape
        shape = np.shape(term)
        by_shape[shape] = by_shape[shape] + term if shape in by_shape else jnp.asarray(term)
    return tuple(by_shape.values())


def any_of(flags: Iterable[Flags]) -> Flags:
    present = [flag for flag in flags if flag is not None]
    return functools.reduce(jnp.logical_or, present) if present else None


@jax.custom_jvp
def overwritten(flags: Any, replacement: Any, values: Any) -> jax.Array:
    """`where`, with the tangents of `values` throughout, so that a gradient need not store the flags.

    It is for elements whose results are discarded in the end, by a `where` of the ordinary kind.
    """
    return jnp.where(flags, replacement, values)


@overwritten.defjvp
def _overwritten_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    result = overwritten(*primals)
    if not jnp.issubdtype(result.dtype, jnp.inexact):
        return result, np.zeros(result.shape, jax.dtypes.float0)
    return result, jnp.zeros_like(result) + tangents[2]


def flushed(values: Any) -> jax.Array:
    """With zero for a subnormal, which a CPU may take for zero in one test and not in the next."""
    tiny = np.finfo(np.float64 if values.dtype == np.float64 else np.float32).tiny
    return overwritten(jnp.abs(values) < tiny, 0, values)


def collapsed(terms: Terms) -> Any:
    """The sum as one array, broadcast no further than its terms are."""
    return functools.reduce(jnp.add, sorted(terms, key=np.size)) if terms else 0.0


def per_element(terms: Terms, outside: Flags, shape: Shape, where: Any = jnp.where) -> jax.Array:
    """Flagged elements are -inf, unless they are NaN: that comes from the user's data, and stays."""
    values = collapsed(terms)
    if outside is not None:
        values = where(outside & ~jnp.isnan(values), -jnp.inf, values)
    return jnp.broadcast_to(values, shape)


def total(terms: Terms, outside: Flags, shape: Shape, where: Any = jnp.where) -> Any:
    """`per_element(...).sum()`, without broadcasting."""
    size = math.prod(shape)
    if size == 0:
        return 0.0
    if outside is not None:
        small = tuple(term for term in terms if term.shape != shape)
        terms = (
            *small,
            per_element(tuple(term for term in terms if term.shape == shape), outside, shape, where),
        )
    return sum(jnp.sum(term) * (size // term.size) for term in terms)


def spread(per_event: Any, shape: Shape) -> jax.Array:
    """Shares each value evenly among the elements on the trailing axes of `shape` that it lacks."""
    event = shape[np.ndim(per_event) :]
    shares = jnp.reshape(per_event, np.shape(per_event) + (1,) * len(event))
    return shares / max(math.prod(event), 1) if event else shares


def blamed(flagged: Flags, sources: Iterable[Any]) -> Flags:
    """Whether any NaN is the work of a loop that ran on past an impossible value, and not the user's own."""
    if flagged is None:
        return None
    traced = (a for a in sources if isinstance(a, jax.core.Tracer) and jnp.issubdtype(a.dtype, jnp.floating))
    has_nan = any_of(jnp.isnan(array).any() for array in traced)
    return flagged if has_nan is None else flagged & ~has_nan


def excusing(terms: Any, impossible: Flags) -> Any:
    return terms if impossible is None else jnp.where(impossible & jnp.isnan(terms), -jnp.inf, terms)
