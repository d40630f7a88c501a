"""Formulas for circular and hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from ppl._src.analysis.ranges import Interval
from ppl._src.inversion.rules.formula import (
    PRINCIPAL,
    Branch,
    Formula,
    always,
    even,
    half_turns,
    log_abs,
    log_abs_or_zero,
)
from ppl._src.special.logarithms import LOG_2, flat_past_overflow, log1p
from ppl._src.special.smooth import smooth

PI = math.pi
_SINH = flat_past_overflow(lambda y: jnp.sinh(y), lambda y, x: jnp.cosh(y))
_COSH = flat_past_overflow(lambda y: jnp.cosh(y), lambda y, x: jnp.sinh(y))


def _log_cosh(x: Any) -> Any:
    return jnp.logaddexp(x, -x) - LOG_2


def _log_abs_sinh(x: Any) -> Any:
    return jnp.abs(x) + log_abs_or_zero(jnp.expm1(-2 * jnp.abs(x))) - LOG_2


def _log_one_minus_square(y: Any) -> Any:
    return log1p(-y) + log1p(y)


@smooth
def log_one_plus_square(y: Any) -> Any:
    """log(1 + y^2), safe from overflow and smooth at zero."""
    limits = jnp.finfo(jnp.result_type(y, 1.0))
    # Out there, log(1 + y^2) rounds to 2 log(1 + |y|).
    huge = jnp.abs(y) > min(1 / float(limits.eps), math.sqrt(limits.max) / 2)
    logarithm = jnp.log1p(y * jnp.where(huge, jnp.sign(y), y))
    return jnp.where(huge, 2 * logarithm, logarithm)


def _tangent_branch(x: Interval, slack: float) -> Branch | None:
    """The branch of `tan` that holds x. Any stretch of length pi will do, even one that holds a pole."""
    if x.within(-PI / 2 - slack, PI / 2 + slack):
        return PRINCIPAL
    return Branch(period=PI, start=(x.low + x.high - PI) / 2) if x.high - x.low <= PI + slack else None


def _wave(name: str, solve: Callable[..., Any], slope: Callable[..., Any], first: float) -> tuple[Formula]:
    formula = Formula(
        f"{name} y",
        "-log(1 - y ** 2) / 2",
        solve,
        lambda x, y: -_log_one_minus_square(y) / 2,
        lambda y: jnp.abs(y) > 1,
        ildj_of_input=lambda x: -log_abs(slope(x)),
        branch=half_turns(first),
    )
    return (formula,)


def _angle(text: str, ildj_text: str, along: Callable[..., Any], across: Callable[..., Any]) -> Formula:
    """`atan2` with one side of the triangle known: c lies `along` the angle y, and x `across` it."""
    return Formula(
        text,
        ildj_text,
        lambda y, c: c * across(y) / along(y),
        lambda x, y, c: -2 * log_abs(along(y)),
        lambda y, c: (jnp.abs(y) > PI) | (along(y) * jnp.sign(c) <= 0),
        ildj_of_input=lambda x, c: log_one_plus_square(x / c),
        scale_power=1,
        fault=lambda c: c == 0,
    )


FORMULAS: dict[str, tuple[Formula | None, ...]] = {
    "sin": _wave("arcsin", jnp.arcsin, jnp.cos, -PI / 2),
    "cos": _wave("arccos", jnp.arccos, jnp.sin, 0.0),
    "tan": (
        Formula(
            "arctan y",
            "-log(1 + y ** 2)",
            jnp.arctan,
            lambda x, y: -log_one_plus_square(y),
            branch=_tangent_branch,
        ),
    ),
    "asin": (
        Formula(
            "sin y",
            "log cos y",
            jnp.sin,
            lambda x, y: log_abs(jnp.cos(y)),
            lambda y: jnp.abs(y) > PI / 2,
            point=0.5,
        ),
    ),
    "acos": (
        Formula(
            "cos y",
            "log sin y",
            jnp.cos,
            lambda x, y: log_abs_or_zero(jnp.sin(y)),
            lambda y: (y < 0) | (y > PI),
            point=0.5,
        ),
    ),
    "atan": (
        Formula(
            "tan y",
            "log(1 + x ** 2)",
            jnp.tan,
            lambda x, y: log_one_plus_square(x),
            lambda y: jnp.abs(y) >= PI / 2,
        ),
    ),
    "atan2": (
        _angle("c tan y", "log|c| - 2 log|cos y|", jnp.cos, jnp.sin),
        _angle("c / tan y", "log|c| - 2 log|sin y|", jnp.sin, jnp.cos),
    ),
    "sinh": (Formula("arcsinh y", "-log cosh x", jnp.arcsinh, lambda x, y: -_log_cosh(x)),),
    "cosh": (
        Formula(
            "arccosh y",
            "-log|sinh x|",
            jnp.arccosh,
            lambda x, y: -_log_abs_sinh(x),
            lambda y: y < 1,
            branch=even,
            mirror=always,
        ),
    ),
    "tanh": (
        Formula(
            "arctanh y",
            "-log(1 - y ** 2)",
            lambda y: (log1p(y) - log1p(-y)) / 2,
            lambda x, y: -_log_one_minus_square(y),
            lambda y: jnp.abs(y) >= 1,
            ildj_of_input=lambda x: 2 * _log_cosh(x),
        ),
    ),
    "asinh": (Formula("sinh y", "log cosh y", _SINH, lambda x, y: _log_cosh(y)),),
    "acosh": (
        Formula("cosh y", "log sinh y", _COSH, lambda x, y: _log_abs_sinh(y), lambda y: y < 0, point=2.0),
    ),
    "atanh": (Formula("tanh y", "-2 log cosh y", jnp.tanh, lambda x, y: -2 * _log_cosh(y), point=0.5),),
}

COMPOSITIONS: dict[str, Callable[..., Any]] = {
    "sinpi": lambda x: jnp.sin(PI * x),
    "cospi": lambda x: jnp.cos(PI * x),
    "tanpi": lambda x: jnp.tan(PI * x),
    "asinpi": lambda x: jnp.arcsin(x) / PI,
    "acospi": lambda x: jnp.arccos(x) / PI,
    "atanpi": lambda x: jnp.arctan(x) / PI,
    "atan2pi": lambda a, b: jnp.arctan2(a, b) / PI,
}
