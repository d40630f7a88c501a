"""Interval bounds, known at trace time, that hold for every element of a variable.

They describe the values that are not NaN: the range of `sqrt(x)` is [0, inf] for any `x`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import (
    INF,
    POSITIVE,
    REALS,
    UNIT,
    Interval,
    floored,
    hull,
    larger,
    magnitude,
    modulo,
    negated,
    power,
    product,
    reciprocal,
    remainder,
    smaller,
    spanning,
    total,
    wave,
)
from ppl._src.analysis.layout import moved_operands
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import Graph, evaluate
from ppl._src.ir.loops import Loop
from ppl._src.ir.markers import draw_p, lookup_p
from ppl._src.ir.primitives import IDENTITIES, body_of, is_float, is_key
from ppl._src.ir.program import Program


class Ranges:
    """`ranges[var]` works out a variable's interval when first asked."""

    def __init__(self, graph: Graph, inputs: dict[Var, Interval] | None = None) -> None:
        self.graph, self._inputs = graph, inputs or {}
        self._found = {
            var: fitted(x, var.aval) if var.aval.dtype == bool else x for var, x in self._inputs.items()
        }
        self._integer_inputs = {var for var, interval in self._found.items() if interval.is_integer}

    def __getitem__(self, var: Var) -> Interval:
        for equation in self.graph.ancestry([var], self):
            results = _propagate(equation, [self._leaf(operand) for operand in equation.invars])
            for output, interval in zip(equation.outvars, results):
                self._found[output] = fitted(interval, output.aval)
            if _is_above_its_leg(self, equation):
                self._found[output] = larger(self._found[output], Interval(0, 0))
        return self._leaf(var)

    def given(self, intervals: dict[Var, Interval]) -> Ranges:
        """The ranges that hold wherever these variables lie in these intervals."""
        return Ranges(self.graph, self._inputs | intervals)

    def narrow(self, var: Var, interval: Interval) -> None:
        """Sets an interval that the caller knows better, before anything is worked out from it."""
        self._found[var] = interval

    def forget(self, variables: Iterable[Var]) -> None:
        """Has the intervals of variables with new definitions worked out again."""
        for var in variables:
            self._found.pop(var, None)

    def is_integer_input(self, var: Var) -> bool:
        return var in self._integer_inputs

    def __contains__(self, var: object) -> bool:
        """Whether the variable's interval needs no look at its operands."""
        assert isinstance(var, Var)
        is_large = math.prod(var.aval.shape) > _MAX_FOLDED and var in self.graph.producer
        return var in self._found or (self.graph.is_static(var) and not is_large)

    def _leaf(self, var: Var) -> Interval:
        if var not in self._found:
            is_real = not is_key(var.aval) and var.aval.dtype.kind != "c"
            values = self.graph.static(var).astype(float) if is_real and self.graph.is_static(var) else None
            if values is None or not values.size:
                self._found[var] = fitted(REALS, var.aval)
            else:
                self._found[var] = spanning(
                    [float(values.min()), float(values.max())], bool((values == values.round()).all())
                )
        return self._found[var]


def leg_of(ranges: Ranges, var: Var, root_name: str = "sqrt") -> tuple[Var, Var] | None:
    """w and the other operand, if the variable is `hypot(w, c)`, or `sqrt(w**2 + c)` with c not negative."""
    graph = ranges.graph
    if root_name == "sqrt" and (step := graph.maker(var, ["hypot"])):
        return tuple(sorted(step.invars, key=graph.is_static))  # type: ignore[return-value]
    root = graph.maker(var, [root_name])
    addition = root and graph.maker(root.invars[0], ["add"])
    for term, other in itertools.permutations(addition.invars) if addition else ():
        square = graph.maker(term, ["square", "integer_pow"])
        if square and square.params.get("y", 2) == 2 and not graph.is_static(term) and ranges[other].low >= 0:
            return square.invars[0], other
    return None


def _is_above_its_leg(ranges: Ranges, equation: JaxprEqn) -> bool:
    """`hypot(w, c) ± w` is positive, which intervals alone do not show."""
    if equation.primitive.name not in ("add", "sub"):
        return False
    pairs = [equation.invars, equation.invars[::-1]][: 2 if equation.primitive.name == "add" else 1]
    return any((leg_of(ranges, length) or [None])[0] is w for length, w in pairs)


_MAX_FOLDED = 100_000  # larger constants are bounded from their operands, not computed


def fitted(interval: Interval, aval: Any) -> Interval:
    if is_key(aval) or jnp.issubdtype(aval.dtype, jnp.complexfloating):
        return REALS
    if aval.dtype == bool:
        return interval if interval.is_integer and interval.within(0, 1) else Interval(0, 1, True)
    if not jnp.issubdtype(aval.dtype, jnp.integer):
        return interval
    limits = jnp.iinfo(aval.dtype)
    # Counts are taken not to overflow 32 bits; narrower and unsigned types do wrap round.
    may_wrap = limits.bits < 32 or limits.min == 0
    if may_wrap and not interval.within(limits.min, limits.max):
        return Interval(limits.min, limits.max, True)
    return Interval(float(np.floor(interval.low)), float(np.ceil(interval.high)), True)


def _cosh(x: float) -> float:
    return math.cosh(x) if x < 700 else INF


_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    "add": total,
    "add_any": total,
    "sub": lambda a, b: total(a, negated(b)),
    "neg": negated,
    "mul": product,
    "div": lambda a, b: product(a, reciprocal(b)),
    "rem": remainder,
    "mod": modulo,
    "floor_divide": lambda a, b: floored(product(a, reciprocal(b))),
    "abs": magnitude,
    "square": lambda x: power(x, Interval(2, 2, True)),
    "pow": power,
    "max": larger,
    "min": smaller,
    "clamp": lambda low, x, high: smaller(larger(x, low), high),
    "select_n": lambda which, *cases: hull(
        *cases[int(max(which.low, 0)) : int(min(which.high, len(cases))) + 1] or cases
    ),
    "sin": lambda x: wave(x, math.pi / 2),
    "cos": lambda x: wave(x, 0),
    "cosh": lambda x: Interval(math.cosh(min(magnitude(x).low, 700)), _cosh(magnitude(x).high)),
    "hypot": lambda a, b: spanning(list(map(math.hypot, magnitude(a)[:2], magnitude(b)[:2]))),
    "squareplus": lambda x, b: POSITIVE,
    "igamma": lambda a, x: UNIT,
    "igammac": lambda a, x: UNIT,
    "regularized_incomplete_beta": lambda a, b, x: UNIT,
    "cumprod": lambda x: UNIT if x.within(0, 1) else POSITIVE if x.low >= 0 else REALS,
}

# Whether each is sure to hold, and whether it may. They are for integers, since a NaN fails every test.
_TESTS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "lt": lambda a, b: (a.high < b.low, a.low < b.high),
    "le": lambda a, b: (a.high <= b.low, a.low <= b.high),
    "gt": lambda a, b: _TESTS["lt"](b, a),
    "ge": lambda a, b: _TESTS["le"](b, a),
    "eq": lambda a, b: (a.low == a.high == b.low == b.high, a.low <= b.high and b.low <= a.high),
    "ne": lambda a, b: (a.high < b.low or b.high < a.low, not a.low == a.high == b.low == b.high),
    "and": lambda a, b: (a.low and b.low, a.high and b.high),
    "or": lambda a, b: (a.low or b.low, a.high or b.high),
    "not": lambda a: (not a.high, not a.low),
}
# Monotone in every operand, on this domain.
_MONOTONE = {
    **dict.fromkeys(["exp", "exp2", "expm1", "exp2m1", "logistic", "tanh", "sinh", "asinh", "atan"], REALS),
    **dict.fromkeys(["atanpi", "cbrt", "erf", "erfc", "ndtr", "log_ndtr", "soft_sign"], REALS),
    **dict.fromkeys(["logaddexp", "logaddexp2", "floor", "ceil", "round", "trunc", "sign"], REALS),
    **dict.fromkeys(["log", "log2", "sqrt", "rsqrt", "log1mexp"], POSITIVE),
    **dict.fromkeys(["asin", "acos", "asinpi", "acospi", "atanh", "erf_inv"], Interval(-1, 1)),
    **dict.fromkeys(["log1p", "log2p1"], Interval(-1, INF)),
    **dict.fromkeys(["logit", "ndtri"], UNIT),
    "acosh": Interval(1, INF),
}
# Of the ends of those domains. The common ones are listed, since running a step costs a compilation.
_IMAGES = {
    "exp": POSITIVE,
    "sqrt": POSITIVE,
    "log": REALS,
    "logistic": UNIT,
    "tanh": Interval(-1, 1),
    "ndtr": UNIT,
}
_ROUNDING = {"floor", "ceil", "round", "trunc", "sign"}
_PICKING = {
    "transpose",
    "rev",
    "squeeze",
    "slice",
    "concatenate",
    "stack",
    "reduce_max",
    "reduce_min",
    "cummax",
    "cummin",
}


def _at_corners(equation: JaxprEqn, operands: Sequence[Interval]) -> Interval:
    name, dtype = equation.primitive.name, equation.outvars[0].aval.dtype
    low, high, _ = _MONOTONE[name]
    corners = np.array(list(itertools.product(*(x[:2] for x in operands)))).clip(low, high) + 0.0
    if not jnp.issubdtype(dtype, jnp.floating):
        return REALS
    if {*corners.flat} <= {low, high} and name in _IMAGES:
        return spanning([_IMAGES[name][int(x == high)] for x in corners.flat], False)
    with np.errstate(over="ignore"):
        values = np.asarray(evaluate(equation, list(corners.T.astype(dtype)))[0], float)
    return spanning(values.tolist(), name in _ROUNDING)


def _propagate(equation: JaxprEqn, operands: Sequence[Interval]) -> Sequence[Interval]:
    name, params = equation.primitive.name, equation.params
    if equation.primitive is draw_p:
        return [params["mark"].meaning.bounds(*operands[1:])]
    if equation.primitive is lookup_p:
        is_interp = params["mark"].name == "interp"
        return [
            hull(*operands[2:])._replace(is_integer=False)
            if is_interp
            else Interval(0, _table_size(equation), True)
        ]
    if name in IDENTITIES:
        return operands
    if (
        name in _TESTS
        and equation.outvars[0].aval.dtype == bool
        and not any(is_float(v.aval) for v in equation.invars)
    ):
        is_sure, is_possible = _TESTS[name](*operands)
        return [Interval(float(is_sure), float(is_possible), True)]
    if name in _ARITHMETIC:
        return [_ARITHMETIC[name](*operands)]
    if name in _MONOTONE:
        return [_at_corners(equation, operands)]
    if name == "integer_pow":
        return [power(operands[0], Interval(params["y"], params["y"], True))]
    if name == "convert_element_type":
        return operands if equation.invars[0].aval.dtype.kind != "c" else [REALS]
    if name == "iota":
        return [Interval(0, params["shape"][params["dimension"]], True)]
    if name in ("cumsum", "reduce_sum"):
        shape, axes = equation.invars[0].aval.shape, params.get("axes", [params.get("axis")])
        terms = math.prod(shape[axis] for axis in axes)
        return [product(operands[0], Interval(1 if name == "cumsum" else terms, terms, True))]
    if name == "dot_general":
        terms = math.prod(equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
        return [product(product(*operands), Interval(terms, terms, True))]
    if name in _PICKING:
        return [hull(*operands)]
    if (moved := moved_operands(equation)) and _fill_is_nan(equation):
        return [hull(*(operands[i] for i in moved))]
    if (body := body_of(equation)) is not None:
        return output_intervals(flatten(body), operands)
    if name == "cond":
        each = (output_intervals(flatten(branch), operands[1:]) for branch in params["branches"])
        return [hull(*cases) for cases in zip(*each)]
    if name == "scan":
        return loop_intervals(Loop.of(equation), operands)[1]
    return [REALS] * len(equation.outvars)


def _table_size(search: JaxprEqn) -> float:
    return (
        INF if any(axes[0] is not None for axes in search.params["in_axes"]) else search.invars[0].aval.size
    )


def _fill_is_nan(equation: JaxprEqn) -> bool:
    """Whether a gather that runs out of bounds adds no number of its own."""
    fill = equation.params.get("fill_value")
    return fill is None or fill != fill or "FILL" not in str(equation.params["mode"])


def output_intervals(program: Program, inputs: Sequence[Interval]) -> list[Interval]:
    ranges = Ranges(Graph(program), dict(zip(program.inputs, inputs)))
    return [ranges[var] for var in program.outputs]


def loop_intervals(loop: Loop, operands: Sequence[Interval]) -> tuple[list[Interval], list[Interval]]:
    """Intervals that hold at every step: for the body's inputs, and for the loop's outputs."""
    consts, carry, xs = loop.split_inputs(operands)
    for turn in itertools.count():
        following, ys = loop.split_outputs(output_intervals(loop.body, [*consts, *carry, *xs]))
        hulls = [hull(old, new) for old, new in zip(carry, following)]
        # A label's range is all there after one step.
        widened = [
            new if new.is_integer and not turn else _widened(old, new) for old, new in zip(carry, hulls)
        ]
        if widened == carry:
            break
        carry = widened
    return [*consts, *carry, *xs], [*carry, *ys]


def _widened(old: Interval, new: Interval) -> Interval:
    """An end that moves jumps to the next of a few landmarks, so that the search stops."""
    landmarks = (-INF, -1.0, 0.0, 1.0, INF)
    low = new.low if new.low == old.low else max(end for end in landmarks if end <= new.low)
    high = new.high if new.high == old.high else min(end for end in landmarks if end >= new.high)
    return Interval(low, high, new.is_integer)
