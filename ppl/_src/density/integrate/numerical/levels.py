"""The blocks of a quadrature, and how they nest.

A level holds many blocks of one to three hidden numbers. Each block's integrand is the sum of some terms and
of the log integrals of the blocks nested in it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl._src.analysis.owners import module_for
from ppl._src.density.integrate.discrete.grouping import shared
from ppl._src.density.integrate.numerical.integrand import Integrand
from ppl._src.density.integrate.numerical.readings import Readings, Strand, are_paired, differ, greatest
from ppl._src.errors import Cause, Refusal

MAX_DIMENSIONS = 3  # of a block

Group = tuple[Strand, ...]  # the k-th elements of these strands make one block


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """An array of terms, by its number; or the log integrals of a level's blocks.

    Attributes:
      owners: for each group that is not yet integrated over, the block that each element reads, or -1.
      counts: flags the elements that have not gone into an integral already.
    """

    source: int | Level
    shape: tuple[int, ...]
    owners: Mapping[Group, Any]
    counts: Any = np.True_


@dataclasses.dataclass(frozen=True, eq=False)
class Level:
    """`parts` gives, for each part of the integrand, the block into which each element goes, or -1."""

    strands: Group
    parts: Mapping[Part, Any]

    @property
    def count(self) -> int:
        return len(self.strands[0].elements)

    @property
    def inner(self) -> list[Level]:
        return [part.source for part in self.parts if isinstance(part.source, Level)]

    @property
    def depth(self) -> int:
        """The dimensions of the deepest nest of integrals."""
        return len(self.strands) + max((level.depth for level in self.inner), default=0)


def members(part: Part, blocks: Any) -> Iterator[tuple[int, Any]]:
    """The arrays of terms within a part, each with the entry of `blocks` that its elements go into, or -1."""
    if not isinstance(part.source, Level):
        yield part.source, blocks
        return
    for inner, own in part.source.parts.items():
        xp = module_for(blocks, own)
        yield from members(inner, xp.where(own < 0, -1, xp.broadcast_to(blocks, part.shape)[own]))


def too_entangled(integrand: Integrand, why: str) -> Refusal:
    return Refusal(
        f"quadrature needs the hidden draws to fall into independent or nested blocks, and here {why}",
        *(unknown.location for unknown in integrand.unknowns[:3]),
        remedy="Return or name the counts, or bound them."
        if any(unknown.is_count for unknown in integrand.unknowns)
        else 'Pass integrate="laplace", which takes any number of them.',
        cause=Cause.TOO_LARGE,
    )


def _grouped(integrand: Integrand, readings: Readings, clashes: list[Any]) -> list[Group]:
    groups, count = list[Group](), len(integrand.program.outputs)
    for number in range(len(integrand.unknowns)):
        if (strands := readings.strands(number, MAX_DIMENSIONS, by_cluster=True)) is None:
            raise too_entangled(integrand, f"a block has more than {MAX_DIMENSIONS} dimensions")
        for strand in strands:
            fits = lambda group, new=strand: len(group) < MAX_DIMENSIONS and are_paired(group, new, count)
            group = next(filter(fits, groups), ())
            groups = [*(other for other in groups if other is not group), (*group, strand)]
            pairs = (pair for other in group for pair in list(zip(other.owners, strand.owners))[:count])
            clashes += [*strand.clashes, *(differ(a, b) for a, b in pairs if a is not None and b is not None)]
    # A count goes outermost in its block, where the edges that it moves do no harm.
    is_real = lambda strand: not integrand.unknowns[strand.unknown].is_count
    return [tuple(sorted(group, key=is_real)) for group in groups]


def _integrated(group: Group, parts: Sequence[Part], clashes: list[Any]) -> list[Part] | None:
    """The parts once a group is integrated over; None if one of its blocks meets two of another group."""
    count, found, flags = len(group[0].elements), dict[Group, Any](), []
    # Which traced terms read no block is not known. They are constant factors, so any block may hold them.
    placed = lambda owners: owners.clip(0) if isinstance(owners, jax.Array) else owners
    own = {part: placed(part.owners[group]) for part in parts if group in part.owners}
    for other in dict.fromkeys(other for part in own for other in part.owners if other is not group):
        pairs = [(mine, part.owners[other]) for part, mine in own.items() if other in part.owners]
        found[other], clash = shared(pairs, count)
        if len(other[0].elements) >= max(count, 2) if isinstance(clash, jax.Array) else clash:
            return None
        flags.append(clash)
    clashes += flags
    left = [part for part in parts if part not in own]
    for part, mine in own.items():
        if isinstance(mine, np.ndarray) and (rest := part.counts & (mine < 0)).any():
            kept = ((g, module_for(o).where(rest, o, -1)) for g, o in part.owners.items() if g is not group)
            is_read = lambda owners: isinstance(owners, jax.Array) or (owners >= 0).any()
            left.append(Part(part.source, part.shape, {g: o for g, o in kept if is_read(o)}, rest))
    return [*left, Part(Level(group, own), (count,), found)]


def nested(integrand: Integrand, readings: Readings) -> tuple[list[Part], list[Any]]:
    """The parts that add up to the log density, and flags that are true if traced indices do not nest."""
    clashes: list[Any] = []
    waiting = sorted(_grouped(integrand, readings, clashes)[::-1], key=lambda group: -len(group[0].elements))
    parts = []
    for index, var in enumerate(integrand.program.outputs):
        owners = {group: greatest([strand.owners[index] for strand in group]) for group in waiting}
        parts.append(
            Part(index, var.aval.shape, {group: own for group, own in owners.items() if own is not None})
        )
    while waiting:
        attempts = ((group, _integrated(group, parts, clashes)) for group in waiting)
        group, after = next(((group, after) for group, after in attempts if after), ((), None))
        if after is None:
            raise too_entangled(integrand, "their groups are crossed")
        parts, waiting = after, [other for other in waiting if other is not group]
    return parts, [clash for clash in clashes if isinstance(clash, jax.Array)]
