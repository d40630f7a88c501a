"""Gives a function of arrays a derivative that is made from its whole gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


def with_gradient(function: Callable[..., Any], with_slopes: Callable[..., Any]) -> Callable[..., Any]:
    """The first array of the function's result is a scalar, and any others have no derivative.

    `with_slopes(positions, *arrays)` gives that result, and the scalar's slopes in the arrays there.
    """

    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        moving = [i for i, change in enumerate(tangents) if not isinstance(change, SymbolicZero)]
        result, slopes = with_slopes(moving, *primals)
        (zero, *others), structure = jax.tree.flatten(jax.tree.map(jnp.zeros_like, result))
        terms = (jnp.sum(slope * tangents[i]).real.astype(zero.dtype) for i, slope in zip(moving, slopes))
        return result, jax.tree.unflatten(structure, [sum(terms, zero), *others])

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(derivative, symbolic_zeros=True)
    return wrapped
