"""(r cos a, r sin a): r = hypot, a = atan2, and the ILDJ is -log r.

The principal branch has r > 0 and a in (-pi, pi]. A density needs r to keep one sign, and a to span at
most one turn. Spherical coordinates are this twice.
"""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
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


def _on_a_circle(derivation: Derivation, cosine: JaxprEqn) -> bool:
    """(cos a, sin a), where outputs may outnumber inputs."""
    (angle,), cells = cosine.invars, derivation.cells
    sine = next((e for e in derivation.stalled if e.primitive.name == "sin" and e.invars[0] is angle), None)
    if sine is None:
        return False
    across, up = cells[cosine.outvars[0]], cells[sine.outvars[0]]
    low, high, _ = derivation.ranges[angle]
    mask = masks.without(masks.both(across.known, up.known), cells[angle].known)
    if mask is NONE or (high - low > 2.001 * math.pi and (low > -math.pi or high < math.pi)):
        return False
    found = jnp.arctan2(up.value, masks.select(mask, across.value, 1))
    found = _nearest_turn(found, low, high) if high - low <= 2.001 * math.pi else found
    derivation.recover(cosine, angle, mask, found, (), any_of([across.outside, up.outside]), Wording("atan2"))
    return True


def _nearest_turn(angle: Any, low: float, high: float) -> Any:
    return angle - 2 * math.pi * jnp.round((angle - (low + high) / 2) / (2 * math.pi))


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    if equation.primitive.name == "cos" and derivation.mode.has_surplus:
        return _on_a_circle(derivation, equation)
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
    takes_any = derivation.mode.principal_branch or derivation.mode.has_surplus
    if not takes_any and (radii.low < 0 < radii.high or not one_turn):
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
        angle = _nearest_turn(angle, angles.low, angles.high)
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
