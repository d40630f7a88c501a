"""How large the numbers were that a known value was added up from.

Two compilations of `X @ b` differ by rounding errors of `|X| @ |b|`, however small the sum is. An atom that
such a value places must be looked for that far away.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.narrow import bind_elementwise
from ppl._src.inversion.rules.elementwise import FORMULAS, formulas_for
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, READING, REARRANGING, is_float
from ppl._src.ir.program import bind, run

_SUMS = {
    "add",
    "add_any",
    "sub",
    "dot_general",
    "reduce_sum",
    "cumsum",
    "scatter-add",
    "conv_general_dilated",
}
_MOVES = REARRANGING | READING | {"concatenate", "stack"}
_MAX_STEPS = 100

SIZES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["add", "add_any", "sub"], jnp.add),
    **dict.fromkeys(["neg", "convert_element_type", "copy"], lambda size: size),
    "mul": jnp.multiply,
}


class Accumulated(NamedTuple):
    """Names a value that the sampler added up from this many terms, each of which it rounded."""

    terms: int


def accumulation(equation: JaxprEqn) -> float:
    """By how much the step raises the rounding error that must be allowed for."""
    name = equation.params.get("name")
    return 1 + name.terms / 8 if isinstance(name, Accumulated) else 1


def size_after(equation: JaxprEqn, value_of: Callable[[Var], Any], sizes: Mapping[Var, Any]) -> Any:
    """For an elementwise step: its result's rounding error, in units of the dtype's epsilon."""
    name, (result,) = equation.primitive.name, equation.outvars
    size_of = lambda var: sizes[var] if var in sizes else jnp.abs(value_of(var))
    if name == "name":
        return size_of(equation.invars[0]) * accumulation(equation)
    if name in SIZES:
        return SIZES[name](*map(size_of, equation.invars)).astype(result.aval.dtype)
    operands, size = [value_of(var) for var in equation.invars], jnp.abs(value_of(result))
    if name == "div" and equation.invars[1] not in sizes:
        return size_of(equation.invars[0]) / jnp.abs(operands[1])
    for index, (var, formula) in enumerate(zip(equation.invars, formulas_for(equation))):
        if formula and var in sizes and equation.primitive not in FORMULAS:  # a user's may lack a JVP
            size += _magnified(equation, operands, index, sizes[var])
    return size


def _magnified(equation: JaxprEqn, operands: list[Any], index: int, size: Any) -> Any:
    operands, size = jax.lax.stop_gradient((operands, size))
    step = lambda x: bind_elementwise(equation, [*operands[:index], x, *operands[index + 1 :]])
    x, size = jnp.broadcast_arrays(operands[index], size)
    change = jnp.abs(jax.jvp(step, [x], [size])[1])
    return jnp.where(jnp.isfinite(change), change, 0)


def _is_opened(step: JaxprEqn) -> bool:
    name, shape = step.primitive.name, step.outvars[0].aval.shape
    if name == "custom_jvp_call":
        return len(step.outvars) == 1 and all(var.aval.shape == shape for var in step.invars)
    is_known = name in _SUMS or name in _MOVES or name in ELEMENTWISE or name in IDENTITIES
    return is_known and len(step.outvars) == 1 and (name == "select_n" or is_float(step.invars[0].aval))


class Summands(NamedTuple):
    """Steps from the `leaves` to a variable, in order. Rounding errors are followed through them."""

    steps: Sequence[JaxprEqn]
    leaves: Sequence[Var]

    def size(self, *leaves: Any) -> Any:
        values = dict(zip(self.leaves, lax.stop_gradient(leaves), strict=True))
        sizes: dict[Var, Any] = {}
        size_of: Any = lambda v: sizes.get(v, jnp.abs(values[v]) if is_float(v.aval) else values[v])
        for step in self.steps:
            run([step], values)
            name, (result,) = step.primitive.name, step.outvars
            if name in ("add", "add_any", "sub"):
                sizes[result] = jnp.add(*map(size_of, step.invars))
            elif name in _SUMS or name in _MOVES or name in IDENTITIES or name in ("select_n", "mul"):
                sizes[result] = jnp.abs(bind(step, list(map(size_of, step.invars)))[0])
            elif name == "custom_jvp_call":  # an activation, or a softmax: none is steep
                sizes[result] = sum(map(size_of, [result, *filter(sizes.__contains__, step.invars)]))
            elif name in ("max", "min", "abs"):
                sizes[result] = size_of(result) + sum(sizes.get(var, 0) for var in step.invars)
            else:
                sizes[result] = size_after(step, values.__getitem__, sizes)
        size = sizes[self.steps[-1].outvars[0]]
        return jnp.where(jnp.isfinite(size), size, 0)


def summands_of(graph: Graph, var: Var, may_open: Callable[[JaxprEqn], bool]) -> Summands | None:
    """None if no sum is seen to go into the variable."""
    leaves, pending, steps = list[Var](), [var], list[JaxprEqn]()
    for current in pending:
        step = graph.producer.get(current) if is_float(current.aval) else None
        if step and len(steps) < _MAX_STEPS and _is_opened(step) and may_open(step):
            steps.append(step)
            pending += [v for v in dict.fromkeys(step.invars) if v not in pending]
        else:
            leaves.append(current)
    has_sum = any(step.primitive.name in _SUMS for step in steps)
    return Summands(graph.ancestry([var], set(leaves)), leaves) if has_sum else None
