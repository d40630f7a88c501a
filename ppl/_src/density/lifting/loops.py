"""Takes the draws out of a `scan`, so that they are checked and scored for all steps at once.

The loop becomes three things: a computation of every step's keys, one mapped draw for each draw in the
body, and a loop that reads those draws as scanned inputs. Parameters that the loop computes are among
its outputs. The result can be inverted but not run, since such a draw both feeds the loop and reads it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from ppl._src.density.draws import link_of
from ppl._src.errors import Refusal
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program, bind
from ppl._src.ir.source import location_of
from ppl._src.laws.law import law_of


def hoisted(equation: JaxprEqn, loop: Loop) -> Program:
    """Equations that stand for the `scan`. The loop's body has its draws at the top level."""
    body, where = loop.body, equation.source_info
    graph, keyed = Graph(body), body.descendants(var for var in body.inputs if is_key(var.aval))
    draws = [e for e in body.equations if e.primitive is draw_p and e.invars[0] in keyed]
    noise = tuple(draw.outvars[0] for draw in draws)
    rest = tuple(e for e in body.equations if e.primitive is not draw_p or e.outvars[0] not in noise)
    loop = dataclasses.replace(loop, body=Program((*body.inputs, *noise), rest, body.outputs, body.constants))
    consts, carry, xs = loop.split_inputs(body.inputs)
    varying = loop.body.descendants([*carry, *xs, *noise])
    results = dict(zip(equation.outvars, [*carry, *body.outputs[len(carry) :]]))
    is_final = {var: index < len(carry) for index, var in enumerate(equation.outvars)}
    builder = Builder()

    def run(function: Any, operands: Sequence[Var], outputs: Sequence[Var], more: Sequence[Var]) -> list[Var]:
        """Defines some of the equation's outputs, and returns the stacked values of `more`."""
        final = [var for var in outputs if is_final[var]]
        stacked = [var for var in outputs if not is_final[var]]
        wanted = [*more, *(results[var] for var in stacked)], [results[var] for var in final]
        made = builder.call(lambda *values: function(loop, values, *wanted), operands, where)
        for var, value in zip([*stacked, *final], made[len(more) :], strict=True):
            builder.alias(var, value, where)
        return made[: len(more)]

    key_outputs = [var for var in equation.outvars if is_key(var.aval)]
    draw_keys = [draw.invars[0] for draw in draws]
    if not loop.needs([*draw_keys, *(results[var] for var in key_outputs)]).isdisjoint(noise):
        reason = "a key inside `scan` depends on an earlier draw"
        raise Refusal(reason, location_of(equation), remedy="Make each step's key with `jax.random.split`.")
    keys = run(_run_keys, equation.invars, key_outputs, draw_keys)
    fixed = list(dict.fromkeys(var for draw in draws for var in draw.invars[1:] if var not in varying))
    invariants = dataclasses.replace(loop.body.computing(fixed), inputs=tuple(consts))
    outside = dict(zip(fixed, builder.call(invariants, equation.invars[: len(consts)], where)))
    outside |= zip(xs, loop.split_inputs(equation.invars)[2])
    stacked_noise = [Var(stacked_type(var.aval, loop.length)) for var in noise]
    outside |= zip(noise, stacked_noise)

    # A link such as `exp` is applied after the loop, where scoring can see it.
    links = {e.outvars[0]: e for draw in draws for e in _links(graph, draw) if e.outvars[0] not in outside}
    computed = list(dict.fromkeys(var for draw in draws for var in draw.invars[1:] if var not in outside))
    outside |= {var: Var(stacked_type(var.aval, loop.length)) for var in computed}
    for draw, key, result in zip(draws, keys, stacked_noise):
        axes = (0, *(0 if var in varying else None for var in draw.invars[1:]))
        params = draw.params | {"in_axes": (axes, *draw.params["in_axes"])}
        operands = [key, *(outside[var] for var in draw.invars[1:])]
        builder.append(draw.replace(invars=operands, outvars=[result], params=params))

    emitted = [links[var].invars[0] if var in links else var for var in computed]
    others = [var for var in equation.outvars if not is_key(var.aval)]
    main = lambda loop, values, *wanted: loop.run(values, *wanted)
    for var, value in zip(computed, run(main, [*equation.invars, *stacked_noise], others, emitted)):
        if var in links:
            (value,) = builder.call(lambda x, link=links[var]: bind(link, [x]), [value], where)
        builder.alias(outside[var], value, where)
    return builder.program(equation.invars, equation.outvars)


def stacked_type(aval: Any, length: int) -> Any:
    spec = aval.sharding.spec
    sharding = aval.sharding.update(spec=spec.update(partitions=(None, *spec.partitions)))
    return aval.update(shape=(length, *aval.shape), sharding=sharding)


def _links(graph: Graph, draw: JaxprEqn) -> list[JaxprEqn]:
    found = (link_of(graph, draw.invars[1 + index], name) for index, name in law_of(draw).links)
    return [link for link in found if link is not None and link.outvars[0] in draw.invars]


def _run_keys(loop: Loop, operands: Sequence[Any], stacked: Sequence[Var], final: Sequence[Var]) -> Any:
    """Runs counters and the like first, so that whatever loop is left carries nothing but keys."""
    values: dict[Var, Any] = dict.fromkeys(loop.body.inputs) | dict(zip(loop.body.inputs, operands))
    consts, carry, xs = loop.split_inputs(loop.body.inputs)
    needed, successors = loop.needs([*stacked, *final]), loop.successors
    counters = [var for var in carry if var in needed and not is_key(var.aval)]
    values |= zip(counters, loop.run(list(values.values()), counters)[0])
    carry = [var for var in carry if var not in counters]
    inputs = (*consts, *carry, *xs, *counters)
    body = dataclasses.replace(loop.body, inputs=inputs, outputs=tuple(successors[var] for var in carry))
    loop = dataclasses.replace(loop, body=body, num_carry=len(carry))
    return loop.run([values[var] for var in inputs], stacked, final)
