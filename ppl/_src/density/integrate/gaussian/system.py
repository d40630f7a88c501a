"""The terms of several variables as one sparse matrix, from which dense blocks are cut."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from ppl._src.density.integrate.gaussian.indexing import compact, connected, picked, taken
from ppl._src.density.integrate.gaussian.limits import require_room
from ppl._src.density.integrate.gaussian.terms import Form, Lookup, Term, summed

_FEW = 64  # products for each row, up to which a mask places weights faster than a scatter


class NormalLaw(NamedTuple):
    """A law for the observed rows, less their offsets, once they are laid out as in `table`.

    The table's first axis runs over independent events. Where it holds -1, `log_density(x, *parameters)` is
    handed a zero, and must score it as a standard normal of its own.
    """

    name: str
    table: np.ndarray
    log_density: Callable[..., Any]
    parameters: tuple[Any, ...]


class Groups(NamedTuple):
    """The connected part that each row and each column belongs to; -1 if that part has no observed row."""

    rows: np.ndarray
    columns: np.ndarray
    count: int  # type: ignore[assignment]


class System:
    """Rows are the variables' elements, of which the first are `observed`. Columns are the sources'."""

    def __init__(
        self, forms: Sequence[tuple[Var, Form]], observed: int, sources: Sequence[Var], dtype: Any
    ) -> None:
        self.forms, self.observed, self.dtype = forms, observed, dtype
        *self.row_starts, self.size = itertools.accumulate((var.aval.size for var, _ in forms), initial=0)
        *starts, self.width = itertools.accumulate((var.aval.size for var in sources), initial=0)
        self.starts = dict(zip(sources, starts))
        placed = (
            term.moved(functools.partial(self._among_all_rows, var, start))
            for (var, form), start in zip(forms, self.row_starts)
            for term in form.terms
        )
        self.terms = [self._trimmed(term) for term in summed(placed)]

    def _among_all_rows(self, var: Var, start: int, rows: np.ndarray) -> np.ndarray:
        full = np.full(self.size, -1)
        full[start : start + var.aval.size] = np.broadcast_to(rows, var.aval.shape).ravel()
        return full

    def _trimmed(self, term: Term) -> Term:
        """The term with an entry for every row, and only those rows of its index that are read."""
        index_of, weights_of = (np.broadcast_to(of, self.size) for of in (term.index_of, term.weights_of))
        is_read = (np.bincount(index_of + 1, minlength=len(term.index) + 1)[1:] > 0) & (term.index >= 0).any(
            1
        )
        index_of = picked(np.where(is_read, np.cumsum(is_read) - 1, -1), index_of)
        return dataclasses.replace(term, index=term.index[is_read], index_of=index_of, weights_of=weights_of)

    @property
    def has_lookups(self) -> bool:
        return any(isinstance(term.source, Lookup) for term in self.terms)

    def span(self, source: Var) -> slice:
        return slice(self.starts[source], self.starts[source] + source.aval.size)

    def columns(self, term: Term) -> Any:
        """The term's index in column numbers. It is traced if the source is a lookup."""
        source, index = term.source, term.index
        while isinstance(source, Lookup):
            width = source.table.shape[1]
            entry = taken(source.selector, index // width) * width + index % width
            source, index = source.source, picked(source.table.ravel(), jnp.where(index < 0, -1, entry))
        return index + (index >= 0) * self.starts[source]

    def readings(self, terms: Sequence[Term]) -> np.ndarray:
        """How often each column is read; a lookup counts as reading all of its source many times."""
        counts = np.zeros(self.width + 1)
        for term in terms:
            if isinstance(term.source, Lookup):
                counts[1:][self.span(term.root)] = np.inf
            else:
                rows = np.bincount(term.index_of + 1, minlength=len(term.index) + 1)[1:]
                counts += np.bincount(self.columns(term).ravel() + 1, rows.repeat(term.width), len(counts))
        return counts[1:]

    @functools.cached_property
    def noise(self) -> list[Term]:
        """The terms whose every draw belongs to a single row."""
        is_shared = np.append(self.readings(self.terms) > 1, False)
        static = (term for term in self.terms if not isinstance(term.source, Lookup))
        return [term for term in static if not is_shared[self.columns(term)].any()]

    @property
    def shared(self) -> list[Term]:
        return [term for term in self.terms if term not in self.noise]

    def has_any(self, terms: Sequence[Term]) -> np.ndarray:
        """For each row, whether one of the terms adds to it."""
        return functools.reduce(np.logical_or, (t.index_of >= 0 for t in terms), np.zeros(self.size, bool))

    def groups(self, terms: Sequence[Term], ties: Sequence[tuple[np.ndarray, np.ndarray]] = ()) -> Groups:
        """What the terms connect. `ties` are more pairs of rows and columns that belong together."""
        edges = [(rows, self.size + columns) for rows, columns in ties]
        for term in terms:
            columns, rows = self.columns(term), np.flatnonzero(term.index_of >= 0)
            last = self.size + columns.max(1)
            edges.append((rows, last[term.index_of[rows]]))
            edges.append((self.size + columns[columns >= 0], last.repeat((columns >= 0).sum(1))))
        left, right = (np.concatenate([np.zeros(0, int), *(e[side] for e in edges)]) for side in (0, 1))
        root = connected(self.size + self.width, left, right)
        is_first = root[: self.observed] == np.arange(self.observed)
        group = picked(np.cumsum(is_first) - 1, np.where(root < self.observed, root, -1))
        return Groups(group[: self.size], group[self.size :], int(is_first.sum()))

    def weights(self, term: Term, table: np.ndarray) -> Any:
        return taken(term.weights, compact(picked(term.weights_of, table)))

    def slots(self, term: Term, table: np.ndarray, slots: np.ndarray) -> Any:
        """For the rows in the table, the slot of each column that the term reads."""
        found = picked(slots, picked(self.columns(term), compact(picked(term.index_of, table))))
        return compact(found, spare=1) if isinstance(found, np.ndarray) else found

    def matrix(self, terms: Sequence[Term], table: np.ndarray, slots: np.ndarray, width: int) -> Any:
        """The table's rows, each column in its slot. A leading axis that only repeats has length one."""
        total = jnp.zeros((*(1,) * (table.ndim - 1), table.shape[-1], width), self.dtype)
        for term in terms:
            found = self.slots(term, table, slots)
            if not isinstance(found, np.ndarray) or (found >= 0).any():
                total = total + in_slots(self.weights(term, table), found, width)
        return total

    def variances(self, table: np.ndarray) -> Any:
        """The variance of the noise in each of the table's rows; one where there is no row."""
        squares = (jnp.square(self.weights(term, table)).sum(-1) for term in self.noise)
        return sum(squares, jnp.asarray(compact(table < 0), self.dtype))

    def offsets(self, table: np.ndarray) -> Any:
        """The offset of each of the table's rows; None if all are zero."""
        total = None
        for (var, form), start in zip(self.forms, self.row_starts):
            is_own = (table >= start) & (table < start + var.aval.size)
            if form.offset is not None and is_own.any():
                part = taken(form.offset.astype(self.dtype).ravel(), np.where(is_own, table - start, -1))
                total = part if total is None else total + part
        return total


def in_slots(weights: Any, slots: Any, width: int) -> Any:
    """Rows of this width, to which each weight is added at its slot."""
    *shape, count = np.broadcast_shapes(weights.shape, slots.shape)
    require_room(*shape, max(width, count))
    if isinstance(slots, np.ndarray) and slots.size == count:
        first = int(slots.flat[0])
        if first >= 0 and (slots.ravel() == first + np.arange(count)).all():
            return jnp.pad(weights, [(0, 0)] * len(shape) + [(first, width - first - count)])
    if count * width <= _FEW:
        return jnp.where(slots[..., None] == np.arange(width), weights[..., None], 0).sum(-2)
    weights, slots = (jnp.broadcast_to(a, (*shape, count)).reshape(-1, count) for a in (weights, slots))
    rows = jnp.zeros((math.prod(shape), width), weights.dtype)
    rows = rows.at[jnp.arange(len(rows))[:, None], jnp.where(slots < 0, width, slots)].add(
        weights, mode="drop"
    )
    return rows.reshape(*shape, width)
