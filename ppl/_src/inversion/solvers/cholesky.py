"""One triangle of y = L Lᵀ, for a lower triangular L: L is y's Cholesky factor.

The ILDJ is -n log 2 - sum((n - i) log L[i, i]). The principal branch has a positive diagonal; a density
needs the program to show that.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.sparsity import nonzero
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.solvers.regions import offered
from ppl._src.inversion.terms import any_of, collapsed


def _factor(derivation: Derivation, equation: JaxprEqn) -> Var | None:
    """L, if the equation is `L @ L.T` over any leading axes."""
    (left, right), (contracting, batch) = equation.invars, equation.params["dimension_numbers"]
    rank, leading = left.aval.ndim, tuple(range(left.aval.ndim - 2))
    right_axis = rank - 1
    if flip := derivation.graph.maker(right, ["transpose"]):
        right, right_axis = flip.invars[0], rank - 2
    swaps = flip is None or tuple(flip.params["permutation"]) == (*leading, rank - 1, rank - 2)
    layout = tuple(map(tuple, (*contracting, *batch))) == ((rank - 1,), (right_axis,), leading, leading)
    return (
        left
        if left is right and rank > 1 and swaps and layout and left.aval.shape[-1] == left.aval.shape[-2]
        else None
    )


def _is_positive(derivation: Derivation, var: Var, mask: Mask) -> bool:
    """Whether the masked elements are positive, followed back through equations that only move them."""
    if mask is NONE or derivation.ranges[var].low >= 0:
        return True
    equation = derivation.graph.producer.get(var)
    if equation and equation.primitive.name == "add":
        parts = (
            (operand, masks.both(mask, nonzero(derivation.graph, operand))) for operand in equation.invars
        )
        return all(v.aval.shape == var.aval.shape and _is_positive(derivation, v, part) for v, part in parts)
    if equation is None or (layout := derivation.layout(equation)) is None:
        return False
    return all(
        _is_positive(derivation, equation.invars[i], layout.backward(i, mask)[0]) for i in layout.operands
    )


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    if equation.primitive.name != "dot_general" or (factor := _factor(derivation, equation)) is None:
        return False
    y, shape = derivation.cells[equation.outvars[0]], factor.aval.shape
    size = shape[-1]
    lower, diagonal = (masks.tidy(masks.broadcast(m, shape)) for m in (np.tri(size), np.eye(size)))
    same = lambda one, other: bool((one == other).all())
    given, unknown = offered(derivation, equation), masks.without(ALL, derivation.cells[factor].known)
    if has_surplus := derivation.mode.has_surplus:  # the other triangle, and any constants, are only checked
        given, unknown = masks.both(y.known, lower), masks.both(unknown, nonzero(derivation.graph, factor))
    if not (same(given, lower) or same(given, np.tri(size, dtype=bool).T)) or not jnp.issubdtype(
        y.aval.dtype, jnp.floating
    ):
        return False
    if (
        not (same(unknown, lower) or (has_surplus and unknown is not NONE))
        or masks.without(nonzero(derivation.graph, factor), lower) is not NONE
    ):
        return False
    if derivation.may_be_discrete([factor]) or not (
        derivation.mode.principal_branch or has_surplus or _is_positive(derivation, factor, diagonal)
    ):
        derivation.decline(equation, "`L @ L.T` is many-to-one unless the diagonal of L is positive")
        return False
    below = lambda array: (
        jnp.broadcast_to(array, shape) if same(given, lower) else jnp.broadcast_to(array, shape).mT
    )
    matrix = jnp.where(lower, below(y.value), below(y.value).mT)
    has_nan = lambda array: jnp.isnan(array).any((-2, -1), keepdims=True)
    outside = has_nan(jnp.linalg.cholesky(lax.stop_gradient(matrix))) & ~has_nan(matrix)
    x = jnp.linalg.cholesky(jnp.where(outside, np.eye(size, dtype=matrix.dtype), matrix))
    powers = (size - np.arange(size)).astype(matrix.dtype)
    added = jnp.where(diagonal, -math.log(2) - powers * jnp.log(jnp.where(diagonal, x, 1)), 0)
    flags = None if y.outside is None else (below(y.outside) & lower).any((-2, -1), keepdims=True)
    wording = Wording("the Cholesky factor", "-n log 2 - sum (n - i) log x[i, i]")
    derivation.recover(
        equation, factor, unknown, x, (below(collapsed(y.terms)) + added,), any_of([flags, outside]), wording
    )
    return True
