"""What is known at trace time about the derivative of each element in one scalar, x."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import intervals
from ppl._src.analysis.intervals import (
    INF,
    POSITIVE,
    REALS,
    UNIT,
    Interval,
    hull,
    negated,
    point,
    product,
    reciprocal,
    spanning,
    total,
)
from ppl._src.analysis.layout import LAYOUT_PRIMITIVES
from ppl._src.analysis.ranges import Ranges, leg_of
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import IDENTITIES

Line = tuple[float, float]  # slope and intercept


def line_of(var: Var, lines: dict[Var, Line], ranges: Ranges) -> Line | None:
    if var in lines:
        return lines[var]
    low, high, _ = ranges[var]
    return (0.0, low) if low == high and math.isfinite(low) else None


def line_after(equation: JaxprEqn, lines: dict[Var, Line], ranges: Ranges) -> Line | None:
    """The equation's output as a line, if every element is the same affine function of x."""
    name = equation.primitive.name
    if name not in IDENTITIES and name not in _KEEP_LINES and name not in ("neg", "add", "sub", "mul", "div"):
        return None
    operands = [line_of(var, lines, ranges) for var in equation.invars]
    if None in operands:
        return None
    (a, b), (c, d) = operands[0], operands[-1]  # type: ignore[misc]
    if name == "mul":
        return None if a and c else (a * d + b * c, b * d)
    if name == "div":
        return None if c or not d else (a / d, b / d)
    if name == "convert_element_type" and equation.outvars[0].aval.dtype != equation.invars[0].aval.dtype:
        return None
    return {"neg": (-a, -b), "add": (a + c, b + d), "sub": (a - c, b - d)}.get(name, (a, b))


_KEEP_LINES = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type"}


def _squared(x: Interval) -> Interval:
    return intervals.power(x, point(2))


def _over_root(x: Interval) -> Interval:
    return intervals.power(x, point(-0.5))


def _falling(function: Callable[[float], float], x: Interval) -> Interval:
    """The range of an even function that falls away from zero."""
    low, high, _ = intervals.magnitude(x)
    return Interval(function(high), function(low))


def _bell(x: Interval, height: float, rate: float) -> Interval:
    return _falling(lambda v: height * math.exp(-rate * v * v), x)


def _logistic_slope(x: Interval) -> Interval:
    return _falling(lambda v: math.exp(-v) / (1 + math.exp(-v)) ** 2, x)


def _logistic(x: Interval) -> Interval:
    return spanning([(1 + math.tanh(end / 2)) / 2 for end in x[:2]])


_ONE, _SIGNED = point(1), Interval(-1, 1)
_one_less = lambda x: total(_ONE, negated(x))

# Analytic functions of one operand: where each is defined, and its derivative from its operand and result.
_SMOOTH: dict[str, tuple[Interval, Callable[[Interval, Interval], Interval]]] = {
    "neg": (REALS, lambda x, y: point(-1)),
    "exp": (REALS, lambda x, y: y),
    "exp2": (REALS, lambda x, y: product(y, point(math.log(2)))),
    "expm1": (REALS, lambda x, y: total(y, _ONE)),
    "square": (REALS, lambda x, y: product(point(2), x)),
    "sin": (REALS, lambda x, y: intervals.wave(x, 0)),
    "cos": (REALS, lambda x, y: negated(intervals.wave(x, math.pi / 2))),
    "tanh": (REALS, lambda x, y: product(point(4), _logistic_slope(product(point(2), x)))),
    "logistic": (REALS, lambda x, y: _logistic_slope(x)),
    "atan": (REALS, lambda x, y: reciprocal(total(_ONE, _squared(x)))),
    "asinh": (REALS, lambda x, y: _over_root(total(_ONE, _squared(x)))),
    "sinh": (REALS, lambda x, y: intervals.power(total(_ONE, _squared(y)), point(0.5))),
    "cosh": (REALS, lambda x, y: Interval(*np.sinh(x[:2]).tolist())),
    "ndtr": (REALS, lambda x, y: _bell(x, 1 / math.sqrt(2 * math.pi), 0.5)),
    "erf": (REALS, lambda x, y: _bell(x, 2 / math.sqrt(math.pi), 1)),
    "erfc": (REALS, lambda x, y: negated(_bell(x, 2 / math.sqrt(math.pi), 1))),
    "log_ndtr": (REALS, lambda x, y: POSITIVE),
    "log": (POSITIVE, lambda x, y: reciprocal(x)),
    "log2": (POSITIVE, lambda x, y: reciprocal(product(x, point(math.log(2))))),
    "log1p": (Interval(-1, INF), lambda x, y: reciprocal(total(_ONE, x))),
    "log1mexp": (POSITIVE, lambda x, y: POSITIVE),
    "sqrt": (POSITIVE, lambda x, y: _power_slope(x, point(0.5))),
    "rsqrt": (POSITIVE, lambda x, y: _power_slope(x, point(-0.5))),
    "asin": (_SIGNED, lambda x, y: _over_root(_one_less(_squared(x)))),
    "atanh": (_SIGNED, lambda x, y: reciprocal(_one_less(_squared(x)))),
    "erf_inv": (_SIGNED, lambda x, y: Interval(0.886, INF)),
    "logit": (UNIT, lambda x, y: Interval(4, INF)),
    "ndtri": (UNIT, lambda x, y: Interval(2.506, INF)),
    "acosh": (Interval(1, INF), lambda x, y: POSITIVE),
}


def _power_slope(x: Interval, p: Interval) -> Interval:
    return product(p, intervals.power(x, Interval(p.low - 1, p.high - 1, p.is_integer)))


def _cosine(leg: Interval, length: Interval) -> Interval:
    low, high, _ = product(leg, reciprocal(length))
    return Interval(max(low, -1), min(high, 1))


# The partial derivatives of other functions, from their operands' intervals and then their result's.
_PARTIALS: dict[str, Callable[..., tuple[Interval, ...]]] = {
    "add": lambda a, b, y: (point(1), point(1)),
    "add_any": lambda a, b, y: (point(1), point(1)),
    "sub": lambda a, b, y: (point(1), point(-1)),
    "mul": lambda a, b, y: (b, a),
    "div": lambda a, b, y: (reciprocal(b), negated(product(a, reciprocal(_squared(b))))),
    "pow": lambda x, p, y: (_power_slope(x, p), POSITIVE if x.low >= 1 else REALS),
    "logaddexp": lambda a, b, y: (_logistic(total(a, negated(b))), _logistic(total(b, negated(a)))),
    "hypot": lambda a, b, y: (_cosine(a, y), _cosine(b, y)),
}
SMOOTH_PRIMITIVES = {
    *_SMOOTH,
    *_PARTIALS,
    *LAYOUT_PRIMITIVES,
    "integer_pow",
    "dot_general",
    "convert_element_type",
}


def domain_of(equation: JaxprEqn, ranges: Ranges) -> Interval:
    """Where the first operand must lie for the result to be a number."""
    if equation.primitive.name == "pow" and not ranges[equation.invars[1]].is_integer:
        return POSITIVE
    return _SMOOTH.get(equation.primitive.name, (REALS,))[0]


def is_defined(equation: JaxprEqn, ranges: Ranges) -> bool:
    """Whether it is sure to give numbers, apart from overflows and poles."""
    if (domain := domain_of(equation, ranges)) != REALS:
        return ranges[equation.invars[0]].within(*domain[:2])
    partial = {
        "pow",
        "cholesky",
        "acos",
        "xlogy",
        "xlog1py",
        "igamma",
        "igammac",
        "regularized_incomplete_beta",
    }
    partial.update(name for name, (domain, _) in _SMOOTH.items() if domain != REALS)
    return equation.primitive.name == "pow" or partial.isdisjoint(vocabulary([equation]))


def natural_domain(equations: Iterable[JaxprEqn], x: Var, ranges: Ranges) -> Interval:
    """The range of x, without the ends that a `log` or the like rules out."""
    lines, moving, (low, high, _) = {x: (1.0, 0.0)}, {x}, ranges[x]
    for equation in equations:
        operand, allowed = equation.invars[0], domain_of(equation, ranges)
        exponent = ranges[equation.invars[-1]] if equation.primitive.name == "pow" else None
        # An integer exponent admits a negative base.
        if (
            operand in moving
            and allowed != REALS
            and not (exponent and np.floor(exponent.high) >= exponent.low)
        ):
            slope, intercept = lines.get(operand, (0, 0))
            if slope:
                ends = sorted((end - intercept) / slope for end in allowed[:2])
                low, high = max(low, ends[0]), min(high, ends[1])
            elif low < high:
                values = lambda a, b, v=operand: ranges.given({x: Interval(a, b)})[v]
                low = _first_possible(values, allowed, low, high, x.aval.dtype)
                mirrored = functools.partial(lambda values, a, b: values(-b, -a), values)
                high = -_first_possible(mirrored, allowed, -high, -low, x.aval.dtype)
        if line := line_after(equation, lines, ranges):
            lines[equation.outvars[0]] = line
        moving.update(equation.outvars)
    return Interval(low, high)


def _first_possible(
    values: Callable[[float, float], Interval], allowed: Interval, low: float, high: float, dtype: Any
) -> float:
    """The float up to which all `values` are shown to lie outside an interval, found by halving."""
    is_ruled_out = lambda end: (found := values(low, end)).high < allowed.low or found.low > allowed.high
    limits = jnp.finfo(dtype)
    left, right = max(low, float(limits.min)), min(high, float(limits.max))
    if not is_ruled_out(left):
        return low
    for _ in range(2 * limits.bits):
        if (middle := float(np.asarray(halfway(left, right), dtype))) in (left, right):
            break
        left, right = (middle, right) if is_ruled_out(middle) else (left, middle)
    return 0.0 if abs(right) <= limits.tiny else right


def halfway(low: float, high: float) -> float:
    """A point between two others: zero, or the middle, or for far ends the middle of their logarithms."""
    if low < 0 < high:
        return 0.0
    if high <= 0:
        return -halfway(-high, -low) if low < 0 else 0.0
    if high <= 4 * low:
        return low / 2 + high / 2
    if low == 0:
        return 1.0 if high > 2 else high / 2 if high > 2**-6 else high * high
    return max(2 * low, low * low) if high == INF else math.sqrt(low) * math.sqrt(high)


def slope_bounds(equations: Iterable[JaxprEqn], x: Var, ranges: Ranges) -> Interval | None:
    """Bounds on the last equation's derivative; None unless it is analytic on all of x's range."""
    slopes = {x: point(1)}
    for equation in equations:
        name, (result,) = equation.primitive.name, equation.outvars
        operands = [ranges[var] for var in equation.invars]
        moving = [slopes.get(var) for var in equation.invars]
        if name == "integer_pow":
            name, operands, moving = "pow", [*operands, point(equation.params["y"])], [*moving, None]
        has_pole = (name == "div" and moving[1] and operands[1].low < 0 < operands[1].high) or (
            name == "pow" and moving[0] and operands[1].low < 0 and operands[0].low < 0 < operands[0].high
        )
        has_kink = name == "hypot" and ranges[result].low == 0  # beyond it, the map may be flat
        if has_pole or has_kink or (moving[0] and not operands[0].within(*domain_of(equation, ranges)[:2])):
            return None
        if (found := _through_a_length(equation, slopes, ranges)) is not None:
            slopes[result] = found
        elif name in _SMOOTH or name in _PARTIALS:
            known = (*operands, ranges[result])
            with np.errstate(over="ignore"):
                partials = [_SMOOTH[name][1](*known)] if name in _SMOOTH else _PARTIALS[name](*known)
            addends = [product(partial, slope) for partial, slope in zip(partials, moving) if slope]
            slopes[result] = addends[0] if len(addends) == 1 else total(*addends)
        elif name in ("reduce_sum", "dot_general"):
            if all(moving) and name == "dot_general":
                return None
            axes = (
                equation.params["axes"]
                if name == "reduce_sum"
                else equation.params["dimension_numbers"][0][0]
            )
            factors = [slope or value for slope, value in zip(moving, operands)]
            count = point(math.prod(equation.invars[0].aval.shape[axis] for axis in axes))
            slopes[result] = product(count, factors[0] if len(factors) == 1 else product(*factors))
        elif name.startswith("reduce") and result.aval.size != equation.invars[0].aval.size:
            return None
        else:  # it moves elements, some of which may be constant
            steering = 1 if name == "select_n" else 0
            slopes[result] = hull(*(slope or point(0) for slope in moving[steering:]))
    return slopes[result]


def _through_a_length(equation: JaxprEqn, slopes: dict[Var, Interval], ranges: Ranges) -> Interval | None:
    """The slopes of `sqrt(w**2 + c)` and of w divided by that, whose bounds the chain rule loses far out."""
    name, (result,), operands = equation.primitive.name, equation.outvars, equation.invars
    is_smooth = lambda leg: leg and leg[0] in slopes and leg[1] not in slopes and ranges[leg[1]].low > 0
    if name == "sqrt" and (leg := leg_of(ranges, result)) and is_smooth(leg):
        return product(_cosine(ranges[leg[0]], ranges[result]), slopes[leg[0]])
    for w, length in {"div": [operands], "mul": [operands, operands[::-1]]}.get(name, []):
        leg = leg_of(ranges, length, "sqrt" if name == "div" else "rsqrt")
        if leg and leg[0] is w and is_smooth(leg):
            return product(POSITIVE, slopes[w])
    return None
