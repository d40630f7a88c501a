"""Puts a draw from a derived law into a program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from ppl._src.ir.compat import vary_like
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.program import Program
from ppl._src.laws.law import Law

# `derive.Density`, which is handed down since it is itself built on these rewrites.
Deriver = Callable[..., Any]


def emit_draw(
    builder: Builder, law: Law, keys: Sequence[Var], parameters: Sequence[Var], aval: Any, where: Any
) -> Var:
    """A draw from a law that takes the place of the draws made with these keys."""
    (key,) = builder.call(lambda *arrays: packed(arrays), keys, where)
    return builder.emit(
        draw_p, [key, *parameters], {"mark": unsampled(law, aval), "in_axes": ()}, aval, where
    )


def unsampled(law: Law, aval: Any) -> Mark:
    """It can be scored but not sampled: a derivation never knows a key, so it only asks for the type."""
    return Mark(law.name, lambda *_: [vary_like(jnp.zeros(aval.shape, aval.dtype), aval)], law)


def subkey(keys: Sequence[Any], index: int) -> Any:
    """Keys for one of several draws that take the place of those made with these."""
    return jax.vmap(jax.random.fold_in, (0, None))(packed(keys).ravel(), index)


def packed(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else jnp.concatenate([array.ravel() for array in arrays])


def redefined(program: Program, builder: Builder, values: Mapping[Var, Var], where: Any) -> Program:
    """The program with each of these variables set to one that the builder made, less what is then unused."""
    for var, value in values.items():
        builder.alias(var, value, where)
    added = builder.program((), ())
    kept = []
    for equation in program.equations:
        if not values.keys().isdisjoint(equation.outvars):
            equation = equation.replace(outvars=[Var(v.aval) if v in values else v for v in equation.outvars])
        kept.append(equation)
    constants = program.constants | added.constants
    return in_order(Program(program.inputs, (*kept, *added.equations), program.outputs, constants))


def in_order(program: Program) -> Program:
    """What the outputs need, each equation after its operands' as far as a hoisted loop's cycle allows."""
    rank = {equation: i for i, equation in enumerate(program.equations)}
    graph = Graph(program)
    needed = sorted(graph.ancestry(program.outputs), key=rank.__getitem__)
    ordered = graph.ancestry([equation.outvars[0] for equation in reversed(needed)])
    return dataclasses.replace(program, equations=tuple(ordered))
