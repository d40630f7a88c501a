"""How large the numbers were that a known value was added up from.

Two compilations of `X @ b` differ by rounding errors of `|X| @ |b|`, however small the sum is. An atom that
such a value places must be looked for that far away.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import bind

_SUMS = {"add", "add_any", "sub", "dot_general", "reduce_sum", "cumsum"}
_OTHERS = {
    "neg",
    "mul",
    "div",
    "copy",
    "convert_element_type",
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
}
_MAX_STEPS = 32


class Summands(NamedTuple):
    """Steps from the `leaves` to a variable, last first. Run on absolute values, they give its size."""

    steps: Sequence[JaxprEqn]
    leaves: Sequence[Var]

    def size(self, *values: Any) -> Any:
        sizes: dict[Var, Any] = {
            var: jnp.abs(lax.stop_gradient(x)) for var, x in zip(self.leaves, values, strict=True)
        }
        made = {step.outvars[0]: step for step in self.steps}

        def size_of(var: Var) -> Any:
            if var not in sizes:
                name, operands = made[var].primitive.name, list(map(size_of, made[var].invars))
                sizes[var] = sum(operands) if name in ("sub", "neg") else bind(made[var], operands)[0]
            return sizes[var]

        size = size_of(self.steps[0].outvars[0])
        return jnp.where(jnp.isfinite(size), size, 0)


def summands_of(graph: Graph, var: Var, may_open: Callable[[JaxprEqn], bool]) -> Summands | None:
    """None if no sum is seen to go into the variable."""
    steps, leaves, pending, divisors = list[JaxprEqn](), list[Var](), [var], set[Var]()
    for current in pending:
        step = graph.producer.get(current)
        is_plain = step is not None and step.primitive.name in _SUMS | _OTHERS and current not in divisors
        if (
            step
            and is_plain
            and len(steps) < _MAX_STEPS
            and all(is_float(v.aval) for v in step.invars)
            and may_open(step)
        ):
            steps.append(step)
            divisors.update(step.invars[1:] if step.primitive.name == "div" else ())
            pending += [v for v in dict.fromkeys(step.invars) if v not in pending]
        else:
            leaves.append(current)
    return (
        Summands(steps, leaves)
        if is_float(var.aval) and any(s.primitive.name in _SUMS for s in steps)
        else None
    )
