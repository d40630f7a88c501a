"""The two primitives: a gamma draw, and its gradient in the shape."""

import functools
from typing import Any

from jax import Array, lax
from jax.interpreters import ad, mlir

from ppl._src.samplers.bits import Streams
from ppl._src.samplers.elementwise import elementwise_primitive
from ppl._src.samplers.gradient import Direction, gamma_gradient
from ppl._src.samplers.marsaglia_tsang import attempt_gamma
from ppl._src.samplers.partitioning import lower_per_shard, on_one_device
from ppl._src.samplers.retry import sample_by_rejection
from ppl._src.samplers.rows import map_by_rows
from ppl._src.samplers.shapes import promote_shapes

# standard_gamma(key_high, key_low, position, alpha; log_space)
standard_gamma_p = elementwise_primitive("standard_gamma")
# standard_gamma_grad(alpha, sample; log_space, directions, pathwise). With `pathwise`, `sample` is a draw
# with its tangent stopped, and the derivative in `alpha` accounts for the draw's movement too.
standard_gamma_grad_p = elementwise_primitive("standard_gamma_grad")


def draw_gamma(streams: Streams, alpha: Array, *, log_space: bool) -> Array:
    """One gamma draw, or its logarithm, per stream; `alpha` is float32 or float64."""
    return standard_gamma_p.bind(*promote_shapes(*streams, alpha), log_space=log_space)


def draw_gradient(alpha: Array, sample: Array) -> Array:
    """`dz/da` as a function of two independent arguments of one dtype, float32 or float64."""
    operands = promote_shapes(alpha, sample)
    return standard_gamma_grad_p.bind(*operands, log_space=False, directions=(), pathwise=False)


def _sample(*operands: Array, log_space: bool, longest_lane: int) -> Array:
    attempt = functools.partial(attempt_gamma, log_space=log_space)
    return sample_by_rejection(attempt, *operands, longest_lane=longest_lane)


def _sample_jvp(tangent: Array, sample: Array, *operands: Array, log_space: bool) -> Array:
    alpha = operands[-1]
    gradient = standard_gamma_grad_p.bind(
        alpha, lax.stop_gradient(sample), log_space=log_space, directions=(), pathwise=True
    )
    # In log space the quotient can overflow; dividing the tangent instead lets a zero stay a zero.
    return (lax.div(tangent, alpha) if log_space else tangent) * gradient


def _gradient(
    alpha: Array, sample: Array, *, log_space: bool, directions: tuple[Direction, ...], pathwise: bool
) -> Array:
    return gamma_gradient(alpha, sample, log_space=log_space, directions=directions)


def _lower_gradient_on_cpu(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    kernel = functools.partial(_gradient, **params)
    # Rearranging a sharded array would move data between devices.
    if on_one_device(ctx):
        kernel = functools.partial(map_by_rows, kernel)
    return mlir.lower_fun(kernel, multiple_results=False)(ctx, *operands)


def _gradient_jvp(
    direction: Direction,
    tangent: Array,
    *operands: Array,
    log_space: bool,
    directions: tuple[Direction, ...],
    pathwise: bool,
) -> Array:
    directions = (*directions, "path" if pathwise else direction)
    return tangent * standard_gamma_grad_p.bind(
        *operands, log_space=log_space, directions=directions, pathwise=pathwise
    )


# An accelerator has lanes to spare and pays for every turn of a loop; a CPU is the other way round.
mlir.register_lowering(standard_gamma_p, functools.partial(lower_per_shard, _sample, longest_lane=1))
mlir.register_lowering(
    standard_gamma_p, functools.partial(lower_per_shard, _sample, longest_lane=16), platform="cpu"
)
ad.defjvp2(standard_gamma_p, None, None, None, _sample_jvp)

mlir.register_lowering(standard_gamma_grad_p, mlir.lower_fun(_gradient, multiple_results=False))
mlir.register_lowering(standard_gamma_grad_p, _lower_gradient_on_cpu, platform="cpu")
ad.defjvp(
    standard_gamma_grad_p,
    functools.partial(_gradient_jvp, "alpha"),
    functools.partial(_gradient_jvp, "sample"),
)
