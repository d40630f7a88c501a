"""Yes-or-no values: where they come from, and what a program does once one of them is known."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program

_SPREADING = ("copy", "convert_element_type", "broadcast_in_dim", "reshape", "squeeze")


def is_binary(editor: Analysed, var: Var) -> bool:
    return not is_key(var.aval) and editor.ranges[var].is_integer and editor.ranges[var].within(0, 1)


def restated(editor: Analysed, step: JaxprEqn | None) -> tuple[Var, bool] | None:
    """For a step that makes a flag of one flag alone: that operand, and whether it is negated."""
    flags = [var for var in step.invars if editor.value_of(var) is None] if step else []
    if not step or len(flags) != 1 or not all(is_binary(editor, var) for var in (flags[0], *step.outvars)):
        return None
    name, (flag,) = step.primitive.name, flags
    numbers = [editor.value_of(var) for var in step.invars if var is not flag]
    if flag.aval.shape != step.outvars[0].aval.shape:
        return None
    if name in ("convert_element_type", "copy", "not") or (
        name == "sub" and numbers == [1] and flag is step.invars[1]
    ):
        return flag, name in ("not", "sub")
    if name == "select_n" and flag is step.invars[0] and numbers in ([0, 1], [1, 0]):
        return flag, numbers[0] == 1
    return (
        (flag, (name == "eq") == (numbers == [0])) if name in ("eq", "ne") and numbers in ([0], [1]) else None
    )


def root_flag(editor: Analysed, var: Var, value: bool = True) -> tuple[Var, bool]:
    """The flag before any casts and negations, and its value where the variable has this one."""
    while found := restated(editor, editor.graph.producer.get(var)):
        var, value = found[0], value != found[1]
    return var, value


def conjuncts(editor: Analysed, var: Var, value: bool = True) -> list[tuple[Var, bool]]:
    """Flags that all have their values exactly where the variable has this one."""
    var, value = root_flag(editor, var, value)
    step = editor.graph.maker(var, ["and" if value else "or"], ())
    if step is None or var.aval.dtype.kind != "b":
        return [(var, value)]
    return [found for operand in step.invars for found in conjuncts(editor, operand, value)]


def assuming(program: Program, flags: dict[Var, bool]) -> Program:
    """The program where all of each flag's elements have its value, less the choices that this settles."""
    known, names, kept = dict[Var, Any](flags), dict[Var, Var](), []
    for step in program.equations:
        operands, name, result = (
            [names.get(var, var) for var in step.invars],
            step.primitive.name,
            step.outvars[0],
        )
        values = [known.get(var) for var in operands]
        if result in known:
            continue
        if values and values[0] is not None and name in (*_SPREADING, "not"):
            known[result] = values[0] != (name == "not")
        elif name == "select_n" and values[0] is not None:
            names[result] = operands[1 + int(values[0])]
        elif (
            name in ("and", "mul", "or")
            and (name == "or") in values
            and (name == "mul" or result.aval.dtype.kind == "b")
        ):
            known[result] = name == "or"
        elif (other := _passed_on(name, result, operands, values)) is not None:
            names[result] = other
        else:
            kept.append(step.replace(invars=operands))
    constants = {
        var: np.broadcast_to(np.asarray(x, var.aval.dtype), var.aval.shape) for var, x in known.items()
    }
    outputs = tuple(names.get(var, var) for var in program.outputs)
    inputs = tuple(Var(var.aval) if var in known else var for var in program.inputs)
    return Program(inputs, tuple(kept), outputs, program.constants | constants).pruned()


def _passed_on(name: str, result: Var, operands: list[Var], values: list[Any]) -> Var | None:
    """The operand that a step leaves as it is, since the other is neutral."""
    neutral = {"mul": True, "add": False, "sub": False}.get(name)
    if result.aval.dtype == bool:
        neutral = {"and": True, "or": False}.get(name)
    for position in () if neutral is None else (1,) if name == "sub" else (0, 1):
        if values[position] == neutral and operands[1 - position].aval.shape == result.aval.shape:
            return operands[1 - position]
    return None
