"""The sequential direction of an autoregressive flow: a loop that runs a masked network on its own state.

Either each step writes elements that the network does not yet read, or each recomputes them all and the loop
is as long as the masks' order. The result y then satisfies y = g(z, h(y)), with the network run once, on y
itself. So the inverse has no loop, and its Jacobian is triangular with g's diagonal. Traced masks are checked
at run time, and give NaN if they break the order.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import layout_of
from ppl._src.analysis.masks import ALL, NONE, compressed
from ppl._src.analysis.precedence import Patterns, latest
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.rules.moves import carried
from ppl._src.inversion.solvers.masking import (
    MIXING,
    Masks,
    event_shape,
    in_order,
    is_a_transformer,
)
from ppl._src.inversion.solvers.parts import Given, Outcome, Part, TracedFunction, with_statics
from ppl._src.inversion.solvers.regions import is_elementwise
from ppl._src.inversion.terms import any_of
from ppl._src.ir.editor import Editor
from ppl._src.ir.flatten import Builder
from ppl._src.ir.loops import Carry, Loop
from ppl._src.ir.primitives import NETWORK
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import History, Offer, Phase, Rewrite, sweep
from ppl._src.normalise.arranging import arranged, numbered, numbers_in, taking
from ppl._src.normalise.buffers import versions_of
from ppl._src.normalise.schedule import Schedule, value_of


class _Plan(NamedTuple):
    """`program` maps the loop's operands and its last state to what the steps write, all at once."""

    program: Program
    state: Any  # that last state
    given: Given
    holds: Callable[[Derivation, Patterns], Any]  # whether the masks keep the order


def _as_slices(editor: Editor, gather: JaxprEqn) -> Offer:
    """Reading each step's element of an array is a slice or a transposition, which XLA would not see."""
    layout, array, builder = layout_of(gather, editor.graph), gather.invars[0], Builder()
    if layout is None or ((numbers := layout.forward([numbered(array)], -1)) < 0).any():
        return None
    return editor.define(
        builder, {gather.outvars[0]: arranged(builder, editor.graph, [array], numbers, gather.source_info)}
    )


def _traced(derivation: Derivation, loop: Loop, carry: Carry, function: Callable[..., Any]) -> Program:
    program = TracedFunction.of(function, *(var.aval for var in (*loop.operands, carry.previous))).program
    editor = Editor(with_statics(derivation, program, [*loop.operands, None]))
    sweep(editor, Phase("", [Rewrite(["gather"], _as_slices)], revisits=False), History())
    return editor.program


def _recomputing(derivation: Derivation, loop: Loop, carry: Carry) -> _Plan | None:
    last = derivation.cells[loop.finals[carry.previous]]
    if last.given is not ALL or not loop.needs([carry.following]).isdisjoint(loop.xs):
        return None
    step = dataclasses.replace(loop.body.computing([carry.following]), inputs=(*loop.consts, carry.previous))
    program = _traced(derivation, loop, carry, lambda *xs: step(*xs[: loop.num_consts], xs[-1]))
    state, (result,) = program.inputs[-1], program.outputs

    def holds(inner: Derivation, patterns: Patterns) -> Any:
        shape = event_shape(inner, program.equations, state)
        advance = lambda levels: latest(program.equations, inner.graph, {state: levels}, patterns)[result]
        levels = in_order(advance, shape)
        return levels.any() & (levels.max() <= loop.length)

    return _Plan(program, last.value, Given.of(last), holds)


def _writing(derivation: Derivation, loop: Loop, carry: Carry, write: JaxprEqn, end: Var) -> _Plan | None:
    """`end` is the result of the loop that is given: its last state, or the stack of what it wrote."""
    schedule, written, cell = Schedule(loop, derivation.graph), value_of(write), derivation.cells[end]
    if write.primitive.name not in ("scatter", "dynamic_update_slice") or not schedule.follows(write):
        return None
    backwards = slice(None, None, -1 if loop.reverse else 1)
    if end not in (known := derivation.mode.traced):  # finding them costs a compilation
        known[end] = schedule.positions([write])[0][backwards].reshape(loop.length, *written.aval.shape)
    places = known[end]
    if not np.array_equal(np.sort(places, None), numbered(carry.first).ravel()):
        return None
    sources = np.argsort(places, None).reshape(carry.first.aval.shape)
    turns = np.arange(loop.length, dtype=np.int32)[backwards].reshape(-1, *[1] * written.aval.ndim)
    times = compressed(np.broadcast_to(turns, places.shape).ravel()[sources])
    if end in loop.stacks:
        stacked = loop.stacks[end]
        in_stack = numbers_in(Editor(loop.body).graph, written, stacked).ravel()
        if not np.array_equal(in_stack, numbered(stacked).ravel()):
            return None
        state = taking(end, sources)(cell.value)
        given = carried(cell, lambda array: array.reshape(places.shape))
    else:
        state, given = cell.value, carried(cell, taking(end, places))

    # The network reads the last state, and the rest of the step reads the first.
    fed = loop.body.descendants([carry.previous])
    layers = [e for e in loop.body.equations if e.primitive.name in MIXING and not fed.isdisjoint(e.invars)]
    hidden = [layer.outvars[0] for layer in layers]
    inputs = (*loop.consts, carry.previous, *loop.xs)
    rest = [equation for equation in loop.body.equations if equation not in layers]
    network = dataclasses.replace(loop.body.computing(hidden), inputs=inputs)
    stage = Program((*inputs, *hidden), tuple(rest), (written,), loop.body.constants).pruned()

    def at_once(*arrays: Any) -> Any:
        consts, _, xs = loop.split_inputs(arrays[:-1])
        first = arrays[loop.body.inputs.index(carry.previous)]
        step = lambda xs: stage(*consts, first, *xs, *network(*consts, arrays[-1], *xs))
        return jax.vmap(step, axis_size=loop.length)(xs)

    program = _traced(derivation, loop, carry, at_once)
    first, (result,) = program.inputs[loop.body.inputs.index(carry.previous)], program.outputs

    def holds(inner: Derivation, patterns: Patterns) -> Any:
        def read(var: Var, numbers: np.ndarray) -> Any:
            return latest(program.equations, inner.graph, {var: numbers}, patterns).get(result, np.int32(0))

        # Through the network a step may read only what is written, and directly only what is not.
        is_past = read(program.inputs[-1], times + 1) <= turns
        return is_past.all() & (read(first, loop.length - times) <= loop.length - turns).all()

    return _Plan(program, state, Given(*given), holds)


def _plan(derivation: Derivation, loop: Loop, end: Var) -> _Plan | None:
    body, wanted = Editor(loop.body), loop.body.outputs[list(loop.results).index(end)]
    carries = [carry for carry in loop.carries if carry.previous in loop.needs([wanted])]
    if len(carries) != 1 or (end not in loop.stacks and wanted is not carries[0].following):
        return None
    (carry,), fed = carries, loop.body.descendants([carries[0].previous])
    if not any(e.primitive.name in NETWORK and not fed.isdisjoint(e.invars) for e in loop.body.equations):
        return None
    writes, _ = versions_of(body, carry)
    if len(writes) == 1:
        return _writing(derivation, loop, carry, writes[0], end)
    is_driven = not all(derivation.cells[var].top() for var in loop.operands[: loop.num_consts])
    return _recomputing(derivation, loop, carry) if is_driven and end not in loop.stacks else None


def _from_sources(derivation: Derivation, scan: JaxprEqn, program: Program) -> tuple[Program, list[Var]]:
    """The program on the one array that its unknown operands come from, if there is one, and its inputs.

    A loop in normal form may take an array whole, and also a function of it a row at a time.
    """
    open_among = lambda variables: {var for var in variables if not derivation.cells[var].top()}
    unknown, steps = open_among(scan.invars), list[JaxprEqn]()
    for step in sorted(derivation.unknown_ancestry(scan.invars), key=derivation.position.__getitem__)[::-1]:
        is_plain = is_elementwise(step) or derivation.layout(step)
        if is_plain and len(unknown) > 1 and step.outvars[0] in unknown:
            unknown = (unknown - {step.outvars[0]}) | open_among(step.invars)
            steps.insert(0, step)
    steps = steps if len(unknown) == 1 and derivation.cells[unknown.pop()].known is NONE else []
    made = {step.outvars[0] for step in steps}
    sources = tuple(dict.fromkeys(var for step in (*steps, scan) for var in step.invars if var not in made))
    moves = Program(sources, tuple(steps), tuple(scan.invars), {})
    joined = lambda *arrays: program(*moves(*arrays[:-1]), arrays[-1])
    traced = TracedFunction.of(joined, *(var.aval for var in (*sources, program.inputs[-1]))).program
    return with_statics(derivation, traced, [*sources, None]), list(sources)


def _keeps_order(derivation: Derivation, scan: JaxprEqn, plan: _Plan, reads_masks: bool) -> Any:
    """A flag, which is traced if it rests on traced masks. Those are left unread unless `reads_masks`."""
    program, cells = plan.program, [derivation.cells[var] for var in scan.invars]
    inner = Part.of(derivation, program, [*scan.invars, None]).derivation()
    fixed = {var: cell.value for var, cell in zip(program.inputs, cells) if cell.top()}
    direct = program.descendants(var for var in program.inputs[:-1] if var not in fixed)
    fed = program.descendants(program.inputs[-1:])
    if any(e.primitive.name in NETWORK and not direct.isdisjoint(e.invars) for e in program.equations):
        return False
    network = [equation for equation in program.equations if not fed.isdisjoint(equation.invars)]
    of_fixed = dataclasses.replace(program, inputs=tuple(fixed))
    value_at = lambda var: of_fixed.computing([var])(*fixed.values())[0]
    known = Masks(inner, value_at, is_a_transformer(network, direct, np.size(plan.state)), direct | fed)
    if plan.holds(inner, known.sure):
        return True
    is_possible = reads_masks and bool(plan.holds(inner, known.hopeful))
    holds = is_possible and plan.holds(inner, functools.cache(known.actual))
    return holds if isinstance(holds, jax.Array) else bool(holds)


def solve(derivation: Derivation, equation: JaxprEqn, reads_masks: bool = True) -> bool:
    ends = [var for var in equation.outvars if derivation.uses.count[var]]
    if equation.primitive.name != "scan" or len(ends) != 1 or not derivation.unconsumed(equation):
        return False
    (end,), cells = ends, derivation.cells
    y = cells[end]
    if y.given is not ALL or not y.aval.size or derivation.may_be_discrete(equation.invars):
        return False
    if not all(cells[var].known is NONE or cells[var].top() for var in equation.invars):
        return False
    plan = _plan(derivation, Loop.of(equation), end)
    if plan is None or (holds := _keeps_order(derivation, equation, plan, reads_masks)) is False:
        return False
    program, sources = _from_sources(derivation, equation, plan.program)
    values = [*(cells[var].value if cells[var].top() else None for var in sources), plan.state]
    outcome, exact = Outcome(), derivation.exact(sources)
    part = Part.of(derivation, program, [*sources, None], repairs=False)
    found, _ = part.solve(values, [plan.given], [(ALL, False)], outcome, exact and [*exact, plan.state])
    if outcome.refusal:
        return False
    proviso = "" if holds is True else ", if traced masks keep the order"
    wording = Wording(
        f"every step at once: the Jacobian is triangular{proviso}", "the diagonal's", outcome.steps
    )
    for var, mask, given in zip(sources, outcome.recovered, found):
        if given is not None:
            value, terms, outside = given if holds is True else given.unless(~holds)
            outside = any_of([outside, derivation.stand_ins(sources)])
            derivation.recover(equation, var, mask, value, terms, outside, wording)
            if not outcome.is_total or derivation.is_read_forward(end):
                derivation.unguarded.append(var)
    derivation.settle(end, ALL, y.value, y.outside)
    return True


def solve_by_constant_masks(derivation: Derivation, equation: JaxprEqn) -> bool:
    """With no check to fail, this beats the scan solver, where that could do it step by step."""
    return solve(derivation, equation, reads_masks=False)
