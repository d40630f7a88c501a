"""A quantile function of a distribution function, as in a copula's margin, passes through the logit.

In `-log1p(-ndtr(z))` the way back from 50 would form a probability that rounds to 1. The logit of that
probability is a one-to-one function of z that never saturates, and each quantile is a function of the logit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import nn
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.model import Model, is_elementwise
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import Mark, custom_inverse_p
from ppl._src.ir.rewriting import Offer
from ppl._src.simplify.blends import Blend
from ppl._src.simplify.chances import Reader, may_saturate, steps_behind
from ppl._src.simplify.linear import Linear
from ppl._src.special.curves import logistic_logs, normal_logs
from ppl._src.special.normal import log_slope_of_log_normal_cdf, normal_distance

QUANTILES = ("log", "log1p", "logit", "ndtri", "erf_inv", "atanh", "pow", "integer_pow", "div", "sub")


def _logit_of_normal(z: Any) -> Any:
    return jnp.subtract(*normal_logs(z))


def _normal_of_logit(t: Any) -> Any:
    distance = normal_distance(logistic_logs(jnp.where(t < 0, t, -t))[0])
    return jnp.where(t < 0, -distance, distance)


def _log_slope(z: Any) -> Any:
    """Of the logit in z."""
    far = jnp.where(z < 0, z, -z)
    return log_slope_of_log_normal_cdf(far) - normal_logs(far)[1]


def _marked(forward: Callable[[Any], Any], back: Callable[[Any], Any], ildj: Callable[..., Any]) -> Mark:
    def meaning(operands: Any, outputs: Sequence[Any], exact: Any) -> Any:
        x = exact[0] if exact else back(outputs[0])
        return {0: (x, ildj(x, outputs[0]), None)}

    return Mark("monotone", lambda x: [forward(x)], meaning)


_CONVERSIONS = {
    ("normal", "logistic"): _marked(_logit_of_normal, _normal_of_logit, lambda z, t: -_log_slope(z)),
    ("logistic", "normal"): _marked(_normal_of_logit, _logit_of_normal, lambda t, z: _log_slope(z)),
}


def _operand(blend: Blend, curve: str, low: float = 0.0, high: float | None = 1.0) -> Any:
    """The z at which the curve, stretched from low to high, has the blend's value; or None."""
    if len(blend.chances) != 1 or not blend.numbers:
        return None
    (chance,), (least, most) = blend.chances, sorted(blend.numbers)
    is_known = chance.curve in ("normal", "logistic") and chance.valid is True
    if not is_known or least != low or most == least or high not in (None, most):
        return None
    z = chance.z if blend.numbers[1] == most else -chance.z
    mark = _CONVERSIONS.get((chance.curve or "", curve))
    return custom_inverse_p.bind(z, mark=mark, in_axes=())[0] if mark else z


def _log(blend: Blend) -> Any:
    t = _operand(blend, "logistic", high=None)
    if t is None:
        return None
    size = max(blend.numbers)
    return -nn.softplus(-t) if size == 1 else math.log(size) - nn.softplus(-t)


def _log_odds(one: Blend, other: Blend) -> Any:
    is_complement = one.chances == other.chances and one.is_probability and other.is_probability
    return _operand(one, "logistic") if is_complement and one.numbers == other.numbers[::-1] else None


def _argument(model: Model, var: Var) -> tuple[Var, float] | None:
    """The x and c for which the variable is log(c + x)."""
    log = model.graph.maker(var, ["log", "log1p"], ())
    return (log.invars[0], float(log.primitive.name == "log1p")) if log else None


def _quantile(model: Model, equation: JaxprEqn, read: Callable[[Var], Blend], at: dict[Var, Any]) -> Any:
    name, operands = equation.primitive.name, equation.invars
    shifted = lambda var, shift: read(var).mapped(lambda corner: corner + Linear(shift))
    then = lambda value, function: None if value is None else function(value)
    if name == "sub":
        one, other = (_argument(model, var) for var in operands)
        return _log_odds(shifted(*one), shifted(*other)) if one and other else None
    first = read(operands[0])
    if name in ("log", "log1p"):
        ratio = model.graph.maker(operands[0], ["div"], ()) if name == "log" else None
        odds = _log_odds(*map(read, ratio.invars)) if ratio else None
        return _log(shifted(operands[0], float(name == "log1p"))) if odds is None else odds
    if name in ("logit", "ndtri"):
        return _operand(first, "logistic" if name == "logit" else "normal")
    if name in ("atanh", "erf_inv"):
        curve, scale = ("logistic", 0.5) if name == "atanh" else ("normal", math.sqrt(0.5))
        return then(_operand(first, curve, -1.0), lambda z: scale * z)
    if name == "div":
        if first.chances:
            return then(_log_odds(first, read(operands[1])), jnp.exp)
        return then(_log(read(operands[1])), lambda log: at[operands[0]] * jnp.exp(-log))
    power = at[operands[1]] if name == "pow" else equation.params["y"]
    return then(_log(first), lambda log: jnp.exp(power * log))


def through_logit(model: Model, equation: JaxprEqn) -> Offer:
    """For a step that alone reads a distribution function's value."""
    name, (result,) = equation.primitive.name, equation.outvars
    starts = equation.invars
    if name == "sub":
        if not all(logs := [_argument(model, var) for var in starts]):
            return None
        starts = [log[0] for log in logs if log]
    steps = list(dict.fromkeys(step for var in starts for step in steps_behind(model.graph, var)))
    steps = [step for step in steps if step.outvars[0] in model.varying]
    if not may_saturate(steps, only_curves=True):
        return None
    own = set(model.private([equation], is_elementwise))
    steps = [step for step in steps if step in own]
    touched = (var for step in (*steps, equation) for var in (*step.outvars, *step.invars))
    operands = [var for var in dict.fromkeys([*starts, *touched]) if var is not result]

    def compute(*values: Any) -> list[Any]:
        at = dict(zip(operands, values))
        found = _quantile(model, equation, Reader(model, steps, at).blend, at)
        return [] if found is None or found.shape != result.aval.shape else [found.astype(result.aval.dtype)]

    builder = Builder()
    made = builder.call(compute, operands, equation.source_info)
    return model.define(builder, {result: made[0]}) if made else None
