"""Local rewrites that leave the rules fewer cases, applied as each equation is flattened."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.primitives import is_key


class Collector(Protocol):
    """What a peephole needs from `flatten.Builder`."""

    producer: dict[Var, JaxprEqn]

    def call(self, function: Callable[..., Any], operands: Sequence[Var], site: Any) -> list[Var]: ...
    def emit(
        self, primitive: Any, operands: Sequence[Var], params: dict[str, Any], aval: Any, where: Any
    ) -> Var: ...


Simpler = Sequence[Var] | None


def _product_with_itself(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    (result,) = equation.outvars
    if operands[0] is operands[1] and operands[0].aval.dtype == result.aval.dtype:
        return [builder.emit(lax.square_p, operands[:1], {}, result.aval, where)]
    for base, other in (operands, operands[::-1]):
        power = builder.producer.get(other)
        is_power = power and power.primitive.name in ("square", "integer_pow") and power.invars[0] is base
        if power and is_power and power.params.get("y", 2) > 0 and base.aval.dtype == result.aval.dtype:
            return [
                builder.emit(
                    lax.integer_pow_p, [base], {"y": power.params.get("y", 2) + 1}, result.aval, where
                )
            ]
    return None


def _split(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    axis, stops = equation.params["axis"], itertools.accumulate(equation.params["sizes"], initial=0)
    bounds = list(itertools.pairwise(map(int, stops)))
    return builder.call(lambda x: [lax.slice_in_dim(x, *pair, axis=axis) for pair in bounds], operands, where)


def _unstack(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    axis, indices = equation.params["axis"], range(len(equation.outvars))
    return builder.call(lambda x: [lax.index_in_dim(x, i, axis, False) for i in indices], operands, where)


def _slice_of_concatenation(
    builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any
) -> Simpler:
    """A slice that takes back exactly one part is that part, as between the layers of a coupling flow."""
    joined = builder.producer.get(operands[0])
    strides = equation.params["strides"] or ()
    if joined is None or joined.primitive.name != "concatenate" or any(step != 1 for step in strides):
        return None
    axis, offset = joined.params["dimension"], 0
    for part in joined.invars:
        if (
            offset == equation.params["start_indices"][axis]
            and part.aval.shape == equation.outvars[0].aval.shape
        ):
            return [part]
        offset += part.aval.shape[axis]
    return None


def _several_hints(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    """A hint about placement would tie together values that are recovered at different times."""
    return operands if len(operands) > 1 else None


def _annotation(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    """The value passes through; the other operands only matter to the transforms over named sites."""
    return operands[:1] if len(operands) > 1 else None


def _choice_of_one_key(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    """`vmap` of `cond` hands each branch `select(index == i, x, stop_gradient(x))`, even for a key."""
    if not is_key(operands[1].aval):
        return None
    makers = [builder.producer.get(var) for var in operands[1:]]
    keys = {
        m.invars[0] if m and m.primitive.name == "stop_gradient" else v for m, v in zip(makers, operands[1:])
    }
    return list(keys) if len(keys) == 1 else None


def _same_shape(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    """JAX traces a scalar's `reshape` even if it changes nothing."""
    return operands if not operands[0].aval.shape and operands[0].aval == equation.outvars[0].aval else None


def _over_no_axis(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    return None if equation.params["axes"] else operands


_REWRITES: dict[str, Callable[..., Simpler]] = {
    "mul": _product_with_itself,
    "select_n": _choice_of_one_key,
    "reduce_or": _over_no_axis,
    "reduce_and": _over_no_axis,
    "reshape": _same_shape,
    "split": _split,
    "unstack": _unstack,
    "slice": _slice_of_concatenation,
    "device_put": _several_hints,
    "optimization_barrier": _several_hints,
    "sow": _annotation,
    "tie_in": _annotation,
    "location_scale": _annotation,
}


def peephole(builder: Collector, equation: JaxprEqn, operands: list[Var], where: Any) -> Simpler:
    """The variables that replace the equation's outputs, or None to keep the equation."""
    rewrite = _REWRITES.get(equation.primitive.name)
    return rewrite(builder, equation, operands, where) if rewrite else None
