"""Formulas for error functions, distribution functions and their inverses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.scipy import special

from ppl._src.inversion.roots import Monotone, root
from ppl._src.inversion.rules.exponential import outside_unit
from ppl._src.inversion.rules.formula import Formula, log_abs, positive_only, times_log
from ppl._src.inversion.rules.normal_tail import (
    FAR,
    log_normal,
    log_normal_cdf,
    log_slope_of_log_normal_cdf,
    mean_excess,
)
from ppl._src.staging.integrals import expn, minus_expn_slope

_LOG_ERF_SLOPE = math.log(2 / math.sqrt(math.pi))
INF = math.inf


def _log_erf_slope(x: Any) -> Any:
    return _LOG_ERF_SLOPE - jnp.square(x)


def _log_erfcx_slope(x: Any) -> Any:
    """The plain form cancels for large x."""
    root_2 = math.sqrt(2)
    far = root_2 * x > FAR
    z, near = jnp.where(far, root_2 * x, FAR), jnp.where(far, 0, x)
    excess = mean_excess(z)
    plain = jnp.log1p(-math.sqrt(math.pi) * near * special.erfcx(near))
    return _LOG_ERF_SLOPE + jnp.where(far, jnp.log(excess) - jnp.log(z + excess), plain)


def _log_trigamma(x: Any) -> Any:
    """By the recurrence, since 1 / x ** 2 overflows long before its logarithm does."""
    return jnp.log1p(x * (x * special.polygamma(1, x + 1))) - 2 * log_abs(x)


def _log_i1_slope(x: Any) -> Any:
    at_zero = x == 0
    ratio = jnp.where(at_zero, 0.5, special.i1e(x) / jnp.where(at_zero, 1, x))
    return jnp.abs(x) + jnp.log(special.i0e(x) - ratio)


def _log_spence_slope(x: Any) -> Any:
    away = jnp.where(x == 1, 2, x)
    return jnp.where(x == 1, (1 - x) / 2, jnp.log(jnp.log(away) / (away - 1)))


def _log_gamma_density(x: Any, a: Any) -> Any:
    return times_log(a - 1, x) - x - special.gammaln(a)


def _log_beta_density(x: Any, a: Any, b: Any) -> Any:
    return times_log(a - 1, x) + times_log(b - 1, 1 - x) - special.betaln(a, b)


def _solved(
    monotone: Monotone,
    outside: Callable[..., Any] | None,
    log_slope: Callable[..., Any],
    **more: Any,
) -> Formula:
    solve = functools.partial(root, monotone)
    return Formula("by bisection", "-log|f'(x)|", solve, lambda x, y, *c: -log_slope(x, *c), outside, **more)


def _gamma_cdf(cdf: Callable[..., Any], increasing: bool) -> tuple[None, Formula]:
    monotone = Monotone(lambda x, a: cdf(a, x), 0, INF, increasing)
    return None, _solved(
        monotone, outside_unit, _log_gamma_density, point=lambda a: a, fault=lambda a: a <= 0
    )


def _gamma_quantile(cdf: Callable[..., Any]) -> tuple[None, Formula]:
    ildj = lambda x, y, a: _log_gamma_density(y, a)
    text = f"{cdf.__name__}(c, y)"
    return None, Formula(
        text,
        "log gamma density(y)",
        lambda y, a: cdf(a, y),
        ildj,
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
    "digamma": (_solved(Monotone(special.digamma, 0, INF, True), None, _log_trigamma, branch=positive_only),),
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
        _solved(
            Monotone(lambda x, n: expn(n, x), 0, 750, False),
            lambda y, n: (y <= 0) | (y * (n - 1) > 1),
            lambda x, n: jnp.log(minus_expn_slope(n, x)),
            fault=lambda n: (n < 0) | (n % 1 != 0),
        ),
    ),
    "igamma": _gamma_cdf(special.gammainc, True),
    "igammac": _gamma_cdf(special.gammaincc, False),
    "gammaincinv": _gamma_quantile(special.gammainc),
    "gammainccinv": _gamma_quantile(special.gammaincc),
    "regularized_incomplete_beta": (
        None,
        None,
        _solved(
            Monotone(lambda x, a, b: special.betainc(a, b, x), 0, 1, True),
            outside_unit,
            _log_beta_density,
            point=lambda a, b: a / (a + b),
            fault=lambda a, b: (a <= 0) | (b <= 0),
        ),
    ),
}
