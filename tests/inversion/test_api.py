"""How the inverse is called, what it composes with, and what it says about bad input."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax, nn
from jax.sharding import Mesh, PartitionSpec

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

Y = np.array([0.5, 1.25, 2.0, 3.5])
Pair = collections.namedtuple("Pair", ["a", "b"])


def coupled(a, b):
    return jnp.exp(a), b * jnp.exp(a)


def test_several_inputs_and_outputs():
    check_inverse(coupled, Y, -Y)
    check_inverse(lambda tree, c: [Pair(tree["a"] * c, c), jnp.exp(tree["b"][0])], {"a": Y, "b": (0.3,)}, 2.0)


@pytest.mark.parametrize("examples", [(), (1.0, 1.0), (jax.ShapeDtypeStruct((), float),) * 2])
def test_outputs_together_or_apart(examples):
    inverse = ppl.inverse(coupled, *examples)
    found = run(lambda: [inverse(2.0, 3.0), inverse((2.0, 3.0))])
    assert_close(found, [(np.log(2), 1.5)] * 2)


def test_one_argument_that_is_a_pytree():
    by_tuple, by_list = (ppl.inverse(lambda pair, kind=kind: kind(coupled(*pair))) for kind in (tuple, list))
    by_name = ppl.inverse(lambda pair: Pair(*coupled(pair.a, pair.b)))
    found = run(lambda y: [by_tuple((y, 3.0)), by_tuple(y, 3.0), by_list([y, y]), by_name(Pair(y, 3.0))], 2.0)
    assert_close(found, [(np.log(2), 1.5), (np.log(2), 1.5), [np.log(2), 1.0], Pair(np.log(2), 1.5)])


def test_a_default_argument_is_not_taken_for_an_input():
    inverse = ppl.inverse(lambda pair, scale=2.0: (pair[0] * scale, pair[1]))
    assert_close(run(inverse, (4.0, 3.0)), (2.0, 3.0))


def test_keywords_are_known_values():
    f = lambda x, scale, flip=False, kind="log": (
        (jnp.log(x) if kind == "log" else x)[:: -1 if flip else 1] * scale
    )
    inverse = ppl.inverse(f)
    found = run(lambda s: [inverse(Y, scale=s, flip=True), inverse(Y, scale=[1, 2, 3, 4], kind="none")], 2.0)
    assert_close(found, [np.exp(Y[::-1] / 2), Y / [1, 2, 3, 4]])


def test_containers_of_data_agree():
    inverse = ppl.inverse_and_ildj(jnp.exp, Y)
    forms = [list(Y), Y.tolist(), pd.Series(Y), pd.Series(Y, dtype="Float64"), jnp.asarray(Y)]
    forms += [Y.astype(dtype) for dtype in (np.float16, np.float32, np.longdouble)]
    assert_close(run(lambda: [inverse(y) for y in forms]), [(np.log(Y), -np.log(Y).sum())] * len(forms))


def test_missing_data_are_nan():
    forms = [
        np.ma.masked_array([1.0, 5.0], [False, True]),
        pd.Series([1, None], dtype="Int64"),
        pd.Series([1.0, pd.NA]),
    ]
    assert_close(run(lambda: [ppl.inverse(jnp.exp)(y) for y in forms]), [np.array([0, np.nan])] * 3)


def test_without_x64(float32):
    x, ildj = ppl.inverse_and_ildj(lambda x: nn.softplus(x) * np.float64(2))(Y)
    assert x.dtype == ildj.dtype == np.float32
    assert_close(x, np.log(np.expm1(Y / 2)), 1e-6)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision(dtype):
    x, ildj = run(ppl.inverse_and_ildj(lambda x: jnp.exp(x) * 2), np.full(3000, 3.0).astype(dtype))
    assert x.dtype == dtype
    assert_close([x[0].astype(float), ildj.astype(float)], [np.log(1.5), -3000 * np.log(3)], 1e-2)


def test_strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = run(
            ppl.inverse_and_ildj(lambda x: jnp.cumsum(jnp.exp(x), 1) * Y[None]), np.cumsum([Y], 1) * Y
        )
    assert_close(found, (np.log([Y]), -2 * np.log(Y).sum()))


def test_second_order_in_the_output_keywords_and_closure():
    def derived(p):
        x, ildj = ppl.inverse_and_ildj(lambda x, shift: nn.sigmoid(x * p[1] + shift))(p[0], shift=p[2])
        return x**2 + ildj

    def by_hand(p):
        return ((jnp.log(p[0] / (1 - p[0])) - p[2]) / p[1]) ** 2 - jnp.log(p[0] * (1 - p[0]) * p[1])

    twice = lambda f, p: (jax.hessian(f)(p), jax.jacrev(jax.grad(jax.jit(f)))(p))
    assert_close(*run(lambda p: (twice(derived, p), twice(by_hand, p)), np.array([0.3, 1.5, -0.4])))


def test_under_vmap_scan_and_shard_map():
    f = lambda x, c: jnp.cumsum(nn.softplus(jnp.tanh(x[::-1]) * c)).at[0].multiply(2.0)
    inverse = lambda y, c: ppl.inverse_and_ildj(f)(y, c=c)
    spec, mesh = PartitionSpec("i"), Mesh(np.array(jax.devices()), "i")

    def derived(x, c):
        y = jax.vmap(f)(x, c)
        return [
            (x, -jnp.linalg.slogdet(jax.vmap(jax.jacfwd(f))(x, c))[1]),
            jax.vmap(inverse, (1, 0))(y.T, c),
            lax.map(lambda pair: inverse(*pair), (y, c)),
            jax.shard_map(jax.vmap(inverse), mesh=mesh, in_specs=spec, out_specs=spec)(y, c),
        ]

    expected, *found = run(derived, np.outer(Y, [0.1, -0.2, 0.3]), Y)
    assert_close(found, [expected] * 3)


def test_shard_map_over_a_known_value_alone():
    spec, mesh = PartitionSpec("i"), Mesh(np.array(jax.devices()), "i")
    inverse = lambda c: ppl.inverse(lambda x: jnp.exp(x * c[0]))(Y[:1] + 1)
    assert_close(run(jax.shard_map(inverse, mesh=mesh, in_specs=spec, out_specs=spec), Y), np.log(1.5) / Y)


def test_inverse_of_an_inverse():
    assert_close(run(ppl.inverse(ppl.inverse(lambda x: 2 * jnp.sinh(x) + 1)), Y), 2 * np.sinh(Y) + 1)


def test_principal_branches():
    found = run(lambda: [ppl.inverse(f)(0.25) for f in (jnp.square, jnp.abs, jnp.sin, jnp.cos, jnp.tan)])
    assert_close(found, [0.5, 0.25, np.arcsin(0.25), np.arccos(0.25), np.arctan(0.25)])


def test_a_range_upstream_picks_the_branch():
    check_inverse(lambda x: jnp.square(-jnp.exp(x)), Y)
    check_inverse(lambda x: jnp.sin(2 + nn.sigmoid(x)), Y)


def test_forward_terms_off_the_principal_branch_and_outside_the_domain():
    x = np.array([-2.0, 4.0])
    functions = (jnp.square, jnp.sin, jnp.cosh, jnp.log, jnp.tan)
    found = run(lambda: [ppl.forward_and_fldj(f, reduce_fldj=False)(x)[1] for f in functions])
    slopes = [2 * x, np.cos(x), np.sinh(x), np.array([np.nan, 0.25]), np.cos(x) ** -2]
    assert_close(found, [np.log(abs(slope)) for slope in slopes])


def custom_rules():
    doubled_jvp = jax.custom_jvp(lambda x: jnp.exp(x))
    doubled_jvp.defjvps(lambda t, y, x: 2 * t * y)
    doubled_vjp = jax.custom_vjp(lambda x: jnp.exp(x))
    doubled_vjp.defvjp(lambda x: (jnp.exp(x), jnp.exp(x)), lambda y, g: (2 * g * y,))
    mapped = jax.custom_batching.custom_vmap(lambda x: jnp.exp(x))
    mapped.def_vmap(lambda size, batched, x: (2 * jnp.exp(x), True))
    return {"jvp": doubled_jvp, "vjp": doubled_vjp, "vmap": mapped}


@pytest.mark.parametrize("kind", ["jvp", "vjp", "vmap"])
def test_custom_rules_are_opened_to_invert_and_kept_to_run_forward(kind):
    exp = custom_rules()[kind]
    shifted = lambda c: ppl.inverse(lambda x: x - exp(c))(0.0)
    transformed = jax.vmap(shifted if kind == "vmap" else jax.grad(shifted))
    found = run(lambda y: (ppl.inverse_and_ildj(exp)(y), transformed(y)), Y)
    assert_close(found, ((np.log(Y), -np.log(Y).sum()), 2 * np.exp(Y)))


def test_named_scopes_reach_the_hlo():
    def f(x):
        with jax.named_scope("outer"):
            return jax.jit(jax.named_scope("inner")(lambda v: jnp.exp(v)))(x)

    lines = jax.jit(ppl.inverse(f)).lower(Y).compile().as_text().splitlines()
    assert any(" log(" in line and "outer/inner" in line for line in lines)


def test_a_long_program_meets_no_recursion_limit():
    def f(x):
        for _ in range(1200):
            x = lax.neg(x)
        return x

    assert jax.eval_shape(ppl.inverse(f), Y).shape == Y.shape


def test_whole_array_rules_do_not_visit_elements():
    huge = jax.ShapeDtypeStruct((2**20, 2**20), float)  # a mask of its elements would not fit in memory
    f = lambda x: jnp.cumsum(jnp.exp(x.T[::-1]) * 2, 0).reshape(2**21, -1)
    assert jax.eval_shape(ppl.inverse(f, huge), jax.eval_shape(f, huge)).shape == huge.shape


def test_a_refusal_names_the_operation_the_line_and_a_remedy():
    def price(x):
        ticks = jnp.floor(x / 0.05)
        return ticks * 0.05

    with pytest.raises(ValueError) as caught:
        ppl.inverse(price)(1.0)
    assert caught.type is ppl.NonInvertibleError
    place = f"test_api.py:{price.__code__.co_firstlineno + 1}, in "
    for words in ("`floor`", place, "ticks = jnp.floor(x / 0.05)", "No inverse exists", "ppl.custom_inverse"):
        assert words in str(caught.value)


BAD_CALLS = {
    "not callable": (lambda: ppl.inverse(3.0), TypeError, "expects a function, but got float"),
    "no output": (lambda: ppl.inverse(jnp.exp)(), TypeError, "no positional argument"),
    "no input": (lambda: ppl.forward_and_fldj(jnp.exp)(), TypeError, "no positional argument"),
    "integer": (lambda: ppl.inverse(jnp.exp)(2), ValueError, "floating-point.*int64"),
    "integer example": (lambda: ppl.inverse(jnp.exp, np.arange(4))(Y), ValueError, "floating-point.*int64"),
    "integer, forward": (lambda: ppl.forward_and_fldj(jnp.exp)(2), ValueError, "floating-point.*int64"),
    "complex": (lambda: ppl.inverse(jnp.exp)(1j), ppl.NonInvertibleError, "complex128"),
    "complex output": (lambda: ppl.inverse(jnp.exp, 1.0)(1j), TypeError, "real, but got complex"),
    "text": (lambda: ppl.inverse(jnp.exp)("1.0"), TypeError, "numbers, but got str"),
    "column of text": (lambda: ppl.inverse(jnp.exp)(pd.Series(["1", "2"])), TypeError, "numbers"),
    "None": (lambda: ppl.inverse(jnp.exp)(None), TypeError, "None"),
    "shape": (lambda: ppl.inverse(jnp.exp, Y)(Y[:3]), ValueError, r"shape \(4,\), but got \(3,\)"),
    "batch": (lambda: ppl.inverse(jnp.exp, 1.0)(Y), ValueError, "jax.vmap"),
    "structure": (lambda: ppl.inverse(coupled, 1.0, 1.0)({"a": 1.0}), TypeError, "structure"),
    "too many": (lambda: ppl.inverse(coupled, 1.0, 1.0)(1.0, 2.0, 3.0), TypeError, "structure"),
    "no examples, other shape": (lambda: ppl.inverse(jnp.atleast_2d)(Y), ValueError, "example inputs"),
    "no examples, other count": (
        lambda: ppl.inverse(lambda a, b: jnp.stack([a, b]))(Y),
        TypeError,
        "example inputs",
    ),
    "control flow": (
        lambda: ppl.inverse(lambda x: x if x > 0 else 2 * x)(1.0),
        ppl.NonInvertibleError,
        r"(?s)Python control flow.*test_api.py.*jnp.where",
    ),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_input(name):
    call, error, words = BAD_CALLS[name]
    with pytest.raises(error, match=words):
        call()
