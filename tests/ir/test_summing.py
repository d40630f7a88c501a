import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.ir.summing import dynamic_sum


def test_derivatives_and_batches_are_those_of_the_plain_sum():
    term = lambda x, i: jnp.sin(x[0] * (i + 1)) * x[1] ** 2
    dynamic = lambda x, count: dynamic_sum(lambda i: [term(x, i)], count)[0]
    plain = lambda x, count: jnp.where(jnp.arange(5) < count, term(x, jnp.arange(5)), 0).sum()
    points, counts = np.random.default_rng(0).normal(size=(3, 2)), np.array([0, 2, 5])
    for transform in (lambda f: f, jax.grad, jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        found, expected = (jax.jit(jax.vmap(transform(f)))(points, counts) for f in (dynamic, plain))
        np.testing.assert_allclose(found, expected, atol=1e-12)
