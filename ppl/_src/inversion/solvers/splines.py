"""A map that looks up its piece among known knots, and is a ratio of quadratics on each piece.

This covers linear, quadratic and rational-quadratic splines, whichever way the bin is found. The knots are
whatever x is compared with. Between two of them every choice is fixed, so the map is n(u) / d(u) in the
distance u from the piece's middle, and x solves the quadratic n(u) - y d(u) = 0. The knots are traced, so
the proof ends at run time: the answer is NaN unless each piece is strictly monotone and y has one preimage.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import axes, masks
from ppl._src.analysis.linearity import narrows
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.formula import log_abs
from ppl._src.inversion.solvers import fractions, lookups
from ppl._src.inversion.solvers.fractions import Fraction
from ppl._src.inversion.solvers.regions import Diagonal, Region, is_elementwise, square_region
from ppl._src.ir.compat import vary_like
from ppl._src.ir.primitives import is_float

_COMPARISONS = {"lt", "le", "gt", "ge"}
_CHOICES = {"max", "min", "abs"}
_SEAM = 128  # how many times its rounding error a gap or an overlap between pieces must be to count


class _NotASpline(Exception):
    pass


class _Plan(NamedTuple):
    """`smooth` variables vary within a piece. `tests` compare a copy of x, or of |x|, with a leaf."""

    smooth: set[Var]
    tests: list[tuple[JaxprEqn, Var, bool]]


def _plan(region: Region) -> _Plan:
    derivation, (x,) = region.derivation, region.inputs
    # Each element of a copy is x, or is constant within a piece. True marks a copy of |x|.
    smooth, copies, tests = {x}, {x: False}, []
    for equation in region.equations:
        name, result = equation.primitive.name, equation.outvars[0]
        moving = [var for var in equation.invars if var in smooth]
        if not moving:
            continue
        is_copy = all(var in copies for var in moving) and len({copies[var] for var in moving}) == 1
        others = [var for var in equation.invars if var not in smooth]
        if name in (*_COMPARISONS, "max", "min") and is_copy and others and others[0] in region.leaves:
            tests.append((equation, others[0], copies[moving[0]]))
        elif name in (*_COMPARISONS, "max", "min", "eq", "ne") and result.aval.shape != x.aval.shape:
            raise _NotASpline
        if name in (*_COMPARISONS, "eq", "ne", "is_finite"):
            continue
        if narrows(equation) or not is_float(result.aval):
            raise _NotASpline
        smooth.add(result)
        if is_copy and (name in _CHOICES or name == "select_n" or derivation.layout(equation)):
            copies[result] = name == "abs" or copies[moving[0]]
    return _Plan(smooth, tests)


def _has_flat_piece(region: Region, plan: _Plan) -> bool:
    """Whether a bound or a constant case decides the output, as in `minimum(x, limit)`: that is no spline."""
    waiting = {(region.outputs[0], False)}
    while waiting:
        var, is_case = waiting.pop()
        if var in region.inputs:
            continue
        equation = region.derivation.graph.producer[var]
        name, moving = equation.primitive.name, plan.smooth.intersection(equation.invars)
        if name in ("select_n", "max", "min"):
            if not plan.smooth.issuperset(equation.invars[name == "select_n" :]):
                return True
            waiting |= {(operand, True) for operand in moving}
        # Further inside a case, a bound may only guard the values that the case does not take.
        elif len(moving) == 1 and not is_case:
            waiting.add((moving.pop(), False))
    return False


def _knots(diagonal: Diagonal, plan: _Plan, leaves: Sequence[Any]) -> Any:
    """Every value at which some choice may change, as an array [knots, *x.shape]."""
    region, shape = diagonal.region, diagonal.x.aval.shape
    values, graph = dict(zip(region.leaves, leaves)), region.derivation.graph
    followed = [
        axes.followed(region.equations, graph, {diagonal.x: a}) or {} for a, n in enumerate(shape) if n > 1
    ]
    knots, seen, numbers = [], set(), set[float]()
    for equation, leaf, mirrored in plan.tests:
        result = equation.outvars[0]
        if graph.is_static(leaf) and leaf.aval.size == 1:  # bounds repeat, and each knot costs a piece
            number = graph.static(leaf).item()
            numbers |= {number, -number, 0.0} if mirrored else {number}
        elif (leaf, mirrored) not in seen:
            seen.add((leaf, mirrored))
            own = [found[result] for found in followed]
            order = [*(axis for axis in range(result.aval.ndim) if axis not in own), *own]
            knots.append(
                jnp.broadcast_to(values[leaf], result.aval.shape).transpose(order).reshape(-1, *shape)
            )
            knots += [-knots[-1], jnp.zeros_like(knots[-1][:1])] if mirrored else []
    knots += [jnp.full((1, *shape), number, diagonal.x.aval.dtype) for number in sorted(numbers)]
    if sum(map(len, knots)) > 2 * lookups.MAX_KNOTS:
        raise _NotASpline
    return jnp.concatenate(knots)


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


def _around(
    diagonal: Diagonal, plan: _Plan, middle: Any, leaves: Sequence[Any]
) -> tuple[Any, Any, Any, list[Any]]:
    """On the piece around `middle`: n, d, what is added to n / d, and the u where other choices change."""
    region, tested = diagonal.region, {equation for equation, _, _ in plan.tests}
    values = region.program.values(vary_like(middle, diagonal.x.aval), *leaves)
    found, changes = {diagonal.x: Fraction((middle, 1))}, []
    for equation in region.equations:
        name, result = equation.primitive.name, equation.outvars[0]
        moving = [var for var in equation.invars if var in plan.smooth]
        if not moving or result.aval.shape != middle.shape or not all(var in found for var in moving):
            continue
        operands = [found.get(var) or Fraction((values[var],)) for var in equation.invars]
        if name == "abs":
            operands.append(
                Fraction(
                    tuple(None if c is None else -c for c in operands[0].numerator), operands[0].denominator
                )
            )
        if name in (*_COMPARISONS, *_CHOICES) and equation not in tested:
            if any(f.denominator is not fractions.ONE or f.degree > 1 for f in operands):
                raise _NotASpline
            (a0, a1), (b0, b1) = (f.coefficients(1)[0] for f in operands)
            changes.append(jnp.where(a1 == b1, jnp.inf, (b0 - a0) / jnp.where(a1 == b1, 1, a1 - b1)))
        fraction: Fraction | None = None
        if name in _CHOICES:
            first, second = values[equation.invars[0]], 0 if name == "abs" else values[equation.invars[1]]
            fraction = _either(first > second if name == "min" else first < second, operands)
        elif name == "select_n":
            fraction = _either(values[equation.invars[0]], operands[1:])
        elif name in fractions.RATIONAL_PRIMITIVES:
            fraction = fractions.after(equation, operands, 2)
        if fraction is not None:
            found[result] = fraction
    untested = (
        e for e in region.equations if e.primitive.name in (*_COMPARISONS, *_CHOICES) and e not in tested
    )
    if result not in found or any(v in plan.smooth and v not in found for e in untested for v in e.invars):
        raise _NotASpline
    numerator, denominator = (
        [jnp.asarray(c, middle.dtype) for c in part] for part in found[result].coefficients(2)
    )
    (offset,) = found[result].offset
    return numerator, denominator, 0 if offset is None else offset, changes


def _at(coefficients: Sequence[Any], u: Any) -> Any:
    return coefficients[0] + u * (coefficients[1] + u * coefficients[2])


def _keeps_sign(c: Sequence[Any], left: Any, right: Any) -> Any:
    """Whether a quadratic has its sign at zero everywhere between two points; it may vanish at those."""
    rounding = _SEAM * jnp.finfo(left.dtype).eps * _at([jnp.abs(each) for each in c], right)
    vertex = -c[1] / (2 * c[2])
    inner = jnp.where((left < vertex) & (vertex < right), vertex, 0)
    return (c[0] != 0) & functools.reduce(
        operator.and_, (jnp.sign(c[0]) * _at(c, u) >= -rounding for u in (left, inner, right))
    )


def _survey(
    diagonal: Diagonal, plan: _Plan, leaves: Sequence[Any], slack: Any, low: Any, high: Any
) -> tuple[Any, ...]:
    """One piece's middle, least and greatest outputs, whether it exists, and its direction.

    That is 0 if it is not monotone, and NaN if it is too narrow to tell.
    """
    bounded = jnp.isfinite(low) & jnp.isfinite(high)
    middle = jnp.where(
        bounded, (low + high) / 2, jnp.where(jnp.isinf(low), high - 1 - jnp.abs(high), low + 1 + jnp.abs(low))
    )
    n, d, offset, changes = _around(diagonal, plan, middle, leaves)
    left, right = low - middle, high - middle
    slope = [n[1] * d[0] - n[0] * d[1], 2 * (n[2] * d[0] - n[0] * d[2]), n[2] * d[1] - n[1] * d[2]]
    inner = left + slack, right - slack
    is_line = (n[2] == 0) & (d[1] == 0) & (d[2] == 0) & (slope[0] != 0)
    sound = is_line | (bounded & _keeps_sign(slope, *inner) & _keeps_sign(d, *inner))
    for change in changes:
        sound &= ~((inner[0] < change) & (change < inner[1]))
    ends = [
        jnp.where(jnp.isinf(u), u * jnp.sign(slope[0]), offset + _at(n, u) / _at(d, u)) for u in (left, right)
    ]
    # Knots that differ by rounding, as a cumulative sum's last does from its bound, may enclose nonsense.
    exists = (right - left > 4 * slack) | ((right > left) & sound & ~jnp.isnan(ends[1] - ends[0]))
    return (
        middle,
        jnp.minimum(*ends),
        jnp.maximum(*ends),
        exists,
        jnp.where(right - left > 4 * slack, jnp.where(sound, jnp.sign(slope[0]), 0), jnp.nan),
    )


def _next_knot(knots: Any, low: Any, last: float) -> Any:
    """The end of the piece that starts at `low`.

    Call it in a loop over the same stored knots. Elsewhere XLA may compute a knot twice, with two roundings,
    and the piece between those would take the place of the real one.
    """
    high = jnp.full_like(low, last)
    for knot in knots[1:]:
        high = jnp.where((low < knot) & (knot < high), knot, high)
    return high


def _invert(diagonal: Diagonal, plan: _Plan) -> tuple[Any, Any, Any]:
    y, leaves = diagonal.y, diagonal.region.leaf_values
    fixed_y, fixed = lax.stop_gradient((y, leaves))
    first, last = map(float, diagonal.region.derivation.ranges[diagonal.x][:2])
    knots = _knots(diagonal, plan, fixed).astype(y.dtype)
    lows = jnp.clip(jnp.concatenate([jnp.full_like(knots[:1], -math.inf), knots]), first, last)
    eps = jnp.finfo(y.dtype).eps
    largest = lambda ends: jnp.where(jnp.isfinite(ends), jnp.abs(ends), 0).max(0)
    survey = functools.partial(_survey, diagonal, plan, fixed, 32 * eps * largest(knots))
    # A loop, since XLA would fuse a `vmap` into the reductions below, which it does not vectorise.
    pieces = lax.map(lambda low: survey(low, _next_knot(lows, low, last)), lows)
    middles, least, greatest, exists, directions = pieces

    # Another, or XLA would compute y afresh for each piece. It is negative inside a piece.
    beyond = lambda low, high, exists: jnp.where(exists, jnp.maximum(low - fixed_y, fixed_y - high), jnp.inf)
    distance = lax.map(lambda piece: beyond(*piece), (least, greatest, exists))
    nearest = distance.min(0)
    middle = jnp.where(distance == nearest, middles, -jnp.inf).max(0)
    least, greatest = jnp.where(exists, least, jnp.inf), jnp.where(exists, greatest, -jnp.inf)
    rounding = 8 * eps * jnp.maximum(largest(least), largest(greatest))
    # Steep pieces magnify the rounding of their knots, so they meet less exactly.
    rival = (distance < -_SEAM * rounding) & (middles != middle)
    is_monotone = ~(directions <= 0).any(0) | ~(directions >= 0).any(0)
    fault = ~is_monotone | rival.any(0) | jnp.isnan(knots).any(0) | jnp.isnan(y)
    is_between = (least.min(0) < fixed_y) & (fixed_y < greatest.max(0))
    outside = (nearest > jnp.where(is_between, _SEAM, 1) * rounding) & ~fault

    n, d, offset, _ = _around(diagonal, plan, middle, leaves)
    y = jnp.where(outside, lax.stop_gradient(n[0] / d[0]), y - offset)
    c, b, a = (top - y * bottom for top, bottom in zip(n, d))
    # At the root, the quadratic's slope is d(u) f'(u), which tells the two roots apart.
    slope = jnp.sign((n[1] * d[0] - n[0] * d[1]) * d[0]) * jnp.sqrt(jnp.maximum(b * b - 4 * a * c, 0))
    agree = b * slope >= 0
    u = jnp.where(agree, -2 * c, slope - b) / jnp.where(agree, b + slope, 2 * a)
    terms = log_abs(_at(d, u) / slope)
    return jnp.where(fault, jnp.nan, middle + u), jnp.where(fault, jnp.nan, terms), outside


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    allowed = lambda step: step.primitive.name not in ("scan", "while", "cond", "conv_general_dilated")
    region = square_region(derivation, equation, allowed)
    if region is None or derivation.may_be_discrete(region.inputs):
        return False
    searches = [step for step in region.equations if lookups.is_search(step)]
    if searches and all(derivation.cells[step.invars[0]].top() for step in searches):
        return sum(lookups.write_out_search(derivation, step) for step in searches) > 0
    try:
        plan = _plan(region)
        is_judged = all(map(is_elementwise, region.equations)) and (  # by `pieces`
            all(map(derivation.graph.is_static, region.leaves)) or _has_flat_piece(region, plan)
        )
        diagonal = Diagonal.of(region) if plan.tests and not is_judged else None
        if (
            diagonal is None
            or region.outputs[0].aval.shape != diagonal.x.aval.shape
            or diagonal.mask is masks.NONE
        ):
            return False
        x, terms, outside = _invert(diagonal, plan)
    except _NotASpline:
        return False
    wording = Wording(
        "the root of a quadratic on the piece that holds y, if every piece is monotone", "-log|f'(x)|"
    )
    return diagonal.give(x, (terms,), outside, wording)
