import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from numpy.testing import assert_allclose, assert_array_equal

import ppl

emit_p = Primitive("emit")
emit_p.def_abstract_eval(lambda x, **_: x)
# Shifts each value into the state as a decimal digit, so the state shows the order of the calls.
digits = ppl.make_effect_handler({emit_p: lambda state, x, *, times: (times * x, 10 * state + x)})


def emit(x, times=1):
    return emit_p.bind(jnp.asarray(x, float), times=times)


def test_the_state_is_threaded_in_program_order():
    def f(x):
        emit(1)
        _, ys = lax.scan(lambda _, y: (None, emit(y, times=2)), None, np.array([2.0, 3.0]), reverse=True)
        lax.cond(x > 0, lambda: emit(4), lambda: emit(9))
        lax.while_loop(lambda i: emit(i) < 7, lambda i: i + 1 + 0 * emit(0), 6.0)
        return ys

    ys, state = digits(f)(0.0, 1.0)
    assert_array_equal(ys, [4, 6])
    assert state == 1324607


def test_the_state_is_differentiable_and_outside_loops_may_be_anything():
    assert jax.grad(lambda x: digits(lambda x: lax.map(emit, x))(0.0, x)[1])(np.ones(2)).tolist() == [10, 1]
    logging = ppl.make_effect_handler({lax.exp_p: lambda log, x, **_: (x, [*log, "exp"])})
    assert logging(jax.jit(lambda x: jnp.exp(jnp.exp(x))))([], 2.0) == (2, ["exp", "exp"])


def test_handlers_compose_and_keep_tags():
    to_cos = ppl.make_effect_handler({lax.sin_p: lambda state, x, **_: (emit(jnp.cos(x)), state)})
    f = lambda x: ppl.sow(jnp.sin(x), tag="t", name="y")
    ((y, _), state), reaps = ppl.call_and_reap(digits(to_cos(f)), tag="t")(0.0, None, 1.0)
    assert_allclose([y, state, reaps["y"]], np.cos(1))


@pytest.mark.parametrize(
    "handlers, error, message",
    [
        ({"exp": print}, TypeError, "dictionary from primitives"),
        ({lax.exp_p: 3}, TypeError, "expects a function"),
        ({lax.exp_p: lambda state, x, **_: x}, TypeError, r"must return \(output, state\)"),
        ({lax.exp_p: lambda s, x, **_: (x[0], s)}, ValueError, r"float64\[2\], but returned float64\[\]"),
    ],
)
def test_bad_input(handlers, error, message):
    with pytest.raises(error, match=message):
        ppl.make_effect_handler(handlers)(jnp.exp)(None, np.ones(2))
