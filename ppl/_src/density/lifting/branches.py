"""Draws inside the branches of `cond` or `switch`.

p(y | index) is the density of the branch that the index picks. The other branches' draws integrate to
one, so branches may share a key.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.keys import Lineage
from ppl._src.analysis.plates import Plates
from ppl._src.analysis.ranges import REALS, hull, output_intervals
from ppl._src.density.draws import support_point_of_draw
from ppl._src.density.model import Scope
from ppl._src.errors import Refusal
from ppl._src.inversion.solvers.cond import branches_of
from ppl._src.ir.compat import vary_like
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.primitives import is_float, is_key
from ppl._src.ir.program import Program, bind
from ppl._src.ir.source import location_of
from ppl._src.ir.stage import program_of
from ppl._src.laws.derived import Deriver, packed, subkey
from ppl._src.laws.law import Law, Support, law_of


def _unpacked(array: Any, like: Sequence[Var]) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate((var.aval.size for var in like), initial=0))
    return [array] if len(like) == 1 else [array[a:b].reshape(v.aval.shape) for (a, b), v in zip(edges, like)]


def _given_parameters(program: Program, parameters: Sequence[Any]) -> Program:
    """A program of a key and parameters, as one of the key alone."""
    constants = program.constants | dict(zip(program.inputs[1:], parameters, strict=True))
    return dataclasses.replace(program, inputs=program.inputs[:1], constants=constants)


def _support_point(program: Program, parameters: Sequence[Any]) -> Any:
    """What the program makes of a point in the support of each draw, with no sampler run."""
    values = dict(_given_parameters(program, parameters).constants)
    for equation in program.equations:
        if equation.primitive is draw_p and all(var in values for var in equation.invars[1:]):
            value = support_point_of_draw(equation, [values[var] for var in equation.invars[1:]])
            values[equation.outvars[0]] = vary_like(value, equation.outvars[0].aval)
        elif all(var in values for var in equation.invars):
            values.update(zip(equation.outvars, bind(equation, [values[var] for var in equation.invars])))
    (output,) = program.outputs
    return values.get(output, jnp.ones(output.aval.shape, output.aval.dtype))


def _kinds(program: Program) -> set[str]:
    """What its draws' laws are with respect to."""
    kind = lambda law: (
        "atoms"
        if law.atoms
        else "mass"
        if law.discrete
        else "manifold"
        if law.support.manifold
        else "density"
    )
    return {kind(law_of(equation)) for equation in program.equations if equation.primitive is draw_p}


def mixed_branches(equation: JaxprEqn) -> Refusal:
    reason = "the branches of `cond` mix atoms with densities, and do not treat each element by itself"
    return Refusal(reason, location_of(equation), remedy="Use `jnp.where`, or a distribution object.")


def from_cond(
    equation: JaxprEqn,
    used: Container[Var],
    derive: Deriver,
    rewrite: Callable[[Program], Program],
    constants: dict[Var, Any] | None = None,
) -> Program:
    """The distinct, used outputs that depend on a key become one draw. A plain `cond` computes the others."""
    (operands, branches), index, where = (
        branches_of(equation, constants or {}),
        equation.invars[0],
        equation.source_info,
    )
    keyed = [branch.descendants(var for var in branch.inputs if is_key(var.aval)) for branch in branches]
    repeats: dict[tuple[Var, ...], list[int]] = collections.defaultdict(list)
    for i, results in enumerate(zip(*(branch.outputs for branch in branches))):
        repeats[results] += [i] if equation.outvars[i] in used else []
    copies = {first: rest for first, *rest in filter(None, repeats.values())}
    random = [i for i in copies if any(b.outputs[i] in k for b, k in zip(branches, keyed))]
    drawn = [equation.outvars[i] for i in random]
    if len({var.aval.dtype for var in drawn}) > 1 or any(is_key(var.aval) for var in drawn):
        reason = "the branches of `cond` return keys, or draws of several dtypes"
        raise Refusal(
            reason, location_of(equation), remedy="Split keys outside it, and use a `cond` for each dtype."
        )
    refusal = None
    if not all(branch.outputs[i] in own for branch, own in zip(branches, keyed) for i in random):
        refusal = mixed_branches(equation)
    keys, others = ([var for var in operands if is_key(var.aval) == kind] for kind in (True, False))
    builder = Builder()

    def run(branch: Program, wanted: Sequence[int], given: dict[Var, Any]) -> list[Any]:
        return branch.computing(branch.outputs[i] for i in wanted)(*map(given.get, operands))

    def plain(index: Any, *values: Any) -> list[Any]:
        return lax.switch(
            index, [functools.partial(run, b, fixed, dict(zip(others, values))) for b in branches]
        )

    def define(positions: Sequence[int], values: Sequence[Var]) -> None:
        for first, value in zip(positions, values):
            for i in (first, *copies[first]):
                builder.alias(equation.outvars[i], value, where)

    if fixed := [i for i in copies if i not in random]:
        define(fixed, builder.call(plain, [index, *others], where))
    if not random:
        return builder.program(equation.invars, equation.outvars)

    def sampler(branch: Program, key: Any, *values: Any) -> Any:
        return packed(run(branch, random, dict(zip([*keys, *others], [*_unpacked(key, keys), *values]))))

    (key,) = builder.call(lambda *arrays: packed(arrays), keys, where)
    types = [var.aval for var in (key, *others)]
    programs = [program_of(functools.partial(sampler, branch), *types)[0] for branch in branches]
    flat = [rewrite(program) for program in programs]
    for program in flat:  # refuses a key that a branch uses twice
        Lineage(program, Graph(program), program.inputs[0])
    if any(Plates(program).axes for program in flat):
        reason = "a plate begins inside a branch of `cond`"
        raise Refusal(reason, location_of(equation), remedy="Put the plate around the `cond`.")

    def by_index(function: Callable[..., Any], cases: Sequence[Program], index: Any, values: Any) -> Any:
        return lax.switch(index, [functools.partial(function, case) for case in cases], values)

    def log_density(y: Any, index: Any, *values: Any) -> Any:
        dtype = jnp.result_type(y.dtype, jnp.float32) if is_float(y) else float
        score = lambda case, values: derive(_given_parameters(case, values), [y]).total().astype(dtype)
        return by_index(score, programs, index, values)

    result = Var(programs[0].outputs[0].aval)
    bounds = hull(*(output_intervals(case, [REALS] * len(types))[0] for case in flat))
    support = Support(
        lambda y, *p: log_density(y, *p) == -jnp.inf,
        lambda y, index, *values: by_index(_support_point, flat, index, values),
        lambda *_: bounds,
        manifold=any(_kinds(case) != {"density"} for case in flat),
        varies=len(set().union(*map(_kinds, flat))) > 1 or any("atoms" in _kinds(case) for case in flat),
        is_implicit=True,
    )
    law = Law("cond", log_density, support, event_rank=result.aval.ndim, takes_floats=False, refusal=refusal)
    if refusal:
        law = dataclasses.replace(law, support=Support(bounds=support.bounds))
    sample = lambda key, index, *values: by_index(lambda case, v: case(key, *v), programs, index, values)
    params = {"mark": Mark("cond", sample, law), "in_axes": ()}
    result = builder.emit(draw_p, [key, index, *others], params, result.aval, where)
    define(random, builder.call(lambda y: _unpacked(y, drawn), [result], where))
    return builder.program(equation.invars, equation.outvars)


def from_lossy_cond(
    equation: JaxprEqn,
    used: Container[Var],
    constants: dict[Var, Any],
    derive: Deriver,
    rewrite: Callable[[Program], Program],
) -> Program:
    """Branches that are elementwise become a `select`, which other constructs can build on.

    Any others become one draw.
    """
    operands, branches = branches_of(equation, constants)
    wanted = [i for i, var in enumerate(equation.outvars) if var in used]
    flat = [rewrite(branch.computing(branch.outputs[i] for i in wanted)) for branch in branches]
    scopes = [Scope(program, derive) for program in flat]
    random = [(s, var) for s, p in zip(scopes, flat) for var in p.outputs if var in s.random]
    is_own = lambda scope, var: scope.chain(var, scope.cone(scope.graph.producer[var])) is not None
    if not all(var in scope.graph.producer and is_own(scope, var) for scope, var in random):
        return from_cond(equation, used, derive, rewrite, constants)

    def selected(index: Any, *values: Any) -> list[Any]:
        # Each branch gets keys of its own. That they share none with other draws has been checked already.
        own = lambda x, i: subkey([x], i).reshape(x.shape) if is_key(x) else x
        results = [branch(*(own(x, i) for x in values)) for i, branch in enumerate(branches)]
        return [lax.select_n(index, *(result[i] for result in results)) for i in wanted]

    builder = Builder()
    made = builder.call(selected, [equation.invars[0], *operands], equation.source_info)
    for i, value in zip(wanted, made):
        builder.alias(equation.outvars[i], value, equation.source_info)
    return builder.program(equation.invars, equation.outvars)
