"""Formulas for exponentials, logarithms and the activations built on them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import nn

from ppl._src.inversion.rules.formula import Formula
from ppl._src.special.logarithms import LOG_2, bounded_exp, flat_past_overflow, log1p, log_complement

_LOG_LOG_2 = math.log(LOG_2)
_EXPM1 = flat_past_overflow(lambda y: jnp.expm1(y), lambda y, x: jnp.exp(y))
_EXP2 = flat_past_overflow(lambda y: jnp.exp2(y), lambda y, x: x * LOG_2)


def _not_positive(y: Any, *_: Any) -> Any:
    return y <= 0


def outside_unit(y: Any, *_: Any) -> Any:
    return (y <= 0) | (y >= 1)


def _log_logistic_slope(x: Any) -> Any:
    return -nn.softplus(x) - nn.softplus(-x)


def _negative_part(y: Any) -> Any:
    return jnp.where(y > 0, 0, y)


def box_cox_log(y: Any, c: Any) -> Any:
    """log1p(c y) / c. Its series keeps the derivatives in c right near zero, where fits often start."""
    small = jnp.abs(c * y) < 0.05
    t = jnp.where(small, c * y, 0)
    series = functools.reduce(lambda rest, n: 1 / n - t * rest, range(16, 0, -1), jnp.zeros_like(t))
    return jnp.where(small | (c == 0), y * series, log1p(c * y) / jnp.where(small | (c == 0), 1, c))


def _box_cox(undo_log: Callable[..., Any], log: Callable[..., Any]) -> tuple[Formula, None]:
    formula = Formula(
        f"{undo_log.__name__}(log1p(c y) / c)",
        f"(1 - c) {log.__name__} x",
        lambda y, c: undo_log(box_cox_log(y, c)),
        lambda x, y, c: (1 - c) * box_cox_log(y, c),
        lambda y, c: c * y <= -1,
        ildj_of_input=lambda x, c: (1 - c) * log(x),
    )
    return formula, None


LOGADDEXP = Formula(
    "y + log(1 - exp(c - y))",
    "-log(1 - exp(c - y))",
    lambda y, c: y + log_complement(c - y),
    lambda x, y, c: -log_complement(c - y),
    lambda y, c: y <= c,
    ildj_of_input=lambda x, c: nn.softplus(c - x),
    point=lambda c: jnp.where(jnp.isfinite(c), c, 0),
)

FORMULAS: dict[str, tuple[Formula | None, ...]] = {
    "exp": (Formula("log y", "-log y", jnp.log, lambda x, y: -x, _not_positive),),
    "exp2": (
        Formula("log2 y", "-log(y log 2)", jnp.log2, lambda x, y: -x * LOG_2 - _LOG_LOG_2, _not_positive),
    ),
    "expm1": (Formula("log1p y", "-log1p y", log1p, lambda x, y: -x, lambda y: y <= -1),),
    "log": (Formula("exp y", "y", bounded_exp, lambda x, y: y),),
    "log2": (Formula("2 ** y", "y log 2 + log log 2", _EXP2, lambda x, y: y * LOG_2 + _LOG_LOG_2),),
    "log1p": (Formula("expm1 y", "y", _EXPM1, lambda x, y: y),),
    "logaddexp": (LOGADDEXP, LOGADDEXP),
    "log1mexp": (
        Formula(
            "-log(1 - exp y)", "x + y", lambda y: -log_complement(y), lambda x, y: x + y, lambda y: y >= 0
        ),
    ),
    "logistic": (
        Formula(
            "logit y",
            "-log y - log(1 - y)",
            lambda y: jnp.log(y) - log1p(-y),
            lambda x, y: -jnp.log(y) - log1p(-y),
            outside_unit,
            ildj_of_input=lambda x: -_log_logistic_slope(x),
        ),
    ),
    "logit": (
        Formula(
            "sigmoid y", "log x + log(1 - x)", nn.sigmoid, lambda x, y: _log_logistic_slope(y), point=0.5
        ),
    ),
    "soft_sign": (
        Formula(
            "y / (1 - |y|)",
            "2 log(1 + |x|)",
            lambda y: y / (1 - jnp.abs(y)),
            lambda x, y: 2 * log1p(jnp.abs(x)),
            lambda y: jnp.abs(y) >= 1,
        ),
    ),
    "leaky_relu": (
        Formula(
            "y / c below 0",
            "-log c below 0",
            lambda y, c: jnp.where(y >= 0, y, y / c),
            lambda x, y, c: jnp.where(y >= 0, 0, -jnp.log(c)),
            fault=_not_positive,
        ),
        None,
    ),
    "elu": (
        Formula(
            "log1p(y / c) below 0",
            "-x - log c below 0",
            lambda y, c: jnp.where(y > 0, y, log1p(_negative_part(y) / c)),
            lambda x, y, c: jnp.where(y > 0, 0, -x - jnp.log(c)),
            lambda y, c: y <= -c,
            fault=_not_positive,
        ),
        None,
    ),
    "celu": (
        Formula(
            "c log1p(y / c) below 0",
            "-x / c below 0",
            lambda y, c: jnp.where(y > 0, y, c * log1p(_negative_part(y) / c)),
            lambda x, y, c: -_negative_part(x) / c,
            lambda y, c: _negative_part(y) / c <= -1,
            fault=lambda c: c == 0,
        ),
        None,
    ),
    "squareplus": (
        Formula(
            "y - c / (4 y)",
            "log(1 + c / (4 y ** 2))",
            lambda y, c: y - c / (4 * y),
            lambda x, y, c: nn.softplus(jnp.log(c / 4) - 2 * jnp.log(y)),
            _not_positive,
            ildj_of_input=lambda x, c: nn.softplus(-2 * jnp.arcsinh(x / jnp.sqrt(c))),
            fault=_not_positive,
        ),
        None,
    ),
    "boxcox": _box_cox(jnp.exp, jnp.log),
    "boxcox1p": _box_cox(jnp.expm1, jnp.log1p),
}

# Functions that are inverted as the composition that defines them.
COMPOSITIONS: dict[str, Callable[..., Any]] = {
    "exp2m1": lambda x: jnp.expm1(x * LOG_2),
    "log2p1": lambda x: log1p(x) / LOG_2,
    "logaddexp2": lambda a, b: jnp.logaddexp(a * LOG_2, b * LOG_2) / LOG_2,
    "xlogy": lambda a, b: a * jnp.log(b),
    "xlog1py": lambda a, b: a * log1p(b),
    "fma": lambda a, b, c: a * b + c,
    "fmuladd": lambda a, b, c: a * b + c,
    "one_minus_square": lambda x: 1 - jnp.square(x),
}
