"""The least or greatest of some draws and limits, with codes that say which it was, as in competing risks."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.label import count_of
from ppl._src.density.measures.finding import fixed, if_sound, pushforward
from ppl._src.density.model import Cone, Model
from ppl._src.density.transforms.columns import Columns, are_independent, columns_of
from ppl._src.density.transforms.extrema import Extremum, extremum
from ppl._src.density.transforms.flags import flagged
from ppl._src.density.transforms.frailty import with_frailty
from ppl._src.density.transforms.orderings import ORDERING, Entrant, Race
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.primitives import COMPARISONS
from ppl._src.ir.rewriting import Offer

MAX_ENTRANTS = 5  # written apart; any number may stand along an axis
_FEW = 4  # values of the entrants, up to which they are summed out as they are
_TESTS = (*COMPARISONS, "eq", "ne")
_Field = dict[Entrant, tuple[list[Columns], Cone]]


def _entered(
    model: Model, var: Var, kind: str, shape: tuple[int, ...]
) -> tuple[Entrant, list[Columns], Cone]:
    """The variable as the best of some columns, as a draw that is only ever compared, or else as a limit."""
    if best := model.graph.maker(var, [f"reduce_{kind}"], ()):
        (array,), axes = best.invars, tuple(best.params["axes"])
        asks = lambda e: e and e.primitive.name == f"arg{kind}" and tuple(e.params["axes"]) == axes
        arg = next(filter(asks, model.readers[array]), None)
        columns, cone = columns_of(model, array, axes, [best, *filter(None, [arg])])
        if are_independent(columns):
            return (
                Entrant(var, sum(c.count for c in columns), any(c.part.has_atoms for c in columns), arg),
                columns,
                cone,
            )
    maker = model.graph.producer.get(var)
    is_raced = all(step and step.primitive.name in ORDERING for step in model.readers[var])
    cone = (
        model.cone(maker) if maker and is_raced and var.aval.shape == shape and var in model.varying else []
    )
    part = pushforward(model, var, cone) or fixed(model, var)
    return Entrant(var, 1, part.has_atoms), [Columns(part, shape)], cone if part.draws else []


def _field(model: Model, first: Var, kind: str) -> tuple[_Field, bool]:
    """The entrants, and whether the program compares any of them."""
    shape, field, pending, is_tested = first.aval.shape, _Field(), [first], False
    for var in pending:
        step = model.graph.maker(var, [kind, "copy"], ())
        if step and var in model.varying and var.aval.shape == shape:
            pending += [operand for operand in step.invars if operand not in pending]
        elif not any(model.are_equal(var, entrant.var) for entrant in field):
            entrant, columns, cone = _entered(model, var, kind, shape)
            field[entrant], is_tested = (columns, cone), is_tested or bool(entrant.arg)
            if not cone:
                continue
        else:
            continue
        for reader in (e for e in model.readers[var] if e and e.outvars[0].aval.shape == shape):
            if reader.primitive.name in _TESTS:
                is_tested, rivals = True, (v for v in reader.invars if v not in pending)
                pending += rivals if not step else ()
            if reader.primitive.name in (kind, "copy") and reader.outvars[0] not in pending:
                pending.append(reader.outvars[0])
    return field, is_tested


def raced(model: Model, equation: JaxprEqn) -> Offer:
    if equation.primitive.name != "select_n":
        return _raced(
            model, equation, equation.outvars[0], equation.primitive.name.removeprefix("reduce_"), 1
        )
    is_compared = lambda var: any(step and step.primitive.name in COMPARISONS for step in model.readers[var])
    cases = [var for var in equation.invars[1:] if var in model.varying and is_compared(var)]
    # One draw against a limit is a cut.
    return next(
        filter(None, (_raced(model, equation, var, kind, 2) for var in cases[:1] for kind in ("min", "max"))),
        None,
    )


def _raced(model: Model, equation: JaxprEqn, first: Var, kind: str, fewest: int) -> Offer:
    field, is_tested = _field(model, first, kind)
    racing = [entrant.var for entrant, (_, cone) in field.items() if cone]
    are_labels = all(
        e.count == 1
        and math.prod(count_of(model.ranges[d.outvars[0]]) for c in columns for d in c.part.draws) <= _FEW
        for e, (columns, _) in field.items()
    )
    if not is_tested or len(racing) < fewest or len(field) > MAX_ENTRANTS or are_labels:
        return None
    # Which entrant wins a tie is up to the program.
    has_ties = sum(entrant.may_tie for entrant in field) > 1
    for entrants in itertools.permutations(field) if has_ties else [tuple(field)]:
        race = Race(model, entrants, racing, kind == "max")
        if race.is_sound and race.values and any(map(race.table, race.found)):
            columns = [column for entrant in entrants for column in field[entrant][0]]
            cone = sorted({step for _, own in field.values() for step in own}, key=model.rank.__getitem__)
            measure = extremum(model, race.values[-1], kind == "max", columns)
            return _replaced(model, race, measure, cone, equation) if are_independent(columns) else None
    return None


def _replaced(model: Model, race: Race, measure: Extremum, cone: Cone, equation: JaxprEqn) -> Offer:
    code, where = race.code(), equation.source_info
    codes = [
        int(n) for n in (code and race.table(code)) or range(sum(column.count for column in measure.columns))
    ]
    aval = code.aval if code else measure.aval.update(dtype=jnp.dtype(jnp.int32), weak_type=False)
    measure = dataclasses.replace(measure, codes=codes, flag=Var(aval))

    def replace(whole: Any) -> Replacement:
        builder = Builder()
        flag, value = flagged(model, builder, whole, codes, aval, where)
        values = dict.fromkeys(race.values, value)
        for var in race.found:
            if table := race.table(var):
                values[var] = (
                    flag
                    if var is code
                    else builder.call(lambda x, t=table, v=var: _looked_up(x, codes, t, v), [flag], where)[0]
                )
        return model.define(builder, values)

    return with_frailty(
        model,
        measure,
        lambda whole, plain: if_sound(plain, [*cone, equation], plain.parts, lambda: replace(whole)),
    )


def _looked_up(flag: Any, codes: Sequence[int], table: Sequence[Any], var: Var) -> Any:
    """The entry of the table at the flag's code."""
    numbers = np.array(table, var.aval.dtype)
    if len(distinct := np.unique(numbers)) <= 2 and len(codes) <= 8:
        is_last = functools.reduce(
            jnp.logical_or, (flag == code for code, n in zip(codes, numbers) if n == distinct[-1])
        )
        return jnp.where(is_last, distinct[-1], distinct[0])
    dense = np.zeros(max(codes) - min(codes) + 1, numbers.dtype)
    dense[np.array(codes) - min(codes)] = numbers
    return jnp.asarray(dense).at[flag.astype(jnp.int32) - min(codes)].get(mode="clip")
