"""Runs `step(carry, data) -> (carry, results)` over time, with as little in a loop as possible."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from ppl._src.analysis.masks import ALL, NONE
from ppl._src.analysis.reach import reached
from ppl._src.inversion.solvers.parts import TracedFunction
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import delayed
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import WRITING, indices_of
from ppl._src.ir.program import Program

MAX_MEMORY = 32  # steps; a carry that remembers more is followed by a loop
_FEW_STEPS = 8  # equations; so few cost less in the loop than their results do to store
_HEAVY = {
    "dot_general",
    "conv_general_dilated",
    "scan",
    "while",
    "cond",
    "triangular_solve",
    "cholesky",
    "lu",
}


def _memory(step: TracedFunction, num_carry: int) -> int | None:
    """After how many steps the carry is a function of the data alone, as an autoregression's is."""
    program = step.program.computing(jax.tree.leaves(step.results[0]))
    graph, known = Graph(program), [NONE] * num_carry
    for steps in range(MAX_MEMORY + 1):
        if all(mask is ALL for mask in known):
            return steps
        found = reached(program.equations, graph, dict(zip(program.inputs, known)))
        following = [found.get(var, ALL) for var in program.outputs]
        if all((new == old).all() for new, old in zip(following, known)):
            break
        known = following
    return None


def _from(program: Program, known: Collection[Var], wanted: Sequence[Var]) -> Program:
    """The part of the program that computes some of its variables from others."""
    rest = tuple(e for e in program.equations if not all(var in known for var in e.outvars))
    return Program(tuple(known), rest, tuple(wanted), program.constants).pruned()


class _History:
    """Variables of a step, each with its values at every time."""

    def __init__(
        self, step: TracedFunction, start: list[Any], data: list[Any], length: int, reverse: bool
    ) -> None:
        self.program, self.length, self.reverse = step.program, length, reverse
        self.start = dict(zip(self.program.inputs, start))
        self.successor = dict(zip(self.start, jax.tree.leaves(step.results[0]), strict=True))
        self.values = dict(zip(self.program.inputs[len(start) :], data, strict=True))
        self.time_axis: dict[Var, int] = {}  # where it is not the first
        self.varying = self.program.descendants(self.program.inputs)

    @property
    def fills_a_buffer(self) -> bool:
        """Whether a step writes into its state, at a place that differs from step to step."""
        of_carry, steps = (
            self.program.descendants(self.start),
            self.program.computing(self.successor.values()),
        )
        writes = (e for e in steps.equations if e.primitive.name in WRITING and e.invars[0] in of_carry)
        return any(not self.varying.isdisjoint(indices_of(write)) for write in writes)

    def compute(self, wanted: Sequence[Var], out_axes: list[int] | int = 0) -> list[Any]:
        """The wanted variables' values, for all steps at once."""
        part, in_axes = (
            _from(self.program, self.values, wanted),
            [self.time_axis.get(v, 0) for v in self.values],
        )
        return jax.vmap(part, tuple(in_axes) or 0, out_axes, axis_size=self.length)(*self.values.values())

    def follow_by_shifts(self, carries: Sequence[Var], memory: int) -> None:
        """Computes, with no loop, the carries that the last `memory` steps' data determine."""
        # With time last, each lag of a short buffer is a plain copy of the series.
        axes = [int(memory > 1 and var.aval.ndim == 1 and var.aval.size <= MAX_MEMORY) for var in carries]
        for var, axis in zip(carries, axes):
            self.values[var] = jnp.repeat(jnp.expand_dims(self.start[var], axis), self.length, axis)
            self.time_axis[var] = axis
        for _ in range(memory if carries else 0):
            later = self.compute([self.successor[var] for var in carries], axes)
            for var, values, axis in zip(carries, later, axes):
                self.values[var] = delayed(values, self.start[var], self.reverse, axis)

    def follow_by_loop(self) -> bool:
        """Computes the carries in a loop, doing ahead whatever does not need the step before.

        Returns False if that is too much to store.
        """
        of_carry = self.program.descendants(self.start)
        self.follow_by_shifts([var for var, after in self.successor.items() if after not in of_carry], 1)
        carries = [var for var in self.start if var not in self.values]
        successors, looped = [self.successor[var] for var in carries], self.program.descendants(carries)
        steps = [e for e in self.program.computing(successors).equations if e.outvars[0] in self.varying]
        if len(steps) <= _FEW_STEPS and _HEAVY.isdisjoint(vocabulary(steps)):
            looped.update(var for equation in steps for var in equation.outvars)
        inner = [equation for equation in steps if equation.outvars[0] in looped]
        read = dict.fromkeys([*(var for equation in inner for var in equation.invars), *successors])
        ahead = [var for var in read if var in self.varying and var not in looped]
        if not _HEAVY.isdisjoint(vocabulary(inner)) or not _is_small(ahead, self.values):
            return False
        self.values.update(zip(ahead, self.compute(ahead)))
        body = _from(self.program, dict.fromkeys([*carries, *ahead]), successors)

        def advance(carry: list[Any], sliced: list[Any]) -> Any:
            following = body(*carry, *sliced)
            return following, (following, carry)

        first, data = [self.start[var] for var in carries], [self.values[var] for var in ahead]
        after, before = lax.scan(advance, first, data, self.length, self.reverse)[1]
        self.values.update(zip([*successors, *carries], [*after, *before]))
        return True

    def results(self, wanted: Sequence[Var]) -> list[Any]:
        """The wanted values over time. One that is the same at every step has a time axis of length one."""
        fixed = [var for var in wanted if var not in self.varying]
        found = dict(zip(wanted, self.compute(wanted)))
        found.update((var, jnp.asarray(x)[None]) for var, x in zip(fixed, _from(self.program, (), fixed)()))
        return [found[var] for var in wanted]


def _is_small(stored: Iterable[Var], data: Iterable[Var]) -> bool:
    """Whether what is stored for every step is small enough not to dwarf that step's data."""
    size = lambda variables: sum(var.aval.size for var in variables)
    return size(stored) <= 2 * MAX_MEMORY * max(size(data), 1)


def run(step: TracedFunction, start: Any, data: Any, length: int, reverse: bool) -> tuple[Any, Any, str]:
    """The last carry, results that broadcast to the stacked ones, and the method in words."""
    history = _History(step, jax.tree.leaves(start), jax.tree.leaves(data), length, reverse)
    is_small, method = _is_small(history.start, history.values), "forward in time"
    is_small &= not history.fills_a_buffer  # which grows with the length
    if is_small and (memory := _memory(step, len(history.start))) is not None:
        history.follow_by_shifts(list(history.start), memory)
        method = "all at once, since the carry follows from the outputs"
    elif not (is_small and history.follow_by_loop()):
        return *lax.scan(functools.partial(step, step.results), start, data, length, reverse), method
    variables, structure = jax.tree.flatten(step.results)
    advanced, results = jax.tree.unflatten(structure, history.results(variables))
    return jax.tree.map(lambda values: values[0 if reverse else -1], advanced), results, method
