"""The normalising pass: its phases, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable

from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.branches import branches_of
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import History, Offer, Phase, Rewrite, exhaust
from ppl._src.normalise import buffers, counting, indexing, masks, rows, states

_LOOPS = {"scan", "while"}


def normalise(
    program: Program, history: History | None = None, unknown: Iterable[Var] | None = None
) -> Program:
    """The program with its loops in normal form; the same object if they were already.

    Only what is computed from the `unknown` variables is changed. By default those are the inputs.
    """
    if not _holds_loops(program):
        return program
    editor = Analysed(program, unknown)
    exhaust(editor, LOOPS, history or History())
    return editor.program if editor.edits else program


def _holds_loops(program: Program) -> bool:
    names = (vocabulary([e]) if e.primitive.name == "cond" else [e.primitive.name] for e in program.equations)
    return not all(map(_LOOPS.isdisjoint, names))


def _with_statics(body: Program, graph: Graph, outer: dict[Var, Var]) -> Program:
    statics = {var: graph.static(v) for var, v in outer.items() if graph.is_static(v) and not is_key(v.aval)}
    return dataclasses.replace(body, constants=body.constants | statics)


def _within_loop(editor: Analysed, scan: JaxprEqn) -> Offer:
    loop, builder = editor.loop(scan), Builder()
    if not _holds_loops(loop.body):
        return None
    outer = loop.outer
    body = _with_statics(loop.body, editor.graph, {var: outer[var] for var in loop.consts})
    unknown = (var for var in body.inputs if any(outer[v] in editor.varying for v in loop.needs([var])))
    if (normal := normalise(body, unknown=unknown)) is body:
        return None
    loop.with_body(normal).emit(builder, editor.used(scan))
    return Replacement.of(builder)


def _within_branches(editor: Analysed, cond: JaxprEqn) -> Offer:
    if _LOOPS.isdisjoint(vocabulary([cond])):
        return None
    operands, branches = branches_of(cond, editor.constants)
    branches = [_with_statics(b, editor.graph, dict(zip(b.inputs, operands))) for b in branches]
    unknown = lambda branch: (var for var, outer in zip(branch.inputs, operands) if outer in editor.varying)
    normal = [normalise(branch, unknown=unknown(branch)) for branch in branches]
    if all(new is old for new, old in zip(normal, branches)):
        return None
    return editor.rewrite(
        cond,
        lambda index, *xs: lax.switch(index, list(map(functools.partial, normal)), *xs),
        [cond.invars[0], *operands],
    )


def _on_buffers(offer: Callable[[Analysed, JaxprEqn], Offer]) -> list[Rewrite[Analysed]]:
    spared = buffers.is_a_flow_in_place
    return [Rewrite(["scan"], lambda editor, scan: None if spared(editor, scan) else offer(editor, scan))]


LOOPS: list[Phase[Analysed]] = [
    Phase("normalise: a counted loop is a scan", [Rewrite(["while"], counting.as_scan)]),
    Phase("normalise: a counter is scanned", [Rewrite(["scan"], counting.counters_scanned)]),
    Phase("normalise: inner loops", [Rewrite(["scan"], _within_loop), Rewrite(["cond"], _within_branches)]),
    Phase("normalise: a branch on the counter splits the loop", [Rewrite(["scan"], masks.split_at_branches)]),
    Phase("normalise: an inner loop takes its row", [Rewrite(["scan"], rows.narrowed)]),
    Phase("normalise: a one-hot mask is an index", [Rewrite(["scan"], masks.written_by_mask)]),
    Phase("normalise: reads come first", _on_buffers(masks.read_first)),
    Phase("normalise: what the counter indexes is scanned", _on_buffers(indexing.scanned)),
    Phase("normalise: a buffer is a stack", _on_buffers(buffers.stacked)),
    Phase("normalise: a lagged input is a state", _on_buffers(indexing.lagged)),
    Phase("normalise: the new state is emitted", [Rewrite(["scan"], states.new_state_emitted)]),
    Phase("normalise: unused steps are dropped", [Rewrite(["scan"], states.unused_steps_dropped)]),
]
