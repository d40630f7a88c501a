"""A hidden Markov chain: a loop whose carry has few values, and is moved by hidden labels.

The carry at every step becomes one more array of labels, which the loop scans over. That cuts each step
loose from the last, and `markov` ties them together again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import REALS, Interval, hull, point
from ppl._src.analysis.ranges import Ranges, output_intervals
from ppl._src.density.label import MAX_STATES, Label, count_of
from ppl._src.density.lifting.loops import stacked_type
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop
from ppl._src.ir.program import Program
from ppl._src.laws.derived import redefined

_SAME_NUMBER = ("copy", "convert_element_type", "pvary", "stop_gradient")
_MAX_WIDENINGS = 20


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """One carry: before each step, after it (`computed`), and at the start (`first`).

    `computed` is None where `after` is simply the label that the step draws.
    """

    before: Label
    after: Label
    start: Label
    computed: Var | None
    first: Var


@dataclasses.dataclass(frozen=True, eq=False)
class MarkovChain:
    states: Sequence[State]
    reverse: bool

    @property
    def labels(self) -> list[Label]:
        return [label for state in self.states for label in (state.before, state.after, state.start)]


def _spans(loop: Loop, operands: Sequence[Interval], moved: Collection[Var]) -> dict[Var, Interval]:
    """Few whole numbers that hold at every step, for those carries that have them.

    A first value that is not known to lie among them is checked at run time.
    """
    given, carry = dict(zip(loop.body.inputs, operands)), list(loop.successors)
    is_few = lambda span: count_of(span) <= MAX_STATES

    def following(spans: dict[Var, Interval]) -> dict[Var, Interval]:
        now = given | dict.fromkeys(carry, REALS) | spans
        return dict(zip(carry, output_intervals(loop.body, list(now.values()))))

    free = following({})
    starts = {
        var: [span for span in (given[var], free[var]) if is_few(span)] for var in carry if var in moved
    }
    spans = {var: hull(*found) if found else point(0) for var, found in starts.items()}
    while spans:
        for _ in range(_MAX_WIDENINGS):
            after = following(spans)
            wider = {var: hull(span, after[var]) for var, span in spans.items()}
            growing = {var for var, span in wider.items() if span != spans[var] or not is_few(span)}
            spans = wider
            if not growing:
                return spans
            if not all(map(is_few, spans.values())):
                growing = {var for var, span in spans.items() if not is_few(span)}
                break
        spans = {var: hull(*starts[var]) if starts[var] else point(0) for var in spans if var not in growing}
    return spans


def cut_loose(
    program: Program, scan: JaxprEqn, labelled: Collection[Var], labels: Sequence[Label], ranges: Ranges
) -> tuple[Program, MarkovChain] | None:
    """`labelled` are computed from the labels. What the chain needs is added to the program's outputs."""
    loop, graph = Loop.of(scan, program.constants), Graph(program)
    outer = dict(zip(loop.body.inputs, scan.invars))
    consts, carry, xs = loop.split_inputs(loop.body.inputs)
    sources = {var for var in xs if outer[var] in labelled}
    moved = {var for var in carry if not sources.isdisjoint(loop.needs([loop.successors[var]]))}
    spans = _spans(loop, [ranges[var] for var in scan.invars], moved) if moved else {}
    if not spans or len({var.aval.shape for var in spans}) > 1:
        return None
    others, successors = [var for var in carry if var not in spans], loop.successors
    ys = loop.split_outputs(loop.body.outputs)[1]
    inputs, outputs = (*consts, *others, *xs, *spans), (*(successors[var] for var in others), *ys)
    cut = dataclasses.replace(loop, body=dataclasses.replace(loop.body, inputs=inputs, outputs=outputs))
    cut = dataclasses.replace(cut, num_carry=len(others))
    stacked = lambda var: Var(stacked_type(var.aval.update(weak_type=False), loop.length))
    befores = {var: stacked(var) for var in spans}

    def run(*operands: Any) -> list[Any]:
        each, last = cut.run(operands, [*ys, *(successors[var] for var in spans)], others)
        afters = each[len(ys) :]
        final = dict(zip(others, last)) | {var: a[0 if loop.reverse else -1] for var, a in zip(spans, afters)}
        return [*(final[var] for var in carry), *each]

    builder = Builder()
    made = builder.call(run, [(befores | outer | befores)[var] for var in inputs], scan.source_info)
    by_var, states = {label.var: label for label in labels}, []
    for (var, span), computed in zip(spans.items(), made[len(scan.outvars) :]):
        source = outer.get(Graph(loop.body).origin(successors[var], _SAME_NUMBER))
        drawn = by_var.pop(graph.origin(source, _SAME_NUMBER), None) if source else None
        is_drawn = drawn is not None and drawn.span == span and drawn.var.aval.shape == computed.aval.shape
        after = drawn if drawn and is_drawn else Label(stacked(var), span, scan)
        start = Label(Var(var.aval.update(weak_type=False)), span, scan)
        states.append(
            State(Label(befores[var], span, scan), after, start, None if is_drawn else computed, outer[var])
        )
    needed = [var for state in states for var in (state.computed or state.after.var, state.first)]
    program = dataclasses.replace(program, outputs=(*program.outputs, *needed))
    return redefined(program, builder, dict(zip(scan.outvars, made)), scan.source_info), MarkovChain(
        states, loop.reverse
    )
