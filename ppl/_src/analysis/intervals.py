"""Interval arithmetic on Python floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

INF = math.inf


class Interval(NamedTuple):
    low: float = -INF
    high: float = INF
    is_integer: bool = False  # every value is an integer

    def within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


REALS, POSITIVE, UNIT = Interval(), Interval(0, INF), Interval(0, 1)


def point(value: float) -> Interval:
    return Interval(float(value), float(value), float(value).is_integer())


def hull(*intervals: Interval) -> Interval:
    lows, highs, are_integers = zip(*intervals)
    return Interval(min(lows), max(highs), all(are_integers))


def spanning(values: Sequence[float], is_integer: bool = False) -> Interval:
    return REALS if any(map(math.isnan, values)) else Interval(min(values), max(values), is_integer)


def product(a: Interval, b: Interval) -> Interval:
    corners = [0.0 if 0 in (x, y) else x * y for x in a[:2] for y in b[:2]]
    return spanning(corners, a.is_integer and b.is_integer)


def reciprocal(x: Interval) -> Interval:
    if x.low < 0 < x.high or x.low == x.high == 0:
        return REALS
    return Interval(1 / x.high if x.high else -INF, 1 / x.low if x.low else INF)


def magnitude(x: Interval) -> Interval:
    return Interval(max(x.low, -x.high, 0), max(-x.low, x.high), x.is_integer)


def power(x: Interval, p: Interval) -> Interval:
    if p.is_integer and p.low == p.high and x.low < 0:
        if p.low % 2 == 0:
            return power(magnitude(x), p)
        if p.low < 0:
            return reciprocal(power(x, Interval(-p.low, -p.low, True)))
    elif x.low < 0:
        if np.floor(p.high) >= p.low:
            return REALS
        x = Interval(0, max(x.high, 0))
    with np.errstate(all="ignore"):
        corners = [float(np.float64(a + 0.0) ** b) for a in x[:2] for b in p[:2]]
    return spanning(corners, x.is_integer and p.is_integer and p.low >= 0)


def wave(x: Interval, peak: float) -> Interval:
    """The range of cos(x - peak)."""
    if x.high - x.low >= 2 * math.pi or not math.isfinite(x.high - x.low):
        return Interval(-1, 1)
    turns = range(math.ceil((x.low - peak) / math.pi), math.floor((x.high - peak) / math.pi) + 1)
    return spanning([math.cos(x.low - peak), math.cos(x.high - peak), *((-1.0) ** turn for turn in turns)])


def negated(x: Interval) -> Interval:
    return Interval(-x.high, -x.low, x.is_integer)


def total(a: Interval, b: Interval) -> Interval:
    return spanning([a.low + b.low, a.high + b.high], a.is_integer and b.is_integer)


def larger(a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), max(a.high, b.high), a.is_integer and b.is_integer)


def smaller(a: Interval, b: Interval) -> Interval:
    return negated(larger(negated(a), negated(b)))


def remainder(x: Interval, divisor: Interval) -> Interval:
    is_integer = x.is_integer and divisor.is_integer
    if divisor.low <= 0 <= divisor.high:  # for integers, a divisor of zero gives x itself
        return hull(x, point(0))._replace(is_integer=is_integer)
    most = magnitude(divisor).high - is_integer
    return Interval(max(min(x.low, 0), -most), min(max(x.high, 0), most), is_integer)


def modulo(x: Interval, divisor: Interval) -> Interval:
    """The remainder that has the sign of the divisor."""
    is_integer = x.is_integer and divisor.is_integer
    return Interval(min(divisor.low + is_integer, 0), max(divisor.high - is_integer, 0), is_integer)


def floored(x: Interval) -> Interval:
    """The range of floor(x), allowing for ends that rounding has moved across an integer."""
    low, high = x.low - 1e-6 * abs(x.low), x.high + 1e-6 * abs(x.high)
    return Interval(float(np.floor(low)), float(np.floor(high)), True)
