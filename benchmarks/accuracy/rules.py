"""Each elementwise rule's exact inverse, and where to try it."""

import functools

import jax.numpy as jnp
import mpmath as mp
from mpmath import exp, log, log1p, pi, sqrt

from benchmarks.accuracy.exact import (
    beta_tails,
    complement,
    gamma_tails,
    log_beta,
    log_normal,
    mills_ratio,
    normal_tails,
)
from benchmarks.accuracy.sweep import Case, above, between, crossed, positives, reals
from ppl._src.inversion.rules import arithmetic, elementwise


def _labelled():
    table = {name: row for name, row in elementwise.FORMULAS.items() if isinstance(name, str)}
    for name, row in (table | {"integer_pow (n = 4)": [arithmetic.integer_power(4)]}).items():
        for formula in dict.fromkeys(filter(None, row)):
            yield (name if len(set(row)) == 1 else f"{name}, operand {row.index(formula)}"), formula


FORMULAS = dict(_labelled())
ON_INTEGERS = {"not", "xor"}


def _ours(formula, y, *c):
    x = formula.solve(y, *c)
    ildj = jnp.zeros_like(y) + (formula.ildj(x, y, *c) if formula.ildj else 0)
    return x, ildj + (formula.scale_power * jnp.log(jnp.abs(c[0])) if formula.scale_power else 0)


def closed(inverse, grid, *known, ildj=None):
    """Unless it is given, the log-Jacobian is a difference quotient, taken with digits to spare."""

    def exact(y, *c):
        x, step = inverse(y, *c), min(abs(y), 1) * mp.mpf("1e-60")
        return x, ildj(y, *c) if ildj else log(abs(inverse(y + step, *c) - x) / step)

    return {"exact": exact, "rows": crossed(grid, *map(_as_tuple, known)), "digits": 60 if ildj else 800}


def _as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def solved(function, log_slope, grid, *known, scale=mp.sinh, bracket=(-712, 712), level=lambda y: y):
    """Bisects for the x = scale(u) at which a monotone function is `level(y)`, then takes secant steps."""

    def exact(y, *c):
        gap = lambda u: function(scale(u), *c) - level(y)
        low, high = map(mp.mpf, bracket)
        rising = gap(high) > gap(low)
        for _ in range(22):
            middle = (low + high) / 2
            low, high = (middle, high) if (gap(middle) < 0) == rising else (low, middle)
        at_low, at_high = gap(low), gap(high)
        for _ in range(6):
            if at_low != at_high:
                low, at_low, high = high, at_high, high - at_high * (high - low) / (at_high - at_low)
                at_high = gap(high)
        return scale(high), -log_slope(scale(high), *c)

    return {"exact": exact, "rows": crossed(lambda info: grid(info)[::2], *map(_as_tuple, known))}


def negatives(info):
    return -positives(info)


def only(grid, keep):
    return lambda info: [y for y in grid(info) if keep(y)]


def log_cosh(y):
    return abs(y) + log1p(exp(-2 * abs(y))) - log(2)


def log_erf_slope(x):
    return log(2 / sqrt(pi)) - x * x


def log_gamma(x, a):
    return (a - 1) * log(x) - x - mp.loggamma(a)


def log_cdf(x):
    return normal_tails(x)[0]


def log_hazard(x):
    return -log(mills_ratio(-x)) if x < 0 else log_normal(x) - log_cdf(x)


def log_odds(log_tails):
    return log_tails[0] - log_tails[1]


def logit(y):
    return log(y) - log1p(-y)


def erfcx(x):
    return mills_ratio(sqrt(2) * x) * sqrt(2 / pi)


def log_erfcx_slope(x):
    return log(2 / sqrt(pi) - 2 * x * erfcx(x)) if x < 1e8 else -log(sqrt(pi) * x * x)


def gamma_root(sign):
    function = lambda x, a: sign * log_odds(gamma_tails(a, x))
    return solved(function, log_gamma, ABOVE_UNDERFLOW, *SHAPES, scale=exp, bracket=(-1e4, 20), level=logit)


def gamma_cdf(side):
    return closed(
        lambda y, a: exp(gamma_tails(a, y)[side]),
        lambda info: [*MODERATE(info), 280, 310],
        *SHAPES,
        ildj=log_gamma,
    )


SCALES, SHAPES, UNIT, SIGNED_UNIT = (-3.7, 1e-20, 1e20), (0.7, 4.5, 300), between(0, 1), between(-1, 1)
MODERATE = only(positives, lambda y: y < 1e6)
ABOVE_UNDERFLOW = only(UNIT, lambda y: y > 1e-25)
signed_unit = lambda info: [*SIGNED_UNIT(info), *only(reals, lambda y: abs(y) < 0.1)(info)]
quarter_turns = lambda info: [1.5707 * y for y in signed_unit(info)]
elu = lambda y, c: y if y > 0 else log1p(y / c)
box_cox = lambda undo: lambda y, c: undo(log1p(c * y) / c)

_TABLE = {
    "neg": closed(lambda y: -y, reals),
    "abs": closed(lambda y: y, positives),
    **dict.fromkeys(["add", "add_any"], closed(lambda y, c: y - c, reals, *SCALES)),
    "sub, operand 0": closed(lambda y, c: y + c, reals, *SCALES),
    "sub, operand 1": closed(lambda y, c: c - y, reals, *SCALES),
    "mul": closed(lambda y, c: y / c, reals, *SCALES),
    "div, operand 0": closed(lambda y, c: y * c, reals, *SCALES),
    "div, operand 1": closed(lambda y, c: c / y, reals, *SCALES),
    "square": closed(sqrt, positives),
    "integer_pow (n = 4)": closed(lambda y: y**0.25, positives),
    "sqrt": closed(lambda y: y**2, positives),
    "rsqrt": closed(lambda y: y**-2, positives),
    "cbrt": closed(lambda y: y**3, reals),
    "pow, operand 0": closed(lambda y, c: y ** (1 / c), positives, -2.5, 0.1, 1.001, 30),
    "pow, operand 1": closed(lambda y, c: log(y) / log(c), positives, 1e-9, 1.001, 10),
    "hypot": closed(lambda y, c: sqrt(y * y - c * c), above(3), -3, 1e-30),
    "exp": closed(log, positives),
    "exp2": closed(lambda y: log(y, 2), positives),
    "expm1": closed(log1p, lambda info: [*signed_unit(info), *positives(info)]),
    "log": closed(exp, reals, ildj=lambda y: y),
    "log2": closed(lambda y: exp(y * log(2)), reals, ildj=lambda y: y * log(2) + log(log(2))),
    "log1p": closed(mp.expm1, reals, ildj=lambda y: y),
    "logaddexp": closed(lambda y, c: y + log(-mp.expm1(c - y)), positives, 0, -3, -1e4),
    "log1mexp": closed(lambda y: -complement(y), negatives, ildj=lambda y: y - complement(y)),
    "logistic": closed(logit, UNIT),
    "logit": closed(mp.sigmoid, reals, ildj=lambda y: -2 * log_cosh(y / 2) - log(4)),
    "soft_sign": closed(lambda y: y / (1 - abs(y)), signed_unit),
    "leaky_relu, operand 0": closed(lambda y, c: y if y > 0 else y / c, reals, 0.01),
    "elu, operand 0": closed(elu, signed_unit, 1, 1.7),
    "celu, operand 0": closed(lambda y, c: y if y > 0 else c * elu(y, c), signed_unit, 1, 1.7),
    "squareplus, operand 0": closed(lambda y, c: y - c / (4 * y), positives, 4, 1e-6),
    "boxcox, operand 0": closed(box_cox(exp), signed_unit, -1, 1e-9, 0.3, 1),
    "boxcox1p, operand 0": closed(box_cox(mp.expm1), signed_unit, -1, 1e-9, 0.3, 1),
    "sin": closed(mp.asin, signed_unit),
    "cos": closed(mp.acos, signed_unit),
    "tan": closed(mp.atan, reals),
    "asin": closed(mp.sin, quarter_turns),
    "acos": closed(mp.cos, between(0, 3.1415), ildj=lambda y: log(mp.sin(y))),
    "atan": closed(mp.tan, quarter_turns),
    "atan2, operand 0": closed(lambda y, c: c * mp.tan(y), quarter_turns, 3.7),
    "atan2, operand 1": closed(lambda y, c: c / mp.tan(y), between(0, 3.1415), 3.7),
    "sinh": closed(mp.asinh, reals),
    "cosh": closed(mp.acosh, above(1)),
    "tanh": closed(mp.atanh, signed_unit),
    "asinh": closed(mp.sinh, reals, ildj=log_cosh),
    "acosh": closed(mp.cosh, positives, ildj=lambda y: y + log(-mp.expm1(-2 * y) / 2)),
    "atanh": closed(mp.tanh, reals, ildj=lambda y: -2 * log_cosh(y)),
    "erf": closed(mp.erfinv, signed_unit, ildj=lambda y: -log_erf_slope(mp.erfinv(y))),
    "erfc": solved(
        lambda x: log_odds(normal_tails(-sqrt(2) * x)),
        log_erf_slope,
        between(0, 2),
        level=lambda y: logit(y / 2),
    ),
    "erf_inv": closed(mp.erf, reals, ildj=log_erf_slope),
    "erfcinv": closed(lambda y: 2 * exp(log_cdf(-sqrt(2) * y)), reals, ildj=log_erf_slope),
    "ndtr": solved(lambda x: log_odds(normal_tails(x)), log_normal, UNIT, level=logit),
    "ndtri": closed(lambda y: exp(log_cdf(y)), reals, ildj=log_normal),
    "ndtri_exp": closed(log_cdf, reals, ildj=log_hazard),
    "log_ndtr": solved(
        lambda x: log(-log_cdf(x)), log_hazard, negatives, bracket=(-400, 5), level=lambda y: log(-y)
    ),
    "erfcx": solved(lambda x: log(erfcx(x)), log_erfcx_slope, positives, bracket=(-4.5, 712), level=log),
    "digamma": solved(
        mp.digamma,
        lambda x: log(mp.psi(1, x)),
        only(reals, lambda y: y < 1e3),
        scale=exp,
        bracket=(-712, 1e3),
    ),
    "i1": solved(
        lambda x: log(mp.besseli(1, x)),
        lambda x: log(mp.besseli(0, x) - mp.besseli(1, x) / x),
        positives,
        scale=exp,
        bracket=(-712, 7),
        level=log,
    ),
    "spence": solved(
        lambda x: mp.re(mp.polylog(2, 1 - x)),
        lambda x: log(log(x) / (x - 1)),
        lambda _: [-3e3, -3e3, -200, -200, -9, -9, -1e-3, -1e-3, 0.2, 0.2, 1.6, 1.6, 1.6449],
        scale=exp,
        bracket=(-41, 90),
    ),
    "expn, operand 1": solved(
        lambda x, n: log(mp.expint(n, x)),
        lambda x, n: log(mp.expint(n - 1, x)),
        only(positives, lambda y: y < 1e3),
        0,
        1,
        scale=exp,
        bracket=(-1e3, 7),
        level=log,
    )
    | {"whole": (1,)},
    "igamma, operand 1": gamma_root(1),
    "igammac, operand 1": gamma_root(-1),
    "gammaincinv, operand 1": gamma_cdf(0),
    "gammainccinv, operand 1": gamma_cdf(1),
    "regularized_incomplete_beta, operand 2": solved(
        lambda x, a, b: log_odds(beta_tails(a, b, x / (1 - x))),
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta(a, b),
        ABOVE_UNDERFLOW,
        (0.7, 2.5),
        (12, 0.8),
        (300, 900),
        scale=mp.sigmoid,
        bracket=(-200, 70),
        level=logit,
    ),
}

CASES = {
    name: Case(("x", "log-Jacobian"), functools.partial(_ours, FORMULAS[name]), **entry)
    for name, entry in _TABLE.items()
}
