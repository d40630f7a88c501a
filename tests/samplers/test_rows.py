import jax
import numpy as np
import pytest

from ppl._src.samplers.rows import map_by_rows


@pytest.mark.parametrize("shapes", [((1001,), (1,)), ((101, 1), (1, 3)), ((9, 40), (9, 1))])
def test_matches_the_plain_kernel_even_after_a_nan(shapes):
    x, y = (np.random.default_rng(0).normal(size=shape) for shape in shapes)
    run = jax.jit(lambda x, y: map_by_rows(jax.lax.sub, x, y))
    np.testing.assert_array_equal(run(x, y), x - y, strict=True)
    x.flat[0] = np.nan
    np.testing.assert_array_equal(run(x, y), x - y, strict=True)
