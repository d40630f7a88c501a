"""y = g(x, h(x)), where g is diagonal in x and each element of h needs only earlier elements of x.

This covers masked autoregressive networks and stick-breaking. The order follows from the zeros of the
weights: elements are given levels, each computable from those below. So the Jacobian is triangular with g's
diagonal, and x takes one pass of h for each level, in a loop. Traced masks are read at run time, and give NaN
if they leave no order.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE
from ppl._src.analysis.precedence import Patterns, latest
from ppl._src.analysis.reach import reached
from ppl._src.analysis.slopes import natural_domain
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.solvers.masking import (
    MAX_LEVELS,
    MIXING,
    Masks,
    event_shape,
    in_order,
    is_a_transformer,
)
from ppl._src.inversion.solvers.monotone import inner_points
from ppl._src.inversion.solvers.parts import Given, Outcome, Part, TracedFunction, with_statics
from ppl._src.inversion.solvers.regions import Diagonal, Region, square_region
from ppl._src.inversion.terms import plus
from ppl._src.ir.compat import vary_like

_FEW_LEVELS = 8  # the rules alone do better on these, if they can start at all


def _last_stage(region: Region) -> Region:
    """The stage g: the equations that x reaches, and that reach y, passing none that mixes elements."""
    direct, needed, stage = set(region.inputs), set(region.outputs), []
    for equation in region.equations:
        if equation.primitive.name not in MIXING and not direct.isdisjoint(equation.invars):
            direct.update(equation.outvars)
    for equation in reversed(region.equations):
        if equation.outvars[0] in needed and equation.outvars[0] in direct:
            stage.append(equation)
            needed.update(equation.invars)
    return dataclasses.replace(region, equations=stage[::-1])


def _levels(region: Region, diagonal: Diagonal, hidden: list[Var]) -> np.ndarray | None:
    """For each element of x, the pass from which it is right, counting from one; by constant masks alone."""
    graph, x, known, levels = region.derivation.graph, diagonal.x, NONE, np.int32(0)
    network = region.program.computing(hidden).equations
    for _ in range(MAX_LEVELS):
        found = reached(network, graph, {x: known})
        ready = reached(diagonal.region.equations, graph, {var: found[var] for var in hidden})
        ready, levels = diagonal.mask_like_x(ready[region.outputs[0]]), levels + ~known
        if masks.without(ready, known) is NONE:
            return None
        if (known := ready) is ALL:
            return np.asarray(levels)
    return None


def _traced_levels(region: Region, diagonal: Diagonal, hidden: list[Var]) -> Any:
    """`_levels` at run time, where they are zero if there is no order. None if no masks could give one."""
    derivation, x, (y,) = region.derivation, diagonal.x, region.outputs
    network, stage = region.program.computing(hidden).equations, diagonal.region.equations
    shape = event_shape(derivation, region.equations, x)

    def advance(patterns: Patterns, levels: Any) -> Any:
        found = latest(network, derivation.graph, {x: levels}, patterns)
        found = latest(stage, derivation.graph, {var: found[var] for var in hidden}, patterns)[y]
        return found if diagonal.order is None else diagonal.like_x(found + np.zeros(y.aval.shape, np.int32))

    is_trusted = is_a_transformer(region.equations, {x, *(step.outvars[0] for step in stage)}, x.aval.size)
    value_of = lambda var: derivation.cells[var].value
    known = Masks(derivation, value_of, is_trusted, region.program.descendants([x]))
    if not in_order(functools.partial(advance, known.hopeful), shape).any():
        return None
    levels = in_order(functools.partial(advance, functools.cache(known.actual)), shape)
    return None if isinstance(levels, np.ndarray) and not levels.any() else levels


def _fixed_point(one_pass: Callable[[Any], Any], start: Any, levels: Any) -> Any:
    """The x that a pass leaves as it is. Its derivatives are implicit, so no pass is stored."""
    repeated = lambda step, first: lax.fori_loop(1, levels.max() + 1, step, first)
    # What is not yet right may be no number, and a zero weight would not hide that.
    search = lambda _, x: repeated(lambda level, x: jnp.where(levels <= level, one_pass(x), start), x)
    series = lambda linear, b: repeated(lambda _, v: b + (v - linear(v)), b)
    solve_linear = lambda linear, b: lax.custom_linear_solve(linear, b, series, series)
    return lax.custom_root(lambda x: x - one_pass(x), start, search, solve_linear)


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    region = square_region(
        derivation, equation, lambda step: step.primitive.name not in ("scan", "while", "cond")
    )
    if region is None or MIXING.isdisjoint(step.primitive.name for step in region.equations):
        return False
    stage, (x,) = _last_stage(region), region.inputs
    diagonal = Diagonal.of(stage) if stage.equations else None
    hidden = [var for var in stage.leaves if var not in region.leaves]
    if diagonal is None or diagonal.mask is not ALL or not hidden or derivation.may_be_discrete([x]):
        return False
    levels = _levels(region, diagonal, hidden)
    if levels is not None and levels.max() <= _FEW_LEVELS and derivation.is_deferred(equation):
        return False
    if levels is None and (levels := _traced_levels(region, diagonal, hidden)) is None:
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
    inside = inner_points(natural_domain(network.equations, x, derivation.ranges))[1]
    start = vary_like(jnp.full(x.aval.shape, inside, x.aval.dtype), x.aval)
    one_pass = lambda guess: inverse(inverse.results.value, y, network(guess, *leaves))
    guess = _fixed_point(one_pass, start, levels) if exact is None else exact[0]
    found = inverse(inverse.results, y, network(guess, *leaves))
    found = found._replace(terms=plus(found.terms, jnp.where(jnp.isnan(found.value), jnp.nan, 0.0)))
    if isinstance(levels, np.ndarray):
        passes = f"{levels.max()} passes"
    else:
        passes, found = "passes in the order that traced masks give, if any", found.unless(~levels.any())
    wording = Wording(f"{passes}: the Jacobian is triangular", "the diagonal's", outcome.steps)
    return diagonal.give(found.value, found.terms, found.outside, wording)
