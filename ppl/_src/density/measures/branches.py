"""Draws inside the branches of `cond`, `switch` or `where`, when the sample reveals which branch ran.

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

from ppl._src.analysis.ranges import REALS, Ranges, hull, output_intervals
from ppl._src.density.draws import law_of
from ppl._src.density.measures.derived import (
    Deriver,
    derived_draw,
    given_parameters,
    has_volume,
    ordinary_output,
)
from ppl._src.density.plates import Plates
from ppl._src.errors import Refusal
from ppl._src.inversion.solvers.cond import branches_of
from ppl._src.staging.flatten import Builder
from ppl._src.staging.graph import Graph
from ppl._src.staging.markers import draw_p
from ppl._src.staging.primitives import ELEMENTWISE, IDENTITIES, is_key
from ppl._src.staging.program import Program
from ppl._src.staging.source import location_of
from ppl._src.staging.stage import program_of


def _packed(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else jnp.concatenate([array.ravel() for array in arrays])


def _unpacked(array: Any, like: Sequence[Var]) -> list[Any]:
    edges = itertools.pairwise(itertools.accumulate((var.aval.size for var in like), initial=0))
    return [array] if len(like) == 1 else [array[a:b].reshape(v.aval.shape) for (a, b), v in zip(edges, like)]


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
    if not all(branch.outputs[i] in own for branch, own in zip(branches, keyed) for i in random):
        reason = "one branch of `cond` draws where another returns a fixed value, which makes an atom"
        raise Refusal(reason, location_of(equation), remedy="Use a distribution object that has this law.")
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
        return _packed(run(branch, random, dict(zip([*keys, *others], [*_unpacked(key, keys), *values]))))

    (key,) = builder.call(lambda *arrays: _packed(arrays), keys, where)
    types = [var.aval for var in (key, *others)]
    programs = [program_of(functools.partial(sampler, branch), *types)[0] for branch in branches]
    flat = [rewrite(program) for program in programs]
    if any(Plates(program).axes for program in flat):
        reason = "a plate begins inside a branch of `cond`"
        raise Refusal(reason, location_of(equation), remedy="Put the plate around the `cond`.")

    def by_index(function: Callable[..., Any], cases: Sequence[Program], index: Any, values: Any) -> Any:
        return lax.switch(index, [functools.partial(function, case) for case in cases], values)

    def log_density(y: Any, index: Any, *values: Any) -> Any:
        dtype = jnp.result_type(y.dtype, jnp.float32) if jnp.issubdtype(y.dtype, jnp.floating) else float
        score = lambda case, values: derive(given_parameters(case, values), [y]).total().astype(dtype)
        return by_index(score, programs, index, values)

    result = Var(programs[0].outputs[0].aval)
    draw = derived_draw(
        equation,
        [key, index, *others],
        result,
        "cond",
        lambda key, index, *values: by_index(lambda case, v: case(key, *v), programs, index, values),
        log_density,
        lambda index, *values: by_index(ordinary_output, flat, index, values),
        bounds=hull(*(output_intervals(case, [REALS] * len(types))[0] for case in flat)),
        event_rank=result.aval.ndim,
        manifold=not all(map(has_volume, flat)),
    )
    builder.append(draw)
    define(random, builder.call(lambda y: _unpacked(y, drawn), [result], where))
    return builder.program(equation.invars, equation.outvars)


def from_selects(program: Program, derive: Deriver) -> Program:
    """For each `select` whose every case is an elementwise function of a draw that nothing else reads."""
    selects = [equation for equation in program.equations if equation.primitive.name == "select_n"]
    if not selects:
        return program
    graph = Graph(program)
    uses = collections.Counter([*program.outputs, *(var for e in program.equations for var in e.invars)])
    replaced: dict[JaxprEqn, list[JaxprEqn]] = {}
    chains: dict[Var, JaxprEqn] = {}
    builder = Builder()
    for equation in program.equations:
        result, name = equation.outvars[0], equation.primitive.name
        own = [
            v for v in equation.invars if v in chains and uses[v] == 1 and v.aval.shape == result.aval.shape
        ]
        if equation.primitive is draw_p:
            if not law_of(equation).event_rank and not graph.is_static(result):
                chains[result] = equation
        elif name == "select_n" and own == equation.invars[1:] and not graph.is_static(equation.invars[0]):
            cases = [_steps_to(var, chains, uses) for var in own]
            if _may_share_keys(equation, [steps[0] for steps in cases], graph):
                replaced |= {step: [] for steps in cases for step in steps}
                replaced[equation] = _selected(equation, cases, graph, derive, builder)
                chains[result] = replaced[equation][-1]
        elif own and (name in ELEMENTWISE or name in IDENTITIES):
            chains[result] = equation

    def expanded(step: JaxprEqn) -> list[JaxprEqn]:
        return [last for new in replaced[step] for last in expanded(new)] if step in replaced else [step]

    equations = tuple(new for equation in program.equations for new in expanded(equation))
    return dataclasses.replace(
        program, equations=equations, constants=program.constants | builder.program((), ()).constants
    )


def _steps_to(var: Var, chains: dict[Var, JaxprEqn], uses: collections.Counter[Var]) -> list[JaxprEqn]:
    steps = [chains[var]]
    while steps[-1].primitive is not draw_p:
        is_own = lambda v: v in chains and uses[v] == 1 and v.aval.shape == var.aval.shape
        steps.append(chains[next(filter(is_own, steps[-1].invars))])
    return steps[::-1]


def _may_share_keys(select: JaxprEqn, draws: Sequence[JaxprEqn], graph: Graph) -> bool:
    """Cases may share a key only if all that is drawn from it takes one branch, as in a mapped `cond`."""
    keys = [draw.invars[0] for draw in draws]
    if len(set(keys)) == len(keys):
        return True
    choice = select.invars[0]
    axes: Sequence[int] = range(choice.aval.ndim)
    if (maker := graph.producer.get(choice)) and maker.primitive.name == "broadcast_in_dim":
        axes = maker.params["broadcast_dimensions"]
    return all(axis < len(draw.params["in_axes"]) for axis in axes for draw in draws)


def _selected(
    select: JaxprEqn, cases: list[list[JaxprEqn]], graph: Graph, derive: Deriver, builder: Builder
) -> list[JaxprEqn]:
    keys = list(dict.fromkeys(steps[0].invars[0] for steps in cases))
    inner = {*keys, *(step.outvars[0] for steps in cases for step in steps)}
    leaves = list(
        dict.fromkeys(v for steps in cases for step in steps for v in step.invars if v not in inner)
    )
    parameters = [var for var in leaves if not graph.is_static(var)]
    constants = {var: graph.static(var) for var in leaves if graph.is_static(var)}
    programs = [
        Program((s[0].invars[0], *parameters), tuple(s), (s[-1].outvars[0],), constants) for s in cases
    ]

    def sample(key: Any, choice: Any, *values: Any) -> list[Any]:
        key_of = dict(zip(keys, _unpacked(key, keys)))
        return [lax.select_n(choice, *(case(key_of[case.inputs[0]], *values)[0] for case in programs))]

    def log_density(y: Any, choice: Any, *values: Any) -> Any:
        each = []
        for number, case in enumerate(programs):
            mine = jnp.where(choice == number, y, lax.stop_gradient(ordinary_output(case, values)))
            each.append(derive(given_parameters(case, values), [mine]).per_element()[0])
        return lax.select_n(choice, *(terms.astype(jnp.result_type(*each)) for terms in each))

    before = len(builder.program((), ()).equations)
    (key,) = builder.call(lambda *arrays: _packed(arrays), keys, select.source_info)
    draw = derived_draw(
        select,
        [key, select.invars[0], *parameters],
        select.outvars[0],
        "where",
        sample,
        log_density,
        lambda choice, *values: lax.select_n(choice, *(ordinary_output(case, values) for case in programs)),
        bounds=Ranges(graph)[select.outvars[0]],
        manifold=not all(map(has_volume, programs)),
    )
    return [*builder.program((), ()).equations[before:], draw]
