"""Rows that fall into independent blocks: factor models, Gaussian processes, balanced groups.

Each block is  x = W u + sqrt(d) e,  with p rows and q shared draws u, so its covariance is  W W' + diag(d).
That is factorised as it stands, unless q < p and every row has noise of its own. Then, with V = W / sqrt(d),

    M = I + V'V,   u = inverse(M) V' (x / sqrt(d)),
    -2 log p(x) = |x / sqrt(d) - V u|^2 + |u|^2 + log det M + sum(log d) + p log 2 pi,

a sum of squares in which nothing cancels. Blocks with the same coefficients share one factorisation.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl._src.density.integrate.gaussian.factors import (
    applied,
    factorised,
    plus_diagonal,
    refined,
    residual,
    solved,
    stationary,
    times,
)
from ppl._src.density.integrate.gaussian.indexing import places, table_of, width_of
from ppl._src.density.integrate.gaussian.limits import fits, require_room
from ppl._src.density.integrate.gaussian.system import Groups, NormalLaw, System
from ppl._src.special.logarithms import LOG_ROOT_2_PI


class Blocks:
    """The connected parts of a system with no loop, each padded to the size of the largest."""

    def __init__(self, system: System) -> None:
        self._system, shared = system, system.shared
        if system.has_lookups:
            self._groups = Groups(np.zeros(system.size, int), np.where(system.readings(shared), 0, -1), 1)
        else:
            self._groups = system.groups(shared)
        self._rows, self._slots = places(self._groups.rows), places(self._groups.columns)
        self._shape = self._groups.count, width_of(self._rows), width_of(self._slots)
        self._is_noisy = system.has_any(system.noise)
        _, height, width = self._shape
        self._is_thin = width < height and self._is_noisy.all()
        self._side = width if self._is_thin else height

    @property
    def is_singular(self) -> bool:
        """Whether some block has more rows without noise than it has shared draws."""
        rows, columns, count = self._groups
        draws = np.bincount(columns[columns >= 0], minlength=count)
        return bool((np.bincount(rows[~self._is_noisy], minlength=count) > draws).any())

    @property
    def cost(self) -> float:
        count, height, width = self._shape
        return count * self._side * (height * width + self._side**2) if fits(side=self._side) else np.inf

    @property
    def is_padded(self) -> bool:
        return self._shape[0] * self._shape[1] > self._system.size

    @property
    def handicap(self) -> int:
        """How much more the blocks may cost than a joint law, since equal blocks keep a term for each."""
        return 8 if self._shape[0] > 1 and not self.is_padded else 1

    def plan(self) -> NormalLaw:
        system, (count, height, width) = self._system, self._shape
        require_room(count, height, side=self._side)
        table = table_of(self._groups.rows, self._rows, count)
        parameters = system.matrix(system.shared, table, self._slots, width), system.variances(table)
        if self._is_thin:
            return NormalLaw("low-rank normal", table, _by_loadings, parameters)
        require_room(max(map(len, parameters)), height, height)
        return NormalLaw("joint normal", table, by_covariance, parameters)


def by_covariance(x: Any, loadings: Any, variances: Any) -> Any:
    lower, half_log_determinant = factorised(plus_diagonal(times(loadings, loadings.mT), variances))
    return -0.5 * jnp.square(solved(lower, x)).sum(-1) - half_log_determinant - x.shape[-1] * LOG_ROOT_2_PI


def noise_scales(variances: Any, count: int) -> tuple[Any, Any]:
    """One over each standard deviation, and the log of the normal constant for `count` rows."""
    variances = jnp.where(variances > 0, variances, jnp.nan)
    return lax.rsqrt(variances), -count * (0.5 * jnp.log(variances).mean(-1) + LOG_ROOT_2_PI)


def _by_loadings(x: Any, loadings: Any, variances: Any) -> Any:
    scales, constant = noise_scales(variances, x.shape[-1])
    x, loadings = x * scales, loadings * scales[..., None]
    lower, half_log_determinant = factorised(plus_diagonal(times(loadings.mT, loadings), 1))

    def step(start: Any) -> Any:
        rest = x if start is None else residual(x, applied(loadings, start))
        pull = applied(loadings.mT, rest) - (0 if start is None else start)
        return solved(lower, solved(lower, pull), transposed=True) + (0 if start is None else start)

    mode = stationary(refined(step, x.dtype))
    squares = jnp.square(residual(x, applied(loadings, mode))).sum(-1) + jnp.square(mode).sum(-1)
    return constant - 0.5 * squares - half_log_determinant
