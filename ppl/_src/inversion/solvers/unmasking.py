"""Rewrites that show the other solvers what a program hides: multiplied masks and custom calls."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.inversion.derivation import Derivation
from ppl._src.inversion.solvers.regions import is_elementwise, square_region
from ppl._src.staging.primitives import CUSTOM_CALLS, body_of


def select_by_zeros(derivation: Derivation, equation: JaxprEqn) -> bool:
    """`mask * x`, for a constant with zeros, is known at those zeros whatever x is: it is a `where`."""
    progress, graph = False, derivation.graph
    for step in derivation.newly_reached(equation):
        static = [i for i, var in enumerate(step.invars) if graph.is_static(var)]
        if (
            step.primitive.name != "mul"
            or len(static) != 1
            or derivation.cells[step.outvars[0]].given is not masks.NONE
        ):
            continue
        if not (factor := graph.static(step.invars[static[0]])).all():
            derivation.expand(step, functools.partial(_selected, factor, 1 - static[0], step.outvars[0].aval))
            progress = True
    return progress


def _selected(factor: np.ndarray, index: int, aval: Any, *operands: Any) -> Any:
    kept, factor = factor != 0, np.where(factor == 0, 1, factor)
    product = operands[index] if (factor == 1).all() else operands[index] * factor
    return jnp.broadcast_to(jnp.where(kept, product, 0), aval.shape).astype(aval.dtype)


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
