"""What is known at trace time about the derivative of each element in one scalar, x."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import intervals
from ppl._src.analysis.intervals import INF, POSITIVE, REALS, UNIT, Interval, hull, point, product
from ppl._src.analysis.layout import LAYOUT_PRIMITIVES
from ppl._src.analysis.ranges import Ranges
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

# Analytic functions of one operand: where each is defined, and bounds on its derivative there.
_SMOOTH: dict[str, tuple[Interval, Interval]] = {
    **dict.fromkeys(["tanh", "atan", "asinh"], (REALS, UNIT)),
    **dict.fromkeys(["exp2", "expm1", "log_ndtr"], (REALS, POSITIVE)),
    **dict.fromkeys(["log", "log2", "sqrt"], (POSITIVE, POSITIVE)),
    **dict.fromkeys(["asin", "atanh", "erf_inv"], (Interval(-1, 1), POSITIVE)),
    **dict.fromkeys(["logit", "ndtri"], (UNIT, POSITIVE)),
    "neg": (REALS, point(-1)),
    "logistic": (REALS, Interval(0, 0.25)),
    "ndtr": (REALS, Interval(0, 0.39895)),
    "erf": (REALS, Interval(0, 1.12838)),
    "erfc": (REALS, Interval(-1.12838, 0)),
    "sinh": (REALS, Interval(1, INF)),
    "log1p": (Interval(-1, INF), POSITIVE),
    "rsqrt": (POSITIVE, Interval(-INF, 0)),
    "acosh": (Interval(1, INF), POSITIVE),
}


def _power_slope(x: Interval, p: Interval) -> Interval:
    return product(p, intervals.power(x, Interval(p.low - 1, p.high - 1, p.is_integer)))


def _reciprocal_squared(x: Interval) -> Interval:
    return intervals.reciprocal(intervals.power(x, point(2)))


# The partial derivatives of other functions, from their operands' intervals and then their result's.
_PARTIALS: dict[str, Callable[..., tuple[Interval, ...]]] = {
    "add": lambda a, b, y: (point(1), point(1)),
    "add_any": lambda a, b, y: (point(1), point(1)),
    "sub": lambda a, b, y: (point(1), point(-1)),
    "mul": lambda a, b, y: (b, a),
    "div": lambda a, b, y: (intervals.reciprocal(b), intervals.negated(product(a, _reciprocal_squared(b)))),
    "exp": lambda x, y: (y,),
    "square": lambda x, y: (product(point(2), x),),
    "pow": lambda x, p, y: (_power_slope(x, p), POSITIVE if x.low >= 1 else REALS),
    "sin": lambda x, y: (intervals.wave(x, 0),),
    "cos": lambda x, y: (intervals.negated(intervals.wave(x, math.pi / 2)),),
    "logaddexp": lambda a, b, y: (UNIT, UNIT),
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


def natural_domain(equations: Iterable[JaxprEqn], x: Var, ranges: Ranges) -> Interval:
    """The range of x, without what a `log` or the like of an affine function of it rules out."""
    lines, (low, high, _) = {x: (1.0, 0.0)}, ranges[x]
    for equation in equations:
        slope, intercept = lines.get(equation.invars[0], (0, 0))
        exponent = ranges[equation.invars[-1]] if equation.primitive.name == "pow" else None
        # An integer exponent admits a negative base.
        if slope and not (exponent and np.floor(exponent.high) >= exponent.low):
            ends = sorted((end - intercept) / slope for end in domain_of(equation, ranges)[:2])
            low, high = max(low, ends[0]), min(high, ends[1])
        if line := line_after(equation, lines, ranges):
            lines[equation.outvars[0]] = line
    return Interval(low, high)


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
        if has_pole or (moving[0] and not operands[0].within(*domain_of(equation, ranges)[:2])):
            return None
        if name in _SMOOTH or name in _PARTIALS:
            partials = _SMOOTH[name][1:] if name in _SMOOTH else _PARTIALS[name](*operands, ranges[result])
            addends = [product(partial, slope) for partial, slope in zip(partials, moving) if slope]
            slopes[result] = addends[0] if len(addends) == 1 else intervals.total(*addends)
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
