"""Rules for a product with, or a solve by, a known square matrix: x = A⁻¹y, with ILDJ -log|det A|.

The matrix is factorised once, however many vectors it is applied to; a triangular one not at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE
from ppl._src.analysis.sparsity import nonzero
from ppl._src.inversion import matrices
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.rules.moves import carried
from ppl._src.inversion.terms import any_of, collapsed, plus
from ppl._src.ir.compat import opened
from ppl._src.ir.flatten import flatten
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import is_float


def _lone_unknown(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> int | None:
    """The one unknown operand, if it is wholly unknown and the one output is wholly given."""
    unknown = [i for i, cell in enumerate(inputs) if not cell.top()]
    if (
        len(unknown) != 1
        or len(outputs) != 1
        or outputs[0].given is not ALL
        or inputs[unknown[0]].known is not NONE
    ):
        return None
    name, x, y = equation.primitive.name, equation.invars[unknown[0]], equation.outvars[0]
    if x.aval.size != y.aval.size:
        derivation.decline(equation, f"`{name}` takes {x.aval.size} unknown numbers to {y.aval.size}")
    elif not is_float(x.aval) or jnp.promote_types(x.aval.dtype, y.aval.dtype) != y.aval.dtype:
        derivation.decline(
            equation, f"`{name}` from {x.aval.dtype} to {y.aval.dtype}", "Keep to one real float dtype."
        )
    elif derivation.may_be_discrete([x]):
        derivation.decline(equation, f"`{name}` mixes the elements of a draw that has no density in volume")
    else:
        return unknown[0]
    return None


def _grouped(array: Any, groups: Sequence[Sequence[int]]) -> Any:
    """The array with each group of axes merged into one."""
    moved = array.transpose([axis for group in groups for axis in group])
    return moved.reshape([math.prod(array.shape[axis] for axis in group) for group in groups])


def _ungrouped(array: Any, groups: Sequence[Sequence[int]], shape: Sequence[int]) -> Any:
    order = [axis for group in groups for axis in group]
    return array.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def invert_dot(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    if (index := _lone_unknown(derivation, equation, inputs, outputs)) is None:
        return
    (y,), x_var, w_var = outputs, equation.invars[index], equation.invars[1 - index]
    contracting, batch = equation.params["dimension_numbers"]
    free = [
        [a for a in range(v.aval.ndim) if a not in (*c, *b)]
        for v, c, b in zip(equation.invars, contracting, batch)
    ]
    shared, first, second = np.split(np.arange(y.aval.ndim), np.cumsum([len(batch[0]), len(free[0])]))
    y_groups = [group.tolist() for group in (shared, *((second, first) if index else (first, second)))]
    x_groups = [batch[index], free[index], contracting[index]]
    w_groups = [batch[1 - index], contracting[1 - index], free[1 - index]]
    matrix, rows = (
        _grouped(jnp.asarray(inputs[1 - index].value, y.aval.dtype), w_groups),
        _grouped(y.value, y_groups),
    )

    pattern = nonzero(derivation.graph, w_var)
    pattern = (
        np.ones((2, 2), bool)
        if pattern is ALL
        else _grouped(masks.broadcast(pattern, w_var.aval.shape), w_groups)
    )
    if (lower := not np.triu(pattern, 1).any()) or not np.tril(pattern, -1).any():
        (solved, log_determinant), method = (
            matrices.solve_triangular(matrix, rows, lower),
            "substitution: it is triangular",
        )
    else:
        (solved, log_determinant), method = matrices.solve(matrix, rows), "LU, with a run-time test of rank"

    back = lambda array: _ungrouped(jnp.broadcast_to(array, rows.shape), x_groups, x_var.aval.shape)
    _, terms, _ = carried(y, lambda array: back(_grouped(array, y_groups)))
    share = -log_determinant[:, None, None] / rows.shape[-1]
    outside = derivation.stand_ins([w_var])
    if y.outside is not None:
        by_row = _grouped(jnp.broadcast_to(y.outside, y.aval.shape), y_groups).any(-1, keepdims=True)
        outside = any_of([outside, back(by_row)])
    terms = plus(terms, share.reshape(()) if share.size == 1 else back(share))
    wording = Wording(f"solve by {method}", "-log|det c| for each vector")
    derivation.give(equation, index, ALL, back(solved).astype(x_var.aval.dtype), terms, outside, wording)


def _give_product(
    derivation: Derivation, equation: JaxprEqn, index: int, multiply: Callable[[Any], Any], share: Any
) -> None:
    y = derivation.cells[equation.outvars[0]]
    # A NaN spreads through a product just as far as a stand-in does.
    outside = (
        None
        if y.outside is None
        else jnp.isnan(multiply(jnp.where(y.outside, jnp.nan, jnp.zeros_like(y.value))))
    )
    x = jnp.where(jnp.isnan(share), jnp.nan, multiply(y.value))
    derivation.give(
        equation, index, ALL, x, plus(y.terms, share), outside, Wording("c @ y", "log|det c| for each vector")
    )


def invert_triangular_solve(
    derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells
) -> None:
    if _lone_unknown(derivation, equation, inputs, outputs) != 1:
        return
    params = equation.params
    matrix = (jnp.tril if params["lower"] else jnp.triu)(inputs[0].value)
    size = matrix.shape[-1]
    if params["unit_diagonal"]:
        matrix = jnp.where(np.eye(size, dtype=bool), 1, matrix)
    matrix = matrix.mT if params["transpose_a"] else matrix
    multiply = lambda y: jnp.matmul(
        *((matrix, y) if params["left_side"] else (y, matrix)), precision=lax.Precision.HIGHEST
    )
    _give_product(
        derivation, equation, 1, multiply, matrices.triangular_log_determinant(matrix)[..., None, None] / size
    )


def invert_linear_solve(derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
    """Inverts a solve by LU. An iterative solve is approximate, and a Cholesky one reads half its matrix."""
    index, jaxprs = _lone_unknown(derivation, equation, inputs, outputs), equation.params["jaxprs"]
    if index != len(inputs) - 1:
        return
    count, y = equation.params["const_lengths"].matvec, outputs[0].value
    if (
        not {"triangular_solve", "gather"} <= (used := vocabulary(opened(jaxprs.solve)[0].eqns))
        or "while" in used
    ):
        reason = "`custom_linear_solve` is not a solve by LU"
        derivation.decline(equation, reason, "Use `jnp.linalg.solve`, `cho_solve` or `solve_triangular`.")
        return
    # The solve undoes the product, so the product's forward terms are the solve's inverse terms.
    product = flatten(jaxprs.matvec, site=equation.source_info).pruned()
    known = [cell.value for cell in inputs[:count]]
    values = product.values(*known, y)
    inner = Derivation(product, derivation.rule_for, derivation.mode, values, derivation.solvers)
    for var in product.inputs[:count]:
        inner.know(var, values[var])
    inner.observe(product.outputs[0], values[product.outputs[0]])
    inner.run()
    if (cell := inner.cells[product.inputs[count]]).given is ALL:
        _give_product(derivation, equation, index, lambda y: product(*known, y)[0], -collapsed(cell.terms))
