"""Independent flags of which only the first success is seen: `any`, `all`, `argmax`, and sums of `cumprod`.

The place of that success is one label, whose last value stands for none:
    P(place = t) = p[t] * the product of 1 - p[s] over s < t.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.flags import restated, root_flag
from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums.tabling import table_of
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive, rows_behind
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.discrete import BERNOULLI_OF_LOGS, tabled
from ppl._src.laws.logspace import log_sum
from ppl._src.special.logarithms import from_smaller, log_complement

# The value of a flag whose first occurrence settles each step.
SEEKING = {
    **dict.fromkeys(["reduce_or", "reduce_max", "argmax", "cummax"], True),
    **dict.fromkeys(["reduce_and", "reduce_min", "reduce_prod", "argmin", "cummin", "cumprod"], False),
}


class _Question(NamedTuple):
    """A step that reads the flags, or their running result. To it, a success has the value `shown`."""

    step: JaxprEqn
    shown: bool
    window: range  # the places that it sees


def _axes(step: JaxprEqn) -> tuple[int, ...]:
    return (step.params["axis"],) if "axis" in step.params else tuple(step.params.get("axes", ()))


def _part(step: JaxprEqn, axis: int, window: range) -> range | None:
    """The places that a slice along the axis keeps."""
    if step.primitive.name != "slice" or set(step.params["strides"] or [1]) != {1}:
        return None
    part, shape = (
        window[step.params["start_indices"][axis] : step.params["limit_indices"][axis]],
        step.invars[0].aval.shape,
    )
    return part if step.outvars[0].aval.shape == (*shape[:axis], len(part), *shape[axis + 1 :]) else None


def _questions(model: Model, flags: Var, success: bool, axes: tuple[int, ...]) -> list[_Question] | None:
    """None if some reader sees more than the first success."""
    whole = range(math.prod(flags.aval.shape[axis] for axis in axes))
    found, pending = [], [(flags, success, False, whole)]
    for var, shown, is_running, window in pending:
        for step in dict.fromkeys(model.readers[var]):
            name = step and step.primitive.name
            is_along = step and _axes(step) == axes and not step.params.get("reverse")
            if step and (negation := restated(model, step)):
                pending.append((step.outvars[0], shown != negation[1], is_running, window))
            elif (
                step
                and is_along
                and (
                    (is_running and name == "reduce_sum") or (SEEKING.get(name) == shown and window == whole)
                )
            ):
                found.append(_Question(step, shown, window))
                pending += [(step.outvars[0], shown, True, window)] * name.startswith("cum")
            elif step and is_running and (part := _part(step, axes[0], window)):
                pending.append((step.outvars[0], shown, True, part))
            elif not is_running:
                return None
    return found


def _answer(question: _Question, count: int) -> Callable[[Any], Any]:
    (step, shown, window), name, aval = question, question.step.primitive.name, question.step.outvars[0].aval

    def answer(place: Any) -> Any:
        if name.startswith("cum"):
            (axis,) = _axes(step)
            return (
                lax.broadcasted_iota(place.dtype, aval.shape, axis) >= jnp.expand_dims(place, axis)
            ) == shown
        if name == "reduce_sum":
            before = jnp.clip(place - window.start, 0, len(window)) if len(window) < count else place
            return len(window) - before if shown else before
        return jnp.where(place < count, place, 0) if name.startswith("arg") else (place < count) == shown

    return lambda place: answer(place).astype(aval.dtype)


def first_success(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    (flags, success), axes = (
        root_flag(model, equation.invars[0], SEEKING[equation.primitive.name]),
        _axes(equation),
    )
    shape = flags.aval.shape
    count = math.prod(shape[axis] for axis in axes)
    questions = _questions(model, flags, success, axes) if model.is_flag(flags) and count > 1 else None
    names = [question.step.primitive.name for question in questions or ()]
    # A running result that is only read step by step is cheaper as a Markov chain.
    if not questions or all(name.startswith("cum") for name in names):
        return None
    edit, rows = Edit(model, equation), rows_behind(model, [flags], shape)
    if rows is None or (logs := table_of(derive, edit, rows, [success, not success])) is None:
        return None
    kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    aval = flags.aval.update(shape=kept, dtype=jnp.dtype(jnp.int32), weak_type=False)
    if all(name.startswith("reduce") and name != "reduce_sum" for name in names):
        odds = edit.calls(lambda logs: _any(logs, axes, count), logs)
        succeeds = edit.draw(BERNOULLI_OF_LOGS, rows.draws, odds, aval.update(dtype=jnp.dtype(bool)))
        for step, shown, _ in questions:
            shows = lambda x, shown=shown, step=step: (x if shown else ~x).astype(step.outvars[0].aval.dtype)
            edit.define(step.outvars[0], edit.call(shows, succeeds))
        return edit.done()
    place = edit.draw(
        tabled(count + 1), rows.draws, [edit.call(lambda logs: _places(logs, axes[0], count), logs)], aval
    )
    for question in questions:
        edit.define(question.step.outvars[0], edit.call(_answer(question, count), place))
    return edit.done()


def _any(logs: Any, axes: tuple[int, ...], count: int) -> Any:
    """Where the chances are tiny, that of any success is their sum."""
    succeeds, fails = from_smaller(logs[..., 0], logs[..., 1])
    repeats = count // math.prod(logs.shape[axis] for axis in axes)
    none, expected = fails.sum(axes) * repeats, log_sum(succeeds, axes) + math.log(repeats)
    is_tiny = expected < math.log(jnp.finfo(logs.dtype).eps)
    return jnp.where(is_tiny, expected, log_complement(jnp.where(is_tiny, -1, none))), none


def _places(logs: Any, axis: int, count: int) -> Any:
    logs = jnp.moveaxis(logs, axis, -2)
    succeeds, fails = (
        jnp.broadcast_to(x, (*logs.shape[:-2], count)) for x in from_smaller(logs[..., 0], logs[..., 1])
    )
    zero = jnp.zeros_like(fails[..., :1])
    return jnp.concatenate([zero, jnp.cumsum(fails, -1)], -1) + jnp.concatenate([succeeds, zero], -1)
