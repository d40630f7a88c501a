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

_RISES, _FALLS, _BELOW, _ABOVE, _EXISTS = 1, 2, 4, 8, 16  # a piece that is not monotone both rises and falls
_SPLITS = 3  # for each piece, where a choice changes between two knots


class Found(NamedTuple):
    middle: Any
    radius: Any
    outside: Any
    fault: Any


class _Seen(NamedTuple):
    """What the pieces so far show about y."""

    nearest: Any  # the least distance from y to a piece's outputs, which is negative within them
    second: Any
    middle: Any
    radius: Any
    kinds: Any
    size: Any  # of the largest finite output at a knot


class _Survey(NamedTuple):
    """One piece."""

    middle: Any
    radius: Any
    start: Any  # its outputs at the two ends
    stop: Any
    kind: Any


def piece_around(
    spline: Spline, middle: Any, span: Any, leaves: Sequence[Any]
) -> tuple[Piece, dict[Any, Any]]:
    values = spline.diagonal.region.program.values(vary_like(middle, spline.diagonal.x.aval), *leaves)
    return Piece(spline, values, middle, span), values


def _surveyed(piece: Piece, left: Any, right: Any, slack: Any) -> tuple[Any, ...]:
    """A piece's outputs at its ends; and whether it exists, with its direction unless it is too narrow."""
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
    direction = jnp.where(sound, jnp.where(slope[0] > 0, _RISES, _FALLS), _RISES | _FALLS)
    narrow = jnp.where((right > left) & sound, _EXISTS, 0)
    return start, stop, jnp.where(is_wide, direction | _EXISTS, narrow).astype(jnp.int32)


def _finite(value: Any) -> Any:
    return jnp.where(jnp.isinf(value), 0, jnp.abs(value))


def _with(seen: _Seen, piece: _Survey, y: Any) -> _Seen:
    least, greatest = jnp.minimum(piece.start, piece.stop), jnp.maximum(piece.start, piece.stop)
    exists = (piece.kind > _EXISTS) | ((piece.kind == _EXISTS) & ~jnp.isnan(least))
    distance = jnp.where(exists, jnp.maximum(least - y, y - greatest), jnp.inf)
    is_nearest = exists & (distance <= seen.nearest)
    sides = jnp.where(exists & (least < y), _BELOW, 0) | jnp.where(exists & (y < greatest), _ABOVE, 0)
    return _Seen(
        jnp.minimum(seen.nearest, distance),
        jnp.minimum(seen.second, jnp.maximum(seen.nearest, distance)),
        jnp.where(is_nearest, piece.middle, seen.middle),
        jnp.where(is_nearest, piece.radius, seen.radius),
        seen.kinds | piece.kind | sides.astype(jnp.int32),
        jnp.maximum(seen.size, jnp.where(exists, jnp.maximum(_finite(least), _finite(greatest)), 0)),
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
        far = jnp.where(jnp.isinf(low), high - 1 - jnp.abs(high), low + 1 + jnp.abs(low))
        middle = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), (low + high) / 2, far)
        left, right = low - middle, high - middle
        piece, _ = piece_around(spline, middle, (left + slack, right - slack), leaves)
        start, stop, kind = _surveyed(piece, left, right, slack)
        if piece.root and piece.changes:  # a quadratic's root has two stable forms, chosen by a sign
            splits.append(True)
            inside = (jnp.where((left + slack < u) & (u < right - slack), u, jnp.inf) for u in piece.changes)
            change = middle + functools.reduce(jnp.minimum, inside)
            again = ~piece.is_steady & (low < change) & (change < high)
            limit, high, kind = (jnp.where(again, *pair) for pair in ((change, last), (low, high), (0, kind)))
        return high, limit, _Survey(middle, (right - left) / 2, start, stop, kind), _with(seen, before, y)

    full = lambda value, dtype=y.dtype: vary_like(jnp.full(y.shape, value, dtype), spline.diagonal.x.aval)
    zero, none, far = full(0), full(0, jnp.int32), full(jnp.inf)
    state = (
        full(first),
        full(last),
        _Survey(zero, zero, zero, zero, none),
        _Seen(far, far, zero, zero, none, zero),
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
    # Steep pieces magnify the rounding of their knots, so they meet less exactly.
    rounding = 8 * eps * seen.size
    fault = has(_RISES | _FALLS) | (seen.second < -SEAM * rounding) | (state[0] < last)
    fault |= jnp.isnan(slack) | jnp.isnan(seen.nearest)
    outside = (seen.nearest > jnp.where(has(_BELOW | _ABOVE), SEAM, 1) * rounding) & ~fault
    return Found(seen.middle, seen.radius, outside, fault)
