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
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.layout import Layout, layout_of
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.ranges import Interval, Ranges
from ppl._src.analysis.reach import reach
from ppl._src.engine.worklist import Worklist
from ppl._src.errors import Refusal
from ppl._src.inversion import forward
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.forward import Cells
from ppl._src.inversion.terms import Flags, Terms, any_of, plus
from ppl._src.inversion.uses import Uses
from ppl._src.ir.compat import vary_like
from ppl._src.ir.flatten import rewrite
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import ELEMENTWISE, is_float
from ppl._src.ir.program import Circuit, attributed_to, bind, run
from ppl._src.ir.source import location_of
from ppl._src.normalise.passes import normalise

# Called when an equation has given output elements left or a partly known operand. It reports
# what it learns through `Derivation.give`, `.expand` or `.decline`.
Rule = Callable[["Derivation", JaxprEqn, Cells, Cells], None]


# Called for an equation that no rule can get past. It says whether it made progress.
Solver = Callable[["Derivation", JaxprEqn], bool]

# An array may be recovered a few elements at a time, but each round adds to the derived code.
MAX_ROUNDS = 256
_SMALL = 8  # elements; for a larger array a solver is tried before such rounds begin


class Wording(NamedTuple):
    """How `explain` and the docs show a step: x is the operand, y the output, and c is known."""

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
    places_terms: bool = True  # else only their total matters
    repairs: bool = True  # replaces a given value that proves impossible, before later code reads it
    # The preimage to take at each fold, by the fold's output.
    signs: Mapping[Var, int] = dataclasses.field(default_factory=dict)
    discrete: frozenset[Var] = frozenset()  # sources that may be discrete draws
    # Values of discrete draws alone. The caller checks them by running the program forward.
    on_lattice: frozenset[Var] = frozenset()
    checks_forward: bool = False  # so a loop may drop outputs that follow from its others
    # There are more outputs than inputs. Any of them may be used, and the terms mean nothing.
    has_surplus: bool = False
    # For a program inside another: the derivation and the variable that each known input comes from.
    outer: Mapping[Var, tuple[Derivation, Var]] = dataclasses.field(default_factory=dict)
    traced: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what is worth tracing only once


class Derivation:
    """`forward_values`, if passed, are used in place of recovered ones, which may have lost precision."""

    def __init__(
        self,
        program: Circuit,
        rule_for: Callable[[JaxprEqn], Rule | None],
        mode: Mode,
        forward_values: dict[Var, Any] | None = None,
        solvers: Sequence[Solver] = (),
        intervals: dict[Var, Interval] | None = None,
    ) -> None:
        self.solvers = solvers
        self.program, self.rule_for, self.mode, self.forward_values = program, rule_for, mode, forward_values
        self.graph = Graph(program)
        self.ranges = Ranges(self.graph, intervals)
        self.layout: Callable[[JaxprEqn], Layout | None] = functools.cache(
            functools.partial(layout_of, graph=self.graph)
        )
        self.cells = Worklist(InverseAndILDJ, self._visit, program.equations)
        self.steps: list[Step] = []
        self.declined: dict[JaxprEqn, Refusal] = {}
        self.unguarded: list[Var] = []  # recovered by steps that ran code on values not yet checked
        self.fruitless: set[JaxprEqn] = set()  # tried as a group since the last progress, to no end
        self.position = self.cells.position
        self._reached: set[Var] = set()
        self._stalled: dict[JaxprEqn, None] = {}
        self._rounds: collections.Counter[JaxprEqn] = collections.Counter()
        self._deferred: dict[JaxprEqn, bool] = {}  # whether it still waits for the solvers
        self._consumed: collections.Counter[JaxprEqn] = collections.Counter()
        self._expanded: set[JaxprEqn] = set()
        self._checked: dict[JaxprEqn, set[Var]] = {}  # operands that were settled before any step read them
        self.uses = Uses(program.outputs)
        self._read_forward: set[Var] = set()
        self._adopt(program)

    def know(self, var: Var, value: Any) -> None:
        self.cells.update(var, InverseAndILDJ(var.aval, ALL, value, settled=ALL))

    def observe(
        self,
        var: Var,
        value: Any,
        terms: Terms = (),
        outside: Flags = None,
        mask: Mask = ALL,
        only_moved: bool = True,
    ) -> None:
        """Gives the value of an output."""
        self._arrive(var, mask, value, terms, outside, only_moved)

    def run(self) -> None:
        """Applies rules, and solvers where the rules stall, until neither makes progress."""
        self.cells.run()
        while self._try_solvers() or self._resume_deferred():
            pass

    def give(self, equation: JaxprEqn, operand: int, *details: Any) -> None:
        """`recover`, for one of the equation's own operands."""
        self.recover(equation, equation.invars[operand], *details)

    def recover(
        self,
        equation: JaxprEqn,
        var: Var,
        mask: Mask,
        value: Any,
        terms: Terms,
        outside: Flags,
        wording: Wording,
        only_moved: bool = False,
    ) -> None:
        """Records unknown elements of a variable as recovered from as many of the equation's outputs."""
        count = masks.count(mask, var.aval.shape)
        self.consume(equation, count)
        self.steps.append(Step(equation, count, wording))
        if self.forward_values is not None:
            if outside is not None:  # rounding put the output out of range, so the terms are a stand-in's
                terms = plus(terms, jnp.where(outside, jnp.nan, 0.0))
            value, outside = self.forward_values[var], None
        elif self.ranges.is_integer_input(var) and not only_moved and is_float(value):
            value = jnp.round(value)
        self._arrive(var, mask, value, terms, outside, only_moved)

    def consume(self, equation: JaxprEqn, count: int) -> None:
        self._consumed[equation] += count
        if equation not in self._checked and not self._read_forward.isdisjoint(equation.outvars):
            self._checked[equation] = {var for var in equation.invars if self.cells[var].settled is ALL}
        self._rounds[equation] += 1

    def expand(self, equation: JaxprEqn, replacement: Any, operands: Sequence[Var] = ()) -> None:
        """Puts an equivalent function or jaxpr in the equation's place; it may take earlier operands."""
        part = rewrite(equation.replace(invars=list(operands)) if operands else equation, replacement)
        if not callable(replacement):  # the body of a call, which the normalising pass did not enter
            part = normalise(part, unknown=[var for var in part.inputs if not self.cells[var].top()])
        self._expanded.add(equation)
        self.uses.remove(equation)
        self.graph.extend(part.equations, part.constants)
        self._stalled.pop(equation, None)
        self.cells.replace(equation, part.equations)
        self._adopt(part)
        if self.forward_values is not None:
            self.forward_values.update(part.constants)
            run(part.equations, self.forward_values)

    def bypass(self, end: JaxprEqn, equations: Sequence[JaxprEqn]) -> None:
        """Spares a loop's body from running the steps that only lead to `end`, which is undone."""
        reads = collections.Counter(() if self.mode.repairs else end.invars)
        for equation in reversed(equations):
            if all(0 < reads[var] == self.uses.count[var] for var in equation.outvars):
                reads.update(equation.invars)
                self.cells.retire(equation)

    def decline(self, equation: JaxprEqn, reason: str, remedy: str = "", impossible: bool = False) -> None:
        """Says what to tell the user if the equation's outputs are never consumed."""
        self.declined[equation] = Refusal(reason, location_of(equation), remedy=remedy, impossible=impossible)

    def decline_with(self, equation: JaxprEqn, refusal: Refusal) -> None:
        """Passes on the refusal of a program inside the equation."""
        refusal.locations = refusal.locations or list(filter(None, [location_of(equation)]))
        self.declined[equation] = refusal

    def exact(self, variables: Sequence[Var]) -> list[Any] | None:
        """Their forward values, if those are at hand."""
        return None if self.forward_values is None else [self.forward_values[var] for var in variables]

    def stand_ins(self, variables: Sequence[Var], elementwise: bool = False) -> Flags:
        """Flags for what is recovered with the help of these known values, some of which may be stand-ins."""
        flags = [self.cells[var].outside for var in variables if self.mode.track_stand_ins]
        return any_of(flag if elementwise else jnp.any(flag) for flag in flags if flag is not None)

    def note_unsettled(self, variables: Sequence[Var]) -> None:
        """Records that a loop reads these, although the draws that it makes parameters for are unchecked."""
        self.unguarded += [
            v for v in variables if masks.without(self.cells[v].given, self.cells[v].settled) is not NONE
        ]

    def is_wanted(self, var: Var) -> bool:
        return self.uses.count[var] > 0 and self.cells[var].known is NONE

    def is_read_forward(self, var: Var) -> bool:
        return var in self._read_forward

    def is_deferred(self, equation: JaxprEqn) -> bool:
        return self._deferred.get(equation, False)

    def unknown_ancestry(self, variables: Sequence[Var]) -> list[JaxprEqn]:
        return self.graph.ancestry(variables, _Known(self.cells, frozenset()))

    def newly_reached(self, equation: JaxprEqn) -> list[JaxprEqn]:
        """The equations behind its unknown operands, except those that an earlier call returned."""
        found = self.graph.ancestry(equation.invars, _Known(self.cells, self._reached))
        self._reached.update(var for step in found for var in step.outvars)
        return found

    def may_be_discrete(self, variables: Sequence[Var]) -> bool:
        """Whether a discrete draw is among what is unknown about them: a joint Jacobian would mix it in."""
        if not self.mode.discrete:
            return False
        behind = [var for equation in self.unknown_ancestry(variables) for var in equation.invars]
        return any(var in self.mode.discrete and not self.cells[var].top() for var in (*variables, *behind))

    @property
    def stalled(self) -> list[JaxprEqn]:
        return list(filter(self.unconsumed, self._stalled))

    def settle(self, var: Var, mask: Mask, value: Any, outside: Flags) -> None:
        """Confirms given elements, with stand-ins for any that turned out to be impossible."""
        value = vary_like(value, var.aval)
        self.cells.update(var, InverseAndILDJ(var.aval, mask, value, mask, mask, outside=outside))

    def given_count(self, variables: Sequence[Var]) -> int:
        return sum([masks.count(self.cells[var].given, var.aval.shape) for var in variables])

    def unconsumed(self, equation: JaxprEqn) -> int:
        return self.given_count(equation.outvars) - self._consumed[equation]

    def _try_solvers(self) -> bool:
        progress = False
        self.fruitless.clear()
        for equation in sorted(self._stalled, key=self.position.__getitem__):
            is_open = not all(self.cells[var].top() for var in equation.invars)
            is_pending = self.unconsumed(equation) > 0 or equation.primitive.name in _CONTROL_FLOW
            if equation in self._expanded or not (is_open and is_pending):
                self._stalled.pop(equation, None)
                continue
            with attributed_to(equation):
                solved = any(solver(self, equation) for solver in self.solvers)
            if solved:
                progress = True
                self.fruitless.clear()
                self.cells.run()
        return progress

    def _resume_deferred(self) -> bool:
        waiting = [equation for equation, waits in self._deferred.items() if waits]
        for equation in waiting:
            self._deferred[equation] = False
            if equation not in self._expanded:
                self._visit(
                    equation,
                    *([self.cells[var] for var in side] for side in (equation.invars, equation.outvars)),
                )
                self.cells.run()
        return bool(waiting)

    def _is_held_back(self, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> bool:
        """Whether an equation must wait, since only rounds could solve it, as with a first difference."""
        if equation.primitive.name not in ELEMENTWISE:
            return False
        gaps = [masks.without(outputs[0].given, cell.known) for cell in inputs]
        pairs = () if self.layout(equation) else itertools.combinations(gaps, 2)  # a constant mask picks one
        is_tangled = any(masks.both(*pair) is not NONE for pair in pairs)
        if is_tangled and outputs[0].aval.size > _SMALL and self._deferred.setdefault(equation, True):
            return True
        if self._rounds[equation] < max(MAX_ROUNDS, len(self.program.equations)):
            return False
        reason = (
            f"`{equation.primitive.name}` yields only a few elements at a time, in over {MAX_ROUNDS} rounds"
        )
        self.decline(equation, reason, "Write the recurrence with `lax.scan`.")
        return True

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

    def _adopt(self, program: Circuit) -> None:
        for var, value in program.constants.items():
            self.know(var, value)
        for var in (*program.inputs, *(var for equation in program.equations for var in equation.outvars)):
            if 0 in getattr(var.aval, "shape", ()) and jnp.issubdtype(var.aval.dtype, jnp.number):
                self.know(var, vary_like(jnp.zeros(var.aval.shape, var.aval.dtype), var.aval))
        self.uses.add(program.equations)
        # Only a value with a second use, and whatever leads to it, is ever read forward once it is given.
        for equation in reversed(program.equations) if self.mode.repairs else ():
            self._read_forward.update(var for var in equation.outvars if self.uses.count[var] > 1)
            if not self._read_forward.isdisjoint(equation.outvars):
                self._read_forward.update(equation.invars)

    def _visit(self, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
        is_given = is_open = is_partial = False
        is_blank = bool(inputs)
        for cell in outputs:
            is_given |= cell.given is not NONE
        for cell in inputs:
            is_blank &= cell.known is NONE
            is_open |= cell.known is not ALL
            is_partial |= cell.known is not ALL and cell.known is not NONE
        if is_blank and not is_given:
            return
        is_pending = is_given and self.unconsumed(equation) > 0
        is_control_flow = equation.primitive.name in _CONTROL_FLOW
        if is_open and (is_pending or is_control_flow) and equation.primitive is not draw_p:
            self._stalled[equation] = None
        rule = self.rule_for(equation) if is_open and (is_pending or is_partial) else None
        if rule and not (is_pending and is_partial and self._is_held_back(equation, inputs, outputs)):
            with attributed_to(equation):
                rule(self, equation, inputs, outputs)
            if equation in self._expanded:
                return
            outputs = [self.cells[var] for var in equation.outvars]
            is_pending = self.unconsumed(equation) > 0
        results = zip(equation.outvars, outputs)
        # A loop that has been undone is not run again for a result that nothing reads.
        is_undone = is_control_flow and self._consumed[equation] > 0
        if any(self._awaits_forward(v, cell) for v, cell in results if self.uses.count[v] or not is_undone):
            self._run_forward(equation, [self.cells[var] for var in equation.invars], outputs)
        elif not is_pending:
            self.cells.retire(equation)
            if not is_control_flow:
                self._stalled.pop(equation, None)

    def _awaits_forward(self, var: Var, cell: InverseAndILDJ) -> bool:
        return cell.known is not ALL or (cell.settled is not ALL and var in self._read_forward)

    def _run_forward(self, equation: JaxprEqn, inputs: Cells, outputs: Cells) -> None:
        """Computes unknown outputs, and settles given ones once their operands are.

        The engine takes the earliest equation first. So a given value travels to its source and is
        settled on the way back before any later code, such as the user's `sqrt`, can read it.
        """
        layout = self.layout(equation)
        known = reach(equation, layout, [cell.known for cell in inputs])
        if known is NONE:
            return
        if equation.primitive.name == "scan":
            self.note_unsettled(equation.invars)
        # Unread elements would cost their computation, as part of the value that a backward step takes.
        live = known if known is ALL else masks.both(known, self.uses.live(equation.outvars[0], self.layout))
        fresh = [masks.without(live, cell.known) for cell in outputs]
        settling = [
            masks.without(cell.given, cell.settled) if var in self._read_forward else NONE
            for var, cell in zip(equation.outvars, outputs)
        ]
        if any(mask is not NONE for mask in settling):
            settled = reach(equation, layout, [cell.settled for cell in inputs])
            settling = [masks.both(mask, settled) for mask in settling]
        # An output agrees with any stand-ins that it was solved with, so those call for no repair.
        sound = () if self.mode.track_stand_ins else self._checked.get(equation, ())
        suspects = [cell for var, cell in zip(equation.invars, inputs) if var not in sound]
        repairs = forward.any_flag(suspects) and any(mask is not NONE for mask in settling)
        values: Sequence[Any] = [None] * len(outputs)
        flags: Sequence[Flags] = values
        if self.forward_values is not None and all(var in self.forward_values for var in equation.outvars):
            values = [self.forward_values[var] for var in equation.outvars]
        elif repairs or any(mask is not NONE for mask in fresh):
            operands = forward.operands_for(equation, layout, inputs, known)
            values = bind(equation, operands)
            if repairs or self.mode.track_stand_ins:
                flags = forward.tainted(equation, layout, inputs, operands)
        for var, cell, new, checked, value, flag in zip(
            equation.outvars, outputs, fresh, settling, values, flags
        ):
            if checked is not NONE:
                repaired = cell.value if flag is None else jnp.where(flag, value, cell.value)
                self.settle(var, checked, repaired, any_of([flag, cell.outside]))
            if new is not NONE and live is ALL and cell.given is NONE and cell.known is not NONE:
                self.cells.forget(var)  # so that the part which was computed before becomes dead code
                new = ALL
            if new is not NONE:
                if known is not ALL:
                    value = jnp.broadcast_to(value, var.aval.shape)
                self.cells.update(var, InverseAndILDJ(var.aval, new, value, settled=new, outside=flag))


_CONTROL_FLOW = ("scan", "cond")  # some of their outputs may follow from only some of their operands


@dataclasses.dataclass(frozen=True)
class _Known:
    cells: Worklist[InverseAndILDJ]
    besides: Container[Var]

    def __contains__(self, var: Any) -> bool:
        return var in self.besides or self.cells[var].top()
