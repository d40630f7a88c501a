"""What a loop indexes by its counter is a scanned input, and one that lags another is a state."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import READING, is_key
from ppl._src.ir.rewriting import Offer
from ppl._src.normalise.arranging import arranged, numbered, numbers_in, offsets, traced_back
from ppl._src.normalise.schedule import Schedule
from ppl._src.normalise.writes import Access, WriteLog

RESHAPING = ("squeeze", "reshape", "broadcast_in_dim")
_RESHAPED = (*RESHAPING, "copy", "transpose", "rev")


def as_read(body: Editor, read: JaxprEqn, positions: np.ndarray, version: int = 0) -> Access:
    """The value that is read, without the axes of length one that indexing drops straight away."""
    (var,) = read.outvars
    if squeeze := body.only_reader(var, "squeeze"):
        (var,) = squeeze.outvars
    return Access(var, positions.reshape(-1, *var.aval.shape), version)


def scanned(editor: Analysed, scan: JaxprEqn) -> Offer:
    """`noise[t]`, for an array that is the same at every step."""
    loop = editor.loop(scan)
    if not loop.length or not (reads := [e for e in loop.body.equations if e.primitive.name in READING]):
        return None
    changing, schedule = (
        loop.body.descendants(loop.body.inputs[loop.num_consts :]),
        Schedule(loop, editor.graph),
    )
    reads = [
        e for e in reads if e.invars[0] not in changing and e.outvars[0] in changing and schedule.follows(e)
    ]
    body, builder, inputs = Editor(loop.body), Builder(), {}
    for equation, positions in zip(reads, schedule.positions(reads) if reads else ()):
        if (positions >= 0).all():  # else it fills in for an index that is out of range
            array, (var, positions, _) = equation.invars[0], as_read(body, equation, positions)
            source = loop.outer.get(array) or loop.outside(builder, [array])[0]
            in_order = positions[:: -1 if loop.reverse else 1]
            inputs[var] = arranged(builder, editor.graph, [source], in_order, equation.source_info)
    if not inputs:
        return None
    loop.having(scanned=inputs).emit(builder, editor.used(scan))
    return Replacement.of(builder)


def lagged(editor: Analysed, scan: JaxprEqn) -> Offer:
    """`noise[t]` and `noise[t - 1]`: each element is scanned once, and carried while it is still read."""
    loop, graph = editor.loop(scan), editor.graph
    outer, readers = loop.outer, loop.body.readers()
    xs = [
        v for v in loop.xs if outer[v] in editor.varying and readers[v] and v.aval.size and not is_key(v.aval)
    ]
    shifting = ("gather", "concatenate", "stack", *(("slice", "pad", "scatter") if len(xs) > 1 else ()))
    if loop.length < 2 or not any(graph.maker(outer[var], shifting, _RESHAPED) for var in xs):
        return None
    by_source, in_order = collections.defaultdict(list), slice(None, None, -1 if loop.reverse else 1)
    for var in xs:
        by_source[traced_back(graph, outer[var], numbered(outer[var])[in_order][-1])[0]].append(var)
    for source, group in by_source.items():
        parts = [source, *(outer[var] for var in group)]
        reads = [Access(var, each[in_order]) for var, each in zip(group, _numbers_among(graph, parts))]
        if replacement := _with_lags(editor, scan, parts, reads):
            return replacement
    return None


def _numbers_among(graph: Graph, parts: list[Var]) -> list[np.ndarray]:
    """The numbers of each later part's elements: in the first part, if they are copies of its elements.

    Any other element, such as a zero that pads the first part, is numbered in its own. Equal constants share
    one number.
    """
    numbers, constants = [], dict[Any, int]()
    for part, start in zip(parts[1:], offsets(parts)[1:]):
        found = numbers_in(graph, part, parts[0]).flatten()
        others = np.flatnonzero(found < 0)
        found[others] = start + others
        origin, places = traced_back(graph, part, others) if others.size else (part, others)
        if graph.is_static(origin):
            values = graph.static(origin).ravel()[places].tolist()
            found[others] = [constants.setdefault(value, own) for value, own in zip(values, found[others])]
        numbers.append(found.reshape(part.aval.shape))
    return numbers


def _with_lags(editor: Analysed, scan: JaxprEqn, parts: list[Var], reads: list[Access]) -> Replacement | None:
    loop = editor.loop(scan)
    columns = lambda accesses: np.concatenate([a.positions.reshape(loop.length, -1) for a in accesses], 1)
    if np.bincount(columns(reads).ravel()).max() < 2:
        return None
    schedule = Schedule(loop, editor.graph)
    reads = [read._replace(positions=schedule.where_read(read.var, read.positions)) for read in reads]
    every = columns(reads)
    is_first = np.zeros(every.size, bool)
    is_first[np.unique(every, return_index=True)[1]] = True
    is_leading = (is_first.reshape(every.shape) & (every >= 0)).all(0)
    writes, followers = list[Access](), list[Access]()
    for read, leads in zip(reads, np.split(is_leading, offsets([read.var for read in reads])[1:-1])):
        if leads.all():
            writes.append(read)
            continue
        followers.append(read)
        if leads.any():
            positions = columns([read])[:, leads]
            writes.append(Access(Var(read.var.aval.update(shape=positions.shape[1:])), positions))
    if not writes or not np.isin(columns(followers or writes)[-1], every[:-1, is_leading]).any():
        return None
    log = WriteLog(editor, loop, parts, writes)
    for write in (write for write in writes if write.var not in loop.xs):
        log.scan(write.positions, write.var)
    values = {r.var: value for r in followers if (value := log.read(r._replace(version=len(writes))))}
    if len(values) < len(followers):
        return None
    log.applied(loop, values).emit(log.outer, editor.used(scan))
    return Replacement.of(log.outer)
