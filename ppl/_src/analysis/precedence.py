"""Gives elements numbers, and finds for each result the greatest number among the elements that it reads.

So one pass shows whether a masked network respects an order. Unlike `reach` it can run in compiled code, on
masks that are traced. Numbers are not negative, and an array of them has length one where it is constant.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import gathered
from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.analysis.masks import ALL, compressed
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import CUMULATIVE, ELEMENTWISE, IDENTITIES, body_of


class Pattern(NamedTuple):
    """Where a known array may be other than zero, and where it may be zero."""

    nonzero: Any = ALL
    zero: Any = ALL


Patterns = Callable[[Var], Pattern]


def _module(*arrays: Any) -> Any:
    """NumPy, for as long as nothing is traced."""
    return np if all(isinstance(array, np.ndarray | np.generic | int) for array in arrays) else jnp


def _greatest(arrays: Sequence[Any]) -> Any:
    return functools.reduce(_module(*arrays).maximum, arrays)


def latest(
    equations: Iterable[JaxprEqn], graph: Graph, numbers: dict[Var, Any], patterns: Patterns
) -> dict[Var, Any]:
    """A variable that reads no numbered one is left out."""
    numbers = dict(numbers)
    for equation in equations:
        if operands := {i: numbers[var] for i, var in enumerate(equation.invars) if var in numbers}:
            for var, found in zip(equation.outvars, _through(equation, graph, operands, patterns)):
                numbers[var] = found.reshape((1,) * (var.aval.ndim - found.ndim) + found.shape)
    return numbers


def _through(equation: JaxprEqn, graph: Graph, operands: dict[int, Any], patterns: Patterns) -> list[Any]:
    name, (index, first), count = equation.primitive.name, next(iter(operands.items())), len(equation.outvars)
    if name in IDENTITIES and count == 1:
        return [first]
    if (layout := layout_of(equation, graph)) and set(operands) <= set(layout.operands):
        return [_moved(layout, operands)]
    if name in ELEMENTWISE:
        return [_combined(equation, operands, patterns)]
    if name in CUMULATIVE:
        axis, xp = equation.params["axis"], _module(first)
        in_order = functools.partial(xp.flip, axis=axis) if equation.params["reverse"] else xp.asarray
        return [in_order((np.maximum.accumulate if xp is np else lax.cummax)(in_order(first), axis))]
    if name == "dot_general" and len(operands) == 1:
        return [_multiplied(equation, index, first, patterns(equation.invars[1 - index]).nonzero)]
    if (
        name == "conv_general_dilated"
        and list(operands) == [0]
        and equation.params["feature_group_count"] == 1
    ):
        return [_convolved(equation, first, patterns(equation.invars[1]).nonzero)]
    if (closed := body_of(equation)) is not None:
        body = flatten(closed)
        outer = dict(zip(body.inputs, equation.invars))
        inner = lambda var: patterns(outer[var]) if var in outer else Pattern()
        found = latest(body.equations, Graph(body), {body.inputs[i]: n for i, n in operands.items()}, inner)
        return [found.get(var, np.int32(0)) for var in body.outputs]
    if count > 1:
        return [_greatest([array.max() for array in operands.values()])] * count
    return [_greatest([gathered(equation, graph, i, array, "max") for i, array in operands.items()])]


def _moved(layout: Layout, operands: dict[int, Any]) -> Any:
    places, start = [], 1  # in all the numbers laid end to end, after a zero
    for i, shape in layout.shapes.items():
        own = np.shape(operands.get(i, 0))
        here = (
            np.arange(start, start + math.prod(own), dtype=np.int32).reshape(own)
            if i in operands
            else np.int32(0)
        )
        places.append(np.broadcast_to(here, shape))
        start += math.prod(own) * (i in operands)
    pool = [np.zeros(1, np.int32), *(operands[i].ravel() for i in layout.operands if i in operands)]
    return _module(*pool).concatenate(pool)[compressed(np.asarray(layout.forward(places, 0)))]


def _combined(equation: JaxprEqn, operands: dict[int, Any], patterns: Patterns) -> Any:
    name, found = equation.primitive.name, _greatest(list(operands.values()))
    is_product = name == "mul" and len(operands) == 1
    if not is_product and not (name == "select_n" and 0 not in operands and len(equation.invars) == 3):
        return found
    nonzero, zero = patterns(equation.invars[0 in operands])
    if is_product:
        return found * nonzero
    no, yes = (operands.get(i, np.int32(0)) for i in (1, 2))
    return _greatest([no * zero, yes * nonzero, _module(no, yes).minimum(no, yes)])


def _multiplied(equation: JaxprEqn, index: int, numbers: Any, nonzero: Any) -> Any:
    """A matrix product, with the maximum for the sum."""
    contracting, batch = equation.params["dimension_numbers"]
    pair = [numbers, nonzero.reshape(nonzero.shape or (1,) * equation.invars[1 - index].aval.ndim)]
    pair = pair[::-1] if index else pair
    free = [
        [a for a in range(x.ndim) if a not in (*inner, *shared)]
        for x, inner, shared in zip(pair, contracting, batch)
    ]
    left, right = (
        x.transpose([*shared, *own, *inner]) for x, shared, own, inner in zip(pair, batch, free, contracting)
    )
    start, middle = len(batch[0]), len(batch[0]) + len(free[0])
    left = left.reshape(*left.shape[:middle], *[1] * len(free[1]), *left.shape[middle:]) if free[1] else left
    right = (
        right.reshape(*right.shape[:start], *[1] * len(free[0]), *right.shape[start:]) if free[0] else right
    )
    return (left * right).max(tuple(range(equation.outvars[0].aval.ndim, left.ndim)))


def _convolved(equation: JaxprEqn, numbers: Any, nonzero: Any) -> Any:
    params, (image, kernel) = equation.params, (var.aval.shape for var in equation.invars)
    inputs, weights, outputs = params["dimension_numbers"]
    is_static = _module(numbers, nonzero) is np
    with jax.ensure_compile_time_eval() if is_static else contextlib.nullcontext():
        shape = [n if axis == inputs[0] else size for axis, (n, size) in enumerate(zip(numbers.shape, image))]
        patches = lax.conv_general_dilated_patches(
            jnp.broadcast_to(numbers, shape).transpose(inputs).astype(jnp.float32),
            [kernel[axis] for axis in weights[2:]],
            **{name: params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")},
            precision=lax.Precision.HIGHEST,
        )
        taps = jnp.broadcast_to(nonzero, kernel).transpose(weights)
        taps = taps.reshape(len(taps), -1, *[1] * (len(image) - 2))
        found = (patches[:, None] * taps).max(2).astype(jnp.int32).transpose(np.argsort(outputs).tolist())
    return np.asarray(found) if is_static else found
