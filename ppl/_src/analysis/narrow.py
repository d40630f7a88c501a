"""Runs a program on arrays that are the same along some axes, without spreading them out.

A narrow value has its variable's rank, and length one on such axes. So `log(scales[label])` costs one
logarithm when every label is the same, and its gradient needs no scatter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import axis_after
from ppl._src.ir.compat import vary_like
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, body_of, is_float
from ppl._src.ir.program import Program, attributed_to, bind
from ppl._src.ir.source import definition_of
from ppl._src.special.quotient import quotient

_NO_SHAPE_PARAMETER = {
    *("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "argmin"),
    *("transpose", "squeeze", "dot_general", "gather", "cholesky", "triangular_solve", "cumsum"),
}


def bind_elementwise(equation: JaxprEqn, operands: Sequence[Any], spread: bool = True) -> Any:
    """Binds the equation on operands that broadcast together, whatever shapes it was traced with.

    Without `spread`, scalars stay scalars where the primitive allows it.
    """
    name = equation.primitive.name
    if name not in ELEMENTWISE and name not in ("copy", "stop_gradient"):
        return bind(equation, [_full(x, var) for x, var in zip(operands, equation.invars)])[0]
    shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
    fitting = (shape,) if spread or name in ("select_n", "clamp") else (shape, ())
    aligned = [x if jnp.shape(x) in fitting else jnp.broadcast_to(x, shape) for x in operands]
    return bind(equation, [vary_like(x, var.aval) for x, var in zip(aligned, equation.invars)])[0]


def _full(value: Any, var: Var) -> Any:
    is_full = jnp.shape(value) == var.aval.shape
    return vary_like(value if is_full else jnp.broadcast_to(value, var.aval.shape), var.aval)


def run_narrow(program: Program, inputs: Sequence[Any], elementwise_calls: Sequence[Any]) -> list[Any]:
    """The outputs, narrow where they can be. `elementwise_calls` are `custom_jvp`s that take any shape."""
    calls = {(f.fun.__name__, f.fun.__code__.co_filename): f for f in elementwise_calls}
    graph = Graph(program)

    def binder(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        with attributed_to(equation):
            result = _narrowly(equation, operands, graph, calls)
        return [result] if result is not None else bind(equation, list(map(_full, operands, equation.invars)))

    return program(*inputs, binder=binder)


def _broadcasts_plainly(call: JaxprEqn) -> bool:
    """Whether its operands line up by their last axes. Under `vmap` they need not, though the name stays."""
    is_trailing = lambda dimensions, rank: tuple(dimensions) == tuple(range(rank - len(dimensions), rank))
    return all(
        is_trailing(step.params["broadcast_dimensions"], step.outvars[0].aval.ndim)
        if step.primitive.name == "broadcast_in_dim"
        else step.primitive.name in ELEMENTWISE or step.primitive.name in IDENTITIES
        for step in flatten(body_of(call)).equations
    )


def _narrowly(equation: JaxprEqn, operands: list[Any], graph: Graph, calls: dict[Any, Any]) -> Any | None:
    name, params = equation.primitive.name, equation.params
    if len(equation.outvars) != 1:
        return None
    after = equation.outvars[0].aval.shape
    if name == "broadcast_in_dim" and len(operands) == 1:
        sizes = dict(zip(params["broadcast_dimensions"], jnp.shape(operands[0])))
        narrow = [sizes.get(axis, min(size, 1)) for axis, size in enumerate(after)]
        return lax.broadcast_in_dim(operands[0], narrow, params["broadcast_dimensions"])
    if all(jnp.shape(x) == var.aval.shape for x, var in zip(operands, equation.invars)):
        return None
    if name == "div" and is_float(equation.outvars[0].aval) and np.size(operands[1]) < np.size(operands[0]):
        return quotient(*map(jnp.asarray, operands))
    if name in ELEMENTWISE or name in IDENTITIES:
        return bind_elementwise(equation, operands)
    if name == "custom_jvp_call" and (function := calls.get(definition_of(body_of(equation)))):
        return function(*operands) if _broadcasts_plainly(equation) else None
    before, shape = equation.invars[0].aval.shape, jnp.shape(operands[0])
    if name == "reshape" and params["dimensions"] is None:
        if [n for n in before if n != 1] == [n for n in after if n != 1]:
            kept = iter(size for size, n in zip(shape, before) if n != 1)
            return operands[0].reshape([1 if n == 1 else next(kept) for n in after])
        return operands[0].reshape((1,) * len(after)) if np.prod(shape) == 1 and 0 not in after else None
    if name == "slice" and 0 not in after:
        cuts = map(
            slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape)
        )
        return operands[0][
            tuple(cut if size == n else slice(None) for cut, size, n in zip(cuts, shape, before))
        ]
    if name in ("concatenate", "stack"):
        axis = params.get("dimension")
        widest = [max(sizes) for sizes in zip(*map(jnp.shape, operands))]
        own = lambda var: [var.aval.shape[i] if i == axis else size for i, size in enumerate(widest)]
        return bind(
            equation,
            [vary_like(jnp.broadcast_to(x, own(v)), v.aval) for x, v in zip(operands, equation.invars)],
        )[0]
    if name == "gather" and graph.is_static(equation.invars[1]):
        return None
    return _on_kept_axes(equation, operands, graph) if name in _NO_SHAPE_PARAMETER else None


def _on_kept_axes(equation: JaxprEqn, operands: list[Any], graph: Graph) -> Any:
    """Binds the equation so that an axis stays narrow if it is narrow in every operand that has it."""
    goes_to = [
        [
            axis_after(equation, graph, {i: axis}) if size > 1 else None
            for axis, size in enumerate(var.aval.shape)
        ]
        for i, var in enumerate(equation.invars)
    ]
    wide = {to for x, axes in zip(operands, goes_to) for to, size in zip(axes, jnp.shape(x)) if size > 1}
    shapes = (
        [size if to is None or to in wide else 1 for to, size in zip(axes, var.aval.shape)]
        for var, axes in zip(equation.invars, goes_to)
    )
    spread = (jnp.broadcast_to(x, shape) for x, shape in zip(operands, shapes))
    return bind(equation, [vary_like(x, var.aval) for x, var in zip(spread, equation.invars)])[0]
