"""Every elementwise formula against mpmath: tails, float32, values outside the range, and derivatives."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import special

import ppl
from ppl._src.inversion.rules import elementwise
from tests.inversion.oracles import assert_close, run


@dataclasses.dataclass
class Row:
    f: Callable
    exact: Callable
    inputs: Sequence[
        float
    ]  # the first two are ordinary; of the rest, each dtype takes those that it can hold
    outside: Sequence[float] = ()
    ulps: float = 64  # larger where JAX's own function is less accurate


def ndtri(p):
    return mp.sqrt(2) * mp.erfinv(2 * p - 1)


def gamma_cdf(x):
    return mp.gammainc(2.5, 0, x, regularized=True)


def gamma_survival(x):
    return mp.gammainc(2.5, x, regularized=True)


def solved(g, start):
    return lambda x: mp.findroot(lambda y: g(y) - x, start)


def softplus(x):
    return mp.log1p(mp.exp(x))


def odd(g):
    return lambda x: mp.sign(x) * g(abs(x))


def of(module, name):
    """None for a function that this version of JAX lacks."""
    return getattr(module, name, None)


def given(function, *, first=(), last=()):
    return function and (
        lambda x: function(*(jnp.full_like(x, c) for c in first), x, *(jnp.full_like(x, c) for c in last))
    )


LINE = (0.75, -1.25, 1e-12, -1e-12, 4.0, -4.0, 9.0, -9.0, 30.0, -30.0, 80.0, -80.0, 600.0, -600.0)
RAY = (0.75, 2.5, 1e-30, 1e-8, 1e8, 1e15, 1e30, 1e100, 1e200)
WIDE = (0.75, -1.25, *RAY[2:], *(-x for x in RAY[2:]))
SIGNED_UNIT = (0.25, -0.75, 1e-12, 1 - 2**-20, 2**-20 - 1, 1 - 2**-45)
UNIT = (0.25, 0.75, 1e-30, 1e-8, 1 - 2**-20, 1 - 2**-45)
PI = math.pi

ROWS = {
    "neg": Row(lambda x: -x, lambda x: -x, WIDE),
    "add, sub": Row(lambda x: 4 - (1 + ((x + 0.5) - 0.25)), lambda x: 2.75 - x, LINE[:2]),
    "mul, div": Row(lambda x: -3 * (x * 0.5) / 7, lambda x: -3 * x / 14, WIDE),
    "c / x": Row(lambda x: -3 / x, lambda x: -3 / x, WIDE, [0]),
    "reciprocal": Row(jnp.reciprocal, lambda x: 1 / x, WIDE, [0]),
    "abs": Row(jnp.abs, abs, RAY, [-1]),
    "square": Row(jnp.square, lambda x: x**2, RAY, [-1]),
    "x * x": Row(lambda x: x * x, lambda x: x**2, RAY, [-1]),
    "x ** 3": Row(lambda x: x**3, lambda x: x**3, WIDE),
    "x ** 5": Row(lambda x: x**5, lambda x: x**5, WIDE),
    "x ** -2": Row(lambda x: x**-2, lambda x: x**-2, RAY, [0, -1]),
    "x ** -3": Row(lambda x: x**-3, lambda x: x**-3, WIDE, [0]),
    "x ** 2.5": Row(lambda x: x**2.5, lambda x: x**2.5, RAY, [-1]),
    "x ** 3.0": Row(lambda x: x**3.0, lambda x: x**3, WIDE),
    "x ** -0.5": Row(lambda x: x**-0.5, lambda x: x**-0.5, RAY, [0, -1]),
    "3 ** x": Row(lambda x: 3.0**x, lambda x: 3**x, LINE, [0, -1]),
    "0.5 ** x": Row(lambda x: 0.5**x, lambda x: 0.5**x, LINE, [0, -1]),
    "sqrt": Row(jnp.sqrt, mp.sqrt, RAY, [-1]),
    "rsqrt": Row(lax.rsqrt, lambda x: x**-0.5, RAY, [0, -1]),
    "cbrt": Row(jnp.cbrt, odd(mp.cbrt), WIDE),
    "hypot": Row(lambda x: jnp.hypot(x, -2.0), lambda x: mp.hypot(x, 2), (*RAY[:2], *RAY[4:]), [1.9, -3]),
    "exp": Row(jnp.exp, mp.exp, LINE, [0, -1]),
    "exp2": Row(jnp.exp2, lambda x: 2**x, LINE, [0, -1]),
    "exp2m1": Row(of(lax, "exp2m1"), lambda x: 2**x - 1, LINE[:11], [-1, -2]),
    "expm1": Row(jnp.expm1, mp.expm1, LINE[:11], [-1, -2]),
    "log": Row(jnp.log, mp.log, RAY),
    "log2": Row(jnp.log2, lambda x: mp.log(x, 2), RAY),
    "log2p1": Row(of(lax, "log2p1"), lambda x: mp.log(1 + x, 2), RAY),
    "log10": Row(jnp.log10, mp.log10, RAY),
    "log1p": Row(jnp.log1p, mp.log1p, (*RAY, -0.5, 2**-20 - 1)),
    "logaddexp": Row(lambda x: jnp.logaddexp(1.0, x), lambda x: 1 + softplus(x - 1), LINE[:9], [1, 0]),
    "logaddexp2": Row(lambda x: jnp.logaddexp2(x, 1.0), lambda x: mp.log(2**x + 2, 2), LINE[:9], [1, 0]),
    "softplus": Row(nn.softplus, softplus, (*LINE, 1e30), [0, -1]),
    "log_sigmoid": Row(nn.log_sigmoid, lambda x: -softplus(-x), LINE, [0, 1]),
    "log1mexp": Row(nn.log1mexp, lambda x: mp.log1p(-mp.exp(-x)), (*RAY[:4], 30, 600), [0, 1]),
    "sigmoid": Row(nn.sigmoid, mp.sigmoid, (*LINE[:12], -600), [0, 1, 2]),
    "expit": Row(special.expit, mp.sigmoid, LINE[:8], [-1]),
    "logit": Row(special.logit, lambda x: mp.log(x / (1 - x)), UNIT),
    "soft_sign": Row(nn.soft_sign, lambda x: x / (1 + abs(x)), LINE, [1, -1, 2]),
    "leaky_relu": Row(nn.leaky_relu, lambda x: x if x > 0 else x / 100, WIDE),
    "elu": Row(lambda x: nn.elu(x, 2.0), lambda x: x if x > 0 else 2 * mp.expm1(x), LINE[:13], [-2, -3]),
    "celu": Row(lambda x: nn.celu(x, 2.0), lambda x: x if x > 0 else 2 * mp.expm1(x / 2), LINE[:13], [-2]),
    "selu": Row(
        nn.selu,
        lambda x: 1.0507009873554805 * (x if x > 0 else 1.6732632423543772 * mp.expm1(x)),
        LINE[:13],
        [-2],
    ),
    "squareplus": Row(nn.squareplus, lambda x: (x + mp.sqrt(x**2 + 4)) / 2, (*LINE, 1e15, -1e15), [0, -1]),
    "boxcox": Row(lambda x: special.boxcox(x, -0.5), lambda x: 2 - 2 * x**-0.5, RAY[:6], [2, 3]),
    "boxcox at 0": Row(lambda x: special.boxcox(x, 0.0), mp.log, RAY),
    "boxcox1p": Row(lambda x: special.boxcox1p(x, 0.5), lambda x: 2 * mp.sqrt(1 + x) - 2, RAY, [-2, -3]),
    "xlogy": Row(lambda x: special.xlogy(3.0, x), lambda x: 3 * mp.log(x), RAY),
    "xlog1py": Row(lambda x: special.xlog1py(x, 3.0), lambda x: x * mp.log(4), WIDE),
    "fma": Row(given(of(lax, "fma"), first=[2], last=[1]), lambda x: 2 * x + 1, LINE[:2]),
    "fmuladd": Row(given(of(lax, "fmuladd"), first=[2, 3]), lambda x: 6 + x, LINE[:2]),
    "one_minus_square": Row(of(lax, "one_minus_square"), lambda x: 1 - x**2, RAY[:2], [1.5]),
    "sin": Row(jnp.sin, mp.sin, (0.75, -1.25, 1e-12, 1.57), [1.5, -1.5]),
    "cos": Row(jnp.cos, mp.cos, (0.75, 2.5, 1e-3, 1e-12, 3.14), [1.5, -1.5]),
    "tan": Row(jnp.tan, mp.tan, (0.75, -1.25, 1e-12, 1.5707)),
    "asin": Row(jnp.arcsin, mp.asin, SIGNED_UNIT, [1.6, -1.6]),
    "acos": Row(jnp.arccos, mp.acos, SIGNED_UNIT, [-0.1, 3.2]),
    "atan": Row(jnp.arctan, mp.atan, (*LINE, 1e8, -1e30), [1.6, -1.6]),
    "atan2(x, 2)": Row(lambda x: jnp.arctan2(x, 2.0), lambda x: mp.atan2(x, 2), LINE, [1.6, 7]),
    "atan2(x, -2)": Row(
        lambda x: jnp.arctan2(x, -2.0), lambda x: mp.atan2(x, -2), (0.75, -1.25, 80), [1.5, 4]
    ),
    "atan2(-2, x)": Row(lambda x: jnp.arctan2(-2.0, x), lambda x: mp.atan2(-2, x), (*LINE, 1e15), [0, 1, -4]),
    "sinpi": Row(of(lax, "sinpi"), mp.sinpi, (0.25, -0.375, 1e-12), [1.5]),
    "cospi": Row(of(lax, "cospi"), mp.cospi, (0.25, 0.875), [1.5]),
    "tanpi": Row(of(lax, "tanpi"), lambda x: mp.tan(mp.pi * x), (0.25, -0.375)),
    "asinpi": Row(of(lax, "asinpi"), lambda x: mp.asin(x) / mp.pi, SIGNED_UNIT[:3], [0.6]),
    "acospi": Row(of(lax, "acospi"), lambda x: mp.acos(x) / mp.pi, SIGNED_UNIT[:3], [-0.1, 1.1]),
    "atanpi": Row(of(lax, "atanpi"), lambda x: mp.atan(x) / mp.pi, LINE, [0.6]),
    "atan2pi": Row(given(of(lax, "atan2pi"), last=[2]), lambda x: mp.atan2(x, 2) / mp.pi, LINE, [0.6]),
    "deg2rad": Row(jnp.deg2rad, mp.radians, WIDE),
    "sinh": Row(jnp.sinh, mp.sinh, LINE),
    "cosh": Row(jnp.cosh, mp.cosh, (0.75, 2.5, 1e-3, 1e-12, 80, 600), [0.5, -2]),
    "tanh": Row(jnp.tanh, mp.tanh, LINE[:12], [1, -1, 2]),
    "asinh": Row(jnp.arcsinh, mp.asinh, WIDE),
    "acosh": Row(jnp.arccosh, mp.acosh, (1.25, 2.5, 1 + 2**-20, *RAY[4:]), [-1]),
    "atanh": Row(jnp.arctanh, mp.atanh, SIGNED_UNIT),
    "erf": Row(special.erf, mp.erf, (*LINE[:8], 3.0), [1, -1, 2]),
    "erfc": Row(special.erfc, mp.erfc, (*LINE[:8], 25), [0, 2, -1]),
    "erf_inv": Row(special.erfinv, mp.erfinv, SIGNED_UNIT),
    "erfcinv": Row(of(special, "erfcinv"), lambda x: mp.erfinv(1 - x), UNIT),
    "erfcx": Row(special.erfcx, lambda x: mp.exp(x**2) * mp.erfc(x), (*LINE[:9], -25, 600, 1e8), [0, -1]),
    "ndtr": Row(special.ndtr, mp.ncdf, (*LINE[:8], -12, -35), [0, 1, 2]),
    "ndtri": Row(special.ndtri, ndtri, UNIT),
    "ndtri_exp": Row(of(special, "ndtri_exp"), lambda x: ndtri(mp.exp(x)), (-0.75, -2.5, -1e-12, -30, -210)),
    "log_ndtr": Row(
        special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), (*LINE[:8], 7, -11, -21, -600, -1e8), [0, 1]
    ),
    "digamma": Row(special.digamma, mp.digamma, RAY[:6]),
    "i1": Row(special.i1, lambda x: mp.besseli(1, x), LINE[:12]),
    "spence": Row(special.spence, lambda x: mp.polylog(2, 1 - x).real, (0.75, 2.5, 0.125, 1e8), [1.7]),
    "exp1": Row(special.exp1, mp.e1, (0.75, 2.5, 0.02, 0.99, 1.01, 30), [0, -1]),
    "expn": Row(lambda x: special.expn(3, x), lambda x: mp.expint(3, x), (0.75, 2.5, 30), [0, 0.6]),
    "expn of order 0": Row(lambda x: special.expn(0, x), lambda x: mp.exp(-x) / x, (0.75, 2.5), [0]),
    "gammainc": Row(lambda x: special.gammainc(2.5, x), gamma_cdf, (0.75, 2.5, 1e-8, 12), [0, 1, 2]),
    "gammaincc": Row(lambda x: special.gammaincc(2.5, x), gamma_survival, (0.75, 2.5, 30, 600), [0, 1, 2]),
    "gammaincinv": Row(given(of(special, "gammaincinv"), first=[2.5]), solved(gamma_cdf, 2), UNIT[:2], [-1]),
    "gammainccinv": Row(
        given(of(special, "gammainccinv"), first=[2.5]), solved(gamma_survival, 2), UNIT[:2], [-1]
    ),
    "betainc": Row(
        lambda x: special.betainc(2.5, 0.5, x),
        lambda x: mp.betainc(2.5, 0.5, 0, x, regularized=True),
        UNIT,
        [0, 1],
    ),
}
AVAILABLE = [name for name, row in ROWS.items() if row.f]


def truth(row, dtype):
    """For each input: x, y, the slope and the ILDJ's derivative in y."""
    limits, found = np.finfo(dtype), []
    holds = lambda value: limits.tiny / limits.eps < abs(value) < limits.max * limits.eps
    with mp.workdps(130), np.errstate(over="ignore"):
        for x in dict.fromkeys(float(dtype(x)) for x in row.inputs):
            if not holds(x) or (abs(x) == 1 and x not in row.inputs):
                continue
            step = abs(mp.mpf(x)) * mp.mpf(10) ** -22
            below, y, above = (row.exact(x + k * step) for k in (-1, 0, 1))
            slope, bend = (above - below) / (2 * step), (above - 2 * y + below) / step**2
            if holds(y):
                found.append(
                    [x, y, 1 / slope, y / slope, -mp.log(abs(slope)), -bend / slope**2, -y * bend / slope**2]
                )
    return np.array(found, float).T


def check_values(row, dtype, expected, found):
    """The error allowed is that of changing y by a few ulps."""
    x, _, _, x_sensitivity, ildj, _, ildj_sensitivity = expected
    (got_x, got_ildj), fldj = found
    tolerance = row.ulps * np.finfo(dtype).eps
    assert got_x.dtype == got_ildj.dtype == fldj.dtype == dtype
    saturated = tolerance * abs(ildj_sensitivity) > 0.5  # y has rounded to the end of the range, or nearly
    ok = abs(got_x - x) <= tolerance * (abs(x) + abs(x_sensitivity))
    assert (ok | saturated).all(), f"inverse {got_x[~ok]} for {x[~ok]}"
    ok = abs(got_ildj - ildj) <= tolerance * (1 + abs(ildj) + abs(ildj_sensitivity))
    assert (ok | saturated).all(), f"ILDJ {got_ildj[~ok]} for {ildj[~ok]} at {x[~ok]}"
    # The forward direction has the exact x, so saturation is no excuse.
    ok = abs(fldj + ildj) <= tolerance * (1 + abs(ildj) + abs(x * ildj_sensitivity / x_sensitivity))
    assert ok.all(), f"FLDJ {fldj[~ok]} for {-ildj[~ok]} at {x[~ok]}"


@pytest.mark.parametrize("name", AVAILABLE)
def test_formula(name):
    row = ROWS[name]
    inverse = ppl.inverse_and_ildj(row.f, reduce_ildj=False)
    forward = ppl.forward_and_fldj(row.f, reduce_fldj=False)
    double, single = truth(row, np.float64), truth(row, np.float32)
    count = double.shape[1]

    def derived(x, y, x32, y32):
        results, pull_back = jax.vjp(inverse, y)
        (slopes,) = pull_back((jnp.ones_like(y), jnp.full_like(y, PI)))
        return results, slopes, forward(x)[1], (inverse(y32), forward(x32)[1])

    outputs = np.concatenate([double[1], row.outside, [np.nan]])
    (x, ildj), slopes, fldj, in_float32 = run(derived, double[0], outputs, *single[:2].astype(np.float32))
    check_values(row, np.float64, double, ((x[:count], ildj[:count]), fldj))
    check_values(row, np.float32, single, in_float32)
    assert_close(slopes[:2], double[2, :2] + PI * double[5, :2])
    assert np.isnan(x[count:]).all()
    assert (ildj[count:-1] == -np.inf).all() and ildj[-1] != -np.inf
    assert (slopes[count:-1] == 0).all()


def test_every_formula_has_a_row():
    staged = (ppl.stage(ROWS[name].f)(np.ones(2))[0] for name in AVAILABLE)
    used = {equation.primitive.name for jaxpr in staged for equation in jaxpr.eqns}
    tested_elsewhere = {"not", "xor", "add_any", "expn"}  # JAX 0.10 stages `expn` inside a derivative rule
    names = {name for name in (*elementwise.FORMULAS, *elementwise.COMPOSITIONS) if isinstance(name, str)}
    absent = {name for name, row in ROWS.items() if not row.f} | {"log2"}  # a primitive only in JAX 0.12
    assert names - used - absent - tested_elsewhere == set()


# The function of x and a known value; values of it that are ordinary; and ones that make it many-to-one.
WITH_A_PARAMETER = {
    "mul": (lambda x, c: x * c, [2.0, -0.5], [0.0]),
    "div": (lambda x, c: x / c, [2.0, -0.5], [0.0]),
    "c / x": (lambda x, c: c / x, [2.0, -0.5], [0.0]),
    "exp(c) * x": (lambda x, c: x * jnp.sqrt(jnp.exp(c)) / -jnp.exp(2 * c), [2.0, -0.5], []),
    "x ** c": (lambda x, c: x**c, [2.0, 1.0, -0.5], [0.0]),
    "c ** x": (lambda x, c: c**x, [2.0, 0.5], [1.0, 0.0, -2.0]),
    "hypot": (jnp.hypot, [2.0, -0.5], []),
    "atan2": (jnp.arctan2, [2.0, -0.5], [0.0]),
    "logaddexp": (jnp.logaddexp, [2.0, -0.5], []),
    "leaky_relu": (lambda x, c: nn.leaky_relu(-x, c), [2.0, 0.5], [0.0, -1.0]),
    "elu": (lambda x, c: nn.elu(-x, c), [2.0, 0.5], [0.0, -1.0]),
    "celu": (lambda x, c: nn.celu(-x, c), [2.0, -0.5], [0.0]),
    "squareplus": (nn.squareplus, [2.0, 0.5], [0.0]),
    "gammainc": (lambda x, c: special.gammainc(c, x), [2.0, 1.0, 0.5], [0.0, -1.0]),
}


@pytest.mark.parametrize("name", WITH_A_PARAMETER)
def test_gradient_in_a_known_operand_and_faults_at_run_time(name):
    f, ordinary, faulty = WITH_A_PARAMETER[name]

    def derived(x, c):
        y = f(x, c)
        found = jax.jvp(lambda c: ppl.inverse_and_ildj(lambda x: f(x, c))(y), (c,), (1.0,))
        slope = jax.grad(f)
        drift = -jax.grad(f, 1)(x, c) / slope(x, c)
        ildj = jax.jvp(lambda x, c: -jnp.log(jnp.abs(slope(x, c))), (x, c), (drift, 1.0))
        return found, ((x, ildj[0]), (drift, ildj[1]))

    found, expected = run(jax.vmap(derived, (None, 0)), 0.7, np.array(ordinary + faulty))
    head = lambda tree: jax.tree.map(lambda array: array[: len(ordinary)], tree)
    assert_close(head(found), head(expected))
    assert np.isnan(np.array(found[0])[:, len(ordinary) :]).all()


@pytest.mark.parametrize("shift", [0, 1])
def test_box_cox_is_smooth_in_its_power_at_zero(shift):
    f = (special.boxcox, special.boxcox1p)[shift]
    both = lambda c: jnp.stack(ppl.inverse_and_ildj(lambda x: f(x, c))(0.8))
    powers = np.array([0.0, 1e-12, -1e-6, 1e-3, 0.011, -0.1])
    found = run(jax.vmap(lambda c: [both(c), jax.jacfwd(both)(c), jax.jacfwd(jax.jacfwd(both))(c)]), powers)
    log_x = lambda c: mp.log1p(c * 0.8) / c if c else mp.mpf(0.8)
    exact = (lambda c: mp.exp(log_x(c)) - shift, lambda c: (1 - c) * log_x(c))
    with mp.workdps(60):
        expected = [np.array([[mp.diff(g, c, n) for g in exact] for c in powers], float) for n in range(3)]
    assert_close(found, expected)
