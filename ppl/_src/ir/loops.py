"""A `scan` equation with its body as a flat program."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir import compat
from ppl._src.ir.flatten import Builder
from ppl._src.ir.program import Program

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Loop:
    """The body maps (constants, carry, xs) to (carry, ys)."""

    body: Program
    num_consts: int
    num_carry: int
    length: int
    reverse: bool

    @classmethod
    def of(cls, equation: JaxprEqn, constants: Mapping[Var, Any] | None = None) -> Loop:
        """`constants` are those of the program around the loop."""
        consts, carry, _ = compat.scan_operands(equation, equation.invars)
        params = equation.params
        builder, changing = Builder(), compat.opened(params["jaxpr"])[0].invars[len(consts) :]
        inputs = [*builder.inputs_for(consts, constants or {}), *(Var(var.aval) for var in changing)]
        body = builder.program(inputs, builder.inline(params["jaxpr"], inputs, equation.source_info)).pruned()
        return cls(body, len(consts), len(carry), params["length"], params["reverse"])

    def split_inputs(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        stop = self.num_consts + self.num_carry
        return list(items[: self.num_consts]), list(items[self.num_consts : stop]), list(items[stop:])

    def split_outputs(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        return list(items[: self.num_carry]), list(items[self.num_carry :])

    @property
    def successors(self) -> dict[Var, Var]:
        """Each carried input of the body, and the output that takes its place at the next step."""
        return dict(zip(self.split_inputs(self.body.inputs)[1], self.body.outputs))

    def needs(self, wanted: Iterable[Var]) -> set[Var]:
        """The body's inputs that these variables depend on, at this step or through earlier ones."""
        targets, successors = set(wanted), self.successors
        while True:
            part = self.body.computing(targets)
            used = targets.union(*(equation.invars for equation in part.equations)).intersection(part.inputs)
            earlier = {successors[var] for var in used if var in successors} - targets
            if not earlier:
                return used
            targets |= earlier

    def run(
        self, operands: Sequence[Any], stacked: Sequence[Var], final: Sequence[Var] = ()
    ) -> tuple[list[Any], list[Any]]:
        """Each step's values of `stacked`, and the last of the carried inputs `final`.

        Only what they need is run, so the other operands may be None. With no carry there is no loop.
        """
        needed = self.needs([*stacked, *final])
        pairs = self.split_inputs(list(zip(self.body.inputs, operands, strict=True)))
        consts, carry, xs = ({var: value for var, value in part if var in needed} for part in pairs)
        successors = self.successors
        step = self.body.computing([*(successors[var] for var in carry), *stacked])
        step = dataclasses.replace(step, inputs=(*consts, *carry, *xs))

        def advance(state: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
            results = step(*consts.values(), *state, *sliced)
            return results[: len(carry)], results[len(carry) :]

        if not carry:
            return jax.vmap(lambda sliced: advance([], sliced)[1], axis_size=self.length)(
                list(xs.values())
            ), []
        start = [compat.vary_like(value, var.aval) for var, value in carry.items()]
        last, results = lax.scan(advance, start, list(xs.values()), self.length, self.reverse)
        return results, [dict(zip(carry, last))[var] for var in final]
