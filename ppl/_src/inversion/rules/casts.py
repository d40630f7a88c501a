"""The rule for dtype changes that lose nothing."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.analysis.ranges import Interval
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.rules.elementwise import fits, solvable
from ppl._src.inversion.terms import any_of, plus


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _exact_up_to(dtype: Any) -> int:
    return 2 ** (jnp.finfo(dtype).nmant + 1)


def _holds(source: Any, target: Any, values: Interval) -> bool:
    """Whether the target type tells all these values apart, or `_merged` can check that it does."""
    if not values.is_integer or target.kind == "c":
        return False
    if target.kind == "b":
        return values.within(0, 1)
    if _is_float(target):
        return target.itemsize >= 4 or values.within(-_exact_up_to(target), _exact_up_to(target))
    return (source.kind in "iu" and source.itemsize <= target.itemsize) or fits(values, target)


def _merged(y: Any, source: Any, values: Interval) -> Any:
    """Where a float is so large that several of the possible integers round to it."""
    low, high = values.low, values.high
    if source.kind in "iu":
        low, high = max(low, float(jnp.iinfo(source).min)), min(high, float(jnp.iinfo(source).max))
    return (jnp.abs(y) >= float(_exact_up_to(y.dtype))) & (low <= y) & (y <= high) & jnp.isfinite(y)


def invert(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    (operand,), (y,) = equation.invars, outputs
    source, target = operand.aval.dtype, equation.outvars[0].aval.dtype
    for _, mask in solvable(derivation, equation):
        widens = _is_float(source) and _is_float(target) and jnp.promote_types(source, target) == target
        if not (source == target or widens or _holds(source, target, derivation.ranges[operand])):
            complex_step = "c" in (source.kind, target.kind)
            what = "passes through complex numbers" if complex_step else "rounds"
            reason = f"`convert_element_type` from {source} to {target} {what}"
            derivation.decline(equation, reason, "Keep one dtype from start to end.", not complex_step)
            return
        x, terms, outside = y.value, y.terms, y.outside
        if _is_float(target) and not _is_float(source):
            x, terms = jnp.round(x), plus(terms, jnp.where(jnp.isnan(x), jnp.nan, 0.0))
        if _is_float(target) and not (source == target or widens):
            values = derivation.ranges[operand]
            if not values.within(-_exact_up_to(target), _exact_up_to(target)):
                terms = plus(terms, jnp.where(_merged(y.value, source, values), jnp.nan, 0.0))
        x = x.astype(source)
        # After arithmetic, what is off the integers is caught when the program is run forward on the answer.
        if y.only_moved and not _is_float(source):
            outside = any_of([outside, x.astype(target) != y.value])
        derivation.give(equation, 0, mask, x, terms, outside, Wording("cast back"), y.only_moved)
