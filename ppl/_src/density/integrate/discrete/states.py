"""A hidden Markov chain: a loop whose carry has few values, and is moved by hidden labels.

The carry at every step becomes one more array of labels, which the loop scans over. That cuts each step
loose from the last, and `markov` ties them together again.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.intervals import REALS, Interval, hull, point
from ppl._src.analysis.ranges import Ranges, output_intervals
from ppl._src.density.label import MAX_CHAIN_STATES, MAX_STATES, Label, MarkovChain, State, count_of
from ppl._src.density.model import Model
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop, stacked_type

_SAME_NUMBER = ("copy", "convert_element_type", "pvary", "stop_gradient")


def _spans(loop: Loop, operands: Sequence[Interval], moved: Collection[Var]) -> dict[Var, Interval]:
    """For each carry that has one, a short range of integers that holds it at every step.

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
        for turn in range(1, MAX_CHAIN_STATES + 1):
            after = following(spans)
            wider = {var: hull(span, after[var]) for var, span in spans.items()}
            growing = {var for var, span in wider.items() if span != spans[var] or not is_few(span)}
            spans = wider
            # A count has room enough once every step has had its turn.
            is_counted = turn >= loop.length and math.prod(map(count_of, spans.values())) <= MAX_CHAIN_STATES
            if not growing or is_counted:
                return spans
            if not all(map(is_few, spans.values())):
                growing = {var for var, span in spans.items() if not is_few(span)}
                break
        spans = {var: hull(*starts[var]) if starts[var] else point(0) for var in spans if var not in growing}
    return spans


def cut_loose(
    model: Model, scan: JaxprEqn, labelled: Collection[Var], labels: Sequence[Label], ranges: Ranges
) -> tuple[Replacement, MarkovChain] | None:
    """Cuts a loop's discrete state loose as a Markov chain.

    `labelled` are the variables computed from the labels. The replacement pins what the chain needs to know.
    """
    loop, builder = model.loop(scan), Builder()
    outer, successors, finals = loop.outer, loop.successors, loop.finals
    sources = {var for var in loop.xs if outer[var] in labelled}
    moved = {var for var in successors if not sources.isdisjoint(loop.needs([successors[var]]))}
    spans = _spans(loop, [ranges[var] for var in scan.invars], moved) if moved else {}
    if not spans or len({var.aval.shape for var in spans}) > 1:
        return None

    stacked = lambda var: Var(stacked_type(var.aval.update(weak_type=False), loop.length))
    befores = {var: stacked(var) for var in spans}
    cut, afters = loop.having(scanned=befores).stacking([successors[var] for var in spans])
    cut.emit(builder, afters, keeps_loop=False)
    by_var, states = {label.var: label for label in labels}, []
    for (var, span), computed in zip(spans.items(), afters):
        source = outer.get(Graph(loop.body).origin(successors[var], _SAME_NUMBER))
        drawn = by_var.pop(model.graph.origin(source, _SAME_NUMBER), None) if source else None
        is_drawn = drawn is not None and drawn.span == span and drawn.var.aval.shape == computed.aval.shape
        after = drawn if drawn and is_drawn else Label(stacked(var), span, scan)
        start = Label(Var(var.aval.update(weak_type=False)), span, scan)
        states.append(
            State(Label(befores[var], span, scan), after, start, None if is_drawn else computed, outer[var])
        )
        (last,) = builder.call(lambda each: each[0 if loop.reverse else -1], [after.var], loop.where)
        builder.alias(finals[var], last, loop.where)
    # What else the step computes reads the new state, and not all that went into it.
    assumed = {successors[var]: state.after.var for var, state in zip(spans, states) if state.computed}
    rest = loop.having(
        scanned=befores | {v: label for v, label in assumed.items() if v not in loop.body.inputs}
    )
    rest.emit(builder, rest.results, keeps_loop=False)
    needed = [var for state in states for var in (state.computed or state.after.var, state.first)]
    inputs = [*befores.values(), *(state.after.var for state in states if state.computed)]
    return Replacement.of(builder, inputs, needed), MarkovChain(states, loop.reverse)
