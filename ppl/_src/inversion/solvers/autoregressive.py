"""y = g(x, h(x)), where g is diagonal in x and each element of h needs only earlier elements of x.

This covers masked autoregressive networks and stick-breaking. The order is proved from the constant zeros
of the weights: elements are given levels, each computable from those below. So the Jacobian is triangular
with g's diagonal, and x takes one pass of h for each level, in a loop.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE
from ppl._src.analysis.reach import reached
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.solvers.monotone import inner_points
from ppl._src.inversion.solvers.parts import Given, Outcome, Part, TracedFunction, with_statics
from ppl._src.inversion.solvers.regions import Diagonal, Region, square_region
from ppl._src.ir.compat import vary_like
from ppl._src.ir.primitives import CUMULATIVE

MAX_LEVELS = 4096
_FEW_LEVELS = 8  # the rules alone do better on these, if they can start at all
_MIXING = {"dot_general", "conv_general_dilated", *CUMULATIVE}


def _last_stage(region: Region) -> Region:
    """The stage g: the equations that x reaches, and that reach y, passing none that mixes elements."""
    direct, needed, stage = set(region.inputs), set(region.outputs), []
    for equation in region.equations:
        if equation.primitive.name not in _MIXING and not direct.isdisjoint(equation.invars):
            direct.update(equation.outvars)
    for equation in reversed(region.equations):
        if equation.outvars[0] in needed and equation.outvars[0] in direct:
            stage.append(equation)
            needed.update(equation.invars)
    return dataclasses.replace(region, equations=stage[::-1])


def _levels(region: Region, diagonal: Diagonal, hidden: list[Var]) -> tuple[int, dict[Var, Any]] | None:
    """The number of passes, and for each element of x and of h the pass from which it is right."""
    graph, x, known = region.derivation.graph, diagonal.x, NONE
    levels: dict[Var, Any] = dict.fromkeys([x, *hidden], np.int32(0))
    network = region.program.computing(hidden).equations
    for count in range(1, MAX_LEVELS + 1):
        found = reached(network, graph, {x: known})
        ready = reached(diagonal.region.equations, graph, {var: found[var] for var in hidden})[
            region.outputs[0]
        ]
        found[x] = diagonal.mask_like_x(ready)
        if masks.without(found[x], known) is NONE:
            return None
        levels = {var: level + ~found[var] for var, level in levels.items()}
        if (known := found[x]) is ALL:
            return count, levels
    return None


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    region = square_region(
        derivation, equation, lambda step: step.primitive.name not in ("scan", "while", "cond")
    )
    if region is None or _MIXING.isdisjoint(step.primitive.name for step in region.equations):
        return False
    stage, (x,) = _last_stage(region), region.inputs
    diagonal = Diagonal.of(stage) if stage.equations else None
    hidden = [var for var in stage.leaves if var not in region.leaves]
    if diagonal is None or diagonal.mask is not ALL or not hidden or derivation.may_be_discrete([x]):
        return False
    count, levels = _levels(region, diagonal, hidden) or (0, {})
    if count == 0 or (count <= _FEW_LEVELS and derivation.is_deferred(equation)):
        return False

    inputs, outcome = stage.program.inputs, Outcome()
    program = with_statics(derivation, stage.program, [None, *stage.leaves])
    part = Part(derivation, program, [derivation.ranges[var] for var in inputs], [[] for _ in inputs])
    network, leaves = region.program.computing(stage.leaves), region.leaf_values
    y = derivation.cells[region.outputs[0]].value
    exact = derivation.exact(inputs)
    solve_stage = lambda y, known: part.solve(
        [None, *known], [Given(y, (), None)], [(ALL, False)], outcome, exact
    )[0][0]
    inverse = TracedFunction.of(solve_stage, y, [var.aval for var in stage.leaves])
    if outcome.refusal or outcome.recovered[0] is not ALL:
        return False
    start = vary_like(jnp.full(x.aval.shape, inner_points(derivation.ranges[x])[1], x.aval.dtype), x.aval)

    def one_pass(level: Any, guess: Any) -> Any:
        # What is not yet right may be singular, and must pass no gradient.
        shield = lambda var, value: jnp.where(levels[var] <= level, value, lax.stop_gradient(value))
        known = [
            shield(var, v) if var in hidden else v for var, v in zip(stage.leaves, network(guess, *leaves))
        ]
        given = shield(x, y) if diagonal.order is None else y
        return jnp.where(levels[x] <= level, inverse(inverse.results.value, given, known), start)

    guess = lax.fori_loop(0, count - 1, one_pass, start) if exact is None else exact[0]
    wording = Wording(f"{count} passes: the Jacobian is triangular", "the diagonal's", outcome.steps)
    found = inverse(inverse.results, y, network(guess, *leaves))
    return diagonal.give(found.value, found.terms, found.outside, wording)
