"""A running bound on rounding error, so that no tolerance depends on the units of the data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import bind


def rounding_errors(equations: Iterable[JaxprEqn], values: dict[Var, Any], x: Var) -> dict[Var, Any]:
    """For elementwise equations: how far each value may be off, to first order, when x too is rounded."""
    own = lambda var: jnp.finfo(var.aval.dtype).eps * jnp.abs(values[var])
    errors = {x: own(x)}
    for equation in equations:
        (result,), operands = equation.outvars, [values[var] for var in equation.invars]
        if not is_float(result.aval):
            continue
        errors[result] = own(result)
        for index, var in enumerate(equation.invars):
            if var in errors:
                varied = lambda v, e=equation, i=index, xs=operands: bind(e, [*xs[:i], v, *xs[i + 1 :]])[0]
                spread = jnp.abs(jax.jvp(varied, (operands[index],), (errors[var],))[1])
                errors[result] += jnp.where(jnp.isfinite(spread), spread, 0)
    return errors
