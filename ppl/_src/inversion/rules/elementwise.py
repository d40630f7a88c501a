"""The rule for elementwise primitives: finds the elements that can be solved, and applies the formula."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.ranges import Interval, Ranges
from ppl._src.analysis.sparsity import nonzero
from ppl._src.inversion.derivation import Derivation
from ppl._src.inversion.diagnosis import CHOOSE_YOURSELF, SUPPLY_YOURSELF
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.rules import arithmetic, exponential, special, trigonometric
from ppl._src.inversion.rules.formula import PRINCIPAL, Application, Branch, Formula, apply, log_abs
from ppl._src.inversion.terms import any_of, plus
from ppl._src.ir.compat import vary_like
from ppl._src.ir.library import FUNCTION_NAMES
from ppl._src.ir.markers import LibraryPrimitive
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import bind
from ppl._src.special.quotient import quotient

# JAX's primitives by name; a user's own by the primitive itself.
FORMULAS: dict[str | Primitive, Sequence[Formula | None]] = {
    **arithmetic.FORMULAS,  # type: ignore[dict-item]
    **exponential.FORMULAS,  # type: ignore[dict-item]
    **trigonometric.FORMULAS,  # type: ignore[dict-item]
    **special.FORMULAS,  # type: ignore[dict-item]
}
COMPOSITIONS = exponential.COMPOSITIONS | trigonometric.COMPOSITIONS

_MAX_INSPECTED = 100_000  # a larger constant is checked for faults at run time, to keep deriving quick


_BY_QUOTIENT = dataclasses.replace(arithmetic.MUL, solve=quotient)


def formulas_for(equation: JaxprEqn) -> Sequence[Formula | None]:
    primitive = equation.primitive
    if primitive in FORMULAS or _is_namesake(primitive):
        return FORMULAS.get(primitive, ())
    if primitive.name == "integer_pow":
        return [arithmetic.integer_power(equation.params["y"])]
    return FORMULAS.get(primitive.name, ())


def _is_namesake(primitive: Primitive) -> bool:
    """Whether a user's primitive has the name of one that has a formula."""
    if isinstance(primitive, LibraryPrimitive):
        return False
    in_lax = getattr(lax, f"{primitive.name}_p", None)
    return primitive.name in FUNCTION_NAMES if in_lax is None else in_lax is not primitive


def solvable(derivation: Derivation, equation: JaxprEqn) -> Iterator[tuple[int, Mask]]:
    """Each operand, with the output elements at which it alone is unknown."""
    (result,) = equation.outvars
    for index, var in enumerate(equation.invars):
        cells = derivation.cells
        if cells[var].known is ALL:
            continue
        others = (cells[other].known for i, other in enumerate(equation.invars) if i != index)
        mask = masks.both(masks.without(cells[result].given, cells[var].known), *others)
        is_scaled = equation.primitive.name == "mul" or (equation.primitive.name == "div" and index == 1)
        if is_scaled and mask is not NONE:  # the zeros of a triangle tell nothing
            factor = equation.invars[1 - index]
            if derivation.mode.has_surplus or not cells[factor].top():
                mask = masks.both(mask, nonzero(derivation.graph, factor))
        if mask is NONE:
            continue
        if var.aval.shape != result.aval.shape:
            derivation.expand(equation, _with_explicit_broadcast(equation, index))
            return
        yield index, mask


def _with_explicit_broadcast(equation: JaxprEqn, index: int) -> Callable[..., Any]:
    shape = equation.outvars[0].aval.shape
    return lambda *xs: bind(
        equation, [jnp.broadcast_to(x, shape) if i == index else x for i, x in enumerate(xs)]
    )


def branch_of(ranges: Ranges, equation: JaxprEqn, index: int, formula: Formula) -> Branch | None:
    """The branch that holds all of an operand's range, if there is one."""
    if formula.branch is None:
        return PRINCIPAL
    x, *known = (ranges[var] for var in (equation.invars[index], *_others(equation.invars, index)))
    dtype = equation.invars[index].aval.dtype
    size = max(1.0, *(abs(end) for end in x[:2] if math.isfinite(end)), 0.0)
    # A bound such as pi / 2 is itself rounded.
    slack = 2 * size * float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0
    return formula.branch(x, slack, *known)


def _others(items: Sequence[Any], index: int) -> list[Any]:
    return [*items[:index], *items[index + 1 :]]


def invert(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    for index, mask in solvable(derivation, equation):
        use = _plan(derivation, equation, index, mask)
        if use is None:
            continue
        y, known_vars = outputs[0], _others(equation.invars, index)
        known = [derivation.cells[var] for var in known_vars]
        values, terms, power = [cell.value for cell in known], y.terms, use.formula.scale_power
        if power and (logs := _log_abs_from_parts(derivation, known_vars[0])):
            terms = plus(terms, *(power * sign * log() for sign, log in logs))
            use = use._replace(takes_log_of_scale=False)
            if (
                use.formula is arithmetic.MUL
                and derivation.graph.producer[known_vars[0]].primitive.name == "exp"
            ):
                # One exponential, where dividing by it would cost its gradient a second.
                use, values = use._replace(formula=arithmetic.BY_RECIPROCAL), [jnp.exp(-logs[0][1]())]
        if use.formula is arithmetic.MUL and known[0].aval.size < y.aval.size:
            use = use._replace(formula=_BY_QUOTIENT)
        tracked = [cell.outside for cell in known] if derivation.mode.track_stand_ins else []
        exact = derivation.forward_values and derivation.forward_values[equation.invars[index]]
        x, terms, outside = apply(use, y.value, values, terms, None, None if mask is ALL else mask, exact)
        if outside is not None and equation.invars[index] in derivation.mode.on_lattice:
            x, outside = jnp.where(outside, _nearest_end(derivation, equation, index, y.value), x), None
        outside = any_of([y.outside, *tracked, outside])
        if x.dtype != (dtype := equation.invars[index].aval.dtype) and jnp.issubdtype(dtype, jnp.integer):
            x, terms = (
                jnp.round(x).astype(dtype),
                plus(terms, jnp.where(jnp.isnan(x), jnp.nan, 0.0)),
            )  # an exponent
        derivation.give(equation, index, mask, x, terms, outside, use.formula.wording)


def _nearest_end(derivation: Derivation, equation: JaxprEqn, index: int, y: Any) -> Any:
    """The end of the operand's domain whose image is nearest. Rounding may have moved an atom past it."""
    values = [derivation.cells[var].value for var in equation.invars]
    low, high, _ = derivation.ranges[equation.invars[index]]
    best, least = jnp.zeros_like(y), jnp.full_like(y, math.inf)
    for end in {end for end in (low, high, -1.0, 0.0, 1.0) if low <= end <= high and math.isfinite(end)}:
        values[index] = lax.full_like(y, end, equation.invars[index].aval.dtype)
        gap = jnp.abs(bind(equation, lax.stop_gradient(values))[0] - y)
        best, least = jnp.where(gap < least, end, best), jnp.fmin(gap, least)
    return best


def _plan(derivation: Derivation, equation: JaxprEqn, index: int, mask: Mask) -> Application | None:
    """How to solve for an operand; or None, after telling the derivation why not."""
    name, (result,) = equation.primitive.name, equation.outvars
    if not (formulas := formulas_for(equation)):
        derivation.decline(equation, f"`{name}` has no inversion rule", SUPPLY_YOURSELF)
        return None
    formula = formulas[index]
    if formula is None:
        derivation.decline(equation, f"`{name}` cannot be solved for its operand {index}", SUPPLY_YOURSELF)
        return None
    if not is_float(result.aval) and not _is_exact(derivation, equation, formula):
        reason = f"`{name}` on {result.aval.dtype} values may round or wrap round"
        derivation.decline(equation, reason, "Do this step in real floating-point numbers.")
        return None
    branch = branch_of(derivation.ranges, equation, index, formula)
    if result in derivation.mode.signs:
        branch = Branch(derivation.mode.signs[result])
    if branch is None and not derivation.mode.principal_branch:
        low, high, _ = derivation.ranges[equation.invars[index]]
        reason = f"`{name}` is many-to-one on [{low:.6g}, {high:.6g}], the range that its operand may have"
        derivation.decline(equation, reason, "Draw from a range within one branch, with constant bounds.")
        return None
    known, graph = _others(equation.invars, index), derivation.graph
    may_fault = formula.fault is not None
    if formula.fault and all(graph.is_static(var) and var.aval.size <= _MAX_INSPECTED for var in known):
        may_fault = False
        if (formula.fault(*map(graph.static, known)) & mask).any():
            reason = f"`{name}` is not one-to-one at the value of its constant operand"
            derivation.decline(equation, reason, CHOOSE_YOURSELF, impossible=True)
            return None
    params = tuple(equation.params.items())
    if isinstance(formula, Parametrised):
        formula = formula.given(params)
    return Application(formula, equation.primitive, params, index, branch or PRINCIPAL, may_fault)


@dataclasses.dataclass(frozen=True, eq=False)
class Parametrised(Formula):
    """The formula of a user's primitive, which may depend on the equation's static parameters."""

    given: Callable[[tuple[tuple[str, Any], ...]], Formula] = dataclasses.field(kw_only=True)


def _is_exact(derivation: Derivation, equation: JaxprEqn, formula: Formula) -> bool:
    (result,) = equation.outvars
    dtype = result.aval.dtype
    if formula.integer is None or dtype.kind == "c":
        return False
    if equation.primitive.name in ("add", "sub", "neg", "not", "xor"):  # one-to-one even where they wrap
        return True
    values, limits = derivation.ranges[result], jnp.iinfo(dtype)
    return fits(values, dtype) and values[:2] != (limits.min, limits.max)


def fits(values: Interval, dtype: Any) -> bool:
    """Whether an integer type holds the values. A count with no known bound is taken to fit in 32 bits."""
    limits = jnp.iinfo(dtype)
    low = values.low >= limits.min or (values.low == -math.inf and limits.bits >= 32 and limits.min < 0)
    return low and (values.high <= limits.max or (values.high == math.inf and limits.bits >= 32))


_LOG_WEIGHTS = {"mul": (1, 1), "div": (1, -1), "sqrt": (0.5,), "rsqrt": (-0.5,), "square": (2,), "neg": (1,)}
Logs = list[tuple[float, Callable[[], Any]]]


def _log_abs_from_parts(derivation: Derivation, var: Var, depth: int = 3) -> Logs:
    """log|var| as a weighted sum, if an `exp` went into it: that saves a logarithm, and cannot overflow."""
    producer, cells = derivation.graph.producer.get(var), derivation.cells
    if producer is None or cells[var].given is not NONE or not all(cells[v].top() for v in producer.invars):
        return []
    name = producer.primitive.name
    if name == "exp":
        return [(1, lambda: cells[producer.invars[0]].value)]
    if name not in _LOG_WEIGHTS or depth == 0:
        return []
    parts = [_log_abs_from_parts(derivation, operand, depth - 1) for operand in producer.invars]
    if not any(parts):
        return []
    plain = lambda operand: [(1, lambda: log_abs(cells[operand].value))]
    weighted = zip(_LOG_WEIGHTS[name], producer.invars, parts)
    return [
        (weight * sign, log) for weight, operand, logs in weighted for sign, log in logs or plain(operand)
    ]


def invert_composition(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    if outputs[0].given is not NONE:
        derivation.expand(equation, COMPOSITIONS[equation.primitive.name])


def invert_bound(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    """`max`, `min` and `clamp` are the identity where the ranges show that the bound is never met."""
    name = equation.primitive.name
    for index, _ in solvable(derivation, equation):
        x, *limits = (
            derivation.ranges[var] for var in (equation.invars[index], *_others(equation.invars, index))
        )
        above = name == "min" or x.low >= limits[0].high
        below = name == "max" or x.high <= limits[-1].low
        if above and below and (name != "clamp" or index == 1):
            derivation.expand(equation, lambda *xs, i=index: vary_like(xs[i], equation.outvars[0].aval))
            return
        derivation.decline(
            equation, f"`{name}` is flat wherever its bound is met", CHOOSE_YOURSELF, impossible=True
        )
