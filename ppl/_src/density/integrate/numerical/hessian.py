"""The Hessian of an integrand, in the sparse form that its terms allow.

A term reads at most one element of each strand. So its second derivative along two whole strands is its entry
for the two elements that it reads, and a few passes give every entry, however many elements there are.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.analysis.owners import module_for
from ppl._src.density.integrate.gaussian.factors import plus_diagonal
from ppl._src.density.integrate.gaussian.indexing import connected, picked, places, table_of, taken
from ppl._src.density.integrate.gaussian.limits import MAX_ENTRIES, MAX_SIDE, fits
from ppl._src.density.integrate.numerical.integrand import Integrand
from ppl._src.density.integrate.numerical.readings import (
    Readings,
    Strand,
    differ,
    fault_of,
    greatest,
    pairs_read,
)
from ppl._src.density.integrate.numerical.sparse import Bordered
from ppl._src.errors import Cause, Refusal

MAX_STRANDS = 8  # of one unknown; past that its rows of the Hessian are dense
_UNROLLED = 3  # pairs of strands
_STEP = 200  # the cost of a chain's step, in operations


class _Layout(NamedTuple):
    """`table` has the numbers of each block's elements, or -1."""

    table: np.ndarray
    is_chain: bool
    border: np.ndarray

    @property
    def cost(self) -> float:
        (count, width), side = self.table.shape, len(self.border)
        cost = (
            count * (width * (width + side) ** 2 * (1 + self.is_chain) + _STEP * self.is_chain) + side**3 / 3
        )
        return cost + (0 if fits(count, width, width + side, side=max(side, width)) else 1e30)


def _added(buffer: Any, spots: Any, entries: Any) -> Any:
    """Spots past the end are dropped. Entries that keep their order and spacing need no scatter."""
    if isinstance(spots, np.ndarray) and (kept := np.flatnonzero(spots < buffer.size)).size:
        first, stop, start = kept[0], kept[-1] + 1, int(spots[kept[0]])
        if (spots[kept] - start == kept - first).all():
            own = (
                entries[first:stop]
                if kept.size == stop - first
                else jnp.where(spots < buffer.size, entries, 0)[first:stop]
            )
            return buffer + jnp.pad(own, (start, buffer.size - start - len(own)))
    return buffer.at[spots].add(entries, mode="drop")


class Pattern:
    """The coordinates are numbered through all the unknowns in turn."""

    def __init__(self, integrand: Integrand) -> None:
        self._shapes = [var.aval.shape for var in integrand.program.outputs]
        sizes, readings = [math.prod(t.shape) for t in integrand.types], Readings(integrand.program)
        *self.starts, self.size = itertools.accumulate(sizes, initial=0)
        found = {number: readings.strands(number, MAX_STRANDS) for number in range(len(sizes))}
        sparse = {number: own for number, own in found.items() if own and len(own) < max(sizes[number], 2)}
        self._strands = [strand for own in sparse.values() for strand in own]
        self.dense = np.setdiff1d(np.arange(self.size), self._elements(self._strands))
        self.layout, self._local = _Layout(np.zeros((0, 1), int), False, np.arange(self.size)), list[Strand]()
        for number in sorted(sparse, key=lambda number: -sizes[number]):
            for layout in self._layouts(local := [*self._local, *sparse[number]]):
                if layout.cost < self.layout.cost:
                    self.layout, self._local = layout, local
        work = max(var.aval.size for var in integrand.program.outputs)
        if self.layout.cost >= 1e30 or len(self.dense) * work > MAX_ENTRIES:
            raise Refusal(
                f"Laplace's method needs a dense Hessian for {len(self.layout.border):,} hidden numbers;"
                f" the limit is {MAX_SIDE} of them, and {MAX_ENTRIES} entries in any array",
                *(unknown.location for unknown in integrand.unknowns[:3]),
                remedy="Return or name the hidden draws, so that inference can sample them.",
                cause=Cause.TOO_LARGE,
            )
        self._place = np.empty(self.size, np.int32)  # in the flat table, or in the border
        self._place[self.layout.table[self.layout.table >= 0]] = np.flatnonzero(self.layout.table >= 0)
        self._place[self.layout.border] = np.arange(len(self.layout.border))
        clashes = [clash for strand in self._strands for clash in strand.clashes]
        self._entries = list(self._entries_of_terms(clashes))
        self.fault = fault_of([clash for clash in clashes if isinstance(clash, jax.Array)])

    def _elements(self, strands: Sequence[Strand]) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(self.starts[s.unknown] + s.elements for s in strands)])

    def _layouts(self, local: Sequence[Strand]) -> list[_Layout]:
        """These strands' elements in blocks that no term ties together, and in a chain if those are wide."""
        from scipy import sparse  # JAX needs SciPy too, but importing this takes a while

        edges, numbers = [np.zeros((2, 0), int)], [self._elements([strand]) for strand in local]
        for i, j, one, other in pairs_read(local, trial=False):
            if module_for(one, other) is np:
                edges.append(np.stack([numbers[i][one], numbers[j][other]])[:, (one >= 0) & (other >= 0)])
                continue
            tried = [pair[2:] for pair in pairs_read([local[i], local[j]])]
            if len(numbers[i]) != len(numbers[j]) or any(module_for(*p) is jnp or differ(*p) for p in tried):
                return []
            edges.append(np.stack([numbers[i], numbers[j]]))
        (left, right), own = np.concatenate(edges, 1), np.sort(self._elements(local))
        left, right, border = *np.searchsorted(own, [left, right]), np.setdiff1d(np.arange(self.size), own)
        block = np.unique(connected(len(own), left, right), return_inverse=True)[1]
        found, (count, widest) = [], (block.max() + 1, np.bincount(block).max())
        if fits(count, widest):
            found.append(_Layout(picked(own, table_of(block, places(block), count)), False, border))
        if widest > MAX_STRANDS:
            graph = sparse.coo_matrix((np.ones(len(left), bool), (left, right)), (len(own),) * 2).tocsr()
            orders = np.arange(len(own)), sparse.csgraph.reverse_cuthill_mckee(graph)
            bands = [
                max(1, np.abs(np.diff(np.argsort(order)[[left, right]], axis=0)).max()) for order in orders
            ]
            order, width = orders[int(np.argmin(bands))], min(bands)
            table = np.pad(own[order], (0, -len(own) % width), constant_values=-1).reshape(-1, width)
            found.append(_Layout(table, True, border))
        return found

    @functools.cached_property
    def _sections(self) -> list[tuple[int, ...]]:
        (count, width), side = self.layout.table.shape, len(self.layout.border)
        return [(1 + self.layout.is_chain, count, width, width), (count, width, side), (side, side)]

    def _spots(self, one: tuple[Any, bool], other: tuple[Any, bool], clashes: list[Any]) -> tuple[int, Any]:
        """The section and the flat spots in it for pairs of places, each of which is local or not."""
        (row, row_is_local), (column, is_local) = sorted([one, other], key=lambda pair: not pair[1])
        xp, (count, width), side = module_for(row, column), self.layout.table.shape, len(self.layout.border)
        is_read, section = (row >= 0) & (column >= 0), 2 - row_is_local - is_local
        if is_local:
            row, column = xp.maximum(row, column), xp.minimum(row, column)
            apart = row // width - column // width
            clashes.append((is_read & (apart > self.layout.is_chain)).any())
            spots = (apart * count * width + row) * width + column % width
        else:
            spots = row * side + column
        return section, xp.where(is_read, spots, math.prod(self._sections[section])).astype(np.int32)

    def _places(self, strand: Strand, index: int) -> tuple[Any, bool]:
        return picked(self._place[self._elements([strand])], strand.owners[index]), strand in self._local

    def _entries_of_terms(self, clashes: list[Any]) -> Any:
        """For each two strands and each array of terms that reads both, where its entries go."""
        for pair in itertools.combinations_with_replacement(self._strands, 2):
            for index, shape in enumerate(self._shapes):
                if all(strand.owners[index] is not None for strand in pair):
                    one, other = (self._places(strand, index) for strand in pair)
                    section, spots = self._spots(one, other, clashes)
                    yield pair, index, section, module_for(spots).broadcast_to(spots, shape).ravel()

    def curvature(self, terms: Callable[[Any], Sequence[Any]], x: Any) -> Bordered:
        """Minus the Hessian of the sum of the terms. Half of it is filled in, and then mirrored."""
        halves = [jnp.zeros(math.prod(shape), x.dtype) for shape in self._sections]
        if pairs := list(dict.fromkeys(pair for pair, *_ in self._entries)):
            along = np.zeros((2, len(pairs), self.size), bool)
            for (number, pair), side in itertools.product(enumerate(pairs), (0, 1)):
                along[side, number, self._elements([pair[side]])] = True
            second = lambda v, w: jax.jvp(lambda x: jax.jvp(terms, [x], [v])[1], [x], [w])[1]
            if len(pairs) <= _UNROLLED:  # XLA then keeps fewer arrays
                found = list(zip(*(second(*jnp.asarray(two, x.dtype)) for two in along.swapaxes(0, 1))))
            else:
                found = jax.vmap(second)(*jnp.asarray(along, x.dtype))
        for pair, index, section, spots in self._entries:
            entries = found[index][pairs.index(pair)].ravel().astype(x.dtype) / (1 + (pair[0] is pair[1]))
            halves[section] = _added(halves[section], spots, -entries)
        local, cross, corner = (half.reshape(shape) for half, shape in zip(halves, self._sections))
        if len(self.dense):
            slopes = jax.linearize(jax.grad(lambda x: sum(term.sum() for term in terms(x))), x)[1]
            columns = -jax.vmap(lambda i: slopes(jnp.zeros_like(x).at[i].set(1)), out_axes=1)(self.dense)
            weights = np.where(np.isin(self.layout.border, self.dense), 0.5, 1)[:, None].astype(x.dtype)
            rows, border = self.split(columns)
            cross = cross.at[..., self._place[self.dense]].set(rows)
            corner = corner.at[:, self._place[self.dense]].add(border * weights)
        padding = (self.layout.table < 0)[..., None] & np.eye(local.shape[-1], dtype=bool)
        blocks = local[0] + local[0].mT + (padding if padding.any() else 0)
        return Bordered(blocks, local[1] if self.layout.is_chain else None, cross, corner + corner.T)

    def blank(self, dtype: Any) -> Bordered:
        """The identity, which is its own factor."""
        local, cross, corner = (jnp.zeros(shape, dtype) for shape in self._sections)
        links = local[1] if self.layout.is_chain else None
        return Bordered(plus_diagonal(local[0], 1), links, cross, plus_diagonal(corner, 1))

    def split(self, x: Any) -> tuple[Any, Any]:
        empty = lambda numbers: jnp.zeros(numbers.shape + x.shape[1:], x.dtype)
        return tuple(taken(x, n) if n.size else empty(n) for n in (self.layout.table, self.layout.border))  # type: ignore[return-value]

    def joined(self, local: Any, border: Any) -> Any:
        in_border = np.isin(np.arange(self.size), self.layout.border)
        return taken(jnp.concatenate([local.ravel(), border]), self._place + in_border * local.size)

    @property
    def is_separable(self) -> bool:
        return not self.layout.is_chain and not len(self.layout.border)

    def blocks_of(self, index: int) -> Any:
        """For separable blocks, the one that each of some terms reads, or -1. None if they read none."""
        own = (self._places(strand, index)[0] for strand in self._strands if strand.owners[index] is not None)
        return greatest([place // self.layout.table.shape[1] for place in own])
