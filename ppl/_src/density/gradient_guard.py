"""Keeps NaN out of the gradient at an impossible sample, where stand-ins cannot.

A loop's body runs on each recovered value before that value is checked against its draw's support. So a
step after an impossible one may meet `sqrt(-1)`, and even a zero cotangent then gives NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


def guarded(log_density: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The same function of arrays, with a derivative of zero wherever its value is -inf."""
    log_density = jax.jit(log_density)
    function = jax.custom_jvp(log_density)

    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def of_moving(*values: Any) -> jax.Array:
            moved = dict(zip(moving, values))
            return log_density(*(moved.get(i, primal) for i, primal in enumerate(primals)))

        value, linear = jax.linearize(of_moving, *(primals[i] for i in moving))
        gate = lambda tangent: jnp.where(value == -jnp.inf, 0, tangent)
        return value, gate(linear(*(gate(tangents[i]) for i in moving)))

    function.defjvp(derivative, symbolic_zeros=True)
    return function
