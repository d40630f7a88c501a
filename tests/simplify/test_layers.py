"""A short axis is written out, and the numbers stay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ppl._src.ir.flatten import flat
from ppl._src.simplify.layers import in_layers

X = np.random.default_rng(0).normal(size=(3, 40, 2))


@pytest.mark.parametrize(
    ("function", "is_split"),
    [
        (lambda x: jnp.exp(x).sum(0), True),
        (lambda x: jnp.exp(x * X[:, :1, :1] - x.max(2, keepdims=True)).sum(2), True),
        (lambda x: jnp.where((jnp.exp(x) > 2).any(0), 1.0, x[0]), True),
        (lambda x: jnp.exp(jnp.stack([x[0], 2 * x[1]], 1) + X[0, 0]).sum(1), True),
        (lambda x: jnp.exp(jnp.concatenate([x[:1], -x])).max(0), True),
        (lambda x: jnp.exp(jnp.concatenate([x, -x], 1)).sum(0), True),
        (lambda x: jnp.exp(x).sum(1), False),
        (lambda x: (y := jnp.exp(x)).sum(0) + y.cumsum(0), False),
        (lambda x: (y := jnp.exp(x)).sum(0).sum() * y.sum(2), False),
    ],
)
def test_the_value_and_the_slope_stay(function, is_split):
    program = in_layers(flat(function, X))
    ranks = {step.outvars[0].aval.ndim for step in program.equations if step.primitive.name == "exp"}
    assert ranks == {2 if is_split else 3}
    both = lambda f: jax.jit(lambda x: jax.jvp(f, [x], [jnp.abs(x[::-1])]))(X)  # so no sum cancels
    np.testing.assert_allclose(both(lambda x: program(x)[0]), both(function), rtol=1e-13, atol=1e-14)
