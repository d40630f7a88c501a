"""A derived function derives once, never goes stale, and nothing that the user has let go of stays alive."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax, random
from numpyro import distributions as dist
from scipy import stats

import ppl
from ppl._src.density import pipeline

SIZE = 37  # no other test's arrays have this length


def walk(key, table):
    step = lambda state, noise: (table * (state + noise), state + noise)
    return lax.scan(step, jnp.zeros(SIZE), random.normal(key, (2, SIZE)))[1]


def sites(key, table):
    return ppl.site("y", table * random.normal(key, (SIZE,)))


def with_custom_inverse(table):
    f = ppl.custom_inverse(lambda x: x * table)
    f.def_inverse_unary(lambda y: y / table)
    return f


Y = np.linspace(0.5, 1, SIZE)
DERIVED = {
    "density": (ppl.log_prob, lambda t: lambda key: t * random.gamma(key, t), Y),
    "loop": (ppl.log_prob, lambda t: lambda key: walk(key, t), np.stack([Y, Y])),
    "fold": (ppl.log_prob, lambda t: lambda key: jnp.abs(t + random.normal(key, (SIZE,))), Y),
    "object": (ppl.log_prob, lambda t: ppl.random_variable(dist.Normal(t)), Y),
    "sites": (ppl.joint_log_prob, lambda t: lambda key: sites(key, t), {"y": Y}),
    "root": (ppl.inverse, lambda t: ppl.monotone(lambda x: x + t * jnp.tanh(x)), Y),
    "custom inverse": (ppl.inverse, with_custom_inverse, Y),
}


def assert_freed(references):
    for _ in range(4):  # one cache's entry may be all that holds another's key
        gc.collect()
        if not any(reference() is not None for reference in references):
            break
    assert [reference() for reference in references] == [None] * len(references)
    assert not [array for array in jax.live_arrays() if SIZE in array.shape]


@pytest.mark.parametrize("name", DERIVED)
def test_nothing_outlives_the_derived_function(name):
    derive, make, sample = DERIVED[name]
    table = jnp.asarray(Y + 1)
    f = make(table)
    jax.eval_shape(derive(f), sample)
    references = weakref.ref(f), weakref.ref(table)
    del f, table
    assert_freed(references)


def test_a_derived_function_does_not_keep_its_arguments():
    density = ppl.log_prob(lambda key, shift, scale: shift(scale * random.normal(key, (SIZE,))))
    sample, scale, table = (jnp.asarray(Y + i) for i in range(3))
    shift = lambda x, table=table: x + table
    density(sample, shift, scale)
    references = [weakref.ref(item) for item in (sample, scale, table, shift)]
    del sample, scale, table, shift
    assert_freed(references)
    assert np.isfinite(density(Y, jnp.exp, 2.0))


@pytest.fixture
def derivations(monkeypatch):
    seen, derive = [], pipeline.derive
    monkeypatch.setattr(pipeline, "derive", lambda *args: seen.append(None) or derive(*args))
    return seen


def test_a_second_call_with_the_same_shapes_does_not_derive_again(derivations):
    sampler = lambda key, link, scale: link(scale * random.normal(key, jnp.shape(scale)))
    density, link = ppl.log_prob(sampler), lambda x: x + 1
    for value in (1.0, 2.0, 3.0):
        assert density(value, link, value) == pytest.approx(stats.norm.logpdf(value, 1, value))
    assert len(derivations) == 1


class Settings:
    scale = 1.0


def closed_over(holder, place):
    return lambda: holder[place], lambda value: holder.__setitem__(place, value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: closed_over({"scale": 1.0}, "scale"),
        lambda: closed_over([1.0] * 5000, 4000),
        lambda: closed_over(np.ones(10**6), 777_777),
        lambda: closed_over(pd.Series([1.0, 1.0]), 1),
        lambda: (lambda: Settings.scale, lambda value: setattr(Settings, "scale", value)),
    ],
)
def test_a_derived_function_sees_each_change_to_what_its_program_reads(make, derivations):
    read, write = make()
    density, inverse = ppl.log_prob(lambda k: read() * random.normal(k)), ppl.inverse(lambda x: read() * x)
    for value in (1.0, 3.0, 1.0):
        write(value)
        assert density(0.5) == pytest.approx(stats.norm.logpdf(0.5, 0, value))
        assert inverse(0.5) == pytest.approx(0.5 / value)
    assert len(derivations) == 2


def test_a_change_in_place_to_a_large_table_or_to_a_rule_is_seen():
    table, rule = np.zeros(10**6), {"scale": 2.0}
    density = ppl.log_prob(lambda key: jnp.sum(table) + random.normal(key))
    f = ppl.custom_inverse(lambda x: 2 * x)
    f.def_inverse_unary(lambda y: y / rule["scale"])
    inverse = ppl.inverse(f)
    assert (density(0.0), inverse(8.0)) == pytest.approx((stats.norm.logpdf(0), 4))
    table[-1], rule["scale"] = 2, 4.0
    assert (density(0.0), inverse(8.0)) == pytest.approx((stats.norm.logpdf(2), 2))
