"""A map that looks up its piece among known knots, and is a ratio of quadratics there, or the inverse of one.

This covers linear, quadratic and rational-quadratic splines, whichever way the bin is found. The knots are
whatever x is compared with. Between two of them every choice is fixed, so the map is n(t) / d(t), and x comes
from the quadratic n(t) - y d(t) = 0. The knots are traced, so the proof ends at run time: the answer is NaN
unless each piece is strictly monotone and y has one preimage.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.formula import log_abs
from ppl._src.inversion.solvers import lookups
from ppl._src.inversion.solvers.regions import Diagonal, is_elementwise, square_region
from ppl._src.inversion.solvers.splines.algebra import Piece
from ppl._src.inversion.solvers.splines.plan import NotASpline, Spline, has_flat_piece, plan_of
from ppl._src.inversion.solvers.splines.quadratics import at, root_with_slope
from ppl._src.inversion.solvers.splines.search import piece_around, search
from ppl._src.ir.storing import stored


def _root(piece: Piece, y: Any, outside: Any) -> tuple[Any, Any]:
    """The distance from the piece's centre at which it gives y, and dx/dy there."""
    y, offset, *coefficients = stored(y, piece.offset, *piece.n, *piece.d)
    n, d = coefficients[:3], coefficients[3:]
    y = jnp.where(outside, lax.stop_gradient(n[0] / d[0]), y - offset)
    c, b, a = (top - y * bottom for top, bottom in zip(n, d))
    # At the root, the quadratic's slope is d(t) f'(t), which tells the two roots apart.
    slope = jnp.sign((n[1] * d[0] - n[0] * d[1]) * d[0]) * jnp.sqrt(jnp.maximum(b * b - 4 * a * c, 0))
    t = root_with_slope((c, b, a), slope)
    u, stretch = piece.root.u_at(t) if piece.root else (t, 1)
    return u, stretch * at(d, t) / slope


def _invert(diagonal: Diagonal, y: Any, leaves: list[Any]) -> tuple[Any, Any, Any]:
    spline = Spline(diagonal, plan_of(diagonal.region))
    centre, has_root, outside, fault = search(spline, *lax.stop_gradient((y, leaves)))
    span = -jnp.ones_like(y), jnp.ones_like(y)  # any will do, as the proof is not repeated
    u, slope = _root(piece_around(spline, centre, span, leaves, has_root), y, outside)
    return jnp.where(fault, jnp.nan, centre + u), jnp.where(fault, jnp.nan, log_abs(slope)), outside


def _slope_at(diagonal: Diagonal, y: Any, leaves: list[Any], x: Any) -> tuple[Any, Any, Any]:
    """Where x is at hand, only the proof is needed."""
    spline = Spline(diagonal, plan_of(diagonal.region))
    fault = search(spline, *lax.stop_gradient((y, leaves))).fault
    slope = jax.jvp(lambda x: diagonal.function(x, *leaves), (stored(x, y)[0],), (jnp.ones_like(x),))[1]
    return x, jnp.where(fault, jnp.nan, -log_abs(stored(slope, y)[0])), None


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    allowed = lambda step: step.primitive.name not in ("scan", "while", "cond", "conv_general_dilated")
    region = square_region(derivation, equation, allowed)
    if region is None or derivation.may_be_discrete(region.inputs):
        return False
    searches = [step for step in region.equations if lookups.is_search(step)]
    if searches and all(derivation.cells[step.invars[0]].top() for step in searches):
        return sum(lookups.write_out_search(derivation, step) for step in searches) > 0
    try:
        plan = plan_of(region)
        is_judged = all(map(is_elementwise, region.equations)) and (  # by `pieces`
            all(map(derivation.graph.is_static, region.leaves)) or has_flat_piece(region, plan)
        )
        diagonal = Diagonal.of(region) if plan.tests and not is_judged else None
        if diagonal is None or diagonal.mask is masks.NONE:
            return False
        arrays = diagonal.y, region.leaf_values
        if diagonal.exact is None:
            x, terms, outside = diagonal.traced_once(_invert)(*arrays)
        else:
            x, terms, outside = diagonal.traced_once(_slope_at)(*arrays, diagonal.exact)
    except NotASpline:
        return False
    wording = Wording(
        "the root of a quadratic on the piece that holds y, if every piece is monotone", "-log|f'(x)|"
    )
    return diagonal.give(x, (terms,), outside, wording)
