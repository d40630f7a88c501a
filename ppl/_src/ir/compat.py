"""The one seam between JAX's versions, and the only module that may touch JAX's private API."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import core, source_info_util, util
from jax._src.interpreters import partial_eval
from jax.extend.core import ClosedJaxpr as _ClosedJaxpr
from jax.extend.core import JaxprEqn, Literal, Var

# A closed jaxpr is its own class in JAX 0.10, and a `Jaxpr` that holds its constants in 0.12.
ClosedJaxpr = Any


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, as (jaxpr, constants)."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | _ClosedJaxpr)


def closed_jaxpr(
    constants: dict[Var, Any], inputs: Sequence[Var], outputs: Sequence[Var], equations: Sequence[JaxprEqn]
) -> ClosedJaxpr:
    names = core.DebugInfo("ppl.stage", "staged", None, None)
    effects = set().union(*(equation.effects for equation in equations))
    jaxpr = core.Jaxpr(list(constants), list(inputs), list(outputs), list(equations), effects, names)
    return _ClosedJaxpr(jaxpr, list(constants.values()))


def with_equations(closed: ClosedJaxpr, equations: Sequence[JaxprEqn], outputs: Sequence[Any]) -> ClosedJaxpr:
    """A jaxpr of the same inputs and constants, with other equations and outputs."""
    jaxpr, constants = opened(closed)
    changed = jaxpr.replace(eqns=list(equations), outvars=list(outputs))
    return changed if jaxpr is closed else _ClosedJaxpr(changed, constants)


def hold_weakly(kind: type) -> None:
    """JAX's caches keep a primitive's parameters alive, unless they are of a type that is listed here."""
    getattr(util, "weakref_cache_key_types", set[type]()).add(kind)


def is_reference(var: Var | Literal) -> bool:
    return isinstance(var.aval, jax.ref.AbstractRef)


def varying_axes(avals: Iterable[Any]) -> frozenset[Any]:
    """The `shard_map` axes over which any of these types differs from device to device."""
    return frozenset().union(*(aval.mat.varying for aval in avals))


def varying_type(aval: Any, axes: frozenset[Any]) -> Any:
    if not axes:
        return aval
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    placed = core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)
    return placed.update(manual_axis_type=core.ManualAxisType(varying=axes))


def vary_like(value: Any, aval: Any) -> Any:
    """Under `shard_map`, marks `value` as varying over every axis that `aval` varies over."""
    if not aval.mat.varying:
        return value
    missing = aval.mat.varying - jax.typeof(value).mat.varying
    return lax.pcast(value, tuple(missing), to="varying") if missing else value


def name_stack_of(equation: JaxprEqn) -> tuple[list[str], list[str]]:
    """The named scopes and the transformations around an equation, within its own jaxpr."""
    stack = equation.source_info.name_stack.stack
    named = lambda kind: [entry.name for entry in stack if isinstance(entry, kind)]
    return named(source_info_util.Scope), named(source_info_util.Transform)


def scan_operands(equation: JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Splits values that stand for a `scan`'s operands into constants, initial carry and scanned inputs."""
    params = equation.params
    if "ft_in" in params:
        constants, carry, _ = (len(list(part)) for part in params["ft_in"].unpack())
    else:
        constants, carry = params["num_consts"], params["num_carry"]
    values = list(operands)
    return values[:constants], values[constants : constants + carry], values[constants + carry :]


def while_operands(equation: JaxprEqn, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """The test's constants, the body's constants, and the initial state."""
    first = equation.params["cond_nconsts"]
    second = first + equation.params["body_nconsts"]
    return list(operands[:first]), list(operands[first:second]), list(operands[second:])


def without_dead_code(jaxpr: Any, used_outputs: Sequence[bool]) -> tuple[Any, Sequence[bool]]:
    """A jaxpr that has no constants, cut down at every depth to some outputs; and which inputs it keeps."""
    return partial_eval.dce_jaxpr(opened(jaxpr)[0], list(used_outputs))


def quicker_code_generator() -> dict[str, Any]:
    """Options for `compile`. JAX 0.10 still has an older generator for CPUs, which takes half as long."""
    return {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Has a CPU compile the function whole, as XLA does for the smallest loops. Only JAX 0.10 can."""
    if jax.__version_info__ >= (0, 11):
        return function
    from jax.experimental.scheduling_groups import xla_metadata_call

    return xla_metadata_call(function, xla_cpu_small_call="true", inlineable="false")


def cached_until_cleared(function: Callable[..., Any]) -> Callable[..., Any]:
    """A cache that `jax.clear_caches` empties."""
    return util.cache(trace_context_in_key=False)(function)
