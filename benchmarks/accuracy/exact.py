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


def log_cell(tails, low, high):
    """The mass between two points, from whichever tails are smaller."""
    (lower, upper), (next_lower, next_upper) = tails(low), tails(high)
    large, small = (next_lower, lower) if lower < upper else (upper, next_upper)
    return large + complement(small - large)


def log_choose(n, x):
    return mp.loggamma(n + 1) - mp.loggamma(x + 1) - mp.loggamma(n - x + 1)


def gamma_poissons(counts, exposures, a):
    """Poissons whose rates are their exposures times one Gamma(a)."""
    own = sum(x * mp.log(c) - mp.loggamma(x + 1) for x, c in zip(counts, exposures))
    return own + mp.loggamma(a + sum(counts)) - mp.loggamma(a) - (a + sum(counts)) * mp.log1p(sum(exposures))


def beta_binomials(counts, trials, a, b):
    """Binomials that share one Beta(a, b)."""
    pooled = log_beta(a + sum(counts), b + sum(trials) - sum(counts)) - log_beta(a, b)
    return pooled + sum(log_choose(n, x) for x, n in zip(counts, trials))


def students(values, df):
    """A spherical multivariate t."""
    half, square = mp.mpf(len(values)) / 2, sum(x * x for x in values)
    constant = mp.loggamma(df / 2 + half) - mp.loggamma(df / 2) - half * mp.log(df * mp.pi)
    return constant - (df / 2 + half) * mp.log1p(square / df)


def normal_effect(values, spread, noise):
    """Normals of scale `noise`, plus one of scale `spread` that they share."""
    n, mean = len(values), sum(values) / len(values)
    scale = mp.sqrt(noise**2 + n * spread**2)
    within = sum(log_normal((x - mean) / noise) for x in values) - (n - 1) * mp.log(noise)
    return within - n * (mean / scale) ** 2 / 2 - mp.log(scale)
