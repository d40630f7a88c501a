"""Staging flattens a function without changing it, and recognises library calls by their bodies alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn, random
from jax.scipy import special
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

X = np.array([[0.2, 0.5], [0.7, 0.9]])


def names(f, *args):
    return [equation.primitive.name for equation in ppl.stage(f)(*args)[0].eqns]


def test_calls_are_inlined_and_repeated_or_dead_equations_dropped():
    def f(x):
        jnp.cos(x)
        return jax.jit(jnp.sin)(x) + jax.checkpoint(jnp.sin)(x)

    assert names(f, X) == ["sin", "add"]


def test_trees_keywords_and_abstract_arguments():
    f = lambda tree, power: {"y": tree["a"] ** power, "z": [tree["b"]]}
    arguments = ({"a": jax.ShapeDtypeStruct((2,), np.float32), "b": 1.0},)
    closed, (in_tree, out_tree) = ppl.stage(f)(*arguments, power=3)
    assert in_tree == jax.tree.structure(arguments) and out_tree == jax.tree.structure({"y": 0, "z": [0]})
    assert [(aval.shape, aval.dtype) for aval in closed.out_avals] == [((2,), np.float32), ((), np.float64)]


def test_the_staged_jaxpr_computes_the_same_values():
    def f(key, x):
        keys = random.split(key, 3)
        mapped = jax.vmap(lambda k, a: random.gamma(k, a), (0, 1), 1)(keys[:2], x)
        parts = jnp.split(jnp.concatenate([x * x, nn.softplus(x)]), 2)
        return mapped, random.categorical(keys[2], x), special.logit(x), jax.vmap(jnp.hypot, (1, 0))(*parts)

    closed, _ = ppl.stage(f)(random.key(0), X)
    staged = lambda *args: tuple(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args))
    assert_close(*run(lambda *args: (staged(*args), f(*args)), random.key(0), X))


@pytest.mark.parametrize("key", [random.key, random.PRNGKey])
def test_each_sampler_call_is_one_draw(key):
    f = lambda k: (random.binomial(k, 5, 0.5), random.categorical(k, X), random.normal(k), random.normal(k))
    assert [name for name in names(f, jax.eval_shape(key, 0)) if name != "random_wrap"] == ["draw"] * 4


def test_library_functions_stay_whole_back_to_back():
    f = lambda x: special.ndtri(special.ndtr(special.ndtr(special.logit(x))))
    assert names(f, X) == ["logit", "ndtr", "ndtr", "ndtri"]


def test_a_function_of_the_same_name_is_not_mistaken():
    @jax.jit
    def logaddexp(x, y):
        return 3 * x + y

    @jax.jit
    def _normal(key):
        return random.laplace(key)

    check_inverse(lambda x: logaddexp(x, 0.0), X)
    assert_close(run(ppl.log_prob(_normal), 0.3), stats.laplace.logpdf(0.3))


def test_a_derivative_of_a_library_function_is_not_mistaken_for_it():
    check_inverse(lambda x: (x[0], jax.jvp(special.logit, (x[0],), (x[1],))[1]), X)
    check_inverse(lambda x: jax.jvp(nn.softplus, (x[0],), (x[1],)), X)


def test_the_gradient_of_a_sampler_is_not_mistaken_for_a_draw():
    f = lambda key: jax.grad(lambda a: random.gamma(key, a))(2.0)
    with pytest.raises(ppl.NoDensityError):
        ppl.log_prob(f)(0.3)


def test_errors_point_at_the_line_that_called_a_cached_function():
    def first(x):
        return jnp.round(x)

    def second(x):
        return jnp.round(x)

    for f in (first, second):
        with pytest.raises(ppl.NonInvertibleError, match=f"test_stage.py:{f.__code__.co_firstlineno + 1},"):
            ppl.inverse(f)(X)


def test_effects_do_not_stop_a_derivation():
    def f(x):
        jax.debug.print("{}", x)
        return 2 * x

    assert_close(run(ppl.inverse(f), X), X / 2)


def test_bad_input():
    def mutating(x):
        cell = jax.new_ref(x)
        cell[...] += 1
        return cell[...]

    with pytest.raises(TypeError, match="expects a function"):
        ppl.stage("f")
    with pytest.raises(ValueError, match="mutable array reference"):
        ppl.stage(mutating)(X)
    with pytest.raises(ValueError, match=r"(?s)Python control flow.*test_stage.py"):
        ppl.stage(lambda x: x if x > 0 else lax.neg(x))(1.0)
