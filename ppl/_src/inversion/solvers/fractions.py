"""Runs arithmetic on a ratio of polynomials in one unknown, whose coefficients are arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from ppl._src.ir.primitives import IDENTITIES

Polynomial = tuple[Any, ...]  # the constant first; None stands for zero
ONE: Polynomial = (1,)
RATIONAL_PRIMITIVES = {
    *("add", "add_any", "sub", "neg", "mul", "div", "square", "integer_pow", "convert_element_type"),
    *IDENTITIES,
}


class Fraction(NamedTuple):
    """`offset + numerator / denominator`. Keeping the offset apart spares a narrow piece its rounding."""

    numerator: Polynomial
    denominator: Polynomial = ONE
    offset: Polynomial = (None,)

    def over_one_denominator(self) -> Fraction:
        if self.offset[0] is None:
            return self
        return Fraction(_sum(self.numerator, _product(self.offset, self.denominator)), self.denominator)

    @property
    def degree(self) -> int:
        return max(len(self.numerator), len(self.denominator)) - 1

    def coefficients(self, degree: int) -> list[list[Any]]:
        """The coefficients of the numerator and of the denominator, with zeros filled in."""
        return [[0 if c is None else c for c in (*part, *[None] * degree)[: degree + 1]] for part in self[:2]]


UNKNOWN = Fraction((None, 1))


def _sum(*polynomials: Polynomial) -> Polynomial:
    columns = ([c for c in column if c is not None] for column in itertools.zip_longest(*polynomials))
    return tuple(functools.reduce(lambda a, b: a + b, column) if column else None for column in columns)


def _product(p: Polynomial, q: Polynomial) -> Polynomial:
    if p is ONE or q is ONE:
        return q if p is ONE else p
    times = lambda a, b: None if a is None or b is None else a * b
    return _sum(*((*[None] * power, *(times(a, b) for b in q)) for power, a in enumerate(p)))


def _add(f: Fraction, g: Fraction) -> Fraction:
    if f.denominator is g.denominator:
        return Fraction(_sum(f.numerator, g.numerator), f.denominator)
    numerator = _sum(_product(f.numerator, g.denominator), _product(g.numerator, f.denominator))
    return Fraction(numerator, _product(f.denominator, g.denominator))


def negative(f: Fraction) -> Fraction:
    f = f.over_one_denominator()
    return Fraction(tuple(None if c is None else -c for c in f.numerator), f.denominator)


def difference(f: Fraction, g: Fraction) -> Fraction:
    return _add(f.over_one_denominator(), negative(g))


def _multiply(f: Fraction, g: Fraction) -> Fraction:
    if f.denominator is g.numerator:
        return Fraction(f.numerator, g.denominator)
    return Fraction(_product(f.numerator, g.numerator), _product(f.denominator, g.denominator))


def _reciprocal(f: Fraction) -> Fraction:
    return (
        Fraction(f.denominator, f.numerator) if f.degree else Fraction((f.denominator[0] / f.numerator[0],))
    )


def after(
    equation: JaxprEqn, operands: Sequence[Fraction], max_degree: int, signed: bool = True
) -> Fraction | None:
    """The equation's result, or None if its degree is too high. Unless `signed`, subtraction adds."""
    name, f, g = equation.primitive.name, operands[0], operands[-1]
    if name in IDENTITIES or name == "convert_element_type":
        return f
    f, g = f.over_one_denominator(), g.over_one_denominator()
    if name in ("sub", "neg") and signed:
        g = negative(g)
    if name in ("add", "add_any", "sub"):
        constant, other = (f, g) if f.degree == 0 else (g, f)
        is_shift = constant.degree == 0 and constant.denominator is ONE and other.denominator is not ONE
        result = other._replace(offset=constant.numerator) if is_shift else _add(f, g)
    elif name in ("mul", "square", "div"):
        result = _multiply(f, _reciprocal(g) if name == "div" else g)
    elif name == "integer_pow":
        if not 0 < abs(power := equation.params["y"]) <= max_degree:
            return None
        result = functools.reduce(_multiply, [f if power > 0 else _reciprocal(f)] * abs(power))
    else:
        result = g
    return result if result.degree <= max_degree else None
