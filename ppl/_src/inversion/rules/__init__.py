"""The one table from primitive to rule."""

from __future__ import annotations

from jax.extend.core import JaxprEqn, Primitive

from ppl._src.analysis.layout import LAYOUT_PRIMITIVES
from ppl._src.inversion.derivation import Rule
from ppl._src.inversion.rules import calls, casts, cumulative, elementwise, moves, products
from ppl._src.ir.markers import custom_inverse_p
from ppl._src.ir.primitives import CUSTOM_CALLS

# JAX's primitives by name; ours and the user's by the primitive itself.
RULES: dict[str | Primitive, Rule] = {
    **dict.fromkeys([*elementwise.FORMULAS, "integer_pow"], elementwise.invert),
    **dict.fromkeys(elementwise.COMPOSITIONS, elementwise.invert_composition),
    **dict.fromkeys(["max", "min", "clamp"], elementwise.invert_bound),
    "convert_element_type": casts.invert,
    **dict.fromkeys(LAYOUT_PRIMITIVES, moves.invert),
    **dict.fromkeys(moves.SCATTERS, moves.invert_scatter),
    **dict.fromkeys(cumulative.OPERATIONS, cumulative.invert),
    "dot_general": products.invert_dot,
    "triangular_solve": products.invert_triangular_solve,
    "custom_linear_solve": products.invert_linear_solve,
    **dict.fromkeys(CUSTOM_CALLS, calls.open_call),
    custom_inverse_p: calls.invert_custom,
}


def rule_for(equation: JaxprEqn) -> Rule | None:
    return RULES.get(equation.primitive) or RULES.get(equation.primitive.name)
