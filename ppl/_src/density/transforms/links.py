"""A law is scored from what its parameter was computed from, where the parameter itself may have rounded.

`bernoulli(ndtr(z))` becomes a draw whose parameters are the logs of `ndtr(z)` and of its complement.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from ppl._src.density.model import Model
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder, flatten
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.derived import unsampled
from ppl._src.laws.discrete import BINOMIAL, BINOMIAL_OF_LOGS, COINS, FEW_TRIALS, of_few_trials
from ppl._src.laws.law import Via, law_of
from ppl._src.simplify.blends import Blend
from ppl._src.simplify.chances import Reader, may_saturate, steps_behind

SAME = ("convert_element_type", "copy", "sow")
_MAKERS = {Via.EXPONENT: "exp", Via.ANTILOG: "log", Via.STABLE: "log", Via.RECIPROCAL: "div"}
_ROUNDING = 1e-6  # by which the log of a sum of probabilities may pass zero

# What to make of a probability's logs, or None to leave it alone.
Finish = Callable[[Any, Any, Blend], Sequence[Any] | None]


def _maker(graph: Graph, var: Var, name: str) -> JaxprEqn | None:
    maker = graph.maker(var, [name], SAME)
    return maker if maker and is_float(var.aval) and maker.outvars[0].aval.dtype == var.aval.dtype else None


def link_steps(graph: Graph, draw: JaxprEqn) -> list[JaxprEqn]:
    """The steps behind a draw's parameters that its links may look into."""
    steps = []
    for link in law_of(draw).links:
        var = draw.invars[1:][link.position]
        if maker := _maker(graph, var, _MAKERS.get(link.via, "")):
            steps += graph.ancestry([var], maker.invars)
            var = maker.invars[0]
        if link.via not in _MAKERS or (maker and link.via is Via.STABLE):
            steps += steps_behind(graph, var)
    return steps


def from_logs(
    model: Model, builder: Builder, var: Var, finish: Finish, where: Any, only_curves: bool = False
) -> list[Var] | None:
    # What the program returns is known exactly as it is, and what it was made from may not be known at all.
    steps = steps_behind(model.graph, var, {model.graph.origin(out, SAME) for out in model.outputs})
    if not may_saturate(steps, only_curves):
        return None
    operands = list(dict.fromkeys(v for step in steps for v in (*step.outvars, *step.invars)))

    def compute(*values: Any) -> Sequence[Any]:
        reader = Reader(model, steps, dict(zip(operands, values)))
        blend = reader.blend(var) if only_curves else reader.probability(var)
        return (blend.chances and finish(*reader.logs(var, blend), blend)) or []

    return builder.call(compute, operands, where) or None


def _checked(log: Any, rest: Any, blend: Blend) -> Sequence[Any]:
    if blend.is_probability and blend.valid is True:
        return log, rest
    fault = jnp.where((log > _ROUNDING) | (rest > _ROUNDING), jnp.nan, 0)
    return [each + fault for each in _clipped(log, rest, blend)]


def _clipped(log: Any, rest: Any, blend: Blend) -> Sequence[Any]:
    if blend.is_probability and blend.valid is True:
        return log, rest
    return jnp.where(log > _ROUNDING, 0, log), jnp.where(rest > _ROUNDING, 0, rest)


def finished_log(log: Any, rest: Any, blend: Blend) -> Sequence[Any]:
    """NaN for a negative number, whose complement passes 1."""
    if blend.is_probability and blend.valid is True:
        return [log]
    return [jnp.where((log == -jnp.inf) & (rest > _ROUNDING), jnp.nan, log)]


_FINISHES = {Via.LOGS: _checked, Via.CLIPPED_LOGS: _clipped, Via.LOG: finished_log, Via.STABLE: finished_log}


def _made_from(model: Model, builder: Builder, via: Via, var: Var, where: Any) -> Sequence[Var] | None:
    if via in _MAKERS:
        if (maker := _maker(model.graph, var, _MAKERS[via])) is None:
            return None
        if via is Via.RECIPROCAL:
            return builder.call(lambda a, b: b / a, maker.invars, where)
        (var,) = maker.invars
    return from_logs(model, builder, var, _FINISHES[via], where) if via in _FINISHES else [var]


def linked(model: Model, draw: JaxprEqn) -> Offer:
    """The draw, from the first of its law's links that applies."""
    (key, *parameters), mark, in_axes = draw.invars, draw.params["mark"], draw.params["in_axes"]
    for link in law_of(draw).links:
        builder, index = Builder(), link.position % len(parameters)
        if made := _made_from(model, builder, link.via, parameters[index], draw.source_info):
            kept = range(index) if link.kept is None else link.kept
            places = [0, *(1 + place for place in kept), *[1 + index] * len(made)]
            aval = draw.outvars[0].aval
            one_call = unsampled(link.law, aval.update(shape=aval.shape[len(in_axes) :]))
            params = {
                "mark": dataclasses.replace(one_call, name=mark.name, restates=mark),
                "in_axes": tuple(tuple(axes[place] for place in places) for axes in in_axes),
            }
            builder.append(draw.replace(invars=[key, *(parameters[i] for i in kept), *made], params=params))
            return Replacement.of(builder)
    return None


def few_trials(model: Model, draw: JaxprEqn) -> Offer:
    mark = draw.params["mark"]
    if (
        law_of(draw) not in (BINOMIAL, COINS, BINOMIAL_OF_LOGS)
        or model.ranges[draw.invars[1]].high > FEW_TRIALS
    ):
        return None
    mark = dataclasses.replace(mark, meaning=of_few_trials(mark.meaning), restates=mark.restates or mark)
    return Replacement([draw.replace(params=draw.params | {"mark": mark})], {})


def linked_if_transformed(model: Model, draw: JaxprEqn) -> Offer:
    """A count that is about to become part of a derived law must be linked first."""
    if not law_of(draw).links or model.is_flag(draw.outvars[0]) or law_of(draw).name == "categorical":
        return None
    values = model.downstream(draw.outvars, lambda step: step.primitive.name in (*SAME, "add", "sub"))
    readers = {step.primitive.name for var in values for step in model.readers[var] if step}
    is_transformed = not readers.isdisjoint(["select_n", "min", "max", "lt", "le", "gt", "ge"])
    return linked(model, draw) if is_transformed else None


def into_branches(model: Model, cond: JaxprEqn) -> Offer:
    """The steps behind a probability that a branch draws with are repeated inside the branches."""
    (index, *operands), steps = cond.invars, dict[JaxprEqn, None]()
    stops = {model.graph.origin(out, SAME) for out in model.outputs}
    behind = {i: steps_behind(model.graph, var, stops) for i, var in enumerate(operands)}
    behind = {i: own for i, own in behind.items() if may_saturate(own, only_curves=True)}
    for branch in map(flatten, cond.params["branches"] if behind and model.takes_keys(cond) else ()):
        linked = [v for e in branch.equations if e.primitive is draw_p for v in _chances(e)]
        read = {*linked, *(var for step in Graph(branch).ancestry(linked) for var in step.invars)}
        steps |= {step: None for i, own in behind.items() if branch.inputs[i] in read for step in own}
    ordered = sorted(steps, key=model.rank.__getitem__)
    made = {step.outvars[0] for step in ordered}
    given = [
        v for v in dict.fromkeys([*operands, *(v for step in ordered for v in step.invars)]) if v not in made
    ]

    inside = Program(tuple(given), tuple(ordered), tuple(operands), {})
    run = lambda branch, *arrays: jaxpr_as_fun(branch)(*inside(*arrays))
    branches = [functools.partial(run, branch) for branch in cond.params["branches"]]
    return (
        model.rewrite(cond, lambda i, *xs: lax.switch(i, branches, *xs), [index, *given]) if steps else None
    )


def _chances(draw: JaxprEqn) -> Sequence[Var]:
    """The parameters that may be probabilities, or their logs."""
    law = law_of(draw)
    return draw.invars[-1:] if any(link.via in _FINISHES for link in law.links) else ()
