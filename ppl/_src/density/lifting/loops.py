"""Takes the draws out of a `scan`, so that they are checked and scored for all steps at once.

The loop becomes three things: a computation of every step's keys, one mapped draw for each draw in the
body, and a loop that scans those draws. Parameters that the loop computes are among its stacks. So such a
draw both feeds the loop and reads it, and the result is a `Circuit` that can be inverted but not run.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from ppl._src.density.draws import link_of
from ppl._src.density.model import Model
from ppl._src.errors import Refusal
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop, stacked_type
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program, bind
from ppl._src.ir.source import location_of
from ppl._src.laws.law import law_of


def lifted(model: Model, scan: JaxprEqn, body: Model) -> Replacement:
    """`body` is the loop's, with its own draws at the top level."""
    circuit, builder, where = body.circuit, Builder(), scan.source_info
    draws = [e for e in circuit.equations if e.primitive is draw_p and e.invars[0] in body.varying]
    loop = model.loop(scan)
    noise = {draw.outvars[0]: Var(stacked_type(draw.outvars[0].aval, loop.length)) for draw in draws}
    rest = tuple(equation for equation in circuit.equations if noise.keys().isdisjoint(equation.outvars))
    loop = loop.with_body(Program(circuit.inputs, rest, circuit.outputs, circuit.constants)).having(
        scanned=noise
    )

    key_results = {var for var in model.used(scan) if is_key(var.aval)}
    inner = loop.stacks | {outer: previous for previous, outer in loop.finals.items()}
    draw_keys = [draw.invars[0] for draw in draws]
    if not (needed := loop.needs([*draw_keys, *map(inner.get, key_results)])).isdisjoint(noise):
        reason = "a key inside `scan` depends on an earlier draw"
        raise Refusal(reason, location_of(scan), remedy="Make each step's key with `jax.random.split`.")
    keys = _emit_keys(builder, loop, draw_keys, key_results, needed)

    changing = loop.body.descendants(loop.body.inputs[loop.num_consts :])
    parameters = list(dict.fromkeys(var for draw in draws for var in draw.invars[1:]))
    fixed = [var for var in parameters if var not in changing]
    outside = dict(zip(fixed, loop.outside(builder, fixed))) | {var: loop.outer[var] for var in loop.xs}
    # A link such as `exp` is applied after the loop, where scoring can see it.
    links = {link.outvars[0]: link for draw in draws for link in _links(body.graph, draw)}
    computed = [var for var in parameters if var not in outside]
    outside |= {var: Var(stacked_type(var.aval, loop.length)) for var in computed}
    for draw, key in zip(draws, keys):
        axes = (0, *(0 if var in changing else None for var in draw.invars[1:]))
        params = draw.params | {"in_axes": (axes, *draw.params["in_axes"])}
        operands = [key, *(outside[var] for var in draw.invars[1:])]
        builder.append(draw.replace(invars=operands, outvars=[noise[draw.outvars[0]]], params=params))

    loop, stacks = loop.stacking([links[var].invars[0] if var in links else var for var in computed])
    loop.emit(builder, {*model.used(scan), *stacks} - key_results, keeps_loop=False)
    for var, value in zip(computed, stacks):
        if var in links:
            (value,) = builder.call(lambda x, link=links[var]: bind(link, [x]), [value], where)
        builder.alias(outside[var], value, where)
    return Replacement.of(builder)


def _links(graph: Graph, draw: JaxprEqn) -> list[JaxprEqn]:
    found = (link_of(graph, draw.invars[1 + index], name) for index, name in law_of(draw).links)
    return [link for link in found if link is not None and link.outvars[0] in draw.invars]


def _emit_keys(
    builder: Builder, loop: Loop, keys: Sequence[Var], results: set[Var], needed: set[Var]
) -> list[Var]:
    """Every step's keys. Other states that they need run first, so that the loop left carries only keys."""
    counters = [var for var in loop.successors if var in needed and not is_key(var.aval)]
    loop, counts = loop.stacking(counters)
    loop.emit(builder, counts, keeps_loop=False)
    loop, stacks = loop.having(scanned=dict(zip(counters, counts))).stacking(keys)
    loop.emit(builder, {*stacks, *results}, keeps_loop=False)
    return stacks
