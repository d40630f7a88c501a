"""The inverse of a square map that the user vouches is one-to-one: Newton's method, with halved steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.inversion import jacobian

MAX_STEPS = 200
_HALVINGS = 40
_DRIFT = 1e-3  # of the solution, by which one more step may move it
_ROUNDINGS = 256  # of the numbers that went into an output, by which it may be missed


def _searched(square: jacobian.Dense, y: Any) -> Any:
    """Each step must shrink the residual. The result is NaN unless that ends at the level of rounding."""
    eps, tiny = jnp.finfo(y.dtype).eps, jnp.finfo(y.dtype).tiny
    # The output itself is a good start for a map that is near the identity, but may lie outside the domain.
    starts = jnp.stack([y, jnp.zeros_like(y), jnp.full_like(y, 0.5)])
    outputs = jax.vmap(square.function)(starts)
    plain_size = jnp.abs(y) + jnp.nan_to_num(jnp.abs(outputs[1]), posinf=0) + tiny

    def miss(residual: Any, size: Any) -> Any:
        """Each output counts in proportion to its own size."""
        return jnp.nan_to_num(jnp.linalg.norm(residual / size), nan=jnp.inf, posinf=jnp.inf)

    def linearised(x: Any, residual: Any) -> tuple[Any, Any]:
        """Newton's step, and the size of the numbers behind each output."""
        matrix = square.matrix(x)
        size = plain_size + jnp.nan_to_num(jnp.abs(matrix) @ jnp.abs(x), posinf=0)
        rows = jnp.abs(matrix).max(1) + tiny
        return jnp.linalg.solve(matrix / rows[:, None], residual / rows), size

    def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, residual, _, count = state
        step, size = linearised(x, residual)
        step, before = jnp.where(jnp.isfinite(step).all(), step, residual), miss(residual, size)
        is_tiny = lambda share: (jnp.abs(share * step) <= eps * jnp.abs(x)).all() | (share < 2.0**-_HALVINGS)
        is_poor = lambda trial: ~(miss(trial[1], size) < (1 - 1e-4 * trial[0]) * before) & ~is_tiny(trial[0])
        halved = lambda trial: (trial[0] / 2, square.function(x - trial[0] / 2 * step) - y)
        share, after = lax.while_loop(is_poor, halved, halved((jnp.asarray(2, y.dtype), residual)))
        is_better = miss(after, size) < before
        x, residual = jnp.where(is_better, x - share * step, x), jnp.where(is_better, after, residual)
        return x, residual, is_better, count + 1

    def from_next_start(attempt: tuple[Any, Any]) -> tuple[Any, Any]:
        first = starts[attempt[1]], outputs[attempt[1]] - y, True, 0
        goes_on = lambda state: state[2] & (state[3] < MAX_STEPS) & (state[1] != 0).any()
        x, residual, _, _ = lax.while_loop(goes_on, advance, first)
        step, size = linearised(x, residual)
        # Just outside the range, the residual is small but the next step is not.
        is_still = jnp.abs(step) <= _DRIFT * jnp.abs(x).max() + _ROUNDINGS * eps
        is_root = (is_still & (jnp.abs(residual) <= _ROUNDINGS * eps * size)).all()
        return jnp.where(is_root, x, jnp.nan), attempt[1] + 1

    has_failed = lambda attempt: jnp.isnan(attempt[0]).any() & (attempt[1] < len(starts))
    return lax.while_loop(has_failed, from_next_start, (jnp.full_like(y, jnp.nan), 0))[0]


def root(function: Callable[..., Any], y: Any, known: Sequence[Any]) -> Any:
    """The x at which `function(*known, x)` is y, with implicit derivatives in y and in what is known."""
    square_at = lambda known: jacobian.dense(functools.partial(function, *known), y)
    if not (square := square_at(known)).is_reverse_only:
        solve_linear = lambda linear, b: jnp.linalg.solve(jax.jacfwd(linear)(jnp.zeros_like(b)), b)
        search = lambda _, start: _searched(square_at(lax.stop_gradient(known)), lax.stop_gradient(start))
        return lax.custom_root(
            lambda x: square.function(x) - y.ravel(), y.ravel(), search, solve_linear
        ).reshape(y.shape)

    @jax.custom_vjp
    def solved(known: Sequence[Any], y: Any) -> Any:
        return _searched(square_at(known), y.ravel())

    def forward(known: Sequence[Any], y: Any) -> tuple[Any, Any]:
        return (x := solved(known, y)), (known, x)

    def backward(saved: Any, cotangent: Any) -> tuple[Any, Any]:
        known, x = saved
        of_y = jnp.linalg.solve(square_at(known).matrix(x).T, cotangent)
        return jax.vjp(lambda known: square_at(known).function(x), known)[1](-of_y)[0], of_y.reshape(y.shape)

    solved.defvjp(forward, backward)
    return solved(list(known), y).reshape(y.shape)
