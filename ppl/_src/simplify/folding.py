"""Follows arrays that hold one known number throughout, and drops the choices and steps that they settle."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.fingerprint import fingerprint
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import COPIES, evaluate, is_in_numpy
from ppl._src.ir.primitives import ELEMENTWISE, REARRANGING, body_of, is_key, may_change_values
from ppl._src.ir.program import Program
from ppl._src.ir.repeats import Repeats
from ppl._src.ir.source import definition_of, is_ours

_NEUTRAL = {"add": 0, "mul": 1, "or": False, "and": True}


def _number_in(var: Var, value: Any) -> Any:
    """A constant's one element; or the one value of some flags, which is all that data may settle."""
    if (
        isinstance(value, jax.core.Tracer)
        or is_key(var.aval)
        or (var.aval.size != 1 and var.aval.dtype != bool)
    ):
        return None
    array = np.asarray(value, var.aval.dtype)
    return array.flat[0] if array.size == 1 or (array.size and array.all() == array.any()) else None


def _number_from(step: JaxprEqn, numbers: Sequence[Any]) -> Any:
    """The one value of the step's result, if its operands' numbers show it."""
    name, result = step.primitive.name, step.outvars[0].aval
    if name in ("and", "or") and result.dtype == bool and (name == "or") in numbers:
        return np.bool_(name == "or")
    if name in ("eq", "ne") and step.invars[0] is step.invars[1] and step.invars[0].aval.dtype.kind in "biu":
        return np.bool_(name == "eq")
    if not numbers or len(step.outvars) > 1 or step.effects or any(number is None for number in numbers):
        return None
    if name in REARRANGING:
        return numbers[0]
    if name == "custom_jvp_call":
        body = flatten(body_of(step))
        known = {var: _number_in(var, x) for var, x in body.constants.items()} | dict(
            zip(body.inputs, numbers)
        )
        for inner in body.equations:
            known[inner.outvars[0]] = _number_from(inner, list(map(known.get, inner.invars)))
        return known.get(body.outputs[0])
    is_exact = (name in ELEMENTWISE or name in COPIES) and is_in_numpy(step) and not may_change_values(step)
    return evaluate(step, numbers)[0][()] if is_exact else None


def _operand_kept(step: JaxprEqn, numbers: Sequence[Any]) -> Var | None:
    """The operand that the step hands on as it is."""
    name, operands = step.primitive.name, step.invars
    if name == "select_n" and (numbers[0] is not None or len(set(operands[1:])) == 1):
        return operands[1:][int(np.clip(int(numbers[0] or 0), 0, len(operands) - 2))]
    if name in _NEUTRAL and (name in ("add", "mul") or operands[0].aval.dtype == bool):
        pairs = zip(numbers, operands[::-1])
        return next((var for number, var in pairs if number is not None and number == _NEUTRAL[name]), None)
    return operands[0] if name in ("copy", "convert_element_type") else None


def with_constants_folded(program: Program) -> Program:
    """The same program without those steps, and without copies and repeats."""
    constants, equations, repeats = dict(program.constants), list[JaxprEqn](), Repeats()
    numbers = {var: _number_in(var, value) for var, value in constants.items()}
    names: dict[Var, Var] = {}
    scalars: dict[Any, Var] = {}
    rules: dict[Any, Any] = {}

    def filled(step: JaxprEqn, number: Any) -> JaxprEqn:
        aval = step.outvars[0].aval
        scalar = scalars.setdefault(
            (aval.dtype, aval.weak_type, number.tobytes()), Var(aval.update(shape=()))
        )
        constants[scalar] = numbers[scalar] = numbers[step.outvars[0]] = number
        params = {"shape": aval.shape, "broadcast_dimensions": (), "sharding": None}
        return step.replace(primitive=lax.broadcast_in_dim_p, invars=[scalar], params=params)

    for step in program.equations:
        step = step.replace(invars=[names.get(var, var) for var in step.invars])
        if step.primitive.name == "custom_jvp_call" and is_ours(body := body_of(step)):
            # Each call has a fresh closure for its rule, which would hide that it repeats another.
            call = *step.invars, definition_of(body), fingerprint(body)
            step = step.replace(params=rules.setdefault(call, step.params))
        known = list(map(numbers.get, step.invars))
        if (kept := _operand_kept(step, known)) is not None and kept.aval == step.outvars[0].aval:
            names[step.outvars[0]] = kept
            continue
        if step.outvars and (number := _number_from(step, known)) is not None:
            step = filled(step, number)
        if twin := repeats.twin_of(step, step.invars):
            names.update(zip(step.outvars, twin.outvars))
        else:
            repeats.add(step)
            equations.append(step)
    outputs = tuple(names.get(var, var) for var in program.outputs)
    return Program(program.inputs, tuple(equations), outputs, constants).pruned()
