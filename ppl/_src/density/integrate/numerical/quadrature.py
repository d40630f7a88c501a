"""The density of a sample, with its hidden values integrated out level by level."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppl._src.density.integrate.discrete.grouping import gathered
from ppl._src.density.integrate.gaussian.indexing import taken
from ppl._src.density.integrate.numerical.counts import Counts
from ppl._src.density.integrate.numerical.integrand import Integrand
from ppl._src.density.integrate.numerical.levels import Level, Part, members, nested, too_entangled
from ppl._src.density.integrate.numerical.panels import Panels
from ppl._src.density.integrate.numerical.peaks import Peaks
from ppl._src.density.integrate.numerical.readings import Readings, Strand, fault_of
from ppl._src.density.integrate.numerical.rules import AT_ONCE, Functions, Rule, tolerance_for
from ppl._src.density.integrate.numerical.shapes import is_log_concave
from ppl._src.density.integrate.numerical.sharing import Block
from ppl._src.density.integrate.numerical.switches import Switches, switching_steps
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.primitives import COMPARISONS

MAX_DEPTH, MAX_PEAKED_DEPTH = 3, 5  # dimensions, of a block and of all those around it
MAX_BLOCKS = 2**20  # for panels, each of which keeps a few kilobytes

Values = Mapping[Strand, Any]
_NODES_AT_ONCE = 24  # about as many as a rule evaluates together
_FAR = 30.0  # a coordinate at which a bounded draw is at the end of its range


class Quadrature:
    def __init__(self, integrand: Integrand, tolerance: float | None) -> None:
        self.integrand, program = integrand, integrand.program
        self._dtype = jnp.result_type(integrand.dtype, *(t.dtype for t in integrand.types))
        self.tolerance = tolerance_for(integrand.dtype, tolerance)
        self._is_peaked = is_log_concave(integrand.hiding)
        self._steps = {} if self._is_peaked else switching_steps(program)
        marked = program.computing([*program.outputs, *(step.outvars[0] for step in self._steps)])
        self._roots, clashes = nested(integrand, Readings(marked, len(program.outputs)))
        self._fault, self.levels = (
            fault_of(clashes),
            [p.source for p in self._roots if isinstance(p.source, Level)],
        )
        most = MAX_PEAKED_DEPTH if self._is_peaked else MAX_DEPTH
        if max(level.depth for level in self.levels) > most:
            raise too_entangled(integrand, f"they nest to more than {most} dimensions")
        for level in self.levels:  # it grows
            self.levels += level.inner
        if not self._is_peaked and (count := max(level.count for level in self.levels)) > MAX_BLOCKS:
            raise Refusal(
                f"quadrature would need nodes for {count:,} blocks at once, and the limit is {MAX_BLOCKS:,}",
                integrand.unknowns[0].location,
                remedy="Score the rows in batches, with `jax.lax.map`.",
                cause=Cause.TOO_LARGE,
            )
        self._strands = list(dict.fromkeys(strand for level in self.levels for strand in level.strands))
        self._size = max(var.aval.size for step in program.equations for var in step.outvars)

    def _arrays(self, values: Values, other: Sequence[float] | None = None) -> list[Any]:
        """All the coordinates. Those with no value take a stand-in, or the `other` for a real or a count."""
        arrays = []
        for number, unknown in enumerate(self.integrand.unknowns):
            strands = [strand for strand in self._strands if strand.unknown == number]
            fill = other[unknown.is_count] if other else unknown.stand_in
            parts = [
                values[s] if s in values else jnp.full(len(s.elements), fill, self._dtype) for s in strands
            ]
            order = np.argsort(np.concatenate([strand.elements for strand in strands]))
            arrays.append(
                taken(jnp.concatenate(parts), order.reshape(unknown.type.shape)).astype(unknown.type.dtype)
            )
        return arrays

    def _evaluated(self, parts: Sequence[Part], values: Values) -> list[Any]:
        program, numbers = self.integrand.program, [p.source for p in parts if isinstance(p.source, int)]
        terms = dict(
            zip(numbers, program.computing(program.outputs[i] for i in numbers)(*self._arrays(values)))
        )
        found = (
            terms[p.source] if isinstance(p.source, int) else self._integral(p.source, values) for p in parts
        )
        return [jnp.asarray(array, self._dtype) for array in found]

    def _work(self, level: Level, done: int) -> int:
        """About the largest array that the integral over the strands after the first `done` needs."""
        if done == len(level.strands):
            return max([self._size, *(self._work(inner, 0) for inner in level.inner)])
        inner = self._work(level, len(level.strands) if self._is_peaked else done + 1)
        nodes = 5 ** len(level.strands) if self._is_peaked else _NODES_AT_ONCE
        return max(
            inner * nodes if inner * nodes <= AT_ONCE else inner,
            level.count * (1 if self._is_peaked else 400),
        )

    def _integral(self, level: Level, values: Values) -> Any:
        """Each block's log integral over those of its strands that have no value."""
        free, count = [strand for strand in level.strands if strand not in values], level.count
        if not free:
            arrays = zip(level.parts.items(), self._evaluated(list(level.parts), values))
            return functools.reduce(
                jnp.add, (gathered(x, part.shape, own, (count,)) for (part, own), x in arrays)
            )
        done = len(level.strands) - (0 if self._is_peaked else len(free) - 1)
        sizes = count, self._dtype, self.tolerance, self._work(level, done)
        if self._is_peaked:
            f = lambda u: self._integral(level, {**values, **dict(zip(free, u.T))})
            return Peaks(*sizes, len(free)).log_integral(Functions(f))
        strand, unknown = free[0], self.integrand.unknowns[free[0].unknown]

        def guide(u: Any) -> Any:
            logs = self.integrand.hiding.guides(*self._arrays({**values, strand: u}))[strand.unknown]
            is_own = logs.shape == unknown.type.shape
            return taken(logs.ravel(), strand.elements).astype(u.dtype) if is_own else -jnp.abs(u) / 3

        functions = Functions(lambda u: self._integral(level, {**values, strand: u}), guide)
        if switches := self._switches(strand, values):
            functions = functions._replace(
                flip=switches.flip, level=None if unknown.is_count else switches.level
            )
        rule: Rule = Counts(*sizes) if unknown.is_count else Panels(*sizes)
        return rule.log_integral(functions)

    def _switches(self, strand: Strand, values: Values) -> Switches | None:
        first = len(self.integrand.program.outputs)
        own = {step: i for i, step in enumerate(self._steps, first) if strand.owners[i] is not None}
        if self.integrand.unknowns[strand.unknown].is_count:  # roundings flip between any two counts
            own = {step: i for step, i in own.items() if step.primitive.name in COMPARISONS}
        inner = (other for other in self._strands if other is not strand and other not in values)
        reads_inner = any(other.owners[i] is not None for other in inner for i in own.values())
        settings = [None, (-_FAR, 0), (_FAR, 2)] if reads_inner else [None]
        arrays = lambda u: [self._arrays({**values, strand: u}, other) for other in settings]
        steps, owners = {step: self._steps[step] for step in own}, [strand.owners[i] for i in own.values()]
        return Switches(self.integrand, steps, owners, arrays) if own else None

    def total(self) -> Any:
        return sum(block.logs.sum() for block in self.blocks())

    def blocks(self) -> list[Block]:
        """Log densities that add up to the whole, each with the terms that went into it."""
        found = []
        for part, logs in zip(self._roots, self._evaluated(self._roots, {})):
            numbers = np.where(part.counts, np.arange(math.prod(part.shape)).reshape(part.shape), -1)
            logs = logs if part.counts.all() else jnp.where(part.counts, logs, 0)
            found.append(Block(logs + self._fault, functools.partial(members, part, numbers)))
        return found
