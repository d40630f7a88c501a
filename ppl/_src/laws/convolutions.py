"""Laws of the sum of two unlike draws, each times a scale that may have either sign."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ppl._src.analysis.intervals import POSITIVE, Interval, product, total
from ppl._src.laws.cdfs.building import on_positives, piecewise
from ppl._src.laws.cdfs.special import log_mills_difference
from ppl._src.laws.continuous import GAMMA
from ppl._src.laws.discrete import POISSON
from ppl._src.laws.law import Atom, Law, LogTails, Support, positive, safe_log
from ppl._src.laws.logspace import Pair, certain, either, log_add, log_minus
from ppl._src.special.incomplete import gamma_tails
from ppl._src.special.logarithms import LOG_2, from_one_tail, from_smaller, log_complement
from ppl._src.special.nodes import log_integral, log_series, of_one_type, peak_of, with_forward_slopes
from ppl._src.special.normal import (
    FAR,
    log_mills_ratio,
    log_normal,
    log_normal_beyond,
    log_normal_cdf,
    log_slope_of_log_normal_cdf,
)

Function = Callable[..., Any]


def _normal_plus(name: str, log_density: Function, log_tails: Function, mean: float) -> Law:
    """The law of `s z + t v`, from functions of x and t > 0 that take s to be 1. `mean` is that of v."""

    def standard(x: Any, s: Any, t: Any) -> tuple[Any, Any, Any]:
        """Where t is zero, a shift by its mean leaves the right slope."""
        x = (x - jnp.where(t == 0, mean * t, 0)) / jnp.abs(s)
        return x, jnp.where(t < 0, -x, x), jnp.where(t == 0, 1, jnp.abs(t / s))

    def scored(x: Any, s: Any, t: Any) -> Any:
        plain, turned, ratio = standard(x, s, t)
        return jnp.where(t == 0, log_normal(plain), log_density(turned, ratio)), -jnp.log(jnp.abs(s))

    def tails(x: Any, s: Any, t: Any) -> Pair:
        plain, turned, ratio = standard(x, s, t)
        found = log_tails(*jnp.broadcast_arrays(turned, ratio))
        return either(
            t == 0, (log_normal_cdf(plain), log_normal_cdf(-plain)), either(t < 0, found[::-1], found)
        )

    return Law(name, scored, invalid=lambda s, t: s == 0, log_tails=piecewise(tails))


def _exponential_term(x: Any, t: Any) -> Any:
    """log(t p(x)) for z + t E."""
    gap = 1 / t - x
    by_ratio = log_normal(x) + log_mills_ratio(jnp.where(gap > 0, gap, 0))
    return jnp.where(gap > 0, by_ratio, (0.5 / t - x) / t + log_normal_cdf(jnp.where(gap > 0, 0, -gap)))


def _exponential_tails(x: Any, t: Any) -> Pair:
    term, near = _exponential_term(x, t), jnp.where(x < FAR, x, 0)
    lower = jnp.where(
        x < FAR, log_normal(near) + log_mills_difference(-near, 1 / t), log_minus(log_normal_cdf(x), term)
    )
    return from_smaller(lower, log_add(log_normal_cdf(-x), term))


def _skew(x: Any, t: Any) -> Any:
    width = jnp.hypot(1, t)
    return LOG_2 - jnp.log(width) + log_normal(x / width) + log_normal_cdf(t * (x / width))


@with_forward_slopes
def _short_side(u: Any, slant: Any) -> Any:
    """log P(X < -u) for a standard skew normal, and u >= 0."""
    edge = log_normal_cdf(-slant * u)
    fall = lambda s: -s * (u + s / 2) + jnp.minimum(log_normal_cdf(-slant * (u + s)) - edge, 0)
    slope = u + slant * jnp.exp(log_slope_of_log_normal_cdf(-slant * u))
    return LOG_2 + log_normal(u) + edge + log_integral(fall, slope, jnp.hypot(1, slant))


def _skew_tails(x: Any, t: Any) -> Pair:
    """The densities at x and -x add up to a half-normal's."""
    u = jnp.where(x < 0, -x, x) / jnp.hypot(1, t)
    short = _short_side(u, t)
    lower = jnp.where(u < 1, jnp.log(lax.erf(u / math.sqrt(2)) + jnp.exp(short) + (x < 0)), 0)
    upper = log_minus(LOG_2 + log_normal_beyond(u), short)
    return either(x < 0, from_one_tail(short, True), from_smaller(lower, upper))


def _log_mean_decay(d: Any) -> Any:
    """log((1 - exp(-d)) / d) for d >= 0."""
    is_small = d < 0.05
    small, large = jnp.where(is_small, d, 0), jnp.where(is_small, 1, d)
    square = small * small
    series = square * (1 / 24 - square * (1 / 2880 - square / 181440)) - small / 2
    return jnp.where(is_small, series, log_complement(-large) - jnp.log(large))


def _two_exponentials(x: Any, a: Any, b: Any) -> tuple[Any, Pair]:
    """The log density and the log tails of `a E + b F`."""
    a, b = jnp.where(jnp.abs(a) < jnp.abs(b), b, a), jnp.where(jnp.abs(a) < jnp.abs(b), a, b)
    x, is_turned, is_opposed, a, b = jnp.where(a < 0, -x, x), a < 0, a * b < 0, jnp.abs(a), jnp.abs(b)
    side = jnp.where(x < 0, b, a)
    decay = jnp.where(x < 0, x, -x) / side
    opposed = decay - jnp.log(a + b), from_one_tail(decay - jnp.log1p(jnp.where(x < 0, a, b) / side), x < 0)
    slow, fast = (jnp.where(x > 0, x, 1) / scale for scale in (a, b))
    mean = _log_mean_decay(fast - slow)
    # Near zero, the CDF is a double power series. Further on, the fast stage only delays the slow one.
    near = [jnp.where(fast < 1, rate, 0.5) for rate in (slow, fast)]
    series, power, whole = jnp.zeros_like(x), jnp.ones_like(x), jnp.ones_like(x)
    for n in range(18):
        series = series + (-1) ** n / math.factorial(n + 2) * whole
        power = power * near[0]
        whole = whole * near[1] + power
    delayed = log_minus(log_complement(-slow), jnp.log(slow) - slow + mean)
    lower = jnp.where(fast < 1, jnp.log(near[0]) + jnp.log(near[1] * series), delayed)
    tails = either(x <= 0, (-jnp.inf, 0.0), from_smaller(lower, jnp.log1p(slow * jnp.exp(mean)) - slow))
    density = jnp.where(x <= 0, -jnp.inf, jnp.log(fast / a) - slow + mean)
    tails = either(is_opposed, opposed[1], tails)
    return jnp.where(is_opposed, opposed[0], density), either(is_turned, tails[::-1], tails)


def _one_or_two(x: Any, a: Any, b: Any) -> tuple[Any, Pair]:
    """One of the scales may be zero."""
    is_one, scale = (a == 0) | (b == 0), jnp.where(a + b == 0, 1, a + b)
    density, tails = _two_exponentials(x, *(jnp.where(is_one, 1, own) for own in (a, b)))
    decay = jnp.where(is_one, x / scale, 1)
    plain = from_one_tail(-jnp.maximum(decay, 0), scale < 0)
    return jnp.where(is_one, -decay - jnp.log(jnp.abs(scale)), density), either(is_one, plain, tails)


def _noncentral_peak(x: Any, a: Any, rate: Any) -> Pair:
    x, a, rate = lax.stop_gradient((x, a, rate))
    log_ratio = lambda k: safe_log(rate) + jnp.log(x) - jnp.log1p(k) - jnp.log(a + k)
    return peak_of(log_ratio, 0 * x, jnp.inf)


def _noncentral(term: Function) -> Function:
    """A sum over the Poisson count that is added to the gamma's shape."""

    @of_one_type
    @with_forward_slopes
    def summed(x: Any, a: Any, rate: Any) -> Any:
        each = lambda k: POISSON.log_density(k, rate) + term(x, a + k)
        return log_series(each, lax.stop_gradient(0 * x), jnp.inf, _noncentral_peak(x, a, rate))

    return summed


def _noncentral_tails(x: Any, a: Any, rate: Any) -> Pair:
    smaller = lambda side: _noncentral(lambda x, a: gamma_tails(a, x, jnp.log(x))[side])(x, a, rate)
    return from_one_tail(jnp.minimum(jnp.where(x < a + rate, smaller(0), smaller(1)), 0), x < a + rate)


def _compound(term: Function) -> Function:
    """A sum over a Poisson number of gammas, from one on."""

    @of_one_type
    @with_forward_slopes
    def summed(x: Any, rate: Any, a: Any) -> Any:
        y, mean, shape = lax.stop_gradient((x, rate, a))
        log_ratio = lambda k: safe_log(mean) - jnp.log1p(k) + shape * jnp.log(y / (shape * (k + 0.5)))
        each = lambda k: POISSON.log_density(k, rate) + term(x, a * k)
        return log_series(each, jnp.ones_like(y), jnp.inf, peak_of(log_ratio, jnp.ones_like(y), jnp.inf))

    return summed


def _compound_tails(x: Any, is_strict: bool, rate: Any, a: Any) -> Pair:
    inside, is_lower = jnp.where((x > 0) & (x < jnp.inf) | jnp.isnan(x), x, 1), x < rate * a
    lower, upper = (
        _compound(lambda x, a, side=side: gamma_tails(a, x, jnp.log(x))[side])(inside, rate, a)
        for side in (0, 1)
    )
    found = from_one_tail(jnp.minimum(jnp.where(is_lower, log_add(lower, -rate), upper), 0), is_lower)
    found = either((x == 0) & (not is_strict), from_one_tail(-rate, True), found)
    return either((x < 0) | ((x == 0) & is_strict) | (x == jnp.inf), certain(x > 0, x.dtype), found)


def _compound_log_density(x: Any, rate: Any, a: Any) -> Any:
    is_off = (x < 0) | (x == jnp.inf)
    inside = _compound(lambda x, a: sum(GAMMA.log_density(x, a)))(jnp.where(is_off | (x == 0), 1, x), rate, a)
    return jnp.where(x == 0, -rate, jnp.where(is_off, -jnp.inf, inside))


# The sum of a Poisson number of gammas, which is Tweedie's law. The parameters are the rate and the shape.
COMPOUND_POISSON = Law(
    "compound Poisson of gammas",
    _compound_log_density,
    positive(),
    lambda rate, a: (rate < 0) | (a <= 0),
    log_tails=LogTails(
        lambda x, *p: _compound_tails(x, False, *p)[0],
        lambda x, *p: _compound_tails(x, False, *p)[1],
        both=_compound_tails,
    ),
    atoms=lambda x, *_: [Atom(jnp.zeros_like(x), 0.0, True)],
    atom_bounds=Interval(0, 0),
)
NORMAL_PLUS_EXPONENTIAL = _normal_plus(
    "normal plus exponential", lambda x, t: _exponential_term(x, t) - jnp.log(t), _exponential_tails, 1.0
)
SKEW_NORMAL = _normal_plus("skew normal", _skew, _skew_tails, math.sqrt(2 / math.pi))
TWO_EXPONENTIALS = Law(
    "sum of two exponentials",
    lambda *xs: _one_or_two(*xs)[0],
    Support(
        lambda x, a, b: (a * b > 0) & (x == 0) | (a * b >= 0) & (x * jnp.sign(a + b) < 0) | jnp.isinf(x),
        lambda x, a, b: jnp.where(a == 0, b, a),
        lambda a, b: total(product(a, POSITIVE), product(b, POSITIVE)),
        ends=lambda a, b: (
            jnp.where((a < 0) | (b < 0), -jnp.inf, 0.0),
            jnp.where((a > 0) | (b > 0), jnp.inf, 0.0),
        ),
    ),
    lambda a, b: (a == 0) & (b == 0),
    log_tails=piecewise(lambda *xs: _one_or_two(*xs)[1]),
)
TWO_STAGES = dataclasses.replace(TWO_EXPONENTIALS)  # whose scales are taken to be positive
_noncentral_density = _noncentral(lambda x, a: sum(GAMMA.log_density(x, a)))
# Half a noncentral chi-square. The parameters are half its degrees of freedom, and half its noncentrality.
NONCENTRAL_GAMMA = Law(
    "noncentral chi-square",
    lambda x, a, rate: jnp.where(
        x == 0, sum(GAMMA.log_density(0 * x, a)) - rate, _noncentral_density(jnp.where(x == 0, 1, x), a, rate)
    ),
    positive(lambda a, rate: a > 1),
    log_tails=on_positives(_noncentral_tails),
    collapses=lambda a, rate: a == 0,
)
