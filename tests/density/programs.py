"""Random programs that censor, round, fold, mix and hide their draws, held to their own forward samples.

Those of odd seeds are `structured`, and are held to mpmath. All go through the checks of `numerics`.
The tests check a few. For more: python -m tests.density.programs COUNT [FIRST_SEED]
"""

import collections
import gc
import itertools
import re
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn, random

import ppl
from tests.density.numerics import Sensitivity, narrowed, scorer, take
from tests.density.sampled import SAMPLES, Survey
from tests.density.structured import Structured
from tests.inversion.oracles import run

OWN_SAMPLES, COMPARED = 128, 6


class Node(NamedTuple):
    text: str
    sample: Callable  # of an iterator of keys and the array of traced constants
    tame: bool  # small enough that `exp` or `sigmoid` of it makes no atom by rounding


class Builder:
    """A recipe is `(text, function, *parts)`. A part is a node, or a range to pick a constant from."""

    def __init__(self, seed):
        self.rng, self.constants = np.random.default_rng(seed), []
        self.traced_share = self.pick([0, 0.5, 1])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def constant(self, low, high):
        value = round(self.rng.uniform(low, high), self.pick([1, 3]))
        if self.rng.random() >= self.traced_share:
            return Node(str(value), lambda keys, traced: value, True)
        self.constants.append(value)
        index = len(self.constants) - 1
        return Node(f"<{value}>", lambda keys, traced: traced[index], True)

    def node(self, recipes, *inputs, tame=None, keys=0):
        """Applies one recipe to `keys` fresh keys, then the inputs, then its own constants."""
        text, function, *ranges = self.pick(recipes)
        parts = [*inputs, *(self.constant(*bounds) for bounds in ranges)]

        def sample(fresh, traced):
            own = [next(fresh) for _ in range(keys)]
            return function(*own, *(part.sample(fresh, traced) for part in parts))

        tame = all(part.tame for part in parts) if tame is None else tame
        return Node(text.format(*(part.text for part in parts)), sample, tame)

    def program(self, depth):
        kinds = STEPS if depth else DRAWS
        weights = np.array(list(kinds.values()))
        return self.rng.choice(list(kinds), p=weights / weights.sum())(self, depth - 1)


PLACE, SCALE, SHAPE, CHANCE = (-1, 1), (0.5, 1.5), (1.2, 3), (0.2, 0.8)


def light(build, _):
    recipes = [
        ("normal({}, {})", lambda k, m, s: m + s * random.normal(k), PLACE, SCALE),
        ("normal", random.normal),
        ("uniform({}, {})", lambda k, a, b: random.uniform(k, (), float, a, b), (-2, -1), (1, 3)),
        ("exponential({})", lambda k, rate: random.exponential(k) / rate, (0.8, 1.5)),
        ("logistic", random.logistic),
        ("laplace({})", lambda k, m: m + random.laplace(k), PLACE),
        ("gumbel", random.gumbel),
        ("weibull({}, {})", random.weibull_min, SCALE, SHAPE),
        ("truncated_normal({}, {})", random.truncated_normal, (-2, -1), (1, 2)),
    ]
    return build.node(recipes, keys=1)


def heavy(build, _):
    recipes = [
        ("cauchy({})", lambda k, m: m + random.cauchy(k), PLACE),
        ("pareto({})", lambda k, b: random.pareto(k, b) - 1.5, SHAPE),
        ("lognormal({})", random.lognormal, SCALE),
    ]
    return build.node(recipes, keys=1, tame=False)


def counted(build, _):
    recipes = [
        ("bernoulli({})", lambda k, p: 1.0 * random.bernoulli(k, p), CHANCE),
        ("randint(-2, 4)", lambda k: 1.0 * random.randint(k, (), -2, 4)),
        ("geometric({})", lambda k, p: random.geometric(k, p) - 2.0, (0.5, 0.8)),
        ("poisson({})", lambda k, rate: 1.0 * random.poisson(k, rate), SHAPE),
    ]
    return build.node(recipes, keys=1)


def hidden(build, _):
    normal, exponential, gamma = random.normal, random.exponential, random.gamma
    recipes = [
        ("(normal + {} normal)", lambda j, k, s: normal(j) + s * normal(k), SCALE),
        ("(mean of normals - normal + {})", lambda j, k, m: normal(j, (3,)).mean() - normal(k) + m, PLACE),
        ("(normal + {} bernoulli)", lambda j, k, m: normal(j) + m * random.bernoulli(k), SHAPE),
        ("max({} + normals)", lambda _, k, m: jnp.max(m + normal(k, (3,))), PLACE),
        (
            "min(exponentials / [1, {}])",
            lambda _, k, r: jnp.min(exponential(k, (2,)) / jnp.array([1, r])),
            SCALE,
        ),
        ("sort(logistics)[1]", lambda _, k: jnp.sort(random.logistic(k, (4,)))[1]),
        (
            "argmax([0, {}, 1] + gumbels)",
            lambda _, k, a: 1.0 * jnp.argmax(jnp.array([0, a, 1]) + random.gumbel(k, (3,))),
            PLACE,
        ),
    ]
    conjugate = [
        ("poisson({} exponential)", lambda j, k, c: 1.0 * random.poisson(j, c * exponential(k)), SCALE),
        ("binomial(5, uniform)", lambda j, k: random.binomial(j, 5, random.uniform(k))),
        ("(normal / sqrt(gamma({})))", lambda j, k, a: normal(j) / jnp.sqrt(gamma(k, a)), SHAPE),
        ("(gamma({}) / exponential)", lambda j, k, a: gamma(j, a) / exponential(k), SHAPE),
        ("({} exponential / exponential)", lambda j, k, c: c * exponential(j) / exponential(k), SCALE),
    ]
    if build.rng.random() < 0.3:
        return build.node(conjugate, keys=2, tame=False)
    return build.node(recipes, keys=2)


def monotone(build, depth):
    x = build.program(depth)
    anywhere = [
        ("({} * {} + {})", lambda x, a, b: x * a + b, SCALE, PLACE),
        ("({1} - {0} / {2})", lambda x, a, b: a - x / b, PLACE, SCALE),
        ("arcsinh({})", jnp.arcsinh),
        ("arctan({})", jnp.arctan),
    ]
    saturating = [
        ("exp({} / 2)", lambda x: jnp.exp(x / 2)),
        ("sigmoid(-{} / 2)", lambda x: nn.sigmoid(-x / 2)),
        ("softplus({} / 2)", lambda x: nn.softplus(x / 2)),
        ("sinh({} / 2)", lambda x: jnp.sinh(x / 2)),
    ]
    if x.tame and build.rng.random() < 0.5:
        return build.node(saturating, x, tame=False)
    return build.node(anywhere, x)


def folded(build, depth):
    x = build.program(depth)
    folds = [
        ("abs({})", jnp.abs),
        ("abs({} - {})", lambda x, a: jnp.abs(x - a), PLACE),
        ("hypot({}, {})", jnp.hypot, SCALE),
    ]
    if build.rng.random() < 0.3:
        return build.node([("({} - {}) ** 2", lambda x, a: (x - a) ** 2, PLACE)], x, tame=False)
    return build.node(folds, x)


def wrapped(build, _):
    recipes = [
        ("mod({}, {})", jnp.mod, SHAPE),
        ("fmod({}, {})", jnp.fmod, SHAPE),
        ("fraction({})", lambda x: x - jnp.floor(x)),
        ("sin({})", jnp.sin),
        ("cos({} + {})", lambda x, a: jnp.cos(x + a), PLACE),
    ]
    x = build.program(0)
    while not x.tame:  # the sum over a heavy tail runs to its limit, and is NaN
        x = build.program(0)
    return build.node(recipes, x)


def censored(build, depth):
    recipes = [
        ("maximum({}, {})", jnp.maximum, PLACE),
        ("minimum({}, {})", jnp.minimum, (0, 2)),
        ("clip({}, {}, {})", jnp.clip, (-1, 0.4), (0.6, 2)),
        ("relu({})", nn.relu),
        ("cut({}, above {}, else {})", lambda x, c, d: jnp.where(x > c, x, d), PLACE, PLACE),
        ("cut({}, doubled below {}, else 0)", lambda x, c: jnp.where(x <= c, 2 * x, 0.0), (0, 2)),
        ("dead_zone({}, {})", lambda x, c: jnp.where(jnp.abs(x) < c, 0.0, x), CHANCE),
    ]
    return build.node(recipes, build.program(depth))


def rounded(build, depth):
    recipes = [
        ("floor({})", jnp.floor),
        ("ceil({} * {})", lambda x, a: jnp.ceil(x * a), SCALE),
        ("round({})", jnp.round),
        ("round({}, 1)", lambda x: jnp.round(x, 1)),
        ("trunc({})", jnp.trunc),
        ("int({})", lambda x: 1.0 * x.astype(int)),
        ("({} // {})", jnp.floor_divide, SCALE),
        ("sign({})", jnp.sign),
        ("({} > {})", lambda x, c: 1.0 * (x > c), PLACE),
        ("({} <= 1)", lambda x: 1.0 * (x <= 1)),
        (
            "digitize({}, [{}, 1, {}])",
            lambda x, a, b: 1.0 * jnp.digitize(x, jnp.array([a, 1, b])),
            (-1, 0.9),
            SHAPE,
        ),
    ]
    return build.node(recipes, build.program(depth))


def extreme(build, depth):
    recipes = [("maximum({}, {})", jnp.maximum), ("minimum({}, {})", jnp.minimum)]
    return build.node(recipes, build.program(depth), build.program(0))


def mixed(build, depth):
    coin = random.bernoulli
    if build.rng.random() < 0.35:
        recipes = [
            ("({} * bernoulli({}))", lambda k, x, p: x * coin(k, p), CHANCE),
            (
                "({} + [0, {}, 2][label])",
                lambda k, x, m: x + jnp.array([0, m, 2])[random.randint(k, (), 0, 3)],
                PLACE,
            ),
            ("({} * rademacher)", lambda k, x: x * random.rademacher(k)),
        ]
        return build.node(recipes, build.program(depth), keys=1)
    recipes = [
        ("where(bernoulli({2}), {0}, {1})", lambda k, x, y, p: jnp.where(coin(k, p), x, y), CHANCE),
        ("where(uniform < {2}, {0}, {1})", lambda k, x, y, p: jnp.where(random.uniform(k) < p, x, y), CHANCE),
        ("cond(bernoulli, {}, {})", lambda k, x, y: lax.cond(coin(k), lambda: x, lambda: y)),
        (
            "[{}, {}][categorical([0, {}])]",
            lambda k, x, y, a: jnp.stack([x, y])[random.categorical(k, jnp.array([0, a]))],
            PLACE,
        ),
    ]
    return build.node(recipes, build.program(depth), build.program(0), keys=1)


DRAWS = {light: 12, heavy: 2, counted: 2, hidden: 4}
STEPS = {monotone: 3, folded: 2, wrapped: 0.5, censored: 4, rounded: 2, extreme: 1.5, mixed: 3}


def generate(seed):
    """A sampler of one number, the array that it takes, and its text, with traced constants in <>."""
    build = Builder(seed)
    root = build.program(build.rng.choice([1, 2, 3], p=[0.45, 0.45, 0.1]))

    def sampler(key, traced):
        return root.sample((random.fold_in(key, i) for i in itertools.count()), traced)

    return sampler, np.array(build.constants or [1], float), root.text


def samples_of(sampler, parameters, count):
    return run(lambda p: jax.vmap(sampler, (0, None))(random.split(random.key(0), count), p), parameters)


def check_float32(sampler, parameters, near, samples, is_on_edge, has_gradient=True):
    """`samples` are float64's. `is_on_edge` excuses a row of float32 samples for not scoring finite."""
    with jax.enable_x64(False):
        parameters = np.float32(parameters)
        own = samples_of(sampler, parameters, OWN_SAMPLES)
        both = jax.tree.map(lambda *leaves: np.concatenate(leaves), narrowed(samples), own)
        found = scorer(sampler, COMPARED + OWN_SAMPLES)(both, parameters)
    for i in np.flatnonzero(~np.isfinite(found.value)):
        assert is_on_edge(both, i), f"its own float32 sample {take(both, i)} scores {found.value[i]}"
    near.check_float32(take(found, slice(COMPARED)), has_gradient)


def check_scalar(seed):
    """Gives the reason if the program cannot be checked."""
    sampler, traced, text = generate(seed)
    survey = Survey(samples := samples_of(sampler, traced, SAMPLES))
    score = scorer(sampler, 1024)
    scores = score(survey.points, traced).value
    if np.isnan(scores).any():
        return f"log_prob at {survey.points[np.isnan(scores)][0]}"
    if np.isin(survey.points[scores == np.inf], survey.atoms).any():
        return "samples have rounded onto a pole of the density"
    survey.check_density(scores)
    # An atom that was missed comes again and again; a rounding onto an end is rare.
    is_rare = lambda both, i: np.sum(both == both[i]) == 1 and both[i] not in np.float32(survey.atoms)
    near = Sensitivity(score, samples[:COMPARED], traced, fixed=1.0)
    near.check_gradient()
    check_float32(sampler, traced, near, samples[:COMPARED], is_rare)
    if seed % 4 or len(text) > 50:  # a long program's distribution function is slow to derive
        return None
    try:
        tails = run(jax.vmap(ppl.log_cdf(sampler), (0, None)), survey.edges, traced)
    except ppl.NoDensityError:
        return None
    if np.isnan(tails).any():
        return f"log_cdf at {survey.edges[np.isnan(tails)][0]}"
    return survey.check_cdf(tails, scores)


def check_structured(seed):
    program = Structured(seed)
    parameters, score = program.parameters, scorer(program.sampler, 64)
    samples = samples_of(program.sampler, parameters, COMPARED)
    is_on_edge = lambda both, i: program.is_on_edge(take(both, i))
    inside = [i for i in range(COMPARED) if not is_on_edge(samples, i)]
    if not inside:
        return "every float64 sample is on an edge"
    samples = take(samples, np.resize(inside, COMPARED))
    near = Sensitivity(score, samples, parameters)
    near.check_float64([program.log_prob(take(samples, i)) for i in range(3)])
    near.check_gradient()
    is_fixed = seed % 8 == 1  # in float32, the parameters are then Python's numbers
    sampler = (lambda key, p: program.sampler(key, p, parameters.tolist())) if is_fixed else program.sampler
    check_float32(sampler, parameters, near, samples, is_on_edge, has_gradient=not is_fixed)
    return None


def verdict(seed):
    """One of "right", "refused" and "unchecked", and the reason; a wrong number fails an assertion."""
    try:
        reason = (check_structured if seed % 2 else check_scalar)(seed)
    except ppl.NoDensityError as refusal:
        assert re.search(r"(programs|structured)\.py:", str(refusal)), refusal
        return "refused", str(refusal).splitlines()[0]
    return ("unchecked", reason) if reason else ("right", "")


def main(count, first=0):
    jax.config.update("jax_enable_x64", True)
    gc.set_threshold(100_000)  # tracing makes many objects and few cycles
    tally = collections.Counter()
    for seed in range(first, first + count):
        try:
            outcome, reason = verdict(seed)
        except Exception as error:
            outcome, reason = "WRONG", f"{type(error).__name__}: {error}"
        tally[outcome] += 1
        if outcome != "right":
            text = Structured(seed).text if seed % 2 else generate(seed)[2]
            print(f"seed {seed} {outcome}: {text}: {reason}", flush=True)
        if seed % 50 == 49:
            jax.clear_caches()
            print(seed + 1, dict(tally), flush=True)
    print(dict(tally))
    return bool(tally["WRONG"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
