"""Masks and branches that follow the counter are indexing, or else they split the loop."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.analysis.axes import varies_along
from ppl._src.analysis.narrow import bind_elementwise
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.loops import Loop, in_stretches
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import ELEMENTWISE, READING, WRITING, indices_of
from ppl._src.ir.program import bind
from ppl._src.ir.rewriting import Offer
from ppl._src.normalise.buffers import keeps_values
from ppl._src.normalise.schedule import Schedule

MAX_STRETCHES = 4  # into which a loop is split


def _edited(
    editor: Analysed, scan: JaxprEqn, loop: Loop, builder: Builder, change: Replacement
) -> Replacement:
    body = Editor(loop.body)
    body.apply(change)
    loop.with_body(body.program).emit(builder, editor.used(scan))
    return Replacement.of(builder)


class _Masked(NamedTuple):
    """A step that may write `new` where `hot` is one. `kept` multiplies the old array, if anything does."""

    hot: Var
    new: Var
    adds: bool = False
    is_inverted: bool = False
    kept: Var | None = None


def _masked_writes(body: Editor, step: JaxprEqn, old: Var) -> Iterator[_Masked]:
    """Each way to read the step as a write under a mask."""
    is_old = lambda var: var is old or var in body.downstream([old], keeps_values)
    if step.primitive.name == "select_n":
        mask, *cases = step.invars
        if len(cases) == 2:
            yield from (_Masked(mask, cases[1 - i], is_inverted=bool(i)) for i in (0, 1) if is_old(cases[i]))
        return
    factors = lambda var: itertools.permutations(e.invars) if (e := body.graph.maker(var, ["mul"])) else ()
    for rest, term in itertools.permutations(step.invars):
        for mask, new in factors(term):
            if is_old(rest):
                yield _Masked(mask, new, adds=True)
            yield from (_Masked(mask, new, kept=kept) for array, kept in factors(rest) if is_old(array))


def written_by_mask(editor: Analysed, scan: JaxprEqn) -> Offer:
    """`where(arange(n) == t, new, y)` is `y.at[t].set(new[t])`, and `y + one_hot(t) * new` is `.add`."""
    loop = editor.loop(scan)
    if not (carries := [carry for carry in loop.carries if carry.previous.aval.size > 1]) or loop.length < 2:
        return None
    body = Editor(loop.body)
    for carry in carries:
        step = body.graph.maker(carry.following, ["select_n", "add"])
        for masked in _masked_writes(body, step, carry.previous) if step else ():
            masks, schedule = [masked.hot, *filter(None, [masked.kept])], Schedule(loop, editor.graph)
            axes = {a for mask in masks for a in range(mask.aval.ndim) if varies_along(body.graph, mask, a)}
            if len(axes) != 1 or not all(map(schedule.knows, masks)):
                continue
            (axis,), builder, inner = axes, Builder(), Builder()
            places, is_one_hot = schedule.at_every_step(functools.partial(_hot_place, masked, axis), masks)
            if not is_one_hot.all() or (places == places[0]).all():
                continue
            assert step
            (scanned,) = builder.call(lambda places=places: places, [], loop.where)
            place, write = Var(scanned.aval.update(shape=())), functools.partial(_write_at, axis, masked.adds)
            (written,) = inner.call(write, [carry.previous, masked.new, place], step.source_info)
            change = body.define(inner, {step.outvars[0]: written})
            return _edited(editor, scan, loop.having(scanned={place: scanned}), builder, change)
    return None


def _hot_place(masked: _Masked, axis: int, mask: Any, kept: Any = None) -> tuple[Any, Any]:
    """Where the mask is one, and whether it is zero everywhere else."""
    mask = mask == 0 if masked.is_inverted else mask
    if mask.ndim == 0:
        return jnp.int32(0), jnp.bool_(False)
    line = mask[tuple(slice(None) if other == axis else 0 for other in range(mask.ndim))]
    is_one_hot = ((line != 0).sum() == 1) & (line.max() == 1) & (line.size > 1)
    return jnp.argmax(line), is_one_hot if kept is None else is_one_hot & (kept + mask == 1).all()


def _write_at(axis: int, adds: bool, old: Any, new: Any, place: Any) -> Any:
    at = lambda array: lax.dynamic_slice_in_dim(jnp.broadcast_to(array, old.shape), place, 1, axis)
    return lax.dynamic_update_slice_in_dim(old, at(old) + at(new) if adds else at(new), place, axis)


def read_first(editor: Analysed, scan: JaxprEqn) -> Offer:
    """`(noise * scale(y))[t]` is `noise[t] * scale(y)[t]`."""
    loop = editor.loop(scan)
    if not (reads := [e for e in loop.body.equations if e.primitive.name in READING]):
        return None
    body, schedule = Editor(loop.body, loop.body.inputs[loop.num_consts :]), Schedule(loop, editor.graph)
    for read in reads:
        array, (result,) = read.invars[0], read.outvars
        if read.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP or not schedule.follows(read):
            continue
        if result.aval.size < array.aval.size and _step_before(body, read, array):
            inner = Builder()
            value = _read_of(body, inner, read, array, {})
            return _edited(editor, scan, loop, Builder(), body.define(inner, {result: value}))
    return None


def _step_before(body: Editor, read: JaxprEqn, var: Var) -> JaxprEqn | None:
    """The equation that makes the variable, if the read can be made before it."""
    step = body.graph.producer.get(var) if var in body.varying else None
    if step is None or step.primitive.name in ELEMENTWISE:
        return step
    if (step.primitive.name, read.primitive.name) != ("broadcast_in_dim", "dynamic_slice"):
        return None
    cut = np.flatnonzero(np.not_equal(read.outvars[0].aval.shape, read.invars[0].aval.shape)).tolist()
    sizes = dict(zip(step.params["broadcast_dimensions"], step.invars[0].aval.shape))
    return step if all(sizes.get(axis, 1) == 1 for axis in cut) else None


def _read_of(body: Editor, builder: Builder, read: JaxprEqn, var: Var, done: dict[Var, Var]) -> Var:
    """What the read would give if its array were this variable, which broadcasts to that array's shape."""
    if var in done or not var.aval.shape:
        return done.get(var, var)
    step, shape = _step_before(body, read, var), read.outvars[0].aval.shape
    spread = lambda x: jnp.broadcast_to(x, read.invars[0].aval.shape)
    if step is None and var.aval.size == 1:
        function, operands = lambda x: x.reshape(()), [var]
    elif step is None:
        function, operands = lambda x, *indices: bind(read, [spread(x), *indices])[0], [var, *read.invars[1:]]
    elif step.primitive.name == "broadcast_in_dim":
        function, operands = (
            lambda x: lax.broadcast_in_dim(x, shape, step.params["broadcast_dimensions"]),
            step.invars,
        )
    else:
        operands = [_read_of(body, builder, read, operand, done) for operand in step.invars]
        function = lambda *xs: jnp.broadcast_to(bind_elementwise(step, xs, spread=False), shape)
    (done[var],) = builder.call(function, operands, (step or read).source_info)
    return done[var]


def split_at_branches(editor: Analysed, scan: JaxprEqn) -> Offer:
    """`cond(t == 0, ...)`, if its branches index arrays. Each stretch of steps keeps its own branch."""
    loop = editor.loop(scan)
    conds = (e for e in loop.body.equations if e.primitive.name == "cond" and loop.length)
    for cond in (e for e in conds if not (READING | WRITING).isdisjoint(vocabulary([e]))):
        schedule = Schedule(loop, editor.graph)
        if not schedule.knows(cond.invars[0]):
            continue
        taken = schedule.at_every_step(lambda index: index, cond.invars[:1])
        edges = [0, *(np.flatnonzero(np.diff(taken)) + 1).tolist(), loop.length]
        if len(edges) > MAX_STRETCHES + 1:
            continue
        stretches = [(_taking(loop, cond, taken[a]), a, b) for a, b in itertools.pairwise(edges)]
        if any(_indexes_the_unknown(editor, part, loop) for part, _, _ in stretches):
            return editor.rewrite(scan, functools.partial(_run_stretches, stretches), scan.invars)
    return None


def _run_stretches(stretches: Sequence[tuple[Loop, int, int]], *operands: Any) -> list[Any]:
    return in_stretches(stretches, operands)


def _indexes_the_unknown(editor: Analysed, part: Loop, whole: Loop) -> bool:
    """Whether the branch that a part of the loop takes indexes an unknown array by the counter."""
    schedule, counted = Schedule(part, editor.graph), part.body.descendants(part.xs)
    is_unknown = lambda array: any(part.outer[var] in editor.varying for var in part.needs([array]))
    new = (e for e in part.body.equations if e not in whole.body.equations)
    accesses = (e for e in new if e.primitive.name in READING | WRITING and schedule.follows(e))
    return any(is_unknown(e.invars[0]) and not counted.isdisjoint(indices_of(e)) for e in accesses)


def _taking(loop: Loop, cond: JaxprEqn, index: int) -> Loop:
    body, branch = Editor(loop.body), cond.params["branches"][index]
    builder = Builder()
    results = builder.inline(branch, cond.invars[1:], cond.source_info)
    body.apply(body.define(builder, dict(zip(cond.outvars, results))))
    return loop.with_body(body.program)
