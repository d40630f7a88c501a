"""The one table from primitive to rule, and how the engine runs it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var

from ppl._src.analysis import masks
from ppl._src.analysis.layout import LAYOUT_PRIMITIVES
from ppl._src.analysis.masks import NONE
from ppl._src.engine.propagate import CooperatingRule, rule_in
from ppl._src.engine.worklist import paired
from ppl._src.inversion import terms
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.derivation import Derivation, Mode, Rule, Wording
from ppl._src.inversion.diagnosis import has_redundant_outputs
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.rules import calls, casts, cumulative, elementwise, moves, products
from ppl._src.inversion.solvers import SOLVERS
from ppl._src.ir.caching import forget_derivations
from ppl._src.ir.markers import custom_inverse_p
from ppl._src.ir.primitives import CUSTOM_CALLS, is_float
from ppl._src.ir.program import Program
from ppl._src.ir.stage import numpy_promotion
from ppl._src.normalise.passes import normalise


def value_in(cell: InverseAndILDJ) -> Any:
    """NaN outside the range, where the derivation itself keeps a stand-in."""
    if cell.outside is None or not is_float(cell.aval):
        return cell.value
    return jnp.where(cell.outside, jnp.nan, cell.value)


@dataclasses.dataclass(frozen=True)
class Inversion:
    """A derivation that has run as far as it goes, and the values that it started from."""

    derivation: Derivation
    given: Mapping[Var, Any]

    @functools.cached_property
    def is_impossible(self) -> terms.Flags:
        """Whether a loop ran on past a value that lies outside its range, so that NaN means -inf."""
        derivation = self.derivation
        cells = (derivation.cells[var] for var in derivation.program.inputs if derivation.unguarded)
        flagged = terms.any_of(jnp.any(cell.outside) for cell in cells if cell.outside is not None)
        return terms.blamed(flagged, [*self.given.values(), *derivation.program.constants.values()])

    def cells_of(self, variables: Sequence[Var]) -> list[InverseAndILDJ]:
        """If some outputs follow from others there is no Jacobian, and the terms are NaN."""
        fault = [jnp.nan] if has_redundant_outputs(self.derivation, list(self.given)) else []

        def finished(var: Var) -> InverseAndILDJ:
            cell = self.derivation.cells[var]
            own = terms.excusing(terms.collapsed(cell.terms), self.is_impossible)
            logs = (
                () if cell.given is NONE else terms.plus((), own, *(fault if var not in self.given else ()))
            )
            return dataclasses.replace(cell, value=value_in(cell), terms=logs)

        with numpy_promotion():
            return list(map(finished, variables))


@dataclasses.dataclass(frozen=True)
class BuiltinRule(CooperatingRule[InverseAndILDJ]):
    """A rule of the library's. Together they bring the normalising pass and the solvers."""

    apply: Rule

    def solve(self, rules: Mapping[Any, Any], program: Program, incells: Cells, outcells: Cells) -> Inversion:
        for var, cell in zip((*program.inputs, *program.outputs), (*incells, *outcells), strict=True):
            if not isinstance(cell, InverseAndILDJ):
                raise TypeError(f"The built-in rules take InverseAndILDJ cells, not {type(cell).__name__}.")
            if cell.aval.shape != var.aval.shape:
                raise ValueError(f"Expected a cell of shape {var.aval.shape}, but got {cell.aval.shape}.")
        return run_backwards(rules, program, incells, outcells, Mode())


def run_backwards(
    rules: Mapping[Any, Any], program: Program, incells: Cells, outcells: Cells, mode: Mode
) -> Inversion:
    inputs = dict(zip(program.inputs, incells))
    known = {var: _typed(var, cell) for var, cell in inputs.items() if cell.top()}
    program = normalise(program.given(known))
    derivation = Derivation(program, functools.partial(rule_for, rules=rules), mode, solvers=SOLVERS)
    given = {}
    with numpy_promotion():
        for var, cell in inputs.items():
            derivation.cells.update(var, cell)
        for var, cell in zip(program.outputs, outcells):
            if cell.known is not NONE:
                given[var] = _typed(var, cell)
                derivation.observe(var, given[var], cell.terms, cell.outside, cell.known)
        derivation.run()
    return Inversion(derivation, given)


def _typed(var: Var, cell: InverseAndILDJ) -> Any:
    with jax.ensure_compile_time_eval():  # a constant must stay known at trace time
        return cell.value if cell.aval.dtype == var.aval.dtype else cell.value.astype(var.aval.dtype)


def _apply_users(
    rule: Any, derivation: Derivation, equation: JaxprEqn, inputs: Cells, outputs: Cells
) -> None:
    """Takes the operands that a user's rule recovers. The derivation computes the outputs itself."""
    for var, cell in paired(equation, rule(equation, list(inputs), list(outputs)))[: len(inputs)]:
        mask = NONE if cell is None else masks.without(cell.known, derivation.cells[var].known)
        if cell and mask is not NONE and derivation.unconsumed(equation):
            wording = Wording("by a rule of your own", "that rule's")
            derivation.recover(equation, var, mask, cell.value, cell.terms, cell.outside, wording)


_BUILT_IN: dict[str | Primitive, Rule] = {
    **dict.fromkeys([*elementwise.FORMULAS, "integer_pow"], elementwise.invert),
    **dict.fromkeys(elementwise.COMPOSITIONS, elementwise.invert_composition),
    **dict.fromkeys(["max", "min", "clamp"], elementwise.invert_bound),
    "convert_element_type": casts.invert,
    **dict.fromkeys(LAYOUT_PRIMITIVES, moves.invert),
    **dict.fromkeys(moves.SCATTERS, moves.invert_scatter),
    **dict.fromkeys(cumulative.OPERATIONS, cumulative.invert),
    "dot_general": products.invert_dot,
    "triangular_solve": products.invert_triangular_solve,
    "custom_linear_solve": products.invert_linear_solve,
    **dict.fromkeys(CUSTOM_CALLS, calls.open_call),
    custom_inverse_p: calls.invert_custom,
}


class Registry(dict[str | Primitive, Any]):
    """The rules that invert each primitive, for `propagate` with `InverseAndILDJ`.

    A key is a primitive or its name. Every derivation reads this table, so a rule that is added to it, as
    `rule(equation, incells, outcells) -> (incells, outcells)`, serves `inverse` and `log_prob` too.
    """

    def __setitem__(self, key: str | Primitive, rule: Any) -> None:
        super().__setitem__(key, rule)
        forget_derivations()

    def __missing__(self, key: str | Primitive) -> Any:
        if isinstance(key, Primitive) and key.name in self:
            return self[key.name]
        raise KeyError(key)


ildj_registry = Registry({key: BuiltinRule(rule) for key, rule in _BUILT_IN.items()})


def rule_for(equation: JaxprEqn, rules: Mapping[Any, Any] = ildj_registry) -> Rule | None:
    rule = rule_in(rules, equation)
    return rule and (rule.apply if isinstance(rule, BuiltinRule) else functools.partial(_apply_users, rule))
