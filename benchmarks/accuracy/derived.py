"""Each derived law's exact log density, and a program that has it."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from jax import nn, random
from jax.scipy.special import ndtr
from mpmath import exp, log, log1p
from mpmath import loggamma as lgamma

import ppl
from benchmarks.accuracy.exact import (
    beta_binomials,
    gamma_poissons,
    gamma_tails,
    log_beta,
    log_cell,
    log_choose,
    log_normal,
    normal_effect,
    normal_tails,
    students,
)
from benchmarks.accuracy.laws import PAIRS, SHAPES, SIGMAS, around, beta_of_odds, counted, each, stacked
from benchmarks.accuracy.sweep import Case, between, crossed


def derived(sampler, exact, rows, whole=(), size=1, **more):
    """`sampler` takes two keys and the parameters. A row holds `size` elements of a sample, then those."""
    log_prob = ppl.log_prob(lambda key, *p: sampler(*random.split(key), *p))

    def ours(*columns):
        sample = columns[0] if size == 1 else stacked(*columns[:size])
        return (jax.vmap(log_prob)(sample, *columns[size:]),)

    return Case(("density",), ours, lambda *row: (exact(*row),), rows, whole, **more)


def paired(rows, second):
    """Each row's sample gets a second element."""
    return lambda info: [(x, second(x), *p) for x, *p in rows(info)]


def moderate(info):
    return np.exp(np.linspace(-30, 30, 21))


def signed(info):
    return [*moderate(info)[::2], *-moderate(info)[1::2]]


def gamma_poisson_rows(info):
    pairs = [(a, mean / a) for a in SHAPES[::3] + (1e4,) for mean in (0.01, 40, 5e6)]
    moments = lambda a, c: (a * c, (a * c * (1 + c)) ** 0.5)
    return counted(moments, pairs, lambda x, *p: 0 <= x <= 1e7)(info)


def beta_binomial_rows(info):
    def moments(n, a, b):
        return n * a / (a + b), (n * a * b * (a + b + n) / (a + b + 1)) ** 0.5 / (a + b)

    triples = [(n, *pair) for n in (12, 1e7) for pair in (*PAIRS[::2], (1e7, 1e7))]
    return counted(moments, triples, lambda x, n, *p: 0 <= x <= n)(info)


def dirichlet_multinomial(x, y, z, a, b, c):
    return beta_binomials([x], [x + y + z], a, b + c) + beta_binomials([y], [y + z], b, c)


def dirichlet(*row):
    return lgamma(sum(row[3:])) + sum((a - 1) * log(x) - lgamma(a) for x, a in zip(row[:3], row[3:]))


def inverted_dirichlet(x, y, a, b):
    return (a - 1) * log(x * y) - (2 * a + b) * log1p(x + y) + lgamma(2 * a + b) - 2 * lgamma(a) - lgamma(b)


def normalised(weights):
    return weights / weights.sum()


def cells(moments, parameter_sets):
    return lambda _: [
        (np.floor(x), *p)
        for p in parameter_sets
        for x in (moments(*p)[0] + k * moments(*p)[1] for k in SIGMAS)
        if 0 <= x < 2e9
    ]


def wrapped_normal(y, m, s):
    return log(sum(exp(log_normal((y + 2 * k - m) / s)) for k in range(-60, 61)) / s)


def flips(x, n, tails):
    return log_choose(n, x) + x * tails[0] + (n - x) * tails[1]


gamma, normal = random.gamma, random.normal
ratios = around(moderate, lambda a, b: (a / b, a / b * (1 / a + 1 / b) ** 0.5), PAIRS)
shares = around(
    between(0, 1),
    lambda a, b: (a / (a + b), (a * b / (a + b + 1)) ** 0.5 / (a + b)),
    PAIRS,
    lambda x, *p: 1e-30 < x < 1,
)
scores = crossed(signed, *each(SHAPES))
triples = [(a, 2 * a, 1.5 * a) for a in SHAPES]
sigmas = lambda info: [(z,) for z in SIGMAS]
trials = lambda info: [(x, n, z) for x, n in ((0, 1), (1, 1), (3, 40), (4e6, 1e7)) for z in (*SIGMAS, -0.253)]

CASES = {
    "negative binomial": derived(
        lambda j, k, a, c: random.poisson(j, c * gamma(k, a)),
        lambda x, a, c: gamma_poissons([x], [c], a),
        gamma_poisson_rows,
        (0,),
    ),
    "negative multinomial": derived(
        lambda j, k, a, c: random.poisson(j, stacked(c, c / 2) * gamma(k, a)),
        lambda x, y, a, c: gamma_poissons([x, y], [c, c / 2], a),
        paired(gamma_poisson_rows, lambda x: x // 2),
        (0, 1),
        2,
    ),
    "beta-binomial": derived(
        lambda j, k, n, a, b: random.binomial(j, n, random.beta(k, a, b)),
        lambda x, n, a, b: beta_binomials([x], [n], a, b),
        beta_binomial_rows,
        (0, 1),
    ),
    "Pólya urn of binomials": derived(
        lambda j, k, n, a, b: random.binomial(j, n, random.beta(k, a, b), (2,)),
        lambda x, y, n, a, b: beta_binomials([x, y], [n, n], a, b),
        paired(beta_binomial_rows, lambda x: x - x // 5000),
        (0, 1, 2),
        2,
    ),
    "Dirichlet-multinomial": derived(
        lambda j, k, n, *alpha: random.multinomial(j, n, random.dirichlet(k, stacked(*alpha))),
        lambda x, y, z, n, *alpha: dirichlet_multinomial(x, y, z, *alpha),
        lambda _: [
            (*x, sum(x), *alpha)
            for x in ((0, 4, 0), (2, 5, 3), (2e6, 4.001e6, 3e6), (0, 1e7, 1))
            for alpha in triples
        ],
        (0, 1, 2, 3),
        3,
    ),
    "Pólya urn of labels": derived(
        lambda j, k, *alpha: random.choice(j, 3, (2,), p=random.dirichlet(k, stacked(*alpha))),
        lambda x, y, *a: log(a[int(x)] * (a[int(y)] + (x == y)) / sum(a) / (sum(a) + 1)),
        lambda _: [(*x, *alpha) for x in ((0, 0), (2, 1)) for alpha in triples],
        (0, 1),
        2,
    ),
    "Student's t": derived(
        lambda j, k, a: normal(j) * jnp.sqrt(a / gamma(k, a)), lambda x, a: students([x], 2 * a), scores
    ),
    "multivariate t": derived(
        lambda j, k, a: normal(j, (2,)) * jnp.sqrt(a / gamma(k, a)),
        lambda x, y, a: students([x, y], 2 * a),
        paired(scores, lambda x: 0.7),
        size=2,
    ),
    "beta prime": derived(
        lambda j, k, a, b: gamma(j, a) / gamma(k, b), lambda x, a, b: beta_of_odds(x, a, b) - log(x), ratios
    ),
    "inverted Dirichlet": derived(
        lambda j, k, a, b: gamma(j, a, (2,)) / gamma(k, b),
        inverted_dirichlet,
        paired(ratios, lambda x: 1.001 * x),
        size=2,
    ),
    "share of two gammas": derived(
        lambda j, k, a, b: (g := gamma(j, a)) / (g + gamma(k, b)),
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta(a, b),
        shares,
    ),
    "shares of gammas": derived(
        lambda j, _, *alpha: normalised(gamma(j, stacked(*alpha))),
        dirichlet,
        lambda _: [(*x, a, 2 * a, a) for x in ((0.25, 0.5, 0.25), (1e-30, 0.125, 0.875)) for a in SHAPES],
        size=3,
    ),
    "rounded normal": derived(
        lambda j, _, m, s: jnp.floor(m + s * normal(j)),
        lambda x, m, s: log_cell(normal_tails, (x - m) / s, (x + 1 - m) / s),
        cells(lambda m, s: (m, s), [(0.3, 1e-2), (40, 1), (0, 1e4), (3e7, 1e6), (1e9, 3e7)]),
        (0,),
    ),
    "rounded gamma": derived(
        lambda j, _, a, s: jnp.floor(s * gamma(j, a)),
        lambda x, a, s: log_cell(lambda t: gamma_tails(a, t) if t else (-mp.inf, 0), x / s, (x + 1) / s),
        cells(lambda a, s: (a * s, a**0.5 * s), [(0.5, 3), (2.5, 1e7), (170, 0.1), (1e4, 1e4)]),
        (0,),
    ),
    "rounded log-normal": derived(
        lambda j, _, m: jnp.round(jnp.exp(m + normal(j))),
        lambda x, m: log_cell(normal_tails, log(x - 0.5) - m, log(x + 0.5) - m),
        crossed(lambda _: [1, 7, 3e4, 2**23 + 1, 5e7, 2e9], *each((-20, 3, 17))),
        (0,),
    ),
    "censored normal": derived(
        lambda j, _, m: jnp.maximum(m + normal(j), 0),
        lambda x, m: log_normal(x - m) if x else normal_tails(-m)[0],
        crossed(lambda _: [0, 1e-3, 2], *sigmas(None)),
    ),
    "folded normal": derived(
        lambda j, _, m: jnp.abs(m + normal(j)),
        lambda x, m: log_normal(x - abs(m)) + log1p(exp(-2 * x * abs(m))),
        crossed(moderate, *each((-7, 0.01, 1e4))),
    ),
    "wrapped normal": derived(
        lambda j, _, m, s: jnp.mod(m + s * normal(j), 2),
        wrapped_normal,
        crossed(lambda _: [1e-6, 0.7, 1.999], (0.3, 0.01), (-5, 0.6), (1, 8)),
    ),
    "maximum of 1,000 normals": derived(
        lambda j, _: normal(j, (1000,)).max(),
        lambda x: log(1000) + log_normal(x) + 999 * normal_tails(x)[0],
        sigmas,
    ),
    "median of 1,001 normals": derived(
        lambda j, _: jnp.sort(normal(j, (1001,)))[500],
        lambda x: log_normal(x) + 500 * sum(normal_tails(x)) - log_beta(501, 501),
        sigmas,
    ),
    "probit": derived(
        lambda j, _, n, z: random.binomial(j, n, ndtr(z)),
        lambda x, n, z: flips(x, n, normal_tails(z)),
        trials,
        (0, 1),
    ),
    "complementary log-log": derived(
        lambda j, _, n, z: random.binomial(j, n, 1 - jnp.exp(-jnp.exp(z))),
        lambda x, n, z: flips(x, n, (log(-mp.expm1(-exp(z))), -exp(z))),
        trials,
        (0, 1),
    ),
    "mixture": derived(
        lambda j, k, z: normal(j) + 30 * random.bernoulli(k, nn.sigmoid(z)),
        lambda x, z: log(exp(log_normal(x)) + exp(z + log_normal(x - 30))) - log1p(exp(z)),
        crossed(lambda _: [-40, 0.3, 15, 31], *each((-200, -1, 25))),
    ),
    "normal with a shared effect": derived(
        lambda j, k, s: s * normal(j) + normal(k, (2,)),
        lambda x, y, s: normal_effect([x, y], s, 1),
        lambda _: [(z * s, z * s + gap, s) for z in (0.4, -30) for gap in (0.5, 9) for s in SHAPES[:-1]],
        size=2,
    ),
}
