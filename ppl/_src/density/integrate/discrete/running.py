"""A reduction or a running result over hidden labels is a loop with a small state, and so a Markov chain."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import axis_after
from ppl._src.density.label import MAX_STATES, count_of
from ppl._src.density.model import Model, is_computed
from ppl._src.density.trails import long_axes
from ppl._src.ir.editor import Replacement
from ppl._src.ir.program import reachable
from ppl._src.normalise.accumulators import OPERATIONS, neutral_of

_JOINED_BY = {
    **dict.fromkeys(["cumsum", "reduce_sum"], "add"),
    **dict.fromkeys(["cumprod", "reduce_prod"], "mul"),
    **dict.fromkeys(["cummin", "reduce_min"], "min"),
    **dict.fromkeys(["cummax", "reduce_max"], "max"),
    "reduce_and": "and",
    "reduce_or": "or",
}
_FEW = 64  # joint values along the axis, up to which they are simply enumerated


def _has_labels_along(model: Model, var: Var, axis: int, labelled: Container[Var]) -> bool:
    """Whether the elements along the axis read different elements of a label, or of a loop's states."""

    def behind(place: tuple[Var, int]) -> list[tuple[Var, int]]:
        step = model.graph.producer[place[0]]
        if not is_computed(step) or step.primitive.name == "scan":
            return []
        operands = ((i, v, a) for i, v in enumerate(step.invars) if v in labelled for a in long_axes(v))
        is_running = lambda a: step.primitive.name.startswith("cum") and a == place[1]
        return [
            (v, a)
            for i, v, a in operands
            if is_running(a) or axis_after(step, model.graph, {i: a}) == place[1]
        ]

    makers = (model.graph.producer[own] for own, _ in reachable([(var, axis)], behind))
    return any(not is_computed(step) or step.primitive.name == "scan" for step in makers)


def _as_loop(model: Model, step: JaxprEqn, labelled: Container[Var]) -> Replacement | None:
    name, (x,), (result,) = step.primitive.name, step.invars, step.outvars
    axes = [axis for axis in step.params.get("axes", [step.params.get("axis")]) if x.aval.shape[axis] > 1]
    is_first, values = name.startswith("arg"), count_of(model.ranges[x])
    if len(axes) != 1 or (is_first and not model.is_flag(x)) or values > MAX_STATES:
        return None
    (axis,), length = axes, x.aval.shape[axes[0]]
    if values ** min(length, 64) <= _FEW or not _has_labels_along(model, x, axis, labelled):
        return None

    def looped(x: Any) -> Any:
        x = jnp.moveaxis(x, axis, 0)
        if is_first:  # the place of the first success is the count of steps before it

            def waits(state: tuple[Any, Any], now: Any) -> tuple[Any, None]:
                is_waiting = state[0] & (now != (name == "argmax"))
                return (is_waiting, state[1] + is_waiting), None

            place = lax.scan(waits, (jnp.ones(x.shape[1:], bool), jnp.zeros(x.shape[1:], jnp.int32)), x)[0][1]
            return jnp.where(place < length, place, 0).astype(result.aval.dtype)
        join, first = OPERATIONS[_JOINED_BY[name]].joined, neutral_of(_JOINED_BY[name], jax.typeof(x[0]))
        if name.endswith(("min", "max")):
            first = jnp.full_like(first, model.ranges[step.invars[0]][name.endswith("min")])
        last, states = lax.scan(
            lambda state, now: (join(state, now),) * 2, first, x, reverse=bool(step.params.get("reverse"))
        )
        return jnp.moveaxis(states, 0, axis) if name.startswith("cum") else last.reshape(result.aval.shape)

    return model.rewrite(step, looped, [x])


def opened_as_loops(model: Model, labels: Sequence[Var]) -> list[JaxprEqn]:
    """Rewrites the model's reductions over these labels, and returns them."""
    labelled, opened = model.downstream(labels, is_computed), []
    offers = [
        (step, _as_loop(model, step, labelled))
        for step in model.equations
        if step.primitive.name in (*_JOINED_BY, "argmax", "argmin") and step.invars[0] in labelled
    ]
    for step, offer in offers:
        if offer:
            model.apply(offer)
            opened.append(step)
    return opened
