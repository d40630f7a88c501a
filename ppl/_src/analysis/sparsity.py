"""Which elements of an array are zero whatever the traced values are, as in `weights * mask` or `tril`."""

from __future__ import annotations

import functools

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.layout import layout_of
from ppl._src.analysis.masks import ALL, Mask
from ppl._src.ir.graph import Graph, evaluate

_MAX_DEPTH = 8  # equations looked back through; one that only moves elements counts as a quarter
_KEEP_ZEROS = {
    "neg",
    "abs",
    "square",
    "sqrt",
    "tanh",
    "div",
    "convert_element_type",
}  # of their first operand


def nonzero(graph: Graph, var: Var, depth: float = _MAX_DEPTH) -> Mask:
    """The elements that may be other than zero."""
    if graph.is_static(var):
        return masks.tidy(graph.static(var) != 0)
    equation = graph.producer.get(var)
    if equation is None or depth <= 0:
        return ALL
    name, of = equation.primitive.name, functools.partial(nonzero, graph, depth=depth - 1)
    if layout := layout_of(equation, graph):
        parts = [
            of(equation.invars[i], depth=depth - (1 if len(layout.operands) > 1 else 0.25))
            for i in layout.operands
        ]
        if all(part is ALL for part in parts):
            return ALL
        return masks.tidy(layout.forward(list(map(masks.broadcast, parts, layout.shapes.values())), True))
    if name in _KEEP_ZEROS:
        return of(equation.invars[0])
    if is_a_fixed_pile(equation, graph):
        return piled(equation, graph, of(equation.invars[0]), of(equation.invars[2]))
    if name == "mul":
        return masks.both(*map(of, equation.invars))
    if name in ("add", "sub", "add_any", "select_n"):
        return functools.reduce(masks.either, map(of, equation.invars[name == "select_n" :]))
    return ALL


def is_a_fixed_pile(equation: JaxprEqn, graph: Graph) -> bool:
    return equation.primitive.name == "scatter-add" and graph.is_static(equation.invars[1])


def piled(equation: JaxprEqn, graph: Graph, before: Mask, added: Mask) -> Mask:
    """For `x.at[constant].add(u)`: the elements that get one of these elements of x, or of u."""
    if before is ALL:
        return ALL
    x, indices, u = equation.invars
    ones = lambda mask, var: masks.broadcast(mask, var.aval.shape).astype(var.aval.dtype)
    return masks.tidy(
        np.asarray(evaluate(equation, [ones(before, x), graph.static(indices), ones(added, u)])[0]) != 0
    )
