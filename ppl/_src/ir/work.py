"""A rough count of a program's work, in additions. It serves only to choose between equal programs."""

from __future__ import annotations

import math
from collections.abc import Iterable

from jax.extend.core import JaxprEqn, jaxprs_in_params

from ppl._src.ir.compat import opened
from ppl._src.ir.markers import batched
from ppl._src.ir.primitives import IDENTITIES, REARRANGING
from ppl._src.ir.program import trace

_FOR_EACH_ELEMENT = {
    **dict.fromkeys(IDENTITIES | REARRANGING, 0),
    **dict.fromkeys(("exp", "expm1", "logistic", "tanh", "gather", "quick_log", "quick_log1p"), 5),
    **dict.fromkeys(("log", "log1p", "pow", "erf", "erfc", "scatter", "scatter-add"), 15),
    **dict.fromkeys(("lgamma", "digamma"), 50),
}
_IN_A_PRODUCT = 0.5  # for each term of a matrix product or a factorisation
_STEP = 5  # for each equation, however small
_ROUNDS = 20  # of a `while` loop


def work_of(equations: Iterable[JaxprEqn]) -> float:
    return sum(map(_work, equations))


def _work(equation: JaxprEqn) -> float:
    name, operands = equation.primitive.name, [atom.aval for atom in equation.invars]
    if name == "kernel":
        return work_of(
            trace(batched(equation.params["mark"].function, equation.params["in_axes"]), *operands)[0].eqns
        )
    if bodies := [work_of(opened(body)[0].eqns) for body in jaxprs_in_params(equation.params)]:
        if name == "cond":
            return max(bodies)
        if name not in _FOR_EACH_ELEMENT:
            return sum(bodies) * (_ROUNDS if name == "while" else equation.params.get("length", 1))
    made = max((getattr(var.aval, "size", 0) for var in equation.outvars), default=0)
    if name == "dot_general":
        summed = equation.params["dimension_numbers"][0][0]
        return _STEP + _IN_A_PRODUCT * made * math.prod(operands[0].shape[axis] for axis in summed)
    if name in ("cholesky", "triangular_solve", "lu", "qr", "eigh"):
        return _STEP + _IN_A_PRODUCT * made * operands[0].shape[-1]
    size = made if name == "gather" else max([made, *(getattr(aval, "size", 0) for aval in operands)])
    return (_STEP + size) * _FOR_EACH_ELEMENT.get(name, 1)
