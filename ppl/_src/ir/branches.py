"""The branches of a `cond` or a `switch`, as flat programs."""

from __future__ import annotations

from typing import Any

from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.flatten import Builder
from ppl._src.ir.program import Program


def branches_of(equation: JaxprEqn, constants: dict[Var, Any]) -> tuple[list[Var], list[Program]]:
    """The distinct operands after the index, and each branch as a program of them."""
    operands = list(dict.fromkeys(equation.invars[1:]))

    def flat(branch: Any) -> Program:
        builder = Builder()
        fresh = dict(zip(operands, builder.inputs_for(operands, constants)))
        outputs = builder.inline(branch, [fresh[var] for var in equation.invars[1:]], equation.source_info)
        return builder.program(list(fresh.values()), outputs).pruned()

    return operands, [flat(branch) for branch in equation.params["branches"]]
