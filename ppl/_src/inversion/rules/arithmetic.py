"""Formulas for sums, products and powers."""

from __future__ import annotations

import functools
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
    log_abs,
    log_abs_or_zero,
)
from ppl._src.special import quick
from ppl._src.special.logarithms import LOG_2, times_log


def _is_zero(c: Any) -> Any:
    return c == 0


def _exact(text: str, solve: Callable[..., Any]) -> Formula:
    return Formula(text, "0", solve, integer=solve)


def _rounded(solve: Callable[..., Any]) -> Callable[..., Any]:
    return lambda y, *c: jnp.round(solve(y.astype(float), *c))


def _flat_at_zero(root: Callable[..., Any]) -> Callable[..., Any]:
    """The root, with a slope of zero at zero.

    A root's infinite slope at zero would put NaN in the gradient where zero is outside a support.
    """
    return lambda y: jnp.where(y == 0, 0, root(jnp.where(y == 0, 1, y)))


def _root(y: Any, p: Any) -> Any:
    """The real p-th root: negative for a negative y, which only an odd power can give."""
    root = _flat_at_zero(lambda size: quick.power(size, 1 / p))(jnp.abs(y))
    return jnp.where((y == 0) & (p == 1), y, jnp.where(y < 0, -root, root))


def _power_branch(x: Interval, _: float, p: Interval) -> Branch | None:
    may_be_even = not math.isfinite(p.high) or 2 * math.floor(p.high / 2) >= p.low
    if x.low >= 0 or not may_be_even:
        return PRINCIPAL
    return even(x) if p.low == p.high else None


def _root_ildj(y: Any, p: Any) -> Any:
    return times_log(1 / p - 1, jnp.abs(y)) - log_abs(p)


def _root_ildj_of_input(x: Any, p: Any) -> Any:
    return times_log(1 - p, jnp.abs(x)) - log_abs(p)


def _no_root(y: Any, p: Any) -> Any:
    return ((y < 0) & (p % 2 != 1)) | ((y == 0) & (p < 0))


@functools.cache
def integer_power(n: int) -> Formula | None:
    if n in (0, 1):
        return _exact("y", lambda y: y) if n else None
    solve = {-1: jnp.reciprocal, 2: _flat_at_zero(jnp.sqrt), 3: _flat_at_zero(jnp.cbrt)}.get(
        n, lambda y: _root(y, n)
    )
    return Formula(
        f"y ** (1/{n})",
        f"(1/{n} - 1) log|y| - log {abs(n)}",
        solve,
        lambda x, y: (1 / n - 1) * log_abs_or_zero(y) - math.log(abs(n)),
        (lambda y: _no_root(y, n)) if n < 0 or n % 2 == 0 else None,
        ildj_of_input=lambda x: (1 - n) * log_abs(x) - math.log(abs(n)),
        branch=None if n % 2 else even,
        mirror=None if n % 2 else always,
        integer=_rounded(solve),
    )


ADD = _exact("y - c", lambda y, c: y - c)
MUL = Formula(
    "y / c",
    "-log|c|",
    lambda y, c: y / c,
    scale_power=-1,
    fault=_is_zero,
    integer=lambda y, c: y // (c + (c == 0)),
)
BY_RECIPROCAL = Formula("y / c", "-log|c|", lambda y, reciprocal: y * reciprocal)
_XOR = _exact("y ^ c", lambda y, c: y ^ c)

# One formula for each operand, or None where that operand cannot be recovered.
FORMULAS: dict[str, tuple[Formula | None, ...]] = {
    "neg": (_exact("-y", lambda y: -y),),
    "not": (_exact("~y", lambda y: ~y),),
    "xor": (_XOR, _XOR),
    "add": (ADD, ADD),
    "add_any": (ADD, ADD),
    "sub": (_exact("y + c", lambda y, c: y + c), _exact("c - y", lambda y, c: c - y)),
    "mul": (MUL, MUL),
    "div": (
        Formula("y * c", "log|c|", lambda y, c: y * c, scale_power=1, fault=_is_zero),
        Formula(
            "c / y",
            "log|c| - 2 log|y|",
            lambda y, c: c / y,
            lambda x, y, c: -2 * log_abs(y),
            lambda y, c: y == 0,
            scale_power=1,
            fault=_is_zero,
        ),
    ),
    "abs": (
        Formula(
            "y", "0", lambda y: y, None, lambda y: y < 0, branch=even, mirror=always, integer=lambda y: y
        ),
    ),
    "square": (integer_power(2),),
    "sqrt": (
        Formula("y ** 2", "log(2 y)", jnp.square, lambda x, y: log_abs_or_zero(y) + LOG_2, lambda y: y < 0),
    ),
    "rsqrt": (
        Formula(
            "y ** -2",
            "log 2 - 3 log y",
            lambda y: y**-2,
            lambda x, y: LOG_2 - 3 * jnp.log(y),
            lambda y: y <= 0,
        ),
    ),
    "cbrt": (
        Formula(
            "y ** 3", "log 3 + 2 log|y|", lambda y: y**3, lambda x, y: math.log(3) + 2 * log_abs_or_zero(y)
        ),
    ),
    "pow": (
        Formula(
            "y ** (1/c)",
            "(1/c - 1) log|y| - log|c|",
            _root,
            lambda x, y, p: _root_ildj(y, p),
            _no_root,
            ildj_of_input=_root_ildj_of_input,
            fault=_is_zero,
            branch=_power_branch,
            mirror=lambda p: p % 2 == 0,
        ),
        Formula(
            "log y / log c",
            "-log y - log|log c|",
            lambda y, c: jnp.log(y) / jnp.log(c),
            lambda x, y, c: -x * jnp.log(c) - log_abs(jnp.log(c)),
            lambda y, c: y <= 0,
            fault=lambda c: (c <= 0) | (c == 1),
        ),
    ),
    "hypot": (
        Formula(
            "sqrt(y ** 2 - c ** 2)",
            "log y - log|x|",
            lambda y, c: jnp.sqrt(y - c) * jnp.sqrt(y + c),
            lambda x, y, c: jnp.log(y) - log_abs(x),
            lambda y, c: y < jnp.abs(c),
            point=lambda c: 1 + jnp.abs(c),
            branch=even,
            mirror=always,
        ),
    )
    * 2,
}
