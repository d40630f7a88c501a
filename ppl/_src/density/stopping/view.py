"""A `while` loop that stops on its own draws, as one step that is taken while it still goes on."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.flags import assuming, conjuncts, root_flag
from ppl._src.density.model import Model
from ppl._src.density.rows import Rows, keeps_rows_apart, rows_behind
from ppl._src.ir.compat import while_operands
from ppl._src.ir.flatten import Builder
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program, reachable
from ppl._src.ir.stage import program_of
from ppl._src.normalise.accumulators import increment_of
from ppl._src.normalise.counting import trip_count, while_test

Flag = tuple[Var, bool]  # with the value that it has while the loop goes on


def _all_hold(flags: Sequence[Flag], *values: Any) -> Any:
    each = (jnp.asarray(x, bool) if value else ~jnp.asarray(x, bool) for x, (_, value) in zip(values, flags))
    return functools.reduce(jnp.logical_and, each)


def _read_by(program: Program, variables: Sequence[Var]) -> Collection[Var]:
    """All that they are computed from, other than by way of keys."""
    producer = {made: step for step in program.equations for made in step.outvars}
    behind = lambda v: [w for w in producer[v].invars if not is_key(w.aval)] if v in producer else []
    return reachable(variables, behind)


class Stopping:
    """Under `vmap`, each of the `lanes` stops by itself. So it does if the loop leaves finished ones alone.

    Attributes:
      goes: maps the operands to whether the loop goes on, as far as its draws decide that.
      step: maps the operands to the new states, and then to whether it goes on after those.
      bound: the greatest number of steps, if a count sets one.
    """

    def __init__(self, model: Model, equation: JaxprEqn) -> None:
        self.model, self.equation, self.where = model, equation, equation.source_info
        tests, consts, self.firsts = while_operands(equation, equation.invars)
        self.consts, builder = [*tests, *consts], Builder()
        self.bound: int | None = None
        statics = {var: x for var in self.consts if (x := self.known(var)) is not None}
        given, states = builder.inputs_for(self.consts, statics), [Var(var.aval) for var in equation.outvars]
        test = while_test(equation, {})
        flags = [flag for flag in conjuncts(Model(test), test.outputs[0]) if not self._counts(test, flag)]
        following = builder.inline(equation.params["body_jaxpr"], [*given[len(tests) :], *states], self.where)

        def tested(flags: Sequence[Flag]) -> tuple[Program, list[Flag]]:
            """The step with these flags as its test. What they say of the states before it is settled."""
            part = test.computing(var for var, _ in flags)
            before, after = (
                builder.call(part, [*given[: len(tests)], *now], self.where) for now in (states, following)
            )
            joined = (
                builder.call(functools.partial(_all_hold, flags), each, self.where)[0]
                for each in (before, after)
            )
            whole = builder.program([*given, *states], [*following, *joined])
            return whole, [root_flag(Model(whole), var, value) for var, (_, value) in zip(before, flags)]

        self.is_random = bool(flags)
        whole, settled = tested(flags or [(test.outputs[0], True)])
        if lanes := _flags_of_lanes(test, flags):
            by_lane, own = tested(lanes)
            whole, settled = (by_lane, own) if self._leaves_lanes_alone(by_lane, own) else (whole, settled)
        self.goes, self.lanes = whole.computing(whole.outputs[-2:-1]), whole.outputs[-1].aval.shape
        self.step = assuming(whole.computing([*following, whole.outputs[-1]]), dict(settled))
        self.states = self.step.inputs[len(self.consts) :]
        self.inner = Model(self.step)
        self.changing = [
            var for var, new in zip(self.states, self.step.outputs) if self.inner.graph.origin(new) is not var
        ]

    def known(self, var: Var) -> Any:
        """Its value, if that is known at trace time."""
        graph = self.model.graph
        return graph.static(var) if graph.is_static(var) and not is_key(var.aval) else None

    def _counts(self, test: Program, flag: Flag) -> bool:
        """Whether that part of the test follows from a count, which then bounds the loop."""
        holds = lambda *xs: _all_hold([flag], *test.computing(flag[:1])(*xs)).any()
        part, operands = program_of(holds, *(var.aval for var in test.inputs))[0], self.equation.invars
        if (count := trip_count(self.equation, lambda i: self.known(operands[i]), test=part)) is not None:
            self.bound = count if self.bound is None else min(count, self.bound)
        return count is not None

    def _leaves_lanes_alone(self, whole: Program, flags: Sequence[Flag]) -> bool:
        """Whether a lane that has finished stays as it is, and each draws for itself."""
        ((flag, value),), count, lanes = flags, len(self.firsts), whole.outputs[-1].aval.shape
        read = {var for step in whole.computing([flag]).equations for var in step.invars} | {flag}
        own = [
            i
            for i, var in enumerate(whole.inputs[-count:])
            if var in read or (self.is_used(i) and not is_key(var.aval))
        ]
        done, going = (assuming(whole, {flag: setting}) for setting in (not value, value))
        stays = lambda i: (
            done.outputs[i] is done.inputs[i - count]
            or (whole.inputs[i - count] is flag and Model(done).value_of(done.outputs[i]) == (not value))
        )
        if not all(stays(i) and whole.outputs[i].aval.shape[: len(lanes)] == lanes for i in own):
            return False
        is_wide = lambda i: whole.outputs[i].aval.shape[: len(lanes)] == lanes
        states = whole.inputs[-count:]
        earlier = lambda i: [
            states.index(var) for var in _read_by(whole, [whole.outputs[i]]) if var in states
        ]
        behind = reachable([*own, *earlier(-1)], earlier)
        wide, shared = [i for i in behind if is_wide(i)], [i for i in behind if not is_wide(i)]
        drawn = Model(whole).varying
        if any(whole.outputs[i] in drawn or any(map(is_wide, earlier(i))) for i in shared):
            return False
        model, inner = (
            Model(p.computing(dict.fromkeys(p.outputs[i] for i in (*wide, -1))).pruned())
            for p in (whole, going)
        )
        rows = rows_behind(inner, [var for var in inner.outputs if var in inner.varying], lanes)
        is_own = rows is not None and len(rows.draws) == len(inner.draws())
        return is_own and keeps_rows_apart(model, [states[i] for i in wide], lanes)

    def tests_first(self, index: int) -> bool:
        """Whether the test reads that state itself, and so applies to its first value too."""
        return self.goes.descendants([self.goes.inputs[len(self.consts) + index]]).issuperset(
            self.goes.outputs
        )

    def is_used(self, index: int) -> bool:
        return bool(self.model.readers[self.equation.outvars[index]])

    @property
    def wanted(self) -> list[int]:
        """The states that change, and are read after the loop. Keys are left out."""
        return [
            i
            for i, var in enumerate(self.states)
            if self.is_used(i) and var in self.changing and not is_key(var.aval)
        ]

    def states_behind(self, program: Program, variables: Sequence[Var]) -> list[int]:
        """The changing states that they read, other than by way of keys."""
        read = _read_by(program, variables)
        return [i for i, var in enumerate(self.states) if var in read and var in self.changing]

    def is_fresh(self, program: Program, var: Var) -> bool:
        """Whether the variable has the same law at every step."""
        return not self.states_behind(program, [var])

    def memory(self, step: Program, variables: Sequence[Var], places: Sequence[int] = ()) -> list[int]:
        """Those states, the ones that the variables read, and all that the `step` computes them from."""
        earlier = lambda index: self.states_behind(step, [step.outputs[index]])
        return sorted(reachable([*places, *self.states_behind(self.step, variables)], earlier))

    def is_whole(self, index: int) -> bool:
        """Whether a state starts as a whole number, and moves by whole numbers or is drawn as one."""
        found = increment_of(self.step, self.states[index], self.step.outputs[index])
        model, var = (
            (Model(found[1]), found[1].outputs[0]) if found else (self.inner, self.step.outputs[index])
        )
        return self.model.ranges[self.firsts[index]].is_integer and model.ranges[var].is_integer

    @property
    def read_by_test(self) -> set[Var]:
        """The variables of `goes` that its result follows from."""
        return {*self.goes.outputs, *(var for step in self.goes.equations for var in step.invars)}

    def tested(self) -> list[int]:
        """The states that decide whether the loop begins."""
        read = self.read_by_test
        return [i for i, var in enumerate(self.goes.inputs[len(self.consts) :]) if var in read]

    def increment(self, index: int) -> tuple[str, Program] | None:
        """For a state that accumulates something fresh: the operation, and a program of that."""
        found = increment_of(self.step, self.states[index], self.step.outputs[index])
        return found if found and self.is_fresh(found[1], found[1].outputs[0]) else None

    def rows(self, program: Program, states: Mapping[int, Var] | None = None) -> Rows:
        """One try, for a program of the step's inputs whose outputs are fresh but for these `states`."""
        firsts = [(states or {}).get(i, var) for i, var in enumerate(self.firsts)]
        program, operands = program.pruned(), [*self.consts, *firsts]
        read = {*program.outputs, *(var for step in program.equations for var in step.invars)}
        is_leaf = lambda var, outer: var in read and not is_key(var.aval) and self.known(outer) is None
        leaves = {var: outer for var, outer in zip(program.inputs, operands) if is_leaf(var, outer)}

        def sampler(key: Any, *values: Any) -> Any:
            given = {var: self.known(outer) for var, outer in zip(program.inputs, operands)} | dict(
                zip(leaves, values)
            )
            for var, own in zip(program.inputs, jax.random.split(key, len(program.inputs))):
                if is_key(var.aval):
                    given[var] = jax.random.split(own, var.aval.shape) if var.aval.ndim else own
            return program(*map(given.get, program.inputs))

        key = next(var.aval for var in operands if is_key(var.aval)).update(shape=())
        return Rows(
            program_of(sampler, key, *(var.aval for var in leaves))[0], list(leaves.values()), [], self.lanes
        )


def _flags_of_lanes(test: Program, flags: Sequence[Flag]) -> list[Flag] | None:
    """For a test of whether any element goes on: the flag of each."""
    model = Model(test)
    step = len(flags) == 1 and model.graph.maker(
        flags[0][0], ["reduce_or" if flags[0][1] else "reduce_and"], ()
    )
    return (
        [root_flag(model, step.invars[0], flags[0][1])] if step and not step.outvars[0].aval.shape else None
    )
