"""The one table of primitives: how each treats axes, and where it is linear.

Primitives go by name, since which of them exist depends on the JAX version.
"""

from __future__ import annotations

import enum
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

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


class Kind(enum.Enum):
    """What a primitive does with the elements of its operands."""

    IDENTITY = enum.auto()  # output i is operand i
    ELEMENTWISE = enum.auto()  # an output element depends only on the operands' elements at the same place
    REARRANGING = enum.auto()  # it moves, repeats or drops the elements of one operand, by its parameters
    JOINING = enum.auto()  # it lays the elements of several operands side by side
    READING = enum.auto()  # it picks elements of its first operand by the indices in the others
    WRITING = enum.auto()  # it overwrites elements of its first operand, at given indices
    REDUCING = enum.auto()
    CUMULATIVE = enum.auto()
    MIXING = enum.auto()  # anything else


ANY = range(2**31)  # every operand


class Traits(NamedTuple):
    """A primitive is affine in some operands together if one entry of `linear` holds their positions."""

    kind: Kind = Kind.MIXING
    linear: tuple[Container[int], ...] = ()


def _rows(kind: Kind, names: str, *linear: Container[int]) -> dict[str, Traits]:
    return dict.fromkeys(names.split(), Traits(kind, linear))


_NONLINEAR = """abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clamp clz cos cosh cospi digamma eq erf
    erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igammac integer_pow is_finite le
    lgamma log log1p log2 log2p1 logistic lt max min ne nextafter not one_minus_square or polygamma
    polynomial population_count pow quick_log quick_log1p reduce_precision regularized_incomplete_beta
    rem round rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square tan tanh tanpi xor zeta"""
_IDENTITIES = """copy device_put stop_gradient sharding_constraint reshard layout_constraint mesh_cast
    optimization_barrier name stage pvary random_clone sow"""

# Library functions that staging keeps whole, and users' registered primitives, are added to it.
TRAITS: dict[str, Traits] = {
    **_rows(Kind.IDENTITY, _IDENTITIES, ANY),
    **_rows(Kind.ELEMENTWISE, _NONLINEAR),
    **_rows(Kind.ELEMENTWISE, "add add_any sub neg real imag conj complex convert_element_type", ANY),
    **_rows(Kind.ELEMENTWISE, "mul", [0], [1]),
    **_rows(Kind.ELEMENTWISE, "div", [0]),
    **_rows(Kind.ELEMENTWISE, "select_n", ANY[1:]),
    **_rows(Kind.REARRANGING, "broadcast_in_dim reshape squeeze transpose rev slice tile", [0]),
    **_rows(Kind.JOINING, "concatenate stack pad", ANY),
    **_rows(Kind.READING, "gather dynamic_slice", [0]),
    **_rows(Kind.WRITING, "dynamic_update_slice", [0, 1]),
    **_rows(Kind.WRITING, "scatter", [0, 2]),
    **_rows(Kind.REDUCING, "reduce_sum", [0]),
    **_rows(Kind.REDUCING, "reduce_prod reduce_max reduce_min reduce_and reduce_or argmax argmin"),
    **_rows(Kind.CUMULATIVE, "cumsum", [0]),
    **_rows(Kind.CUMULATIVE, "cumprod cumlogsumexp cummax cummin"),
    **_rows(Kind.MIXING, "dot_general conv_general_dilated thin_product", [0], [1]),
    **_rows(Kind.MIXING, "fft reduce_window_sum", [0]),
    **_rows(Kind.MIXING, "triangular_solve", [1]),
    **_rows(Kind.MIXING, "scatter-add scatter-sub", [0, 2]),
}


def traits_of(equation: JaxprEqn) -> Traits:
    return TRAITS.get(equation.primitive.name, Traits())


class OfKind(Container[str]):
    """The names of the primitives of some kinds. It reads the table each time, so it sees later entries."""

    def __init__(self, *kinds: Kind) -> None:
        self._kinds = kinds

    def __contains__(self, name: Any) -> bool:
        traits = TRAITS.get(name)
        return traits is not None and traits.kind in self._kinds


def names_of(*kinds: Kind) -> frozenset[str]:
    """For kinds to which nothing is added after this module is loaded."""
    assert Kind.ELEMENTWISE not in kinds
    return frozenset(name for name, traits in TRAITS.items() if traits.kind in kinds)


def register_as_elementwise(name: str) -> None:
    TRAITS.setdefault(name, Traits(Kind.ELEMENTWISE))


ELEMENTWISE = OfKind(Kind.ELEMENTWISE)
IDENTITIES = names_of(Kind.IDENTITY)
REARRANGING = names_of(Kind.REARRANGING)
READING = names_of(Kind.READING)
WRITING = names_of(Kind.WRITING) | {"scatter-add", "scatter-sub", "scatter-mul"}
REDUCING = names_of(Kind.REDUCING)
CUMULATIVE = names_of(Kind.CUMULATIVE)
NETWORK = frozenset({"dot_general", "conv_general_dilated"})  # the layers of one
COMPARISONS = ("lt", "le", "gt", "ge")


def indices_of(access: JaxprEqn) -> Sequence[Var]:
    """The index operands of an equation that reads or writes some elements of its first operand."""
    if access.primitive.name == "dynamic_update_slice":
        return access.invars[2:]
    return access.invars[1:] if access.primitive.name in READING else access.invars[1:2]


def ordered(comparison: JaxprEqn) -> tuple[Var, Var, bool]:
    """The operand that is the smaller where the comparison holds, the other, and whether a tie fails it."""
    name = comparison.primitive.name
    smaller, larger = comparison.invars if name[0] == "l" else comparison.invars[::-1]
    return smaller, larger, name[1] == "t"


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


def may_change_values(equation: JaxprEqn) -> bool:
    """Whether it is a cast that does more to some values than to round them to float32."""
    if equation.primitive.name != "convert_element_type":
        return False
    before, after = (var.aval.dtype for var in (*equation.invars, *equation.outvars))
    if before == after or before.kind == "b":
        return False
    is_narrow = after.itemsize < min(4, before.itemsize)
    return is_narrow or after.kind == "b" or (is_float(equation.invars[0].aval) and after.kind in "iu")
