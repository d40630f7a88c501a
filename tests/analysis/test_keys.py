"""Key lineage, seen through `log_prob`: draws are scored only if they are independent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import clone, fold_in, key_data, normal, split, uniform, wrap_key_data
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, run


def draws(keys_of):
    return lambda key, *args: jnp.stack([normal(k) for k in keys_of(key, *args)])


def chain(key):
    for _ in range(3):
        key, other = split(key)
        yield other


INDEPENDENT = {
    "split": split,
    "split twice": lambda k: [split(k, 2)[0], split(k, 5)[3]],
    "a chain": chain,
    "a grid": lambda k: split(k, (2, 2)).T.ravel(),
    "fold_in": lambda k: [fold_in(k, 0), fold_in(k, 1), fold_in(fold_in(k, 2), 0)],
    "fold_in past a split": lambda k: [*split(k), fold_in(k, 2)],
    "vmap of fold_in": lambda k: jax.vmap(fold_in, (None, 0))(k, jnp.arange(3)),
    "vmap of split": lambda k: jax.vmap(split, 0, 1)(split(k)).ravel(),
    "gathered": lambda k: split(k, 4)[np.array([3, 0])],
    "raw": lambda k: split(key_data(k), 3)[::-1],
    "raw and back": lambda k: [wrap_key_data(key_data(s)) for s in split(k)],
    "under jit": jax.jit(split),
}


def test_independent_draws():
    programs = [draws(keys_of) for keys_of in INDEPENDENT.values()]
    samples = [np.linspace(0, 1, jax.eval_shape(f, jax.random.key(0)).size) for f in programs]
    found = run(lambda ys: [ppl.log_prob(f)(y) for f, y in zip(programs, ys)], samples)
    assert_close(found, [stats.norm.logpdf(y).sum() for y in samples])


REUSED = {
    "one key twice": draws(lambda k: [k, k]),
    "two laws": lambda k: (normal(k), uniform(k)),
    "two shapes": lambda k: (normal(k), normal(k, (3,))),
    "a clone": draws(lambda k: [k, clone(k)]),
    "parent and child": draws(lambda k: [k, split(k)[0]]),
    "parent and grandchild": draws(lambda k: [k, fold_in(split(k)[0], 7)]),
    "two splits": draws(lambda k: [split(k, 2)[1], split(k, 5)[1]]),
    "a grid and a row": draws(lambda k: [split(k, (2, 2))[1, 0], split(k, 4)[2]]),
    "fold_in and split": draws(lambda k: [fold_in(k, 1), split(k)[1]]),
    "computed data": draws(lambda k: [fold_in(k, 2), fold_in(k, jnp.int32(1) + 1)]),
    "raw and typed": draws(lambda k: [k, key_data(k)]),
    "under jit": lambda k: (normal(k), jax.jit(normal)(k)),
    "repeated index": lambda k: jax.vmap(normal)(split(k)[np.array([0, 1, 0])]),
    "broadcast": lambda k: jax.vmap(normal)(jnp.broadcast_to(k, (2,))),
    "repeated data": lambda k: jax.vmap(lambda i: normal(fold_in(k, i)))(jnp.arange(4) // 2),
    "vmap of a parameter alone": lambda k: jax.vmap(lambda a: jax.random.gamma(k, a))(jnp.arange(1.0, 3.0)),
    "vmap of a shift alone": lambda k: jax.vmap(lambda a: a + normal(k))(jnp.arange(2.0)),
    "vmap of logits alone": lambda k: jax.vmap(lambda a: jax.random.categorical(k, a))(jnp.eye(2)),
    "hidden in a parameter": lambda k: (lambda a: (a, jax.random.poisson(k, a)))(uniform(k)),
    "inside a composite sampler": lambda k: (jax.random.t(k, 3.0), normal(split(k)[0])),
    "words swapped": draws(lambda k: [k, key_data(k)[::-1][::-1]]),
}


@pytest.mark.parametrize("name", REUSED)
def test_reuse_is_refused(name):
    f = REUSED[name]
    with pytest.raises(ppl.NoDensityError, match=r"test_keys\.py:\d+"):
        jax.eval_shape(ppl.log_prob(f), jax.eval_shape(f, jax.random.key(0)))


def test_the_refusal_says_that_no_density_exists():
    with pytest.raises(ppl.NoDensityError, match=r"(?s)more than one draw.*No density exists.*split"):
        ppl.log_prob(REUSED["two laws"])((0.1, 0.2))


@pytest.mark.parametrize(
    "keys_of",
    [
        lambda k, i: [fold_in(k, i), fold_in(k, 1)],
        lambda k, i: [fold_in(k, i), split(k)[1]],
        lambda k, i: [fold_in(k, i), fold_in(k, 2 * i - 1)],
        lambda k, i: [fold_in(k, i), fold_in(fold_in(k, 1), 0)],
    ],
)
def test_traced_data_are_checked_at_run_time(keys_of):
    y = np.array([0.3, 0.4])
    found = run(jax.vmap(lambda i: ppl.log_prob(draws(keys_of))(y, i)), np.array([5, 1]))
    assert_close(found, np.array([stats.norm.logpdf(y).sum(), np.nan]))


def test_a_seed_computed_from_a_draw_is_not_a_constant():
    def f(key):
        seed = jax.random.randint(key, (), 0, 100)
        return normal(jax.random.key(seed))

    with pytest.raises(ppl.NoDensityError):
        ppl.log_prob(f)(0.3)
