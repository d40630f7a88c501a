"""A positive definite matrix of many small blocks, perhaps chained together, with a dense border.

The blocks are eliminated first, all at once or else one after another, and then the border's Schur
complement.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ppl._src.density.integrate.gaussian.factors import cholesky, diagonal, divided, plus_diagonal, times


def _chained(blocks: Any, links: Any) -> Any:
    """The diagonal blocks of a chain's Cholesky factor. For numbers, the slow root stays out of the loop."""
    first = jnp.eye(blocks.shape[1], dtype=blocks.dtype)
    if blocks.shape[1] == 1:
        pivot = lambda before, now: (now[0] - now[1] / before,) * 2
        return jnp.sqrt(lax.scan(pivot, first, (blocks, jnp.square(links)))[1])

    def step(before: Any, now: Any) -> tuple[Any, Any]:
        link = divided(before, now[1].T).T
        return (cholesky(now[0] - times(link, link.T)),) * 2

    return lax.scan(step, first, (blocks, links))[1]


class Bordered(NamedTuple):
    """Such a matrix, or its lower Cholesky factor.

    Attributes:
      blocks: those on the diagonal.
      links: in a chain, those to the left of each, of which the first is zero; else None.
      cross: the border's columns, by block and row; in a factor, its rows transposed.
      corner: the border's own square.
    """

    blocks: Any
    links: Any
    cross: Any
    corner: Any

    def damped(self, damping: Any) -> Bordered:
        raised = lambda square: plus_diagonal(square, damping * (1 + jnp.abs(diagonal(square))))
        return self._replace(blocks=raised(self.blocks), corner=raised(self.corner))

    def factor(self) -> Bordered:
        """It holds NaN if the matrix is not positive definite."""
        if self.links is None:
            lower = Bordered(cholesky(self.blocks), None, None, None)
        else:
            blocks = _chained(self.blocks, self.links)
            first = jnp.eye(blocks.shape[1], dtype=blocks.dtype)
            links = divided(jnp.concatenate([first[None], blocks[:-1]]), self.links.mT).mT
            lower = Bordered(blocks, links, None, None)
        if not self.corner.size:
            return self._replace(blocks=lower.blocks, links=lower.links)
        cross = lower._forward(self.cross)
        flat = cross.reshape(-1, len(self.corner))
        return lower._replace(cross=cross, corner=cholesky(self.corner - times(flat.T, flat)))

    def _swept(self, columns: Any, transposed: bool, carried: Callable[[], Any]) -> Any:
        alone = divided(self.blocks, columns, transposed) if columns.size else columns
        if self.links is None:
            return alone
        step = lambda last, now: (now[0] - times(now[1], last),) * 2
        weights = divided(self.blocks, carried(), transposed)
        return lax.scan(step, jnp.zeros_like(alone[0]), (alone, weights), reverse=transposed)[1]

    def _forward(self, columns: Any) -> Any:
        return self._swept(columns, False, lambda: self.links)

    def whitened(self, local: Any, border: Any) -> tuple[Any, Any]:
        """For a factor, its inverse times a vector in two parts."""
        local = self._forward(local[..., None])[..., 0]
        if border.size:
            border = divided(self.corner, (border - (self.cross * local[..., None]).sum((0, 1)))[:, None])[
                :, 0
            ]
        return local, border

    def coloured(self, local: Any, border: Any) -> tuple[Any, Any]:
        """For a factor, the transpose of its inverse times a vector in two parts."""
        if border.size:
            border = divided(self.corner, border[:, None], True)[:, 0]
            local = local - (self.cross * border).sum(-1)
        return self._swept(local[..., None], True, lambda: jnp.roll(self.links, -1, 0).mT)[..., 0], border

    def half_log_determinants(self) -> tuple[Any, Any]:
        """For a factor: each block's share, and the border's."""
        return jnp.log(diagonal(self.blocks)).sum(-1), jnp.log(diagonal(self.corner)).sum()
