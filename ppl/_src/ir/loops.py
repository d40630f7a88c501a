"""The one view of a loop. Each state has a first value, one before each step, and a following one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir import compat
from ppl._src.ir.flatten import Builder, SourceInfo
from ppl._src.ir.program import Program, reachable

T = TypeVar("T")


class Carry(NamedTuple):
    """A state of a loop. `first` is a variable outside the loop; the other two belong to its body."""

    first: Var
    previous: Var
    following: Var


def stacked_type(aval: Any, length: int) -> Any:
    """The type of an array that holds one of this type for each step."""
    spec = aval.sharding.spec
    sharding = aval.sharding.update(spec=spec.update(partitions=(None, *spec.partitions)))
    return aval.update(shape=(length, *aval.shape), sharding=sharding)


def delayed(values: Any, first: Any, reverse: bool, axis: int = 0) -> Any:
    """Each step's value of the step before."""
    kept = lax.slice_in_dim(values, int(reverse), None if reverse else -1, axis=axis)
    first = jnp.expand_dims(first, axis)
    return jnp.concatenate([kept, first] if reverse else [first, kept], axis)


def body_program(
    jaxpr: Any, equation: JaxprEqn, consts: Sequence[Var], constants: Mapping[Var, Any]
) -> Program:
    """A loop's body or test as a flat program. Its first inputs stand for the outer variables `consts`."""
    builder, changing = Builder(), compat.opened(jaxpr)[0].invars[len(consts) :]
    inputs = [*builder.inputs_for(consts, constants), *(Var(var.aval) for var in changing)]
    return builder.program(inputs, builder.inline(jaxpr, inputs, equation.source_info)).pruned()


@dataclasses.dataclass(frozen=True)
class Loop:
    """A loop of known length, whose body maps (constants, carry, xs) to (carry, ys).

    Attributes:
      operands: the outer variable for each input of the body.
      results: the outer variable for each output of the body: a state's last value, or a stack.
    """

    body: Program
    num_consts: int
    num_carry: int
    length: int
    reverse: bool
    operands: Sequence[Var]
    results: Sequence[Var]
    where: SourceInfo

    @classmethod
    def of(cls, scan: JaxprEqn, constants: Mapping[Var, Any] | None = None) -> Loop:
        """`constants` are those of the program around the loop."""
        (consts, carry, _), params = compat.scan_operands(scan, scan.invars), scan.params
        body = body_program(params["jaxpr"], scan, consts, constants or {})
        sizes = len(consts), len(carry), params["length"], params["reverse"]
        return cls(body, *sizes, scan.invars, scan.outvars, scan.source_info)

    @property
    def outer(self) -> dict[Var, Var]:
        """The outer variable for each input of the body."""
        return dict(zip(self.body.inputs, self.operands, strict=True))

    @property
    def consts(self) -> list[Var]:
        return self.split_inputs(self.body.inputs)[0]

    @property
    def carries(self) -> list[Carry]:
        firsts, previous = self.split_inputs(self.operands)[1], self.split_inputs(self.body.inputs)[1]
        return list(map(Carry, firsts, previous, self.body.outputs))

    @property
    def xs(self) -> list[Var]:
        return self.split_inputs(self.body.inputs)[2]

    @property
    def finals(self) -> dict[Var, Var]:
        """The outer variable that holds each state's last value, by the state's `previous`."""
        return dict(zip(self.successors, self.results))

    @property
    def stacks(self) -> dict[Var, Var]:
        """The variable of the body that each stacked result holds at every step."""
        return dict(zip(self.results[self.num_carry :], self.body.outputs[self.num_carry :]))

    def _assembled(
        self,
        consts: Mapping[Var, Var],
        carries: Sequence[Carry],
        xs: Mapping[Var, Var],
        stacks: Mapping[Var, Var],
    ) -> Loop:
        finals = self.finals
        inputs = (*consts, *(carry.previous for carry in carries), *xs)
        outputs = (*(carry.following for carry in carries), *stacks.values())
        equations = tuple(e for e in self.body.equations if not all(var in xs for var in e.outvars))
        return dataclasses.replace(
            self,
            body=Program(inputs, equations, outputs, self.body.constants),
            num_consts=len(consts),
            num_carry=len(carries),
            operands=(*consts.values(), *(carry.first for carry in carries), *xs.values()),
            results=(*(finals.get(c.previous) or Var(c.previous.aval) for c in carries), *stacks),
        )

    def having(
        self,
        *,
        carries: Sequence[Carry] | None = None,
        scanned: Mapping[Var, Var] | None = None,
        stacks: Mapping[Var, Var] | None = None,
        dropped: Container[Var] = (),
    ) -> Loop:
        """The loop with other states or stacks, or with more variables that are `scanned` from outer arrays.

        Such a variable may have been a state, or have been computed by the body. A `dropped` input is one
        that the body is about to compute.
        """
        outer, scanned = self.outer, scanned or {}
        carries = [c for c in (self.carries if carries is None else carries) if c.previous not in scanned]
        consts, xs = (
            {var: outer[var] for var in part if var not in dropped} for part in (self.consts, self.xs)
        )
        return self._assembled(consts, carries, {**xs, **scanned}, self.stacks if stacks is None else stacks)

    def with_body(self, body: Program) -> Loop:
        return dataclasses.replace(self, body=body)

    def stacking(self, variables: Sequence[Var]) -> tuple[Loop, list[Var]]:
        """The loop that also stacks these variables of its body, and new outer variables that hold them."""
        stacks = {Var(stacked_type(var.aval, self.length)): var for var in variables}
        return self.having(stacks=self.stacks | stacks), list(stacks)

    def outside(self, builder: Builder, variables: Sequence[Var]) -> list[Var]:
        """Outer variables for those of the body that are the same at every step."""
        part = dataclasses.replace(self.body.computing(variables), inputs=tuple(self.consts))
        return builder.call(part, self.operands[: self.num_consts], self.where)

    def emit(self, builder: Builder, wanted: Container[Var], keeps_loop: bool = True) -> None:
        """Adds equations that define the `wanted` results. They run only what those need."""
        stacks = {outer: inner for outer, inner in self.stacks.items() if outer in wanted}
        finals = {outer: inner for inner, outer in self.finals.items() if outer in wanted}
        if stacks or finals:
            run = lambda *values: self.run(values, [*stacks.values()], [*finals.values()], keeps_loop)
            builder.name_results([*stacks, *finals], builder.call(run, self.operands, self.where), self.where)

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
        producer = {var: equation.invars for equation in self.body.equations for var in equation.outvars}
        producer |= {previous: [following] for previous, following in self.successors.items()}
        return set(self.body.inputs).intersection(reachable(wanted, lambda var: producer.get(var, ())))

    def scan(self, step: Callable[..., Any], first: Any, xs: Any) -> Any:
        """`lax.scan` for this length and direction. The equations that `step` binds keep their lines."""
        return lax.scan(lambda state, now: step(state, now), first, xs, self.length, self.reverse)

    def run(
        self,
        operands: Sequence[Any],
        stacked: Sequence[Var],
        final: Sequence[Var] = (),
        keeps_loop: bool = False,
    ) -> tuple[list[Any], list[Any]]:
        """Each step's values of `stacked`, and the last of the carried inputs `final`.

        Only what they need is run, so the other operands may be None. With no carry the steps are
        mapped, unless the caller `keeps_loop`.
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

        if not carry and not keeps_loop:
            return jax.vmap(lambda sliced: advance([], sliced)[1], axis_size=self.length)(
                list(xs.values())
            ), []
        start = [compat.vary_like(value, var.aval) for var, value in carry.items()]
        last, results = self.scan(advance, start, list(xs.values()))
        return results, [dict(zip(carry, last))[var] for var in final]


def in_stretches(
    stretches: Sequence[tuple[Loop, int, int]], operands: Sequence[Any], peels: bool = True
) -> list[Any]:
    """Runs a loop's steps from each start to each stop by a body of their own. It `peels` a single step."""
    reverse = stretches[0][0].reverse
    (consts, carry, xs), parts = stretches[0][0].split_inputs(operands), []
    for loop, start, stop in stretches[:: -1 if reverse else 1]:
        if peels and stop - start == 1:
            carry, ys = loop.split_outputs(loop.body(*consts, *carry, *(x[start] for x in xs)))
            parts.append([y[None] for y in ys])
        else:
            shorter, ys = dataclasses.replace(loop, length=stop - start), list(loop.stacks.values())
            stacks, carry = shorter.run(
                [*consts, *carry, *(x[start:stop] for x in xs)], ys, list(loop.successors)
            )
            parts.append(stacks)
    return [*carry, *(jnp.concatenate(ys[:: -1 if reverse else 1]) for ys in zip(*parts))]
