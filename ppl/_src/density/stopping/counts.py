"""What a loop that stops on its own draws has counted, from the law of its number of steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Var

from ppl._src.analysis.flags import assuming
from ppl._src.density.model import Model
from ppl._src.density.stopping.keys import first_keys
from ppl._src.density.stopping.view import Stopping
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program
from ppl._src.laws.derived import emit_draw, subkey
from ppl._src.laws.law import Law
from ppl._src.normalise.accumulators import increment_of


class Outcome:
    """Collects what takes the place of the loop. `values` holds each state's last value, by its place."""

    def __init__(self, loop: Stopping, lifted: Model) -> None:
        self.loop, self.builder = loop, Builder()
        self.values = {
            i: first
            for i, first in enumerate(loop.firsts)
            if loop.states[i] not in loop.changing and not is_key(first.aval)
        }
        self.keys, self._drawn = first_keys(loop, self.builder, lifted), 0

    def calls(self, function: Callable[..., Any], *operands: Var) -> list[Var]:
        return self.builder.call(function, operands, self.loop.where)

    def call(self, function: Callable[..., Any], *operands: Var) -> Var:
        return self.calls(function, *operands)[0]

    def draw(
        self,
        law: Law,
        parameters: Sequence[Var],
        aval: Any,
        sampler: Callable[..., Any],
        keys: Sequence[Var] = (),
    ) -> Var:
        """The sampler takes one key."""
        key, self._drawn = (
            self.call(lambda *own: subkey(own, self._drawn), *(keys or self.keys)),
            self._drawn + 1,
        )
        sample = lambda key, *values: [jnp.asarray(sampler(key.ravel()[0], *values), aval.dtype)]
        return emit_draw(self.builder, law, [key], parameters, aval, self.loop.where, sample)

    def count_type(self) -> Any:
        return self.loop.step.outputs[-1].aval.update(dtype=jnp.result_type(int), weak_type=False)

    def known(self, program: Program) -> Var | None:
        """The program's output, if it follows from the loop's constants."""
        program, loop = program.pruned(), self.loop
        keys = [var for var in program.inputs if is_key(var.aval)]
        moving = [var for var, own in zip(program.inputs, loop.step.inputs) if own in loop.changing]
        if not program.descendants([*keys, *moving]).isdisjoint(program.outputs):
            return None
        return self.call(program, *loop.equation.invars)

    def started(self, steps: Var, goes: Var) -> Var:
        """No steps, where the loop never began."""
        return steps if self.is_sure(goes) else self.call(lambda n, goes: jnp.where(goes, n, 0), steps, goes)

    def _so_far(self, *variables: Var) -> Model:
        trial = Model(self.loop.model.snapshot(), [])
        trial.apply(Replacement.of(self.builder, pinned=variables))
        return trial

    def value_of(self, var: Var) -> float | None:
        return self._so_far(var).value_of(var)

    def is_sure(self, flag: Var) -> bool:
        return self.value_of(flag) == 1

    def are_equal(self, ones: Sequence[Var], others: Sequence[Var]) -> bool:
        return len(ones) == len(others) and all(map(self._so_far(*ones, *others).are_equal, ones, others))

    def bounded(self, steps: Var) -> tuple[Var, Var]:
        """The steps that are taken, and whether the loop then stopped on a draw."""
        if (bound := self.loop.bound) is None:
            return steps, self.call(lambda: jnp.ones(steps.aval.shape, bool))
        limit = self.call(lambda: jnp.asarray(bound, steps.aval.dtype))
        return self.call(jnp.minimum, steps, limit), self.call(jnp.less_equal, steps, limit)

    def _added(self, index: int, flags: dict[Var, bool]) -> Var | None:
        """What a step with these flags adds to a state, if that follows from the loop's constants."""
        step, state = assuming(self.loop.step, flags), self.loop.states[index]
        if Graph(step).origin(step.outputs[index]) is state:
            return self.call(lambda: jnp.zeros((), state.aval.dtype))
        found = increment_of(step, state, step.outputs[index])
        return self.known(assuming(found[1], flags)) if found and found[0] == "add" else None

    def tally(
        self, index: int, flags: Mapping[Var, bool], steps: Var, marked: Var, rest: Var | None = None
    ) -> bool:
        """Sets a count whose increment is known, given whether the step is one of the `marked`.

        `flags` have their values in those steps, and the others in the `rest`.
        """
        first, dtype = self.loop.firsts[index], self.loop.states[index].aval.dtype
        if (plain := self._added(index, {})) is not None:
            self.values[index] = self.call(
                lambda first, by, n: first + by * n.astype(dtype), first, plain, steps
            )
            return True
        inside, outside = (
            self._added(index, {var: value == is_marked for var, value in flags.items()})
            for is_marked in (True, False)
        )
        if inside is None or outside is None:
            return False
        total = first
        for by, count in (
            (inside, marked),
            (outside, rest or self.call(lambda n, m: n - m.astype(n.dtype), steps, marked)),
        ):
            if self.is_sure(self.call(lambda by: by == 0, by)):
                continue
            total = self.call(lambda total, by, n: total + by * n.astype(dtype), total, by, count)
        self.values[index] = total
        return True

    def done(self) -> Replacement:
        for index, value in self.values.items():
            result = self.loop.equation.outvars[index]
            spread = self.call(
                lambda x, aval=result.aval: jnp.broadcast_to(x, aval.shape).astype(aval.dtype), value
            )
            self.builder.alias(result, spread, self.loop.where)
        return Replacement.of(self.builder)
