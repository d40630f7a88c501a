"""A loop with a bound is a `scan` of that length, which carries a flag for whether it still goes on."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis.layout import moved_operands
from ppl._src.density.stopping.view import Stopping
from ppl._src.ir.editor import Replacement
from ppl._src.ir.primitives import indices_of, is_key
from ppl._src.ir.program import bind


def _read_back(write: JaxprEqn, buffer: Any, *indices: Any) -> Any:
    """What the write is about to replace."""
    if write.primitive.name == "dynamic_update_slice":
        return lax.dynamic_slice(buffer, indices, write.invars[1].aval.shape)
    numbers, window = (
        write.params["dimension_numbers"],
        iter(write.params["dimension_numbers"].update_window_dims),
    )
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else write.invars[2].aval.shape[next(window)] for axis in range(buffer.ndim)]
    mirrored = lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    return lax.gather(buffer, indices[0], mirrored, sizes, mode="clip")


def as_scan(loop: Stopping) -> Replacement:
    """Keys and counts run on to the end. After the stop, a buffer is written with what it holds."""
    step, graph, lanes = loop.step, loop.inner.graph, loop.lanes
    strides = {
        i: own[1]
        for i, state in enumerate(loop.states)
        if (own := loop.increment(i))
        and own[0] == "add"
        and own[1].descendants(loop.inner.varying & set(step.inputs)).isdisjoint(own[1].outputs)
        and state.aval.dtype.kind == "i"
    }
    moving = (
        step.descendants(var for i, var in enumerate(loop.states) if i not in strides) | loop.inner.varying
    )
    writes = {}
    for index, state in enumerate(loop.states):
        write = graph.maker(step.outputs[index], ("scatter", "dynamic_update_slice"))
        is_write = write and moved_operands(write) and graph.origin(write.invars[0]) is state
        if (
            write
            and is_write
            and moving.isdisjoint(indices_of(write))
            and write.invars[moved_operands(write)[-1]].aval.shape[: len(lanes)] == lanes
        ):
            writes[write] = index
    chosen = lambda going, new, old: lax.select(
        jnp.broadcast_to(going.reshape(lanes + (1,) * (new.ndim - len(lanes))), new.shape), new, old
    )
    runs_on = lambda i: (
        i in strides or i in writes.values() or is_key(loop.states[i].aval) or i not in loop.wanted
    )

    def looped(*operands: Any) -> list[Any]:
        consts, firsts = operands[: len(loop.consts)], list(operands[len(loop.consts) :])

        def advance(carry: tuple[Any, Any, list[Any]], _: None) -> tuple[Any, None]:
            going, taken, states = carry

            def binder(equation: JaxprEqn, xs: list[Any]) -> list[Any]:
                if equation in writes:
                    place, values = moved_operands(equation)[-1], dict(zip(equation.invars, xs))
                    old = _read_back(equation, xs[0], *map(values.get, indices_of(equation)))
                    xs = [*xs[:place], chosen(going, xs[place], old), *xs[place + 1 :]]
                return bind(equation, xs)

            *new, goes_on = step(*consts, *states, binder=binder)
            new = [x if runs_on(i) else chosen(going, x, old) for i, (x, old) in enumerate(zip(new, states))]
            return (going & goes_on, taken + going.astype(taken.dtype), new), None

        start = loop.goes(*operands)[0], jnp.zeros(lanes, int), firsts
        _, taken, last = lax.scan(advance, start, length=loop.bound)[0]
        for index, stride in strides.items():
            by = jnp.asarray(
                dataclasses.replace(stride.pruned(), inputs=stride.inputs[: len(consts)])(*consts)[0]
            )
            steps = (
                taken.reshape(lanes + (1,) * (by.ndim - len(lanes))) if by.ndim >= len(lanes) else taken.max()
            )
            last[index] = firsts[index] + by * steps.astype(by.dtype)
        return last

    return loop.model.rewrite(loop.equation, looped, loop.equation.invars)
