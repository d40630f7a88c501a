"""The rule for a hidden count: a grid closes in on the values that matter, and those are all summed."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.density.integrate.numerical.rules import Functions, Rule, Search, bounds_between, log_sum
from ppl._src.density.integrate.numerical.switches import NONE
from ppl._src.ir.summing import dynamic_sum

MAX_TERMS = 2**20  # that matter, for one block
_GRID, _BATCH, _ROUNDS = 64, 16, 12
_MARGIN = 25  # in logs, by which the likelihood between two points of the grid may pass the best that is seen


class Counts(Rule):
    def _narrowed(self, functions: Functions, points: Any) -> tuple[Any, Any, Any]:
        """The first and last of the points between which the sum may matter, and the best."""
        logs, guides = (self.over(f, points) for f in functions[:2])
        is_possible = jnp.isfinite(logs)
        finite = jnp.where(is_possible, logs, -jnp.inf)
        top, widths = finite.max(0), jnp.diff(points, axis=0)
        # Impossible points say nothing of their neighbours, which may lie on a lattice. The prior still does.
        likelihood = jnp.where(is_possible, logs - guides, -jnp.inf).max(0)
        priors = bounds_between(points, jnp.nan_to_num(guides, nan=-jnp.inf, neginf=-jnp.inf))
        bounds = jnp.where(
            is_possible[:-1] & is_possible[1:], bounds_between(points, finite), priors + likelihood + _MARGIN
        )
        matters = (bounds + jnp.log(widths) > top + math.log(self.tolerance / _GRID / 100)) & (widths > 0)
        blind = priors > priors.max(0) - 4 * _MARGIN
        if functions.flip:
            blind |= self.over(functions.flip, points[:-1], points[1:]) != NONE
        matters = jnp.where(is_possible.any(0), matters, blind)
        best = jnp.take_along_axis(points, finite.argmax(0)[None], 0)[0]
        return jnp.where(matters, points[:-1], best).min(0), jnp.where(matters, points[1:], best).max(0), best

    def _batch(self, nodes: Any, index: Any) -> tuple[Any, Any]:
        first, last, best = nodes
        points = first + (index * _BATCH + jnp.arange(_BATCH, dtype=np.int32)).astype(self.dtype)[:, None]
        return jnp.where(points <= last, points, best), points <= last

    def _batches(self, nodes: Any) -> Any:
        return (nodes[1] - nodes[0]).max().astype(np.int32) // _BATCH + 1

    def search(self, functions: Functions) -> Search:
        greatest = min(2.0**30, 1 / self.eps)
        spaced = np.concatenate([np.arange(16), np.geomspace(16, greatest, _GRID - 16).round()]).astype(
            self.dtype
        )
        fractions = np.linspace(0, 1, _GRID, dtype=self.dtype)[:, None]

        def closer(state: Any) -> Any:
            (first, last, _), _, count = state
            points = jnp.where(count == 0, spaced[:, None], first + jnp.round((last - first) * fractions))
            found = self._narrowed(functions, points)
            return (
                found,
                ((last - first > 2 * (found[1] - found[0])) & (found[1] - found[0] > 2 * _GRID)).any(),
                count + 1,
            )

        zeros = jnp.zeros(self.count, self.dtype)
        start = (zeros, zeros + greatest, zeros), True, 0
        first, last, best = lax.while_loop(lambda state: state[1] & (state[2] < _ROUNDS), closer, start)[0]
        is_good = (last - first < MAX_TERMS) & (last < greatest)
        nodes = jnp.where(is_good, first, best), jnp.where(is_good, last, best), best

        def add(index: Any, total: Any) -> Any:
            points, counts = self._batch(nodes, index)
            return jnp.logaddexp(
                total, log_sum(jnp.where(counts, self.over(functions.log_integrand, points), -jnp.inf))
            )

        value = lax.fori_loop(0, self._batches(nodes), add, zeros - jnp.inf)
        return Search(jnp.where(is_good, value, jnp.nan), nodes)

    def total(self, functions: Functions, nodes: Any, shift: Any) -> Any:
        def of_batch(index: Any) -> list[Any]:
            points, counts = self._batch(nodes, index)
            return [self.summed(functions.log_integrand, points, counts, jnp.ones_like(points), shift)]

        return dynamic_sum(of_batch, self._batches(nodes))[0]
