"""Runs a program backwards on the engine, emitting JAX operations as it goes.

Soundness rests on a conservation law. Each backward step turns given elements of an equation's output
into as many elements of its operands, and never revisits an element. So when as many elements reach
the program's sources as were given, every output was consumed once and the Jacobian is triangular in
the order of the steps: their log terms add up to its log-determinant.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.ranges import Ranges
from ppl._src.engine.propagate import Worklist
from ppl._src.errors import Refusal
from ppl._src.inversion import forward
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.terms import Flags, Terms, any_of
from ppl._src.staging.compat import vary_like
from ppl._src.staging.flatten import rewrite
from ppl._src.staging.graph import Graph
from ppl._src.staging.program import Program, attributed_to, bind, run
from ppl._src.staging.source import location_of

# Called when an equation has given output elements left or a partly known operand. It reports
# what it learns through `Derivation.give`, `.expand` or `.decline`.
Rule = Callable[["Derivation", JaxprEqn, Cells, Cells], None]


class Wording(NamedTuple):
    """How `explain` and the docs show a step, with x for the operand, y for the output, c for what is known."""

    inverse: str
    ildj: str = "0"
    inner: Sequence[Step] = ()  # the steps of a loop's body or a branch


class Step(NamedTuple):
    equation: JaxprEqn
    count: int  # type: ignore[assignment]
    wording: Wording


@dataclasses.dataclass(frozen=True)
class Mode:
    principal_branch: bool = True  # else a many-to-one step must be shown one-to-one on its operand's range
    track_stand_ins: bool = True  # flags whatever is computed from a stand-in; a total does not need it
    signs: Mapping[Var, int] = dataclasses.field(
        default_factory=dict
    )  # preimages to take, by a fold's output


class Derivation:
    """`forward_values`, if passed, are used in place of recovered ones, which may have lost precision."""

    def __init__(
        self,
        program: Program,
        rule_for: Callable[[JaxprEqn], Rule | None],
        mode: Mode,
        forward_values: dict[Var, Any] | None = None,
    ) -> None:
        self.program, self.rule_for, self.mode, self.forward_values = program, rule_for, mode, forward_values
        self.graph = Graph(program)
        self.ranges = Ranges(self.graph)
        self.layout: Callable[[JaxprEqn], Layout | None] = functools.cache(
            functools.partial(layout_of, graph=self.graph)
        )
        self.cells = Worklist(InverseAndILDJ, self._visit, program.equations)
        self.steps: list[Step] = []
        self.declined: dict[JaxprEqn, Refusal] = {}
        self._consumed: collections.Counter[JaxprEqn] = collections.Counter()
        self._expanded: set[JaxprEqn] = set()
        self._uses = collections.Counter(program.outputs)
        self._read_forward: set[Var] = set()
        self._adopt(program)

    def know(self, var: Var, value: Any) -> None:
        self.cells.update(var, InverseAndILDJ(var.aval, ALL, value, settled=ALL))

    def observe(self, var: Var, value: Any, terms: Terms = (), outside: Flags = None) -> None:
        """Gives the value of an output."""
        self._arrive(var, ALL, value, terms, outside, True)

    def run(self) -> None:
        self.cells.run()

    def give(
        self,
        equation: JaxprEqn,
        operand: int,
        mask: Mask,
        value: Any,
        terms: Terms,
        outside: Flags,
        wording: Wording,
        only_moved: bool = False,
    ) -> None:
        """Records elements of an operand, unknown so far, as recovered from as many given output elements."""
        var = equation.invars[operand]
        if self.forward_values is not None:
            value, outside = self.forward_values[var], None
        count = masks.count(mask, var.aval.shape)
        self._consumed[equation] += count
        self.steps.append(Step(equation, count, wording))
        self._arrive(var, mask, value, terms, outside, only_moved)

    def expand(self, equation: JaxprEqn, replacement: Callable[..., Any] | Any) -> None:
        """Carries on with the equations of an equivalent function or jaxpr in the equation's place."""
        part = rewrite(equation, replacement)
        self._expanded.add(equation)
        self._uses.subtract(equation.invars)
        self.graph.extend(part.equations, part.constants)
        self.cells.replace(equation, part.equations)
        self._adopt(part)
        if self.forward_values is not None:
            self.forward_values.update(part.constants)
            run(part.equations, self.forward_values)

    def decline(self, equation: JaxprEqn, reason: str, remedy: str = "", impossible: bool = False) -> None:
        """Says what to tell the user if the equation's outputs are never consumed."""
        self.declined[equation] = Refusal(reason, location_of(equation), remedy=remedy, impossible=impossible)

    def settle(self, var: Var, mask: Mask, value: Any, outside: Flags) -> None:
        """Confirms given elements, with stand-ins for any that turned out to be impossible."""
        value = vary_like(value, var.aval)
        self.cells.update(var, InverseAndILDJ(var.aval, mask, value, mask, mask, outside=outside))

    def given_count(self, variables: Sequence[Var]) -> int:
        return sum(masks.count(self.cells[var].given, var.aval.shape) for var in variables)

    def unconsumed(self, equation: JaxprEqn) -> int:
        return self.given_count(equation.outvars) - self._consumed[equation]

    def _arrive(
        self, var: Var, mask: Mask, value: Any, terms: Terms, outside: Flags, only_moved: bool
    ) -> None:
        if self.cells[var].known is ALL:  # an output that is returned twice, or is a constant
            return
        settled = NONE if var in self.graph.producer else mask
        value = vary_like(value, var.aval)
        self.cells.update(
            var, InverseAndILDJ(var.aval, mask, value, mask, settled, terms, outside, only_moved)
        )

    def _adopt(self, program: Program) -> None:
        for var, value in program.constants.items():
            self.know(var, value)
        for var in (*program.inputs, *(var for equation in program.equations for var in equation.outvars)):
            if 0 in getattr(var.aval, "shape", ()) and jnp.issubdtype(var.aval.dtype, jnp.number):
                self.know(var, vary_like(jnp.zeros(var.aval.shape, var.aval.dtype), var.aval))
        for equation in program.equations:
            self._uses.update(equation.invars)
        # Only a value with a second use, and whatever leads to it, is ever read forward once it is given.
        for equation in reversed(program.equations):
            self._read_forward.update(var for var in equation.outvars if self._uses[var] > 1)
            if not self._read_forward.isdisjoint(equation.outvars):
                self._read_forward.update(equation.invars)

    def _visit(self, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
        is_given = any(cell.given is not NONE for cell in outputs)
        if not is_given and all(cell.known is NONE for cell in inputs) and inputs:
            return
        owing = is_given and self.unconsumed(equation) > 0
        is_partial = any(cell.known is not ALL and cell.known is not NONE for cell in inputs)
        is_open = any(cell.known is not ALL for cell in inputs)
        if is_open and (owing or is_partial) and (rule := self.rule_for(equation)):
            with attributed_to(equation):
                rule(self, equation, inputs, outputs)
            if equation in self._expanded:
                return
            inputs = [self.cells[var] for var in equation.invars]
            outputs = [self.cells[var] for var in equation.outvars]
            owing = self.unconsumed(equation) > 0
        if any(map(self._awaits_forward, equation.outvars, outputs)):
            self._run_forward(equation, inputs, outputs)
        elif not owing:
            self.cells.retire(equation)

    def _awaits_forward(self, var: Var, cell: InverseAndILDJ) -> bool:
        return cell.known is not ALL or (cell.settled is not ALL and var in self._read_forward)

    def _run_forward(self, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
        """Computes unknown outputs, and settles given ones once their operands are.

        The engine takes the earliest equation first. So a given value travels to its source and is
        settled on the way back before any later code, such as the user's `sqrt`, can read it.
        """
        layout = self.layout(equation)
        known = forward.reach(equation, layout, [cell.known for cell in inputs])
        if known is NONE:
            return
        fresh = [masks.without(known, cell.known) for cell in outputs]
        ripe = [
            masks.without(cell.given, cell.settled) if var in self._read_forward else NONE
            for var, cell in zip(equation.outvars, outputs)
        ]
        if any(mask is not NONE for mask in ripe):
            settled = forward.reach(equation, layout, [cell.settled for cell in inputs])
            ripe = [masks.both(mask, settled) for mask in ripe]
        repairs = forward.any_flag(inputs) and any(mask is not NONE for mask in ripe)
        values: Sequence[Any] = [None] * len(outputs)
        flags: Sequence[Flags] = values
        if repairs or any(mask is not NONE for mask in fresh):
            operands = forward.operands_for(equation, layout, inputs, known)
            values = bind(equation, operands)
            if repairs or self.mode.track_stand_ins:
                flags = forward.tainted(equation, layout, inputs, operands)
        for var, cell, new, checked, value, flag in zip(
            equation.outvars, outputs, fresh, ripe, values, flags
        ):
            if checked is not NONE:
                repaired = cell.value if flag is None else jnp.where(flag, value, cell.value)
                self.settle(var, checked, repaired, any_of([flag, cell.outside]))
            if new is not NONE:
                if known is not ALL:
                    value = jnp.broadcast_to(value, var.aval.shape)
                self.cells.update(var, InverseAndILDJ(var.aval, new, value, settled=new, outside=flag))
