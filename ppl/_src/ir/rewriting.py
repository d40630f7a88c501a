"""The interface of a rewrite, and the one driver that applies rewrites until none is left."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jax.extend.core import JaxprEqn

from ppl._src.errors import Refusal
from ppl._src.ir.editor import Editor, Replacement
from ppl._src.ir.source import location_of

_MAX_EDITS = 100  # in a sweep, for each equation. Every rewrite leaves less to do, so only a fault gets here.
_MAX_RESTARTS = 200  # from the first phase, and one more for each equation
E = TypeVar("E", bound=Editor, contravariant=True)

# What a rewrite makes of an equation: a replacement, the reason why it declines, or nothing.
Offer = Replacement | Refusal | None


@dataclasses.dataclass(frozen=True)
class Rewrite(Generic[E]):
    """`offer` is shown each equation of these primitives that reads a varying value. It changes nothing."""

    primitives: Container[str]
    offer: Callable[[E, JaxprEqn], Offer]


@dataclasses.dataclass(frozen=True)
class Phase(Generic[E]):
    """Rewrites whose order does not matter. Equations are taken in program order, or else `backwards`."""

    name: str  # as `explain` shows it: the pass, and then what the phase does
    rewrites: Sequence[Rewrite[E]]
    backwards: bool = False
    revisits: bool = True  # else the equations that its rewrites make are not offered to them
    everywhere: bool = False  # equations that read no varying value are offered too


class Change(NamedTuple):
    """One replacement: the phase that made it, the equation that it was offered, and the new equations."""

    phase: str
    equation: JaxprEqn
    added: Sequence[JaxprEqn]


@dataclasses.dataclass
class History:
    """What the passes did to a program, and why they left the rest."""

    changes: list[Change] = dataclasses.field(default_factory=list)
    declines: list[Refusal] = dataclasses.field(default_factory=list)
    known: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what is worth working out only once

    def aside(self) -> History:
        """A history for work that is not to be reported."""
        return History(known=self.known)


def _endless(equation: JaxprEqn) -> Refusal:
    return Refusal("rewriting it did not come to an end, which is a fault of ppl", location_of(equation))


def sweep(editor: E, phase: Phase[E], history: History) -> list[Refusal]:
    """Offers every equation, new ones too, to the phase's rewrites. Returns the reasons for declining."""
    queue: list[tuple[tuple[int, ...], int, JaxprEqn]] = []
    serial, declines = itertools.count(), []

    def enqueue(equations: Sequence[JaxprEqn]) -> None:
        for equation in equations:
            if any(equation.primitive.name in rewrite.primitives for rewrite in phase.rewrites):
                rank = editor.rank[equation]
                turn = tuple(-index for index in rank) if phase.backwards else rank
                heapq.heappush(queue, (turn, next(serial), equation))

    editor.tidy()
    enqueue(list(editor.rank))
    most = editor.edits + _MAX_EDITS * (20 + len(editor.rank))
    while queue:
        equation = heapq.heappop(queue)[-1]
        if equation not in editor.rank or (
            not phase.everywhere and editor.varying.isdisjoint(equation.invars)
        ):
            continue
        for rewrite in phase.rewrites:
            offer = rewrite.offer(editor, equation) if equation.primitive.name in rewrite.primitives else None
            if isinstance(offer, Refusal):
                declines.append(offer)
            elif offer is not None:
                if editor.edits > most:
                    raise _endless(equation)
                added = editor.apply(offer)
                history.changes.append(Change(phase.name, equation, added))
                enqueue(added if phase.revisits else ())
                break
    return declines


def exhaust(editor: E, phases: Sequence[Phase[E]], history: History) -> None:
    """Sweeps until nothing changes. A phase runs only when all the earlier ones have nothing left to do."""
    turn, declines, restarts = 0, list[Refusal](), _MAX_RESTARTS + len(editor.rank)
    while turn < len(phases):
        edits = editor.edits
        declines += sweep(editor, phases[turn], history)
        if editor.edits == edits:
            turn += 1
        elif restarts:
            turn, declines, restarts = 0, [], restarts - 1
        else:
            raise _endless(history.changes[-1].equation)
    history.declines += declines
