"""Runs a long loop over a few numbers, and its gradient, as one kernel each.

Otherwise a CPU spends nine tenths of the time on starting the loop's many small kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.ir.gradients import with_gradient
from ppl._src.ir.markers import Mark, kernel_p


def _in_one_kernel(function: Callable[..., Any], *args: Any) -> Any:
    leaves, structure = jax.tree.flatten(args)
    jitted = jax.jit(function)  # so that it is traced only once
    mark = Mark("kernel", lambda *flat: jax.tree.leaves(jitted(*jax.tree.unflatten(structure, flat))), None)
    results = kernel_p.bind(*leaves, mark=mark, in_axes=())
    return jax.tree.unflatten(jax.tree.structure(jitted.eval_shape(*args)), results)


def summed_in_one_kernel(function: Callable[..., tuple[Any, Any]], *args: Any) -> tuple[Any, Any]:
    """`function` gives terms and other arrays. This gives the terms' sum, and those others without slopes.

    It may hold only a `scan` of small elementwise steps and reductions, and close over no traced value.
    """
    leaves, structure = jax.tree.flatten(args)
    on_leaves = jax.jit(lambda *flat: function(*jax.tree.unflatten(structure, flat)))

    def summed(*flat: Any) -> tuple[Any, Any]:
        terms, others = _in_one_kernel(on_leaves, *flat)
        return terms.sum(), others

    def summed_with_slopes(moving: list[int], *primals: Any) -> Any:
        def with_slopes(ones: Any, *flat: Any) -> Any:
            moved = lambda *own: on_leaves(*(dict(zip(moving, own)).get(i, x) for i, x in enumerate(flat)))
            terms, pull_back, others = jax.vjp(moved, *(flat[i] for i in moving), has_aux=True)
            return terms, others, pull_back(ones)

        like = on_leaves.eval_shape(*primals)[0]
        terms, others, slopes = _in_one_kernel(with_slopes, jnp.ones(like.shape, like.dtype), *primals)
        return (terms.sum(), others), slopes

    return with_gradient(summed, summed_with_slopes)(*leaves)
