"""What a jaxpr sows, worked out before anything runs: each name's type, and every misuse of a name."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from ppl._src.errors import Location
from ppl._src.ir import compat
from ppl._src.ir.source import frames, location_of
from ppl._src.model.control import manual_axes
from ppl._src.model.displaced import flattened_branches, hoisted_from_loops
from ppl._src.model.names import error_at, spelled
from ppl._src.model.nesting import Path, Place, bodies_of, equations_of, holds_tags, inner_jaxprs
from ppl._src.model.tagging import CONDITIONAL, FACTOR, STACKED, TagInfo, sow_p


class Action(enum.Enum):
    KEEP = enum.auto()  # left for an outer harvest
    ERASE = enum.auto()
    PLANT = enum.auto()
    REAP = enum.auto()


Choice = Callable[[TagInfo, Path], Action]


class Slot(NamedTuple):
    """One leaf of a named value."""

    path: Path
    leaf: int


@dataclasses.dataclass(frozen=True)
class Sown:
    """All that a stretch of program sows in one slot.

    The axes of `shape` are the entries (in the mode "append"), then one for each `vmap`, `shard_map` axis
    and (for a site) `scan` around the tag, outermost first, then the value's own.
    """

    label: TagInfo
    action: Action
    tag: JaxprEqn
    shape: tuple[int, ...]
    varying: frozenset[Any]
    depths: tuple[int, ...]  # which of the vmaps around the tag map it, counting from the outermost
    certain: bool  # sown whatever the run-time values are

    @property
    def dtype(self) -> Any:
        return self.tag.invars[0].aval.dtype

    @property
    def location(self) -> Location | None:
        return location_of(self.tag)

    @property
    def appends(self) -> bool:
        return self.label.mode == "append"

    @property
    def clobbers(self) -> bool:
        return self.label.mode in ("clobber", CONDITIONAL)

    def axis_at(self, place: Place) -> int:
        """Where a `scan` or `shard_map` at `place` puts its axes."""
        return self.appends + sum(depth < place.vmaps for depth in self.depths)


Sowings = dict[Slot, Sown]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tag that is not kept, or an equation with such a tag inside."""

    place: Place
    sowings: Sowings
    bodies: Sequence[Field] = ()
    mesh_axes: dict[Slot, tuple[Any, ...]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Field:
    jaxpr: Any
    sowings: Sowings
    entries: dict[JaxprEqn, Entry]


def survey(jaxpr: Any, choose: Choice) -> Field:
    field = _field(jaxpr, choose, Place())
    named = {slot.path: sown for slot, sown in field.sowings.items()}
    for path, sown in named.items():
        for scope in filter(named.__contains__, (path[:length] for length in range(1, len(path)))):
            message = f"The name {spelled(scope)!r} is given both to a value and to a scope."
            raise error_at(message, named[scope].location, sown.location)
    return field


def _field(jaxpr: Any, choose: Choice, place: Place) -> Field:
    sowings: Sowings = {}
    entries = {}
    tagged = list(filter(holds_tags, equations_of(jaxpr)))
    conditional = flattened_branches(equations_of(jaxpr)) if tagged else ()
    hoisted = hoisted_from_loops(equations_of(jaxpr), place) if tagged else ()
    for equation in tagged:
        if entry := _entry(equation, choose, place.at(equation)):
            if equation in conditional:
                _refuse_in_flattened_branch(entry.sowings)
            if equation in hoisted:
                _refuse_hoisted_factor(entry.sowings)
            entries[equation] = entry
            for slot, sown in entry.sowings.items():
                sowings[slot] = _in_sequence(slot, sowings[slot], sown) if slot in sowings else sown
    return Field(jaxpr, sowings, entries)


def _entry(equation: JaxprEqn, choose: Choice, place: Place) -> Entry | None:
    if equation.primitive is sow_p:
        return _tag(equation, choose, place)
    bodies = [_field(body, choose, place) for body in inner_jaxprs(equation)]
    if not any(body.entries for body in bodies):
        return None
    name, sowings = equation.primitive.name, bodies[0].sowings
    if name == "scan":
        sowings = {
            slot: _scanned(slot, sown, equation.params["length"], place) for slot, sown in sowings.items()
        }
    elif name == "while":
        sowings = _looped(*bodies)
    elif name == "cond":
        sowings = _branched(equation, bodies)
    elif name == "shard_map":
        return _sharded(equation, bodies[0], place)
    elif not bodies_of(equation):
        message = f"A value is tagged inside `{name}`, which ppl cannot look into."
        raise error_at(message, location_of(equation), remedy="Tag the value outside it.")
    return Entry(place, sowings, bodies)


def _tag(equation: JaxprEqn, choose: Choice, place: Place) -> Entry | None:
    label, path, aval = equation.params["label"], place.path_of(equation), equation.invars[0].aval
    action = choose(label, path)
    if action in (Action.KEEP, Action.ERASE):
        return None if action is Action.KEEP else Entry(place, {})
    shape = (1,) * (label.mode == "append") + tuple(aval.shape[axis] for axis in axis_order(equation))
    depths = tuple(depth for depth, axes in enumerate(equation.params["in_axes"]) if axes[0] is not None)
    varying = compat.varying_axes(atom.aval for atom in equation.invars)
    sown = Sown(label, action, equation, shape, varying, depths, label.mode != CONDITIONAL)
    return Entry(place, {Slot(path, equation.params["leaf"]): sown})


def axis_order(tag: JaxprEqn) -> list[int]:
    """The permutation that brings the mapped axes of a tag's value to the front, outermost first."""
    rest = list(range(tag.invars[0].aval.ndim))
    return [rest.pop(axes[0]) for axes in tag.params["in_axes"] if axes[0] is not None] + rest


def _type_of(sown: Sown, whole: bool = True) -> str:
    return jax.core.ShapedArray(sown.shape[sown.appends and not whole :], sown.dtype).str_short()


def _require_alike(slot: Slot, one: Sown, other: Sown, describe: Callable[[Sown], Any]) -> None:
    if describe(one) != describe(other):
        message = f"{spelled(slot.path)!r} is tagged as {describe(one)} and as {describe(other)}."
        raise error_at(message, one.location, other.location)


def _require_same_kind(slot: Slot, one: Sown, other: Sown) -> None:
    _require_alike(slot, one, other, lambda sown: f"mode {'clobber' if sown.clobbers else sown.label.mode!r}")
    _require_alike(slot, one, other, lambda sown: sown.label.tag)
    _require_alike(slot, one, other, lambda sown: sown.label.tree)


def _lines_of_both(one: Sown, other: Sown) -> list[Location | None]:
    """If one line made both tags, that line and then the two calls that led to it."""
    if one.location != other.location:
        return [one.location, other.location]
    calls = (pair for pair in zip(frames(one.tag), frames(other.tag)) if pair[0] != pair[1])
    return [one.location, *next(calls, ())]


def _in_sequence(slot: Slot, first: Sown, second: Sown) -> Sown:
    if modes := {first.label.mode, second.label.mode} & {"strict", STACKED}:
        remedy = "Rename one, or give each a scope with ppl.nest."
        remedy += "" if STACKED in modes else ' To allow repeats, use mode="append" or mode="clobber".'
        message = f"The name {spelled(slot.path)!r} is used twice."
        raise error_at(message, *_lines_of_both(first, second), remedy=remedy)
    _require_same_kind(slot, first, second)
    if second.clobbers and second.certain and second.action is Action.REAP:
        return dataclasses.replace(second, varying=first.varying | second.varying)
    _require_alike(slot, first, second, lambda sown: _type_of(sown, whole=False))
    shape = (first.shape[0] + second.shape[0], *first.shape[1:]) if first.appends else first.shape
    return dataclasses.replace(first, shape=shape, varying=first.varying | second.varying)


def _with_axes(sown: Sown, place: Place, sizes: Sequence[int]) -> Sown:
    axis = sown.axis_at(place)
    return dataclasses.replace(sown, shape=(*sown.shape[:axis], *sizes, *sown.shape[axis:]))


def _scanned(slot: Slot, sown: Sown, length: int, place: Place) -> Sown:
    if sown.clobbers:
        return dataclasses.replace(sown, certain=sown.certain and length > 0)
    if sown.appends:
        return dataclasses.replace(sown, shape=(length * sown.shape[0], *sown.shape[1:]))
    if sown.label.mode == STACKED:
        return _with_axes(sown, place, [length])
    raise error_at(
        f'{spelled(slot.path)!r} is tagged at every step of a `scan`, which the mode "strict" forbids.',
        sown.location,
        remedy='Use mode="append" for every step\'s value, or mode="clobber" for the last.',
    )


def _looped(test: Field, body: Field) -> Sowings:
    sowings = {slot: dataclasses.replace(sown, certain=False) for slot, sown in body.sowings.items()}
    for slot, sown in [*test.sowings.items(), *body.sowings.items()]:
        if not sown.clobbers:
            alternative = "" if sown.label.mode == STACKED else ', or mode="clobber" for the last value'
            raise error_at(
                f"{spelled(slot.path)!r} is tagged inside a `while_loop`, whose number of steps is unknown.",
                sown.location,
                remedy=f"Use `lax.scan`, or count up to a constant bound{alternative}.",
            )
        uncertain = dataclasses.replace(sown, certain=False)
        sowings[slot] = _in_sequence(slot, sowings.get(slot, uncertain), uncertain)
    return sowings


def _branched(equation: JaxprEqn, branches: Sequence[Field]) -> Sowings:
    sowings: Sowings = {}
    for branch in branches:
        for slot, sown in branch.sowings.items():
            everywhere = all(slot in other.sowings for other in branches)
            if not everywhere and not sown.clobbers:
                raise error_at(
                    f"{spelled(slot.path)!r} is tagged in only some branches of a `cond`.",
                    sown.location,
                    remedy="Tag it in every branch, or outside the `cond`.",
                )
            first = sowings.get(slot, sown)
            _require_same_kind(slot, first, sown)
            _require_alike(slot, first, sown, _type_of)
            varying = first.varying | sown.varying | compat.varying_axes([equation.invars[0].aval])
            certain = everywhere and first.certain and sown.certain
            sowings[slot] = dataclasses.replace(first, varying=varying, certain=certain)
    return sowings


def _sharded(equation: JaxprEqn, body: Field, place: Place) -> Entry:
    """A value gains an axis for each mesh axis along which it may differ."""
    sowings, mesh_axes, checked = {}, {}, equation.params["check_vma"]
    for slot, sown in body.sowings.items():
        axes = mesh_axes[slot] = tuple(a for a in manual_axes(equation) if a in sown.varying or not checked)
        sown = _with_axes(sown, place, [equation.params["mesh"].shape[axis] for axis in axes])
        sowings[slot] = dataclasses.replace(sown, varying=sown.varying.difference(axes))
    return Entry(place, sowings, [body], mesh_axes)


def _refuse_in_flattened_branch(sowings: Sowings) -> None:
    for slot, sown in sowings.items():
        if sown.depths or sown.label.mode != "strict":
            raise error_at(
                f"{spelled(slot.path)!r} is tagged in a branch of a `cond` whose predicate is mapped by "
                "`vmap`, so every branch runs.",
                sown.location,
                remedy="Tag the result of the `cond`, or apply `vmap` outside the harvest.",
            )


def _refuse_hoisted_factor(sowings: Sowings) -> None:
    for slot, sown in sowings.items():
        if sown.label.tag == FACTOR:
            raise error_at(
                f"The factor {spelled(slot.path)!r} is the same at every step of a `scan` that the model "
                "differentiates, so JAX has moved it out of the loop.",
                sown.location,
                remedy="Add it once, outside the loop, times the number of steps.",
            )
