"""A map that sends x and -x to one value: p(y) = the sum of the densities of both preimages.

Applies to `abs`, even powers, `cosh`, `hypot`, and `pow` with an exponent that may turn out to be even,
when the operand may have either sign. The operand must be an elementwise function of one continuous draw
of its own shape, and nothing else may read that draw or the steps between.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.ranges import Ranges
from ppl._src.density.draws import law_of
from ppl._src.density.measures.derived import Deriver, derived_draw, given_parameters, ordinary_output
from ppl._src.inversion.rules.elementwise import branch_of, formulas_for
from ppl._src.staging.graph import Graph
from ppl._src.staging.markers import draw_p
from ppl._src.staging.primitives import ELEMENTWISE, IDENTITIES
from ppl._src.staging.program import Program

MAX_NESTED = 6  # each fold doubles the work; past this many the next is refused
_FOLDS = {"abs", "square", "integer_pow", "pow", "cosh", "hypot"}


def summed(program: Program, derive: Deriver) -> Program:
    if not any(equation.primitive.name in _FOLDS for equation in program.equations):
        return program
    graph = Graph(program)
    ranges = Ranges(graph)
    uses = collections.Counter([*program.outputs, *(var for e in program.equations for var in e.invars)])
    chains: dict[Var, tuple[JaxprEqn, ...]] = {}  # the steps from a draw, the last first, as a linked list
    nesting: collections.Counter[Var] = collections.Counter()
    replaced: dict[JaxprEqn, JaxprEqn | None] = {}
    for equation in program.equations:
        result, name = equation.outvars[0], equation.primitive.name
        if equation.primitive is draw_p:
            law = law_of(equation)
            if not (law.discrete or law.event_rank or law.support.manifold or graph.is_static(result)):
                chains[result] = (equation,)
            continue
        is_chained = lambda var, result=result: (
            var in chains and uses[var] == 1 and var.aval.shape == result.aval.shape
        )
        index = next((i for i, var in enumerate(equation.invars) if is_chained(var)), None)
        if index is None or not (name in ELEMENTWISE or name in IDENTITIES):
            continue
        operand = equation.invars[index]
        chains[result], nesting[result] = (equation, chains[operand]), nesting[operand]  # type: ignore[assignment]
        formula = formulas_for(equation)[index] if name in _FOLDS else None
        if (
            formula
            and formula.mirror
            and nesting[operand] < MAX_NESTED
            and not branch_of(ranges, equation, index, formula)
        ):
            steps = _unlinked(chains[result])
            replaced |= dict.fromkeys(steps)
            draw = replaced[equation] = _folded(steps, graph, ranges, derive)
            chains[result], nesting[result] = (draw,), nesting[operand] + 1
    equations = (_latest(equation, replaced) for equation in program.equations)
    return dataclasses.replace(program, equations=tuple(filter(None, equations)))


def _latest(equation: JaxprEqn | None, replaced: dict[JaxprEqn, JaxprEqn | None]) -> JaxprEqn | None:
    while equation in replaced:
        equation = replaced[equation]
    return equation


def _unlinked(chain: Any) -> list[JaxprEqn]:
    steps = []
    while chain:
        steps.append(chain[0])
        chain = chain[1] if len(chain) > 1 else None
    return steps[::-1]


def _folded(steps: list[JaxprEqn], graph: Graph, ranges: Ranges, derive: Deriver) -> JaxprEqn:
    key, result = steps[0].invars[0], steps[-1].outvars[0]
    inner = {key, *(step.outvars[0] for step in steps)}
    leaves = list(dict.fromkeys(var for step in steps for var in step.invars if var not in inner))
    parameters = [var for var in leaves if not graph.is_static(var)]
    constants = {var: graph.static(var) for var in leaves if graph.is_static(var)}
    program = Program((key, *parameters), tuple(steps), (result,), constants)

    def log_density(y: Any, *values: Any) -> Any:
        sides = [
            derive(given_parameters(program, values), [y], {result: sign}).per_element()[0]
            for sign in (1, -1)
        ]
        neither = (sides[0] == -jnp.inf) & (sides[1] == -jnp.inf)
        return jnp.where(neither, -jnp.inf, jnp.logaddexp(jnp.where(neither, 0, sides[0]), sides[1]))

    name = f"{law_of(steps[0]).name} folded by {steps[-1].primitive.name}"
    point = lambda *values: ordinary_output(program, values)
    return derived_draw(
        steps[-1], program.inputs, result, name, program, log_density, point, bounds=ranges[result]
    )
