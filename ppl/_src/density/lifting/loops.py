"""Takes the draws out of a `scan`, so that they are checked and scored for all steps at once.

The loop becomes three things: a computation of every step's keys, one mapped draw for each draw in the
body, and a loop that scans those draws. Parameters that the loop computes are among its stacks. So such a
draw both feeds the loop and reads it, and the result is a `Circuit` that can be inverted but not run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.model import Model
from ppl._src.density.transforms.links import link_steps
from ppl._src.errors import Refusal
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.loops import Loop, stacked_type
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of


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
    keys = emit_keys(builder, loop, draw_keys, key_results, needed)

    changing = loop.body.descendants(loop.body.inputs[loop.num_consts :])
    parameters = list(dict.fromkeys(var for draw in draws for var in draw.invars[1:]))
    fixed = [var for var in parameters if var not in changing]
    outside = dict(zip(fixed, loop.outside(builder, fixed))) | {var: loop.outer[var] for var in loop.xs}
    computed = [var for var in parameters if var not in outside]
    outside |= {var: Var(stacked_type(var.aval, loop.length)) for var in computed}
    for draw, key in zip(draws, keys):
        axes = (0, *(0 if var in changing else None for var in draw.invars[1:]))
        params = draw.params | {"in_axes": (axes, *draw.params["in_axes"])}
        operands = [key, *(outside[var] for var in draw.invars[1:])]
        builder.append(draw.replace(invars=operands, outvars=[noise[draw.outvars[0]]], params=params))

    # The steps that a link looks into are made after the loop, where it can see them.
    later = {step for draw in draws for step in link_steps(body.graph, draw)}
    steps = tuple(e for e in circuit.equations if e in later and not changing.isdisjoint(e.invars))
    tail = Program((), steps, tuple(computed), {}).pruned()
    made = {var for step in tail.equations for var in step.outvars}
    read = (*(var for step in tail.equations for var in step.invars), *computed)
    leaves = [var for var in dict.fromkeys(read) if var not in made]
    same = [var for var in leaves if var not in changing]
    known = dict(zip(same, loop.outside(builder, same))) | {var: loop.outer[var] for var in loop.xs}
    stacked = [var for var in leaves if var not in known]
    loop, stacks = loop.stacking(stacked)
    loop.emit(builder, {*model.used(scan), *stacks} - key_results, keeps_loop=False)
    values = list(map((known | dict(zip(stacked, stacks))).__getitem__, leaves))
    if tail.equations:
        mapped = [0 if var in changing else None for var in leaves]
        values = builder.call(
            jax.vmap(dataclasses.replace(tail, inputs=tuple(leaves)), mapped), values, where
        )
    for var, value in zip(computed, values):
        builder.alias(outside[var], value, where)
    return Replacement.of(builder)


def emit_keys(
    builder: Builder, loop: Loop, keys: Sequence[Var], results: set[Var], needed: set[Var]
) -> list[Var]:
    """Every step's keys. Other states that they need run first, so that the loop left carries only keys."""
    counters = [var for var in loop.successors if var in needed and not is_key(var.aval)]
    loop, counts = loop.stacking(counters)
    loop.emit(builder, counts, keeps_loop=False)
    loop, stacks = loop.having(scanned=dict(zip(counters, counts))).stacking(keys)
    loop.emit(builder, {*stacks, *results}, keeps_loop=False)
    return stacks
