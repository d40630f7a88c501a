"""Works out once what depends on the data alone: their checks, Jacobians, factorials and factorisations."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.inference.compiling import compiled_quickly
from ppl._src.ir.flatten import flat
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program
from ppl._src.simplify.folding import with_constants_folded


def hoisted(program: Program) -> Program:
    """The same program, with a constant for each value that the data fix, and no choice that they settle."""
    data = [var for var in program.constants if var.aval.size > 1]
    fixed = program.descendants(data) - program.descendants(program.inputs)
    needed, kept, found = set(program.outputs), [], []
    for equation in reversed(program.equations):
        if made := [var for var in equation.outvars if var in needed]:
            if made[0] in fixed and not _is_free(equation):
                found += made
            else:
                needed.update(equation.invars)
                kept.append(equation)
    if not found:
        return program
    once = Program((), program.equations, tuple(found), program.constants).pruned()
    values = dict(zip(found, jax.device_get(compiled_quickly(once)())))
    rest = Program(program.inputs, tuple(reversed(kept)), program.outputs, program.constants)
    run = lambda *inputs: rest.given({var: as_argument(x) for var, x in values.items()})(*inputs)
    return with_constants_folded(flat(run, *(var.aval for var in program.inputs)))


def _is_free(equation: JaxprEqn) -> bool:
    """Whether storing the result would gain nothing."""
    (first, *_), name = equation.outvars, equation.primitive.name
    return is_key(first.aval) or (
        name == "broadcast_in_dim" and first.aval.size > equation.invars[0].aval.size
    )


def as_argument(value: Any) -> Any:
    """Reads a single number from an array, so that other data need no other compilation."""
    is_number = np.size(value) == 1 and np.result_type(value).kind != "b"
    return jnp.asarray(np.stack([value, value]))[0] if is_number else value
