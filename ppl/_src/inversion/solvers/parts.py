"""Inverting a program inside another: a loop's body, a branch, or one piece of a piecewise map."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from ppl._src.analysis import masks
from ppl._src.analysis.intervals import REALS
from ppl._src.analysis.masks import NONE, Mask
from ppl._src.analysis.ranges import Interval, Ranges
from ppl._src.analysis.slopes import is_defined
from ppl._src.errors import Refusal
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.derivation import Derivation, Step
from ppl._src.inversion.diagnosis import find_stall
from ppl._src.inversion.terms import Flags, Terms, collapsed, plus
from ppl._src.ir.compat import vary_like
from ppl._src.ir.flatten import flatten
from ppl._src.ir.program import Program, trace


class Given(NamedTuple):
    """The arrays of a cell that was recovered from the outputs' side."""

    value: Any
    terms: Terms
    outside: Flags

    @classmethod
    def of(cls, cell: InverseAndILDJ) -> Given:
        return cls(cell.value, cell.terms, cell.outside)

    def in_full(self, aval: Any, flagged: bool = True) -> Given:
        """With one term and one flag for each element, as the two ends of a loop or a branch must agree."""
        full = lambda array, dtype: vary_like(jnp.broadcast_to(jnp.asarray(array, dtype), aval.shape), aval)
        terms = collapsed(self.terms)
        outside = full(False if self.outside is None else self.outside, bool) if flagged else None
        return Given(full(self.value, aval.dtype), (full(terms, jnp.result_type(float)),), outside)

    def unless(self, fault: Any) -> Given:
        """NaN, if a check at run time has failed."""
        spoilt = jnp.where(fault, jnp.nan, 0.0)
        return Given(self.value + spoilt, plus(self.terms, spoilt), self.outside)

    def of_rank(self, rank: int) -> Given:
        pad = lambda array: jnp.reshape(array, (1,) * (rank - np.ndim(array)) + np.shape(array))
        return jax.tree.map(pad, self)


@dataclasses.dataclass
class Outcome:
    """What is known at trace time about the inverse of a part. The lists follow its inputs."""

    recovered: list[Mask] = dataclasses.field(default_factory=list)
    only_moved: list[bool] = dataclasses.field(default_factory=list)
    steps: Sequence[Step] = ()
    refusal: Refusal | None = None
    is_redundant: bool = False  # the refusal is only of outputs that follow from the others
    unguarded: bool = False
    is_total: bool = False  # what it runs forward gives numbers even from impossible values


class Part:
    """A program whose inputs stand for variables of a parent derivation."""

    def __init__(
        self,
        parent: Derivation,
        program: Program,
        intervals: Sequence[Interval],
        origins: Sequence[Sequence[Var]],
        **mode: Any,
    ) -> None:
        """`origins` holds, for each input, the parent's variables that its unknown elements come from."""
        atoms = frozenset(var for var, outer in zip(program.inputs, origins) if parent.may_be_discrete(outer))
        outer = {var: (parent, each[0]) for var, each in zip(program.inputs, origins) if len(each) == 1}
        self.program, self._parent = program, parent
        self._mode = dataclasses.replace(parent.mode, discrete=atoms, outer=outer, **mode)
        self._intervals = dict(zip(program.inputs, intervals, strict=True))

    @classmethod
    def of(cls, parent: Derivation, program: Program, outer: Sequence[Var | None], **mode: Any) -> Part:
        """For a program whose inputs are variables of the parent, or else None."""
        intervals = [REALS if var is None else parent.ranges[var] for var in outer]
        return cls(parent, program, intervals, [[] if var is None else [var] for var in outer], **mode)

    def derivation(self, values: dict[Var, Any] | None = None) -> Derivation:
        """One that has not yet run."""
        parent = self._parent
        return Derivation(self.program, parent.rule_for, self._mode, values, parent.solvers, self._intervals)

    def solve(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Given | None],
        offered: Sequence[tuple[Mask, bool]],
        outcome: Outcome,
        exact: Sequence[Any] | None = None,
    ) -> tuple[list[Given | None], list[Any]]:
        """The recovered inputs, and the values of the outputs that end up known.

        `inputs` has None for each unknown. `offered` has each output's given elements, and whether they
        are the sample's own. `exact` are the true inputs, if the caller has them.
        """
        program = self.program
        values = None if exact is None else program.values(*exact)
        inner = self.derivation(values)
        for var, value in zip(program.inputs, inputs, strict=True):
            if value is not None:
                inner.know(var, value)
        count = 0
        for var, given, (mask, only_moved) in zip(program.outputs, outputs, offered, strict=True):
            if given is not None:
                inner.observe(var, *given, mask=mask, only_moved=only_moved)
                count += masks.count(mask, var.aval.shape)
        inner.run()
        cells = [inner.cells[var] for var in program.inputs]
        outcome.recovered, outcome.only_moved = [c.given for c in cells], [c.only_moved for c in cells]
        outcome.steps, outcome.unguarded = inner.steps, bool(inner.unguarded)
        outcome.is_total = not inner.unguarded and _is_total(inner)
        if inner.given_count(program.inputs) != count:
            stall = find_stall(inner, outputs=[v for v, given in zip(program.outputs, outputs) if given])
            outcome.refusal = stall.refusal if stall else Refusal("some outputs follow from others")
            is_spare = lambda e: inner.layout(e) or all(inner.cells[var].top() for var in e.invars)
            outcome.is_redundant = all(map(is_spare, filter(inner.unconsumed, inner.cells.equations)))
        recovered = [None if cell.given is NONE else Given.of(cell).of_rank(cell.aval.ndim) for cell in cells]
        return recovered, [
            inner.cells[var].value if inner.cells[var].top() else None for var in program.outputs
        ]


def _is_total(derivation: Derivation) -> bool:
    cells, equations = derivation.cells, derivation.cells.equations
    given = [var for equation in equations for var in equation.invars if cells[var].given is not NONE]
    ranges = Ranges(derivation.graph, dict.fromkeys(given, REALS))
    forward = (e for e in equations if all(cells[v].given is NONE and cells[v].top() for v in e.outvars))
    return all(is_defined(equation, ranges) for equation in forward)


def with_statics(derivation: Derivation, program: Program, outer: Sequence[Var | None]) -> Program:
    """The program with constants for those of its inputs that stand for static variables."""
    graph = derivation.graph
    is_plain = lambda var: (
        var is not None and graph.is_static(var) and not jnp.issubdtype(var.aval.dtype, jax.dtypes.prng_key)
    )
    statics = {
        var: graph.static(origin) for var, origin in zip(program.inputs, outer) if origin and is_plain(origin)
    }
    return dataclasses.replace(program, constants=program.constants | statics)


@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A function of pytrees, traced once so that it can be analysed and then run in several ways."""

    program: Program
    results: Any  # the pytree of the outputs' variables

    @classmethod
    def of(cls, function: Callable[..., Any], *examples: Any) -> TracedFunction:
        jaxpr, shapes = trace(function, *examples)
        program = flatten(jaxpr).pruned()
        return cls(program, jax.tree.unflatten(jax.tree.structure(shapes), program.outputs))

    def __call__(self, results: Any, *args: Any) -> Any:
        """The values of `results`, a pytree of the program's variables."""
        variables, structure = jax.tree.flatten(results)
        return jax.tree.unflatten(structure, self.program.computing(variables)(*jax.tree.leaves(args)))
