"""Follows one axis of an array through equations, to show that they treat its indices separately."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import COPIES, Graph
from ppl._src.ir.primitives import CUMULATIVE, ELEMENTWISE, IDENTITIES, REDUCING, body_of, is_key
from ppl._src.ir.program import Program


def followed(equations: Iterable[JaxprEqn], graph: Graph, start: dict[Var, int]) -> dict[Var, int] | None:
    """Each dependent variable's axis whose index i depends on index i of the `start` axes alone."""
    axes = dict(start)
    for equation in equations:
        if operands := {i: axes[var] for i, var in enumerate(equation.invars) if var in axes}:
            if (axis := axis_after(equation, graph, operands)) is None:
                return None
            axes.update(dict.fromkeys(equation.outvars, axis))
    return axes


def axis_after(equation: JaxprEqn, graph: Graph, operands: dict[int, int]) -> int | None:
    """The output's axis, given the axis of some operands by position; None if its indices get mixed."""
    if (body := body_of(equation)) is not None:
        return _through_call(flatten(body), operands)
    name, layout = equation.primitive.name, layout_of(equation, graph)
    if (
        layout
        and set(operands) <= set(layout.operands)
        and name not in IDENTITIES
        and name not in ("select_n", "broadcast_in_dim")
    ):
        return _through_layout(layout, operands)
    found = {_through(equation, index, axis) for index, axis in operands.items()}
    return found.pop() if len(found) == 1 else None


def gathered(equation: JaxprEqn, graph: Graph, index: int, array: Any, reduction: str) -> Any:
    """For each output element, a reduction over all the operand's elements that it may read.

    `array` holds a value for each of those, and like the result may have length one where it is constant.
    """
    moved = {axis: axis_after(equation, graph, {index: axis}) for axis, n in enumerate(array.shape) if n > 1}
    kept = {axis: after for axis, after in moved.items() if after is not None}
    shape = [1] * equation.outvars[0].aval.ndim
    for axis, after in kept.items():
        shape[after] = array.shape[axis]
    reduced = getattr(array, reduction)(tuple(axis for axis in range(array.ndim) if axis not in kept))
    return reduced.transpose(np.argsort(list(kept.values())).tolist()).reshape(shape)


def _through_call(body: Program, operands: dict[int, int]) -> int | None:
    inner = followed(body.equations, Graph(body), {body.inputs[i]: axis for i, axis in operands.items()})
    found = {inner.get(var) for var in body.outputs} if inner else set()
    return found.pop() if len(found) == 1 else None


def _through_layout(layout: Layout, operands: dict[int, int]) -> int | None:
    size = next(layout.shapes[index][axis] for index, axis in operands.items())
    count = lambda axis, rank: np.arange(size, dtype=np.int32).reshape(-1, *[1] * (rank - axis - 1))
    labels = [
        np.broadcast_to(count(operands[i], len(shape)) if i in operands else np.int32(-1), shape)
        for i, shape in layout.shapes.items()
    ]
    moved = layout.forward(labels, -1)
    fits = lambda axis: moved.shape[axis] == size and ((moved == count(axis, moved.ndim)) | (moved < 0)).all()
    return next(filter(fits, range(moved.ndim)), None)


def _through(equation: JaxprEqn, index: int, axis: int) -> int | None:
    name, params = equation.primitive.name, equation.params
    before, after = equation.invars[index].aval.shape, equation.outvars[0].aval.shape
    if name in ELEMENTWISE or name in IDENTITIES:
        return axis
    if name == "broadcast_in_dim":
        return params["broadcast_dimensions"][axis]
    if name in REDUCING:
        return None if axis in params["axes"] else axis - sum(other < axis for other in params["axes"])
    if name in CUMULATIVE:
        return None if axis == params["axis"] else axis
    if name == "lookup":
        for depth, mapped in enumerate(axes[index] for axes in params["in_axes"]):
            if mapped == axis:
                return depth
            axis -= mapped is not None and mapped < axis
        return len(params["in_axes"]) + axis if index == (params["mark"].name == "searchsorted") else None
    if name == "fft":
        return axis if axis < len(before) - len(params["fft_lengths"]) else None
    if name == "triangular_solve" and index == 1:
        return None if axis == len(before) - 1 - params["left_side"] else axis
    if name == "dot_general":
        contracting, batch = (side[index] for side in params["dimension_numbers"])
        if axis in batch:
            return list(batch).index(axis)
        free = [a for a in range(len(before)) if a not in contracting and a not in batch]
        return (
            None
            if axis in contracting
            else free.index(axis) + (len(after) - len(free) if index else len(batch))
        )
    if name == "conv_general_dilated" and index == 0:
        return _through_convolution(equation, axis)
    if name == "gather":
        numbers = params["dimension_numbers"]
        if index == 0:
            pairs = dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
            return _through(equation, 1, pairs[axis]) if axis in pairs else None
        batch = [a for a in range(len(after)) if a not in numbers.offset_dims]
        return batch[axis] if axis < len(batch) else None
    return None


def _through_convolution(equation: JaxprEqn, axis: int) -> int | None:
    """The batch axis is followed, and so is a spatial axis along which the kernel is a single point."""
    params = equation.params
    inputs, kernel, outputs = params["dimension_numbers"]
    role = inputs.index(axis)
    if role == 0:
        return outputs[0] if params["batch_group_count"] == 1 else None
    sizes = (
        equation.invars[1].aval.shape[kernel[role]],
        params["window_strides"][role - 2],
        params["lhs_dilation"][role - 2],
    )
    return outputs[role] if role > 1 and sizes == (1, 1, 1) and not any(params["padding"][role - 2]) else None


def varies_along(graph: Graph, var: Var, axis: int, depth: int = 8) -> bool:
    """False only if the variable is the same at every index of the axis."""
    if var.aval.ndim == 0 or var.aval.shape[axis] <= 1:
        return False
    maker = graph.producer.get(var) if depth else None
    if maker and maker.primitive.name == "broadcast_in_dim":
        kept = list(maker.params["broadcast_dimensions"])
        return axis in kept and varies_along(graph, maker.invars[0], kept.index(axis), depth - 1)
    if graph.is_static(var) and not is_key(var.aval):
        return bool((graph.static(var) != graph.static(var).take([0], axis)).any())
    if maker and (maker.primitive.name in ELEMENTWISE or maker.primitive.name in COPIES):
        return any(varies_along(graph, operand, axis, depth - 1) for operand in maker.invars)
    return True
