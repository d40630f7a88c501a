"""The inverse of a whole program, or the reason that there is none."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.errors import Refusal
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.derivation import Derivation, Mode
from ppl._src.inversion.diagnosis import find_stall
from ppl._src.inversion.embeddings import (
    count_of,
    has_surplus,
    is_embedding,
    no_jacobian,
    off_the_range,
    varying_outputs,
    with_surplus,
)
from ppl._src.inversion.registry import Inversion, ildj_registry, rule_for, run_backwards
from ppl._src.inversion.solvers import SOLVERS
from ppl._src.inversion.terms import Terms, any_of, plus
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


def require_complete(derivation: Derivation, varying: Sequence[Mask] | None = None) -> None:
    """Checks the conservation law: every input element was produced, from as many `varying` outputs."""
    program = derivation.program
    inputs, outputs = (sum(var.aval.size for var in side) for side in (program.inputs, program.outputs))
    outputs = outputs if varying is None else count_of(program, varying)
    if derivation.given_count(program.inputs) == inputs and (
        inputs == outputs or derivation.mode.has_surplus
    ):
        return
    reaches_all = set(program.inputs) <= {*program.outputs, *(v for e in program.equations for v in e.invars)}
    stall = find_stall(derivation, surplus_is_spare=outputs > inputs)
    if stall and (outputs <= inputs or reaches_all):
        refusal = stall.refusal
        if inputs != outputs and not any(var.aval.dtype.kind == "c" for var in program.outputs):
            refusal.reason += f" (the function takes {inputs} numbers to {outputs})"
            refusal.impossible = outputs < inputs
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


def started(program: Program, outputs: Sequence[Any], varying: Sequence[Mask]) -> Inversion:
    """The inversion, run as far as it goes. Constants are kept out of it, if the rest have a Jacobian."""
    unknown = [InverseAndILDJ.unknown(var.aval) for var in program.inputs]
    if has_surplus(program, varying):
        return run_backwards(
            ildj_registry, program, unknown, list(map(InverseAndILDJ.new, outputs)), with_surplus()
        )
    given = [InverseAndILDJ.new(y, known=mask) for y, mask in zip(outputs, varying, strict=True)]
    return run_backwards(ildj_registry, program, unknown, given, Mode())


def inverted(
    program: Program, outputs: Sequence[Any], needs_jacobian: bool
) -> tuple[Inversion, list[InverseAndILDJ]]:
    """The finished inversion, and the cell of each input."""
    varying = varying_outputs(program)
    is_exact = not has_surplus(program, varying)
    if needs_jacobian and not is_exact:
        raise no_jacobian(program, varying)
    inversion = started(program, outputs, varying)
    require_complete(inversion.derivation, varying)
    cells = [inversion.derivation.cells[var] for var in program.inputs]
    if not is_embedding(program):
        return inversion, cells
    checked = [masks.without(ALL, mask) if is_exact else ALL for mask in varying]
    flags = off_the_range(program, [cell.value for cell in cells], outputs, checked, is_exact)
    # A NaN among the constants is the user's own, and is passed on.
    fault = any_of(jnp.isnan(masks.select(mask, y, 0)).any() for y, mask in zip(outputs, checked))
    spoilt = lambda off: jnp.where(off & fault, jnp.nan, 0.0)
    flagged = (
        dataclasses.replace(cell, terms=plus(cell.terms, spoilt(off)), outside=any_of([cell.outside, off]))
        for cell, off in zip(cells, flags)
    )
    return inversion, list(flagged)


def retraced(program: Program, values: dict[Var, Any], terms: Sequence[Terms]) -> Derivation:
    """Goes back over a forward run, for its terms alone. `terms` are those that each output starts with."""
    derivation, varying = Derivation(program, rule_for, Mode(), values, SOLVERS), varying_outputs(program)
    if has_surplus(program, varying):
        raise no_jacobian(program, varying)
    for var, initial, mask in zip(program.outputs, terms, varying, strict=True):
        if mask is not NONE:
            derivation.observe(var, values[var], initial, mask=mask)
    derivation.run()
    require_complete(derivation, varying)
    return derivation
