"""A sum of independent normal draws is one normal draw:  m + sum(c[i] z[i]) = m + sqrt(sum(c[i]^2)) z.

This holds element by element, if nothing else reads the draws and no two elements share one. It needs no
sample, so the result can be censored or rounded like any other normal draw.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.analysis.linearity import is_affine
from ppl._src.density.integrate.gaussian.integral import is_within_one_plate, replacements
from ppl._src.density.integrate.gaussian.propagation import SUMS
from ppl._src.density.integrate.gaussian.regions import AffineRegion
from ppl._src.density.integrate.gaussian.silence import may_be_silenced
from ppl._src.density.model import Model
from ppl._src.density.transforms.gates import gated
from ppl._src.ir.flatten import Builder
from ppl._src.ir.primitives import IDENTITIES
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.continuous import NORMAL

MERGING = {*SUMS, "reduce_sum", "dot_general"}
_PASSED = {
    *(*MERGING, *IDENTITIES, "neg", "mul", "div", "convert_element_type"),
    *("slice", "squeeze", "reshape", "transpose", "broadcast_in_dim"),
}


def merged(model: Model, end: JaxprEqn) -> Offer:
    """The sum that ends at this equation, as `mean + sd * z`."""

    def admits(equation: JaxprEqn) -> bool:
        """Whether the equation passes draws on, and its result is not broadcast by its readers."""
        (var, *others), readers = equation.outvars, model.readers[equation.outvars[0]]
        is_passed = (equation.primitive.name in _PASSED and not others) or model.is_draw(equation, NORMAL)
        return is_passed and all(
            reader and reader.outvars[0].aval.size <= var.aval.size for reader in readers
        )

    behind = model.private([end], admits)
    normals = [equation for equation in behind if model.is_draw(equation, NORMAL)]
    if sum(draw.outvars[0].aval.size for draw in normals) <= end.outvars[0].aval.size:
        return None
    if (region := _sum_ending_at(behind, normals)) is None:
        return None
    keys, builder = [draw.invars[0] for draw in region.draws], Builder()
    if not is_within_one_plate(model.plates, region, keys):
        return None
    times = gated if may_be_silenced(model, region) else jnp.multiply
    found = replacements(builder, model.graph, region, keys, elementwise_only=True, times=times)
    return model.define(builder, found) if found else None


def _sum_ending_at(behind: Sequence[JaxprEqn], draws: Sequence[JaxprEqn]) -> AffineRegion | None:
    """The region of the draws in which the last equation is affine, if that equation adds some of them."""
    end = behind[-1]
    while draws:
        reached = {draw.outvars[0]: {draw} for draw in draws}
        steps, nonlinear = [], set()
        for equation in behind:
            if sources := set().union(*(reached.get(var, ()) for var in equation.invars)):
                reached[equation.outvars[0]] = sources
                steps.append(equation)
                nonlinear |= set() if is_affine(equation, reached) else sources
        if not nonlinear:
            adds = end.primitive.name not in SUMS or all(var in reached for var in end.invars)
            return AffineRegion(draws, (), steps, end.outvars) if adds else None
        draws = [draw for draw in draws if draw not in nonlinear]
    return None
