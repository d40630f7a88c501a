"""The rule for a smooth, log-concave integrand of standard normals: a product grid, laid over its one peak.

Newton's method finds the peak. Then finer and finer grids are tried until two agree: Gauss-Hermite's, and
after those the trapezoid rule in asinh, which suits a peak with a cliff on one side and a long tail on the
other.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import hermite_e

from ppl._src.density.integrate.gaussian import factors
from ppl._src.density.integrate.numerical.rules import Functions, Rule, Search, log_sum
from ppl._src.ir.summing import dynamic_sum

_HERMITE = (10, 15, 25, 40, 60)  # nodes along each axis
_TRAPEZOID = {1: (100, 200, 400, 800, 1600, 3200, 6400), 2: (100, 200, 400, 800), 3: (100, 150)}
_BATCH = 5  # divides them all
# The prior alone makes the log integrand fall by half the square of the distance from its peak.
_RADIUS = 9.0
_NEWTON_STEPS = 120


@functools.cache
def _hermite_table() -> np.ndarray:
    """The nodes, and the logs of their weights for an integrand that holds the normal density itself."""
    table = np.zeros((2, len(_HERMITE), max(_HERMITE)))
    for rung, size in enumerate(_HERMITE):
        nodes, weights = hermite_e.hermegauss(size)
        table[:, rung, :size] = nodes, np.log(weights) + nodes**2 / 2
    return table


class _Peak(NamedTuple):
    """By block. The columns of `axes` are steps of one standard deviation."""

    centre: Any
    axes: Any
    height: Any


@dataclasses.dataclass(frozen=True)
class Peaks(Rule):
    """Its integrand takes an array with a row for each block."""

    dimensions: int = 1

    @property
    def point(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.count, self.dimensions), self.dtype)

    @property
    def _sizes(self) -> Any:
        return jnp.array([*_HERMITE, *_TRAPEZOID[self.dimensions]], np.int32)

    @property
    def batch(self) -> int:
        return _BATCH**self.dimensions

    def _expansion(self, f: Any, centre: Any, steps: Any) -> tuple[Any, Any, Any]:
        """The value, the slopes and minus the curvatures, in units of the steps.

        They come from differences, since the derivatives of an inner integral would cost more than they give.
        """
        unit, pairs = np.eye(self.dimensions), list(itertools.combinations(range(self.dimensions), 2))
        forward = np.array([*unit, *(unit[i] + unit[j] for i, j in pairs)])
        offsets = np.concatenate([0 * unit[:1], forward, -forward]).astype(self.dtype)
        found = self.over(f, centre + (steps * offsets[:, None, None, :]).sum(-1))
        ahead, behind = jnp.split(found[1:] - found[0], 2)
        bends = -(ahead + behind)
        mixed = {
            pair: (bend - bends[pair[0]] - bends[pair[1]]) / 2
            for pair, bend in zip(pairs, bends[len(unit) :])
        }
        rows = [
            [bends[i] if i == j else mixed[min(i, j), max(i, j)] for j in range(len(unit))]
            for i in range(len(unit))
        ]
        return found[0], ((ahead - behind)[: len(unit)] / 2).T, jnp.moveaxis(jnp.array(rows), -1, 0)

    def _peak(self, f: Any) -> _Peak:
        unit = jnp.broadcast_to(
            jnp.eye(self.dimensions, dtype=self.dtype), (self.count, *[self.dimensions] * 2)
        )

        def step(state: Any) -> Any:
            peak, trial, is_done, count = state
            noise = self.eps * jnp.abs(jnp.nan_to_num(peak.height, neginf=0))
            stride = jnp.maximum(0.5, jnp.sqrt(100 * noise))[:, None, None]
            height, slopes, bends = self._expansion(f, trial, stride * peak.axes)
            lower = factors.cholesky(bends / stride**2)
            is_curved = (jnp.isfinite(lower).all((1, 2)) & (factors.diagonal(lower) > 0).all(1))[
                :, None, None
            ]
            is_finite = jnp.isfinite(bends).all((1, 2), keepdims=True)
            # A stencil on a cliff shows far too much curvature, so the axes shrink by steps.
            lower = jnp.where(is_curved, lower, jnp.where(is_finite, 0.3, 8) * unit)
            excess = jnp.maximum(factors.diagonal(lower).max(1) / 30, 1)[:, None, None]
            pull = jnp.where(is_curved & (excess == 1), factors.divided(lower, slopes[..., None] / stride), 0)
            axes = factors.times(
                peak.axes, factors.divided(jnp.where(excess > 1, 30 * unit, lower), unit, True)
            )
            is_near = (jnp.abs(pull).max((1, 2)) < 0.3 * stride[:, 0, 0]) & (
                jnp.abs(lower - unit).max((1, 2)) < 0.5
            )
            gains = ~is_done & ((height >= peak.height - 0.1 - 8 * noise) | (count == 0))
            pick = lambda new, old: jnp.where(gains.reshape(-1, *[1] * (new.ndim - 1)), new, old)
            following = pick(
                trial + factors.times(axes, pull)[..., 0], peak.centre + (trial - peak.centre) / 4
            )
            is_done |= gains & (is_near | ~jnp.isfinite(height))
            return jax.tree.map(pick, _Peak(trial, axes, height), peak), following, is_done, count + 1

        zeros = jnp.zeros(self.point.shape, self.dtype)
        start = (
            _Peak(zeros, unit, jnp.full(self.count, -jnp.inf, self.dtype)),
            zeros,
            jnp.zeros(self.count, bool),
            0,
        )
        return lax.while_loop(lambda state: ~state[2].all() & (state[3] < _NEWTON_STEPS), step, start)[0]

    def _batch(self, peak: _Peak, rung: Any, index: Any) -> tuple[Any, Any, Any]:
        """Some nodes of one grid, whether each counts, and the logs of their weights in units of the axes."""
        size, flat = self._sizes[rung], index * self.batch + jnp.arange(self.batch, dtype=np.int32)
        digits = jnp.stack([flat // size**axis % size for axis in range(self.dimensions)], -1)[:, None]
        hermite = jnp.asarray(_hermite_table(), self.dtype).at[:, rung, digits].get(mode="clip")
        reach = jnp.arcsinh(_RADIUS / 2 / jnp.linalg.norm(peak.axes, axis=1))
        spacing = 2 * reach / (size - 1).astype(self.dtype)
        t = digits.astype(self.dtype) * spacing - reach
        trapezoid = lambda: jnp.stack([2 * jnp.sinh(t), jnp.log(2 * jnp.cosh(t) * spacing)])
        z, logs = lax.cond(rung < len(_HERMITE), lambda: jnp.broadcast_to(hermite, (2, *t.shape)), trapezoid)
        offsets = (peak.axes * z[:, :, None, :]).sum(-1)
        counts = jnp.square(offsets).sum(-1) < _RADIUS**2
        return peak.centre + jnp.where(counts[..., None], offsets, 0), counts, logs.sum(-1)

    def _batches(self, rung: Any) -> Any:
        return self._sizes[rung] ** self.dimensions // self.batch

    def _log_volume(self, peak: _Peak) -> Any:
        return jnp.log(factors.diagonal(peak.axes)).sum(-1)

    def search(self, functions: Functions) -> Search:
        f = functions.log_integrand
        peak = self._peak(f)
        # The rounding of a node moves the log integrand, and the more so the narrower the peak.
        sharpness = ((1 + jnp.abs(peak.centre)) / factors.diagonal(peak.axes)).sum(-1)
        allowed = self.allowed(peak.height) + jnp.minimum(16 * self.eps * sharpness, 300 * self.tolerance)

        def finer(state: Any) -> Any:
            rung, coarser, _ = state

            def add(index: Any, total: Any) -> Any:
                points, counts, logs = self._batch(peak, rung + 1, index)
                return jnp.logaddexp(
                    total, log_sum(jnp.where(counts, self.over(f, points) - peak.height + logs, -jnp.inf))
                )

            found = lax.fori_loop(0, self._batches(rung + 1), add, jnp.full_like(coarser, -jnp.inf))
            return rung + 1, found, (jnp.abs(found - coarser) <= allowed) | ~jnp.isfinite(peak.height)

        start = jnp.int32(-1), jnp.full(self.count, jnp.nan, self.dtype), jnp.zeros(self.count, bool)
        rung, found, agrees = lax.while_loop(
            lambda s: ~s[2].all() & (s[0] + 1 < len(self._sizes)), finer, start
        )
        value = jnp.where(jnp.isfinite(peak.height), found + self._log_volume(peak), 0) + peak.height
        # The coarser grid has proved good enough, so the derivatives use it.
        return Search(jnp.where(agrees, value, jnp.nan), (peak, jnp.maximum(rung - 1, 0)))

    def _followed(self, f: Any, peak: _Peak) -> _Peak:
        """The peak, which moves with the parameters. Any motion gives the same derivatives.

        But at nodes that stay behind, a narrow peak has large slopes, and in float32 they fail to cancel.
        """
        _, slopes, bends = self._expansion(f, peak.centre, peak.axes)
        lower = factors.cholesky(lax.stop_gradient(bends))
        is_curved = jnp.isfinite(lower).all((1, 2), keepdims=True) & (lower[:, -1:, -1:] > 0)
        lower = jnp.where(is_curved, lower, jnp.eye(self.dimensions, dtype=self.dtype))
        change = jnp.where(is_curved, (slopes - lax.stop_gradient(slopes))[..., None], 0)
        move = factors.divided(lower, factors.divided(lower, change), transposed=True)
        return peak._replace(centre=peak.centre + factors.times(peak.axes, move)[..., 0])

    def total(self, functions: Functions, nodes: Any, shift: Any) -> Any:
        peak, rung = nodes
        peak = self._followed(functions.log_integrand, peak) if self.eps > 1e-10 else peak

        def of_batch(index: Any) -> list[Any]:
            points, counts, logs = self._batch(peak, rung, index)
            weights = jnp.exp(logs + self._log_volume(peak))
            return [self.summed(functions.log_integrand, points, counts, weights, shift)]

        return dynamic_sum(of_batch, self._batches(rung))[0]
