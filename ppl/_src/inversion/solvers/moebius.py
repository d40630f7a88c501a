"""One value used several times in y = (a x + b) / (c x + d), which includes every affine form.

Proves that the region is elementwise arithmetic of degree one. Then x = (d y - b) / (a - c y), and the
ILDJ is log|a d - b c| - 2 log|a - c y|. It is NaN where a d - b c is lost in rounding, as in x + x - 2 x.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis.linearity import narrows
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.formula import log_abs
from ppl._src.inversion.solvers import fractions
from ppl._src.inversion.solvers.fractions import ONE, UNKNOWN, Fraction
from ppl._src.inversion.solvers.regions import Diagonal, Region, square_region


def _as_fraction(region: Region, leaves: list[Any], signed: bool) -> Fraction | None:
    found = {region.inputs[0]: UNKNOWN} | {
        var: Fraction((value,)) for var, value in zip(region.leaves, leaves)
    }
    for equation in region.equations:
        result = fractions.after(equation, [found[var] for var in equation.invars], 1, signed)
        if result is None:
            return None
        found[equation.outvars[0]] = result
    return found[region.outputs[0]].over_one_denominator()


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    allowed = lambda e: e.primitive.name in fractions.RATIONAL_PRIMITIVES and not narrows(e)
    diagonal = Diagonal.of(square_region(derivation, equation, allowed))
    if diagonal is None or diagonal.order is not None or diagonal.region.is_declined:
        return False
    region, y = diagonal.region, diagonal.y
    if (fraction := _as_fraction(region, region.leaf_values, True)) is None:
        return False
    sizes = _as_fraction(region, [jnp.abs(lax.stop_gradient(value)) for value in region.leaf_values], False)
    assert sizes is not None
    ((b, a), (d, c)), ((size_b, size_a), (size_d, size_c)) = fraction.coefficients(1), sizes.coefficients(1)
    determinant = jnp.asarray(a * d - b * c, y.dtype)
    is_flat = jnp.abs(determinant) <= 2 * jnp.finfo(y.dtype).eps * (size_a * size_d + size_b * size_c)
    log_determinant = jnp.where(is_flat, jnp.nan, log_abs(determinant))
    if fraction.denominator is ONE:
        x, terms, outside, kind = (y - b) / a, (-log_determinant,), None, "affine"
    else:
        outside = a == c * y if diagonal.exact is None else None
        gap = jnp.where(a == c * y, 1, a - c * y)
        log_gap = (
            log_abs(gap) if diagonal.exact is None else log_determinant - log_abs(c * diagonal.exact + d)
        )
        x, terms, kind = (d * y - b) / gap, (log_determinant, -2 * log_gap), "a Moebius map"  # type: ignore[assignment]
    wording = Wording(f"closed form: it is {kind} in x", "log|dx/dy|")
    return diagonal.give(jnp.where(is_flat, jnp.nan, x).astype(y.dtype), terms, outside, wording)
