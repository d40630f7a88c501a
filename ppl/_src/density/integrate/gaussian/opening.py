"""Takes loops and compound draws apart, into flat equations on standard normal draws."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.flatten import Builder, rewrite
from ppl._src.ir.loops import Loop
from ppl._src.ir.markers import batched, draw_p
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program, trace
from ppl._src.laws.continuous import NORMAL
from ppl._src.laws.derived import emit_draw
from ppl._src.laws.law import law_of
from ppl._src.laws.multivariate import MULTIVARIATE_NORMAL


class Recurrence(NamedTuple):
    """A loop's state. No equation makes `previous`: it is `first`, and then the step before's `following`."""

    previous: Var
    first: Var
    following: Var
    reverse: bool


def is_normal(equation: JaxprEqn) -> bool:
    """Whether it draws independent standard normals."""
    return (
        equation.primitive is draw_p
        and law_of(equation) is NORMAL
        and all(axes[0] is not None for axes in equation.params["in_axes"])
    )


def standardised(draw: JaxprEqn) -> Program | None:
    """The draw as a function of one standard normal draw, if it is one. An object's sampler shows which."""
    law, (result,), where = law_of(draw), draw.outvars, draw.source_info
    if law is MULTIVARIATE_NORMAL:
        builder = Builder()
        z = emit_draw(builder, NORMAL, draw.invars[:1], [], result.aval, where)
        coloured = batched(_coloured, tuple((0, *axes[1:]) for axes in draw.params["in_axes"]))
        builder.alias(result, builder.call(coloured, [z, *draw.invars[1:]], where)[0], where)
        return builder.program(draw.invars, draw.outvars)
    if law.takes_floats or law.discrete or law.support.manifold:
        return None
    sampler = trace(
        batched(draw.params["mark"].function, draw.params["in_axes"]), *(v.aval for v in draw.invars)
    )[0]
    if not {"erf_inv", "draw"} & vocabulary(sampler.eqns):
        return None
    part = rewrite(draw, sampler)
    inner = [equation for equation in part.equations if equation.primitive is draw_p]
    rest = dataclasses.replace(part, equations=tuple(e for e in part.equations if e not in inner))
    keyed = rest.descendants(draw.invars[:1])
    if len(inner) != 1 or not is_normal(inner[0]) or inner[0].invars[0] not in keyed or result in keyed:
        return None
    return part


def _coloured(z: Any, mean: Any, covariance: Any) -> Any:
    factor = jnp.linalg.cholesky(covariance).astype(z.dtype)
    return mean.astype(z.dtype) + jnp.einsum("...ij,...j->...i", factor, z, precision=lax.Precision.HIGHEST)


def walk(cumsum: JaxprEqn) -> tuple[Program, list[Recurrence]]:
    """A cumulative sum, as a state to which each element is added."""
    builder, where, axis = Builder(), cumsum.source_info, cumsum.params["axis"]
    (steps,) = builder.call(lambda x: jnp.moveaxis(x, axis, 0), cumsum.invars, where)
    previous = Var(steps.aval)
    (first,) = builder.call(lambda: jnp.zeros(steps.aval.shape[1:], steps.aval.dtype), [], where)
    (following,) = builder.call(jnp.add, [previous, steps], where)
    builder.alias(
        cumsum.outvars[0], builder.call(lambda x: jnp.moveaxis(x, 0, axis), [following], where)[0], where
    )
    recurrence = Recurrence(previous, first, following, cumsum.params["reverse"])
    return builder.program(cumsum.invars, cumsum.outvars), [recurrence]


def all_steps(
    scan: JaxprEqn, constants: Mapping[Var, Any], hidden: Container[Var], given: Container[Var]
) -> tuple[Program, list[Recurrence]] | None:
    """The loop's body, mapped over time. States that no hidden operand reaches are still run in a loop."""
    loop, operands = _reading_the_sample(Loop.of(scan, constants), scan, given)
    builder, where = Builder(), scan.source_info
    unknown = {inner for inner, outer in zip(loop.body.inputs, operands) if outer in hidden}
    carry, (consts, start, xs) = list(loop.successors), loop.split_inputs(operands)
    plain = [var for var in carry if loop.needs([var]).isdisjoint(unknown)]
    if not loop.length or not all(is_float(var.aval) for var in carry if var not in plain):
        return None
    stacked = dict(zip(plain, builder.call(lambda *values: loop.run(values, plain)[0], operands, where)))
    in_time = lambda aval: trace(lambda x: lax.broadcast(x, [loop.length]), aval)[0].out_avals[0]
    previous = [stacked[var] if var in stacked else Var(in_time(var.aval)) for var in carry]
    in_axes = (*[None] * len(consts), *[0] * (len(carry) + len(xs)))
    mapped = jax.vmap(loop.body, in_axes, axis_size=loop.length)
    following, ys = loop.split_outputs(builder.call(mapped, [*consts, *previous, *xs], where))
    final = builder.call(lambda *states: [s[0 if loop.reverse else -1] for s in states], following, where)
    for var, value in zip(scan.outvars, [*final, *ys], strict=True):
        builder.alias(var, value, where)
    states = zip(carry, previous, start, following)
    recurrences = [
        Recurrence(old, first, new, loop.reverse) for var, old, first, new in states if var not in plain
    ]
    return builder.program(scan.invars, [*scan.outvars, *following]), recurrences


def _reading_the_sample(loop: Loop, scan: JaxprEqn, given: Container[Var]) -> tuple[Loop, list[Var]]:
    """The loop, and its operands, once the body takes each given output from the sample wherever it reads it.

    So an observation may feed the later steps in any way.
    """
    body, cuts, seen = loop.body, {}, []
    outputs, made = list(body.outputs), {var for equation in body.equations for var in equation.outvars}
    emitted = {}
    for position in range(loop.num_carry, len(outputs)):
        if scan.outvars[position] in given and outputs[position] in made and outputs[position] not in cuts:
            cuts[outputs[position]], emitted[position] = Var(outputs[position].aval), outputs[position]
            seen.append(scan.outvars[position])
    equations = tuple(e.replace(invars=[cuts.get(var, var) for var in e.invars]) for e in body.equations)
    outputs = [emitted.get(position, cuts.get(var, var)) for position, var in enumerate(outputs)]
    body = Program((*body.inputs, *cuts.values()), equations, tuple(outputs), body.constants)
    return dataclasses.replace(loop, body=body), [*scan.invars, *seen]
