"""Warnings about integers that a program computes with, wherever they follow from its constants."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.errors import Refusal
from ppl._src.ir.data import warn_at
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import Graph
from ppl._src.ir.indices import has_plain_reads, holds, warn_if_out_of_range
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of

_PRODUCTS = {"mul": np.multiply, "square": np.square, "integer_pow": np.power}


def _may_wrap(equation: JaxprEqn) -> bool:
    """Unsigned integers are left out, since hashes wrap on purpose."""
    return equation.primitive.name in _PRODUCTS and equation.outvars[0].aval.dtype.kind == "i"


def program_to_check(closed: Any) -> Program | None:
    """The program of a trace, if it has anything to check."""
    with contextlib.suppress(Refusal):  # the derivation will give it
        return flatten(closed).pruned() if has_plain_reads(closed) or holds(closed, _may_wrap) else None
    return None


def warn_about_integers(program: Program) -> None:
    graph = Graph(program)
    warn_if_out_of_range(program, graph)
    for equation in filter(_may_wrap, program.equations):
        if all(map(graph.is_static, equation.invars)):
            operands = [graph.static(var).astype(float) for var in equation.invars]
            operands += [equation.params["y"]] if "y" in equation.params else []
            greatest = np.abs(_PRODUCTS[equation.primitive.name](*operands)).max(initial=0)
            if greatest > np.iinfo(dtype := equation.outvars[0].aval.dtype).max:
                where = location_of(equation)
                warn_at(
                    where,
                    f"A product of integers reaches {greatest:.0f}, which wraps round in {dtype}."
                    f"\n  {where or 'in the model'}\n  Convert them to floats first.",
                )
