"""A model's structure: what each site depends on, and which sites are deterministic."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from ppl._src.analysis.plates import plate_opened_by, plates_after
from ppl._src.density.log_prob import staged_sampler
from ppl._src.density.model import Model
from ppl._src.density.pipeline import lift
from ppl._src.errors import Location, Refusal
from ppl._src.inversion.derivation import Derivation, Mode
from ppl._src.inversion.registry import rule_for
from ppl._src.inversion.solvers import SOLVERS
from ppl._src.ir.compat import opened, varying_axes
from ppl._src.ir.program import Circuit
from ppl._src.ir.rewriting import History
from ppl._src.ir.source import JAX_FOLDER, frames, location_of
from ppl._src.ir.stage import numpy_promotion
from ppl._src.model.control import manual_axes
from ppl._src.model.cultivate import cultivate
from ppl._src.model.flow import Axis, Sources, flow, is_draw, union
from ppl._src.model.harvest import Traced
from ppl._src.model.location_scale import location_scale_p
from ppl._src.model.nesting import Nesting, Path, Place, bodies_of
from ppl._src.model.survey import Action, Slot, survey
from ppl._src.model.tagging import FACTOR, SITE, TagInfo, sow_p, tie_p
from ppl._src.normalise.passes import normalise

Sampler = Callable[[Any], Any]

_KEY = "key"


class Randomness(NamedTuple):
    """The source of one draw's randomness, until a site names it."""

    nesting: Nesting


def _sites_and_factors(label: TagInfo, path: Path) -> Action:
    return Action.REAP if label.tag in (SITE, FACTOR) else Action.KEEP


def _is_jacfwd(frame: Location) -> bool:
    return frame.file.startswith(JAX_FOLDER) and frame.function.startswith("jacfwd.")


def _traced(model: Sampler) -> Traced:
    try:
        return Traced.of(model, jax.eval_shape(lambda: jax.random.key(0)))
    except (TypeError, ValueError, IndexError, AttributeError, NotImplementedError):
        staged_sampler(model, (), {})  # words the failure, unless a raw key cures it
        return Traced.of(model, jax.eval_shape(lambda: jax.random.PRNGKey(0)))


@dataclasses.dataclass
class Node:
    """One slot of a site or a factor. Its `sources` are slots, unnamed `Randomness` and plates' axes."""

    nesting: Nesting
    place: Place
    sources: Sources


class Structure:
    """The sites and factors of `model(key)`, in program order."""

    def __init__(self, model: Sampler) -> None:
        self.model = model
        jaxpr = _traced(model).jaxpr
        self.sowings = survey(jaxpr, _sites_and_factors).sowings
        self.nodes: dict[Slot, Node] = {}
        self._plates: set[Any] = set()
        self._producers: dict[Any, tuple[int, JaxprEqn]] = {}  # numbered in program order
        flow(jaxpr, [{_KEY}], self._follow)

    def _follow(self, nesting: Nesting, place: Place, inputs: list[Sources]) -> Sources | None:
        equation = nesting[-1]
        number = len(self._producers)
        for var in equation.outvars:
            self._producers.setdefault(var, (number, equation))
        if equation.primitive is sow_p and equation.params["label"].tag in (SITE, FACTOR):
            slot = Slot(place.path_of(equation), equation.params["leaf"])
            self.nodes.setdefault(slot, Node(nesting, place, set())).sources |= inputs[0]
            if equation.params["label"].tag == SITE:  # the untagged value is the same one
                inputs[0].intersection_update([x for x in inputs[0] if isinstance(x, Axis)])
                inputs[0].add(slot)
        if equation.primitive in (sow_p, tie_p, location_scale_p):
            return inputs[0]
        sources = union(inputs)
        if _KEY in sources and is_draw(equation):
            return sources - {_KEY} | {Randomness(nesting)}
        if bodies_of(equation):
            return None
        self._plates |= plate_opened_by(equation)
        axes = {source for source in sources if isinstance(source, Axis)}
        return sources - axes | set(map(Axis, plates_after(equation, frozenset(x.name for x in axes))))

    def slots(self, tag: str) -> list[Slot]:
        """The slots with this tag. A site's leaves come in the order of computation, whatever their names."""
        found = [slot for slot, sown in self.sowings.items() if sown.label.tag == tag]
        first = {path: index for index, path in enumerate(dict.fromkeys(slot.path for slot in found))}
        position = lambda slot: (first[slot.path], *self._computed_at(self.sowings[slot].tag.invars[0]))
        return sorted(found, key=position)

    def _computed_at(self, atom: Any) -> tuple[int, ...]:
        """The number of the equation that makes the atom, and so on into that equation's body."""
        if isinstance(atom, Literal) or atom not in self._producers:
            return ()
        number, equation = self._producers[atom]
        results = [opened(body)[0].outvars[equation.outvars.index(atom)] for body in bodies_of(equation)[-1:]]
        return (number, *self._computed_at(results[0])) if results else (number,)

    def plates_of(self, slot: Slot) -> frozenset[Any]:
        """The axes, bound outside the model, over which the slot's term is summed."""
        node = self.nodes[slot]
        axes = {source.name for source in node.sources if isinstance(source, Axis)}
        if self.sowings[slot].label.tag == FACTOR:
            axes |= self._plates.intersection(node.place.plates)
        inner = (equation.params.get("newly_manual_axes", ()) for equation in node.nesting)
        return frozenset(axes.difference(*inner))

    def repeats_of(self, slot: Slot) -> int:
        """How many members of the maps around a factor share its one value, and each count it.

        Along a named axis, only what is inside the plate belongs to the members.
        """
        node = self.nodes[slot]
        tag, plates = node.nesting[-1], node.place.plates
        pairs = zip(tag.params["in_axes"], tag.params["vmaps"])
        sizes = [size for axes, (name, size) in pairs if axes[0] is None and name in (None, *plates)]
        if jacobians := sum(_is_jacfwd(frame) for equation in node.nesting for frame in frames(equation)):
            if len(sizes) > jacobians:
                reason = "a factor is inside both `jacfwd` and a `vmap` that does not map it"
                raise Refusal(reason, location_of(tag), remedy="Add the factor outside the derivative.")
            sizes = []  # `jacfwd` maps over directions, which are not members
        for outer in node.nesting:
            if outer.primitive.name != "shard_map":
                continue
            if outer.params["check_vma"]:
                shared = set(manual_axes(outer)).intersection(plates) - varying_axes([tag.invars[0].aval])
                sizes += [outer.params["mesh"].shape[axis] for axis in shared]
            elif not set(manual_axes(outer)).issubset(plates):
                reason = "with `check_vma=False`, nothing says whether the devices share a factor"
                raise Refusal(reason, location_of(tag), remedy="Add it in a plate, or outside `shard_map`.")
        return math.prod(sizes)

    def values(self, key: Any, slots: Sequence[Slot]) -> list[Any]:
        """The slots' values in one run of the model.

        The model is traced anew, because the key's type may be another under `shard_map`.
        """
        field = survey(Traced.of(lambda: self.model(key)).jaxpr, _sites_and_factors)
        reaped = cultivate(field, [], {})[1]
        return [reaped[slot] for slot in slots]

    @functools.cached_property
    def revealers(self) -> dict[Randomness, list[Slot]]:
        """The sites whose values read each draw directly."""
        found = collections.defaultdict(list)
        for slot in self.slots(SITE):
            for source in self.nodes[slot].sources:
                if isinstance(source, Randomness):
                    found[source].append(slot)
        return found

    @functools.cached_property
    def maybe_random(self) -> list[Slot]:
        """The slots that are not plain functions of earlier sites."""
        is_noise = lambda source: source == _KEY or isinstance(source, Randomness)
        return [slot for slot in self.slots(SITE) if any(map(is_noise, self.nodes[slot].sources))]

    def random(self) -> list[Slot]:
        """The slots that earlier sites do not determine.

        One that reads a draw for the first time is among them. For one that only reads earlier sites' draws,
        the inversion engine says whether those sites give the draws away.
        """
        slots, first_readers = self.maybe_random, {readers[0] for readers in self.revealers.values()}
        if first_readers.issuperset(slots):
            return slots
        program, _ = staged_sampler(lambda key: self.values(key, slots), (), {})
        program = normalise(program)
        found = _undetermined(program, slots, first_readers)
        if first_readers.issuperset(found) or all(e.primitive.name != "scan" for e in program.equations):
            return found
        try:  # a loop gives its own draws away only once they are taken out of it
            lifted = lift(Model.of_sampler(program), History(), folds=False).circuit
        except Refusal:  # scoring will raise it, unless a deterministic site was the cause
            return found
        return _undetermined(lifted, slots, first_readers, skipped=set(slots).difference(found))


def _undetermined(
    program: Circuit, slots: Sequence[Slot], certain: Collection[Slot], skipped: Collection[Slot] = ()
) -> list[Slot]:
    """Observes the program's outputs in turn, and lists the slots of those that were not known by then."""
    found = []

    def observe_in_turn() -> None:
        mode = Mode(principal_branch=False, track_stand_ins=False)
        derivation = Derivation(program, rule_for, mode, solvers=SOLVERS)
        derivation.run()
        for slot, var in zip(slots, program.outputs):
            if slot in certain or not (slot in skipped or derivation.cells[var].top()):
                found.append(slot)
                derivation.observe(var, jnp.zeros(var.aval.shape, var.aval.dtype))
                derivation.run()

    with numpy_promotion():
        jax.eval_shape(observe_in_turn)
    return found
