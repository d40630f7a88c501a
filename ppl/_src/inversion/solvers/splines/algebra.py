"""One piece of a spline, as a ratio of quadratics n(t) / d(t), and the proof that it is one throughout.

Usually t is u, the distance from a centre. A spline that is run in its inverse direction takes the root of a
quadratic whose coefficients are lines in u. Then t is that root, less its value at the centre.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.masks import NONE
from ppl._src.inversion.solvers import fractions
from ppl._src.inversion.solvers.fractions import ONE, Fraction
from ppl._src.inversion.solvers.splines.plan import CHOICES, NotASpline, Spline
from ppl._src.inversion.solvers.splines.quadratics import Root, Span, keeps_sign
from ppl._src.ir.primitives import COMPARISONS

_S = 3  # the place in a polynomial that holds the coefficient of a square root


class Piece:
    """Runs the region on fractions, with the choices that `values` made somewhere inside the piece.

    Attributes:
      n, d, offset: the map is `offset + n(t) / d(t)`.
      is_steady: whether no choice that it rests on changes within `span`, which is in u.
      changes: the u at which each choice between two lines changes.
    """

    def __init__(
        self, spline: Spline, values: dict[Var, Any], centre: Any, span: Span, has_root: Any = None
    ) -> None:
        self._spline, self._values, self._span, self._dtype = spline, values, span, centre.dtype
        region, x = spline.diagonal.region, spline.diagonal.x
        self._found, self._in_t = {x: Fraction((centre, 1))}, set[Var]()
        self._steady: dict[Var, list[Any]] = {x: []}
        self._tested = {equation for equation, _, _ in spline.plan.tests}
        self._addends: dict[Var, list[Fraction]] = {}  # of each sum
        self._square: list[Fraction] = []
        self.root: Root | None = None
        self._has_root = has_root
        self.changes: list[Any] = []
        needed: list[Any] = []
        for equation in region.equations:
            (result,) = equation.outvars
            if result.aval.size == x.aval.size:
                self._follow(equation)
            else:
                needed += self._conditions(equation.invars)
        (y,) = region.outputs
        if y not in self._found or (self._square and y not in self._in_t):
            raise NotASpline
        self.n, self.d = (
            [jnp.asarray(c, centre.dtype) for c in part] for part in self._found[y].coefficients(2)
        )
        self.offset = 0 if self._found[y].offset[0] is None else self._found[y].offset[0]
        self.is_steady = _all([*needed, *self._steady[y]])

    @functools.cached_property
    def inner(self) -> Span:
        """The span in t, without what rounding leaves in doubt."""
        if self.root is None:
            return self._span
        ends = [
            jnp.sign(t) * jnp.maximum(jnp.abs(t) - blur, 0) for t, blur in map(self.root.t_at, self._span)
        ]
        return jnp.minimum(*ends), jnp.maximum(*ends)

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
        if any(len(f.numerator) > _S for f in operands):
            self._found[result] = self._with_square_root(equation, operands, value)
            return
        if in_t:
            operands = [
                self._lifted(f) if v in moving and v not in self._in_t else f
                for v, f in zip(equation.invars, operands)
            ]
        if name in ("add", "sub"):
            self._addends[result] = [
                operands[0],
                fractions.negative(operands[1]) if name == "sub" else operands[1],
            ]
        elif name == "max" and len(moving) == 1 and moving[0] in self._addends:  # a guard against rounding
            (bound,) = (value(var) for var in equation.invars if var not in moving)
            self._addends[result] = self._addends[moving[0]]
            self._steady[result] += [value(moving[0]) > bound]
        if name == "abs":
            operands.append(fractions.negative(operands[0]))
        if is_choice:
            self._steady[result] += [self._keeps_order(operands[0], operands[1], in_t)]
        fraction: Fraction | None = None
        if name in CHOICES:
            one, other = value(equation.invars[0]), 0 if name == "abs" else value(equation.invars[1])
            fraction = _either(one > other if name == "min" else one < other, operands)
        elif name == "select_n":
            fraction = self._selected(equation, operands, value)
        elif name == "sqrt" or (name == "pow" and self._is_constant(equation.invars[1], 0.5)):
            fraction = self._square_root(equation.invars[0])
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
        left, right = self.inner if in_t else self._span
        top, bottom = ([jnp.asarray(c, left.dtype) for c in part] for part in gap.coefficients(2))
        if gap.degree <= 1 and gap.denominator is ONE:
            change = jnp.where(top[1] == 0, jnp.inf, -top[0] / jnp.where(top[1] == 0, 1, top[1]))
            self.changes += [] if in_t else [change]
            return ~((left < change) & (change < right))
        n, d = other.over_one_denominator().coefficients(0)
        size = jnp.abs(n[0] / d[0] * bottom[0])
        is_constant = (top[1] == 0) & (top[2] == 0) & (bottom[1] == 0) & (bottom[2] == 0)
        holds = jnp.isfinite(right - left) & keeps_sign(top, (left, right), size)
        return is_constant | (holds if gap.denominator is ONE else holds & keeps_sign(bottom, (left, right)))

    def _selected(
        self, equation: JaxprEqn, operands: list[Fraction], value: Callable[[Var], Any]
    ) -> Fraction:
        choice, cases = value(equation.invars[0]), equation.invars[1:]
        if self._conditions(cases):  # only those of the case that is taken
            each = [_all(self._steady.get(case, [])) | (choice != i) for i, case in enumerate(cases)]
            self._steady[equation.outvars[0]] = [*self._conditions(equation.invars[:1]), _all(each)]
        return _either(choice, operands[1:])

    def _arrays(self, f: Fraction, degree: int) -> list[Any]:
        """The coefficients of a polynomial."""
        f = f.over_one_denominator()
        if f.denominator is not ONE:
            raise NotASpline
        return [jnp.asarray(c, self._dtype) for c in f.coefficients(degree)[0]]

    def _square_root(self, var: Var) -> Fraction:
        if self._square or var not in self._addends or any(f.degree > 2 for f in self._addends[var]):
            raise NotASpline
        self._square = self._addends[var]
        return Fraction((None,) * _S + (1,))

    def _with_square_root(
        self, equation: JaxprEqn, operands: list[Fraction], value: Callable[[Var], Any]
    ) -> Fraction:
        """Lines may be added to it, and constants multiply it, on the way to one division."""
        name, (result,) = equation.primitive.name, equation.outvars
        is_linear = all(len(f.numerator) < 3 or f.numerator[2] is None for f in operands)
        if self.root or not is_linear or any(f.denominator is not ONE for f in operands):
            raise NotASpline
        if name == "select_n":
            return self._selected(equation, operands, value)
        if name == "div":
            above, below = ([c for i, c in enumerate(self._arrays(f, _S)) if i != 2] for f in operands)
            self.root = Root.of(
                above, below, [self._arrays(f, 2) for f in self._square], self._span, self._has_root
            )
            self._in_t.add(result)
            self._steady[result] += [self.root.holds]
            return Fraction((self.root.start, 1))
        scales = name == "mul" and min(f.degree for f in operands) == 0
        if not scales and name not in ("add", "sub", "neg", "convert_element_type"):
            raise NotASpline
        found = fractions.after(equation, operands, _S)
        assert found
        return found

    def _lifted(self, line: Fraction) -> Fraction:
        """A line in u, as a fraction in t."""
        if self.root is None or line.degree > 1:
            raise NotASpline
        (value, slope), (above, below) = self._arrays(line, 1), self.root.in_t()
        return Fraction(tuple(slope * c for c in above), below, (value,))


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
        columns = itertools.zip_longest(*polynomials)
        is_absent = lambda column: all(c is None for c in column)
        return tuple(
            None if is_absent(col) else chosen([0 if c is None else c for c in col]) for col in columns
        )

    return Fraction(*map(merged, *cases))
