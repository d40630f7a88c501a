"""Which hidden elements each term reads.

The elements of each unknown are split into strands, so that no term reads two of one strand: the intercepts
and the slopes of groups, or the odd and the even steps of a series.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.analysis.owners import Marking, module_for
from ppl._src.density.integrate.gaussian.indexing import connected, numbered, places
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import READING, WRITING, indices_of, is_key
from ppl._src.ir.program import Program

MAX_PERIOD = 4  # one more than the lags of a series


@dataclasses.dataclass(frozen=True, eq=False)
class Strand:
    """Some `elements` of an unknown, by their flat indices.

    Attributes:
      owners: for each output, the place among the elements of the one that each term reads, or -1; None if it
        reads none. They broadcast to the output, and are traced if the program's indices are.
      trial: the same for made-up indices, which is known at trace time.
      clashes: true at run time if the real indices make a term read two elements.
    """

    unknown: int
    elements: np.ndarray
    owners: Sequence[Any]
    trial: Sequence[Any]
    clashes: Sequence[Any] = ()


class _Read(NamedTuple):
    owners: list[Any]
    clashes: list[Any]


def _with_made_up_indices(program: Program) -> Program:
    """The program whose traced indices are small random numbers. Those that are one array stay so."""
    rng, varying, graph = np.random.default_rng(0), program.descendants(program.inputs), Graph(program)
    accesses = (step for step in program.equations if step.primitive.name in READING | WRITING)
    indices = {
        v: None for step in accesses for v in indices_of(step) if v not in varying and not graph.is_static(v)
    }
    sources = {var for var in (*indices, *(v for step in graph.ancestry(indices) for v in step.invars))}
    traced = [v for v, x in program.constants.items() if v in sources and isinstance(x, jax.core.Tracer)]
    made_up = {
        v: rng.integers(0, 16, v.aval.shape).astype(v.aval.dtype) for v in traced if not is_key(v.aval)
    }
    graph = Graph(program.given(made_up))
    known = {var: graph.static(var) for var in indices if graph.is_static(var)}
    kept = tuple(
        step for step in program.equations if known.keys().isdisjoint(step.outvars) or len(step.outvars) > 1
    )
    return dataclasses.replace(program, equations=kept).given(known).pruned() if known else program


class Readings:
    """Follows marks through a program that takes the unknowns. Only its first `count` outputs are terms."""

    def __init__(self, program: Program, count: int | None = None) -> None:
        self._program, self._count = program, count
        self._real, made_up = Marking(program), _with_made_up_indices(program)
        self._trial = self._real if made_up is program else Marking(made_up)

    def _read(self, marking: Marking, unknown: int, elements: np.ndarray) -> _Read:
        shape, size = self._program.inputs[unknown].aval.shape, len(elements)

        def reach(numbers: np.ndarray) -> list[Any]:
            marks = np.zeros(math.prod(shape), np.int32)
            marks[elements] = numbers
            return marking(
                [marks.reshape(shape) if i == unknown else None for i in range(len(self._program.inputs))]
            )

        rising = np.arange(1, size + 1)
        lasts = reach(rising)
        firsts = lasts if size == 1 else reach(rising[::-1])
        pairs = [pair for pair in list(zip(lasts, firsts))[: self._count] if pair[0] is not None]
        is_read = lambda last: last is not None and (isinstance(last, jax.Array) or last.any())
        owners = [module_for(last).asarray(last - 1) if is_read(last) else None for last in lasts]
        return _Read(owners, [((last > 0) & (last + first != size + 1)).any() for last, first in pairs])

    def _tried(self, unknown: int, colours: np.ndarray) -> list[Strand] | None:
        """A strand for each colour, with the trial's owners; None if a term reads two of one colour."""
        strands = []
        for colour in np.unique(colours):
            elements = np.flatnonzero(colours.ravel() == colour)
            owners, clashes = self._read(self._trial, unknown, elements)
            if any(clash for clash in clashes if not isinstance(clash, jax.Array)):
                return None
            strands.append(
                Strand(unknown, elements, owners, owners, [c for c in clashes if isinstance(c, jax.Array)])
            )
        return strands

    def _completed(self, strand: Strand) -> Strand:
        if self._trial is self._real:
            return strand
        owners, clashes = self._read(self._real, strand.unknown, strand.elements)
        return dataclasses.replace(strand, owners=owners, clashes=clashes)

    def strands(self, unknown: int, most: int, by_cluster: bool = False) -> list[Strand] | None:
        """The fewest strands, or None if more than `most` are needed.

        `by_cluster` puts the k-th element of each set that terms tie together in the k-th strand.
        """
        shape = self._program.inputs[unknown].aval.shape
        for colours, recurs in _colourings(shape, max(most, MAX_PERIOD) if by_cluster else most):
            if (tried := self._tried(unknown, colours)) is None:
                continue
            found = list(map(self._completed, tried))
            if not all(map(_is_static, found)):
                if recurs:  # made-up indices may have missed it by luck
                    continue
            elif by_cluster and len(found) > 1:
                colours = places(clusters(found, self._count))
                tried = self._tried(unknown, colours) if colours.max() < most else None
                found = list(map(self._completed, tried or ()))
            return found if 0 < len(found) <= most else None
        return None


def _is_static(strand: Strand) -> bool:
    return not any(isinstance(owners, jax.Array) for owners in strand.owners)


def _colourings(shape: Sequence[int], most: int) -> Iterator[tuple[np.ndarray, int]]:
    """Along some axes each index has its own colour, and along one they may recur. Fewest first."""
    options = []
    for periods in itertools.product(*({1, size, *range(2, min(size, MAX_PERIOD + 1))} for size in shape)):
        recurring = sum(1 < period < size for period, size in zip(periods, shape))
        if recurring <= 1 and math.prod(periods) <= most:
            options.append((math.prod(periods), recurring, periods))
    for _, recurring, periods in sorted(options):
        indices = np.ix_(*(np.arange(size) % period for size, period in zip(shape, periods)))
        yield numbered(periods)[indices], recurring


def pairs_read(
    strands: Sequence[Strand], count: int | None = None, trial: bool = True
) -> Iterator[tuple[int, int, Any, Any]]:
    """For each two strands and each array of terms that reads both: their numbers, and their flat owners."""
    for (i, one), (j, other) in itertools.combinations(enumerate(strands), 2):
        for pair in list(zip(*((s.trial if trial else s.owners) for s in (one, other))))[:count]:
            if pair[0] is not None and pair[1] is not None:
                mine, theirs = module_for(*pair).broadcast_arrays(*pair)
                yield i, j, mine.ravel(), theirs.ravel()


def clusters(strands: Sequence[Strand], count: int | None = None) -> np.ndarray:
    """For the elements of one unknown, the least to which a chain of terms ties each."""
    edges = [
        (strands[i].elements[a[(a >= 0) & (b >= 0)]], strands[j].elements[b[(a >= 0) & (b >= 0)]])
        for i, j, a, b in pairs_read(strands, count)
    ]
    left, right = (np.concatenate([np.zeros(0, int), *(edge[side] for edge in edges)]) for side in (0, 1))
    return connected(sum(len(strand.elements) for strand in strands), left, right)


def are_paired(group: Sequence[Strand], new: Strand, count: int | None = None) -> bool:
    """Whether some terms read the strand and one of the group, and each reads the same place in both."""
    pairs = [(a, b) for old in group for _, _, a, b in pairs_read([old, new], count)]
    pairs = [(a, b) for a, b in pairs if module_for(a, b) is np]
    return (
        len(group[0].elements) == len(new.elements)
        and bool(pairs)
        and not any(differ(a, b) for a, b in pairs)
    )


def differ(one: Any, other: Any) -> Any:
    return ((one != other) & (one >= 0) & (other >= 0)).any()


def greatest(owners: Sequence[Any]) -> Any:
    """The owners of terms for strands that are paired; None if they read none."""
    present = [own for own in owners if own is not None]
    return functools.reduce(module_for(*present).maximum, present) if present else None


def fault_of(clashes: Sequence[Any]) -> Any:
    """NaN if any is true, and else zero."""
    return jnp.where(functools.reduce(jnp.logical_or, clashes), jnp.nan, 0) if clashes else 0
