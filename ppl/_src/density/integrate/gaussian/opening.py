"""Takes loops and compound draws apart, into flat equations on standard normal draws."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.model import is_computed
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.flatten import Builder, rewrite
from ppl._src.ir.loops import Loop, stacked_type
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
    """The draw as a function of standard normal draws, if its sampler shows it to be one."""
    law, (result,), where = law_of(draw), draw.outvars, draw.source_info
    if law is MULTIVARIATE_NORMAL:
        builder = Builder()
        z = emit_draw(builder, NORMAL, draw.invars[:1], [], result.aval, where)
        coloured = batched(with_covariance, tuple((0, *axes[1:]) for axes in draw.params["in_axes"]))
        builder.alias(result, builder.call(coloured, [z, *draw.invars[1:]], where)[0], where)
        return builder.program(draw.invars, draw.outvars)
    if law.takes_floats or law.discrete or law.support.manifold:
        return None
    sampler = trace(
        batched(draw.params["mark"].function, draw.params["in_axes"]), *(v.aval for v in draw.invars)
    )[0]
    if not {"erf_inv", "draw"} & vocabulary(sampler.eqns):
        return None
    editor = Editor(rewrite(draw, sampler), draw.invars[:1])
    for inner in [e for e in editor.equations if e.primitive is draw_p and not is_normal(e)]:
        if (part := standardised(inner)) is None:
            return None
        editor.apply(Replacement(part.equations, part.constants))
    part = editor.program
    keyed = part.descendants(draw.invars[:1], is_computed)
    draws = [equation for equation in part.equations if equation.primitive is draw_p]
    return (
        part if draws and all(inner.invars[0] in keyed for inner in draws) and result not in keyed else None
    )


def with_covariance(z: Any, mean: Any, covariance: Any) -> Any:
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
    loop: Loop, hidden: Container[Var], given: Container[Var]
) -> tuple[Program, list[Recurrence]] | None:
    """The loop's body, mapped over time. States that no hidden operand reaches are still run in a loop."""
    loop, builder, where = _reading_the_sample(loop, given), Builder(), loop.where
    unknown = {inner for inner, outer in loop.outer.items() if outer in hidden}
    plain = [var for var in loop.successors if loop.needs([var]).isdisjoint(unknown)]
    if not loop.length or not all(is_float(var.aval) for var in loop.successors if var not in plain):
        return None
    run, stacks = loop.stacking(plain)
    run.emit(builder, stacks, keeps_loop=False)
    previous = {var: Var(stacked_type(var.aval, loop.length)) for var in loop.successors} | dict(
        zip(plain, stacks)
    )
    cut, following = loop.having(scanned=previous).stacking(list(loop.successors.values()))
    cut.emit(builder, cut.stacks, keeps_loop=False)
    for var, stack in zip(loop.finals.values(), following):
        builder.alias(var, builder.call(lambda s: s[0 if loop.reverse else -1], [stack], where)[0], where)
    recurrences = [
        Recurrence(previous[carry.previous], carry.first, stack, loop.reverse)
        for carry, stack in zip(loop.carries, following)
        if carry.previous not in plain
    ]
    return builder.program(loop.operands, [*loop.results, *following]), recurrences


def _reading_the_sample(loop: Loop, given: Container[Var]) -> Loop:
    """The loop whose body takes each given stack from the sample wherever it reads it.

    So an observation may feed the later steps in any way.
    """
    body, made = loop.body, {var for equation in loop.body.equations for var in equation.outvars}
    seen = {var: outer for outer, var in reversed(loop.stacks.items()) if outer in given and var in made}
    cuts = {var: Var(var.aval) for var in seen}
    equations = tuple(e.replace(invars=[cuts.get(var, var) for var in e.invars]) for e in body.equations)
    outputs = (
        var if seen.get(var) is outer else cuts.get(var, var)
        for var, outer in zip(body.outputs, loop.results)
    )
    loop = loop.with_body(Program(body.inputs, equations, tuple(outputs), body.constants))
    return loop.having(scanned={cuts[var]: outer for var, outer in seen.items()})
