"""Formulas for error functions, distribution functions and their inverses."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import nn
from jax.scipy import special

from ppl._src.inversion.roots import Monotone, root
from ppl._src.inversion.rules.exponential import outside_unit
from ppl._src.inversion.rules.formula import Formula, log_abs, log_abs_or_zero, positive_only
from ppl._src.ir.integrals import expn, minus_expn_slope
from ppl._src.special import saddle
from ppl._src.special.incomplete import beta_tails, gamma_tails
from ppl._src.special.logarithms import Pair, bounded_exp, log1p, log_sigmoids
from ppl._src.special.normal import (
    log_mills_slope,
    log_normal,
    log_normal_cdf,
    log_slope_of_log_normal_cdf,
)

_LOG_ERF_SLOPE = math.log(2 / math.sqrt(math.pi))
INF = math.inf


def _log_erf_slope(x: Any) -> Any:
    return _LOG_ERF_SLOPE - jnp.square(x)


def _log_erfcx_slope(x: Any) -> Any:
    """log|d erfcx / dx|.

    The plain form cancels for a large x, and Mills's ratio overflows for a negative one.
    """
    right, left = jnp.where(x > 0, x, 0), jnp.where(x > 0, 0, x)
    plain = jnp.square(left) + jnp.log(
        jnp.exp(-jnp.square(left)) - math.sqrt(math.pi) * left * special.erfc(left)
    )
    return _LOG_ERF_SLOPE + jnp.where(x > 0, log_mills_slope(math.sqrt(2) * right), plain)


def _log_trigamma(x: Any) -> Any:
    """log trigamma(x), by the recurrence, since 1 / x ** 2 overflows long before its logarithm does."""
    return jnp.log1p(x * (x * special.polygamma(1, x + 1))) - 2 * log_abs(x)


def _log_i1_slope(x: Any) -> Any:
    at_zero = jnp.abs(x) < 1e-9
    ratio = jnp.where(at_zero, 0.5 * (1 - jnp.abs(x)), special.i1e(x) / jnp.where(at_zero, 1, x))
    return jnp.abs(x) + jnp.log(special.i0e(x) - ratio)


def _log_spence_slope(x: Any) -> Any:
    away = jnp.where(x == 1, 2, x)
    return jnp.where(x == 1, (1 - x) / 2, jnp.log(jnp.log(away) / (away - 1)))


def _unbounded_root(monotone: Monotone, y: Any, *known: Any) -> Any:
    x = root(monotone, y, *known)
    return jnp.where(jnp.abs(x) == jnp.finfo(x.dtype).max, x * 2, x)


def _solved(
    monotone: Monotone, outside: Callable[..., Any] | None, log_slope: Callable[..., Any], **more: Any
) -> Formula:
    solve = functools.partial(_unbounded_root, monotone)
    return Formula("by bisection", "-log|f'(x)|", solve, lambda x, y, *c: -log_slope(x, *c), outside, **more)


def _with_asymptote(formula: Formula, holds: Any, solve: Any, ildj: Any) -> Formula:
    """The formula, but where `holds(y, *c)`, x and its term are these functions of y, even out of range."""

    own: Any = formula.ildj
    return dataclasses.replace(
        formula,
        solve=lambda y, *c: jnp.where(
            holds(y, *c), solve(y), formula.solve(jnp.where(holds(y, *c), 1, y), *c)
        ),
        ildj=lambda x, y, *c: jnp.where(holds(y, *c), ildj(y), own(jnp.where(holds(y, *c), 1, x), y, *c)),
    )


def _distribution_function(
    tails: Callable[..., Pair],
    rising: bool,
    ends: tuple[Any, Any],
    log_density: Callable[..., Any],
    **more: Any,
) -> Formula:
    """The formula of a CDF or a survival function.

    It is solved for a u on the real line, with `ends = (u -> x, x -> u)`, since x may round to an end.

    `tails(u, *c)` and `log_density(u, *c)`, which is that of x, both take u.
    """
    monotone = Monotone(lambda u, *c: jnp.subtract(*tails(u, *c)), -INF, INF, True)
    solve = lambda y, *c: root(monotone, (jnp.log(y) - log1p(-y)) * (1 if rising else -1), *c)
    return Formula(
        "by bisection",
        "-log|f'(x)|",
        lambda y, *c: ends[0](solve(y, *c)),
        lambda x, y, *c: -log_density(solve(y, *c), *c),
        outside_unit,
        ildj_of_input=lambda x, *c: -log_density(ends[1](x), *c),
        **more,
    )


def _gamma_cdf(rising: bool) -> tuple[None, Formula]:
    tails = lambda u, a: gamma_tails(a, bounded_exp(u), u)
    log_density = lambda u, a: sum(saddle.log_gamma_kernel(u, a)) - u
    ends = jnp.exp, jnp.log
    return None, _distribution_function(
        tails, rising, ends, log_density, point=lambda a: a, fault=lambda a: a <= 0
    )


def _log_beta_density(u: Any, a: Any, b: Any) -> Any:
    log_x, log_y = log_sigmoids(u)
    return saddle.log_beta_kernel(log_x, log_y, a, b) - log_x - log_y


def _gamma_quantile(name: str, side: int) -> tuple[None, Formula]:
    return None, Formula(
        f"{name}(c, y)",
        "log gamma density(y)",
        lambda y, a: jnp.exp(gamma_tails(a, y, log_abs_or_zero(y))[side]),
        lambda x, y, a: sum(saddle.log_gamma_density(y, a)),
        lambda y, a: y < 0,
        point=0.5,
        fault=lambda a: a <= 0,
    )


FORMULAS: dict[str, tuple[Formula | None, ...]] = {
    "erf": (
        Formula(
            "erfinv y",
            "-log erf'(x)",
            special.erfinv,
            lambda x, y: -_log_erf_slope(x),
            lambda y: jnp.abs(y) >= 1,
        ),
    ),
    "erfc": (
        Formula(
            "erfcinv y",
            "-log erf'(x)",
            lambda y: -special.ndtri(y / 2) / math.sqrt(2),
            lambda x, y: -_log_erf_slope(x),
            lambda y: outside_unit(y / 2),
        ),
    ),
    "erf_inv": (Formula("erf y", "log erf'(y)", special.erf, lambda x, y: _log_erf_slope(y), point=0.5),),
    "erfcinv": (Formula("erfc y", "log erf'(y)", special.erfc, lambda x, y: _log_erf_slope(y)),),
    "ndtr": (
        Formula(
            "ndtri y", "-log normal density(x)", special.ndtri, lambda x, y: -log_normal(x), outside_unit
        ),
    ),
    "ndtri": (
        Formula("ndtr y", "log normal density(y)", special.ndtr, lambda x, y: log_normal(y), point=0.5),
    ),
    "ndtri_exp": (
        Formula(
            "log_ndtr y",
            "log normal density(y) - x",
            log_normal_cdf,
            lambda x, y: log_slope_of_log_normal_cdf(y),
            point=-1.0,
        ),
    ),
    "log_ndtr": (
        _solved(Monotone(log_normal_cdf, -INF, INF, True), lambda y: y >= 0, log_slope_of_log_normal_cdf),
    ),
    "erfcx": (
        _solved(Monotone(lambda x: special.erfcx(x), -30, INF, False), lambda y: y <= 0, _log_erfcx_slope),
    ),
    "digamma": (
        _with_asymptote(
            _solved(Monotone(special.digamma, 0, INF, True), None, _log_trigamma, branch=positive_only),
            lambda y: y > 18,
            lambda y: bounded_exp(y) + 0.5,
            lambda y: y,
        ),
    ),
    "i1": (_solved(Monotone(special.i1, -INF, INF, True), None, _log_i1_slope),),
    "spence": (
        _solved(
            Monotone(special.spence, 0, INF, False),
            lambda y: y >= math.pi**2 / 6,
            _log_spence_slope,
            point=0.5,
        ),
    ),
    "expn": (
        None,
        _with_asymptote(
            _solved(
                Monotone(lambda x, n: expn(n, x), 0, 750, False),
                lambda y, n: (y <= 0) | (y * (n - 1) > 1),
                lambda x, n: jnp.log(minus_expn_slope(n, x)),
                fault=lambda n: (n < 0) | (n % 1 != 0),
            ),
            lambda y, n: (n == 1) & (y > 40),
            lambda y: jnp.exp(-y - np.euler_gamma),
            lambda y: -y - np.euler_gamma,
        ),
    ),
    "igamma": _gamma_cdf(True),
    "igammac": _gamma_cdf(False),
    "gammaincinv": _gamma_quantile("gammainc", 0),
    "gammainccinv": _gamma_quantile("gammaincc", 1),
    "regularized_incomplete_beta": (
        None,
        None,
        _distribution_function(
            lambda u, a, b: beta_tails(a, b, *log_sigmoids(u)),
            True,
            (nn.sigmoid, lambda x: jnp.log(x) - log1p(-x)),
            _log_beta_density,
            point=lambda a, b: a / (a + b),
            fault=lambda a, b: (a <= 0) | (b <= 0),
        ),
    ),
}
