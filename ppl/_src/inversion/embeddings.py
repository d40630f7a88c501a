"""Maps with more outputs than inputs, such as those onto a simplex, a sphere or a triangle of a matrix.

Each step back is a sound deduction, so the inputs are the only ones that could have given the outputs.
Running the map forward shows whether they do. Only if the extra outputs are constants is there a Jacobian.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from ppl._src.analysis import axes, masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.reach import reached
from ppl._src.errors import Refusal
from ppl._src.inversion.derivation import Mode
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Circuit, Program
from ppl._src.ir.source import location_of

_ROUNDINGS = 64


def with_surplus() -> Mode:
    """A step that has several preimages is left for another output to settle."""
    return Mode(principal_branch=False, repairs=False, checks_forward=True, has_surplus=True)


def _size(variables: Sequence[Var]) -> int:
    return sum(var.aval.size for var in variables)


def is_embedding(program: Program) -> bool:
    return _size(program.outputs) > _size(program.inputs)


def varying_outputs(program: Program) -> list[Mask]:
    """For each output, the elements that are not constants. Those of a square map are not looked for."""
    if not is_embedding(program):
        return [ALL] * len(program.outputs)
    known = reached(program.equations, Graph(program), dict.fromkeys(program.inputs, NONE))
    return [masks.without(ALL, known.get(var, ALL)) for var in program.outputs]


def count_of(program: Circuit, varying: Sequence[Mask]) -> int:
    return sum(masks.count(mask, var.aval.shape) for var, mask in zip(program.outputs, varying))


def has_surplus(program: Program, varying: Sequence[Mask]) -> bool:
    return count_of(program, varying) > _size(program.inputs)


def no_jacobian(program: Program, varying: Sequence[Mask]) -> Refusal:
    inputs, outputs = _size(program.inputs), count_of(program, varying)
    last = Graph(program).producer.get(program.outputs[-1])
    return Refusal(
        f"it takes {inputs} numbers to {outputs} that vary, so some outputs follow from the others and its"
        " Jacobian is not square",
        location_of(last) if last else None,
        remedy="Drop the dependent outputs, as `y[..., :-1]` does for a simplex. `ppl.inverse`"
        " needs no Jacobian.",
        impossible=True,
        sought="log-determinant",
    )


def off_the_range(
    program: Program, xs: Sequence[Any], ys: Sequence[Any], checked: Sequence[Mask], is_exact: bool
) -> list[Any]:
    """For each input, flags for the rows in which the `checked` outputs are not what the map gives.

    Unless they are constants, and so `is_exact`, an output may be off by the square root of a rounding, as
    `sqrt(1 - x**2)` is near its end.
    """
    graph, first = Graph(program), program.inputs[0].aval.shape
    shared = (
        a
        for a in range(min(v.aval.ndim for v in program.inputs))
        if len({v.aval.shape[a] for v in program.inputs}) == 1
    )
    followed = {
        a: axes.followed(program.equations, graph, dict.fromkeys(program.inputs, a))
        for a in shared
        if first[a] > 1
    }
    rows = {a: found for a, found in followed.items() if found and all(v in found for v in program.outputs)}

    def by_row(var: Var, array: Any) -> Any:
        own = [found[var] for found in rows.values()]
        moved = jnp.moveaxis(jnp.broadcast_to(array, var.aval.shape), own, range(len(own)))
        return moved.reshape(*moved.shape[: len(own)], math.prod(moved.shape[len(own) :]))

    xs, ys = lax.stop_gradient(
        (xs, [y.astype(var.aval.dtype) if is_float(var.aval) else y for var, y in zip(program.outputs, ys)])
    )
    sizes = [
        by_row(var, jnp.abs(y * 1.0)).max(-1, keepdims=True, initial=0) for var, y in zip(program.outputs, ys)
    ]
    largest, off = functools.reduce(jnp.maximum, sizes), False
    for var, y, again, size, mask in zip(program.outputs, ys, program(*xs), sizes, checked):
        misses = by_row(var, masks.select(mask, again != y, False))
        if is_float(var.aval):
            eps = float(jnp.finfo(y.dtype).eps)
            scale = by_row(var, jnp.abs(again)) if is_exact else largest
            slack = _ROUNDINGS * eps * scale + (0 if is_exact else math.sqrt(eps) * size)
            misses &= ~(by_row(var, jnp.abs(again - y)) <= jnp.where(jnp.isinf(slack), 0, slack))
        off |= misses.any(-1)
    return [jnp.expand_dims(off, [a for a in range(v.aval.ndim) if a not in rows]) for v in program.inputs]
