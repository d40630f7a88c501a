"""Which equations are affine in some of their operands, whatever values the others have."""

from __future__ import annotations

from collections.abc import Container

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import layout_of, moved_operands
from ppl._src.inversion.solvers.regions import narrows
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import is_float

SUMS = {"add", "add_any", "sub"}
PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_LINEAR = {
    *SUMS,
    "neg",
    "reduce_sum",
    "cumsum",
    "reduce_window_sum",
    "select_n",
    "scatter-add",
    "scatter-sub",
}
_QUOTIENTS = {"div": 1, "triangular_solve": 0}  # with the position of the divisor


def is_affine(equation: JaxprEqn, hidden: Container[Var], graph: Graph) -> bool:
    """An index or a predicate is never hidden here, since the step that made it is not affine."""
    name, unknown = equation.primitive.name, [i for i, var in enumerate(equation.invars) if var in hidden]
    if len(equation.outvars) > 1 or not is_float(equation.outvars[0].aval):
        return False
    if name == "convert_element_type":
        return not narrows(equation)
    if name in PRODUCTS:
        return len(unknown) == 1
    if name in _QUOTIENTS:
        return _QUOTIENTS[name] not in unknown
    if name == "custom_linear_solve":
        return min(unknown) >= sum(equation.params["const_lengths"])
    return name in _LINEAR or bool(moved_operands(equation)) or layout_of(equation, graph) is not None
