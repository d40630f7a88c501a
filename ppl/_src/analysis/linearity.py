"""The one test of linearity."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import moved_operands
from ppl._src.ir.primitives import Kind, traits_of

_is_inexact = functools.cache(lambda dtype: jnp.issubdtype(dtype, jnp.inexact))


def narrows(equation: JaxprEqn) -> bool:
    """Whether the equation is a cast that rounds a float."""
    if equation.primitive.name != "convert_element_type":
        return False
    before, after = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    return jnp.issubdtype(before, jnp.inexact) and jnp.promote_types(before, after) != after


def is_affine_at(equation: JaxprEqn, positions: Collection[int]) -> bool:
    """Whether the result is affine in the operands at these positions, whatever values the others have."""
    kind, linear = traits_of(equation)
    arrays = [*equation.outvars, *(equation.invars[i] for i in positions)]
    if len(equation.outvars) != 1 or not all(_is_inexact(v.aval.dtype) for v in arrays):
        return False
    if equation.primitive.name == "custom_linear_solve":
        return all(i >= sum(equation.params["const_lengths"]) for i in positions)
    if kind is Kind.REDUCING and equation.invars[0].aval.size == equation.outvars[0].aval.size:
        return True
    if narrows(equation) or (kind is Kind.WRITING and not moved_operands(equation)):
        return False
    return any(all(i in group for i in positions) for group in linear)


def is_affine(equation: JaxprEqn, unknown: Container[Var]) -> bool:
    """Whether the result is affine in those of its operands that are `unknown`."""
    return is_affine_at(equation, [i for i, var in enumerate(equation.invars) if var in unknown])
