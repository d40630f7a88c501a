import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random
from scipy import special, stats

import ppl
from tests.inversion.oracles import assert_close, run

Y = np.array([0.4, 1.3, 0.2, 2.1])
COUNTS = np.array([1, 0, 3, 2])
twice = lambda value: (value, value)
before = lambda y, first: np.concatenate([[first], y[:-1]])


def autoregression(key, rho, length=4):
    return lax.scan(lambda x, k: twice(rho * x + random.normal(k)), 0.0, random.split(key, length))[1]


def carried_key(key, rho, length=4):
    def step(carry, _):
        key, subkey = random.split(carry[1])
        x = rho * carry[0] + random.normal(subkey)
        return (x, key), x

    return lax.scan(step, (0.0, key), length=length)[1]


def counted(key, rho):
    def step(carry, _):
        x = rho * carry[0] + random.normal(random.fold_in(key, carry[1]))
        return (x, carry[1] + 1), x

    return lax.scan(step, (0.0, 0), length=4)[1]


def key_used_afterwards(key, rho):
    def step(carry, _):
        key, subkey = random.split(carry[1])
        x = rho * carry[0] + random.normal(subkey)
        return (x, key), x

    (last, key), ys = lax.scan(step, (0.0, key), length=3)
    return jnp.append(ys, rho * last + random.normal(key))


def nested(key, rho):
    def row(carry, _):
        def step(carry, _):
            key, subkey = random.split(carry[1])
            x = rho * carry[0] + random.normal(subkey)
            return (x, key), x

        return lax.scan(step, carry, length=2)

    return lax.scan(row, (0.0, key), length=2)[1].ravel()


def last_step_dropped(key, rho):
    return autoregression(key, rho, 6)[:4]


def first_state_drawn(key, rho):
    first, rest = random.split(key)
    return lax.scan(
        lambda x, k: (rho * x + random.normal(k), x), random.normal(first), random.split(rest, 4)
    )[1]


def mapped(key, rho):
    return jax.vmap(carried_key, (0, None))(key[None], rho)[0]


@pytest.mark.parametrize(
    "sampler",
    [
        autoregression,
        carried_key,
        counted,
        key_used_afterwards,
        nested,
        last_step_dropped,
        first_state_drawn,
        mapped,
    ],
)
def test_every_way_to_write_an_autoregression(sampler):
    derived = lambda rho: (
        ppl.log_prob(sampler, reduce=False)(Y, rho),
        jax.value_and_grad(ppl.log_prob(sampler), 1)(Y, rho),
    )
    noise = Y - 0.7 * before(Y, 0)
    terms = stats.norm.logpdf(noise)
    assert_close(run(derived, 0.7), (terms, (terms.sum(), noise @ before(Y, 0))))


def test_a_carry_that_follows_from_the_sample_needs_no_loop():
    def sampler(key, weights):
        def step(history, key):
            y = weights @ history + random.normal(key)
            return jnp.append(y, history[:-1]), y

        return lax.scan(step, jnp.zeros(3), random.split(key, 4))[1]

    lowered = jax.jit(ppl.log_prob(sampler)).lower(Y, Y[:3] / 3)
    assert "while" not in lowered.as_text()
    assert_close(
        lowered.compile()(Y, Y[:3] / 3), stats.norm.logpdf(Y - np.convolve(Y, [0, *Y[:3] / 3])[:4]).sum()
    )


@pytest.mark.parametrize("sampler", [autoregression, carried_key])
def test_the_derived_program_does_not_grow_with_the_loop(sampler):
    text = lambda n: jax.jit(lambda y: ppl.log_prob(sampler)(y, 0.5, n)).lower(np.ones(n)).as_text()
    assert text(100).count("\n") == text(100_000).count("\n")


def test_hidden_state_with_counts_and_their_link():
    def sampler(key, a):
        def step(level, key):
            count = random.poisson(key, jnp.exp(level))
            return a * level + jnp.log1p(count) / 4, 0.1 * count

        return lax.scan(step, -800.0, random.split(key, 4))[1]

    levels = [-800.0]
    for count in COUNTS[:-1]:
        levels.append(0.001 * levels[-1] + np.log1p(count) / 4)
    expected = (COUNTS * levels - np.exp(levels) - special.gammaln(COUNTS + 1)).sum()
    samples = 0.1 * np.stack([COUNTS, COUNTS + np.array([0, 0.5, 0, 0]), COUNTS - 1])
    assert_close(
        run(jax.vmap(ppl.log_prob(sampler), (0, None)), samples, 0.001),
        np.array([expected, -np.inf, -np.inf]),
    )


@pytest.mark.parametrize("inside", [True, False])
def test_a_step_after_an_impossible_one_leaves_no_nan(inside):
    def sampler(key, rate):
        keys = random.split(key, 4)
        step = lambda x, e: twice(jnp.sqrt(rate * x) * (random.exponential(e) if inside else e))
        return lax.scan(step, 1.0, keys if inside else random.exponential(key, (4,)))[1]

    samples = np.stack([Y, Y * [1, -1, 1, 1], Y * [1, np.nan, 1, 1]])
    values, slopes = run(jax.vmap(jax.value_and_grad(ppl.log_prob(sampler), 1), (0, None)), samples, 2.0)
    scales = np.sqrt(2 * before(Y, 1))
    assert_close(values, np.array([stats.expon.logpdf(Y, scale=scales).sum(), -np.inf, np.nan]))
    assert_close(slopes[:2], np.array([(Y / scales - 1).sum() / 4, 0]))


def test_regimes_in_float32(float32):
    def sampler(key, stay):
        def step(state, key):
            a, b = random.split(key)
            state = random.bernoulli(a, nn.sigmoid(jnp.where(state, stay, -stay)))
            return state, (state, lax.cond(state, random.exponential, lambda k: 2 * random.normal(k), b))

        return lax.scan(step, False, random.split(key, 4))[1]

    states = COUNTS > 1
    switches = special.log_expit(np.where(states == before(states, False), 1.5, -1.5))
    expected = switches.sum() + np.where(states, stats.expon.logpdf(Y), stats.norm.logpdf(Y, 0, 2)).sum()
    found = run(ppl.log_prob(sampler), (states, Y), 1.5)
    assert found.dtype == np.float32
    assert_close(found, expected, 1e-6)


def chain(next_key, draw_key, length=4):
    def sampler(key):
        step = lambda k, i: (next_key(k, i), random.normal(draw_key(k, i)))
        return lax.scan(step, key, jnp.arange(length))[1]

    return sampler


@pytest.mark.parametrize(
    "sampler",
    [
        chain(lambda k, i: k, lambda k, i: k),
        chain(lambda k, i: k, lambda k, i: random.fold_in(k, i // 2)),
        chain(lambda k, i: random.split(k)[0], lambda k, i: k),
        chain(lambda k, i: random.fold_in(k, i), lambda k, i: random.fold_in(k, 900), 1000),
        lambda key: jnp.append(carried_key(key, 0.5, 3), random.normal(random.split(key)[1])),
    ],
)
def test_keys_that_meet_are_refused(sampler):
    sample = np.ones(jax.eval_shape(sampler, random.key(0)).shape)
    with pytest.raises(ppl.NoDensityError, match=r"(?s)key.*test_loops.py:.*No density exists"):
        ppl.log_prob(sampler)(sample)


def test_traced_indices_are_checked_at_run_time():
    sampler = lambda key, ids: lax.map(lambda i: random.normal(random.fold_in(key, i)), ids)
    found = run(jax.vmap(ppl.log_prob(sampler), (None, 0)), Y, np.array([COUNTS, [5, 1, 2, 5]]))
    assert_close(found, np.array([stats.norm.logpdf(Y).sum(), np.nan]))


@pytest.mark.parametrize("keep", [lambda ys: ys[1:], lambda ys: ys[-1]])
def test_a_hidden_step_is_refused(keep):
    with pytest.raises(ppl.NoDensityError, match=r"test_loops\.py:"):
        step = lambda last, k: twice(0.5 * last + random.laplace(k))
        ppl.log_prob(lambda key: keep(lax.scan(step, 0.0, random.split(key, 4))[1]))(keep(Y))


def test_an_impossible_value_that_becomes_a_parameter():
    sampler = lambda key, a: lax.scan(lambda x, k: twice(random.gamma(k, a * x)), 1.0, random.split(key, 4))[
        1
    ]
    assert_close(run(jax.value_and_grad(ppl.log_prob(sampler), 1), Y * [1, -1, 1, 1], 0.5), (-np.inf, 0.0))


def test_a_sampler_with_tables_of_its_own():
    def plain(key, p):
        return lax.scan(
            lambda alive, k: twice(alive - random.binomial(k, alive, p)), 9.0, random.split(key, 3)
        )[1]

    expected = stats.binom.logpmf([2, 0, 3], [9, 7, 7], 0.3).sum()
    assert_close(run(ppl.log_prob(plain), np.array([7, 7, 4]), 0.3), expected)
    branched = lambda key, p: lax.cond(
        p > 0, lambda: random.binomial(key, 9, p), lambda: random.binomial(key, 9, -p)
    )
    assert_close(run(ppl.log_prob(branched), 2, -0.3), stats.binom.logpmf(2, 9, 0.3))


def branching(key, rho):
    return lax.cond(rho > 0, autoregression, lambda key, _: random.laplace(key, (4,)), key, rho)


@pytest.mark.parametrize("sampler", [autoregression, carried_key, branching])
def test_series_sharded_over_devices(sampler):
    mesh, series = jax.sharding.Mesh(jax.devices(), "rows"), np.outer(COUNTS, Y)
    each = lambda y, rho: jax.vmap(ppl.log_prob(sampler), (0, None))(y, rho)
    sharded = jax.shard_map(each, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))
    expected = [stats.norm.logpdf(y - 0.7 * before(y, 0)).sum() for y in series]
    assert_close(run(sharded, series, 0.7), np.array(expected))


def test_a_binomial_price_tree():
    step = lambda price, key: twice(price * 1.1 ** (2 * random.bernoulli(key, 0.25) - 1))
    sampler = lambda key: lax.scan(step, 1.0, random.split(key, 3))[1]
    found = run(jax.vmap(ppl.log_prob(sampler)), 1.1 ** np.array([[-1, -2, -1], [-1, -1, 0.0]]))
    assert_close(found, np.array([np.log(0.75**2 * 0.25), -np.inf]))


def test_a_failed_proof_in_a_loop_is_nan_not_impossible():
    step = lambda a, z: twice(z + a * jnp.tanh(z))
    sampler = lambda key: lax.scan(step, 2.0, random.normal(key, (2,)))[1]
    assert np.isnan(run(ppl.log_prob(sampler), np.array([-3.0, 0])))
