"""A loop that touches one row of an array, as the inner loop over `y[i, t]` does, is given that row alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import READING, WRITING, indices_of
from ppl._src.ir.program import bind
from ppl._src.ir.rewriting import Offer
from ppl._src.normalise.buffers import versions_of
from ppl._src.normalise.schedule import Schedule

_SAME_INDEX = ("copy", "convert_element_type", "broadcast_in_dim", "reshape")


@dataclasses.dataclass(frozen=True)
class _Row:
    """An `index` along an axis. JAX may have made it by adding `wrap` where `written` is negative."""

    axis: int
    written: Var
    wrap: int | None
    index: Var = dataclasses.field(compare=False)


def _uncast(graph: Graph, var: Var) -> Var:
    while maker := graph.maker(var, _SAME_INDEX, ()):
        types = maker.invars[0].aval, var.aval
        if not all(aval.dtype.kind == "i" and aval.dtype.itemsize >= 4 for aval in types):
            break
        var = maker.invars[0]
    return var


def _row_at(graph: Graph, axis: int, var: Var) -> _Row:
    index = _uncast(graph, var)
    if (select := graph.maker(index, ["select_n"])) and len(select.invars) == 3:
        written = select.invars[1]
        test, wrapped = graph.maker(select.invars[0], ["lt"]), graph.maker(select.invars[2], ["add"])
        steps = [e for e in (test, wrapped) if e and e.invars[0] is written and graph.is_static(e.invars[1])]
        if len(steps) == 2 and not graph.static(steps[0].invars[1]).any() and not written.aval.shape:
            return _Row(axis, _uncast(graph, written), int(graph.static(steps[1].invars[1])), index)
    return _Row(axis, index, None, index)


def _starts(body: Editor, access: JaxprEqn) -> list[_Row]:
    """The scalar index of each axis that the equation indexes, in the order in which it is given them."""
    indices, name = indices_of(access), access.primitive.name
    if name.startswith("dynamic"):
        axes: Sequence[int] = range(len(indices))
    else:
        joined, numbers = (
            body.graph.maker(indices[0], ["concatenate"], ()),
            access.params["dimension_numbers"],
        )
        axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        fills = name == "gather" and access.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        if fills or joined is None or not len(joined.invars) == len(axes) == indices[0].aval.size:
            return []
        indices = joined.invars
    return [_row_at(body.graph, axis, var) for axis, var in zip(axes, indices)]


def _is_one_wide(access: JaxprEqn, axis: int) -> bool:
    if access.primitive.name in READING:
        return access.params["slice_sizes"][axis] == 1
    if access.primitive.name == "dynamic_update_slice":
        return access.invars[1].aval.shape[axis] == 1
    return axis in access.params["dimension_numbers"].inserted_window_dims


def _drops(write: JaxprEqn) -> bool:
    """Whether it does nothing at an index that is out of range, where the others clamp that index."""
    return write.params.get("mode") not in (None, lax.GatherScatterMode.CLIP)


def narrowed(editor: Analysed, scan: JaxprEqn) -> Offer:
    loop = editor.loop(scan)
    if not any(
        e.primitive.name in READING | WRITING and e.invars[0].aval.ndim > 1 for e in loop.body.equations
    ):
        return None
    body, schedule = Editor(loop.body, loop.body.inputs[loop.num_consts :]), Schedule(loop, editor.graph)
    arrays = [(var, {var: 0}, 0) for var in loop.consts if loop.outer[var] in editor.varying]
    arrays += [(carry.previous, versions_of(body, carry)[1], 1) for carry in loop.carries]
    for array, versions, returns in arrays:
        readers = [reader for var in versions for reader in body.readers[var]]
        accesses = [
            e for e in readers if e and e.primitive.name in READING | WRITING and e.invars[0] in versions
        ]
        others = [e for e in readers if e not in accesses and not (e and e.outvars[0] in versions)]
        if (
            not accesses
            or others != [None] * returns
            or (not returns and not all(e.primitive.name in READING for e in accesses))
        ):
            continue
        for row in _starts(body, accesses[0]):
            is_fixed = row.index not in body.varying and not schedule.knows(row.index)
            is_shared = all(row in _starts(body, e) and _is_one_wide(e, row.axis) for e in accesses)
            dropping = {_drops(e) for e in accesses if e.primitive.name in WRITING}
            # If the row is out of range, the steps read back what was dropped. That must go nowhere else.
            is_exact = True not in dropping or (
                dropping == {True} and editor.used(scan) <= {loop.finals[array]}
            )
            if is_fixed and is_shared and is_exact and array.aval.shape[row.axis] > 1:
                return _on_row(editor, scan, body, array, accesses, row, True in dropping)
    return None


def _on_row(
    editor: Analysed,
    scan: JaxprEqn,
    body: Editor,
    array: Var,
    accesses: Container[JaxprEqn],
    row: _Row,
    drops: bool,
) -> Replacement:
    loop, builder, joined = editor.loop(scan), Builder(), dict[Var, list[Any]]()
    position = loop.body.inputs.index(array)

    def binder(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name == "concatenate":
            joined[equation.outvars[0]] = operands
        if equation not in accesses:
            return bind(equation, operands)
        place, first = _starts(body, equation).index(row), len(operands) - len(indices_of(equation))
        zeroed = lambda indices: [jnp.zeros_like(x) if i == place else x for i, x in enumerate(indices)]
        if equation.primitive.name.startswith("dynamic"):
            return bind(equation, [*operands[:first], *zeroed(operands[first:])])
        return bind(
            equation, [operands[0], jnp.concatenate(zeroed(joined[equation.invars[1]])), *operands[2:]]
        )

    def run(index: Any, *operands: Any) -> list[Any]:
        whole, index = operands[position], index.reshape(())
        part = lax.dynamic_slice_in_dim(whole, index, 1, row.axis, allow_negative_indices=False)
        consts, first, xs = loop.split_inputs([part if i == position else x for i, x in enumerate(operands)])
        step = lambda state, now: loop.split_outputs(loop.body(*consts, *state, *now, binder=binder))
        last, stacks = loop.scan(step, first, xs)
        if (state := position - loop.num_consts) >= 0:
            mode = "drop" if drops else "clip"
            place = whole.at[(*[slice(None)] * row.axis, index)]
            last[state] = place.set(last[state].squeeze(row.axis), mode=mode, wrap_negative_indices=False)
        return [*last, *stacks]

    results = builder.call(run, [*loop.outside(builder, [row.index]), *scan.invars], loop.where)
    return editor.define(builder, dict(zip(scan.outvars, results)))
