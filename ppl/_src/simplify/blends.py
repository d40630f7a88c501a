"""A value as a blend of probabilities that are held as logs, so that neither it nor its complement rounds.

A value that is affine in each of the probabilities s_1 ... s_k is the mean of its *corners*, its values
where each s is 0 or 1:

    v = sum over corners c of v(c) * prod(s_i if c_i else 1 - s_i),    and 1 - v likewise from 1 - v(c).

Sums and products act on the corners, which hold no rounded probability. So `1 - s`, `s * t`,
`(1 + erf(z)) / 2` and `guess + (1 - guess) * s` need no rule of their own.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from ppl._src.simplify.linear import Linear
from ppl._src.special.logarithms import Pair

MAX_CHANCES = 3  # in one blend, which has two to this power of corners


@dataclasses.dataclass(frozen=True, eq=False)
class Chance:
    """The logs of s and 1 - s, which hold where `valid`. It may know the `curve` that made it from `z`."""

    logs: Pair
    valid: Any = True
    curve: str | None = None
    z: Any = None
    shares_along: tuple[int, ...] | None = None  # the axes along which its elements add up to 1


@dataclasses.dataclass(frozen=True)
class Blend:
    """`corners` run through the chances' values as binary numbers do."""

    chances: tuple[Chance, ...]
    corners: tuple[Linear, ...]

    @classmethod
    def plain(cls, value: Linear) -> Blend:
        return cls((), (value,))

    @classmethod
    def of(cls, chance: Chance, low: float = 0.0, high: float = 1.0) -> Blend:
        return cls((chance,), (Linear(low), Linear(high)))

    @functools.cached_property
    def valid(self) -> Any:
        """Where the logs hold, and are no worse than those of the plain value."""
        flags = [chance.valid for chance in self.chances]
        if self.chances and not self.is_probability:
            flags += [~side._cancels() for side in (self, self._complement())]
        return all_of(flags)

    @property
    def numbers(self) -> tuple[float, ...]:
        """The corners, if all are known by now; or else nothing."""
        return () if any(corner.terms for corner in self.corners) else tuple(c.constant for c in self.corners)

    @property
    def is_probability(self) -> bool:
        """Whether the corners show that the value lies in [0, 1]."""
        return bool(self.numbers) and all(0 <= corner <= 1 for corner in self.numbers)

    def mapped(self, function: Callable[[Linear], Linear]) -> Blend:
        """For an affine function."""
        return Blend(self.chances, tuple(map(function, self.corners)))

    def log(self) -> Any:
        """-inf where the value is not positive."""
        terms = [(w, self._log_of_corner(bits)) for bits, w in self._by_corner().items() if w.number != 0]
        return _log_of_sum(terms) if terms else -math.inf

    def logs(self) -> Pair:
        return self.log(), self._complement().log()

    def closed(self) -> Chance:
        """The value as one chance, which holds only where it is one."""
        if self.numbers == (0.0, 1.0):
            return self.chances[0]
        logs = self.logs()
        inside = True if self.is_probability else (logs[0] > -jnp.inf) & (logs[1] > -jnp.inf)
        return Chance(logs, all_of([self.valid, inside]))

    def _complement(self) -> Blend:
        return self.mapped(lambda corner: Linear(1.0) - corner)

    def _cancels(self) -> Any:
        """Where the value is a small difference of terms near the corners' own size, as `tanh` is at 0."""
        corners = self._by_corner().items()
        terms = [w.value * jnp.exp(self._log_of_corner(bits)) for bits, w in corners]
        largest = functools.reduce(jnp.maximum, terms)
        span = functools.reduce(jnp.maximum, [abs(w.value) for _, w in corners])
        return (2 * sum(terms) < largest) & (16 * largest >= span)

    def _by_corner(self) -> dict[tuple[int, ...], Linear]:
        return dict(zip(itertools.product((0, 1), repeat=len(self.chances)), self.corners))

    def _log_of_corner(self, bits: Sequence[int]) -> Any:
        logs = [chance.logs[1 - bit] for chance, bit in zip(self.chances, bits)]
        return functools.reduce(operator.add, logs) if logs else 0.0

    def _over(self, chances: Sequence[Chance]) -> list[Any]:
        """The corners, among more chances."""
        own, places = self._by_corner(), [chances.index(chance) for chance in self.chances]
        return [
            own[tuple(bits[i] for i in places)] for bits in itertools.product((0, 1), repeat=len(chances))
        ]


def combined(operation: Callable[[Any, Any], Any], one: Blend, other: Blend) -> Blend:
    """A sum, a difference or a product."""
    if operation is operator.mul:  # it is affine in each occurrence of a chance, but not in the chance
        apart = (dataclasses.replace(c) if c in one.chances else c for c in other.chances)
        other = Blend(tuple(apart), other.corners)
    while len(chances := tuple(dict.fromkeys(one.chances + other.chances))) > MAX_CHANCES:
        if len(one.chances) >= len(other.chances):
            one = Blend.of(one.closed())
        else:
            other = Blend.of(other.closed())

    return Blend(chances, tuple(map(operation, one._over(chances), other._over(chances))))


def all_of(flags: Sequence[Any]) -> Any:
    """Flags that are known to hold are True."""
    unknown = [flag for flag in flags if flag is not True]
    return functools.reduce(operator.and_, unknown) if unknown else True


def _log_of_sum(terms: Sequence[tuple[Linear, Any]]) -> Any:
    """log(sum(weight * exp(log))). The largest term is taken out with its slope, so curvature is kept."""
    if len(terms) == 1 and (terms[0][0].number or 0) > 0:
        weight, log = terms[0]
        return log if weight.number == 1 else log + math.log(weight.constant)
    counted = [log if w.number else jnp.where(w.value == 0, -jnp.inf, log) for w, log in terms]
    peak = functools.reduce(lambda a, b: jnp.where(a > b, a, b), counted)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    most = math.log(jnp.finfo(jnp.result_type(peak)).max) / 2
    total = sum(w.value * jnp.exp(jnp.where(log - peak > most, most, log - peak)) for w, log in terms)
    return jnp.where(total <= 0, -jnp.inf, peak + jnp.log(jnp.where(total <= 0, 1, total)))
