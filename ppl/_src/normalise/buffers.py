"""An array that a loop fills by its counter is a stack of the values written.

Reads of recent entries become states, and reads of entries not yet written become scanned inputs. A step
that reads the array in any other way, as a token sampler reads its whole past, still carries it; so that
carry follows from the stack, which is the output's prefix.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import masks
from ppl._src.analysis.analysed import Analysed
from ppl._src.analysis.layout import layout_of, moved_operands
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.loops import Carry, Loop
from ppl._src.ir.primitives import NETWORK, READING
from ppl._src.ir.rewriting import Offer
from ppl._src.normalise.arranging import arranged, numbered, offsets, traced_back
from ppl._src.normalise.indexing import RESHAPING, as_read
from ppl._src.normalise.schedule import Schedule, value_of
from ppl._src.normalise.writes import Access, WriteLog

MAX_MASKED_STEPS = 1024  # of a loop that is shown, step by step, to mask the entries that it has yet to write

# Each update's operation, and the old value at which the result is the new one.
_UPDATES: dict[str, tuple[Callable[..., Any], int | None]] = {
    "scatter-add": (lax.add, 0),
    "scatter-sub": (lax.sub, None),
    "scatter-mul": (lax.mul, 1),
}


def _is_write(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return name in _UPDATES or (
        name in ("scatter", "dynamic_update_slice") and bool(moved_operands(equation))
    )


def keeps_values(equation: JaxprEqn) -> bool:
    is_cast = equation.primitive.name in ("copy", "pvary", "convert_element_type")
    return is_cast and equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype


def versions_of(body: Editor, carry: Carry) -> tuple[list[JaxprEqn], dict[Var, int]]:
    """The writes that lead from a state to the next, and how many each variable on the way has had."""
    steps, var = list[JaxprEqn](), carry.following
    while var is not carry.previous:
        step = body.graph.producer.get(var)
        if step is None or not (_is_write(step) or keeps_values(step)):
            return [], {}
        steps.insert(0, step)
        var = step.invars[0]
    counts = np.cumsum([_is_write(step) for step in steps]).tolist()
    versions = {carry.previous: 0, **{step.outvars[0]: count for step, count in zip(steps, counts)}}
    for var in list(versions):
        versions = dict.fromkeys(body.downstream([var], keeps_values), versions[var]) | versions
    return list(filter(_is_write, steps)), versions


def _as_write(body: Editor, write: JaxprEqn, positions: np.ndarray, version: int) -> Access:
    """The value that is stored. That of an update is a variable which has yet to be defined."""
    var = value_of(write)
    while (maker := body.graph.maker(var, RESHAPING, ())) and (layout := layout_of(maker, body.graph)):
        if (
            not np.array_equal(layout.forward([numbered(maker.invars[0])], -1), numbered(var))
            or maker.invars[0].aval.size != var.aval.size
        ):
            break
        var = maker.invars[0]
    return Access(var, positions.reshape(-1, *var.aval.shape), version)


def is_a_flow_in_place(editor: Analysed, scan: JaxprEqn) -> bool:
    """Whether each step overwrites its share of an unknown array, by a network that reads all of it.

    With two or more numbers for each element, that is an autoregressive flow. It is inverted as it stands.
    """
    loop = editor.loop(scan)
    if len(loop.carries) != 1 or editor.used(scan) != {loop.results[0]}:
        return False
    ((first, previous, _),), writes = loop.carries, versions_of(Editor(loop.body), loop.carries[0])[0]
    fed, size = loop.body.descendants([previous]), previous.aval.size
    layers = [e for e in loop.body.equations if e.primitive.name in NETWORK and not fed.isdisjoint(e.invars)]
    return (
        len(writes) == 1
        and writes[0].primitive.name not in _UPDATES
        and value_of(writes[0]).aval.size * loop.length == size
        and editor.varying.intersection(loop.operands) == {first}
        and bool(layers)
        and layers[-1].outvars[0].aval.size >= 2 * size
    )


def stacked(editor: Analysed, scan: JaxprEqn) -> Offer:
    loop = editor.loop(scan)
    if not loop.length or not any(map(_is_write, loop.body.equations)):
        return None
    body, schedule = Editor(loop.body), Schedule(loop, editor.graph)
    for carry in loop.carries:
        writes, versions = versions_of(body, carry)
        if not writes or not all(map(schedule.follows, writes)):
            continue
        readers = (e for var in versions for e in body.readers[var] if e and e.primitive.name in READING)
        reads = [e for e in dict.fromkeys(readers) if e.invars[0] in versions and schedule.follows(e)]
        if not reads and not editor.readers[loop.finals[carry.previous]]:
            continue
        places = schedule.positions([*writes, *reads])
        if loop.length > 1 and all((each == each[0]).all() for each in places[: len(writes)]):
            continue  # it is a state like any other
        accesses = [as_read(body, e, p, versions[e.invars[0]]) for e, p in zip(reads, places[len(writes) :])]
        accesses = [a._replace(positions=schedule.where_read(a.var, a.positions)) for a in accesses]
        given = [_as_write(body, write, p, i) for i, (write, p) in enumerate(zip(writes, places))]
        if replacement := _unbuffered(editor, scan, carry, writes, given, accesses):
            return replacement
    return None


def _unbuffered(
    editor: Analysed,
    scan: JaxprEqn,
    carry: Carry,
    equations: Sequence[JaxprEqn],
    given: Sequence[Access],
    reads: Sequence[Access],
) -> Replacement | None:
    loop, used = editor.loop(scan), editor.used(scan)
    is_update = [equation.primitive.name in _UPDATES for equation in equations]
    writes = [w._replace(var=Var(w.var.aval)) if updates else w for w, updates in zip(given, is_update)]
    log, final = WriteLog(editor, loop, [carry.first], writes), loop.finals[carry.previous]
    if log.is_ambiguous or _mixes_its_input(editor, log, carry, reads):
        return None
    values = {read.var: value for read in reads if (value := log.read(read))}
    if not values and final not in used:
        return None
    for equation, operand, write in zip(equations, given, writes):
        if write.var is not operand.var:
            if (value := _updated(editor, log, carry.first, equation, operand)) is None:
                return None
            values[write.var] = value

    loop, stacks = loop.having(stacks={v: y for v, y in loop.stacks.items() if v in used}).stacking(
        [write.var for write in writes]
    )
    loop, wanted = log.applied(loop, values), (used - {final}).union(stacks)
    _without_unread_entries(editor, log, loop, carry, wanted).emit(log.outer, wanted)
    if final in used:
        turns, columns = log.last_writes(numbered(final), loop.length)
        steps = loop.length - 1 - turns if loop.reverse else turns
        starts, firsts = offsets([write.var for write in writes]), offsets([carry.first, *stacks])[1:]
        which = np.searchsorted(starts, columns, "right") - 1
        numbers = firsts[which] + steps * np.diff(starts)[which] + columns - starts[which]
        numbers = np.where(turns < 0, numbered(final), numbers)
        filled = arranged(log.outer, editor.graph, [carry.first, *stacks], numbers, loop.where)
        log.outer.alias(final, filled, loop.where)
    return Replacement.of(log.outer)


def _mixes_its_input(editor: Analysed, log: WriteLog, carry: Carry, reads: Sequence[Access]) -> bool:
    """Whether the loop sweeps over an unknown array in place, and several steps see one of its first entries.

    Such a loop is undone backwards, with the whole array as its state.
    """
    overwritten = np.flatnonzero(log.overwrites(numbered(carry.first)))
    if not overwritten.size or traced_back(editor.graph, carry.first, overwritten)[0] not in editor.varying:
        return False
    return log.rewrites or any(map(log.reads_ahead, reads))


def _updated(editor: Analysed, log: WriteLog, initial: Var, update: JaxprEqn, operand: Access) -> Var | None:
    """The value that an update such as `.add` stores."""
    combine, neutral = _UPDATES[update.primitive.name]
    positions = operand.positions
    turns = np.arange(len(positions)).reshape(-1, *[1] * (positions.ndim - 1))
    if (log.last_writes(positions, turns, operand.version)[0] < 0).all():
        source, numbers = traced_back(editor.graph, initial, positions[positions >= 0])
        if editor.graph.is_static(source) and (editor.graph.static(source).ravel()[numbers] == neutral).all():
            return operand.var
    old = log.read(operand._replace(var=Var(operand.var.aval)))
    return old and log.inner.call(combine, [old, operand.var], update.source_info)[0]


def _without_unread_entries(
    editor: Analysed, log: WriteLog, loop: Loop, carry: Carry, wanted: set[Var]
) -> Loop:
    """A buffer that is still carried starts with zeros where no step reads an entry before it is written.

    So a flow may overwrite its own input, if constant masks hide the entries that are yet to come.
    """
    finals = [c.following for c in loop.carries if loop.finals[c.previous] in wanted]
    results = [*(inner for outer, inner in loop.stacks.items() if outer in wanted), *finals]
    needed, numbers = loop.needs(results), numbered(carry.first)
    results += [
        c.following for c in loop.carries if c.previous in needed and c.previous is not carry.previous
    ]
    is_overwritten = log.overwrites(numbers)
    if carry.previous not in needed or not is_overwritten.any() or loop.length > MAX_MASKED_STEPS:
        return loop
    if traced_back(editor.graph, carry.first, numbers[is_overwritten])[0] not in editor.varying:
        return loop
    schedule = Schedule(loop, editor.graph)
    for turn in range(loop.length):
        known = masks.tidy(~is_overwritten | (log.last_writes(numbers, turn)[0] >= 0))
        if not schedule.ignores(turn, carry.previous, known, results):
            return loop
    first = log.from_initial(np.where(is_overwritten, -1, numbers))
    return loop.having(
        carries=[c._replace(first=first) if c.previous is carry.previous else c for c in loop.carries]
    )
