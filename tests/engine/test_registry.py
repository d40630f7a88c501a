"""The public engine, with the library's own rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

import ppl
from tests.inversion.oracles import assert_close, dense_jacobian, run

Cell = ppl.InverseAndILDJ
X, MATRIX = np.array([0.3, -0.8, 1.1]), np.sin(np.arange(9.0) ** 2).reshape(3, 3) + np.eye(3)


def inverted(f, xs, ys, rules=ppl.ildj_registry, stage=lambda f, *xs: ppl.stage(f)(*xs)[0]):
    closed = stage(f, *xs)
    unknown = [Cell.unknown(var.aval) for var in closed.jaxpr.invars]
    constants = [Cell.new(value) for value in closed.consts]
    env = ppl.propagate(Cell, rules, closed.jaxpr, constants, unknown, [Cell.new(y) for y in ys])
    assert all(env.read(var) is env[var] for var in closed.jaxpr.invars)
    return [env.read(var) for var in closed.jaxpr.invars]


FUNCTIONS = {
    "rules": lambda x: jnp.exp(2 * x + 1)[np.array([2, 0, 1])],
    "a root": lambda x: x + jnp.exp(x),
    "a dense solve": lambda x: MATRIX @ x - x[::-1],
    "a constant mask": lambda x: jnp.where(X > 0, x, x * jnp.exp(x[0])),
    "a loop": lambda x: lax.fori_loop(
        0, 3, lambda t, y: y.at[t].set(jnp.sin(y[t - 1]) + 2 * x[t]), jnp.zeros(3)
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_rules_and_solvers_under_jit(name):
    f = FUNCTIONS[name]

    def derived(x):
        (cell,) = inverted(f, [x], [f(x)])
        assert cell.top() and cell.val is cell.value
        return cell.val, cell.ildj.sum(), dense_jacobian(f, x)

    x, ildj, jacobian = run(derived, X)
    assert_close((x, ildj), (X, -np.linalg.slogdet(jacobian)[1]))


@pytest.mark.parametrize("stage", [lambda f, x: ppl.stage(f)(x)[0], lambda f, x: jax.make_jaxpr(f)(x)])
def test_eagerly_on_python_numbers_and_any_jaxpr(stage):
    (cell,) = inverted(lambda x: jax.nn.softplus(jax.jit(jnp.exp)(x) * 3.0), [1.0], [5.0], stage=stage)
    inner = np.log(np.expm1(5.0))
    assert_close((cell.val, cell.ildj), (np.log(inner / 3), -np.log(inner * -np.expm1(-5.0))))


def test_what_cannot_be_undone_is_not_top():
    kept, lost = inverted(lambda a, b: (jnp.exp(a), jnp.floor(b)), [1.0, 1.0], [2.0, 3.0])
    assert kept.top() and not lost.top() and lost.val is None
    assert_close((kept.val, kept.ildj), (np.log(2), -np.log(2)))
    (partial,) = inverted(lambda x: x[1:], [X], [X[1:]])
    assert not partial.top() and list(partial.known) == [False, True, True]


def test_outside_the_range_and_without_a_jacobian():
    (cell,) = inverted(jnp.exp, [X], [X])
    assert_close(
        (cell.val, cell.ildj), (np.log(np.where(X > 0, X, np.nan)), np.where(X > 0, -np.log(abs(X)), -np.inf))
    )
    (cell,) = inverted(lambda x: (jnp.exp(x), 2 * x), [1.0], [np.e, 2.0])
    assert cell.top() and np.isnan(cell.ildj)


def test_known_inputs_are_used_and_run_forward():
    closed, _ = ppl.stage(lambda scale, x: (jnp.exp(scale) * x, scale + 1))(1.0, 1.0)
    (_, x), (_, later) = closed.jaxpr.invars, closed.jaxpr.outvars
    cells = [Cell.new(0.5), Cell.unknown(x.aval)], [Cell.new(2.0), Cell.unknown(later.aval)]
    env = ppl.propagate(Cell, ppl.ildj_registry, closed, list(map(Cell.new, closed.consts)), *cells)
    assert_close((env[x].val, env[x].ildj, env[later].val), (2 / np.exp(0.5), -0.5, 1.5))


triple_p = Primitive("triple")
triple_p.def_abstract_eval(lambda aval: aval)


def undo_triple(equation, incells, outcells):
    (y,) = outcells
    return ([Cell.new(y.val / 3, ildj=y.ildj - np.log(3))], [None]) if y.top() else None


def test_a_rule_of_ones_own_joins_the_built_in_ones(monkeypatch):
    f, expected = lambda x: jnp.exp(triple_p.bind(jnp.exp(x))), (np.log(2 / 3), -2 - np.log(2))
    assert not inverted(f, [1.0], [np.exp(2)])[0].top()
    (cell,) = inverted(f, [1.0], [np.exp(2)], {**ppl.ildj_registry, triple_p: undo_triple})
    assert_close((cell.val, cell.ildj), expected)
    monkeypatch.setitem(ppl.ildj_registry, triple_p, undo_triple)
    assert_close(ppl.inverse_and_ildj(f)(np.exp(2)), expected)


def test_inverse_stands_on_the_registry(monkeypatch):
    monkeypatch.delitem(ppl.ildj_registry, "cbrt")
    with pytest.raises(ppl.NonInvertibleError, match="`cbrt` has no inversion rule"):
        ppl.inverse(jnp.cbrt)(2.0)


def test_a_built_in_rule_can_be_wrapped():
    wrapped = {"exp": lambda *args: ppl.ildj_registry[lax.exp_p](*args)}
    (cell,) = inverted(lambda x: jnp.exp(jnp.exp(x)), [1.0], [9.0], wrapped)
    assert_close((cell.val, cell.ildj), (np.log(np.log(9)), -np.log(9 * np.log(9))))


def test_bad_input():
    with pytest.raises(ValueError, match=r"shape \(3,\), but got \(2,\)"):
        inverted(jnp.exp, [X], [X[:2]])
    closed, _ = ppl.stage(jnp.exp)(1.0)
    with pytest.raises(TypeError, match="take InverseAndILDJ cells, not float"):
        ppl.propagate(Cell, ppl.ildj_registry, closed, [], [None], [2.0])
