"""Runs a surveyed jaxpr, planting and reaping as it goes.

Values that clobber are carried through control flow. All others are fed in or made once for each run of a
body, so that inside a `scan` they are ordinary inputs and outputs, which the loop's inverse can read.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.ir import compat
from ppl._src.ir.arguments import as_data, leaves_like
from ppl._src.ir.markers import batched
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import attributed_to
from ppl._src.model.control import Channel, Passage, Results, rebind, through, where_leading
from ppl._src.model.names import error_at, spelled
from ppl._src.model.nesting import Path, fold
from ppl._src.model.survey import Action, Entry, Field, Slot, Sowings, Sown, axis_order
from ppl._src.model.tagging import sow_p


def cultivate(field: Field, operands: Sequence[Any], plants: Channel) -> tuple[list[Any], Channel]:
    """The jaxpr's outputs and its reaped slots. `plants` has an array for each planted slot."""
    clobbering = {slot: x for slot, x in plants.items() if field.sowings[slot].clobbers}
    fed = {slot: x for slot, x in plants.items() if slot not in clobbering}
    outputs, carried, made = _run(field, operands, clobbering, fed)
    found = carried | made
    reaped = {
        slot: jnp.asarray(found[slot]) for slot, sown in field.sowings.items() if sown.action is Action.REAP
    }
    return [jnp.asarray(output) for output in outputs], reaped


def _run(field: Field, operands: Sequence[Any], carried: Channel, fed: Channel) -> Results:
    carried = dict(carried)
    made: dict[Slot, list[Any]] = collections.defaultdict(list)
    used: collections.Counter[Slot] = collections.Counter()

    def portion(slot: Slot, sown: Sown) -> Any:
        if not sown.appends:
            return fed[slot]
        used[slot] += sown.shape[0]
        return lax.slice_in_dim(fed[slot], used[slot] - sown.shape[0], used[slot])

    def visit(equation: JaxprEqn, values: list[Any]) -> list[Any]:
        entry = field.entries.get(equation)
        if entry is None:
            return rebind(equation, values)
        with attributed_to(equation):
            held = {s: _held(p, carried.get(s)) for s, p in entry.sowings.items() if p.clobbers}
            given = {slot: portion(slot, sown) for slot, sown in entry.sowings.items() if slot in fed}
        handle = _at_tag if equation.primitive is sow_p else _at_control_flow
        outputs, held, results = handle(equation, entry, values, held, given)
        carried.update(held)
        for slot, value in results.items():
            made[slot].append(value)
        return outputs

    outputs = fold(field.jaxpr, operands, visit)
    return outputs, carried, {s: xs[0] if len(xs) == 1 else jnp.concatenate(xs) for s, xs in made.items()}


def _varying(value: Any, sown: Sown) -> Any:
    return compat.vary_like(value, compat.varying_type(jax.typeof(value), sown.varying))


def _sharded_like(value: Any, aval: Any) -> Any:
    """The value, sharded as `aval` is: on a mesh with explicit axes, the sharding is part of the type."""
    alike = value.shape != aval.shape or jax.typeof(value).sharding.spec == aval.sharding.spec
    return value if alike else jax.reshard(value, aval.sharding)


def _held(sown: Sown, earlier: Any) -> Any:
    """What a clobbering slot holds so far. The survey lets the type change only where it is overwritten."""
    if earlier is None or (jnp.shape(earlier), jax.typeof(earlier).dtype) != (sown.shape, sown.dtype):
        earlier = _sharded_like(jnp.zeros(sown.shape, sown.dtype), sown.tag.invars[0].aval)
    return _varying(earlier, sown)


def _at_tag(tag: JaxprEqn, entry: Entry, operands: list[Any], held: Channel, given: Channel) -> Results:
    if not entry.sowings:
        return operands[:1], {}, {}
    ((slot, sown),) = entry.sowings.items()
    order, aval = axis_order(tag), tag.invars[0].aval
    with attributed_to(tag):
        value = lax.transpose(operands[0], order)
        if len(operands) > 1:
            in_axes = tuple(axes for axes in tag.params["in_axes"] if axes[0] is not None)
            predicate = batched(lambda _, predicate: predicate, in_axes)(*operands)
            chosen, otherwise = (value, held[slot]) if sown.action is Action.REAP else (held[slot], value)
            value = where_leading(predicate, chosen, otherwise)
        elif sown.action is Action.PLANT:
            value = held[slot] if sown.clobbers else given[slot][0] if sown.appends else given[slot]
        if sown.action is Action.PLANT:
            value = lax.transpose(value, tuple(map(int, np.argsort(order))))
            return [compat.vary_like(_sharded_like(value, aval), aval)], held, {}
        if sown.clobbers:
            return operands[:1], {slot: value}, {}
        return operands[:1], {}, {slot: lax.expand_dims(value, [0]) if sown.appends else value}


def _at_control_flow(
    equation: JaxprEqn, entry: Entry, operands: list[Any], held: Channel, given: Channel
) -> Results:
    sowings, inner = entry.sowings, entry.bodies[0].sowings
    is_scan = equation.primitive.name == "scan"

    def added_axes(slot: Slot) -> tuple[range, range]:
        """Where this equation's axes stand in the slot's array, and where `through` has them."""
        count = int(not sowings[slot].clobbers) if is_scan else len(entry.mesh_axes.get(slot, ()))
        start = sowings[slot].axis_at(entry.place)
        return range(start, start + count), range(count)

    def entering(slot: Slot, value: Any) -> Any:
        if is_scan and sowings[slot].appends:
            return value.reshape(equation.params["length"], *inner[slot].shape)
        return jnp.moveaxis(value, *added_axes(slot))

    def leaving(slot: Slot, value: Any) -> Any:
        if is_scan and sowings[slot].appends:
            return value.reshape(sowings[slot].shape)
        return jnp.moveaxis(value, *reversed(added_axes(slot)))

    def step(number: int, values: Sequence[Any], carried: Channel, fed: Channel) -> Results:
        outputs, carried, made = _run(entry.bodies[number], values, carried, fed)
        alike = lambda channel: {slot: _varying(x, sowings[slot]) for slot, x in channel.items()}
        return outputs, alike(carried), alike(made)

    each = lambda function, channel: {slot: function(slot, value) for slot, value in channel.items()}
    passage = Passage(
        step,
        each(entering, held),
        each(entering, given),
        yields=[slot for slot in sowings if slot not in held and slot not in given],
        mesh_axes=entry.mesh_axes,
        lockstep=_in_lockstep(equation, entry),
        unchanged=all(sown.action is Action.REAP for sown in sowings.values()),
    )
    outputs, carried, made = through(equation, operands, passage)
    return outputs, each(leaving, carried), each(leaving, made)


def _in_lockstep(equation: JaxprEqn, entry: Entry) -> list[Slot]:
    """The slots that must stop changing for each member of a vmapped `while_loop` when that member stops."""
    members = equation.params["cond_jaxpr"].out_avals[0].shape if equation.primitive.name == "while" else ()
    reaped = {slot: sown for slot, sown in entry.sowings.items() if members and sown.action is Action.REAP}
    for slot, sown in reaped.items():
        if sown.axis_at(entry.place) != len(members) or sown.shape[: len(members)] != members:
            raise error_at(
                f"{spelled(slot.path)!r} is tagged in a `while_loop` whose test is mapped by `vmap`, "
                "but is not mapped in the same way.",
                sown.location,
                remedy="Apply `vmap` outside the harvest.",
            )
    return list(reaped)


def by_value(sowings: Sowings) -> dict[Path, list[Slot]]:
    """The slots of each named value, in the order of its leaves."""
    grouped: dict[Path, list[Slot]] = {}
    for slot in sowings:
        grouped.setdefault(slot.path, []).append(slot)
    for path, slots in grouped.items():
        slots.sort()
        if len(slots) < sowings[slots[0]].label.tree.num_leaves:
            message = (
                f"Part of {spelled(path)!r} was dropped as unused by a transformation inside the harvest."
            )
            raise error_at(message, sowings[slots[0]].location, remedy="Harvest first, then transform.")
    return grouped


def assembled(sowings: Sowings, arrays: Channel) -> dict[Path, Any]:
    """The pytrees that these slots' arrays make up."""
    values = {}
    for path, slots in by_value({slot: sowings[slot] for slot in arrays}).items():
        tree = sowings[slots[0]].label.tree
        values[path] = tree.unflatten([arrays[slot] for slot in slots[: tree.num_leaves]])
    return values


def taken_apart(sowings: Sowings, values: Mapping[Path, Any]) -> Channel:
    """The inverse of `assembled`, for a user's values: checks their structure and shapes."""
    arrays: Channel = {}
    for path, slots in by_value({s: p for s, p in sowings.items() if s.path in values}).items():
        tree = sowings[slots[0]].label.tree
        types = [jax.ShapeDtypeStruct(sowings[slot].shape, sowings[slot].dtype) for slot in slots]
        expected, what = tree.unflatten(types[: tree.num_leaves]), f"value of {spelled(path)!r}"
        try:
            given = as_data(values[path])
        except TypeError as error:
            raise TypeError(f"For the {what}: {error}") from None
        leaves = leaves_like(expected, given, what)
        arrays.update(zip(slots, leaves or [jnp.zeros(types[0].shape, bool)]))
    return arrays


def seeds(sowings: Sowings, values: Mapping[Path, Any]) -> Channel:
    """A user's values as arrays that can be planted."""
    arrays = taken_apart(sowings, values)
    return {slot: _converted(slot, sowings[slot], x, values[slot.path]) for slot, x in arrays.items()}


def _converted(slot: Slot, sown: Sown, value: jax.Array, whole: Any) -> jax.Array:
    """`value`, a leaf of `whole`, in the slot's dtype.

    Only the user's own object is still concrete under `jit`.
    """
    if value.dtype == sown.dtype:
        return lax.convert_element_type(value, sown.dtype) if jax.typeof(value).weak_type else value
    if not is_key(value) and not is_key(sown):
        if jnp.issubdtype(sown.dtype, jnp.inexact):
            return value.astype(sown.dtype)
        leaves = jax.tree.leaves(as_data(whole))
        given = leaves[slot.leaf] if len(leaves) == sown.label.tree.num_leaves else value
        if isinstance(given, jax.core.Tracer):
            holds_counts = np.can_cast(np.int32, sown.dtype) and not jnp.issubdtype(value.dtype, jnp.inexact)
            is_exact = holds_counts or np.can_cast(value.dtype, sown.dtype)
        else:
            with np.errstate(invalid="ignore"):
                is_exact = np.array_equal(np.asarray(given).astype(sown.dtype), given)
        if is_exact:
            return value.astype(sown.dtype)
    raise TypeError(
        f"Expected the value of {spelled(slot.path)!r} to be {sown.dtype}, but got {value.dtype}, "
        "which may not convert exactly."
    )
