"""A count that a loop cannot tell from greater ones, past some value, is censored there to make a label."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import Interval
from ppl._src.analysis.ranges import Ranges, loop_intervals
from ppl._src.density.model import Model, is_elementwise
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.law import law_of

_LIMITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


def _matters(body: Program, intervals: dict[Var, Interval], count: Var) -> bool:
    """Whether the outputs may depend on where in its interval the count lies."""
    ranges, moved = Ranges(Graph(body), intervals), {count}
    for step in (step for step in body.equations if not moved.isdisjoint(step.invars)):
        read, spans = step.invars, [ranges[var] for var in step.invars]
        if step.primitive.name == "select_n" and spans[0].low == spans[0].high:
            read = [read[1 + int(spans[0].low)]]
        elif step.primitive.name in ("min", "max") and (
            spans[0].high <= spans[1].low or spans[1].high <= spans[0].low
        ):
            read = [read[bool(spans[0].high <= spans[1].low) != (step.primitive.name == "min")]]
        is_fixed = is_elementwise(step) and ranges[step.outvars[0]].low == ranges[step.outvars[0]].high
        moved.update(() if is_fixed or moved.isdisjoint(read) else step.outvars)
    return not moved.isdisjoint(body.outputs)


def saturated(model: Model, draw: JaxprEqn) -> Offer:
    (count,), scan = draw.outvars, model.only_reader(draw.outvars[0], "scan")
    low, high, is_integer = model.ranges[count]
    if scan is None or not (is_integer and low >= 0 and high == math.inf and law_of(draw).log_tails):
        return None
    loop = model.loop(scan)
    inner = loop.body.inputs[scan.invars.index(count)]
    intervals = dict(
        zip(loop.body.inputs, loop_intervals(loop, [model.ranges[var] for var in scan.invars])[0])
    )
    body = loop.body.computing(
        [*loop.successors.values(), *(v for outer, v in loop.stacks.items() if model.readers[outer])]
    )
    limit = next(
        (n for n in _LIMITS if not _matters(body, intervals | {inner: Interval(n, high, True)}, inner)), None
    )
    if limit is None:
        return None
    builder, whole = Builder(), Var(count.aval)
    builder.append(draw.replace(outvars=[whole]))
    return model.define(
        builder, {count: builder.call(lambda x: jnp.minimum(x, limit), [whole], scan.source_info)[0]}
    )
