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
from ppl._src.model.tagging import CONDITIONAL, FACTOR, STACKED, Label, sow_p


class Action(enum.Enum):
    KEEP = enum.auto()  # left for an outer harvest
    ERASE = enum.auto()
    PLANT = enum.auto()
    REAP = enum.auto()


Choice = Callable[[Label, Path], Action]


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

    label: Label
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


Plots = dict[Slot, Sown]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tag that is not kept, or an equation with such a tag inside."""

    place: Place
    plots: Plots
    bodies: Sequence[Field] = ()
    mesh_axes: dict[Slot, tuple[Any, ...]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Field:
    jaxpr: Any
    plots: Plots
    entries: dict[JaxprEqn, Entry]


def survey(jaxpr: Any, choose: Choice) -> Field:
    field = _field(jaxpr, choose, Place())
    named = {slot.path: plot for slot, plot in field.plots.items()}
    for path, plot in named.items():
        for scope in filter(named.__contains__, (path[:length] for length in range(1, len(path)))):
            message = f"The name {spelled(scope)!r} is given both to a value and to a scope."
            raise error_at(message, named[scope].location, plot.location)
    return field


def _field(jaxpr: Any, choose: Choice, place: Place) -> Field:
    plots: Plots = {}
    entries = {}
    tagged = list(filter(holds_tags, equations_of(jaxpr)))
    conditional = flattened_branches(equations_of(jaxpr)) if tagged else ()
    hoisted = hoisted_from_loops(equations_of(jaxpr), place) if tagged else ()
    for equation in tagged:
        if entry := _entry(equation, choose, place.at(equation)):
            if equation in conditional:
                _refuse_in_flattened_branch(entry.plots)
            if equation in hoisted:
                _refuse_hoisted_factor(entry.plots)
            entries[equation] = entry
            for slot, plot in entry.plots.items():
                plots[slot] = _in_sequence(slot, plots[slot], plot) if slot in plots else plot
    return Field(jaxpr, plots, entries)


def _entry(equation: JaxprEqn, choose: Choice, place: Place) -> Entry | None:
    if equation.primitive is sow_p:
        return _tag(equation, choose, place)
    bodies = [_field(body, choose, place) for body in inner_jaxprs(equation)]
    if not any(body.entries for body in bodies):
        return None
    name, plots = equation.primitive.name, bodies[0].plots
    if name == "scan":
        plots = {slot: _scanned(slot, plot, equation.params["length"], place) for slot, plot in plots.items()}
    elif name == "while":
        plots = _looped(*bodies)
    elif name == "cond":
        plots = _branched(equation, bodies)
    elif name == "shard_map":
        return _sharded(equation, bodies[0], place)
    elif not bodies_of(equation):
        message = f"A value is tagged inside `{name}`, which ppl cannot look into."
        raise error_at(message, location_of(equation), remedy="Tag the value outside it.")
    return Entry(place, plots, bodies)


def _tag(equation: JaxprEqn, choose: Choice, place: Place) -> Entry | None:
    label, path, aval = equation.params["label"], place.path_of(equation), equation.invars[0].aval
    action = choose(label, path)
    if action in (Action.KEEP, Action.ERASE):
        return None if action is Action.KEEP else Entry(place, {})
    shape = (1,) * (label.mode == "append") + tuple(aval.shape[axis] for axis in axis_order(equation))
    depths = tuple(depth for depth, axes in enumerate(equation.params["in_axes"]) if axes[0] is not None)
    varying = compat.varying_axes(atom.aval for atom in equation.invars)
    plot = Sown(label, action, equation, shape, varying, depths, label.mode != CONDITIONAL)
    return Entry(place, {Slot(path, equation.params["leaf"]): plot})


def axis_order(tag: JaxprEqn) -> list[int]:
    """The permutation that brings the mapped axes of a tag's value to the front, outermost first."""
    rest = list(range(tag.invars[0].aval.ndim))
    return [rest.pop(axes[0]) for axes in tag.params["in_axes"] if axes[0] is not None] + rest


def _type_of(plot: Sown, whole: bool = True) -> str:
    return jax.core.ShapedArray(plot.shape[plot.appends and not whole :], plot.dtype).str_short()


def _require_alike(slot: Slot, one: Sown, other: Sown, describe: Callable[[Sown], Any]) -> None:
    if describe(one) != describe(other):
        message = f"{spelled(slot.path)!r} is tagged as {describe(one)} and as {describe(other)}."
        raise error_at(message, one.location, other.location)


def _require_same_kind(slot: Slot, one: Sown, other: Sown) -> None:
    _require_alike(slot, one, other, lambda plot: f"mode {'clobber' if plot.clobbers else plot.label.mode!r}")
    _require_alike(slot, one, other, lambda plot: plot.label.tag)
    _require_alike(slot, one, other, lambda plot: plot.label.tree)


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
    _require_alike(slot, first, second, lambda plot: _type_of(plot, whole=False))
    shape = (first.shape[0] + second.shape[0], *first.shape[1:]) if first.appends else first.shape
    return dataclasses.replace(first, shape=shape, varying=first.varying | second.varying)


def _with_axes(plot: Sown, place: Place, sizes: Sequence[int]) -> Sown:
    axis = plot.axis_at(place)
    return dataclasses.replace(plot, shape=(*plot.shape[:axis], *sizes, *plot.shape[axis:]))


def _scanned(slot: Slot, plot: Sown, length: int, place: Place) -> Sown:
    if plot.clobbers:
        return dataclasses.replace(plot, certain=plot.certain and length > 0)
    if plot.appends:
        return dataclasses.replace(plot, shape=(length * plot.shape[0], *plot.shape[1:]))
    if plot.label.mode == STACKED:
        return _with_axes(plot, place, [length])
    raise error_at(
        f'{spelled(slot.path)!r} is tagged at every step of a `scan`, which the mode "strict" forbids.',
        plot.location,
        remedy='Use mode="append" for every step\'s value, or mode="clobber" for the last.',
    )


def _looped(test: Field, body: Field) -> Plots:
    plots = {slot: dataclasses.replace(plot, certain=False) for slot, plot in body.plots.items()}
    for slot, plot in [*test.plots.items(), *body.plots.items()]:
        if not plot.clobbers:
            alternative = "" if plot.label.mode == STACKED else ', or mode="clobber" for the last value'
            raise error_at(
                f"{spelled(slot.path)!r} is tagged inside a `while_loop`, whose number of steps is unknown.",
                plot.location,
                remedy=f"Use `lax.scan`, or count up to a constant bound{alternative}.",
            )
        uncertain = dataclasses.replace(plot, certain=False)
        plots[slot] = _in_sequence(slot, plots.get(slot, uncertain), uncertain)
    return plots


def _branched(equation: JaxprEqn, branches: Sequence[Field]) -> Plots:
    plots: Plots = {}
    for branch in branches:
        for slot, plot in branch.plots.items():
            everywhere = all(slot in other.plots for other in branches)
            if not everywhere and not plot.clobbers:
                raise error_at(
                    f"{spelled(slot.path)!r} is tagged in only some branches of a `cond`.",
                    plot.location,
                    remedy="Tag it in every branch, or outside the `cond`.",
                )
            first = plots.get(slot, plot)
            _require_same_kind(slot, first, plot)
            _require_alike(slot, first, plot, _type_of)
            varying = first.varying | plot.varying | compat.varying_axes([equation.invars[0].aval])
            certain = everywhere and first.certain and plot.certain
            plots[slot] = dataclasses.replace(first, varying=varying, certain=certain)
    return plots


def _sharded(equation: JaxprEqn, body: Field, place: Place) -> Entry:
    """A value gains an axis for each mesh axis along which it may differ."""
    plots, mesh_axes, checked = {}, {}, equation.params["check_vma"]
    for slot, plot in body.plots.items():
        axes = mesh_axes[slot] = tuple(a for a in manual_axes(equation) if a in plot.varying or not checked)
        plot = _with_axes(plot, place, [equation.params["mesh"].shape[axis] for axis in axes])
        plots[slot] = dataclasses.replace(plot, varying=plot.varying.difference(axes))
    return Entry(place, plots, [body], mesh_axes)


def _refuse_in_flattened_branch(plots: Plots) -> None:
    for slot, plot in plots.items():
        if plot.depths or plot.label.mode != "strict":
            raise error_at(
                f"{spelled(slot.path)!r} is tagged in a branch of a `cond` whose predicate is mapped by "
                "`vmap`, so every branch runs.",
                plot.location,
                remedy="Tag the result of the `cond`, or apply `vmap` outside the harvest.",
            )


def _refuse_hoisted_factor(plots: Plots) -> None:
    for slot, plot in plots.items():
        if plot.label.tag == FACTOR:
            raise error_at(
                f"The factor {spelled(slot.path)!r} is the same at every step of a `scan` that the model "
                "differentiates, so JAX has moved it out of the loop.",
                plot.location,
                remedy="Add it once, outside the loop, times the number of steps.",
            )
