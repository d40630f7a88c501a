"""Laws whose densities are those of small programs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, new_jaxpr_eqn

from ppl._src.analysis.ranges import Interval
from ppl._src.density.draws import law_of, ordinary_value
from ppl._src.density.law import Law, Support
from ppl._src.staging.compat import vary_like
from ppl._src.staging.flatten import Builder
from ppl._src.staging.graph import Graph
from ppl._src.staging.markers import Mark, draw_p
from ppl._src.staging.program import Program, bind

# `derive.Density`, which is handed down since it is itself built on these rewrites.
Deriver = Callable[..., Any]


def given_parameters(program: Program, parameters: Sequence[Any]) -> Program:
    """A program of a key and parameters, as one of the key alone."""
    constants = program.constants | dict(zip(program.inputs[1:], parameters, strict=True))
    return dataclasses.replace(program, inputs=program.inputs[:1], constants=constants)


def ordinary_output(program: Program, parameters: Sequence[Any]) -> Any:
    """What the program makes of an ordinary value of each draw, with no sampler run."""
    values = dict(given_parameters(program, parameters).constants)
    for equation in program.equations:
        if equation.primitive is draw_p and all(var in values for var in equation.invars[1:]):
            value = ordinary_value(equation, [values[var] for var in equation.invars[1:]])
            values[equation.outvars[0]] = vary_like(value, equation.outvars[0].aval)
        elif all(var in values for var in equation.invars):
            values.update(zip(equation.outvars, bind(equation, [values[var] for var in equation.invars])))
    (output,) = program.outputs
    return values.get(output, jnp.ones(output.aval.shape, output.aval.dtype))


def has_volume(program: Program) -> bool:
    """Whether every draw has a density with respect to volume, so that later maps take a Jacobian."""
    laws = [law_of(equation) for equation in program.equations if equation.primitive is draw_p]
    return not any(law.discrete or law.support.manifold for law in laws)


def derived_draw(
    replaced: JaxprEqn,
    operands: Sequence[Var],
    result: Var,
    name: str,
    sample: Callable[..., Any],
    log_density: Callable[..., Any],
    point: Callable[..., Any],
    *,
    bounds: Interval,
    event_rank: int = 0,
    manifold: bool = False,
) -> JaxprEqn:
    """`log_density(x, *parameters)` must itself be -inf outside the support."""
    outside = lambda x, *parameters: log_density(x, *parameters) == -jnp.inf
    support = Support(
        outside, lambda x, *parameters: point(*parameters), lambda *_: bounds, manifold=manifold
    )
    law = Law(name, log_density, support, event_rank=event_rank, takes_floats=False)
    params = {"mark": Mark(name, sample, law), "in_axes": ()}
    return new_jaxpr_eqn(list(operands), [result], draw_p, params, set(), replaced.source_info)


def emit_draw(
    builder: Builder, law: Law, keys: Sequence[Var], parameters: Sequence[Var], aval: Any, where: Any
) -> Var:
    """A draw from a law that takes the place of the draws made with these keys.

    It can be scored but not sampled: a derivation never knows a key, so only its type is ever asked for.
    """
    (key,) = builder.call(lambda *arrays: packed(arrays), keys, where)
    typed = lambda *_: [vary_like(jnp.zeros(aval.shape, aval.dtype), aval)]
    return builder.emit(
        draw_p, [key, *parameters], {"mark": Mark(law.name, typed, law), "in_axes": ()}, aval, where
    )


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
