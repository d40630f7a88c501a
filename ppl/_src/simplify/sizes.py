"""The log of a value's size, from the steps that computed it, where the value may have overflowed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax, nn
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.ir.primitives import REARRANGING
from ppl._src.ir.program import bind
from ppl._src.simplify.blends import Blend, all_of
from ppl._src.special.curves import CURVES

POWERS = ("pow", "integer_pow", "square", "sqrt")


class Size(NamedTuple):
    """A value as `sign * exp(log)`, where `valid`. `is_exponential` says that it may under- or overflow."""

    log: Any
    sign: int = 1
    valid: Any = True
    is_exponential: bool = False


class Sizes:
    """Reads variables as sizes, while tracing. `values` holds those of the steps' operands and results."""

    def __init__(
        self,
        editor: Analysed,
        steps: Mapping[Var, JaxprEqn],
        values: Mapping[Var, Any],
        blend: Callable[[Var], Blend],
    ) -> None:
        self._editor, self._step, self._values, self._blend = editor, steps, values, blend
        self._sizes: dict[Var, Size] = {}

    def like(self, var: Var, array: Any, dtype: Any = None) -> Any:
        return lax.full_like(self._values[var], 0, dtype) + jnp.asarray(array, dtype or var.aval.dtype)

    def exponent(self, power: JaxprEqn) -> Any:
        name = power.primitive.name
        return (
            self._values[power.invars[1]]
            if name == "pow"
            else power.params.get("y", 0.5 if name == "sqrt" else 2)
        )

    def of(self, var: Var) -> Size:
        if var not in self._sizes:
            step = self._step.get(var)
            found = self.after(step) if step else None
            if found is None or not found.is_exponential:
                constant, value = self._editor.value_of(var), self._values[var]
                if constant and math.isfinite(constant):
                    found = Size(math.log(abs(constant)), int(math.copysign(1, constant)))
                else:
                    sign = found.sign if found else 1
                    valid = (sign * value > 0) & jnp.isfinite(value)
                    found = Size(jnp.log(jnp.where(valid, sign * value, 1)), sign, valid)
            self._sizes[var] = found
        return self._sizes[var]

    def after(self, step: JaxprEqn) -> Size | None:
        name, operands = step.primitive.name, step.invars
        if name == "exp":
            return Size(self._values[operands[0]], is_exponential=True)
        if name in POWERS:
            maker = self._step.get(operands[0])
            # The log of 1 + x keeps the digits of a small x.
            base = (self.after(maker) if maker and maker.primitive.name == "add" else None) or self.of(
                operands[0]
            )
            return Size(self.exponent(step) * base.log, 1, base.valid, True) if base.sign > 0 else None
        if (
            name in (*CURVES, "sub")
            and (blend := self._blend(step.outvars[0])).chances
            and blend.is_probability
        ):
            log = blend.log()
            is_positive = log > -jnp.inf
            return Size(jnp.where(is_positive, log, 0), 1, all_of([blend.valid, is_positive]), True)
        if name not in ("neg", "mul", "div", "add", "reduce_sum", "copy", "sow", *REARRANGING):
            return None
        one, other = self.of(operands[0]), self.of(operands[-1])
        both = {"valid": all_of([one.valid, other.valid]), "is_exponential": one[3] or other[3]}
        if name in ("mul", "div"):
            return Size(one.log + (other.log if name == "mul" else -other.log), one.sign * other.sign, **both)
        if name == "add":
            return (
                Size(jnp.logaddexp(one.log, other.log), one.sign, **both) if one.sign == other.sign else None
            )
        if name in ("neg", "copy", "sow"):
            return one._replace(sign=-one.sign) if name == "neg" else one
        log, flags = self.like(operands[0], one.log), self.like(operands[0], one.valid, bool)
        if name == "reduce_sum":
            log, flags = nn.logsumexp(log, step.params["axes"]), flags.all(step.params["axes"])
        else:
            log, flags = (bind(step, [array])[0] for array in (log, flags))
        return one._replace(log=log, valid=one.valid is True or flags)
