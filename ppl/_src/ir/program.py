"""A flat program, and how to run its equations."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir import compat


@dataclasses.dataclass(frozen=True)
class Program:
    """Equations in order, with no plain calls. Literals are among `constants`: every operand is a `Var`.

    A constant's value may be a tracer of an enclosing transformation.
    """

    inputs: tuple[Var, ...]
    equations: tuple[JaxprEqn, ...]
    outputs: tuple[Var, ...]
    constants: dict[Var, Any]

    def pruned(self) -> Program:
        """The same program without what its outputs do not need."""
        needed = set(self.outputs)
        kept = []
        for equation in reversed(self.equations):
            if not needed.isdisjoint(equation.outvars):
                needed.update(equation.invars)
                kept.append(equation)
        constants = {var: value for var, value in self.constants.items() if var in needed}
        return Program(self.inputs, tuple(reversed(kept)), self.outputs, constants)

    def computing(self, outputs: Iterable[Var]) -> Program:
        """The part of the program that computes these variables."""
        return dataclasses.replace(self, outputs=tuple(outputs)).pruned()

    def descendants(self, roots: Iterable[Var]) -> set[Var]:
        """The roots, and every variable computed from them."""
        found = set(roots)
        for equation in self.equations:
            if not found.isdisjoint(equation.invars):
                found.update(equation.outvars)
        return found

    def readers(self) -> dict[Var, list[Any]]:
        """The equations that read each variable, once for each use. None stands for the outputs."""
        found: dict[Var, list[Any]] = collections.defaultdict(list)
        for equation in (*self.equations, None):
            for var in equation.invars if equation else self.outputs:
                found[var].append(equation)
        return found

    def values(self, *inputs: Any) -> dict[Var, Any]:
        """Runs forward, and returns the value of every variable."""
        values = self.constants | dict(zip(self.inputs, inputs, strict=True))
        run(self.equations, values)
        return values

    def __call__(self, *inputs: Any) -> list[Any]:
        values = self.values(*inputs)
        return [values[var] for var in self.outputs]

    def as_jaxpr(self) -> compat.ClosedJaxpr:
        return compat.closed_jaxpr(self.constants, self.inputs, self.outputs, self.equations)


def attributed_to(equation: JaxprEqn) -> contextlib.AbstractContextManager[None]:
    """Gives whatever is traced inside the equation's source line and named scopes."""
    source = equation.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    return source_info_util.user_context(source.traceback, name_stack=scopes)


def bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """Applies the equation's primitive to other operands."""
    primitive = equation.primitive
    with attributed_to(equation), equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(result) if primitive.multiple_results else [result]


def run(equations: Iterable[JaxprEqn], values: dict[Var, Any]) -> None:
    """Adds the equations' results to `values`."""
    for equation in equations:
        values.update(zip(equation.outvars, bind(equation, [values[var] for var in equation.invars])))


def trace(function: Callable[..., Any], *examples: Any) -> tuple[compat.ClosedJaxpr, Any]:
    """A jaxpr and the output's shapes, for examples that are arrays, types, or pytrees of them."""
    # JAX caches traces by function; the wrapper makes it read the function's closure afresh.
    return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
