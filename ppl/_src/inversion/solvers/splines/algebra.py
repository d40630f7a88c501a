"""One piece of a spline, as a ratio of quadratics n(t) / d(t), and the proof that it is one throughout.

Usually t is u, the distance from a centre. A spline that is run in its inverse direction holds the square
root s of a quadratic in u. Then t = u / (s + s(0)), in which both u and s are rational (Euler's
substitution).
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.masks import NONE
from ppl._src.inversion.solvers import fractions
from ppl._src.inversion.solvers.fractions import ONE, Fraction
from ppl._src.inversion.solvers.splines.plan import CHOICES, NotASpline, Spline
from ppl._src.ir.primitives import COMPARISONS, is_float

SEAM = 128  # how many times its rounding error a gap or an overlap between pieces must be to count
Span = tuple[Any, Any]


def at(coefficients: Sequence[Any], t: Any) -> Any:
    return coefficients[0] + t * (coefficients[1] + t * coefficients[2])


def keeps_sign(c: Sequence[Any], span: Span, size: Any = 0) -> Any:
    """Whether a quadratic has its sign at zero all through a span; it may vanish at the ends.

    `size` is that of terms which cancelled in its value.
    """
    left, right = span
    reach = jnp.maximum(-left, right)
    rounding = SEAM * jnp.finfo(left.dtype).eps * (size + at([jnp.abs(each) for each in c], reach))
    sign = jnp.where(c[0] < 0, -1, 1)
    # The vertex is within the span if the slope changes its sign there.
    turns = (sign * (c[1] + 2 * c[2] * left) < 0) & (sign * (c[1] + 2 * c[2] * right) > 0)
    dips = turns & (c[1] * c[1] > 4 * sign * c[2] * (sign * c[0] + rounding))
    return (sign * at(c, left) >= -rounding) & (sign * at(c, right) >= -rounding) & ~dips


class Root(NamedTuple):
    """s = sqrt(s0**2 + q1 u + q2 u**2). Where that is not real all through the piece, s stands in as one."""

    s0: Any
    q1: Any
    q2: Any
    is_real: Any

    def t_at(self, u: Any) -> Any:
        square = jnp.where(self.is_real, self.s0**2 + u * (self.q1 + u * self.q2), 1)
        return u / (self.s0 + jnp.sqrt(jnp.maximum(square, 0)))

    def u_at(self, t: Any) -> tuple[Any, Any]:
        """u, and its derivative in t."""
        below = 1 - self.q2 * t * t
        u = t * (2 * self.s0 + self.q1 * t) / below
        return u, 2 * (self.s0 + t * (self.q1 + self.q2 * u)) / below


class Piece:
    """Runs the region on fractions, with the choices that `values` made somewhere inside the piece.

    Attributes:
      n, d, offset: the map is `offset + n(t) / d(t)`.
      is_steady: whether no choice that it rests on changes within `span`, which is in u.
      changes: the u at which each choice between two lines changes.
    """

    def __init__(
        self, spline: Spline, values: dict[Var, Any], centre: Any, span: Span, is_real: Any = None
    ) -> None:
        self._spline, self._values, self._span, self._is_real = spline, values, span, is_real
        region, x = spline.diagonal.region, spline.diagonal.x
        self._found, self._in_t = {x: Fraction((centre, 1))}, set[Var]()
        self._steady: dict[Var, list[Any]] = {x: []}
        self._tested = {equation for equation, _, _ in spline.plan.tests}
        self.root: Root | None = None
        self.changes: list[Any] = []
        needed: list[Any] = []
        for equation in region.equations:
            (result,) = equation.outvars
            if result.aval.size == x.aval.size:
                self._follow(equation)
            else:
                needed += self._conditions(equation.invars)
        (y,) = region.outputs
        if y not in self._found or (self.root and y not in self._in_t):
            raise NotASpline
        self.n, self.d = (
            [jnp.asarray(c, centre.dtype) for c in part] for part in self._found[y].coefficients(2)
        )
        self.offset = 0 if self._found[y].offset[0] is None else self._found[y].offset[0]
        self.is_steady = _all([*needed, *self._steady[y]])

    def t_at(self, span: Span) -> Span:
        return span if self.root is None else (self.root.t_at(span[0]), self.root.t_at(span[1]))

    def _conditions(self, variables: Sequence[Var]) -> list[Any]:
        return list({id(each): each for var in variables for each in self._steady.get(var, ())}.values())

    def _follow(self, equation: JaxprEqn) -> None:
        name, (result,), spline = equation.primitive.name, equation.outvars, self._spline
        self._steady[result] = self._conditions(equation.invars)
        moving = [var for var in equation.invars if var in spline.plan.smooth]
        is_choice = name in (*COMPARISONS, *CHOICES) and equation not in self._tested
        if not moving or not all(var in self._found for var in moving):
            if moving and is_choice:
                raise NotASpline
            return
        if in_t := not self._in_t.isdisjoint(moving):
            self._in_t.add(result)
        layout = spline.diagonal.region.derivation.layout(equation)
        if layout and name != "select_n":  # fractions are kept in the order of x
            if len(layout.operands) == 1 and layout.reach([NONE]) is NONE:
                self._found[result] = self._found[moving[0]]
            return
        value = lambda var: spline.like_x(result, self._values[var])
        operands = [self._found.get(var) or Fraction((value(var),)) for var in equation.invars]
        if in_t:
            # Cases over one denominator keep it, so that it can cancel later.
            shares = name in ("select_n", *CHOICES) and any(f.denominator is self._below for f in operands)
            for i, var in enumerate(equation.invars):
                if var not in self._in_t and (var in moving or (shares and is_float(var.aval))):
                    operands[i] = self._lifted(operands[i])
        if name == "abs":
            operands.append(fractions.negative(operands[0]))
        if is_choice:
            self._steady[result] += [self._keeps_order(*operands, in_t)]
        fraction: Fraction | None = None
        if name in CHOICES:
            one, other = value(equation.invars[0]), 0 if name == "abs" else value(equation.invars[1])
            fraction = _either(one > other if name == "min" else one < other, operands)
        elif name == "select_n":
            choice, cases = value(equation.invars[0]), equation.invars[1:]
            fraction = _either(choice, operands[1:])
            if self._conditions(cases):  # only those of the case that is taken
                each = [_all(self._steady.get(case, [])) | (choice != i) for i, case in enumerate(cases)]
                self._steady[result] = [*self._conditions(equation.invars[:1]), _all(each)]
        elif name == "sqrt" or (name == "pow" and self._is_constant(equation.invars[1], 0.5)):
            fraction = self._rooted(result, operands[0])
        elif name == "pow" and self._is_constant(equation.invars[1], 2):
            fraction = fractions.after(equation.replace(primitive=lax.square_p), operands[:1], 2)
        elif name in fractions.RATIONAL_PRIMITIVES:
            fraction = fractions.after(equation, operands, 2)
        if fraction is not None:
            self._found[result] = fraction

    def _is_constant(self, var: Var, number: float) -> bool:
        graph = self._spline.diagonal.region.derivation.graph
        return graph.is_static(var) and bool((graph.static(var) == number).all())

    def _keeps_order(self, one: Fraction, other: Fraction, in_t: bool) -> Any:
        gap = fractions.difference(one, other)
        if gap.degree > 2:
            raise NotASpline
        left, right = self.t_at(self._span) if in_t else self._span
        top, bottom = ([jnp.asarray(c, left.dtype) for c in part] for part in gap.coefficients(2))
        if gap.degree <= 1 and gap.denominator is ONE:
            self.changes.append(jnp.where(top[1] == 0, jnp.inf, -top[0] / jnp.where(top[1] == 0, 1, top[1])))
            return ~((left < self.changes[-1]) & (self.changes[-1] < right))
        n, d = other.over_one_denominator().coefficients(0)
        size = jnp.abs(n[0] / d[0] * bottom[0])
        is_constant = (top[1] == 0) & (top[2] == 0) & (bottom[1] == 0) & (bottom[2] == 0)
        holds = jnp.isfinite(right - left) & keeps_sign(top, (left, right), size)
        return is_constant | (holds if gap.denominator is ONE else holds & keeps_sign(bottom, (left, right)))

    def _rooted(self, result: Var, square: Fraction) -> Fraction:
        square = square.over_one_denominator()
        if self.root or square.denominator is not ONE:
            raise NotASpline
        left, right = self._span
        q = [jnp.asarray(c, left.dtype) for c in square.coefficients(2)[0]]
        is_real = (
            jnp.isfinite(right - left) & keeps_sign(q, self._span) if self._is_real is None else self._is_real
        )
        is_real &= q[0] > 0
        q0, q1, q2 = (jnp.where(is_real, c, plain) for c, plain in zip(q, (1, 0, 0)))
        self.root, self._below = Root(jnp.sqrt(q0), q1, q2, is_real), (1, None, -q2)
        self._in_t.add(result)
        self._steady[result] += [is_real]
        return Fraction((self.root.s0, q1, q2 * self.root.s0), self._below)

    def _lifted(self, line: Fraction) -> Fraction:
        """A line in u, as a fraction in t."""
        assert self.root
        if line.degree > 1 or line.denominator is not ONE:
            raise NotASpline
        value, slope = line.over_one_denominator().coefficients(1)[0]
        above = (None, 2 * self.root.s0 * slope, self.root.q1 * slope) if line.degree else (None,)
        return Fraction(above, self._below, (value,))


def _all(flags: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, flags) if flags else True


def _either(choice: Any, cases: Sequence[Fraction]) -> Fraction:
    def chosen(column: Sequence[Any]) -> Any:  # `jnp.select` would search for the case with an argmax
        return functools.reduce(
            lambda rest, i: jnp.where(choice == i, column[i], rest), range(1, len(cases)), column[0]
        )

    def merged(*polynomials: Any) -> Any:
        if all(polynomial is polynomials[0] for polynomial in polynomials):
            return polynomials[0]
        padded = (
            [0 if c is None else c for c in (*p, None, None)[: max(map(len, polynomials))]]
            for p in polynomials
        )
        return tuple(map(chosen, zip(*padded)))

    return Fraction(*map(merged, *cases))
