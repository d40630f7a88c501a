"""Inverts a `scan` by inverting its body once.

Forward in time, the carry is known and each step's outputs give that step's inputs. Backward in time, the
last carry is given and each step gives the one before. Either way the Jacobian is block triangular in
time, so the steps' terms add up. The proof is the conservation law, applied to the body.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.ranges import loop_intervals
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.solvers import recurrences
from ppl._src.inversion.solvers.parts import Given, Outcome, Part, TracedFunction, with_statics
from ppl._src.inversion.terms import any_of
from ppl._src.ir.compat import vary_like
from ppl._src.ir.loops import Loop, in_stretches
from ppl._src.ir.primitives import is_key

MAX_STRETCHES = 8  # a loop is cut wherever the set of given outputs changes, into at most this many


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    if equation.primitive.name == "while":
        reason = "`while_loop` runs for a number of steps that is not known beforehand"
        derivation.decline(equation, reason, "Count its steps up to a constant bound, as `lax.scan` does.")
    if equation.primitive.name != "scan":
        return False
    loop = Loop.of(equation)
    if loop.length == 0:
        derivation.expand(equation, lambda *operands: _without_steps(equation, loop, operands))
        return True
    if derivation.unconsumed(equation) and _cut_in_time(derivation, equation, loop):
        return True
    inversion = _Inversion(derivation, equation, loop)
    if derivation.unconsumed(equation):
        if any(mask is not NONE for mask in inversion.offered[: loop.num_carry]) and inversion.backward():
            return True
        if any(inversion.ys) and inversion.forward():
            return True
    return inversion.known_part()


def _without_steps(equation: JaxprEqn, loop: Loop, operands: Sequence[Any]) -> list[Any]:
    ys = loop.split_outputs(equation.outvars)[1]
    return [*loop.split_inputs(operands)[1], *(jnp.zeros(var.aval.shape, var.aval.dtype) for var in ys)]


def _offered(derivation: Derivation, var: Var) -> Mask:
    cell = derivation.cells[var]
    return masks.without(cell.given, cell.settled)


def _cut_in_time(derivation: Derivation, equation: JaxprEqn, loop: Loop) -> bool:
    """Splits the loop where its given outputs change, as they do when the last step's are dropped."""
    changes = np.zeros(loop.length - 1, bool)
    for var in loop.split_outputs(equation.outvars)[1]:
        if np.shape(mask := _offered(derivation, var))[:1] not in ((), (1,)):
            changes |= (mask[1:] != mask[:-1]).reshape(len(changes), -1).any(1)
    if not changes.any():
        return False
    if changes.sum() >= MAX_STRETCHES:
        derivation.decline(
            equation, "`scan` has outputs that are returned at some steps only", "Return every step."
        )
        return False
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), loop.length]
    stretches = [(loop, start, stop) for start, stop in itertools.pairwise(edges)]
    derivation.expand(equation, lambda *operands: in_stretches(stretches, operands, peels=False))
    return True


class _Inversion:
    def __init__(self, derivation: Derivation, equation: JaxprEqn, loop: Loop) -> None:
        self.derivation, self.equation, self.loop = derivation, equation, loop
        self.cells = [derivation.cells[var] for var in equation.invars]
        self.consts, self.start, self.xs = loop.split_inputs(
            [c.value if c.top() else None for c in self.cells]
        )
        self.offered = [_offered(derivation, var) for var in equation.outvars]
        results = [derivation.cells[var] for var in equation.outvars]
        given = [None if mask is NONE else Given.of(cell) for mask, cell in zip(self.offered, results)]
        self.last, ys = loop.split_outputs(given)
        # A term that is the same at every step gets a time axis too.
        self.ys = [y and jax.tree.map(self._in_time, y.of_rank(y.value.ndim)) for y in ys]
        each_step = [m[0] if np.ndim(m) and i >= loop.num_carry else m for i, m in enumerate(self.offered)]
        self.step_offers = [
            (masks.tidy(mask), cell.only_moved and i >= loop.num_carry)
            for i, (mask, cell) in enumerate(zip(each_step, results))
        ]

    def _in_time(self, array: Any) -> Any:
        return jnp.broadcast_to(array, (self.loop.length, *array.shape[1:]))

    def _part(self) -> Part:
        derivation, equation, loop = self.derivation, self.equation, self.loop
        body = with_statics(derivation, loop.body, equation.invars[: loop.num_consts])
        intervals = loop_intervals(loop, [derivation.ranges[var] for var in equation.invars])[0]
        carried = range(loop.num_consts, loop.num_consts + loop.num_carry)
        origins = [equation.invars if i in carried else [var] for i, var in enumerate(equation.invars)]
        # Repairs would tie each carry to the one before, and cost more than the step itself.
        return Part(derivation, body, intervals, origins, repairs=False)

    def _exact(self) -> list[Any] | None:
        """Each step's true carry and inputs, when the forward values are at hand."""
        if (operands := self.derivation.exact(self.equation.invars)) is None:
            return None
        return [*self.loop.run(operands, list(self.loop.successors))[0], *self.loop.split_inputs(operands)[2]]

    def _with_exact_consts(self, exact: list[Any] | None) -> list[Any] | None:
        consts = self.derivation.exact(self.equation.invars[: self.loop.num_consts])
        return None if consts is None or exact is None else [*consts, *exact]

    def _computable(self, wanted: Sequence[Var]) -> list[Var]:
        unknown = {var for var, cell in zip(self.loop.body.inputs, self.cells) if not cell.top()}
        return [var for var in wanted if self.loop.needs([var]).isdisjoint(unknown)]

    def known_part(self) -> bool:
        """Computes the outputs that need none of the unknown operands."""
        loop, derivation = self.loop, self.derivation
        final, stacked = (
            {
                outer: inner
                for outer, inner in zip(outers, inners)
                if derivation.is_wanted(outer) and self._computable([inner])
            }
            for outers, inners in zip(
                loop.split_outputs(self.equation.outvars),
                (loop.successors, loop.body.outputs[loop.num_carry :]),
            )
        )
        if not final and not stacked:
            return False
        derivation.note_unsettled(self.equation.invars)
        values = loop.run([*self.consts, *self.start, *self.xs], list(stacked.values()), list(final.values()))
        for var, value in zip([*stacked, *final], [*values[0], *values[1]]):
            derivation.know(var, value)
        return True

    def forward(self) -> bool:
        loop, part, outcome = self.loop, self._part(), Outcome()
        carry_vars = list(loop.successors)
        start = [None if is_key(var.aval) else value for var, value in zip(carry_vars, self.start)]
        data = (self.xs, self.ys, self._exact())

        def step(carry: list[Any], sliced: Any) -> Any:
            xs, ys, exact = sliced
            inputs, outputs = [*self.consts, *carry, *xs], [*[None] * loop.num_carry, *ys]
            recovered, known = part.solve(
                inputs, outputs, self.step_offers, outcome, self._with_exact_consts(exact)
            )
            following, emitted = loop.split_outputs(known)
            following = [
                None if old is None or new is None else vary_like(jnp.asarray(new), var.aval)
                for var, old, new in zip(carry_vars, carry, following)
            ]
            return following, (
                loop.split_inputs(recovered)[2],
                [None if y else v for y, v in zip(ys, emitted)],
            )

        # A carry that the step cannot follow is no use at the next step: try again without it.
        while True:
            types = [None if value is None else var.aval for var, value in zip(carry_vars, start)]
            traced = TracedFunction.of(step, types, _one_step(data))
            kept = [None if new is None else value for value, new in zip(start, traced.results[0])]
            if (outcome.refusal and not outcome.is_redundant) or all(a is b for a, b in zip(kept, start)):
                break
            start = kept
        if not self._accept(outcome, backward=False):
            return False
        start = [
            None if value is None else vary_like(jnp.asarray(value), var.aval)
            for var, value in zip(carry_vars, start)
        ]
        final, (xs, emitted), method = recurrences.run(traced, start, data, loop.length, loop.reverse)
        xs = [x and x._replace(value=self._in_time(x.value)) for x in xs]
        known = [*final, *jax.tree.map(self._in_time, emitted)]
        self._finish(
            outcome,
            [*[None] * (loop.num_consts + loop.num_carry), *xs],
            known,
            method,
            [*[NONE] * loop.num_carry, *self.offered[loop.num_carry :]],
        )
        return True

    def backward(self) -> bool:
        loop, part, outcome = self.loop, self._part(), Outcome()
        carry_vars = list(loop.successors)
        if any(mask is not ALL and mask is not NONE for mask in self.offered[: loop.num_carry]):
            self.derivation.decline(self.equation, "`scan` has a last carry that is only partly returned")
            return False
        counters = self._computable([var for var, given in zip(carry_vars, self.last) if given is None])
        counted = dict(zip(counters, loop.run([*self.consts, *self.start, *self.xs], counters)[0]))
        data = ([counted.get(var) for var in carry_vars], self.xs, self.ys, self._exact())
        flagged = any(given and given.outside is not None for given in self.last)
        seen: list[bool] = []
        in_full = lambda carry: [
            given and given.in_full(var.aval, flagged) for given, var in zip(carry, carry_vars)
        ]

        def step(carry: list[Any], sliced: Any) -> Any:
            known_carry, xs, ys, exact = sliced
            inputs, exact = [*self.consts, *known_carry, *xs], self._with_exact_consts(exact)
            recovered, known = part.solve(inputs, [*carry, *ys], self.step_offers, outcome, exact)
            _, earlier, found = loop.split_inputs(recovered)
            seen.extend(given.outside is not None for given in earlier if given)
            return in_full(earlier), (found, [None if y else v for y, v in zip(ys, known[loop.num_carry :])])

        traced = TracedFunction.of(step, in_full(self.last), _one_step(data))
        if any(seen) and not flagged:  # the carry needs room for flags after all
            flagged = True
            traced = TracedFunction.of(step, in_full(self.last), _one_step(data))
        if not self._accept(outcome, backward=True):
            return False
        advance = lambda carry, sliced: traced(traced.results, carry, sliced)
        first, (xs, emitted) = lax.scan(advance, in_full(self.last), data, loop.length, not loop.reverse)
        self._finish(
            outcome,
            [*[None] * loop.num_consts, *first, *xs],
            [*[None] * loop.num_carry, *emitted],
            "backward in time",
            self.offered,
        )
        return True

    def _accept(self, outcome: Outcome, backward: bool) -> bool:
        consts, carry, _ = self.loop.split_inputs(outcome.recovered)
        expected = self.offered[: self.loop.num_carry] if backward else [NONE] * len(carry)
        recovered = [
            (var, cell)
            for var, cell, m in zip(self.equation.invars, self.cells, outcome.recovered)
            if m is not NONE
        ]
        if outcome.refusal:
            self.derivation.decline_with(self.equation, outcome.refusal)
            if backward or not (outcome.is_redundant and recovered and self.derivation.mode.checks_forward):
                return False
        if any(mask is not NONE for mask in consts) or any(
            got is not want for got, want in zip(carry, expected)
        ):
            reason = "`scan` has outputs that follow from its state, or from the same unknown at every step"
            self.derivation.decline(self.equation, reason, "Return each quantity once.")
        elif any(cell.known is not NONE for _, cell in recovered) or len(dict(recovered)) < len(recovered):
            self.derivation.decline(
                self.equation, "`scan` reads values that other outputs already determine in part"
            )
        else:
            return True
        return False

    def _finish(
        self,
        outcome: Outcome,
        found: Sequence[Given | None],
        known: Sequence[Any],
        method: str,
        used: Sequence[Mask],
    ) -> None:
        """Hands the results to the derivation. `used` holds the output elements that were consumed."""
        derivation, equation = self.derivation, self.equation
        wording = Wording(f"each step in turn, {method}", "the sum over steps", outcome.steps)
        doubt = derivation.stand_ins(equation.invars)
        first_x = self.loop.num_consts + self.loop.num_carry
        for index, (given, mask) in enumerate(zip(found, outcome.recovered)):
            if given is not None:
                stacked = index >= first_x
                mask = mask[None] if stacked and np.ndim(mask) else mask
                given = given._replace(outside=any_of([given.outside, doubt]))
                derivation.give(equation, index, mask, *given, wording, stacked and outcome.only_moved[index])
                if stacked or not outcome.is_total or any(map(derivation.is_read_forward, equation.outvars)):
                    derivation.unguarded.append(equation.invars[index])
        for var, mask, value in zip(equation.outvars, used, known):
            cell = derivation.cells[var]
            if mask is not NONE:
                derivation.settle(var, mask, cell.value, cell.outside)
            elif value is not None and cell.known is NONE:
                derivation.know(var, value)


def _one_step(data: Any) -> Any:
    return jax.eval_shape(lambda arrays: jax.tree.map(lambda array: array[0], arrays), data)
