"""Which element of one array each element of a program's outputs may depend on.

The array's elements are marked with positive numbers, and every element gets the greatest mark that can
reach it, or zero. Marks are NumPy arrays, until an index that is only known at run time moves them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import axis_after
from ppl._src.analysis.layout import layout_of, moved_operands, on_element_numbers
from ppl._src.ir import compat
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, body_of
from ppl._src.ir.program import Program, bind, run
from ppl._src.ir.stage import program_of

# Names a `cond` or `while` whose test only saves work: it changes no element by more than rounding.
SHORTCUT = "ppl.shortcut"

Marks = Any  # an int32 array of the variable's rank that broadcasts to its shape; or None, for all zeros

_BY_MATRIX = {"cholesky", "lu", "triangular_solve", "eigh", "qr", "svd"}


def module_for(*arrays: Any) -> Any:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _join(*marks: Marks) -> Marks:
    present = list({id(m): m for m in marks if m is not None}.values())
    return functools.reduce(module_for(*present).maximum, present) if present else None


def _ranked(marks: Marks, rank: int) -> Marks:
    return (
        marks
        if marks is None or marks.ndim == rank
        else marks.reshape((1,) * (rank - marks.ndim) + marks.shape)
    )


def _kept(marks: Marks, axes: Mapping[int, int], rank: int) -> Marks:
    """Moves some axes to new places, and takes the greatest along the others."""
    if marks is None:
        return None
    shape = [1] * rank
    for old, new in axes.items():
        shape[new] = marks.shape[old]
    reduced = marks.max(tuple(axis for axis in range(marks.ndim) if axis not in axes), initial=0)
    return reduced.transpose(np.argsort([axes[axis] for axis in sorted(axes)])).reshape(shape)


class Marking:
    """Follows marks through one program. `value_of` gives an unmarked variable's value, or None."""

    def __init__(self, program: Program, is_outermost: bool = True) -> None:
        self._program, self._graph = program, Graph(program)
        self._values = dict(program.constants)
        self._unknown = program.descendants(program.inputs) if is_outermost else None
        self._bodies: dict[Any, Marking] = {}

    def __call__(self, inputs: Sequence[Marks]) -> list[Marks]:
        marks = {var: m for var, m in zip(self._program.inputs, inputs, strict=True) if m is not None}
        for equation in self._program.equations:
            if not marks.keys().isdisjoint(equation.invars):
                results = self._after(equation, [marks.get(var) for var in equation.invars])
                found = zip(equation.outvars, results)
                marks.update(
                    (var, _ranked(m, var.aval.ndim)) for var, m in found if m is not None and var.aval.size
                )
        return [marks.get(var) for var in self._program.outputs]

    def _value(self, var: Var) -> Any:
        if self._unknown is None or var in self._unknown:
            return None
        run(self._graph.ancestry([var], self._values), self._values)
        return self._values[var]

    def _inner(self, key: Any, make: Callable[[], Program]) -> Marking:
        if key not in self._bodies:
            self._bodies[key] = Marking(make(), is_outermost=False)
        return self._bodies[key]

    def _after(self, equation: JaxprEqn, marks: list[Marks]) -> Sequence[Marks]:
        name, params, rank = equation.primitive.name, equation.params, equation.outvars[0].aval.ndim
        is_mask = name == "select_n" and self._graph.is_static(equation.invars[0])
        if (name in ELEMENTWISE and not is_mask) or (name in IDENTITIES and len(marks) == 1):
            return [_join(*marks)]
        if name == "broadcast_in_dim":
            return [_kept(marks[0], dict(enumerate(params["broadcast_dimensions"])), rank)]
        if (body := body_of(equation)) is not None:
            return self._inner(equation, lambda: flatten(body))(marks)
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_through_{name}")(equation, marks)
        if (moved := self._moved(equation, marks)) is not None:
            return [moved]
        return [
            _join(
                *(
                    _kept(m, self._axes(equation, i), var.aval.ndim)
                    for i, m in enumerate(marks)
                    if m is not None
                )
            )
            for var in equation.outvars
        ]

    def _axes(self, equation: JaxprEqn, index: int) -> dict[int, int]:
        """The axes of an operand whose indices stay apart."""
        name, shape = equation.primitive.name, equation.invars[index].aval.shape
        if name in _BY_MATRIX or name == "lu_pivots_to_permutation":
            return {axis: axis for axis in range(len(shape) - 1 - (name in _BY_MATRIX))}
        if name == "sort":
            return {axis: axis for axis in range(len(shape)) if axis != equation.params["dimension"]}
        if len(equation.outvars) > 1 or layout_of(equation, self._graph):
            return {}
        found = {axis: axis_after(equation, self._graph, {index: axis}) for axis in range(len(shape))}
        return {axis: after for axis, after in found.items() if after is not None}

    def _moved(self, equation: JaxprEqn, marks: list[Marks]) -> Marks:
        """The marks after an equation that moves or adds up marked data, by indices that are not marked."""
        xp, layout = module_for(*marks), layout_of(equation, self._graph)
        full = lambda i: xp.broadcast_to(
            np.int32(0) if marks[i] is None else marks[i], equation.invars[i].aval.shape
        )
        if layout and xp is np:
            return layout.forward([full(i) for i in layout.operands], 0)
        is_sum = equation.primitive.name == "scatter-add"
        data = (0, 2) if is_sum else layout.operands if layout else moved_operands(equation)
        if not data or any(m is not None for i, m in enumerate(marks) if i not in data):
            return None
        operands = [full(i) if i in data else self._value(var) for i, var in enumerate(equation.invars)]
        if any(operand is None for operand in operands):
            return None
        if not is_sum:
            return jnp.maximum(
                bind(on_element_numbers(equation) if moved_operands(equation) else equation, operands)[0], 0
            )
        greatest = functools.partial(lax.scatter_max, dimension_numbers=equation.params["dimension_numbers"])
        if xp is jnp or not self._graph.is_static(equation.invars[1]):
            return greatest(*operands)
        with jax.core.eval_context():
            return np.asarray(greatest(operands[0], self._graph.static(equation.invars[1]), operands[2]))

    def _through_cond(self, equation: JaxprEqn, marks: list[Marks]) -> Sequence[Marks]:
        each = [
            self._inner((equation, i), functools.partial(flatten, branch))(marks[1:])
            for i, branch in enumerate(equation.params["branches"])
        ]
        return [_join(*cases, None if is_shortcut(equation) else marks[0]) for cases in zip(*each)]

    def _through_while(self, equation: JaxprEqn, marks: list[Marks]) -> Sequence[Marks]:
        params = equation.params
        tests, stop = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        test, body = (
            self._inner((equation, p), functools.partial(flatten, params[p]))
            for p in ("cond_jaxpr", "body_jaxpr")
        )

        def step(carry: list[Marks]) -> list[Marks]:
            (going,) = [None] if is_shortcut(equation) else test([*marks[:tests], *carry])
            leading = {} if going is None else {axis: axis for axis in range(going.ndim)}
            following = zip(body([*marks[tests:stop], *carry]), equation.outvars)
            return [_join(m, _kept(going, leading, var.aval.ndim)) for m, var in following]

        return _settled(step, marks[stop:])

    def _through_scan(self, equation: JaxprEqn, marks: list[Marks]) -> Sequence[Marks]:
        """The marks after a `scan`.

        The body is taken at all steps at once, with marks that cover the carry at every step.
        """
        loop = Loop.of(equation)
        consts, carry, xs = loop.split_inputs(marks)
        is_timed = any(m is not None for m in xs)
        axes = (None,) * (len(consts) + len(carry)) + (0,) * len(xs)
        timed = lambda: program_of(jax.vmap(loop.body, axes), *(var.aval for var in equation.invars))[0]
        body = self._inner((equation, is_timed), timed if is_timed else lambda: loop.body)

        def step(carry: list[Marks]) -> list[Marks]:
            following = body([*consts, *carry, *xs])[: len(carry)]
            return [m.max(0) if is_timed and m is not None else m for m in following]

        carry = _settled(step, carry)
        return [*carry, *body([*consts, *carry, *xs])[len(carry) :]]


def is_shortcut(equation: JaxprEqn) -> bool:
    return compat.name_stack_of(equation)[0][-1:] == [SHORTCUT]


def _settled(step: Callable[[list[Marks]], list[Marks]], carry: list[Marks]) -> list[Marks]:
    """Marks that a step does not raise. If they keep spreading, everything gets the greatest."""
    same = lambda old, new: (
        old is new or (old is not None and module_for(old, new) is np and (old == new).all())
    )
    for _ in range(len(carry) + 2):
        following = [
            _join(old, _ranked(new, old.ndim) if old is not None else new)
            for old, new in zip(carry, step(carry))
        ]
        if all(map(same, carry, following)):
            return carry
        carry = following
    for _ in range(len(carry) + 1):
        top = _join(*(m.max() for m in (*carry, *step(carry)) if m is not None))
        carry = [None if m is None else top.reshape((1,) * m.ndim) for m in map(_join, carry, step(carry))]
    return carry
