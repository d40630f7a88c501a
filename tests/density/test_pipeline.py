"""The passes from a program to its density: no order of rewrites, and no spelling, changes an answer."""

import dataclasses
import random as orders

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random
from scipy import integrate, stats

import ppl
from ppl._src.density import phases, pipeline
from ppl._src.ir.rewriting import Phase
from ppl._src.normalise import passes
from tests.density.programs import generate
from tests.density.scoring import check, keyed
from tests.inversion.oracles import assert_close, run

POINTS = np.array([-1.0, -0.3, 0.0, 0.25, 0.5, 1.0, 2.0])


def survival(keys):
    time = random.exponential(next(keys))
    return jnp.minimum(time, 1.0) + 0.0, time < 1.0


SAMPLERS = {
    "mod": lambda k: jnp.mod(random.normal(next(k)), 2.0),
    "fraction": lambda k: (x := random.normal(next(k))) - jnp.floor(x),
    "floor division": lambda k: random.normal(next(k)) // 0.5,
    "trunc": lambda k: jnp.trunc(random.normal(next(k))),
    "a time and its flag": survival,
    "a cut that falls back on a label": lambda k: jnp.where(
        (x := random.normal(next(k))) > 0, x, -1.0 * random.bernoulli(next(k))
    ),
    "cases that share a draw": lambda k: jnp.where(
        random.bernoulli(next(k)), z := random.normal(next(k)), 2 * z
    ),
    "a gated sum": lambda k: random.bernoulli(next(k)) * random.normal(next(k)) + random.normal(next(k)),
    "t": lambda k: random.normal(next(k)) / jnp.sqrt(random.gamma(next(k), 2.0)),
    "a share": lambda k: (u := random.gamma(next(k), 2.0)) / (u + random.exponential(next(k))),
    "a race": lambda k: 1.0 * jnp.argmax(jnp.arange(3.0) - jnp.log(-jnp.log(random.uniform(next(k), (3,))))),
    "a refused product": lambda k: random.normal(next(k)) * random.laplace(next(k)),
    "a refused wrapping": lambda k: jnp.mod(jnp.sinh(random.normal(next(k))), 1.0),
}


def reordered(monkeypatch, order):
    shuffle = lambda phase: dataclasses.replace(phase, rewrites=order(list(phase.rewrites)))
    for module in (phases, pipeline):
        for name, phase in list(vars(module).items()):
            if isinstance(phase, Phase):
                monkeypatch.setattr(module, name, shuffle(phase))
    monkeypatch.setattr(passes, "LOOPS", list(map(shuffle, passes.LOOPS)))


def outcome(sampler, *args):
    shapes = ppl.stage(sampler)(random.key(0), *args)[1][1]
    sample = POINTS if shapes.num_leaves == 1 else (POINTS, POINTS < 1)
    try:
        return run(lambda y, *args: lax.map(lambda y: ppl.log_prob(sampler)(y, *args), y), sample, *args)
    except ppl.NoDensityError as refusal:
        return str(refusal)


def check_every_order(monkeypatch, sampler, *args, seed=0):
    """The reversed order swaps every pair of rewrites."""
    expected, generator = outcome(sampler, *args), orders.Random(seed)
    for order in (lambda items: items[::-1], lambda items: generator.sample(items, len(items))):
        with monkeypatch.context() as patch:
            reordered(patch, order)
            found = outcome(sampler, *args)
        if isinstance(expected, str):
            assert found == expected
        else:
            assert_close(found, expected)
    return expected


@pytest.mark.parametrize("name", SAMPLERS)
def test_the_order_of_rewrites_changes_nothing(name, monkeypatch):
    assert isinstance(check_every_order(monkeypatch, keyed(SAMPLERS[name])), str) == ("refused" in name)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(40))
def test_the_order_of_rewrites_changes_no_random_program(seed, monkeypatch):
    check_every_order(monkeypatch, *generate(seed)[:2], seed=seed)


def test_a_value_added_to_itself_is_doubled():
    sampler = keyed(lambda k, a: random.poisson(next(k), (g := random.gamma(next(k), a)) + g))
    check(sampler, lambda y, a: stats.nbinom.logpmf(y, a, 1 / 3), [0, 1, 7])


def test_a_uniform_below_a_hidden_beta_is_a_coin():
    sampler = keyed(lambda k, a: random.uniform(next(k), (3,)) < random.beta(next(k), a, 2.0))
    mass = lambda y, a: integrate.quad(
        lambda p: p ** y.sum() * (1 - p) ** (~y).sum() * stats.beta.pdf(p, a, 2), 0, 1
    )
    check(sampler, lambda y, a: np.log(mass(y, a)[0]), [np.array([True, False, True])], 1.7, 1e-7)


@pytest.mark.parametrize("limit, chance", [(-0.5, 0), (0.5, 0.25), (3.0, 1)])
def test_a_coin_whose_limit_may_lie_outside_the_uniform(limit, chance):
    found = run(ppl.log_prob(lambda key, c: random.uniform(key, maxval=2.0) > c), False, limit)
    assert_close(np.exp(found), chance)


def test_a_coin_from_a_uniform_with_its_ends_reversed_has_no_mass_function():
    assert np.isnan(run(ppl.log_prob(lambda key, high: random.uniform(key, maxval=high) < -1), True, -2.0))


def test_a_sampler_may_look_into_the_words_of_a_raw_key():
    sampler = lambda key: random.normal(jnp.stack([key[0], key[1]]), POINTS.shape)
    assert_close(run(ppl.log_prob(sampler), POINTS), stats.norm.logpdf(POINTS).sum())


def test_a_floored_quotient_of_a_minimum_in_a_branch():
    def sampler(keys, rate):
        steps = lambda key: (random.exponential(key, (2,)) / jnp.array([1, rate])).min() // 1.5
        return lax.cond(random.bernoulli(next(keys), 0.25), steps, random.cauchy, next(keys))

    mass = lambda y, rate: stats.geom.logpmf(y + 1, -np.expm1(-1.5 * (1 + rate))) + np.log(0.25)
    check(
        keyed(sampler),
        lambda y, a: mass(y, a) if y % 1 == 0 else np.log(0.75 * stats.cauchy.pdf(y)),
        [2.0, 0.5],
    )


def test_a_coin_keeps_its_logit(float32):
    found = run(ppl.log_prob(lambda key, eta: random.uniform(key) < nn.sigmoid(eta)), False, 40.0)
    assert_close(found, -40.0, 1e-6)


def test_a_choice_between_normals_stays_gaussian():
    def sampler(keys, s, mask):
        shared = jnp.where(mask, s * random.normal(next(keys), (2,)), 0.0)
        return jnp.exp(shared[np.array([0, 0, 1])] + random.normal(next(keys), (3,)))

    y, covariance = np.array([0.5, 2.0, 1.5]), np.eye(3) + 0.49 * np.outer([1, 1, 0], [1, 1, 0])
    expected = stats.multivariate_normal.logpdf(np.log(y), cov=covariance) - np.log(y).sum()
    assert_close(run(ppl.log_prob(keyed(sampler)), y, 0.7, np.array([True, False])), expected)


def test_what_inverts_can_be_integrated_out_and_the_reverse():
    smooth = lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * np.array([1.0, 0.5, 0.2]), 4)
    window = lambda x: lax.reduce_window(x, 0.0, lax.add, (2,), (1,), [(1, 0)])
    for linear in (smooth, window):
        matrix, y = np.stack([linear(row) for row in np.eye(4)], 1), POINTS[:4]
        sampler = keyed(lambda k, f=linear: f(random.normal(next(k), (4,))) + random.normal(next(k), (4,)))
        expected = stats.multivariate_normal.logpdf(y, cov=matrix @ matrix.T + np.eye(4))
        assert_close(run(ppl.log_prob(sampler), y), expected)
        assert_close(run(ppl.inverse(linear), y), np.linalg.solve(matrix, y))


def test_a_choice_of_items_can_be_a_hidden_state():
    def sampler(pick):
        def step(state, key):
            first, second = random.split(key)
            state = pick(first, jnp.array([[0.9, 0.1], [0.3, 0.7]])[state])
            return state, state + random.normal(second)

        return lambda key: lax.scan(step, 0, random.split(key, len(POINTS)))[1]

    forward = np.array([1.0, 0.0])
    for y in POINTS:
        forward = forward @ np.array([[0.9, 0.1], [0.3, 0.7]]) * stats.norm.pdf(y, [0, 1])
    for pick in (
        lambda key, p: random.choice(key, jnp.arange(2), p=p),
        lambda key, p: (random.uniform(key) < p[1]).astype(int),
        lambda key, p: jnp.argmax(jnp.log(p) + random.gumbel(key, (2,))),
    ):
        assert_close(run(ppl.log_prob(sampler(pick)), POINTS), np.log(forward.sum()))
