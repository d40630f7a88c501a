"""Random programs with arrays and pytrees for outputs, each with its log density in mpmath.

A program returns standard normal `effects`, and blocks whose elements read those through an index array, or
share a hidden draw through it. Parameters run from 1e-6 to 1e7.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from jax import nn, random
from jax.scipy import special

from benchmarks.accuracy import exact
from benchmarks.accuracy.exact import from_lower, from_upper, log_cell, log_normal, normal_tails, symmetric

GROUPS = 3


class Block(NamedTuple):
    text: str
    parameters: list[float]
    sample: Callable  # of two keys, each element's effect, its group, and the parameters
    exact: Callable  # of the elements, their effects and the parameters, for one group
    ends: tuple[float, ...] = ()  # of the range, where rounding can put a sample


def pick(rng, choices):
    name = list(choices)[rng.integers(len(choices))]
    return name, choices[name]


def size(rng, low=1e-6, high=1e7):
    """Ordinary half of the time."""
    low, high = (low, high) if rng.random() < 0.5 else (max(low, 0.3), min(high, 30))
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def apart(density):
    return lambda values, effects, *p: sum(density(y, u, *p) for y, u in zip(values, effects))


def logistic_tails(z):
    return symmetric(z, lambda t: -t - mp.log1p(mp.exp(-t)))


def cauchy_tails(z):
    return symmetric(z, lambda t: mp.log(mp.acot(t) / mp.pi))


NOISES = {
    "normal": (random.normal, log_normal, normal_tails),
    "logistic": (random.logistic, lambda z: sum(logistic_tails(z)), logistic_tails),
    "gumbel": (random.gumbel, lambda z: -z - mp.exp(-z), lambda z: from_lower(-mp.exp(-z))),
    "cauchy": (random.cauchy, lambda z: -mp.log(mp.pi * (1 + z * z)), cauchy_tails),
}
LINKS = {
    "sigmoid": (nn.sigmoid, logistic_tails),
    "1 / (1 + exp)": (lambda z: 1 / (1 + jnp.exp(-z)), logistic_tails),
    "softmax": (lambda z: nn.softmax(jnp.stack([z, jnp.zeros_like(z)]), 0)[0], logistic_tails),
    "ndtr": (special.ndtr, normal_tails),
    "erf": (lambda z: (1 + special.erf(z / 2**0.5)) / 2, normal_tails),
    "cloglog": (lambda z: 1 - jnp.exp(-jnp.exp(z)), lambda z: from_upper(-mp.exp(z))),
    "arctan": (lambda z: 0.5 + jnp.arctan(z) / jnp.pi, cauchy_tails),
}


def located(rng):
    noise, (draw, log_density, tails) = pick(rng, NOISES)
    standard = lambda y, u, m, s: (y - m) / s - u
    density = lambda y, u, m, s: log_density(standard(y, u, m, s)) - mp.log(s)
    cell = lambda low, high, *p: log_cell(tails, standard(low, *p), standard(high, *p))
    steps = {
        "plain": (lambda x, m: x, density),
        "arcsinh": (lambda x, m: jnp.arcsinh(x), lambda y, *p: density(mp.sinh(y), *p) + mp.log(mp.cosh(y))),
        "abs": (
            lambda x, m: jnp.abs(x),
            lambda y, *p: mp.log(mp.exp(density(y, *p)) + mp.exp(density(-y, *p))),
        ),
        "floor": (lambda x, m: jnp.floor(x), lambda y, *p: cell(y, y + 1, *p)),
        "round": (lambda x, m: jnp.round(x), lambda y, *p: cell(y - 0.5, y + 0.5, *p)),
        "censored": (jnp.maximum, lambda y, u, m, s: density(y, u, m, s) if y > m else tails(-u)[0]),
        "above 0": (lambda x, m: x > 0, lambda y, *p: tails(standard(0, *p))[int(y)]),
    }
    step, (apply, score) = pick(rng, steps)
    s = size(rng)
    m = np.clip(s * size(rng, 1e-3, 1e2), 1e-6, 1e7) * rng.choice([-1, 1])
    sample = lambda j, _, u, group, m, s: apply(m + s * (u + draw(j, u.shape)), m)
    return Block(f"{step}({noise})", [m, s], sample, apart(score))


def positive(rng):
    def gamma(y, u, a, s):
        return a * (mp.log(y / s) - u) - y / s / mp.exp(u) - mp.loggamma(a) - mp.log(y)

    def weibull(y, u, a, s):
        return mp.log(a / y) + a * (mp.log(y / s) - u) - (y / s / mp.exp(u)) ** a

    def beta(y, u, a, b):
        return (a * mp.exp(u) - 1) * mp.log(y) + (b - 1) * mp.log1p(-y) - exact.log_beta(a * mp.exp(u), b)

    laws = {
        "gamma": (lambda j, _, u, group, a, s: s * jnp.exp(u) * random.gamma(j, a, u.shape), gamma),
        "weibull": (lambda j, _, u, group, a, s: random.weibull_min(j, s * jnp.exp(u), a, u.shape), weibull),
        "beta": (lambda j, _, u, group, a, b: random.beta(j, a * jnp.exp(u), b), beta),
    }
    name, (sample, score) = pick(rng, laws)
    return Block(name, [size(rng, 0.05), size(rng)], sample, apart(score), (0, 1) if name == "beta" else (0,))


def linked(rng):
    link, (chance, tails) = pick(rng, LINKS)
    n = np.floor(size(rng, 1))
    flips = lambda y, n, z: exact.log_choose(n, y) + y * tails(z)[0] + (n - y) * tails(z)[1]
    laws = {
        "bernoulli": (random.bernoulli, lambda y, z: flips(y, 1, z)),
        "uniform <": (lambda j, p: random.uniform(j, p.shape) < p, lambda y, z: flips(y, 1, z)),
        f"binomial {n:.0f}": (lambda j, p: random.binomial(j, n, p), lambda y, z: flips(y, mp.mpf(n), z)),
        "categorical": (
            lambda j, p: random.categorical(j, jnp.log(jnp.stack([1 - p, p], -1))),
            lambda y, z: flips(y, 1, z),
        ),
    }
    name, (draw, score) = pick(rng, laws)
    parameters = [size(rng, 1e-6, 20) * rng.choice([-1, 1]), size(rng, 1e-6, 5)]
    sample = lambda j, _, u, group, m, b: draw(j, chance(m + b * u))
    return Block(f"{name}({link})", parameters, sample, apart(lambda y, u, m, b: score(y, m + b * u)))


def sharing(rng):
    """Each element has a hidden draw, or each group has."""
    shared = rng.random() < 0.7
    hide = lambda draw, group: draw((GROUPS,))[group] if shared else draw(group.shape)
    link, (chance, tails) = pick(rng, LINKS)
    a, n, mean = size(rng), np.floor(size(rng, 1)), size(rng, 1e-3, 1e6)

    def counts(j, k, u, group, a, c):
        return random.poisson(j, c * jnp.exp(u) * hide(lambda shape: random.gamma(k, a, shape), group))

    def successes(j, k, u, group, a, b):
        return random.binomial(j, n, hide(lambda shape: random.beta(k, a, b, shape), group))

    def scaled(j, k, u, group, a, s):
        weights = hide(lambda shape: random.gamma(k, a, shape), group)
        return s * (u + random.normal(j, u.shape) * jnp.sqrt(a / weights))

    def shifted(j, k, u, group, spread, s):
        return s * (u + random.normal(j, u.shape)) + spread * hide(lambda x: random.normal(k, x), group)

    def mixed(j, k, u, group, z, s):
        label = hide(lambda shape: random.bernoulli(k, chance(z), shape), group)
        return jnp.where(label, s, 1) * (u + random.normal(j, u.shape))

    def mixture(ys, us, z, s):
        given = lambda scale: sum(log_normal(y / scale - u) - mp.log(scale) for y, u in zip(ys, us))
        return mp.log(mp.exp(tails(z)[0] + given(s)) + mp.exp(tails(z)[1] + given(mp.mpf(1))))

    laws = {
        "gamma-Poisson": (
            [a, np.clip(mean / a, 1e-6, 1e6)],
            counts,
            lambda ys, us, a, c: exact.gamma_poissons(ys, [c * mp.exp(u) for u in us], a),
        ),
        f"beta-binomial {n:.0f}": (
            [a, size(rng)],
            successes,
            lambda ys, us, a, b: exact.beta_binomials(ys, [mp.mpf(n)] * len(ys), a, b),
        ),
        "t": (
            [size(rng, 0.5), a],
            scaled,
            lambda ys, us, a, s: (
                exact.students([y / s - u for y, u in zip(ys, us)], 2 * a) - len(ys) * mp.log(s)
            ),
        ),
        "effect": (
            [a, np.clip(a / size(rng, 1e-3, 1e3), 1e-6, 1e7)],
            shifted,
            lambda ys, us, spread, s: exact.normal_effect([y - s * u for y, u in zip(ys, us)], spread, s),
        ),
        f"mixture by {link}": ([rng.uniform(-6, 6), a], mixed, mixture),
    }
    name, (parameters, sample, score) = pick(rng, laws)
    each = apart(lambda y, u, *p: score([y], [u], *p))
    ends = (-1,) if sample is counts else ()  # which JAX's float32 sampler gives, rarely, at a large rate
    return Block(
        f"{'shared' if shared else 'own'} {name}", parameters, sample, score if shared else each, ends
    )


# How an array is returned, and how its elements are read back.
LAYOUTS = {
    "": (lambda x: x, lambda x: x),
    "reversed": (lambda x: x[::-1], lambda x: x[::-1]),
    "column": (lambda x: x[:, None], lambda x: x[:, 0]),
    "in a dict": (lambda x: {"y": x}, lambda tree: tree["y"]),
}


class Structured:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        kinds = rng.choice(
            [located, positive, linked, sharing], rng.choice([1, 1, 2]), p=[0.3, 0.1, 0.2, 0.4]
        )
        self.blocks = [kind(rng) for kind in kinds]
        names, self.layouts = zip(*(pick(rng, LAYOUTS) for _ in kinds))
        self.group = rng.integers(GROUPS, size=rng.choice([2, 5]), dtype=np.int32)
        self.traces_group = rng.random() < 0.4
        self.parameters = np.float32([block.parameters for block in self.blocks]).astype(float).ravel()
        blocks = (f"{b.text} {np.float32(b.parameters)} {name}" for b, name in zip(self.blocks, names))
        self.text = f"{', '.join(blocks)} by {'traced ' * self.traces_group}{self.group}"

    def sampler(self, key, traced, fixed=None):
        parameters = fixed or traced
        keys = (random.fold_in(key, i) for i in itertools.count())
        effects = random.normal(next(keys), (GROUPS,))
        group = self.group + jnp.isnan(traced[0]) if self.traces_group else self.group
        arrays = [
            block.sample(next(keys), next(keys), effects[group], group, *parameters[2 * i : 2 * i + 2])
            for i, block in enumerate(self.blocks)
        ]
        return {"effects": effects, "data": [layout[0](x) for layout, x in zip(self.layouts, arrays)]}

    def _arrays(self, sample):
        return [np.asarray(layout[1](x), float) for layout, x in zip(self.layouts, sample["data"])]

    def is_on_edge(self, sample):
        """Whether rounding has put an element at an end of its range."""
        info = np.finfo(sample["effects"].dtype)
        return any(
            np.any(~(np.abs(x) < info.max * info.eps)) or any(np.any(abs(x - end) < 1e-30) for end in b.ends)
            for b, x in zip(self.blocks, self._arrays(sample))
        )

    def log_prob(self, sample):
        with mp.workdps(60):
            effects, parameters = jax.tree.map(mp.mpf, (sample["effects"].tolist(), self.parameters.tolist()))
            total = sum(map(log_normal, effects))
            for i, (block, array) in enumerate(zip(self.blocks, self._arrays(sample))):
                for label in set(self.group):
                    ys = [mp.mpf(y) for y in array[self.group == label]]
                    total += block.exact(ys, [effects[label]] * len(ys), *parameters[2 * i : 2 * i + 2])
            return float(total)
