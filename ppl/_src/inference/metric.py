"""The sampler's metric, as a linear change of coordinates that makes the posterior nearly round.

It is BlackJAX's estimate from draws and their gradients, which is exact for a Gaussian posterior as soon as
the draws span it.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.extra import optional

MAX_DENSE = 64  # dimensions; beyond this, only a few directions are adapted to
_LOW_RANK, _MAX_LOW_RANK = 8, 2000  # directions; and dimensions, beyond which they take too long to find
_MAX_MISFIT = 3.0  # beyond it, the long steps that correlations allow would diverge
_CUTOFF = 1.2  # a direction whose variance is off by a smaller factor is left as it is
_MAX_DRAWS = 512  # in one estimate, unless the rank needs more


class Metric(NamedTuple):
    """It stretches some orthonormal `directions`, and then each coordinate by its scale."""

    scales: Any
    directions: Any
    stretches: Any

    def _stretched(self, vectors: Any, stretches: Any) -> Any:
        if not self.directions.size:
            return vectors
        return vectors + (vectors @ self.directions.T * (stretches - 1)) @ self.directions

    def move(self, steps: Any) -> Any:
        """The change of position for these steps in the round coordinates."""
        return self.scales * self._stretched(steps, self.stretches)

    def round_slope(self, gradient: Any) -> Any:
        return self._stretched(self.scales * gradient, self.stretches)

    def gradient(self, round_slope: Any) -> Any:
        return self._stretched(round_slope, 1 / self.stretches) / self.scales


class Estimator:
    def __init__(self, size: int, dense_mass: bool | None) -> None:
        usual = size if size <= MAX_DENSE else _LOW_RANK if size <= _MAX_LOW_RANK else 0
        self._size, self.rank = size, usual if dense_mass is None else size * dense_mass
        self._worst_misfit = np.inf if dense_mass else _MAX_MISFIT
        self._capacity = max(_MAX_DRAWS, 2 * self.rank)

    def diagonal(self, scales: np.ndarray) -> Metric:
        return Metric(
            scales, np.zeros((self.rank, self._size), scales.dtype), np.ones(self.rank, scales.dtype)
        )

    @functools.cached_property
    def _estimate(self) -> Any:
        estimate = optional("blackjax.adaptation.metric_estimators").fisher_score_low_rank
        rows = jax.ShapeDtypeStruct((self._capacity, self._size), float)
        return compiled_quickly(functools.partial(estimate, max_rank=self.rank, cutoff=_CUTOFF), rows, rows)

    def __call__(self, draws: np.ndarray, gradients: np.ndarray) -> Metric | None:
        """From arrays by chain and step. None if the draws are too much alike to tell."""
        dtype, count = draws.dtype, draws.size // self._size
        rows = np.unique(np.linspace(0, count - 1, self._capacity).astype(int))
        about_means = lambda each: (each - each.mean(1, float, keepdims=True)).reshape(count, -1)[rows]
        draws, gradients = about_means(draws), about_means(gradients)
        draws, gradients = draws - draws.mean(0), gradients - gradients.mean(0)
        spread, steepness = draws.std(0), gradients.std(0)
        if not (np.isfinite(spread * steepness) & (spread > 0)).all():
            return None
        # A gradient may be constant, as in the tail of an exponential.
        gradients = gradients * spread
        gradients = np.where(steepness * spread < 0.01, draws / spread, gradients)
        diagonal = self.diagonal((spread / np.sqrt(gradients.std(0))).astype(dtype))
        if not self.rank:
            return diagonal
        # The estimator has absolute floors, so it gets standard units. Rows of zeros change nothing.
        pair = [np.pad(x, [(0, self._capacity - len(rows)), (0, 0)]) for x in (draws / spread, gradients)]
        with jax.enable_x64(True):
            scales, directions, variances = jax.device_get(self._estimate(*pair))
        found = Metric(scales, directions.T, np.sqrt(variances))
        if not _misfit(found, draws / spread, gradients) < self._worst_misfit:
            return diagonal
        return Metric(*(part.astype(dtype) for part in found._replace(scales=spread * scales)))


def _misfit(metric: Metric, draws: np.ndarray, gradients: np.ndarray) -> float:
    """It is 1 for a Gaussian under its own covariance, and far more where the posterior bends."""
    inverse = Metric(1 / metric.scales, metric.directions, 1 / metric.stretches)
    return float(np.mean(metric.round_slope(gradients) ** 2) * np.mean(inverse.round_slope(draws) ** 2))
