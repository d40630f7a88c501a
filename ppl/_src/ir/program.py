"""A flat program, and how to run its equations."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir import compat

T = TypeVar("T", bound=Hashable)
# Runs one equation on its operands' values.
Binder = Callable[[JaxprEqn, list[Any]], Sequence[Any]]


def reachable(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """The starts and all that they lead to. The set is ordered, so derived code is the same in every run."""
    found = dict.fromkeys(starts)
    stack = list(found)
    while stack:
        for item in neighbours(stack.pop()):
            if item not in found:
                found[item] = None
                stack.append(item)
    return found


@dataclasses.dataclass(frozen=True)
class Circuit:
    """Equations joined by variables, with no plain calls. Literals are among `constants`.

    It can be inverted but need not be runnable: a draw that was lifted out of a loop both feeds that loop
    and takes its parameters from it. A constant's value may be a tracer of an enclosing transformation.
    """

    inputs: tuple[Var, ...]
    equations: tuple[JaxprEqn, ...]
    outputs: tuple[Var, ...]
    constants: dict[Var, Any]

    def readers(self) -> dict[Var, list[Any]]:
        """The equations that read each variable, once for each use. None stands for the outputs."""
        found: dict[Var, list[Any]] = collections.defaultdict(list)
        for equation in (*self.equations, None):
            for var in equation.invars if equation else self.outputs:
                found[var].append(equation)
        return found

    def descendants(self, roots: Iterable[Var], through: Callable[[JaxprEqn], bool] = bool) -> set[Var]:
        """The roots, and every variable that is computed from them by equations that are let `through`."""
        readers = self.readers()
        children = lambda var: [child for e in readers[var] if e and through(e) for child in e.outvars]
        return set(reachable(roots, children))

    def given(self, values: Mapping[Var, Any]) -> Self:
        """The same equations, with these values for some of their inputs or constants."""
        inputs = tuple(var for var in self.inputs if var not in values)
        return dataclasses.replace(self, inputs=inputs, constants=self.constants | dict(values))


@dataclasses.dataclass(frozen=True)
class Program(Circuit):
    """A circuit in which every equation comes after those that make its operands, so that it can be run."""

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

    def values(self, *inputs: Any, binder: Binder | None = None) -> dict[Var, Any]:
        """Runs forward, and returns the value of every variable."""
        values = self.constants | dict(zip(self.inputs, inputs, strict=True))
        run(self.equations, values, binder)
        return values

    def __call__(self, *inputs: Any, binder: Binder | None = None) -> list[Any]:
        values = self.values(*inputs, binder=binder)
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


def run(equations: Iterable[JaxprEqn], values: dict[Var, Any], binder: Binder | None = None) -> None:
    """The one interpreter. It adds the results to `values`. A `binder` takes the place of `bind`."""
    binder = binder or bind
    for equation in equations:
        values.update(zip(equation.outvars, binder(equation, [values[var] for var in equation.invars])))


def trace(function: Callable[..., Any], *examples: Any) -> tuple[compat.ClosedJaxpr, Any]:
    """A jaxpr and the output's shapes, for examples that are arrays, types, or pytrees of them."""
    # JAX caches traces by function; the wrapper makes it read the function's closure afresh.
    return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
