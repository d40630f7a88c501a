"""Terms with few outcomes, each made from draws of its own, become one draw from a table.

So any yes or no counts as a coin, however it was computed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.integrate.conjugate.editing import Edit
from ppl._src.density.integrate.sums.closed import is_table
from ppl._src.density.integrate.sums.families import FAMILIES
from ppl._src.density.integrate.sums.summation import summation_of
from ppl._src.density.label import count_of
from ppl._src.density.model import Model
from ppl._src.density.rows import Derive, Rows, rows_behind
from ppl._src.errors import Refusal
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.count_sums import convolved
from ppl._src.laws.discrete import BERNOULLI_OF_LOGS, tabled
from ppl._src.laws.law import law_of
from ppl._src.special.logarithms import from_smaller

MAX_OUTCOMES = 1024  # of one term
_FEW = 256  # joint values of the terms of `a + b + ...`, up to which they are summed out as labels
_AFFINE = ("convert_element_type", "copy", "sow", "mul", "div", "add", "sub", "neg", "and", "not", "select_n")


def table_of(derive: Derive, edit: Edit, rows: Rows, values: Any) -> Var | None:
    """The log masses of the rows' values; None if the pipeline has no law for them."""
    try:
        return edit.call(functools.partial(rows.table, derive, values), *rows.leaves)
    except Refusal:
        return None


def _values(model: Model, var: Var) -> np.ndarray | None:
    span = model.ranges[var]
    return np.arange(span.low, span.high + 1) if 1 < count_of(span) <= MAX_OUTCOMES else None


def _inwards(model: Model, var: Var) -> Iterator[Var]:
    """The variable, and those behind it in which it is affine."""
    while True:
        yield var
        step = model.graph.maker(var, _AFFINE, ())
        random = [operand for operand in step.invars if operand in model.varying] if step else []
        if len(random) != 1 or random[0].aval.shape != var.aval.shape:
            return
        (var,) = random


def tabled_terms(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    if (summation := summation_of(model, equation)) is None or summation.most < 2:
        return None
    finite = [var for var in _inwards(model, summation.operand) if _values(model, var) is not None]
    drawn = [step for var in finite if (step := model.graph.maker(var, ["draw"], ()))]
    if not finite or (drawn and is_table(drawn[0]) and drawn[0].outvars[0] is finite[0]):
        return None
    edit, (core, top), shape = Edit(model, equation), (finite[-1], finite[0]), summation.operand.aval.shape
    if model.is_flag(core) and not (drawn and (law_of(drawn[0]) in FAMILIES or is_table(drawn[0]))):
        rows = rows_behind(model, [core], shape)
        is_alike = rows and all(axis in rows.alike or shape[axis] == 1 for axis in summation.axes)
        if rows and is_alike and (logs := table_of(derive, edit, rows, [0, 1])):
            odds = edit.calls(lambda logs: from_smaller(logs[..., 1], logs[..., 0]), logs)
            edit.define(core, edit.draw(BERNOULLI_OF_LOGS, rows.draws, odds, core.aval))
            return edit.done()
    if (
        drawn
        and is_table(drawn[0])
        and len(finite) == 2
        and model.graph.producer[top].primitive.name == "add"
    ):
        return None  # it is what this rewrite makes
    return _as_table(derive, model, equation, top) or (
        None if drawn and is_table(drawn[0]) else _as_table(derive, model, equation, core)
    )


def _as_table(derive: Derive, model: Model, site: JaxprEqn, var: Var, fewest: int = 1) -> Offer:
    edit, values, rows = Edit(model, site), _values(model, var), rows_behind(model, [var], var.aval.shape)
    if (
        values is None
        or rows is None
        or len(rows.draws) < fewest
        or (logs := table_of(derive, edit, rows, values)) is None
    ):
        return None
    edit.define(var, _from_table(edit, rows.draws, logs, values[0], var.aval))
    return edit.done()


def tabled_state(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    """A value that a loop both emits and reads on is seen whole, though the draws that made it are not."""
    readers = model.readers[equation.outvars[0]]
    is_in_a_loop = len(model.inputs) > 1 and None in readers and len(readers) > 1
    return _as_table(derive, model, equation, equation.outvars[0], 2) if is_in_a_loop else None


def _from_table(edit: Edit, draws: Sequence[JaxprEqn], logs: Var, least: float, aval: Any) -> Var:
    label = edit.draw(tabled(logs.aval.shape[-1]), draws, [logs], aval)
    return edit.call(lambda x: x + np.asarray(least, x.dtype), label) if least else label


def _is_sum(equation: JaxprEqn | None, aval: Any) -> bool:
    return bool(
        equation
        and equation.primitive.name in ("add", "sub")
        and equation.outvars[0].aval.shape == aval.shape
    )


def tabled_addends(derive: Derive, model: Model, equation: JaxprEqn) -> Offer:
    """Many such values that are added one by one, as in a Python loop."""
    (result,), addends = equation.outvars, [(equation.outvars[0], 1)]
    if _is_sum(model.only_reader(result), result.aval):
        return None
    own, others = list[tuple[Var, int, np.ndarray]](), list[tuple[Var, int]]()
    for var, sign in addends:
        step, is_private = model.graph.producer.get(var), var is result or model.only_reader(var)
        if step and is_private and _is_sum(step, result.aval):
            addends += zip(step.invars, (sign, -sign if step.primitive.name == "sub" else sign))
        elif (
            is_private
            and var in model.varying
            and var.aval.shape == result.aval.shape
            and (values := _values(model, var)) is not None
        ):
            own.append((var, sign, values))
        else:
            others.append((var, sign))
    if math.prod(len(values) for *_, values in own) <= _FEW or len(own) < 2:
        return None
    edit, tables, draws, least = Edit(model, equation), list[Var](), list[JaxprEqn](), 0.0
    for var, sign, values in own:
        rows = rows_behind(model, [var], result.aval.shape)
        if rows and (logs := table_of(derive, edit, rows, values[::sign])):
            tables, draws, least = [*tables, logs], [*draws, *rows.draws], least + sign * values[::sign][0]
        else:
            others.append((var, sign))
    if len(tables) < 2:
        return None

    def joined(*each: Any) -> Any:
        sizes = [logs.shape[-1] for logs in each]
        padded = (
            jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, max(sizes) - x.shape[-1])], constant_values=-jnp.inf)
            for x in each
        )
        return convolved(jnp.stack(jnp.broadcast_arrays(*padded), -2))[..., : sum(sizes) - len(sizes) + 1]

    value = _from_table(edit, draws, edit.call(joined, *tables), least, result.aval)
    for var, sign in others:
        value = edit.call(jnp.add if sign > 0 else jnp.subtract, value, var)
    edit.define(result, value)
    return edit.done()
