"""Lower an elementwise kernel so that each device runs it on its own shard.

Left to itself, XLA would have the devices agree at every turn of a retry loop on whether to go on, and
would move data between them for the loop's gathers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import mlir
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

Kernel = Callable[..., Array]


def lower_per_shard(kernel: Kernel, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    """A lowering rule for `kernel(*operands, **params)`, whose operands have one rank and broadcast."""
    kernel = functools.partial(kernel, **params)
    (result,) = ctx.avals_out
    if any(axis is not None for axis in result.sharding.spec):
        kernel = _over_explicit_axes(kernel, result.sharding)
    elif result.size > 1 and (partitioned_ctx := _with_devices(ctx)):
        kernel, ctx = _over_automatic_axes(kernel), partitioned_ctx
    # Inside `shard_map` the operands are local already; their variation would only upset the loops' types.
    invariant = [aval.update(manual_axis_type=ManualAxisType()) for aval in ctx.avals_in]
    return mlir.lower_fun(kernel, multiple_results=False)(ctx.replace(avals_in=invariant), *operands)


def on_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the operation being lowered has no mesh and no other device to reckon with."""
    axes = ctx.module_context.axis_context
    alone = isinstance(axes, mlir.ShardingContext) and axes.num_devices == 1
    return alone and not any(aval.sharding.mesh.explicit_axes for aval in ctx.avals_out)


def _over_explicit_axes(kernel: Kernel, sharding: NamedSharding) -> Kernel:
    def spec(operand: Array) -> PartitionSpec:
        return PartitionSpec(
            *(None if size == 1 else axis for size, axis in zip(operand.shape, sharding.spec))
        )

    def sharded(*operands: Array) -> Array:
        local = jax.shard_map(
            kernel,
            mesh=sharding.mesh,
            out_specs=sharding.spec,
            axis_names=set(sharding.mesh.explicit_axes),
            check_vma=False,
        )
        return local(*(jax.sharding.reshard(x, sharding.update(spec=spec(x))) for x in operands))

    return sharded


def _with_devices(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext | None:
    """`ctx` as `custom_partitioning` needs it, or None where that is needless or cannot be used."""
    module = ctx.module_context
    axes = module.axis_context
    if not isinstance(axes, mlir.ShardingContext) or axes.num_devices == 1:
        return None
    if module.lowering_parameters.for_export or ctx.avals_out[0].sharding.mesh.explicit_axes:
        return None
    # JAX supplies devices only when it sees `custom_partitioning` before lowering. They serve to decode
    # shardings into shard shapes, for which any devices of the right number will do.
    devices = tuple(jax.devices()[: axes.num_devices])
    if len(devices) < axes.num_devices:
        return None
    axes = dataclasses.replace(axes, device_assignment=axes.device_assignment or devices)
    return ctx.replace(module_context=module.replace(axis_context=axes))


def _over_automatic_axes(kernel: Kernel) -> Kernel:
    # Imported here because only programs on several devices need it.
    from jax.experimental.custom_partitioning import custom_partitioning

    # XLA traces the kernel while it compiles, outside any `enable_x64` block of the caller's.
    local = jax.enable_x64(True)(kernel)

    def partition(mesh: Any, operands: Any, result: Any) -> tuple[Any, ...]:
        return mesh, local, result.sharding, tuple((result if x.ndim else x).sharding for x in operands)

    def sharded(*operands: Array) -> Array:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        operands = tuple(x.reshape(()) if x.size == 1 else jnp.broadcast_to(x, shape) for x in operands)
        partitioned = custom_partitioning(lambda *values: local(*values))
        partitioned.def_partition(
            partition,
            infer_sharding_from_operands=lambda mesh, operands, result: max(operands, key=np.ndim).sharding,
            sharding_rule=", ".join("..." if x.ndim else "" for x in operands) + " -> ...",
        )
        return partitioned(*operands)

    return sharded
