"""Walks a spline's pieces from left to right, proving each monotone, to find the one that holds y."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.inversion.solvers.splines.algebra import Piece
from ppl._src.inversion.solvers.splines.plan import Spline
from ppl._src.inversion.solvers.splines.quadratics import SEAM, at, keeps_sign
from ppl._src.ir.compat import vary_like

# Bits. A piece that is not monotone both rises and falls.
_RISES, _FALLS, _BELOW, _ABOVE, _EXISTS, _CURVED = 1, 2, 4, 8, 16, 32
_PLAIN = 0.318  # near zero, and no number that a program would single out
_SPLITS = 3  # for each piece, where a choice changes between two knots


class Found(NamedTuple):
    middle: Any
    has_root: Any  # whether the piece is shown to hold a quadratic's root
    outside: Any
    fault: Any


class _Seen(NamedTuple):
    """What the pieces so far show about y."""

    nearest: Any  # the least distance from y to a piece's outputs, which is negative within them
    second: Any
    middle: Any
    has_root: Any
    kinds: Any
    seam: Any  # the widest


class _Survey(NamedTuple):
    """One piece."""

    middle: Any
    has_root: Any
    start: Any  # its outputs at the two ends
    stop: Any
    blur: Any  # how far the rounding of its input may have moved those
    kind: Any


def piece_around(
    spline: Spline, middle: Any, span: Any, leaves: Sequence[Any], has_root: Any = None
) -> Piece:
    values = spline.diagonal.region.program.values(vary_like(middle, spline.diagonal.x.aval), *leaves)
    return Piece(spline, values, middle, span, has_root)


def _well_inside(low: Any, high: Any) -> Any:
    """The middle; but in a wide piece a point near zero, or small values would lose their digits."""
    margin = lambda end: jnp.minimum((high - low) / 2, 1 + _finite(end))
    return jnp.minimum(jnp.maximum(_PLAIN, low + margin(low)), high - margin(high))


def _surveyed(piece: Piece, middle: Any, left: Any, right: Any, slack: Any) -> tuple[Any, ...]:
    """A piece's outputs at its ends; and whether it exists, with its direction unless it is too narrow."""
    n, d, inner = piece.n, piece.d, piece.inner
    slope = [n[1] * d[0] - n[0] * d[1], 2 * (n[2] * d[0] - n[0] * d[2]), n[2] * d[1] - n[1] * d[2]]
    (n0, n1, n2), (d0, d1, d2) = ([jnp.abs(c) for c in part] for part in (n, d))
    cancelled = (
        at([n1 * d0 + n0 * d1, n2 * d0 + n0 * d2, n2 * d1 + n1 * d2], jnp.maximum(-inner[0], inner[1])) / 16
    )
    is_line = (n[2] == 0) & (d[1] == 0) & (d[2] == 0)
    is_bent = jnp.isfinite(right - left) & keeps_sign(slope, inner, cancelled) & keeps_sign(d, inner)
    sound = (is_line | is_bent) & piece.is_steady & (d[0] != 0) & (jnp.abs(slope[0]) > 0)
    ends = [piece.root.t_at(u) if piece.root else (u, 0) for u in (left, right)]
    start, stop = (
        jnp.where(jnp.isinf(t), jnp.where(slope[0] > 0, t, -t), piece.offset + at(n, t) / at(d, t))
        for t, _ in ends
    )
    eps = jnp.finfo(left.dtype).eps
    doubt = jnp.maximum(ends[0][1], ends[1][1]) if piece.root else 8 * eps * jnp.abs(middle)
    blur = jnp.abs(slope[0] / d[0] ** 2) * doubt
    if piece.root:  # u may fall as t rises
        slope[0] *= jnp.sign(piece.root.u_at(0)[1])
    # Knots that differ by rounding, as a cumulative sum's last does from its bound, may enclose nonsense.
    is_wide = (right - left > 4 * slack) | (sound & (right - left > SEAM * eps * jnp.abs(middle)))
    direction = jnp.where(sound, jnp.where(slope[0] > 0, _RISES, _FALLS), _RISES | _FALLS)
    narrow = jnp.where((right > left) & sound, _EXISTS, 0)
    kind = jnp.where(is_wide, direction | _EXISTS, narrow) | (
        _CURVED if piece.root else jnp.where(is_line, 0, _CURVED)
    )
    return start, stop, blur, kind.astype(jnp.int32)


def _finite(value: Any) -> Any:
    return jnp.where(jnp.isinf(value), 0, jnp.abs(value))


def _with(seen: _Seen, piece: _Survey, y: Any) -> _Seen:
    least, greatest = jnp.minimum(piece.start, piece.stop), jnp.maximum(piece.start, piece.stop)
    exists = (piece.kind & (_RISES | _FALLS) > 0) | ((piece.kind & _EXISTS > 0) & ~jnp.isnan(least))
    # Steep curves magnify the rounding of their knots, so they meet less exactly than lines do.
    roundings = 8 * jnp.finfo(y.dtype).eps * jnp.where(piece.kind & _CURVED, SEAM, 4).astype(y.dtype)
    seam = piece.blur + roundings * jnp.maximum(_finite(least), _finite(greatest))
    distance = jnp.where(exists, jnp.maximum(least - y, y - greatest), jnp.inf)
    is_nearest = exists & (distance <= seen.nearest)
    sides = jnp.where(exists & (least < y), _BELOW, 0) | jnp.where(exists & (y < greatest), _ABOVE, 0)
    return _Seen(
        jnp.minimum(seen.nearest, distance),
        jnp.minimum(seen.second, jnp.maximum(seen.nearest, distance)),
        jnp.where(is_nearest, piece.middle, seen.middle),
        jnp.where(is_nearest, piece.has_root, seen.has_root),
        seen.kinds | piece.kind | sides.astype(jnp.int32),
        jnp.maximum(seen.seam, jnp.where(exists, seam, 0)),
    )


def search(spline: Spline, y: Any, leaves: Sequence[Any]) -> Found:
    """The loop reads stored knots. Else XLA might compute one twice, with a false piece between roundings."""
    first, last = map(float, spline.diagonal.region.derivation.ranges[spline.diagonal.x][:2])
    stacks, eps = spline.knots(leaves), jnp.finfo(y.dtype).eps
    knots = lambda: (knot for stack in stacks for knot in stack)
    slack = 32 * eps * functools.reduce(jnp.maximum, map(_finite, knots()))
    splits = []

    def step(low: Any, limit: Any, before: _Survey, seen: _Seen) -> tuple[Any, Any, _Survey, _Seen]:
        """A survey is read a step late, so that XLA does not repeat it for each of its readers."""
        high = limit
        for knot in knots():
            high = jnp.where((low < knot) & (knot < high), knot, high)
        middle = _well_inside(low, high)
        left, right = low - middle, high - middle
        span = jnp.minimum(left + slack, left / 2), jnp.maximum(right - slack, right / 2)
        piece = piece_around(spline, middle, span, leaves)
        start, stop, blur, kind = _surveyed(piece, middle, left, right, slack)
        if piece.root and piece.changes:  # a quadratic's root has two stable forms, chosen by a sign
            splits.append(True)
            inside = (jnp.where((span[0] < u) & (u < span[1]), u, jnp.inf) for u in piece.changes)
            change = middle + functools.reduce(jnp.minimum, inside)
            again = ~piece.is_steady & (low < change) & (change < high)
            limit, high, kind = (jnp.where(again, *pair) for pair in ((change, last), (low, high), (0, kind)))
        has_root = piece.root.holds if piece.root else before.has_root
        return (
            high,
            limit,
            _Survey(middle, has_root, start, stop, blur, kind),
            _with(seen, before, y),
        )

    full = lambda value, dtype=y.dtype: vary_like(jnp.full(y.shape, value, dtype), spline.diagonal.x.aval)
    zero, none, no, far = full(0), full(0, jnp.int32), full(False, bool), full(jnp.inf)
    state = (
        full(first),
        full(last),
        _Survey(zero, no, zero, zero, zero, none),
        _Seen(far, far, zero, no, none, zero),
    )
    advance, count = jax.jit(step, inline=True), sum(map(len, stacks)) + 1
    advance.trace(*state)
    if splits:
        goes_on = lambda turn: (turn[0] < (2 * _SPLITS + 1) * count) & (turn[1][0] < last).any()
        state = lax.while_loop(goes_on, lambda turn: (turn[0] + 1, advance(*turn[1])), (0, state))[1]
    else:
        state = lax.fori_loop(0, count, lambda _, state: advance(*state), state)
    seen = _with(state[3], state[2], y)
    has = lambda kinds: seen.kinds & kinds == kinds
    fault = has(_RISES | _FALLS) | (seen.second < -seen.seam) | (state[0] < last)
    fault |= jnp.isnan(slack) | jnp.isnan(seen.nearest)
    outside = (seen.nearest > seen.seam / jnp.where(has(_BELOW | _ABOVE), 1, 16)) & ~fault
    return Found(seen.middle, seen.has_root, outside, fault)
