"""The rule for dtype changes that lose nothing."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.analysis.ranges import Interval
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.rules.elementwise import solvable
from ppl._src.inversion.terms import any_of, plus


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _holds(dtype: Any, values: Interval) -> bool:
    """Whether the dtype tells all these values apart. Counts are taken to fit any type of 32 bits."""
    if not values.whole or dtype.kind == "c":
        return False
    if dtype == bool:
        return values.within(0, 1)
    if _is_float(dtype):
        exact = 2 ** (jnp.finfo(dtype).nmant + 1)
        return dtype.itemsize >= 4 or values.within(-exact, exact)
    limits = jnp.iinfo(dtype)
    return values.within(limits.min, limits.max) or (
        limits.bits >= 32 and (limits.min < 0 or values.low >= 0)
    )


def invert(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    (operand,), (y,) = equation.invars, outputs
    source, target = operand.aval.dtype, equation.outvars[0].aval.dtype
    for _, mask in solvable(derivation, equation):
        widens = _is_float(source) and _is_float(target) and jnp.promote_types(source, target) == target
        if not (source == target or widens or _holds(target, derivation.ranges[operand])):
            complex_step = "c" in (source.kind, target.kind)
            what = "passes through complex numbers" if complex_step else "rounds"
            reason = f"`convert_element_type` from {source} to {target} {what}"
            derivation.decline(equation, reason, "Keep one dtype from start to end.", not complex_step)
            return
        x, terms, outside = y.value, y.terms, y.outside
        if _is_float(target) and not _is_float(source):
            x, terms = jnp.round(x), plus(terms, jnp.where(jnp.isnan(x), jnp.nan, 0.0))
        x = x.astype(source)
        # After arithmetic, what is off the integers is caught when the program is run forward on the answer.
        if y.only_moved and not _is_float(source):
            outside = any_of([outside, x.astype(target) != y.value])
        derivation.give(equation, 0, mask, x, terms, outside, Wording("cast back"), y.only_moved)
