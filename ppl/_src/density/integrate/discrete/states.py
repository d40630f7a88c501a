"""A hidden Markov chain: a loop whose carry has few values, and is moved by hidden labels.

The carry at every step becomes one more array of labels, which the loop scans over. That cuts each step
loose from the last, and `markov` ties them together again.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.analysis.flags import root_flag
from ppl._src.analysis.intervals import REALS, Interval, hull, point, product, total
from ppl._src.analysis.ranges import Ranges, fitted, output_intervals
from ppl._src.density.label import MAX_CHAIN_STATES, MAX_STATES, Label, MarkovChain, State, count_of
from ppl._src.density.model import Model
from ppl._src.ir.compat import vary_like
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop, stacked_type
from ppl._src.ir.program import Program
from ppl._src.normalise.accumulators import increment_of

_SAME_NUMBER = ("copy", "convert_element_type", "pvary", "stop_gradient")
_TRIED = 32
_MAX_STRIDES = 16  # values that a step may add to a counter


def _spans(
    loop: Loop, operands: Sequence[Interval], moved: Collection[Var], counted: Mapping[Var, Interval]
) -> dict[Var, Interval]:
    """For each carry that has one, a short range of integers that holds it at every step.

    A first value that is not known to lie among them is checked at run time.
    """
    given, carry = dict(zip(loop.body.inputs, operands)), list(loop.successors)
    is_few = lambda span: count_of(span) <= MAX_STATES

    @functools.cache
    def after_one(*spans: tuple[Var, Interval]) -> list[Interval]:
        now = given | dict.fromkeys(carry, REALS) | dict(counted) | dict(spans)
        return output_intervals(loop.body, list(now.values()))

    def following(spans: dict[Var, Interval]) -> dict[Var, Interval]:
        """A few values are tried one by one, which sees that `n - (n > 0)` is never negative."""
        is_few = math.prod(map(count_of, spans.values())) <= _TRIED
        each = (
            [point(n) for n in range(int(x.low), int(x.high) + 1)] if is_few else [x] for x in spans.values()
        )
        found = (after_one(*zip(spans, values)) for values in itertools.product(*each))
        return dict(zip(carry, map(hull, *found)))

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


def _trap(loop: Loop, operands: Sequence[Interval], var: Var, span: Interval) -> int | None:
    given = dict(zip(loop.body.inputs, operands)) | dict.fromkeys(loop.successors, REALS)
    step = loop.body.computing([loop.successors[var]])
    stays = lambda value: output_intervals(step, list((given | {var: value}).values()))[0] == value
    return next((place for place in (0, 1) if count_of(span) == 2 and stays(point(span.low + place))), None)


class _Counter(NamedTuple):
    """Carries that count one thing, which `program` gives at each step. Those marked count its absence."""

    program: Program
    step: Interval
    span: Interval
    carries: dict[Var, bool]


def _counters(loop: Loop, operands: Sequence[Interval], moved: Collection[Var]) -> list[_Counter]:
    """The carries to which each step adds one of a few integers."""
    found, given = (
        dict[Var, _Counter](),
        dict(zip(loop.body.inputs, operands)) | dict.fromkeys(loop.successors, REALS),
    )
    for var in (var for var in loop.successors if var in moved):
        name, program = increment_of(loop.body, var, loop.successors[var]) or (None, None)
        if program is None or name != "add":
            continue
        body = Analysed(program)
        for inner, interval in given.items():
            body.ranges.narrow(inner, fitted(interval, inner.aval))
        if count_of(step := body.ranges[program.outputs[0]]) <= _MAX_STRIDES:
            flag, is_plain = root_flag(body, program.outputs[0])
            span = product(hull(step, point(0)), Interval(0, loop.length, True))
            own = _Counter(program.computing([flag]), body.ranges[flag], span, {})
            found.setdefault(flag, own).carries[var] = not is_plain
    return list(found.values())


def _states(
    loop: Loop, operands: Sequence[Interval], moved: Collection[Var]
) -> tuple[dict[Var, Interval], list[_Counter]]:
    """The carries that have few values, and the counters if there is room for them."""
    counters, given = _counters(loop, operands, moved), dict(zip(loop.body.inputs, operands))
    counted = {var: total(given[var], counter.span) for counter in counters for var in counter.carries}
    spans = _spans(loop, operands, [var for var in moved if var not in counted], counted)
    terms = math.prod(count_of(span) ** 2 for span in spans.values()) * math.prod(
        count_of(c.span) * count_of(c.step) for c in counters
    )
    return spans, counters if terms <= MAX_STATES else []


def cut_loose(
    model: Model, scan: JaxprEqn, labelled: Collection[Var], labels: Sequence[Label], ranges: Ranges
) -> tuple[Replacement, MarkovChain] | None:
    """Cuts a loop's discrete state loose as a Markov chain.

    `labelled` are the variables computed from the labels. The replacement pins what the chain needs to know.
    """
    loop, builder = model.loop(scan), Builder()
    outer, successors, finals, where = loop.outer, loop.successors, loop.finals, loop.where
    sources = {var for var in loop.xs if outer[var] in labelled}
    moved = {var for var in successors if not sources.isdisjoint(loop.needs([successors[var]]))}
    spans, counters = _states(loop, [ranges[var] for var in scan.invars], moved) if moved else ({}, [])
    if (
        len({var.aval.shape for var in (*spans, *(var for counter in counters for var in counter.carries))})
        != 1
    ):
        return None
    stacked = lambda aval: Var(stacked_type(aval.update(weak_type=False), loop.length))
    befores, afters, states = {var: stacked(var.aval) for var in spans}, dict[Var, Var](), list[State]()
    inputs, by_var, counts = list(befores.values()), {label.var: label for label in labels}, []
    for counter in counters:
        aval = next(iter(counter.carries)).aval.update(dtype=jnp.dtype(jnp.int32), weak_type=False)
        counts.append((stacked(aval), stacked(aval), Var(aval)))
        inputs += counts[-1][:2]
        for var, is_absence in counter.carries.items():
            values = functools.partial(_counted, is_absence, loop.reverse)
            befores[var], afters[var] = builder.call(values, [outer[var], *counts[-1][:2]], where)

    def at_each_step(program: Program) -> Var:
        body = dataclasses.replace(
            program,
            outputs=loop.body.outputs,
            equations=tuple(dict.fromkeys([*loop.body.equations, *program.equations])),
            constants=loop.body.constants | program.constants,
        )
        cut, stacks = loop.with_body(body).having(scanned=befores).stacking(program.outputs)
        cut.emit(builder, stacks, keeps_loop=False)
        return stacks[0]

    for var, span in spans.items():
        source = outer.get(Graph(loop.body).origin(successors[var], _SAME_NUMBER))
        drawn = by_var.pop(model.graph.origin(source, _SAME_NUMBER), None) if source else None
        is_drawn = (
            drawn is not None and drawn.span == span and drawn.var.aval.shape == befores[var].aval.shape
        )
        after = drawn if drawn and is_drawn else Label(stacked(var.aval), span, scan)
        computed = None if is_drawn else at_each_step(loop.body.computing([successors[var]]))
        states.append(
            State(
                Label(befores[var], span, scan),
                after,
                Label(Var(var.aval.update(weak_type=False)), span, scan),
                computed,
                outer[var],
                trap=_trap(loop, [ranges[v] for v in scan.invars], var, span),
            )
        )
        afters[var] = builder.call(lambda x, dtype=var.aval.dtype: x.astype(dtype), [after.var], where)[0]
        inputs += [] if is_drawn else [after.var]
    for counter, (before, added, start) in zip(counters, counts):
        (zero,) = builder.call(
            lambda aval=start.aval: vary_like(jnp.zeros(aval.shape, aval.dtype), aval), [], where
        )
        own = (
            Label(before, counter.span, scan),
            Label(added, counter.step, scan),
            Label(start, counter.span, scan),
        )
        states.append(State(*own, at_each_step(counter.program), zero, True))
    for var, after in afters.items():
        builder.alias(
            finals[var], builder.call(lambda each: each[0 if loop.reverse else -1], [after], where)[0], where
        )
    # What else the step computes reads the new state, and not all that went into it.
    assumed = {
        successors[var]: after for var, after in afters.items() if successors[var] not in loop.body.inputs
    }
    rest = loop.having(scanned=befores | assumed)
    rest.emit(builder, rest.results, keeps_loop=False)
    needed = [var for state in states for var in (state.computed or state.after.var, state.first)]
    return Replacement.of(builder, inputs, needed), MarkovChain(states, loop.reverse)


def _counted(is_absence: bool, reverse: bool, first: Any, count: Any, added: Any) -> tuple[Any, Any]:
    """A carry before each step and after it."""
    if is_absence:
        turns = lax.broadcasted_iota(count.dtype, count.shape, 0)
        count, added = (turns[::-1] if reverse else turns) - count, 1 - added
    return first + count.astype(first.dtype), first + (count + added).astype(first.dtype)
