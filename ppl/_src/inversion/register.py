"""Rules for a user's own primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from ppl._src.inversion.jacobian import bare_program
from ppl._src.inversion.registry import BuiltinRule, ildj_registry
from ppl._src.inversion.rules import elementwise
from ppl._src.inversion.rules.formula import Formula, log_abs
from ppl._src.ir.primitives import register_as_elementwise

Function = Callable[..., Any]


def _register(primitive: Primitive, inverses: list[Function | None], ildjs: list[Function | None]) -> None:
    if not isinstance(primitive, Primitive):
        raise TypeError(f"Expected a jax.extend.core.Primitive, but got {type(primitive).__name__}.")
    if (
        primitive.multiple_results
        or not any(inverses)
        or not all(map(callable, filter(None, inverses + ildjs)))
    ):
        raise TypeError("Expected a primitive with one output, and a function for its inverse.")
    elementwise.FORMULAS[primitive] = [
        _formula(primitive, operand, solve, ildj) if solve else None
        for operand, (solve, ildj) in enumerate(zip(inverses, ildjs))
    ]
    ildj_registry[primitive] = BuiltinRule(elementwise.invert)
    register_as_elementwise(primitive.name)


def _formula(primitive: Primitive, operand: int, inverse: Function, ildj: Function | None) -> Formula:
    @functools.cache
    def given(params: tuple[tuple[str, Any], ...]) -> Formula:
        solve = functools.partial(inverse, **dict(params))

        def log_slope(x: Any, y: Any, *known: Any) -> Any:
            if ildj:
                return ildj(y, *known, **dict(params))
            program = bare_program(lambda at: solve(at, *known), y)
            return log_abs(jax.jvp(program, (y,), (jnp.ones_like(y),))[1][0])

        def outside(y: Any, *known: Any) -> Any:
            excused = functools.reduce(jnp.logical_or, map(jnp.isnan, (y, *known)))
            return ~jnp.isfinite(solve(*lax.stop_gradient((y, *known)))) & ~excused

        def point(*known: Any) -> Any:
            """The domain is not declared, so the stand-in is the first of a few numbers that lies in it."""
            found = jnp.asarray(jnp.nan, jnp.result_type(float, *known))
            for guess in (-2.5, -0.5, 2.5, 0.5):
                x = jnp.full_like(found, guess)
                operands = jnp.broadcast_arrays(*known[:operand], x, *known[operand:])
                y = primitive.bind(*lax.stop_gradient(operands), **dict(params))
                found = jnp.where(jnp.isfinite(y), guess, found)
            return found

        return Formula("registered", "registered", solve, log_slope, outside, point=point)

    return elementwise.Parametrised("registered", "registered", inverse, given=given)


def register_elementwise(
    primitive: Primitive, inverse: Function | EllipsisType = ..., ildj: Function | None = None
) -> Any:
    """Makes a one-to-one elementwise primitive of one operand invertible.

    `inverse(y, **params)` gives the operand, or NaN outside the range. `ildj(y, **params)` gives
    log|dx/dy| for each element; by default it is taken from the derivative of `inverse`. Without `inverse`,
    the result is a decorator that takes it.
    """

    def register(inverse: Function) -> Function:
        _register(primitive, [inverse], [ildj])
        return inverse

    if inverse is ...:
        return register
    register(inverse)
    return None


def register_binary(
    primitive: Primitive,
    inverse_left: Function | None = None,
    inverse_right: Function | None = None,
    *,
    ildj_left: Function | None = None,
    ildj_right: Function | None = None,
) -> None:
    """Makes an elementwise primitive `y = primitive(a, b)` invertible when one operand is known.

    `inverse_left(y, b, **params)` gives a, and `inverse_right(y, a, **params)` gives b; leave out a side
    that cannot be recovered. The ILDJs take the same arguments, and default as in `register_elementwise`.
    """
    _register(primitive, [inverse_left, inverse_right], [ildj_left, ildj_right])
