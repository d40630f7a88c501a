"""Inverts `cond` and `switch`.

With the index known, every branch must recover the same operands from the same outputs, and the derived
code runs the one that the index picks. An index that depends on the unknown becomes a `select`, for the
solver of piecewise maps.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from ppl._src.analysis import masks
from ppl._src.analysis.masks import NONE
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.solvers.parts import Given, Outcome, Part, TracedFunction, with_statics
from ppl._src.inversion.terms import any_of
from ppl._src.ir.branches import branches_of
from ppl._src.ir.compat import vary_like
from ppl._src.ir.program import Program


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    if equation.primitive.name != "cond":
        return False
    if derivation.graph.is_static(index := equation.invars[0]):  # as a choice by platform is
        branch = equation.params["branches"][int(derivation.graph.static(index))]
        derivation.expand(equation, lambda _, *operands: jaxpr_as_fun(branch)(*operands))
        return True
    operands, branches = branches_of(equation, {})
    if derivation.cells[equation.invars[0]].top():
        return _by_branch(derivation, equation, operands, branches)
    if not derivation.unconsumed(equation):
        return False

    def selected(index: Any, *values: Any) -> list[Any]:
        distinct = dict(zip(equation.invars[1:], values))
        results = [branch(*distinct.values()) for branch in branches]
        return [lax.select_n(index, *cases) for cases in zip(*results)]

    derivation.expand(equation, selected)
    return True


def _by_branch(
    derivation: Derivation, equation: JaxprEqn, operands: list[Var], branches: list[Program]
) -> bool:
    cells, results = ([derivation.cells[var] for var in side] for side in (operands, equation.outvars))
    values = [cell.value if cell.top() else None for cell in cells]
    offers = [(masks.without(cell.given, cell.settled), cell.only_moved) for cell in results]
    given = [None if mask is NONE else Given.of(cell) for (mask, _), cell in zip(offers, results)]
    exact = derivation.exact(operands)
    parts = [Part.of(derivation, with_statics(derivation, branch, operands), operands) for branch in branches]

    def attempt(outputs: Sequence[Given | None]) -> tuple[list[TracedFunction], list[Outcome]]:
        outcomes = [Outcome() for _ in parts]
        calls = (
            functools.partial(p.solve, values, outputs, offers, o, exact) for p, o in zip(parts, outcomes)
        )
        return [TracedFunction.of(call) for call in calls], outcomes

    traced, outcomes = attempt(given)
    recovered = outcomes[0].recovered
    agree = all(np.array_equal(a, b) for outcome in outcomes for a, b in zip(outcome.recovered, recovered))
    refusal = next((outcome.refusal for outcome in outcomes if outcome.refusal), None)
    if refusal or not agree or any(m is not NONE and c.known is not NONE for m, c in zip(recovered, cells)):
        derivation.decline(
            equation, "the branches of `cond` use different unknowns", "Use the same ones in each."
        )
        if refusal:
            derivation.decline_with(equation, refusal)
        traced, outcomes = attempt([None] * len(given))  # what follows from known operands may yet help
        recovered, offers = outcomes[0].recovered, [(NONE, False)] * len(offers)
    wanted = [
        i
        for i, var in enumerate(equation.outvars)
        if derivation.is_wanted(var) and all(branch.results[1][i] is not None for branch in traced)
    ]
    found = [i for i, mask in enumerate(recovered) if mask is not NONE]
    if not wanted and not found:
        return False
    flagged = any(branch.results[0][i].outside is not None for branch in traced for i in found)

    def run(branch: TracedFunction) -> Any:
        inputs, outputs = branch(
            ([branch.results[0][i] for i in found], [branch.results[1][i] for i in wanted])
        )
        known = [vary_like(jnp.asarray(value), equation.outvars[i].aval) for i, value in zip(wanted, outputs)]
        return [each.in_full(operands[i].aval, flagged) for i, each in zip(found, inputs)], known

    index = derivation.cells[equation.invars[0]].value
    inputs, outputs = lax.switch(index, [functools.partial(run, branch) for branch in traced])
    wording = Wording(
        "the branch that the index picks", "that branch's", [s for o in outcomes for s in o.steps]
    )
    doubt = derivation.stand_ins(equation.invars)
    for i, each in zip(found, inputs):
        only_moved = all(outcome.only_moved[i] for outcome in outcomes)
        derivation.recover(
            equation,
            operands[i],
            recovered[i],
            each.value,
            each.terms,
            any_of([each.outside, doubt]),
            wording,
            only_moved,
        )
        if any(map(derivation.is_read_forward, equation.outvars)) or any(o.unguarded for o in outcomes):
            derivation.unguarded.append(operands[i])
    for var, cell, (mask, _) in zip(equation.outvars, results, offers):
        if mask is not NONE:
            derivation.settle(var, mask, cell.value, cell.outside)
    for i, value in zip(wanted, outputs):
        derivation.know(equation.outvars[i], value)
    return True
