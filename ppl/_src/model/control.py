"""The one traversal of calls and control flow, shared by everything that reinterprets a program.

An equation is rebuilt around new versions of its bodies, with three extra channels. Each is a dictionary:
`carried` is threaded through every run of a body; `fed` goes in, and `made` comes out, once for each run.
So `scan` maps the last two over a first axis, and `while_loop` has neither.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import JaxprEqn
from jax.interpreters import ad
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from ppl._src.ir import compat
from ppl._src.ir.compat import while_operands
from ppl._src.ir.program import attributed_to, bind

Function = Callable[..., Any]
Channel = dict[Any, Any]
Results = tuple[list[Any], Channel, Channel]  # outputs, carried, made


@dataclasses.dataclass(frozen=True)
class Passage:
    """How to pass through one equation.

    Attributes:
      step: `(number of the body, operands, carried, fed) -> (outputs, carried, made)`.
      yields: the keys of `made`.
      mesh_axes: for `shard_map`, the mesh axes that an entry's leading axes stand for, if any.
      lockstep: for a vmapped `while_loop`, the entries of `carried` that have the predicate's axes first.
      unchanged: the step computes the outputs that the body did, so a user's derivative rule still holds.
    """

    step: Callable[[int, Sequence[Any], Channel, Channel], Results]
    carried: Channel
    fed: Channel = dataclasses.field(default_factory=dict)
    yields: Collection[Any] = ()
    mesh_axes: Mapping[Any, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    lockstep: Collection[Any] = ()
    unchanged: bool = False


def through(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    rule = _RULES.get(equation.primitive.name, _inline)
    with attributed_to(equation), equation.ctx.manager:
        return rule(equation, _varying_alike(equation, operands), passage)


def rebind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """`bind`, for operands that may differ between devices where the traced ones did not."""
    if equation.primitive.name == "pvary":
        return [compat.vary_like(x, var.aval) for x, var in zip(operands, equation.outvars)]
    return bind(equation, _varying_alike(equation, operands))


def _varying_alike(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return operands
    gained = compat.varying_axes(map(jax.typeof, operands)) - compat.varying_axes(
        atom.aval for atom in equation.invars
    )
    return [compat.vary_like(x, compat.varying_type(jax.typeof(x), gained)) for x in operands]


def _inline(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    return passage.step(0, operands, passage.carried, passage.fed)


def _jit(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    """Passes through a `jit` by inlining it, since a new `jit` would be compiled at every eager call."""

    def placed(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
        pairs = zip(values, shardings)
        return [jax.device_put(x, where) if isinstance(where, NamedSharding) else x for x, where in pairs]

    outputs, carried, made = _inline(equation, placed(operands, equation.params["in_shardings"]), passage)
    return placed(outputs, equation.params["out_shardings"]), carried, made


def _remat(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    prevent_cse = any(jax.tree.leaves(equation.params["prevent_cse"]))
    body = functools.partial(passage.step, 0)
    rebuilt = jax.checkpoint(body, prevent_cse=prevent_cse, policy=equation.params["policy"])
    return rebuilt(operands, passage.carried, passage.fed)


def _scan(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    constants, initial, xs = compat.scan_operands(equation, operands)

    def body(state: Any, row: Any) -> Any:
        outputs, carried, made = passage.step(0, [*constants, *state[0], *row[0]], state[1], row[1])
        return (outputs[: len(initial)], carried), (outputs[len(initial) :], made)

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    (final, carried), (ys, made) = lax.scan(body, (initial, passage.carried), (xs, passage.fed), **options)
    return [*final, *ys], carried, made


def where_leading(predicate: Any, chosen: Any, otherwise: Any) -> Any:
    """`where`, for a predicate whose axes are the first axes of the values."""
    predicate = lax.broadcast_in_dim(predicate, jnp.shape(chosen), range(jnp.ndim(predicate)))
    return lax.select(predicate, chosen, otherwise)


def _while(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    """Passes through a `while`. Its test runs at the end of the body, where it too can update the carry."""
    test_constants, body_constants, initial = while_operands(equation, operands)

    def tested(state: list[Any], carried: Channel) -> tuple[Any, list[Any], Channel]:
        (going,), carried, _ = passage.step(0, [*test_constants, *state], carried, {})
        return going, state, carried

    def body(before: tuple[Any, list[Any], Channel]) -> tuple[Any, list[Any], Channel]:
        going, state, carried = before
        after = tested(*passage.step(1, [*body_constants, *state], carried, {})[:2])
        if not jnp.ndim(going):
            return after
        # Under `vmap` the loop runs until every member has stopped, and those that have must stand still.
        held = functools.partial(where_leading, going)
        frozen = {key: held(after[2][key], carried[key]) for key in passage.lockstep}
        return going & after[0], list(map(held, after[1], state)), after[2] | frozen

    _, final, carried = lax.while_loop(lambda now: jnp.any(now[0]), body, tested(initial, passage.carried))
    return final, carried, {}


def _cond(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    index, *arguments = operands
    branches = [functools.partial(passage.step, i) for i in range(len(equation.params["branches"]))]
    if platforms := equation.params.get("branches_platforms"):
        named = {name: branch for names, branch in zip(platforms, branches) for name in names or ["default"]}
        return lax.platform_dependent(arguments, passage.carried, passage.fed, **named)
    return lax.switch(index, branches, arguments, passage.carried, passage.fed)


def manual_axes(equation: JaxprEqn) -> list[Any]:
    """The axes that a `shard_map` maps, in the mesh's order."""
    params = equation.params
    return [axis for axis in params["mesh"].axis_names if axis in params["newly_manual_axes"]]


def _shard_map(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    params, mesh = equation.params, equation.params["mesh"]
    axes = lambda key: passage.mesh_axes.get(key, ())
    specs = lambda keys: {key: PartitionSpec(*axes(key)) for key in keys}
    explicit = {name for name, kind in zip(mesh.axis_names, mesh.axis_types) if kind is AxisType.Explicit}

    def each(function: Callable[[Any, tuple[Any, ...]], Any], channel: Channel) -> Channel:
        return {key: function(x, axes(key)) if axes(key) else x for key, x in channel.items()}

    def spread(x: Any, names: tuple[Any, ...]) -> Any:
        spec = PartitionSpec(*(name if name in explicit else None for name in names))
        return jax.reshard(x, NamedSharding(mesh, spec)) if explicit.intersection(names) else x

    def body(blocks: Sequence[Any], *channels: Channel) -> Any:
        own = [each(lambda x, names: lax.squeeze(x, range(len(names))), channel) for channel in channels]
        outputs, *results = passage.step(0, blocks, *own)
        return tuple(outputs), *(each(lambda x, names: x[(None,) * len(names)], r) for r in results)

    outputs, carried, made = jax.shard_map(
        body,
        mesh=mesh,
        in_specs=(tuple(params["in_specs"]), specs(passage.carried), specs(passage.fed)),
        out_specs=(tuple(params["out_specs"]), specs(passage.carried), specs(passage.yields)),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(tuple(operands), each(spread, passage.carried), each(spread, passage.fed))
    return list(outputs), carried, made


def _custom_derivative(equation: JaxprEqn, operands: Sequence[Any], passage: Passage) -> Results:
    """Passes through a call with a custom derivative.

    If the outputs are as before, they keep the user's rule, and the channels get the body's derivative.
    """
    if not passage.unchanged:
        return _inline(equation, operands, passage)
    count = equation.params["num_consts"]
    body = lambda operands, carried: passage.step(0, operands, carried, {})
    original = lambda constants, arguments: bind(equation, [*constants, *arguments])
    rebuild = _with_jvp if equation.primitive.name == "custom_jvp_call" else _with_vjp
    return rebuild(body, original, count)(list(operands), passage.carried)


def _with_jvp(body: Function, original: Function, count: int) -> Function:
    def rule(primals: Any, tangents: Any) -> Any:
        own = functools.partial(original, primals[0][:count])
        outputs, slopes = jax.jvp(own, [primals[0][count:]], [tangents[0][count:]])
        channels, channel_slopes = jax.jvp(lambda *xs: body(*xs)[1:], primals, tangents)
        return (outputs, *channels), (slopes, *channel_slopes)

    rebuilt = jax.custom_jvp(body)
    rebuilt.defjvp(rule)
    return rebuilt


def _with_vjp(body: Function, original: Function, count: int) -> Function:
    """The body, with the original call's `custom_vjp` rule.

    The body may have no derivative, so it is differentiated only if a channel needs that.
    """
    is_zero = lambda cotangent: isinstance(cotangent, SymbolicZero)

    def forward(*marked: Any) -> Any:
        operands, carried = custom_vjp_primal_tree_values(marked)
        outputs, pull_back = jax.vjp(functools.partial(original, operands[:count]), operands[count:])
        return (outputs, *body(operands, carried)[1:]), (pull_back, operands, carried)

    def backward(residuals: Any, cotangents: Any) -> Any:
        pull_back, *inputs = residuals
        dense = jax.tree.map(lambda c: ad.instantiate_zeros(ad.Zero(c.aval)) if is_zero(c) else c, cotangents)
        by_rule = [None] * count + pull_back(dense[0])[0]
        if all(map(is_zero, jax.tree.leaves(cotangents[1:]))):
            return by_rule, None
        by_body, for_carried = jax.vjp(lambda *xs: body(*xs)[1:], *inputs)[1](tuple(dense[1:]))
        pairs = zip(by_rule, by_body)
        return [b if a is None or a.dtype == jax.dtypes.float0 else a + b for a, b in pairs], for_carried

    rebuilt = jax.custom_vjp(body)
    rebuilt.defvjp(forward, backward, symbolic_zeros=True)
    return rebuilt


_RULES = {
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
    "custom_jvp_call": _custom_derivative,
    "custom_vjp_call": _custom_derivative,
}
