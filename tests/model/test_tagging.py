import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import ppl


def instructions(f, *args):
    """The compiled code, without its names and source lines."""
    text = jax.jit(lambda *xs: f(*xs)).lower(*args).compile().as_text()
    lines = [line for line in text.splitlines() if " = " in line]
    return [re.sub(r"%[\w.\-]+|, metadata=\{.*?\}", "", line) for line in lines]


def test_tags_compile_to_nothing(optimised):
    def build(tag, nest):
        def step(carry, x):
            tag(jnp.tan(x), "dead")
            return tag(carry * jnp.sin(x), "carry"), tag({"a": x, "b": carry + x}, "pair")["b"]

        row = nest(lambda xs: lax.scan(step, xs[0], xs)[1].sum())
        return jax.value_and_grad(lambda xs: jax.vmap(row, 1)(tag(xs, "xs")).sum())

    tagged = build(
        lambda x, name: ppl.sow(x, tag="t", name=name, mode="append"), lambda f: ppl.nest(f, scope="s")
    )
    plain = build(lambda x, name: x, lambda f: f)
    assert instructions(tagged, np.ones((3, 2))) == instructions(plain, np.ones((3, 2)))


def test_tags_are_identities_under_every_derivative():
    f = lambda x: ppl.sow_cond(ppl.sow(3 * x, tag="t", name="a", key=x), False, tag="t", name="b")
    assert f(2.0) == 6
    assert jax.linear_transpose(lambda x: ppl.sow(3 * x, tag="t", name="a", key=x), 1.0)(2.0) == (6,)
    assert jax.hessian(lambda x: f(x) ** 2)(2.0) == 18


def test_a_tied_value_is_mapped_with_its_key():
    def f(key):
        ppl.sow(jnp.zeros(2), tag="t", name="shared")
        ppl.sow(jnp.zeros(2), tag="t", name="own", key=key)

    reaps = ppl.reap(jax.vmap(f), tag="t")(jax.random.split(jax.random.key(0), 3))
    assert (reaps["shared"].shape, reaps["own"].shape) == ((2,), (3, 2))
    assert_array_equal(ppl.tie_in({"a": 1.0}, (2.0, 3.0)), (2, 3))


def test_nest_keeps_python_control_flow_and_survives_a_cached_trace():
    assert ppl.nest(lambda x: x if x > 0 else -x, scope="s")(jnp.array(-2.0)) == 2
    block = jax.jit(lambda x: ppl.sow(x + 1, tag="t", name="x"))
    twice = lambda x: ppl.nest(block, scope="b")(ppl.nest(ppl.nest(block, scope="c"), scope="a")(x))
    assert ppl.reap(jax.jit(twice), tag="t")(1.0) == {"a": {"c": {"x": 2}}, "b": {"x": 3}}


def test_a_scope_outside_a_harvest_does_not_reach_into_it():
    inner = ppl.reap(lambda x: ppl.sow(x, tag="t", name="x"), tag="t")
    assert ppl.nest(inner, scope="outer")(1.0) == {"x": 1}


def test_a_tag_that_runs_forward_survives_inversion():
    f = lambda x: x * ppl.sow(jnp.array(2.0), tag="t", name="scale")
    assert_allclose(ppl.plant(ppl.inverse(f), tag="t")({"scale": 4.0}, 8.0), 2)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ppl.sow(1.0, tag="t", name="x", mode="stack"), ValueError, "one of.*'stack'"),
        (lambda: ppl.sow(1.0, tag="t", name="x", mode="cond_clobber"), ValueError, "use ppl.sow_cond"),
        (lambda: ppl.sow_cond(1.0, True, tag="t", name="x", mode="strict"), ValueError, "only the mode"),
        (lambda: ppl.sow_cond(1.0, np.ones(2), tag="t", name="x"), ValueError, "scalar predicate"),
        (lambda: ppl.sow(1.0, tag="t", name=3), TypeError, "name to be a string"),
        (lambda: ppl.sow("text", tag="t", name="x"), TypeError, "'x' to hold arrays, but got str"),
        (lambda: ppl.site(jnp.ones(2), "x"), TypeError, "name to be a string"),
        (lambda: ppl.nest(3, scope="s"), TypeError, "expects a function"),
        (lambda: ppl.factor("f", True), TypeError, "real numbers"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
