"""Random programs with a hidden draw, each held to mpmath's integral of formulas written beside it.

python -m tests.density.integrate.programs COUNT [FIRST_SEED]
"""

import collections
import functools
import itertools
import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax import random
from scipy import optimize, special, stats

import ppl

ROOT_2_PI = math.sqrt(2 * math.pi)


class Hidden(NamedTuple):
    draw: Any
    law: Any  # SciPy's, for its quantiles
    log_density: Any


class Family(NamedTuple):
    """`draw(key, x, shape)` and `log_term(y, x)`, which has its peak or edges near the x in `marks(y)`."""

    draw: Any
    log_term: Any
    marks: Any


def _log(x):
    return math.log(x) if x > 0 else -math.inf


def _exp(x):
    return math.exp(min(x, 700))


def _normal(z):
    return -z * z / 2 - math.log(ROOT_2_PI)


def _poisson(y, rate):
    return (y * _log(rate) if y else 0) - rate - math.lgamma(y + 1)


def hidden_laws(a):
    counts = lambda draw, law: Hidden(lambda *args: draw(*args) / 2.0, law, None)
    return {
        "normal": Hidden(random.normal, stats.norm(), _normal),
        "laplace": Hidden(random.laplace, stats.laplace(), lambda h: -abs(h) - math.log(2)),
        "gumbel": Hidden(random.gumbel, stats.gumbel_r(), lambda h: -h - _exp(-h)),
        "cauchy": Hidden(random.cauchy, stats.cauchy(), lambda h: -math.log(math.pi * (1 + h * h))),
        "t": Hidden(
            lambda k, s: random.t(k, 3.0, s),
            stats.t(3),
            lambda h: math.log(6 * 3**0.5 / math.pi) - 2 * math.log(3 + h * h),
        ),
        "uniform": Hidden(random.uniform, stats.uniform(), lambda h: 0),
        "exponential": Hidden(random.exponential, stats.expon(), lambda h: -h),
        "gamma": Hidden(
            lambda k, s: random.gamma(k, a, s),
            stats.gamma(a),
            lambda h: (a - 1) * _log(h) - h - math.lgamma(a),
        ),
        "beta": Hidden(
            lambda k, s: random.beta(k, a, 2.0, s),
            stats.beta(a, 2),
            lambda h: (a - 1) * _log(h) + _log((1 - h) * a * (a + 1)),
        ),
        "poisson": counts(lambda k, s: random.poisson(k, 3 * a, s), stats.poisson(3 * a)),
        "geometric": counts(lambda k, s: random.geometric(k, 1 / (1 + a), s), stats.geom(1 / (1 + a))),
    }


# Each takes the module, and has its kinks and turning points among `BENDS`.
MAPS = {
    "h": lambda xp, h: h,
    "tanh(h)": lambda xp, h: 3 * xp.tanh(h),
    "h * h": lambda xp, h: (h - 0.4) * (h - 0.4),
    "abs(h)": lambda xp, h: xp.abs(h - 0.4),
    "maximum(h, .)": lambda xp, h: xp.maximum(h, 0.4),
    "where(h > .)": lambda xp, h: xp.where(h > 0.4, h + 1, -h),
    "log1p(h * h)": lambda xp, h: xp.log1p(h * h),
    "arcsinh(h)": lambda xp, h: xp.arcsinh(3 * h),
}
BENDS = [0.0, 0.4]


def families(w):
    around = lambda centre, scale: [centre + scale * z for z in (-30, -6, -2, 0, 2, 6, 30)]
    logged = lambda y: around(math.log(y + 0.5), (y + 1) ** -0.5)
    noisy = lambda noise: lambda k, x, s: x + w * noise(k, s)
    parts = lambda key: random.split(key)
    bounded = lambda x: jnp.exp(3 * jnp.tanh(x / 3))
    return {
        "+ normal": Family(
            noisy(random.normal), lambda y, x: _normal((y - x) / w) - math.log(w), lambda y: around(y, w)
        ),
        "+ cauchy": Family(
            noisy(random.cauchy),
            lambda y, x: math.log(w / math.pi / (w * w + (y - x) ** 2)),
            lambda y: around(y, w),
        ),
        "+ laplace": Family(
            noisy(random.laplace), lambda y, x: -abs(y - x) / w - math.log(2 * w), lambda y: around(y, w)
        ),
        "+ uniform": Family(
            noisy(random.uniform), lambda y, x: _log((0 <= y - x <= w) / w), lambda y: [y - w, y]
        ),
        "+ exponential": Family(
            noisy(random.exponential),
            lambda y, x: _log((x <= y) / w) - abs(y - x) / w,
            lambda y: around(y, w),
        ),
        "censored": Family(
            lambda k, x, s: jnp.maximum(x + w * random.logistic(k, s), 0.5),
            lambda y, x: (
                special.log_expit((y - x) / w) + (y > 0.5) * (special.log_expit((x - y) / w) - math.log(w))
            ),
            lambda y: around(y, w),
        ),
        "scale": Family(
            lambda k, x, s: (w + x * x) * random.normal(k, s),
            lambda y, x: _normal(y / (w + x * x)) - math.log(w + x * x),
            lambda y: [*around(0, w**0.5), abs(y) ** 0.5, -(abs(y) ** 0.5)],
        ),
        "logit": Family(
            lambda k, x, s: random.bernoulli(k, jax.nn.sigmoid(x), s),
            lambda y, x: special.log_expit((2 * y - 1) * x),
            lambda y: around(0, 1),
        ),
        "threshold": Family(
            lambda k, x, s: x + w * random.gumbel(k, s) > 0,
            lambda y, x: _log(-math.expm1(-_exp(x / w))) if y else -_exp(x / w),
            lambda y: around(0, w),
        ),
        "poisson": Family(
            lambda k, x, s: random.poisson(k, jnp.sqrt(1 + x * x) / w, s),
            lambda y, x: _poisson(y, math.hypot(1, x) / w),
            lambda y: [sign * x for sign in (1, -1) for x in around(y * w, (y + 1) ** 0.5 * w)],
        ),
        "inflated": Family(
            lambda k, x, s: jnp.where(
                random.bernoulli(parts(k)[0], 0.3, s), 0, random.poisson(parts(k)[1], bounded(x), s)
            ),
            lambda y, x: _log(0.3 * (y == 0) + 0.7 * math.exp(_poisson(y, math.exp(3 * math.tanh(x / 3))))),
            logged,
        ),
    }


class Program(NamedTuple):
    text: str
    hidden: Hidden
    bend: Any
    family: Family
    offsets: np.ndarray  # by group and row
    scale: float
    width: float  # of the noise

    def __call__(self, key, scale):
        first, second = random.split(key)
        x = scale * self.bend(jnp, self.hidden.draw(first, (len(self.offsets), 1))) + self.offsets
        return self.family.draw(second, x, x.shape)


def program_of(seed):
    rng = np.random.default_rng(seed)
    pick = lambda table: list(table.items())[rng.integers(len(table))]
    a, w = (float(np.float32(x)) for x in (rng.uniform(0.6, 4), 10 ** rng.uniform(-2, 0.3)))
    names, parts = zip(pick(hidden_laws(a)), pick(MAPS), pick(families(w)))
    offsets = rng.integers(-8, 8, [(1, 1), (2, 1), (2, 4)][rng.integers(3)]) / 8
    return Program(
        f"{', '.join(names)}; a={a:.3g}, w={w:.3g}, {offsets.shape}",
        *parts,
        offsets,
        rng.integers(2, 20) / 8,
        w,
    )


def _log_integral(program, y, offsets, scale):
    """One group's, and its relative error."""
    law, x = program.hidden.law, lambda h: scale * float(program.bend(np, h))
    likelihood = lambda at: sum(
        program.family.log_term(float(own), at + offset) for own, offset in zip(y, offsets)
    )
    if program.hidden.log_density is None:
        counts = np.arange(600)
        return special.logsumexp(law.logpmf(counts) + [likelihood(x(n / 2)) for n in counts]), 0
    tails = 10.0 ** -np.array([0.5, 1, 2, 3, 4, 6, 8, 10, 12, 14, 18, 25])
    low, high = law.support()
    points = np.unique(np.clip([*law.ppf(tails), *law.isf(tails), *BENDS, low, high], low, high))
    points = list(points[np.isfinite(points)])
    marks = {mark - offset for own, offset in zip(y, offsets) for mark in program.family.marks(float(own))}
    for a, b in list(itertools.pairwise(points)):
        a = np.nextafter(a, b)
        crossed = (mark for mark in marks if (x(a) - mark) * (x(b) - mark) < 0)
        points += [
            optimize.brentq(lambda h, mark=mark: x(h) - mark, a, b, xtol=1e-300, maxiter=500)
            for mark in crossed
        ]
    log_f = lambda h: program.hidden.log_density(h) + likelihood(x(h)) if low < h < high else -math.inf
    points = np.unique(points)
    top = max(
        log_f(h) + math.log(b - a) for a, b in itertools.pairwise(points) for h in np.linspace(a, b, 7)[1:-1]
    )
    if top == -math.inf:
        return top, 0
    # Each piece is mapped to the unit interval, since mpmath's aim is an absolute error.
    piece = lambda a, b: mpmath.fp.quad(
        lambda s: _exp(log_f(a + (b - a) * s) - top) * (b - a), [0, 1], error=True, maxdegree=5
    )
    value, error = np.sum([piece(a, b) for a, b in itertools.pairwise(points)], 0)
    return top + math.log(value), error / value


def expected(program, y, scale):
    value, error = np.sum([_log_integral(program, *pair, scale) for pair in zip(y, program.offsets)], 0)
    return value if error < 1e-9 else np.nan


def verdict(seed):
    """Odd seeds run in float32, and every third has its gradient checked too."""
    program, has_slope, is_single = program_of(seed), seed % 3 == 0, seed % 2 == 1
    with jax.enable_x64(not is_single), np.errstate(all="ignore"):
        y = np.asarray(jax.jit(program.__call__)(random.key(seed), program.scale))
        score = functools.partial(ppl.log_prob(program.__call__, integrate="quadrature"), y)
        try:
            got = np.array(
                jax.jit(jax.value_and_grad(score) if has_slope else score)(program.scale), float
            ).ravel()
        except ppl.NoDensityError as error:
            return "refused", f"{program.text}: {str(error).splitlines()[0]}"
        at = functools.partial(expected, program, y)
        want, step = at(program.scale), 1e-6
        slope = (
            (at(program.scale + step) - at(program.scale - step)) / (2 * step)
            if has_slope or is_single
            else 0
        )
    # In float32 the argument is rounded, and so is each residual, which the noise's width divides.
    rounding = 1e-6 * (abs(want) + abs(slope) * program.scale) + 1.2e-7 * np.abs(y).sum() / program.width * (
        y.dtype.kind == "f"
    )
    slack = 3e-5 + rounding if is_single else 2e-8 + 1e-13 * abs(want)
    text = f"{program.text}: {got} for {want}, {slope}"
    if np.isnan(got).any():
        return "NaN", text
    if np.isnan(want) or (np.isnan(slope) and want > -np.inf):
        return "unchecked", text
    is_right = got[0] == want or abs(got[0] - want) <= slack
    is_right &= (
        not has_slope
        or want == -np.inf
        or abs(got[1] - slope) <= (3e-3 if is_single else 1e-4) * (1 + abs(slope))
    )
    return ("right", "") if is_right else ("wrong", text)


def main(count, first=0):
    from tests import conftest  # noqa: F401  (it compiles quickly)

    tally = collections.Counter()
    for seed in range(first, first + count):
        outcome, text = verdict(seed)
        tally[outcome] += 1
        if outcome != "right":
            print(f"seed {seed} {outcome}: {text}", flush=True)
        if seed % 25 == 24:
            print(seed + 1, dict(tally), flush=True)
            jax.clear_caches()
    print(dict(tally))
    return bool(tally["wrong"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
