"""Sums of arrays with known coefficients, in which `c + (1 - c)` is 1 before anything is computed."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax.numpy as jnp

_ROUNDING = 3e-16  # of a sum of constants that is meant to be 1


@dataclasses.dataclass(frozen=True, eq=False)
class Linear:
    """A constant, plus some arrays, each under a key and with its coefficient."""

    constant: float
    terms: Mapping[Hashable, tuple[float, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, array: Any, key: Hashable = None) -> Linear:
        """Arrays under equal keys are equal."""
        return cls(0.0, {key or object(): (1.0, array)})

    @property
    def number(self) -> float | None:
        """The value, if it is known by now."""
        return None if self.terms else self.constant

    @functools.cached_property
    def value(self) -> Any:
        parts = [array if factor == 1 else factor * array for factor, array in self.terms.values()]
        return functools.reduce(operator.add, parts + [self.constant] * (self.constant != 0 or not parts))

    def moved(self, move: Callable[[Any], Any], how: Hashable) -> Linear:
        """Each array, rearranged. Equal moves have an equal `how`."""
        return Linear(self.constant, {(key, how): (c, move(x)) for key, (c, x) in self.terms.items()})

    def __add__(self, other: Linear) -> Linear:
        terms = dict(self.terms)
        for key, (factor, array) in other.terms.items():
            terms[key] = factor + terms.get(key, (0.0,))[0], array
        return Linear(_snapped(self.constant + other.constant), {k: t for k, t in terms.items() if t[0]})

    def __neg__(self) -> Linear:
        return self * Linear(-1.0)

    def __sub__(self, other: Linear) -> Linear:
        return self + -other

    def __mul__(self, other: Linear) -> Linear:
        if self.terms and other.terms:
            return Linear.of(self.value * other.value)
        scale, rest = (other.constant, self) if self.terms else (self.constant, other)
        terms = {key: (scale * factor, array) for key, (factor, array) in rest.terms.items() if scale}
        return Linear(_snapped(scale * rest.constant), terms)

    def __truediv__(self, other: Linear) -> Linear:
        if other.number:
            return self * Linear(1 / other.number)
        return self if self.number == 0 else Linear.of(jnp.divide(self.value, other.value))


def _snapped(number: float) -> float:
    return next((end for end in (1.0, 0.5, -0.5) if abs(number - end) <= _ROUNDING), number)
