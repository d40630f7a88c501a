"""Rewrites that show the other solvers what a program hides: masks, joins and custom calls."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.inversion.derivation import Derivation
from ppl._src.inversion.rules.moves import SCATTERS, has_distinct_indices, invert_scatter
from ppl._src.inversion.solvers.regions import is_elementwise, square_region
from ppl._src.ir.compat import vary_like
from ppl._src.ir.primitives import CUSTOM_CALLS, body_of
from ppl._src.ir.program import bind


class _Masked(NamedTuple):
    """The product of a variable and a constant that has zeros."""

    equation: JaxprEqn
    factor: np.ndarray
    operand: int  # the variable's position

    def product(self, x: Any) -> Any:
        """The product at x, which is meaningless at the constant's zeros."""
        factor = np.where(self.factor == 0, 1, self.factor)
        return x if (factor == 1).all() else x * factor


def _masked(derivation: Derivation, step: JaxprEqn) -> _Masked | None:
    if step.primitive.name != "mul" or derivation.cells[step.outvars[0]].given is not masks.NONE:
        return None
    static = [i for i, var in enumerate(step.invars) if derivation.graph.is_static(var)]
    if len(static) != 1 or (factor := derivation.graph.static(step.invars[static[0]])).all():
        return None
    return _Masked(step, factor, 1 - static[0])


def select_by_zeros(derivation: Derivation, equation: JaxprEqn) -> bool:
    """`mask * x`, for a constant with zeros, is known at those zeros whatever x is: it is a `where`."""
    steps = derivation.newly_reached(equation)
    products = {step.outvars[0]: masked for step in steps if (masked := _masked(derivation, step))}
    for step in (*steps, equation):
        if step.primitive.name == "add" and all(var in products for var in step.invars):
            _blend(derivation, step, *(products[var] for var in step.invars))
    for result, masked in products.items():
        is_dead = not derivation.uses.count[result]
        derivation.expand(masked.equation, functools.partial(_selected, masked, is_dead))
    is_open = lambda step: (
        step.primitive.name in SCATTERS and derivation.cells[step.outvars[0]].given is masks.NONE
    )
    scatters = [step for step in steps if is_open(step) and has_distinct_indices(derivation, step)]
    for step in scatters:  # what it leaves alone is known too
        invert_scatter(derivation, step, (), ())
    return bool(products or scatters)


def _as_result_of(equation: JaxprEqn, value: Any) -> Any:
    aval = equation.outvars[0].aval
    return vary_like(jnp.broadcast_to(value, aval.shape).astype(aval.dtype), aval)


def _selected(masked: _Masked, is_dead: bool, *operands: Any) -> Any:
    value = 0 if is_dead else jnp.where(masked.factor != 0, masked.product(operands[masked.operand]), 0)
    return _as_result_of(masked.equation, value)


def _blend(derivation: Derivation, equation: JaxprEqn, first: _Masked, second: _Masked) -> None:
    """`mask * a + (1 - mask) * b` is one `where`. XLA would repeat the sum's many in every later layer."""
    if ((first.factor == 0) == (second.factor == 0)).any():
        return
    choose = lambda a, b: _as_result_of(
        equation, jnp.where(first.factor != 0, first.product(a), second.product(b))
    )
    derivation.expand(
        equation, choose, [masked.equation.invars[masked.operand] for masked in (first, second)]
    )


def open_calls(derivation: Derivation, equation: JaxprEqn) -> bool:
    """A custom call inside a map of one value, such as `relu` in `x + relu(x)`, has to be opened."""
    is_call = lambda step: step.primitive.name in CUSTOM_CALLS
    allowed = lambda step: (
        is_elementwise(step)
        or is_call(step)
        or derivation.layout(step)
        or step.primitive.name in ("reduce_sum", "dot_general")
    )
    region = square_region(derivation, equation, allowed)  # type: ignore[arg-type]
    calls = list(filter(is_call, region.equations)) if region else []
    for call in calls:
        derivation.expand(call, body_of(call))
    return bool(calls)


def part_by_part(derivation: Derivation, equation: JaxprEqn) -> bool:
    """`concatenate([a, b]) / c` is `concatenate([a / c, b / c])`, of which one part may reveal c."""
    if equation.primitive.name not in ("mul", "div") or not derivation.mode.has_surplus:
        return False
    graph = derivation.graph
    for index, var in enumerate(equation.invars):
        joined, other = graph.maker(var, ["concatenate"]), equation.invars[1 - index]
        if joined is None or var.aval.shape != equation.outvars[0].aval.shape:
            continue
        axis, bare = joined.params["dimension"], lambda v: graph.origin(v, ("broadcast_in_dim", "reshape"))
        if other.aval.shape and other.aval.shape[axis] > 1:
            continue
        # Two values that are spread out alike are combined before that, where the rules see one map.
        is_alike = lambda part, other=other, bare=bare: (
            part.aval.size == other.aval.size == bare(other).aval.size
            and bare(part).aval.shape == bare(other).aval.shape
        )
        pairs = [(bare(part), bare(other)) if is_alike(part) else (part, other) for part in joined.invars]
        shapes = [part.aval.shape for part in joined.invars]
        function = functools.partial(_joined_after, equation, index, axis, shapes)
        derivation.expand(equation, function, [var for pair in pairs for var in pair])
        return True
    return False


def _joined_after(equation: JaxprEqn, index: int, axis: int, shapes: list[Any], *operands: Any) -> Any:
    pairs = zip(operands[index::2], operands[1 - index :: 2])
    return lax.concatenate(
        [bind(equation, pair)[0].reshape(shape) for pair, shape in zip(pairs, shapes)], axis
    )
