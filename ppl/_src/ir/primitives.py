"""Kinds of JAX primitive, by name, since which of them exist depends on the JAX version."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

# Calls that only affect how their body is compiled, and the parameter that holds the body.
PLAIN_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
}

# Calls that carry a user's own rule, which opening them would lose.
CUSTOM_CALLS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "linear_call": "callee",
}

# Output i is operand i.
IDENTITIES = {
    *("copy", "device_put", "stop_gradient", "sharding_constraint", "reshard", "layout_constraint"),
    *("mesh_cast", "optimization_barrier", "name", "stage", "pvary", "random_clone", "sow"),
}

# Each output element depends on the operands' elements at the same place, and on no others.
ELEMENTWISE = set(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz complex conj convert_element_type cos cosh cospi digamma div eq erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igammac imag integer_pow is_finite le
    lgamma log log1p log2 log2p1 logistic lt max min mul ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt
    select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square sub tan
    tanh tanpi xor zeta""".split()  # noqa: SIM905
)


CUMULATIVE = {"cumsum", "cumprod", "cumlogsumexp", "cummax", "cummin"}


def body_of(equation: JaxprEqn) -> Any | None:
    """The jaxpr that a call runs once on its operands, or None for any other equation."""
    name = equation.primitive.name
    parameter = PLAIN_CALLS.get(name) or CUSTOM_CALLS.get(name)
    return equation.params.get(parameter) if parameter else None


def is_float(typed: Any) -> bool:
    """For an array or its type."""
    return jax.dtypes.issubdtype(typed.dtype, np.floating)


def is_key(aval: Any) -> bool:
    return jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
