"""Works out once what depends on the data alone: their checks, Jacobians, factorials and factorisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.inference.compiling import compiled_quickly
from ppl._src.ir.flatten import flatten
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program, bind, trace


def flat(function: Callable[..., Any], *examples: Any, open_custom_calls: bool = False) -> Program:
    return flatten(trace(function, *examples)[0], open_custom_calls=open_custom_calls).pruned()


def hoisted(program: Program) -> Program:
    """The same program, with a constant for each value that the data fix, and no choice that they settle."""
    data = [var for var in program.constants if var.aval.size > 1]
    fixed = program.descendants(data) - program.descendants(program.inputs)
    needed, kept, found = set(program.outputs), [], []
    for equation in reversed(program.equations):
        if made := [var for var in equation.outvars if var in needed]:
            if made[0] in fixed and not _is_free(equation):
                found += made
            else:
                needed.update(equation.invars)
                kept.append(equation)
    if not found:
        return program
    once = Program((), program.equations, tuple(found), program.constants).pruned()
    values = dict(zip(found, jax.device_get(compiled_quickly(once)())))
    rest = Program(program.inputs, tuple(reversed(kept)), program.outputs, program.constants)
    run = lambda *inputs: rest.given({var: as_argument(x) for var, x in values.items()})(
        *inputs, binder=_bind_settling
    )
    return flat(run, *(var.aval for var in program.inputs))


def _is_free(equation: JaxprEqn) -> bool:
    """Whether storing the result would gain nothing."""
    (first, *_), name = equation.outvars, equation.primitive.name
    return is_key(first.aval) or (
        name == "broadcast_in_dim" and first.aval.size > equation.invars[0].aval.size
    )


def as_argument(value: Any) -> Any:
    """Reads a single number from an array, so that other data need no other compilation."""
    is_number = np.size(value) == 1 and np.result_type(value).kind != "b"
    return jnp.asarray(np.stack([value, value]))[0] if is_number else value


def _uniform(value: Any) -> bool | None:
    """The one value of some flags that are known by now."""
    if not isinstance(value, np.ndarray | np.bool_ | bool) or np.result_type(value).kind != "b":
        return None
    return True if np.all(value) else None if np.any(value) else False


def _bind_settling(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    name, flags = equation.primitive.name, list(map(_uniform, operands))
    if name in ("broadcast_in_dim", "not") and flags[0] is not None:
        return [np.broadcast_to(flags[0] ^ (name == "not"), equation.outvars[0].aval.shape)]
    if name in ("and", "or") and (known := [i for i in (0, 1) if flags[i] is not None]):
        shape, other = equation.outvars[0].aval.shape, operands[1 - known[0]]
        if (name == "or") in flags:
            return [np.broadcast_to(name == "or", shape)]
        return [(np if isinstance(other, np.ndarray) else jnp).broadcast_to(other, shape)]
    if name == "select_n" and flags[0] is not None:
        return [operands[1 + flags[0]]]
    return bind(equation, operands)
