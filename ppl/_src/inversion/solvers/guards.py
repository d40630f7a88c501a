"""Steps that protect a map from rounding, overflow or bad input, and are no part of its meaning.

A guard is a clip, or a branch to a constant, that acts only where its result is within a few roundings of an
end of the range; that result may be a later one, as in `tanh(clip(x, -15, 15))`. It is taken out where it
lies on the way back. One that only runs forward, as on a scale, stays.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks, slopes
from ppl._src.analysis.intervals import INF, Interval, hull, negated
from ppl._src.analysis.masks import NONE
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.solvers.regions import is_elementwise
from ppl._src.inversion.terms import any_of, plus
from ppl._src.ir.branches import branches_of
from ppl._src.ir.compat import vary_like
from ppl._src.ir.graph import COPIES
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import COMPARISONS, NETWORK, is_float, ordered
from ppl._src.ir.program import Program, run

_ROUNDINGS = 4
_EXTREME = 16  # a float within this factor of the largest or the least is at the end
_NEGLIGIBLE = 1e-4  # of the range, and of one: far from zero, a few roundings may be much of a narrow range
_LOOK_AHEAD = 8  # steps from a guard to the result that it protects

# A variable, and values that it has where a guard acts.
Zone = tuple[Var, Interval]


def _is_at_an_end(part: Interval, whole: Interval, dtype: Any, by_width: bool) -> bool:
    """With `by_width`, roundings are those of the range's larger end, so 1e-7 is at the end of [0, 1]."""
    limits, width = jnp.finfo(dtype), whole.high - whole.low
    for (_, reach, _), (end, other, _) in ((part, whole), (negated(part), negated(whole))):
        size = max(abs(end), abs(other) if by_width and math.isfinite(other) else 0)
        slack = min(_ROUNDINGS * float(limits.eps) * size, _NEGLIGIBLE * min(width, 1))
        if reach <= max(
            end + slack + _EXTREME * float(limits.tiny) if end > -INF else end, limits.min / _EXTREME
        ):
            return True
    return False


def _is_harmless(
    derivation: Derivation, result: Var, acting: Interval, plain: Interval, by_width: bool = False
) -> bool:
    """Whether values in `acting` are at an end of the range `plain`, here or a few steps on."""
    part, whole = (derivation.ranges.given({result: interval}) for interval in (acting, plain))
    for _ in range(_LOOK_AHEAD):
        if _is_at_an_end(part[result], whole[result], result.aval.dtype, by_width):
            return True
        reader = derivation.uses.only_reader(result)
        if reader is None or not is_elementwise(reader) or not is_float(reader.outvars[0].aval):
            return False
        if not all(var is result or derivation.graph.is_static(var) for var in reader.invars):
            return False
        (result,) = reader.outvars
    return False


def may_be_nan(derivation: Derivation, var: Var) -> bool:
    """Whether a step behind it, such as a `log`, may be given values outside its domain."""
    steps = (step for step in derivation.unknown_ancestry([var]) if step.primitive is not draw_p)
    return not all(slopes.is_defined(step, derivation.ranges) for step in steps)


def _zones(derivation: Derivation, flag: Var, holds: bool) -> list[Zone] | None:
    """Zones that cover every case in which the flag has this value; None if they are not known."""
    graph = derivation.graph
    if (step := graph.producer.get(graph.origin(flag, (*COPIES, "convert_element_type")))) is None:
        return None
    name, first, last = step.primitive.name, step.invars[0], step.invars[-1]
    if name == "not":
        return _zones(derivation, first, not holds)
    if name in ("and", "or"):
        one, other = (_zones(derivation, var, holds) for var in step.invars)
        if (name == "and") == holds:
            return other if one is None else one
        return None if one is None or other is None else one + other
    if name in COMPARISONS:
        smaller, larger = ordered(step)[:2] if holds else ordered(step)[1::-1]
        if graph.is_static(smaller) == graph.is_static(larger):
            return None
        if graph.is_static(larger):
            return list(_within(derivation, smaller, Interval(-INF, derivation.ranges[larger].high)))
        return list(_within(derivation, larger, Interval(derivation.ranges[smaller].low, INF)))
    is_equal = (name == "eq") == holds
    if name in ("eq", "ne") and first is not last and graph.is_static(last) and is_equal:
        if (
            math.isfinite(derivation.ranges[last].low)
            or derivation.ranges[last].low != derivation.ranges[last].high
        ):
            return None
    elif not (
        (name == "is_finite" and not holds) or (name in ("eq", "ne") and first is last and not is_equal)
    ):
        return None
    return None if may_be_nan(derivation, first) else []


def _within(derivation: Derivation, var: Var, bounds: Interval) -> Iterator[Zone]:
    whole = derivation.ranges[var]
    zone = Interval(max(whole.low, bounds.low), min(whole.high, bounds.high))
    if zone.low > zone.high:
        return
    if step := derivation.graph.maker(var, ["abs"]):
        for side in (zone, negated(zone)):
            yield from _within(derivation, step.invars[0], side)
    else:
        yield var, zone


def _passing_operand(derivation: Derivation, equation: JaxprEqn) -> Var | None:
    """The one operand of a clip or a branch that is not flat."""
    name, (result,) = equation.primitive.name, equation.outvars
    is_branch = name == "select_n"
    is_flat = lambda var: derivation.cells[var].top() or (is_branch and derivation.graph.maker(var, ["sign"]))
    plain, *others = [var for var in equation.invars[is_branch:] if not is_flat(var)] or [None]
    if plain is None or others or (name == "clamp" and plain is not equation.invars[1]):
        return None
    fits = is_float(plain.aval) and plain.aval.shape == result.aval.shape
    return plain if fits and not derivation.may_be_discrete([plain]) else None


def _through_branch(derivation: Derivation, equation: JaxprEqn, plain: Var) -> bool:
    (flag, *cases), ranges = equation.invars, derivation.ranges
    if len(cases) != 2 or derivation.cells[flag].top() or may_be_nan(derivation, plain):
        return False
    if (zones := _zones(derivation, flag, plain is cases[0])) is None:
        return False
    for var, zone in zones:
        # A zone holds for the tested element alone.
        between = Program((var,), tuple(derivation.unknown_ancestry(cases)), (), {})
        after = between.descendants([var])
        if not all(is_elementwise(step) for step in between.equations if not after.isdisjoint(step.invars)):
            return False
        acting = hull(*map(ranges.given({var: zone}).__getitem__, cases))
        if not _is_harmless(derivation, equation.outvars[0], acting, ranges[plain]):
            return False
    return _removed(derivation, equation, plain)


def _removed(derivation: Derivation, equation: JaxprEqn, plain: Var) -> bool:
    derivation.expand(equation, lambda x: vary_like(x, equation.outvars[0].aval), [plain])
    return True


def _through_clip(derivation: Derivation, equation: JaxprEqn, plain: Var) -> bool:
    """A bound such as 1e-7 is near the end of [0, 1], but many floats lie beyond it. It stays in force."""
    name, (result,), ranges = equation.primitive.name, equation.outvars, derivation.ranges
    bounds, whole = [var for var in equation.invars if var is not plain], ranges[plain]
    cuts = [(-1, bounds[0], Interval(whole.low, ranges[bounds[0]].high))] if name != "min" else []
    cuts += [(1, bounds[-1], Interval(ranges[bounds[-1]].low, whole.high))] if name != "max" else []
    cuts = [
        cut
        for cut in cuts
        if cut[2].low < cut[2].high and not _is_harmless(derivation, result, cut[2], whole)
    ]
    if not cuts:
        return _removed(derivation, equation, plain)
    steps, y = derivation.unknown_ancestry([plain]), derivation.cells[result]
    names = {step.primitive.name for step in steps}
    is_censoring = "draw" in names and names.isdisjoint([*NETWORK, "scan"])  # which has an exact law
    mask = masks.without(y.given, derivation.cells[plain].known)
    if (
        is_censoring
        or mask is NONE
        or not all(_is_harmless(derivation, result, cut[2], whole, True) for cut in cuts)
    ):
        return False
    terms, outside = y.terms, y.outside
    for side, var, _ in cuts:
        bound = derivation.cells[var].value
        beyond, slack = side * (y.value - bound), _NEGLIGIBLE * jnp.abs(bound)
        outside = any_of([outside, beyond > slack])
        if not derivation.mode.principal_branch:  # the bound has a mass, which is not derived
            terms = plus(terms, jnp.where(jnp.abs(beyond) <= slack, jnp.nan, 0.0))
    derivation.recover(
        equation, plain, mask, y.value, terms, outside, Wording("y, if it is within the bounds")
    )
    return True


def _raises(branch: Program) -> bool:
    """Whether it is the branch in which Equinox raises an error."""
    calls = (getattr(e.params.get("callback"), "callback_func", None) for e in branch.equations)
    return any(getattr(call, "__module__", None) == "equinox._errors" for call in calls)


def _checked(derivation: Derivation, equation: JaxprEqn) -> list[Var] | None:
    """The operands that `eqx.error_if` or `where(bad, nan, x)` passes on, if the step is one of those."""
    if equation.primitive.name == "select_n":
        is_check = len(equation.invars) == 3 and derivation.graph.is_nan(equation.invars[2])
        return [equation.invars[1]] if is_check and not derivation.layout(equation) else None
    operands, (passing, *others) = branches_of(equation, {})
    if len(others) != 1 or not _raises(others[0]) or not set(passing.outputs) <= set(passing.inputs):
        return None
    return [operands[passing.inputs.index(var)] for var in passing.outputs]


def _through_check(derivation: Derivation, equation: JaxprEqn, passed: list[Var]) -> bool:
    """Values that the check would not let through are outside the range."""
    graph, results = derivation.graph, [derivation.cells[var] for var in equation.outvars]
    failed = graph.origin(equation.invars[0], (*COPIES, "convert_element_type", "unvmap_any"))
    values = {var: cell.value for var, cell in zip(passed, results) if cell.top()}
    unknown = set(derivation.unknown_ancestry([failed]))
    steps = [step for step in graph.ancestry([failed], values) if step in unknown]
    made = {*values, *(var for step in steps for var in step.outvars)}
    leaves = [var for var in (failed, *(v for step in steps for v in step.invars)) if var not in made]
    if failed.aval.dtype != bool:
        return False
    if any(step.primitive is draw_p for step in steps) or not all(derivation.cells[v].top() for v in leaves):
        if is_an_error := equation.primitive.name == "cond":  # it tests values that are recovered later
            derivation.expand(equation, lambda *xs: list(xs), passed)
        return is_an_error
    values |= {var: derivation.cells[var].value for var in leaves}
    run(steps, values)
    waiting = derivation.unconsumed(equation)
    for var, cell in zip(passed, results):
        if (mask := masks.without(cell.given, derivation.cells[var].known)) is not NONE:
            flags = values[failed] if failed.aval.shape == var.aval.shape else jnp.any(values[failed])
            outside, wording = any_of([cell.outside, flags]), Wording("y, if it passes the check")
            derivation.recover(equation, var, mask, cell.value, cell.terms, outside, wording, cell.only_moved)
    return derivation.unconsumed(equation) < waiting


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name in ("cond", "select_n") and (passed := _checked(derivation, equation)):
        return _through_check(derivation, equation, passed)
    if name not in ("max", "min", "clamp", "select_n"):
        return False
    if (plain := _passing_operand(derivation, equation)) is None:
        return False
    return (_through_branch if name == "select_n" else _through_clip)(derivation, equation, plain)
