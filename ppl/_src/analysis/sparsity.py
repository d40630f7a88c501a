"""Which elements of an array are zero whatever the traced values are, as in `weights * mask` or `tril`."""

from __future__ import annotations

import functools

from jax.extend.core import Var

from ppl._src.analysis import masks
from ppl._src.analysis.layout import layout_of
from ppl._src.analysis.masks import ALL, Mask
from ppl._src.ir.graph import Graph

_MAX_DEPTH = 8  # equations looked back through
_KEEP_ZEROS = {
    "neg",
    "abs",
    "square",
    "sqrt",
    "tanh",
    "div",
    "convert_element_type",
}  # of their first operand


def nonzero(graph: Graph, var: Var, depth: int = _MAX_DEPTH) -> Mask:
    """The elements that may be other than zero."""
    if graph.is_static(var):
        return masks.tidy(graph.static(var) != 0)
    equation = graph.producer.get(var)
    if equation is None or depth == 0:
        return ALL
    name, of = equation.primitive.name, functools.partial(nonzero, graph, depth=depth - 1)
    if layout := layout_of(equation, graph):
        parts = [of(equation.invars[i]) for i in layout.operands]
        if all(part is ALL for part in parts):
            return ALL
        return masks.tidy(layout.forward(list(map(masks.broadcast, parts, layout.shapes.values())), True))
    if name in _KEEP_ZEROS:
        return of(equation.invars[0])
    if name == "mul":
        return masks.both(*map(of, equation.invars))
    if name in ("add", "sub", "add_any", "select_n"):
        return functools.reduce(masks.either, map(of, equation.invars[name == "select_n" :]))
    return ALL
