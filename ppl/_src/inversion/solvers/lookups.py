"""`jnp.interp` and `jnp.searchsorted`, which tracing keeps as single calls.

A table is inverted by swapping its columns. That needs both to be strictly monotone, which is checked at
run time. It is flat beyond its end knots, so the principal branch lies between them.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.analysis.intervals import Interval
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.formula import log_abs
from ppl._src.inversion.terms import any_of, plus
from ppl._src.ir.markers import batched, lookup_p

MAX_KNOTS = 256  # of a table whose search is written out as comparisons


def _swapped(needed: Interval | None, y: Any, xp: Any, fp: Any, *_: Any) -> tuple[Any, Any, Any]:
    """The inverse of `interp`, by swapping its knots and values.

    `needed` is the range of x, if all of it must lie between the end knots.
    """
    xp, fp = jnp.asarray(xp, y.dtype), jnp.asarray(fp, y.dtype)
    sign = jnp.sign(fp[-1] - fp[0])
    fault = ~((jnp.diff(xp) > 0) & (sign * jnp.diff(fp) > 0)).all()
    if needed is not None:
        fault |= (needed.low < xp[0]) | (needed.high > xp[-1])
    outside = (sign * y < sign * fp[0]) | (sign * y > sign * fp[-1])
    y = jnp.where(outside, (fp[0] + fp[-1]) / 2, y)
    right = jnp.clip(jnp.searchsorted(sign * fp, sign * y, side="right"), 1, len(fp) - 1)
    slope = (jnp.diff(xp) / jnp.diff(fp))[right - 1]
    x = jnp.where(fault, jnp.nan, xp[right - 1] + slope * (y - fp[right - 1]))
    return x, jnp.where(jnp.isnan(x), jnp.nan, log_abs(slope)), outside & ~fault


def invert_interp(derivation: Derivation, equation: JaxprEqn) -> bool:
    if equation.primitive is not lookup_p or equation.params["mark"].name != "interp":
        return False
    (x, *tables), y = (
        (derivation.cells[var] for var in equation.invars),
        derivation.cells[equation.outvars[0]],
    )
    in_axes, mask = equation.params["in_axes"], masks.without(y.given, x.known)
    plain = all(axes[0] == 0 for axes in in_axes) and x.aval.dtype == y.aval.dtype and tables[0].aval.size > 1
    if not plain or mask is masks.NONE or not all(table.top() for table in tables):
        derivation.decline(
            equation, "`interp` can be solved only for its first argument, with both tables known"
        )
        return False
    needed = None if derivation.mode.principal_branch else derivation.ranges[equation.invars[0]]
    if needed and not (
        needed.within(*derivation.ranges[equation.invars[1]][:2]) and math.isfinite(needed.high - needed.low)
    ):
        reason = "`interp` is flat beyond its end knots, and its argument may lie there"
        derivation.decline(equation, reason, "Draw from a bounded range that the knots cover.")
        return False
    x_value, terms, outside = batched(functools.partial(_swapped, needed), in_axes)(
        y.value, *(t.value for t in tables)
    )
    wording = Wording("interpolate with the tables swapped", "-log|slope|")
    derivation.give(equation, 0, mask, x_value, plus(y.terms, terms), any_of([y.outside, outside]), wording)
    return True


def is_search(equation: JaxprEqn) -> bool:
    return equation.primitive is lookup_p and equation.params["mark"].name == "searchsorted"


def write_out_search(derivation: Derivation, equation: JaxprEqn) -> bool:
    """Replaces a search by a count of comparisons. Unsorted knots become NaN, for the solver to see."""
    side = equation.params["mark"].meaning["side"]

    def counted(knots: Any, values: Any) -> list[Any]:
        knots = jnp.where((jnp.diff(knots) < 0).any(), jnp.nan, knots)
        passed = values[..., None] >= knots if side == "right" else values[..., None] > knots
        return [passed.sum(-1, dtype=equation.outvars[0].aval.dtype)]

    shape = list(equation.invars[0].aval.shape)
    for axes in equation.params["in_axes"]:
        shape = [size for axis, size in enumerate(shape) if axis != axes[0]]
    if shape[0] > MAX_KNOTS:
        return False
    derivation.expand(equation, batched(counted, equation.params["in_axes"]))
    return True
