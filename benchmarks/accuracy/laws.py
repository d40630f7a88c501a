"""Each law's exact log density and tails, and where to try them."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np
from mpmath import exp, log, log1p
from mpmath import loggamma as lgamma

from benchmarks.accuracy.exact import (
    beta_tails,
    complement,
    from_lower,
    from_upper,
    gamma_tails,
    log_beta,
    log_normal,
    mills_ratio,
    normal_tails,
    symmetric,
)
from benchmarks.accuracy.sweep import Case, between, crossed, positives, reals
from ppl._src.laws import continuous, discrete, multivariate, urns
from ppl._src.special.curves import logistic_logs

SHAPES = (1e-6, 0.03, 0.5, 1, 2.5, 9.5, 10.5, 170, 1e4, 1e7)
PAIRS = [(1e-4, 1e-2), (0.03, 40), (0.5, 0.5), (1, 1), (2.5, 9.5), (1e6, 0.3), (9, 3e4), (12, 30), (1e6, 2e5)]
SIGMAS = (-30, -7, -2, -0.6, 0.01, 0.4, 1.1, 3, 12, 50)


def _total(terms):
    return sum(terms) if isinstance(terms, tuple) else terms


def scalar(law, density, log_tails, rows, **more):
    def ours(x, *p):
        return (
            _total(law.log_density(x, *p)) + jnp.zeros_like(x),
            law.log_tails.lower(x, *p),
            law.log_tails.upper(x, *p),
        )

    return Case(("density", "lower", "upper"), ours, lambda *a: (density(*a), *log_tails(*a)), rows, **more)


def around(grid, moments, parameter_sets, keep=lambda x, *p: x > 0):
    """Half of the grid, and points at several distances from each mean."""

    def rows(info):
        for i, p in enumerate(parameter_sets):
            mean, deviation = moments(*p)
            for x in [*grid(info)[i % 2 :: 2], *(mean + k * deviation for k in SIGMAS)]:
                if keep(info.dtype.type(x), *p):
                    yield (x, *p)

    return lambda info: list(rows(info))


def counted(moments, parameter_sets, keep=lambda x, *p: x >= 0):
    rows = around(lambda _: [0, 0, 1, 1, 2, 3, 9, 10, 11, 70, 900, 1e5, 1e7], moments, parameter_sets, keep)
    return lambda info: [(np.floor(x), *p) for x, *p in rows(info) if x >= 0]


def each(values):
    return [(value,) for value in values]


def gamma(x, a):
    return (a - 1) * log(x) - x - lgamma(a)


def beta_of_odds(odds, a, b):
    return -a * log1p(1 / odds) - b * log1p(odds) - log_beta(a, b)


def normal_mass(low, high):
    if low > 0:
        return normal_mass(-high, -low)
    top = normal_tails(high)[0] if high < mp.inf else 0
    return top + (complement(normal_tails(low)[0] - top) if low > -mp.inf else 0)


def truncated_tails(x, low, high):
    lower, upper = (normal_mass(*ends) - normal_mass(low, high) for ends in ((low, x), (x, high)))
    return from_lower(lower) if lower < upper else from_upper(upper)


def wald_tails(x, mean):
    z, w = (x / mean - 1) / mp.sqrt(x), (x / mean + 1) / mp.sqrt(x)
    if z < 0:
        return from_lower(log_normal(z) + log(mills_ratio(-z) + mills_ratio(w)))
    return from_upper(log_normal(z) + log(mills_ratio(z) - mills_ratio(w)))


def triangle(x, left, mode, right):
    run, side = (x - left, mode - left) if x < mode else (right - x, right - mode)
    log_tails = (from_lower if x < mode else from_upper)(log(run * run / side / (right - left)))
    return log(2 * run / side / (right - left)), *log_tails


def binomial(x, n, odds):
    return lgamma(n + 1) - lgamma(x + 1) - lgamma(n - x + 1) - x * log1p(1 / odds) - (n - x) * log1p(odds)


def with_odds(laws, odds, parameters):
    """The three laws of coin flips, for a parameter that gives the odds of success."""
    chance = lambda t: 1 / (1 + 1 / float(odds(mp.mpf(t))))
    moments = lambda n, t: (n * chance(t), (n * chance(t) * (1 - chance(t))) ** 0.5)
    trials = [(n, t) for n in (3, 40, 1e7) for t in parameters]
    return {
        "bernoulli": scalar(
            laws[0],
            lambda x, t: binomial(x, 1, odds(t)),
            lambda x, t: (0, -mp.inf) if x else from_lower(-log1p(odds(t))),
            crossed(lambda _: [0, 1], *each(parameters)),
            whole=(0,),
        ),
        "binomial": scalar(
            laws[1],
            lambda x, n, t: binomial(x, n, odds(t)),
            lambda x, n, t: (0, -mp.inf) if x == n else beta_tails(x + 1, n - x, odds(t))[::-1],
            counted(moments, trials, lambda x, n, t: 0 <= x <= n),
            whole=(0, 1),
        ),
        "geometric": scalar(
            laws[2],
            lambda x, t: -log1p(1 / odds(t)) - (x - 1) * log1p(odds(t)),
            lambda x, t: from_upper(-x * log1p(odds(t))),
            crossed(lambda _: [1, 2, 50, 1e7], *each(parameters)),
            whole=(0,),
        ),
    }


def poisson(law, rate, parameters):
    return scalar(
        law,
        lambda x, t: x * log(rate(t)) - rate(t) - lgamma(x + 1),
        lambda x, t: gamma_tails(x + 1, rate(t))[::-1],
        counted(
            lambda t: (float(rate(t)), float(rate(t)) ** 0.5), each(parameters), lambda x, t: 0 <= x <= 1.5e7
        ),
        whole=(0,),
    )


def labelled(law, weight, vectors):
    """For a law of three labels, with one parameter for each."""

    def ours(x, *entries):
        p = jnp.stack(entries, -1)
        each_row = jnp.vectorize(
            lambda *a: (_total(law.log_density(*a)), law.log_tails.lower(*a), law.log_tails.upper(*a)),
            signature="(),(n)->(),(),()",
        )
        return each_row(x, p)

    def exact(x, *entries):
        w, k = [weight(entry) for entry in entries], int(x)
        odds = sum(w[k + 1 :]) / sum(w[: k + 1])
        return log(w[k] / sum(w)), -log1p(odds), -log1p(1 / odds) if odds else -mp.inf

    return Case(("density", "lower", "upper"), ours, exact, crossed(lambda _: range(3), *vectors), (0,))


def vector(law, arrays, exact, rows, whole=()):
    """`arrays` puts the columns together as the sample and the parameters."""
    ours = lambda *columns: (_total(law.log_density(*arrays(*columns))),)
    return Case(("density",), ours, lambda *row: (exact(*row),), lambda _: rows, whole)


def stacked(*columns):
    return jnp.stack(columns, -1)


def bivariate(x, y, s, t, c):
    determinant = s * t - c * c
    return -(t * x * x - 2 * c * x * y + s * y * y) / determinant / 2 - log(determinant) / 2 - log(2 * mp.pi)


def _randint(x, low, high):
    law, bounds = discrete.uniform_integers(jnp.dtype("int32")), (low.astype("int32"), high.astype("int32"))
    return (
        law.log_density(x, *bounds).astype(x.dtype),
        law.log_tails.lower(x, *bounds),
        law.log_tails.upper(x, *bounds),
    )


OF_CHANCES = discrete.BERNOULLI, discrete.BINOMIAL, discrete.GEOMETRIC
OF_LOGITS = [law(logistic_logs) for law in (discrete.bernoulli, discrete.binomial, discrete.geometric)]
WEIGHTS = [(0.2, 0.5, 0.3), (1e-30, 1, 1e-12), (1e20, 3, 1e-9)]
INTERVALS = [(0, 1), (-3, 1e-3), (1e4, 1e4 + 1), (-1e30, 1e30)]
TRUNCATIONS = [(-1, 2), (0, 1e-6), (5, 5.3), (40, 1e3), (-1e4, -9999)]
within = lambda sets: lambda info: [(x, *p) for p in sets for x in between(p[0], p[-1])(info)]

CASES = {
    "normal": scalar(continuous.NORMAL, log_normal, normal_tails, crossed(reals)),
    "cauchy": scalar(
        continuous.CAUCHY,
        lambda x: -log(mp.pi * (1 + x * x)),
        lambda x: symmetric(x, lambda t: log(mp.acot(t) / mp.pi)),
        crossed(reals),
    ),
    "laplace": scalar(
        continuous.LAPLACE,
        lambda x: -abs(x) - log(2),
        lambda x: symmetric(x, lambda t: -t - log(2)),
        crossed(reals),
    ),
    "logistic": scalar(
        continuous.LOGISTIC,
        lambda x: -abs(x) - 2 * log1p(exp(-abs(x))),
        lambda x: symmetric(x, lambda t: -t - log1p(exp(-t))),
        crossed(reals),
    ),
    "gumbel": scalar(
        continuous.GUMBEL, lambda x: -x - exp(-x), lambda x: from_lower(-exp(-x)), crossed(reals)
    ),
    "exponential": scalar(continuous.EXPONENTIAL, lambda x: -x, lambda x: from_upper(-x), crossed(positives)),
    "uniform": scalar(
        continuous.UNIFORM,
        lambda x, a, b: -log(b - a),
        lambda x, a, b: (-log1p((b - x) / (x - a)), -log1p((x - a) / (b - x))),
        within(INTERVALS),
    ),
    "triangular": scalar(
        continuous.TRIANGULAR,
        lambda *row: triangle(*row)[0],
        lambda *row: triangle(*row)[1:],
        within([(0, 0.3, 1), (0, 1e-9, 1), (-5, -4, 0)]),
        digits=400,
    ),
    "truncated_normal": scalar(
        continuous.TRUNCATED_NORMAL,
        lambda x, a, b: log_normal(x) - normal_mass(a, b),
        truncated_tails,
        lambda info: (
            [row for row in within(TRUNCATIONS)(info) if abs(row[0]) > 1e-30]
            + crossed(positives, (-1, np.inf))(info)
        ),
        digits=80,
    ),
    "gamma": scalar(
        continuous.GAMMA,
        gamma,
        lambda x, a: gamma_tails(a, x),
        around(positives, lambda a: (a, a**0.5), each(SHAPES)),
    ),
    "chisquare": scalar(
        continuous.CHI_SQUARE,
        lambda x, df: gamma(x / 2, df / 2) - log(2),
        lambda x, df: gamma_tails(df / 2, x / 2),
        around(positives, lambda df: (df, df**0.5), each(SHAPES[1::2])),
    ),
    "loggamma": scalar(
        continuous.LOG_GAMMA,
        lambda x, a: a * x - exp(x) - lgamma(a),
        lambda x, a: gamma_tails(a, exp(x)),
        around(reals, lambda a: (np.log(a), a**-0.5), each(SHAPES[::2]), lambda x, a: x < 1e4),
    ),
    "maxwell": scalar(
        continuous.MAXWELL,
        lambda x: log(2 * x * x) + log_normal(x),
        lambda x: gamma_tails(mp.mpf(1.5), x * x / 2),
        crossed(positives),
    ),
    "double_sided_maxwell": scalar(
        continuous.TWO_SIDED_MAXWELL,
        lambda x, loc, s: log(((x - loc) / s) ** 2 / s) + log_normal((x - loc) / s),
        lambda x, loc, s: symmetric((x - loc) / s, lambda t: gamma_tails(mp.mpf(1.5), t * t / 2)[1] - log(2)),
        crossed(reals, (0.3, 1.7)),
    ),
    "generalized_normal": scalar(
        continuous.GENERALIZED_NORMAL,
        lambda x, p: -(abs(x) ** p) - log(2) - lgamma(1 + 1 / p),
        lambda x, p: symmetric(x, lambda t: gamma_tails(1 / p, t**p)[1] - log(2)),
        crossed(lambda info: reals(info)[::2], *each((0.1, 1.5, 8))),
    ),
    "beta": scalar(
        continuous.BETA,
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta(a, b),
        lambda x, a, b: beta_tails(a, b, x / (1 - x)),
        around(
            between(0, 1),
            lambda a, b: (a / (a + b), (a * b / (a + b + 1)) ** 0.5 / (a + b)),
            PAIRS,
            lambda x, *p: 0 < x < 1,
        ),
    ),
    "f": scalar(
        continuous.FISHER,
        lambda x, m, n: beta_of_odds(m * x / n, m / 2, n / 2) - log(x),
        lambda x, m, n: beta_tails(m / 2, n / 2, m * x / n),
        around(positives, lambda m, n: (1, (2 / m + 2 / n) ** 0.5), PAIRS[::2]),
    ),
    "t": scalar(
        continuous.STUDENT,
        lambda x, df: -(df + 1) / 2 * log1p(x * x / df) - log(df) / 2 - log_beta(df / 2, 0.5),
        lambda x, df: symmetric(x, lambda t: beta_tails(df / 2, mp.mpf(0.5), df / t / t)[0] - log(2)),
        crossed(lambda info: reals(info)[::2], *each((1e-3, 1, 4.5, 30, 1e4, 1e9))),
    ),
    "wald": scalar(
        continuous.WALD,
        lambda x, m: log_normal((x / m - 1) / mp.sqrt(x)) - 1.5 * log(x),
        wald_tails,
        around(
            lambda info: [x for x in positives(info) if x < 1e16],
            lambda m: (m, m**1.5),
            each((1e-4, 0.3, 2, 1e5)),
        ),
    ),
    **with_odds(OF_CHANCES, lambda p: p / (1 - p), (1e-30, 1e-6, 0.02, 0.3, 0.5, 1 - 2**-20)),
    **{f"{name}, of a logit": case for name, case in with_odds(OF_LOGITS, exp, (-600, -14, 0.7, 60)).items()},
    "poisson": poisson(discrete.POISSON, lambda rate: rate, (1e-30, *SHAPES, 1e30)),
    "poisson, of a log": poisson(discrete.POISSON_OF_LOG, exp, (-900, -9, -0.3, 2, 7, 16, 80)),
    "categorical": labelled(
        discrete.categorical(-1, 3), exp, [(0.3, -1, 2), (-900, 0, -40), (1e6, 1e6, -1e30)]
    ),
    "categorical, of weights": labelled(discrete.categorical_of_weights(-1, 3), lambda w: w, WEIGHTS),
    "choice": labelled(urns.urn("choice", lambda p: (jnp.arange(3), p), True, 0, 3), lambda w: w, WEIGHTS),
    "randint": Case(
        ("density", "lower", "upper"),
        _randint,
        lambda x, a, b: (-log(b - a), *from_lower(log((x - a + 1) / (b - a)))),
        lambda _: [(x, a, b) for a, b in ((-2, 5), (0, 1e7)) for x in (a, a + 1, b // 2, b - 2)],
        (0, 1, 2),
    ),
    "dirichlet": vector(
        multivariate.DIRICHLET,
        lambda x, y, z, *alpha: (stacked(x, y, z), stacked(*alpha)),
        lambda *r: lgamma(sum(r[3:])) + sum((a - 1) * log(x) - lgamma(a) for x, a in zip(r[:3], r[3:])),
        [(*x, a, 2 * a, a) for x in ((0.25, 0.5, 0.25), (1e-30, 0.125, 0.875)) for a in SHAPES],
    ),
    "multinomial": vector(
        multivariate.MULTINOMIAL,
        lambda x, y, z, *p: (stacked(x, y, z), x + y + z, stacked(*p)),
        lambda *r: (
            lgamma(sum(r[:3]) + 1)
            + sum(x * log(p / sum(r[3:])) - lgamma(x + 1) for x, p in zip(r[:3], r[3:]))
        ),
        [(*x, *p) for x in ((0, 4, 0), (2, 5, 3), (2e6, 5.001e6, 3e6), (0, 1e7, 1)) for p in WEIGHTS[:2]],
        (0, 1, 2),
    ),
    "multivariate_normal": vector(
        multivariate.MULTIVARIATE_NORMAL,
        lambda x, y, s, t, c: (stacked(x, y), jnp.zeros((), x.dtype), stacked(stacked(s, c), stacked(c, t))),
        bivariate,
        [
            (x, 0.7, *c)
            for x in (1e-20, 0.7, -40, 1e12)
            for c in ((2, 1, 0.6), (1, 1, 0.9999), (1e-9, 1e20, 3))
        ],
    ),
    "ball": vector(
        multivariate.BALL,
        lambda p: (jnp.zeros(5, p.dtype), p),
        lambda p: lgamma(1 + 5 / p) - 5 * log(2) - 5 * lgamma(1 + 1 / p),
        each(SHAPES[1:]),
    ),
}
