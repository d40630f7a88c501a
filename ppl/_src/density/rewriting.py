"""Rewrites a sampling program until each of its draws stands at the top level, with a law."""

from __future__ import annotations

import dataclasses
import functools

from jax.extend.core import JaxprEqn

from ppl._src.density.hoisting import hoisted
from ppl._src.density.measures import branches
from ppl._src.density.measures.derived import Deriver
from ppl._src.density.measures.folds import summed
from ppl._src.staging.loops import Loop
from ppl._src.staging.primitives import is_key
from ppl._src.staging.program import Program


def with_plain_draws(program: Program, derive: Deriver, folds: bool = True) -> Program:
    """Only keys that come from the program's inputs count: a draw from any other is a constant."""
    rewrite = functools.partial(with_plain_draws, derive=derive)
    keyed = program.descendants(var for var in program.inputs if is_key(var.aval))
    used = set(program.outputs).union(*(equation.invars for equation in program.equations))
    equations: list[JaxprEqn] = []
    constants = dict(program.constants)
    for equation in program.equations:
        name, part = equation.primitive.name, None
        if name in ("scan", "cond") and any(var in keyed and is_key(var.aval) for var in equation.invars):
            if name == "cond":
                part = branches.from_cond(equation, used, derive, rewrite, constants)
            elif equation.params["length"]:
                loop = Loop.of(equation, constants)
                part = hoisted(equation, dataclasses.replace(loop, body=rewrite(loop.body)))
        equations += part.equations if part else [equation]
        constants |= part.constants if part else {}
    program = Program(program.inputs, tuple(equations), program.outputs, constants)
    return branches.from_selects(summed(program, derive), derive) if folds else program
