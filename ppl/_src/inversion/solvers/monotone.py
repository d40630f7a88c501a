"""A smooth elementwise map with no closed-form inverse, solved by Newton's method in a bracket.

Proves that the map is analytic on an interval and that its derivative keeps one sign there, by interval
arithmetic. Such a map is strictly monotone unless it is constant. Where the proof needs bounds on traced
values, they are assumed and then checked at run time.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks, slopes
from ppl._src.analysis.intervals import INF, POSITIVE, UNIT, Interval
from ppl._src.analysis.linearity import narrows
from ppl._src.analysis.ranges import Ranges
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.roots import Monotone, root
from ppl._src.inversion.rules.formula import log_abs
from ppl._src.inversion.solvers.regions import Diagonal, Region, square_region
from ppl._src.inversion.terms import any_of

_SPLITS, _FEW_SPLITS = 200, 3  # of the domain: for a proof, and for each trial of some assumptions
_FARTHEST = 4e153  # beyond any root that is sought, and short of where a square overflows
_MAX_ASSUMED = 12  # traced values
_WIDER = (Interval(-1, INF), Interval(-INF, 1), POSITIVE, Interval(-INF, 0), Interval(-1, 1))
_VOUCH = "If it is strictly monotone, say so with `ppl.monotone(f, low=, high=)`."


def _is_proved(
    region: Region, domain: Interval, assumed: dict[Var, Interval], splits: int = _FEW_SPLITS
) -> bool:
    """Intervals overstate a range, but less so as they narrow; so a stretch that is in doubt is halved."""
    derivation, (x,) = region.derivation, region.inputs
    known = {var: assumed.get(var, derivation.ranges[var]) for var in region.leaves}
    largest, graph = min(float(jnp.finfo(x.aval.dtype).max), _FARTHEST), derivation.graph
    waiting, rises, falls = collections.deque([domain]), False, False
    while waiting and not (rises and falls):
        low, high, _ = waiting.popleft()
        bounds = slopes.slope_bounds(region.equations, x, Ranges(graph, {x: Interval(low, high)} | known))
        if bounds is not None and (bounds.low >= 0 or bounds.high <= 0):
            rises, falls = rises or bounds.high > 0, falls or bounds.low < 0
            continue
        # None may mean a pole, which would pass unseen if halving put it at an end.
        if bounds is None or not splits:
            return False
        low, high = max(low, -largest), min(high, largest)
        middle, splits = slopes.halfway(low, high), splits - 1
        waiting += [Interval(low, middle), Interval(middle, high)]
    return rises != falls


def _assumptions(region: Region, domain: Interval) -> dict[Var, Interval] | None:
    """Bounds on traced values, as few and as wide as the search finds, under which the proof holds."""
    traced = [var for var in region.leaves if not region.derivation.graph.is_static(var)]
    if _is_proved(region, domain, {}, _SPLITS):
        return {}
    if len(traced) > _MAX_ASSUMED:
        return None
    small = dict.fromkeys(traced, UNIT)
    starts = [small, *(small | {var: Interval(-1, 0)} for var in traced)]
    assumed = next((start for start in starts if _is_proved(region, domain, start)), None)
    for var in traced if assumed else ():
        assert assumed is not None
        rest = {other: interval for other, interval in assumed.items() if other is not var}
        options = [
            rest,
            *(rest | {var: wider} for wider in _WIDER if assumed[var].within(*wider[:2])),
            assumed,
        ]
        assumed = next(option for option in options if _is_proved(region, domain, option))
    return assumed


def inner_points(domain: Interval) -> tuple[float, float]:
    """Two interior points of an interval, in order."""
    low = domain.low if math.isfinite(domain.low) else min(domain.high, 1.0) - 2
    width = domain.high - low if math.isfinite(domain.high) else 2.0
    return low + 0.31 * width, low + 0.73 * width


def _bracket(domain: Interval, dtype: Any) -> list[float]:
    """A bracket just inside the domain's ends, which may be poles, and short of where a square overflows."""
    limits = jnp.finfo(dtype)
    far = math.sqrt(limits.max) / 4
    step = lambda end: max(abs(end) * float(limits.eps), float(limits.tiny))
    return [
        end + way * step(end) if math.isfinite(end) else -way * far for end, way in zip(domain[:2], (1, -1))
    ]


def bracketed_root(
    function: Callable[..., Any], domain: Interval, y: Any, known: Sequence[Any], exact: Any = None
) -> Any:
    """(x, ILDJ, flags) for a strictly monotone elementwise function, in whichever direction it runs."""
    largest, bracket = float(jnp.finfo(y.dtype).max), _bracket(domain, y.dtype)
    at = lambda x: function(jnp.full_like(y, min(max(x, -largest), largest)), *lax.stop_gradient(known))
    (interior, further), near_ends = map(at, inner_points(domain)), list(map(at, bracket))
    # Far from its centre a map may be flat to rounding; then the ends tell its direction.
    is_clear = jnp.abs(further - interior) > 64 * jnp.finfo(y.dtype).eps * jnp.abs(interior)
    sign = jnp.sign(jnp.where(is_clear, further - interior, near_ends[1] - near_ends[0]))
    outside = lost = jnp.zeros_like(y, bool)
    for end, near, outwards in zip(domain[:2], near_ends, (-sign, sign)):
        target, near, limit = outwards * y, outwards * near, outwards * at(end)
        # The end itself may lie past a pole, or overflow.
        limit = jnp.where(limit >= near, limit, jnp.inf if math.isfinite(end) else near)
        outside |= target > limit if math.isfinite(end) else target >= limit
        lost |= (near < target) & (target < limit)  # the root is within rounding of the end
    rising = Monotone(
        lambda x, sign, *rest: sign * function(x, *rest), bracket[0], bracket[1], True, by_newton=True
    )
    fault = ~(jnp.abs(sign) == 1)
    if exact is None:
        x, fault = root(rising, sign * jnp.where(outside, interior, y), sign, *known), fault | lost
    else:
        x = exact
    terms = jnp.where(fault, jnp.nan, -log_abs(rising.slope(x, sign, *known)))
    return jnp.where(fault, jnp.nan, x), terms, outside & ~fault if exact is None else None


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    def is_smooth(step: JaxprEqn) -> bool:
        name = step.primitive.name
        steered = name in ("select_n", "gather", "dynamic_slice", "dynamic_update_slice", "scatter")
        return (
            name in slopes.SMOOTH_PRIMITIVES
            and not narrows(step)
            and not (steered and not derivation.layout(step))
        )

    diagonal = Diagonal.of(square_region(derivation, equation, is_smooth))
    if diagonal is None or len(diagonal.region.equations) < 2:
        return False
    region = diagonal.region
    domain = slopes.natural_domain(region.equations, diagonal.x, derivation.ranges)
    if domain.low >= domain.high or (assumed := _assumptions(region, domain)) is None:
        reason = f"`{equation.primitive.name}` ends a map that reuses a value, and is not shown monotone"
        derivation.decline(equation, reason, _VOUCH)
        return False
    values = dict(zip(region.leaves, region.leaf_values))
    y = diagonal.y
    if diagonal.mask is not masks.ALL:
        y = masks.select(
            diagonal.mask,
            y,
            lax.stop_gradient(diagonal.function(jnp.full_like(y, inner_points(domain)[0]), *values.values())),
        )
    x, terms, outside = bracketed_root(diagonal.function, domain, y, list(values.values()), diagonal.exact)
    breaches = ((values[var] < low) | (values[var] > high) for var, (low, high, _) in assumed.items())
    unproved = any_of(breach if diagonal.order is None else breach.any() for breach in breaches)
    if unproved is not None:
        x, terms = jnp.where(unproved, jnp.nan, x), jnp.where(unproved, jnp.nan, terms)
        outside = outside if outside is None else outside & ~unproved
    proviso = "".join(f", if a traced value lies in [{low:g}, {high:g}]" for low, high, _ in assumed.values())
    wording = Wording(
        f"bracketed Newton: it is monotone on [{domain.low:g}, {domain.high:g}]{proviso}", "-log|f'(x)|"
    )
    return diagonal.give(x, (terms,), outside, wording)
