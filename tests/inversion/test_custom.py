"""Inverses that the user supplies: `custom_inverse`, `register_elementwise` and `register_binary`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, PartitionSpec
from scipy import stats

import ppl
from tests.inversion.oracles import assert_close, check_inverse, run

X = np.array([[0.3, 1.2, 0.7], [2.0, 0.1, 0.9]])
MATRIX = np.array([[2.0, 1.0, 0.0], [0.5, -1.0, 0.3], [0.0, 1.0, 3.0]])


def unary(f, f_inv=None, f_ildj=None):
    wrapped = ppl.custom_inverse(f)
    wrapped.def_inverse_unary(f_inv, f_ildj)
    return wrapped


def cubic(x):
    return x + x**3


def newton(y):
    return lax.fori_loop(0, 40, lambda _, x: x - (cubic(x) - y) / (1 + 3 * x**2), y)


def linear(f_ildj):
    return unary(lambda x: x @ MATRIX, lambda y: y @ np.linalg.inv(MATRIX), f_ildj)


LOG_DETERMINANT = np.linalg.slogdet(MATRIX)[1]
UNARY = {
    "both given": unary(jnp.exp, jnp.log, lambda y: -jnp.log(y)),
    "a total": unary(jnp.exp, jnp.log, lambda y: -jnp.log(y).sum()),
    "a term for each row": unary(jnp.exp, jnp.log, lambda y: -jnp.log(y).sum(-1)),
    "a constant for each element": unary(lambda x: 2 * x, lambda y: y / 2, lambda y: -np.log(2)),
    "a constant total": unary(lambda x: 2 * x, lambda y: y / 2, lambda y: -y.size * np.log(2)),
    "a total for one shape": unary(lambda x: 2 * x, lambda y: y / 2, lambda y: -6 * np.log(2)),
    "inverse derived": unary(jnp.exp, f_ildj=lambda y: -jnp.log(y)),
    "ILDJ derived": unary(jnp.exp, jnp.log),
    "ILDJ by autodiff": unary(cubic, newton),
    "dense ILDJ": linear(None),
    "vmap of a total": jax.vmap(linear(lambda y: -LOG_DETERMINANT)),
    "vmap of a dense ILDJ": jax.vmap(linear(None), 0, 1),
    "vmap over columns": jax.vmap(unary(jnp.cumsum, lambda y: jnp.diff(y, prepend=0.0)), 1),
    "nested vmap": jax.vmap(jax.vmap(unary(cubic, newton)), 1, 1),
    "jit": jax.jit(unary(cubic, newton)),
    "change of shape": unary(lambda x: jnp.exp(x).ravel(), lambda y: jnp.log(y).reshape(2, 3)),
    "pytree": lambda x: unary(lambda p: (p[0], p[1] * p[0]), lambda p: (p[0], p[1] / p[0]))((x[0], x[1])),
    "known argument": lambda x: unary(lambda x, c: x * c, lambda y, c: y / c)(x, c=MATRIX[1]),
    "recovered argument": lambda x: (x[0], unary(lambda x, c: x * c, lambda y, c: y / c)(x[1], x[0])),
    "a part in each": lambda x: jnp.stack([unary(cubic, newton)(x[0]), unary(jnp.exp, jnp.log)(x[1])]),
    "no rule set": ppl.custom_inverse(jnp.exp),
    "one inside another": unary(
        lambda x: 2 * unary(cubic, newton)(x), f_ildj=lambda y: -jnp.log(2 + 6 * newton(y / 2) ** 2)
    ),
}


@pytest.mark.parametrize("name", UNARY)
def test_unary(name):
    check_inverse(lambda x: jax.tree.map(jnp.arcsinh, UNARY[name](1.5 * x)), X)


def test_the_rule_is_used_in_place_of_the_function():
    f = unary(jnp.abs, lambda y: -y, lambda y: 7.0 + 0 * y)
    assert f(-2.0) == 2 and f.__name__ == "abs"
    assert_close(run(ppl.inverse_and_ildj(f), 2.0), (-2.0, 7.0))


def test_a_constant_is_counted_for_each_element_with_array_parameters_too():
    shift = np.arange(3.0)
    check_inverse(unary(lambda x: 2 * x + shift, lambda y: (y - shift) / 2, lambda y: -np.log(2) * y.size), X)
    ambiguous = unary(lambda x: 2 * x + shift, lambda y: (y - shift) / 2, lambda y: -np.log(2))
    check_inverse(ambiguous, X)


@pytest.mark.parametrize("count", [1, X.size])
def test_gradient_of_a_constant_where_both_readings_are_zero(count):
    scaled = lambda c: unary(lambda x: c * x, lambda y: y / c, lambda y: -count * jnp.log(c))
    assert_close(run(jax.grad(lambda c: ppl.ildj(scaled(c))(X)), 1.0), -6.0)


def test_an_inverse_chosen_for_a_flat_function():
    floor = unary(jnp.floor, lambda y: y + 0.5, lambda y: 0.0)
    assert_close(run(ppl.inverse_and_ildj(floor), np.ones(2)), (np.full(2, 1.5), 0.0))


def test_a_recovered_count_is_rounded():
    tenths = unary(lambda n: 0.1 * n, lambda y: y / 0.1)
    found = run(jax.vmap(ppl.log_prob(lambda key: tenths(random.poisson(key, 3.0)))), np.array([0.7, 0.75]))
    assert_close(found, np.array([stats.poisson.logpmf(7, 3), -np.inf]))


def test_a_derived_ildj_ignores_stop_gradient_and_derivative_rules():
    lying = jax.custom_jvp(lambda x: x**3)
    lying.defjvps(lambda t, y, x: t)
    for f in (lambda x: x + lax.stop_gradient(x**3), lambda x: x + lying(x)):
        check_inverse(unary(f, newton), X, same_values=cubic)


def test_gradient_through_a_closure_and_outside_the_range():
    def ildj(c, y):
        return ppl.ildj(unary(lambda x: jnp.exp(c * x), lambda y: jnp.log(y) / c))(y)

    found = run(jax.vmap(jax.value_and_grad(ildj, (0, 1)), (None, 0)), 2.0, np.array([3.0, -1.0, 0.0]))
    assert_close(found[0], np.array([-np.log(6), -np.inf, -np.inf]))
    assert np.isfinite(found[1]).all()
    assert_close([slope[0] for slope in found[1]], [-1 / 2, -1 / 3])


def test_nan_stays_nan():
    x, ildj = run(ppl.inverse_and_ildj(UNARY["both given"]), np.nan)
    assert np.isnan(x) and np.isnan(ildj)


def test_two_functions_that_invert_each_other():
    there, back = ppl.custom_inverse(cubic), ppl.custom_inverse(newton)
    there.def_inverse_unary(back)
    back.def_inverse_unary(there)
    check_inverse(there, X)
    check_inverse(back, X)


def test_as_a_method():
    class Scale:
        factor = 3.0

        @ppl.custom_inverse
        def apply(self, x):
            return self.factor * x

        apply.def_inverse_and_ildj(
            lambda inputs, y, ildj: ((None, y / inputs[0].factor), (None, ildj - np.log(inputs[0].factor)))
        )

    check_inverse(Scale().apply, X)


def test_under_shard_map_and_in_a_density():
    f, spec = unary(cubic, newton), PartitionSpec("i")
    density = jax.vmap(ppl.log_prob(lambda key: f(random.normal(key))))
    sharded = jax.shard_map(density, mesh=Mesh(np.array(jax.devices()), "i"), in_specs=spec, out_specs=spec)
    x = X.ravel()[:4]
    assert_close(run(sharded, cubic(x)), stats.norm.logpdf(x) - np.log(1 + 3 * x**2))


@ppl.custom_inverse
def product(a, b, power=1):
    return a * b**power


@product.def_inverse_and_ildj
def _(inputs, y, ildj, power=1):
    a, b = inputs
    if b is not None:
        return (y / b**power, None), (ildj - power * jnp.log(b), None)
    if a is not None and power == 1:
        return (None, y / a), (None, ildj - jnp.log(a))
    raise ppl.NonInvertibleError("one factor must be known")


@ppl.custom_inverse
def rotate(a, b):
    return a + b, 2 * (a - b)


@rotate.def_inverse_and_ildj
def _(inputs, outputs, ildjs):
    (total, gap), (first, second) = outputs, ildjs
    return (total / 2 + gap / 4, total / 2 - gap / 4), (first - np.log(4), second)


GENERAL = {
    "left": lambda x: product(x, X, power=2),
    "right": lambda x: product(X, x),
    "a Python number": lambda x: product(x, 3.0),
    "one after the other": lambda x: (product(x[0], x[1]), jnp.exp(x[1])),
    "together": lambda x: rotate(*x),
    "vmap": lambda x: jax.vmap(product, (1, None))(x, X[:, 0]),
}


@pytest.mark.parametrize("name", GENERAL)
def test_several_arguments(name):
    check_inverse(lambda x: jax.tree.map(jnp.arcsinh, GENERAL[name](1.5 * x)), X)


def test_a_general_rule_outside_its_range():
    f = ppl.custom_inverse(lambda x, c: c * jnp.sqrt(x))
    f.def_inverse_and_ildj(
        lambda xs, y, ildj: ((jnp.sqrt(y / xs[1]) ** 4, None), (ildj + jnp.log(2 * y / xs[1] ** 2), None))
    )
    both = lambda y, c: ppl.inverse_and_ildj(lambda x: f(x, c))(y)
    (x, ildj), slopes = run(
        lambda y, c: (both(y, c), jax.grad(lambda *p: both(*p)[1], (0, 1))(y, c)), -1.0, 2.0
    )
    assert np.isnan(x) and ildj == -np.inf and slopes == (0, 0)


REFUSED = {
    "one factor must be known": lambda x: product(x[0], x[1]),
    "return the shapes": unary(jnp.exp, lambda y: y[0], lambda y: y),
    "leading axes": unary(jnp.exp, jnp.log, lambda y: y[0]),
    "several calls": lambda x: jax.vmap(product, (None, 0))(x, X[0]),
}


@pytest.mark.parametrize("words", REFUSED)
def test_refusals(words):
    f = REFUSED[words]
    with pytest.raises(ppl.NonInvertibleError, match=rf"(?s){words}.*test_custom.py"):
        jax.eval_shape(ppl.inverse(f, X), jax.eval_shape(f, X))


def test_a_dense_jacobian_has_a_size_limit():
    f = unary(lambda x: cubic(x[::-1]), lambda y: newton(y)[::-1])
    with pytest.raises(ppl.NonInvertibleError, match="at most 2048"):
        ppl.inverse(f)(np.ones(3000))


def primitive(name, function):
    made = Primitive(name)
    made.def_abstract_eval(lambda x, *_, **__: x)
    made.def_impl(function)
    mlir.register_lowering(made, mlir.lower_fun(function, multiple_results=False))
    return made


@pytest.mark.parametrize("ildj", [None, lambda y, rate: -jnp.log(rate * y)])
def test_register_elementwise(ildj):
    grow = primitive("grow", lambda x, rate: jnp.exp(rate * x))
    f = lambda x: grow.bind(x, rate=2.0)
    with pytest.raises(ppl.NonInvertibleError, match="`grow` has no inversion rule"):
        ppl.inverse(f)(X)
    ppl.register_elementwise(grow, lambda y, rate: jnp.log(y) / rate, ildj)
    check_inverse(f, X, same_values=lambda x: jnp.exp(2 * x))
    found = run(jax.vmap(jax.value_and_grad(ppl.ildj(f))), np.array([2.0, -1.0, 0.0]))
    assert_close(found, (np.array([-np.log(4), -np.inf, -np.inf]), np.array([-0.5, 0, 0])))


def test_a_registered_primitive_with_a_narrow_domain():
    root = primitive("root", lambda x: jnp.sqrt(x - 1))
    ppl.register_elementwise(root, lambda y: jnp.where(y < 0, jnp.nan, 1 + y**2))
    assert_close(run(jax.value_and_grad(ppl.ildj(root.bind)), -1.0), (-np.inf, 0.0))


def test_register_binary():
    function = lambda a, b: jnp.exp(a) * b
    blend = primitive("blend", function)
    ppl.register_binary(blend, lambda y, b: jnp.log(y / b))
    check_inverse(lambda x: blend.bind(x, X), X, same_values=lambda x: function(x, X))
    with pytest.raises(ppl.NonInvertibleError, match="operand 1"):
        ppl.inverse(lambda x: blend.bind(X, x))(X)
    ppl.register_binary(blend, inverse_right=lambda y, a: y / jnp.exp(a), ildj_right=lambda y, a: -a)
    check_inverse(lambda x: blend.bind(X, x), X, same_values=lambda x: function(X, x))


def test_a_registered_inverse_with_stop_gradient_keeps_its_slope():
    triple = primitive("triple", lambda x: 3 * x)
    ppl.register_elementwise(triple, lambda y: y - lax.stop_gradient(2 * y / 3))
    check_inverse(triple.bind, X, same_values=lambda x: 3 * x)


def test_a_primitive_does_not_inherit_the_rule_of_a_namesake():
    with pytest.raises(ppl.NonInvertibleError, match="no inversion rule"):
        ppl.inverse(primitive("logit", jnp.floor).bind)(X)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ppl.custom_inverse(None),
        lambda: unary(jnp.exp),
        lambda: unary(jnp.exp, 2.0),
        lambda: ppl.custom_inverse(jnp.exp).def_inverse_and_ildj("rule"),
        lambda: ppl.register_elementwise(jnp.exp, jnp.log),
        lambda: ppl.register_elementwise(Primitive("p"), None),
        lambda: ppl.register_binary(Primitive("p")),
    ],
)
def test_bad_rules(call):
    with pytest.raises(TypeError, match=r"(?i)expect"):
        call()


def test_oryxs_spellings_of_a_rule_and_of_an_ildj_by_element():
    doubled = primitive("doubled", lambda x: 2 * x)
    halve = lambda y: y / 2
    assert ppl.register_elementwise(doubled)(halve) is halve
    f, y = lambda x: jnp.exp(doubled.bind(x)), np.array([0.5, 3.0])
    assert_close(ppl.ildj(f, reduce_ildj=False)(y), -np.log(2 * y))
    assert_close(ppl.ildj(f, reduce_ildj=True)(y), -np.log(2 * y).sum())


def test_a_rule_with_only_a_reverse_derivative_has_a_jacobian():
    matrix = np.array([[2.0, 1.0], [0.5, 3.0]])
    solve = jax.custom_vjp(lambda y: np.linalg.inv(matrix) @ y)
    solve.defvjp(lambda y: (solve(y), None), lambda _, slope: (slope @ np.linalg.inv(matrix),))
    f = ppl.custom_inverse(lambda x: matrix @ x)
    f.def_inverse_unary(solve)
    assert ppl.ildj(f)(np.ones(2)) == pytest.approx(-np.log(5.5))
