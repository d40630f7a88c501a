"""Special functions that mpmath lacks, or on whose far tails its own give up."""

import itertools

import mpmath as mp


def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def complement(log_p):
    if log_p < -1:
        return mp.log1p(-mp.exp(max(log_p, -1e5)))
    return mp.log(-mp.expm1(log_p))


def from_lower(log_p):
    return log_p, complement(log_p)


def from_upper(log_p):
    return complement(log_p), log_p


def symmetric(x, log_beyond):
    return (from_lower if x < 0 else from_upper)(log_beyond(abs(x)))


def _fraction(first, terms):
    """first + a1 / (b1 + a2 / (b2 + ...)), by Lentz's method."""
    value, c, d, settled = first, first, 0, False
    for a, b in terms:
        c, d = b + a / c, 1 / (b + a * d)
        value *= c * d
        was_settled, settled = settled, abs(c * d - 1) < 1e-42
        if settled and was_settled:
            return value


def gamma_tails(a, x):
    kernel = a * mp.log(x) - x - mp.loggamma(a)
    if x < a + 1 or x < 20:
        return from_lower(kernel + mp.log(mp.hyper([1], [a + 1], x, maxterms=10**6) / a))
    terms = ((n * (a - n), x - a + 2 * n + 1) for n in itertools.count(1))
    return from_upper(kernel - mp.log(_fraction(x - a + 1, terms)))


def beta_tails(a, b, odds):
    """At x = odds / (1 + odds)."""
    if odds > (a + 1) / (b + 1):
        return beta_tails(b, a, 1 / odds)[::-1]
    x = odds / (1 + odds)

    def terms():
        for m in itertools.count():
            yield -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)), 1
            yield (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2)), 1

    kernel = -a * mp.log1p(1 / odds) - b * mp.log1p(odds) - log_beta(a, b)
    return from_lower(kernel - mp.log(a * _fraction(mp.mpf(1), terms())))


def log_normal(x):
    return -x * x / 2 - mp.log(2 * mp.pi) / 2


def mills_ratio(t):
    if t < 30:
        return mp.ncdf(-t) / mp.npdf(t)
    return 1 / _fraction(t, ((n, t) for n in itertools.count(1)))


def normal_tails(x):
    return symmetric(x, lambda t: log_normal(t) + mp.log(mills_ratio(t)))
