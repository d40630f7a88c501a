"""Finds equations and literals that repeat earlier ones."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_key

_MAX_COMPARED = (
    8  # earlier equations of the same primitive and operands; keeps many slices of one array linear
)


def signature_of(literal: Literal) -> Hashable | None:
    """Equal for equal scalars. An array has none."""
    is_scalar = not literal.aval.shape and not is_key(literal.aval)
    return (literal.aval, np.asarray(literal.val).tobytes()) if is_scalar else None


class Repeats:
    def __init__(self) -> None:
        self._earlier: dict[tuple[Any, ...], list[JaxprEqn]] = {}

    def twin_of(self, equation: JaxprEqn, operands: Sequence[Var]) -> JaxprEqn | None:
        """An earlier equation that computes what this one would from these operands."""
        for twin in self._earlier.get((equation.primitive, *operands), ())[-_MAX_COMPARED:]:
            if _same_params(twin.params, equation.params):
                return twin
        return None

    def add(self, equation: JaxprEqn) -> None:
        """Two draws stay two, so that a reused key is seen."""
        if not equation.effects and equation.primitive is not draw_p:
            self._earlier.setdefault((equation.primitive, *equation.invars), []).append(equation)


def _same_params(one: dict[str, Any], other: dict[str, Any]) -> bool:
    try:
        return one == other
    except (TypeError, ValueError):  # a user's primitive may hold arrays
        return False
