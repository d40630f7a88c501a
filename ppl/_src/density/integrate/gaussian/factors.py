"""Stacks of small or large positive definite matrices. A stack of one matrix serves any number of vectors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.lax import linalg

UNROLLED = 8  # a product over this many terms is written out, so that it fuses with its neighbours


def times(a: Any, b: Any) -> Any:
    """The matrix product."""
    if 0 < a.shape[-1] <= UNROLLED:
        return functools.reduce(
            jnp.add, (a[..., i : i + 1] * b[..., i : i + 1, :] for i in range(a.shape[-1]))
        )
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def applied(matrices: Any, vectors: Any) -> Any:
    if len(matrices) == 1 and max(vectors.shape) > UNROLLED:
        return jnp.matmul(vectors, matrices[0].T, precision=lax.Precision.HIGHEST)
    return times(matrices, vectors[..., None])[..., 0]


def residual(x: Any, fitted: Any) -> Any:
    """`x - fitted`, rounded once.

    Its error cancels between two paths of the gradient, unless the compiler rounds it anew for each.
    """
    rounded = lambda value: jnp.where(jnp.isnan(value), jnp.nan, value)  # no product is fused across this
    return rounded(x) - rounded(fitted)


def refined(step: Callable[[Any], Any], dtype: Any) -> Any:
    """The mode, by Newton's `step` from None, which stands for zero. One step is exact but for rounding.

    In float32, data far from zero leave their rounding in it, so a second starts from the residuals.
    """
    return step(lax.stop_gradient(step(None))) if dtype == jnp.float32 else step(None)


@jax.custom_jvp
def _without_first_slope(x: Any) -> Any:
    return x


_without_first_slope.defjvp(
    lambda primals, _: (primals[0], SymbolicZero(jax.typeof(primals[0]).to_tangent_aval())),
    symbolic_zeros=True,
)


def stationary(mode: Any) -> Any:
    """The mode, for the function that it minimises. A Hessian passes through it, but a gradient need not.

    In float32 the gradient still does, since that path corrects the mode's rounding.
    """
    return _without_first_slope(mode) if getattr(mode, "dtype", None) == jnp.float64 else mode


def diagonal(matrices: Any) -> Any:
    return matrices[..., 0] if matrices.shape[-1] == 1 else jnp.diagonal(matrices, 0, -2, -1)


def plus_diagonal(matrices: Any, entries: Any) -> Any:
    return matrices + jnp.eye(matrices.shape[-1], dtype=matrices.dtype) * jnp.asarray(entries)[..., None]


def cholesky(matrices: Any) -> Any:
    return (
        jnp.sqrt(matrices) if matrices.shape[-1] == 1 else linalg.cholesky(matrices, symmetrize_input=False)
    )


def divided(lower: Any, columns: Any, transposed: bool = False) -> Any:
    """`inverse(lower) @ columns`, for two stacks of the same length."""
    if lower.shape[-1] == 1:
        return columns / lower
    return linalg.triangular_solve(lower, columns, left_side=True, lower=True, transpose_a=transposed)


def solved(lower: Any, vectors: Any, transposed: bool = False) -> Any:
    if len(lower) == 1 and lower.shape[-1] > 1:
        return divided(lower[0], vectors.T, transposed).T
    return divided(lower, vectors[..., None], transposed)[..., 0]


def factorised(matrices: Any, sizes: Any = None) -> tuple[Any, Any]:
    """The Cholesky factors, and half of each log-determinant, which is NaN for a singular matrix.

    `sizes` are the diagonals before anything was subtracted from them, which set the rounding error.
    """
    lower = cholesky(matrices)
    sizes = diagonal(matrices) if sizes is None else sizes
    lost = is_singular(lax.stop_gradient(lower), lax.stop_gradient(sizes))
    return lower, jnp.where(lost, jnp.nan, jnp.log(diagonal(lower)).sum(-1))


@jax.custom_jvp
def _inverse(matrix: Any, lower: Any) -> Any:
    """A band of columns, from the diagonal down, needs only the factor's last rows. That halves the work."""
    side, width = len(lower), max(256, -(-len(lower) // 5))
    bands = []
    for start in range(0, side, width):
        part, unit = lower[start:, start:], jnp.eye(side - start, min(width, side - start), dtype=lower.dtype)
        bands.append(jnp.pad(divided(part, divided(part, unit), transposed=True), [(start, 0), (0, 0)]))
    inverse = jnp.concatenate(bands, 1)
    return jnp.where(jnp.tri(side, dtype=bool), inverse, inverse.T)


@jax.custom_jvp
def _half_log_determinant(matrix: Any, lower: Any) -> Any:
    return jnp.log(diagonal(lower)).sum()


_inverse.defjvps(lambda change, inverse, *_: -times(inverse, times(change, inverse)), None)
_half_log_determinant.defjvps(lambda change, _, *operands: (_inverse(*operands) * change).sum() / 2, None)


def eliminated(matrix: Any, target: Any, sizes: Any) -> tuple[Any, Any]:
    """The solution of one symmetric system, and half its log-determinant as `factorised` gives it.

    Their slopes are taken from the matrix and not through its factor, which would cost three times as much.
    """
    (lower,), (value,) = factorised(lax.stop_gradient(matrix)[None], lax.stop_gradient(sizes)[None])
    solve = lambda _, b: divided(lower, divided(lower, b[:, None]), transposed=True)[:, 0]
    solution = lax.custom_linear_solve(lambda x: (matrix * x).sum(1), target, solve, symmetric=True)
    return solution, _half_log_determinant(matrix, lower) + 0 * value


def is_singular(lower: Any, sizes: Any) -> Any:
    """Whether the least eigenvalue is lost in rounding, once the diagonal is scaled to one.

    A singular matrix gives small pivots, not zeros. Inverse iteration finds that eigenvalue.
    """
    side, eps = lower.shape[-1], float(jnp.finfo(lower.dtype).eps)
    if side == 1:
        return ~(jnp.square(lower[..., 0, 0]) > 4 * eps * sizes[..., 0])
    scaled = lower * lax.rsqrt(sizes)[..., None]
    probe = jnp.broadcast_to(np.cos(np.arange(1, side + 1) ** 2).astype(lower.dtype), scaled.shape[:-1])
    once = solved(scaled, solved(scaled, probe), transposed=True)
    largest = jnp.square(solved(scaled, once / jnp.linalg.norm(once, axis=-1, keepdims=True))).sum(-1)
    return ~(largest * (4 * side**0.5 * eps) < 1)
