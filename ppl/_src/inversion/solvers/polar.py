"""(r cos a, r sin a): r = hypot, a = atan2, and the ILDJ is -log r.

The principal branch has r > 0 and a in (-pi, pi]. A density needs r to keep one sign, and a to span at
most one turn. Spherical coordinates are this twice.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.masks import ALL, NONE
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.terms import any_of, plus


def _leg(derivation: Derivation, equation: JaxprEqn, wave: str) -> tuple[Var, Var] | None:
    """The radius and the angle of `radius * wave(angle)`."""
    if equation.primitive.name != "mul" or derivation.cells[equation.outvars[0]].given is not ALL:
        return None
    for radius, factor in (equation.invars, equation.invars[::-1]):
        if (step := derivation.graph.maker(factor, [wave])) and _is_free(
            derivation, equation, radius, step.invars[0]
        ):
            return radius, step.invars[0]
    return None


def _is_free(derivation: Derivation, equation: JaxprEqn, *variables: Var) -> bool:
    shape = equation.outvars[0].aval.shape
    return all(derivation.cells[var].known is NONE and var.aval.shape == shape for var in variables)


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    if (
        (pair := _leg(derivation, equation, "cos")) is None
        or pair[0] is pair[1]
        or derivation.may_be_discrete(pair)
    ):
        return False
    partner = next((other for other in derivation.stalled if _leg(derivation, other, "sin") == pair), None)
    if partner is None:
        return False
    radii, angles = (derivation.ranges[var] for var in pair)
    slack = 1 + 4 * float(jnp.finfo(pair[1].aval.dtype).eps)
    one_turn = angles.high - angles.low <= 2 * math.pi * slack
    if not derivation.mode.principal_branch and (radii.low < 0 < radii.high or not one_turn):
        reason = (
            "polar coordinates are many-to-one unless the radius keeps its sign and the angle spans one turn"
        )
        derivation.decline(equation, reason, "Draw them from such ranges, with constant bounds.")
        return False
    if not one_turn and (angles.low > -math.pi or angles.high < math.pi):
        derivation.decline(equation, "the angle spans more than a turn, but not the principal one")
        return False
    across, up = (derivation.cells[end.outvars[0]] for end in (equation, partner))
    sign, origin = -1 if radii.high <= 0 else 1, (across.value == 0) & (up.value == 0)
    x, y = sign * jnp.where(origin, jnp.nan, across.value), sign * up.value  # the origin has no one angle
    length, angle = jnp.hypot(x, y), jnp.arctan2(y, x)
    if one_turn:
        angle -= 2 * math.pi * jnp.round((angle - (angles.low + angles.high) / 2) / (2 * math.pi))
    outside = any_of([across.outside, up.outside])
    derivation.recover(
        equation,
        pair[0],
        ALL,
        sign * length,
        plus(across.terms, -jnp.log(length)),
        outside,
        Wording("hypot", "-log r"),
    )
    derivation.recover(partner, pair[1], ALL, angle, up.terms, outside, Wording("atan2"))
    return True
