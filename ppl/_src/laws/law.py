"""What the library knows about the distribution of one draw."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.analysis.ranges import REALS, Interval
from ppl._src.errors import Refusal
from ppl._src.ir.markers import Mark
from ppl._src.special import quick
from ppl._src.special.smooth import smooth

# Stand-ins avoid round numbers, at which later code such as `log(s) * z` is the likeliest to be singular.
ODD_FRACTION = 0.5831
ULPS = 4  # how far from an atom a value may lie and still be taken for it


@dataclasses.dataclass(frozen=True, eq=False)
class FromReals:
    """A one-to-one map `(u, *p) -> x` from a real array of `shape` onto a set that holds the support.

    `log_jacobian(u, *p)` is one total, in the law's own convention: added to the total log density at x, it
    gives the log density of u. Both describe one call of the draw, before any `vmap`.
    """

    shape: tuple[int, ...]
    forward: Callable[..., Any]
    log_jacobian: Callable[..., Any]

    def __call__(self, u: Any, *parameters: Any) -> Any:
        return self.forward(u, *parameters)


@dataclasses.dataclass(frozen=True, eq=False)
class Support:
    """Where a draw can fall. Every function takes the law's parameters, `*p`, last."""

    outside: Callable[..., Any] | None = None  # (x, *p) -> a flag for each event; false at NaN
    point: Callable[..., Any] = lambda x, *p: ODD_FRACTION  # a possible value, which broadcasts to x's shape
    bounds: Callable[..., Interval] = lambda *p: REALS  # from the parameters' intervals
    snap: Callable[..., Any] | None = None  # (x, *p) -> the nearest atom; only a discrete law has one
    fills: Any = None  # a dtype whose every value is possible, and so needs no check
    manifold: bool = False  # the density is not with respect to volume, so no Jacobian applies
    from_reals: FromReals | None = None  # for inference; None for a discrete law, or where no map is known
    ends: Callable[..., Any] | None = None  # (*p) -> (low, high), for an interval that the parameters set
    remedy: str = ""  # more advice for one who maps a draw that counts as on a manifold
    varies: bool = False  # the parameters decide whether the density is a mass
    holds_items: bool = False  # every value is an element of the first parameter
    is_implicit: bool = False  # `outside` only asks the density, which takes any x; so it may be skipped


class Atom(NamedTuple):
    """A point that has mass, for each element."""

    place: Any
    size: Any  # of the numbers that were rounded in computing the place
    present: Any


@dataclasses.dataclass(frozen=True, eq=False)
class LogTails:
    """The distribution function of a law of one number. Every function works element by element.

    `lower` and `upper` take any float x, in the support or not, and put no NaN in a gradient.
    """

    lower: Callable[..., Any]  # (x, *p) -> log P(X <= x)
    upper: Callable[..., Any]  # (x, *p) -> log P(X > x)
    # (lower, upper, *p) -> the least x that has at least this lower tail. Without it, that is searched for.
    inverse: Callable[..., Any] | None = None
    # (x, strict, *p) -> (log CDF, log survival); if `strict`, an atom at x counts in the second.
    # Integer laws need none.
    both: Callable[..., Any] | None = None


class Via(enum.Enum):
    """What a parameter may have been computed from, in a form that rounding has not spoilt."""

    LOGS = enum.auto()  # the logs of a probability and of its complement; NaN if it is none
    CLIPPED_LOGS = enum.auto()  # the same, of a value that is first clipped to [0, 1]
    LOG = enum.auto()  # the log of weights that hold such probabilities
    STABLE = enum.auto()  # the parameter itself, if it is that log
    EXPONENT = enum.auto()  # the operand of the `exp` that made it
    ANTILOG = enum.auto()  # the operand of the `log` that made it
    RECIPROCAL = enum.auto()  # b / a, if it is a / b


class Link(NamedTuple):
    """The same law in other terms: of the parameters that are `kept`, and then of what one was made from.

    By default that one is the last, and all the others are kept.
    """

    via: Via
    law: Law
    position: int = -1
    kept: Sequence[int] | None = None


class Reference(enum.Enum):
    """What a law's density is with respect to."""

    VOLUME = enum.auto()
    COUNTING = enum.auto()
    MIXED = enum.auto()  # volume, and the count of some atoms
    MANIFOLD = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)
class Law:
    """The law of one draw. `log_density(x, *p)` sees only an x in the support, and gives a value per event.

    It may give a tuple of addends: those that do not depend on x are then summed without broadcasting.
    """

    name: str
    log_density: Callable[..., Any]
    support: Support = dataclasses.field(default_factory=Support)
    invalid: Callable[..., Any] | None = None  # (*p) -> the events whose parameters define no law
    event_rank: int = 0  # the elements on this many trailing axes are not independent
    links: Sequence[Link] = ()  # the first that applies is used
    takes_floats: bool = True  # else x and the parameters keep their own dtypes
    log_tails: LogTails | None = None
    # (x, *p) -> the `Atom`s that x may be one of, for a law that has atoms but lies on no lattice.
    atoms: Callable[..., list[Atom]] | None = None
    atom_bounds: Interval = REALS  # where those can be
    collapses: Callable[..., Any] | None = None  # (*p) -> where all the mass is at zero
    holds_a_flag: bool = False  # its density includes the mass of a flag, so all its elements must be scored
    refusal: Refusal | None = None  # why it cannot be scored as it stands
    # For each parameter, how many of its last axes hold a whole vector or matrix; the others broadcast to the
    # draw. None if that is not so, or not known. By default it is so of a law that `takes_floats`.
    parameter_ranks: Sequence[int] | None = ()
    depth: int = 0  # of the derived laws within it

    @property
    def discrete(self) -> bool:
        return self.support.snap is not None

    @property
    def reference(self) -> Reference:
        if self.atoms or self.discrete:
            return Reference.MIXED if self.atoms else Reference.COUNTING
        return Reference.MANIFOLD if self.support.manifold else Reference.VOLUME

    @property
    def gives_labels(self) -> bool:
        """Whether the law's elements are discrete and independent, and so can be summed out if bounded."""
        return self.discrete and not self.event_rank

    def addends(self, x: Any, *parameters: Any) -> list[Any]:
        """The terms of the log density at an x in the support. One is NaN if the parameters define no law."""
        found = self.log_density(x, *parameters)
        return [
            *(found if isinstance(found, tuple) else [found]),
            *([self.fault(*parameters)] if self.invalid else []),
        ]

    def fault(self, *parameters: Any) -> Any:
        """NaN where the parameters define no law, and else zero."""
        return jnp.where(self.invalid(*parameters), jnp.nan, 0) if self.invalid else 0

    def bounds(self, *parameters: Interval) -> Interval:
        return self.support.bounds(*parameters)


def law_of(draw: JaxprEqn) -> Law:
    return draw.params["mark"].meaning


# A draw that always gives zero, and whose log density there is its parameter. So the engine computes a
# weight as it does any parameter: from stand-ins where the sample is impossible.
WEIGHT = Mark("factor", lambda key, weight: [jnp.zeros_like(weight)], Law("factor", lambda x, weight: weight))


def positive(vanishes_at_zero: Callable[..., Any] = lambda *p: False) -> Support:
    """The positive half-line.

    Zero is excluded where the density vanishes there, which keeps its infinite slope out of gradients.
    """
    return Support(
        lambda x, *p: (x < 0) | ((x == 0) & vanishes_at_zero(*p)) | (x == math.inf),
        lambda x, *p: 1 + ODD_FRACTION,
        lambda *p: Interval(0, math.inf),
    )


def between(low: int, high: int) -> Support:
    """The closed interval between two of the parameters, either of which may be infinite."""

    def point(x: Any, *p: Any) -> Any:
        width = jnp.where(jnp.isinf(p[low]) | jnp.isinf(p[high]), 1, p[high] - p[low])
        start = jnp.where(jnp.isinf(p[low]), jnp.minimum(p[high], 1) - 1, p[low])
        return start + ODD_FRACTION * width

    return Support(
        lambda x, *p: (x < p[low]) | (x > p[high]) | jnp.isinf(x),
        point,
        lambda *p: Interval(p[low].low, p[high].high),
        ends=lambda *p: (p[low], p[high]),
    )


def nearest_integer(x: Any, *_: Any) -> Any:
    return jnp.round(x)


def counts(
    first: int, last: Callable[..., Any] | None = None, most: Callable[..., float] | None = None
) -> Support:
    """The integers from `first` to `last(*p)`, which `most` bounds from the parameters' intervals."""
    point: Callable[..., Any]
    if last is None:
        outside, point = lambda x, *p: (x < first) | (x == math.inf), lambda x, *p: 1
    else:
        outside, point = lambda x, *p: (x < first) | (x > last(*p)), lambda x, *p: jnp.minimum(last(*p), 1)
    return Support(
        outside, point, lambda *p: Interval(first, most(*p) if most else math.inf, True), nearest_integer
    )


def safe_log(p: Any) -> Any:
    """`log`, with a slope of zero at zero."""
    is_zero = smooth(jnp.equal)(p, 0)
    return jnp.where(is_zero, -math.inf, quick.log(jnp.where(is_zero, 1.0, p)))


def weighted(weight: Any, log: Any) -> Any:
    """`weight * log`, where no weight on an impossible outcome gives zero."""
    impossible = log == -math.inf
    return jnp.where(impossible & (weight != 0), -math.inf, weight * jnp.where(impossible, 0, log))


def parameter_axes(draw: JaxprEqn, position: int) -> dict[int, int | None]:
    """For axes of a draw: the operand's axis that runs along each, or None. Those not known are left out."""
    law, in_axes, rank = law_of(draw), draw.params["in_axes"], draw.outvars[0].aval.ndim
    own, found = list(range(draw.invars[position].aval.ndim)), dict[int, int | None]()
    for depth, axes in enumerate(in_axes):
        found[depth] = None if axes[position] is None else own.pop(axes[position])
    if law.parameter_ranks is not None and (law.parameter_ranks or (law.takes_floats and not law.event_rank)):
        del own[len(own) - (law.parameter_ranks[position - 1] if law.parameter_ranks else 0) :]
        for axis in reversed(range(len(in_axes), rank - law.event_rank)):
            found[axis] = own.pop() if own else None
    return found
