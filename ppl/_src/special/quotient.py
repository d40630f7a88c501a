"""Division by a scale that many elements share."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def quotient(y: Any, c: Any) -> Any:
    return y / c


@functools.partial(quotient.defjvp, symbolic_zeros=True)
def _quotient_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """The quotient's derivative.

    It is in terms of the result, so that a shared scale's gradient stores fewer arrays than by JAX's rule.
    """
    x, (dy, dc) = quotient(*primals), tangents
    if not isinstance(dc, SymbolicZero):
        dy = x * -dc if isinstance(dy, SymbolicZero) else dy + x * -dc
    return x, dy / primals[1]
