"""The general rule for one hidden real: Gauss-Legendre panels in t = asinh(u), split where they are needed.

A panel is split if its Legendre coefficients have not died out, if its logs point to a peak between two
nodes, or if a switch flips within it. It is then cut just where that flips, and the cut moves with the
parameters. Nodes crowd quadratically towards such an edge, which also removes a square root's singularity.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import legendre

from ppl._src.density.integrate.numerical.rules import Functions, Rule, Search, bounds_between, log_sum
from ppl._src.density.integrate.numerical.switches import NONE
from ppl._src.ir.summing import dynamic_sum

_ORDER = 20
_ROOTS, _WEIGHTS = legendre.leggauss(_ORDER)
_NODES, _WEIGHTS = (_ROOTS + 1) / 2, _WEIGHTS / 2
# Two more samples at each end give its value and slope.
_SAMPLES = np.concatenate(
    [[_NODES[0] / 2**12, _NODES[0] / 2**6], _NODES, [1 - _NODES[0] / 2**6, 1 - _NODES[0] / 2**12]]
)
_basis = lambda x: legendre.legvander(x, _ORDER - 1) * np.sqrt(2 * np.arange(_ORDER) + 1)
_COEFFICIENTS = _basis(_ROOTS).T * _WEIGHTS
# From the values at the nodes: the mean, four middle and four last coefficients, and the values at the ends.
_SUMMARY = np.concatenate(
    [_COEFFICIENTS[[0, *range(8, 12), *range(16, 20)]], _basis(2 * _SAMPLES[[0, -1]] - 1) @ _COEFFICIENTS]
)
_BITS = np.arange(_ORDER + 2, dtype=np.int32)[:, None]
_FIRST_CUTS = (-2.61, 0.113, 2.67)  # no round numbers, at which an edge is likely to lie
_REACH = {4: 40.0, 8: 80.0}  # by the bytes of a float
_UNFORCED = 32  # panels, past which a flip that does no visible harm is left uncut
_UNLIKELY = 40  # a stretch that may hide some support is not searched if its log chance is this far down


class _Panel(NamedTuple):
    """Its ends; and the logs of its mean in t, its error, and the guide's mass where it is NaN.

    If a switch flips in it, that does so between `before` and `after`; `stake` is the log of the most mass
    that the panel can have, and `doubt` is the guide's if some of it is impossible.
    """

    low: Any
    high: Any
    mean: Any = -np.inf
    error: Any = np.inf  # until it is evaluated
    lost: Any = -np.inf
    stake: Any = -np.inf
    doubt: Any = -np.inf
    before: Any = 0.0
    after: Any = 0.0


class _Marks(NamedTuple):
    """The switches at a panel's ends and within it, and a bit for each node, and then end, that counts."""

    low: Any = NONE
    high: Any = NONE
    inside: Any = NONE
    bits: Any = 0


class _State(NamedTuple):
    panels: Any  # by field, panel and block
    marks: Any
    used: Any
    chosen: Any  # the panel to work on, or -1
    best: Any  # the greatest log integrand so far, and its t


class _Points(NamedTuple):
    """Samples along a panel, and the slope of t in the fraction of the way, over the panel's width."""

    t: Any
    u: Any
    slopes: Any


def _spread(fractions: np.ndarray, low: Any, high: Any, marks: _Marks) -> _Points:
    """Each is measured from the nearer end, so that it keeps its digits and does not stray past that."""
    s, (is_low, is_high) = fractions[:, None], (end != NONE for end in marks[:2])
    cases = [is_low & is_high, is_low, is_high, jnp.ones_like(is_low)]
    pick = lambda *options: jnp.select(cases, [x.astype(low.dtype) for x in options])
    end = jnp.where(s > 0.5, high, low)
    step = (high - low) * pick(*(x - (s > 0.5) for x in (s * s * (3 - 2 * s), s * s, s * (2 - s), s)))
    short = jnp.where(jnp.abs(step) < 0.25, step, 0)
    near = jnp.sinh(end) + 2 * jnp.cosh(end + short / 2) * jnp.sinh(short / 2)
    u = jnp.where(jnp.abs(step) < 0.25, near, jnp.sinh(end + step))
    return _Points(end + step, u, pick(6 * s * (1 - s), 2 * s, 2 - 2 * s, s**0))


def _in_t(function: Any) -> Any:
    """Makes a log density in u one in t. It still takes u."""
    return lambda u: function(u) + jnp.log1p(jnp.square(u)) / 2


def _packed(record: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return jnp.stack([jnp.broadcast_to(jnp.asarray(field, dtype), shape) for field in record])


class Panels(Rule):
    @property
    def room(self) -> int:
        """The most panels that a block may have."""
        return int(np.clip(2**21 // self.count, 48, 192))

    @property
    def _reach(self) -> float:
        return _REACH[np.dtype(self.dtype).itemsize]

    def _error(self, logs: Any, has_edges: Any) -> tuple[Any, Any]:
        """The logs of the mean of some samples and of its error."""
        top = jnp.nan_to_num(logs.max(0), neginf=0)
        values = jnp.exp(logs - top)
        found = jnp.matmul(_SUMMARY.astype(self.dtype), values[2:-2], precision=lax.Precision.HIGHEST)
        mean, middle, last = found[0], jnp.abs(found[1:5]).max(0), jnp.abs(found[5:9]).max(0)
        # Coefficients that are small and do not fall are the integrand's own rounding.
        plateau = jnp.where(last > middle / 5, min(3000 * self.eps, 40 * self.tolerance), 0)
        noise = mean * (4 * self.eps * (1 + jnp.abs(top)) + plateau)
        tail = jnp.maximum(last - noise, 0) * jnp.sqrt(4 * last / jnp.maximum(middle, 4 * last + 1e-30))
        misfit = jnp.where(has_edges, 0, jnp.abs(found[9:] - values[np.array([0, -1])])).sum(0)
        error = tail + jnp.maximum(misfit * _NODES[0].item() - noise, 0)
        return log_sum(logs[2:-2] + np.log(_WEIGHTS)[:, None].astype(self.dtype)), top + jnp.log(error)

    def _evaluated(self, functions: Functions, panel: _Panel, marks: _Marks) -> tuple[_Panel, _Marks, Any]:
        """The panel with all its fields, and its best sample."""
        t, u, slopes = _spread(_SAMPLES, panel.low, panel.high, marks)
        width, has_edges = panel.high - panel.low, jnp.stack(marks[:2]) != NONE
        logs, guides = (self.over(_in_t(f), u) for f in functions[:2])
        is_bad, index = ~(logs < jnp.inf), np.arange(len(_SAMPLES))[:, None]
        logs = jnp.where(is_bad, -jnp.inf, logs)
        # Rounding may put the samples next to an edge on it, or past it.
        is_sure = ~((index < 2) & has_edges[0]) & ~((index >= _ORDER + 2) & has_edges[1])
        is_bad, weighted = is_bad & is_sure, logs + jnp.log(slopes)
        mean, error = self._error(weighted, has_edges)
        bound = jnp.maximum(
            bounds_between(_SAMPLES[:, None].astype(self.dtype), weighted)[1:-1].max(0), weighted.max(0)
        )
        is_resolved = bound <= weighted[2:-2].max(0) + 1 + 64 * self.eps * jnp.abs(mean)
        error = jnp.where(is_resolved | (bound == -jnp.inf), error, jnp.maximum(error, bound)) + jnp.log(
            width
        )
        # The integrand must have died out before the range ends, or turns NaN.
        is_end = ((index == 0) & (panel.low == -self._reach)) | (
            (index == _ORDER + 3) & (panel.high == self._reach)
        )
        error = jnp.maximum(error, jnp.where(is_end | is_bad.any(0), logs, -jnp.inf).max(0))
        shares = jnp.log(slopes * width * np.pad(_WEIGHTS, 2, "edge")[:, None].astype(self.dtype))
        guides = jnp.where(jnp.isnan(guides), jnp.where(jnp.abs(t) < 2, 0, -jnp.inf), guides)
        lost = jnp.where(is_bad, guides + shares, -jnp.inf).max(0) + math.log(_ORDER / 4)
        panel = _Panel(panel.low, panel.high, mean, jnp.minimum(error, jnp.finfo(self.dtype).max), lost)
        counts = logs[2:-2] > logs[2:-2].max(0) + 4 * math.log(self.eps)
        counts = jnp.concatenate(
            [counts, logs[np.array([2, -3])] > logs[2:-2].max(0) + math.log(self.tolerance)]
        )
        marks = marks._replace(bits=(counts << _BITS).sum(0, np.int32))
        if functions.flip:
            flips = self.over(functions.flip, u[:-1], u[1:])
            is_new = ~((index[1:] <= 3) & (flips == marks.low)) & ~(
                (index[1:] > _ORDER) & (flips == marks.high)
            )
            does_flip = (flips != NONE) & is_new
            gap = jnp.where(does_flip, np.abs(index[1:] - _ORDER / 2 - 2), np.inf).argmin(0)[None]
            at = lambda array: jnp.take_along_axis(array, gap, 0)[0]
            if_flips = lambda log: jnp.where(does_flip.any(0), log + jnp.log(width), -jnp.inf)
            doubt = jnp.where(((logs == -jnp.inf) & is_sure).any(0), guides.max(0), -jnp.inf)
            panel = panel._replace(
                stake=if_flips(bound), doubt=if_flips(doubt), before=at(t), after=at(t[1:])
            )
            marks = marks._replace(inside=jnp.where(does_flip.any(0), at(flips), NONE))
        best = logs[2:-2].argmax(0)[None] + 2
        return panel, marks, jnp.stack([jnp.take_along_axis(array, best, 0)[0] for array in (logs, t)])

    def _cut(
        self, functions: Functions, panel: _Panel, marks: _Marks, is_wanted: Any
    ) -> tuple[Any, Any, Any]:
        """Where the panel's first part ends and its second begins, and the switch that flips between."""
        middle = _spread(np.array([0.5]), panel.low, panel.high, marks).t[0]
        wide = jnp.sinh((jnp.arcsinh(panel.low) + jnp.arcsinh(panel.high)) / 2)
        middle = jnp.where(panel.high - panel.low > 4, wide, middle)
        if not functions.flip:
            return middle, middle, marks.inside
        flips = is_wanted & (marks.inside != NONE)

        def is_open(before: Any, after: Any) -> Any:
            return flips & (after - before > self.eps * 1e-6) & (jnp.nextafter(before, after) < after)

        def halved(bracket: Any) -> Any:
            before, after, number = bracket
            points = jnp.stack([before, (before + after) / 2, after])
            first, second = self.over(functions.flip, jnp.sinh(points[:2]), jnp.sinh(points[1:]))
            found = jnp.where(first != NONE, first, second)
            following = (
                *jnp.where(first != NONE, points[:2], points[1:]),
                jnp.where(found != NONE, found, number),
            )
            return tuple(jnp.where(is_open(before, after), new, old) for new, old in zip(following, bracket))

        start = panel.before, panel.after, marks.inside
        before, after, number = lax.while_loop(lambda bracket: is_open(*bracket[:2]).any(), halved, start)
        # Rounding may put the integrand's jump a little off its switch, so a cut that near moves with it too.
        is_near = panel.high - panel.low < 4096 * self.eps * (1 + jnp.abs(middle))
        number = jnp.where(~flips & is_near, jnp.minimum(marks.low, marks.high), number)
        return jnp.where(flips, before, middle), jnp.where(flips, after, middle), number

    def _is_tiny(self, panel: _Panel) -> Any:
        return panel.high - panel.low <= 16 * self.eps * jnp.maximum(jnp.abs(panel.high), 1e-6)

    def _doubts(self, panels: _Panel, mass: Any) -> Any:
        return (panels.doubt > jnp.minimum(mass, 0) - _UNLIKELY) & ~self._is_tiny(panels)

    def _choice(self, panels: _Panel, used: Any) -> Any:
        """A panel that is not evaluated, or that with the worst error, or one with a flip, or none."""
        mass, is_tiny = (panels.mean + jnp.log(panels.high - panels.low)).max(0), self._is_tiny(panels)
        threshold = mass + jnp.log(self.allowed(mass) / used)
        is_worth_cutting = self._doubts(panels, mass) | (
            (panels.stake > threshold) & (used < _UNFORCED) & ~is_tiny
        )
        errors = jnp.where(is_tiny & (panels.error < jnp.inf), -jnp.inf, panels.error)
        has_room, worst = used < self.room, errors.max(0)
        cut = jnp.where(has_room & is_worth_cutting.any(0), is_worth_cutting.argmax(0), -1)
        return jnp.where((worst == jnp.inf) | (has_room & (worst > threshold)), errors.argmax(0), cut).astype(
            np.int32
        )

    def _step(self, functions: Functions, state: _State) -> _State:
        """Evaluates one panel in each block. If that was done before, the panel is first split."""
        blocks, shape = np.arange(self.count, dtype=np.int32), (self.count,)
        panel, marks = (
            _Panel(*state.panels[:, state.chosen, blocks]),
            _Marks(*state.marks[:, state.chosen, blocks]),
        )
        splits = (state.chosen >= 0) & (panel.error < jnp.inf)
        before, after, number = self._cut(functions, panel, marks, splits)
        *first, best = self._evaluated(
            functions,
            _Panel(panel.low, jnp.where(splits, before, panel.high)),
            _Marks(marks.low, jnp.where(splits, number, marks.high)),
        )
        second = _Panel(after, panel.high), _Marks(number, marks.high)
        rows = jnp.stack(
            [jnp.where(state.chosen < 0, self.room, state.chosen), jnp.where(splits, state.used, self.room)]
        )
        panels, all_marks = (
            table.at[:, rows, blocks].set(
                jnp.stack([_packed(x, shape, table.dtype) for x in new], 1), mode="drop"
            )
            for table, *new in zip(state[:2], first, second)
        )
        used, best = state.used + splits, jnp.where(best[0] > state.best[0], best, state.best)
        return _State(panels, all_marks, used, self._choice(_Panel(*panels), used.astype(self.dtype)), best)

    def search(self, functions: Functions) -> Search:
        cuts, shape = np.array([-self._reach, *_FIRST_CUTS, self._reach]), (self.room, self.count)
        column = lambda x, rest=0.0: np.pad(x, (0, self.room - len(x)), constant_values=rest)[:, None]
        first = _Panel(
            column(cuts[:-1]), column(cuts[1:]), error=column(np.full(len(cuts) - 1, np.inf), -np.inf)
        )
        used, chosen = (jnp.full(self.count, x, np.int32) for x in (len(cuts) - 1, 0))
        best = _packed([-np.inf, 0.55], shape[1:], self.dtype)
        state = _State(
            _packed(first, shape, self.dtype), _packed(_Marks(), shape, np.int32), used, chosen, best
        )
        state = lax.while_loop(lambda s: (s.chosen >= 0).any(), lambda s: self._step(functions, s), state)
        panels, marks = _Panel(*state.panels), _Marks(*state.marks)
        widths = jnp.log(panels.high - panels.low)
        value = log_sum(panels.mean + widths)
        allowed = self.allowed(value)
        is_good = (log_sum(panels.error) <= value + jnp.log(allowed)) & ~self._doubts(panels, value).any(0)
        is_good &= panels.lost.max(0) <= math.log(self.tolerance)
        is_plain = (marks.low == NONE) & (marks.high == NONE) & (panels.error > -jnp.inf)
        roughness = jnp.exp(jnp.where(is_plain, panels.error - widths, -jnp.inf).max(0) - panels.mean.max(0))
        counts = panels.mean + jnp.maximum(widths, 0) > value + jnp.log(jnp.minimum(allowed, 1) / 1e4)
        kept = _packed(marks._replace(bits=jnp.where(counts & is_good, marks.bits, 0)), shape, np.int32)
        order = jnp.argsort(kept[3] == 0, axis=0, stable=True)[None]
        nodes = *(jnp.take_along_axis(table, order, 1) for table in (state.panels[:2], kept)), state.best[1]
        has_kink = roughness > 100 * allowed
        return Search(jnp.where(is_good, value, jnp.nan), nodes, has_kink & (roughness > 3e-4), has_kink)

    def _move(self, functions: Functions, start: Any, number: Any, matters: Any) -> Any:
        """Zero, with the slopes of a switch's place to second order; NaN if it has no slope to follow."""
        level = lambda t: functions.level(jnp.sinh(t), number)
        height, slope = lax.stop_gradient(jax.jvp(level, [start], [jnp.ones_like(start)]))
        moves, shift = jnp.isfinite(height) & jnp.isfinite(slope) & (slope != 0), jnp.zeros_like(start)
        for _ in range(2):
            here = level(start + shift)
            shift -= jnp.where(moves, here - lax.stop_gradient(here), 0) / jnp.where(moves, slope, 1)
        matters &= lax.stop_gradient(_in_t(functions.guide)(jnp.sinh(start))) > math.log(10 * self.tolerance)
        return jnp.where((number != NONE) & ~moves & matters, jnp.nan, shift)

    def total(self, functions: Functions, nodes: Any, shift: Any) -> Any:
        all_ends, all_marks, safe = nodes

        def of_panel(index: Any) -> list[Any]:
            ends, marks = all_ends[:, index], _Marks(*all_marks[:, index])
            counts, matter = jnp.split((marks.bits >> _BITS) % 2 == 1, [_ORDER])
            if functions.level:
                numbers = jnp.where(marks.bits == 0, NONE, jnp.stack(marks[:2]))
                # On the edge itself, a later switch may have an infinite slope.
                margin = jnp.minimum(32 * self.eps * (1 + jnp.abs(ends)), (ends[1] - ends[0]) / 4)
                starts = jnp.where(numbers == NONE, safe, ends + jnp.stack([margin[0], -margin[1]]))
                ends += jax.vmap(functools.partial(self._move, functions))(starts, numbers, matter)
            _, u, slopes = _spread(_NODES, ends[0], ends[1], marks)
            u = jnp.where(counts, u, jnp.sinh(safe))
            weights = (ends[1] - ends[0]) * slopes * _WEIGHTS[:, None].astype(self.dtype)
            return [self.summed(_in_t(functions.log_integrand), u, counts, weights, shift)]

        return dynamic_sum(of_panel, (all_marks[3] != 0).sum(0).max())[0]
