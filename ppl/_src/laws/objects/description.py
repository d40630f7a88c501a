"""What is known about the samples of one distribution object, while its tracers are alive."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.ir.primitives import is_float
from ppl._src.laws.law import ULPS, FromReals, nearest_integer
from ppl._src.laws.objects.cumulative import Cumulative

Function = Callable[..., Any]
Type = jax.ShapeDtypeStruct

KIND_REMEDY = "If it is continuous or discrete, say so with `ppl.register_distribution`."


class SampleKind(enum.Enum):
    CONTINUOUS = "continuous"  # a density with respect to volume
    DISCRETE = "discrete"
    OTHER = "other"  # on a manifold, partly atoms, or unknown: no map of it can be scored


@dataclasses.dataclass(frozen=True, eq=False)
class Domain:
    """Every element lies from `low` to `high`, and no event of `rank` axes breaks `violates`."""

    kind: SampleKind
    low: Any = -math.inf
    high: Any = math.inf
    rank: int = 0
    violates: Function | None = None
    point: Callable[[Type], Any] | None = None  # by default, a value between the ends
    snap: Function | None = None
    from_reals: Callable[[Type], FromReals] | None = None
    surface: str | None = None  # laws on the surface of this name share one convention for their densities

    @property
    def is_fixed_box(self) -> bool:
        """Whether the domain is the same for every element, whatever the parameters."""
        is_constant = isinstance(self.low, int | float) and isinstance(self.high, int | float)
        return is_constant and not self.rank and self.snap in (None, nearest_integer)


@dataclasses.dataclass(frozen=True, eq=False)
class Description:
    """A `Law` for samples of one type, whose functions close over the parameters.

    `log_density` and `outside` give one value for each event. An event is as small as the law allows, so
    `Independent` does not change a description.
    """

    type: Type
    kind: SampleKind
    event_rank: int
    log_density: Function  # sees only an x inside the support
    point: Callable[[], Any]  # a possible sample
    outside: Function | None = None
    snap: Function | None = None
    ends: Callable[[], tuple[Any, Any]] = lambda: (-math.inf, math.inf)  # they broadcast to the sample
    from_reals: FromReals | None = None
    domain: Domain | None = None  # set if the object's own `log_prob` is right all over this domain
    is_unknown: bool = False  # nothing has established its kind
    cumulative: Cumulative | None = None


Describe = Callable[[Any, Type], Description]


def typed_like(x: Type, shape: tuple[int, ...]) -> Type:
    return Type(shape, x.dtype)


def filled(value: Any, x: Type) -> jax.Array:
    return jnp.broadcast_to(jnp.asarray(value).astype(x.dtype), x.shape)


def last_axes(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def without_event(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return shape[: len(shape) - rank]


def where_events(flags: Any, a: Any, b: Any) -> jax.Array:
    """`where`, for flags that lack the trailing axes of `b`."""
    return jnp.where(jnp.expand_dims(flags, last_axes(np.ndim(b) - np.ndim(flags))), a, b)


def is_off(description: Description, x: Any, rank: int) -> jax.Array:
    """For each event of this rank, whether it lies outside the support or between its atoms."""
    x = lax.stop_gradient(x)
    flags = jnp.zeros(without_event(x.shape, rank), bool)
    if description.snap and is_float(x):
        atom = description.snap(x)
        flags |= (jnp.abs(x - atom) > ULPS * jnp.finfo(x.dtype).eps * jnp.abs(atom)).any(last_axes(rank))
        x = atom
    if description.outside:
        flags |= description.outside(x).any(last_axes(rank - description.event_rank))
    return flags


def enforced_log_density(description: Description, x: Any, rank: int) -> jax.Array:
    """The log density of each event of this rank, at any x."""
    off, is_nan = is_off(description, x, rank), jnp.isnan(x).any(last_axes(rank))
    if description.snap and is_float(x):
        x = lax.stop_gradient(description.snap(x))
    inside = where_events(off, lax.stop_gradient(description.point()), x)
    terms = description.log_density(inside).sum(last_axes(rank - description.event_rank))
    return jnp.where(is_nan, jnp.nan, jnp.where(off & ~jnp.isnan(terms), -jnp.inf, terms))
