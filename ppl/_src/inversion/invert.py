"""The inverse of a whole program, or the reason that there is none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var

from ppl._src.analysis import masks
from ppl._src.errors import Refusal
from ppl._src.inversion.derivation import Derivation, Mode
from ppl._src.inversion.diagnosis import find_stall
from ppl._src.inversion.registry import rule_for
from ppl._src.inversion.solvers import SOLVERS
from ppl._src.inversion.terms import Terms
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of


def require_real_inputs(program: Program) -> None:
    for number, var in enumerate(program.inputs):
        dtype = var.aval.dtype
        if jnp.issubdtype(dtype, jnp.complexfloating):
            raise Refusal(
                f"input {number} is {dtype}", remedy="Pass its real and imaginary parts as real arrays."
            )
        if not jnp.issubdtype(dtype, jnp.floating):
            raise Refusal(
                f"expected floating-point inputs, but input {number} is {dtype}, which has no Jacobian",
                remedy="Write 2.0 for 2, or pass a known integer as a keyword argument.",
            )


def require_complete(derivation: Derivation) -> None:
    """Checks the conservation law: every input element was produced, from as many outputs."""
    program = derivation.program
    inputs, outputs = (sum(var.aval.size for var in side) for side in (program.inputs, program.outputs))
    if derivation.given_count(program.inputs) == inputs == outputs:
        return
    if stall := find_stall(derivation):
        refusal = stall.refusal
        if inputs != outputs and not any(var.aval.dtype.kind == "c" for var in program.outputs):
            refusal.reason += f" (the function takes {inputs} numbers to {outputs})"
            refusal.impossible = True
        raise refusal
    number, lost = next((i, var) for i, var in enumerate(program.inputs) if not derivation.cells[var].top())
    missing = lost.aval.size - masks.count(derivation.cells[lost].known, lost.aval.shape)
    unknown = {var for var in program.descendants([lost]) if not derivation.cells[var].top()}
    dropping = [
        e for e in program.equations if unknown.intersection(e.invars) and unknown.isdisjoint(e.outvars)
    ]
    raise Refusal(
        f"{missing} of the {lost.aval.size} elements of input {number} do not reach the output",
        *map(location_of, dropping[:1]),
        remedy="Return them too, or pass them as a keyword argument.",
        impossible=True,
    )


def retraced(program: Program, values: dict[Var, Any], terms: Sequence[Terms]) -> Derivation:
    """Goes back over a forward run, for its terms alone. `terms` are those that each output starts with."""
    derivation = Derivation(program, rule_for, Mode(), values, SOLVERS)
    for var, initial in zip(program.outputs, terms, strict=True):
        derivation.observe(var, values[var], initial)
    derivation.run()
    require_complete(derivation)
    return derivation
