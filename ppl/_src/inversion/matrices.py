"""Solving `x @ matrix = y` for many rows at once, with the log-determinant."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import linalg

from ppl._src.inversion.rules.formula import log_abs
from ppl._src.ir.compat import vary_like


def triangular_log_determinant(matrix: Any) -> Any:
    """NaN if it is singular."""
    diagonal = jnp.diagonal(matrix, 0, -2, -1)
    return jnp.where((diagonal == 0).any(-1), jnp.nan, log_abs(diagonal).sum(-1))


def solve_triangular(matrices: Any, rows: Any, lower: bool) -> tuple[Any, Any]:
    log_determinant = triangular_log_determinant(matrices)
    solved = linalg.triangular_solve(matrices, rows, lower=lower)
    return jnp.where(jnp.isnan(log_determinant)[..., None, None], jnp.nan, solved), log_determinant


def solve(matrices: Any, rows: Any, sizes: Any = 0) -> tuple[Any, Any]:
    """For matrices [v, m, m] and rows [v, n, m]. Both results are NaN where a matrix is singular.

    `sizes` are those of the terms that were added up to make each entry, which set its rounding error.
    """
    dtype = jnp.promote_types(rows.dtype, jnp.float32)  # there is no LU in half precision
    sizes = lax.stop_gradient(jnp.maximum(jnp.abs(matrices), jnp.abs(sizes))).astype(dtype)
    solved, log_determinant = jax.vmap(_solve)(matrices.astype(dtype), rows.astype(dtype), sizes)
    return solved.astype(rows.dtype), log_determinant


def _solve(matrix: Any, rows: Any, sizes: Any) -> tuple[Any, Any]:
    # Pivots are chosen by size, so the equations are first brought to one size. Powers of two lose no digits.
    exponents = jnp.minimum(jnp.frexp(sizes.max(0))[1], -jnp.finfo(sizes.dtype).minexp)
    a, scales = matrix.T, jnp.ldexp(jnp.ones((), sizes.dtype), -exponents)[:, None]
    factors, _, order = linalg.lu(scales * a)
    scales = vary_like(scales, jax.typeof(rows))  # under `shard_map` the solves cannot cast it themselves
    by = functools.partial(linalg.triangular_solve, lax.stop_gradient(factors), left_side=True)

    def forward(b: Any) -> Any:
        return by(by(b[order] * scales[order], lower=True, unit_diagonal=True))

    def transposed(b: Any) -> Any:
        solved = by(by(b, transpose_a=True), lower=True, unit_diagonal=True, transpose_a=True)
        return scales * solved[jnp.argsort(order)]

    # An upper triangle needs no pivoting, so however ill-conditioned it is, only its diagonal can fail.
    cancelled = (jnp.abs(jnp.diagonal(a)) <= 2 * jnp.finfo(a.dtype).eps * jnp.diagonal(sizes)).any()
    singular = jnp.where(jnp.tril(a, -1).any(), _is_singular(sizes.T, forward, transposed), cancelled)
    multiply = lambda x: jnp.matmul(a, x, precision=lax.Precision.HIGHEST)
    solved = lax.custom_linear_solve(multiply, rows.T, lambda _, b: forward(b), lambda _, b: transposed(b)).T
    log_determinant = triangular_log_determinant(factors) + math.log(2) * exponents.sum().astype(a.dtype)
    return jnp.where(singular, jnp.nan, solved), jnp.where(singular, jnp.nan, log_determinant)


def _is_singular(sizes: Any, forward: Any, transposed: Any) -> Any:
    """Whether the least singular value is lost in rounding, once rows and columns are scaled to one size.

    LU of a singular matrix gives small pivots, not zeros. One round of inverse iteration finds that value.
    """
    row_sizes = sizes.max(1, keepdims=True)
    column_sizes = (sizes / row_sizes).max(0, keepdims=True).T
    probe = np.cos(np.arange(1, len(sizes) + 1) ** 2)[:, None].astype(
        sizes.dtype
    )  # any vector with no pattern
    once = column_sizes * forward(row_sizes * probe)
    twice = row_sizes * transposed(column_sizes * once / jnp.linalg.norm(once))
    rounding = 2 * jnp.finfo(sizes.dtype).eps * jnp.linalg.norm(sizes / row_sizes / column_sizes.T)
    return ~(jnp.linalg.norm(twice) * rounding < 1)
