"""Walks a spline's pieces from left to right, proving each monotone, to find the one that holds y."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.inversion.solvers.splines.algebra import SEAM, Piece, at, keeps_sign
from ppl._src.inversion.solvers.splines.plan import Spline
from ppl._src.ir.compat import vary_like

_RISES, _FALLS, _BELOW, _ABOVE = 1, 2, 4, 8  # a piece that is not monotone both rises and falls
_SPLITS = 3  # for each piece, where a choice changes between two knots


class Found(NamedTuple):
    middle: Any
    radius: Any
    outside: Any
    fault: Any


class _Walk(NamedTuple):
    low: Any  # of the next piece
    limit: Any  # where a choice within that piece was seen to change
    nearest: Any  # the least distance from y to a piece's outputs, which is negative within them
    second: Any
    middle: Any
    radius: Any
    seen: Any
    size: Any  # of the largest finite output at a knot


def piece_around(
    spline: Spline, middle: Any, span: Any, leaves: Sequence[Any]
) -> tuple[Piece, dict[Any, Any]]:
    values = spline.diagonal.region.program.values(vary_like(middle, spline.diagonal.x.aval), *leaves)
    return Piece(spline, values, middle, span), values


def _surveyed(piece: Piece, left: Any, right: Any, slack: Any) -> tuple[Any, ...]:
    """A piece's least and greatest outputs, whether it exists, and its direction unless it is too narrow."""
    n, d, inner = piece.n, piece.d, piece.t_at((left + slack, right - slack))
    slope = [n[1] * d[0] - n[0] * d[1], 2 * (n[2] * d[0] - n[0] * d[2]), n[2] * d[1] - n[1] * d[2]]
    is_line = (n[2] == 0) & (d[1] == 0) & (d[2] == 0)
    is_bent = jnp.isfinite(right - left) & keeps_sign(slope, inner) & keeps_sign(d, inner)
    sound = (is_line | is_bent) & piece.is_steady & (d[0] != 0) & (jnp.abs(slope[0]) > 0)
    start, stop = (
        jnp.where(jnp.isinf(t), jnp.where(slope[0] > 0, t, -t), piece.offset + at(n, t) / at(d, t))
        for t in piece.t_at((left, right))
    )
    # Knots that differ by rounding, as a cumulative sum's last does from its bound, may enclose nonsense.
    is_wide = right - left > 4 * slack
    exists = is_wide | ((right > left) & sound & ~jnp.isnan(stop - start))
    direction = jnp.where(sound, jnp.where(slope[0] > 0, _RISES, _FALLS), _RISES | _FALLS)
    return jnp.minimum(start, stop), jnp.maximum(start, stop), exists, jnp.where(is_wide, direction, 0)


def search(spline: Spline, y: Any, leaves: Sequence[Any]) -> Found:
    """The loop reads stored knots. Else XLA might compute one twice, with a false piece between roundings."""
    first, last = map(float, spline.diagonal.region.derivation.ranges[spline.diagonal.x][:2])
    stacks, eps = spline.knots(leaves), jnp.finfo(y.dtype).eps
    knots = lambda: (knot for stack in stacks for knot in stack)
    finite = lambda value: jnp.where(jnp.isinf(value), 0, jnp.abs(value))
    slack = 32 * eps * functools.reduce(jnp.maximum, map(finite, knots()))
    splits = []

    def step(walk: _Walk) -> _Walk:
        low, high = walk.low, walk.limit
        for knot in knots():
            high = jnp.where((low < knot) & (knot < high), knot, high)
        far = jnp.where(jnp.isinf(low), high - 1 - jnp.abs(high), low + 1 + jnp.abs(low))
        middle = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), (low + high) / 2, far)
        left, right = low - middle, high - middle
        piece, _ = piece_around(spline, middle, (left + slack, right - slack), leaves)
        least, greatest, exists, direction = _surveyed(piece, left, right, slack)
        limit = walk.limit
        if piece.root and piece.changes:  # a quadratic's root has two stable forms, chosen by a sign
            splits.append(True)
            inside = (jnp.where((left + slack < u) & (u < right - slack), u, jnp.inf) for u in piece.changes)
            change = middle + functools.reduce(jnp.minimum, inside)
            again = ~piece.is_steady & (low < change) & (change < high)
            limit, high = jnp.where(again, change, last), jnp.where(again, low, high)
            exists, direction = exists & ~again, jnp.where(again, 0, direction)
        distance = jnp.where(exists, jnp.maximum(least - y, y - greatest), jnp.inf)
        is_nearest = exists & (distance <= walk.nearest)
        sides = jnp.where(exists & (least < y), _BELOW, 0) | jnp.where(exists & (y < greatest), _ABOVE, 0)
        return _Walk(
            high,
            limit,
            jnp.minimum(walk.nearest, distance),
            jnp.minimum(walk.second, jnp.maximum(walk.nearest, distance)),
            jnp.where(is_nearest, middle, walk.middle),
            jnp.where(is_nearest, (right - left) / 2, walk.radius) if piece.root else walk.radius,
            walk.seen | (direction | sides).astype(walk.seen.dtype),
            jnp.maximum(walk.size, jnp.where(exists, jnp.maximum(finite(least), finite(greatest)), 0)),
        )

    full = lambda value, dtype=y.dtype: vary_like(jnp.full(y.shape, value, dtype), spline.diagonal.x.aval)
    start = _Walk(*map(full, (first, last, jnp.inf, jnp.inf, 0, 0)), full(0, jnp.int32), full(0))
    advance, count = jax.jit(step, inline=True), sum(map(len, stacks)) + 1
    advance.trace(start)
    if splits:
        goes_on = lambda state: (state[0] < (2 * _SPLITS + 1) * count) & (state[1].low < last).any()
        walk = lax.while_loop(goes_on, lambda state: (state[0] + 1, advance(state[1])), (0, start))[1]
    else:
        walk = lax.fori_loop(0, count, lambda _, walk: advance(walk), start)
    has = lambda bits: walk.seen & bits == bits
    # Steep pieces magnify the rounding of their knots, so they meet less exactly.
    rounding = 8 * eps * walk.size
    fault = has(_RISES | _FALLS) | (walk.second < -SEAM * rounding) | (walk.low < last)
    fault |= jnp.isnan(slack) | jnp.isnan(y)
    outside = (walk.nearest > jnp.where(has(_BELOW | _ABOVE), SEAM, 1) * rounding) & ~fault
    return Found(walk.middle, walk.radius, outside, fault)
