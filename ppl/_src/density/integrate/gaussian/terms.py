"""An affine function of standard normal draws, as a sparse matrix whose pattern is known at trace time.

    x[e] = offset[e] + sum over terms and j of  weights[e, j] * source[index[e, j]]

Elements that share a row of `index` or of `weights` store it once. That is how 10,000 rows are seen to have
the same loadings, or 100,000 steps the same transition.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from ppl._src.density.integrate.gaussian.indexing import compact, numbered, picked, taken


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup:
    """The array `source[table[selector]]`, whose selector is traced. Equal tokens mean equal selectors."""

    source: Var | Lookup
    table: np.ndarray
    selector: Any
    token: Hashable


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """Weighted draws from one source.

    `index_of` and `weights_of` broadcast to the variable's shape, and give each element's rows.

    A weight is zero wherever its index is -1.
    """

    source: Var | Lookup
    index: np.ndarray
    index_of: np.ndarray
    weights: Any
    weights_of: np.ndarray

    @classmethod
    def of(cls, source: Var | Lookup, index: np.ndarray, weights: Any) -> Term:
        """A term from two arrays that broadcast to the variable's shape, with one more axis for the sum."""
        index, width = compact(index, spare=1), index.shape[-1]
        rows = index.reshape(-1, width), numbered(index.shape[:-1])
        return cls(source, *rows, weights.reshape(-1, width), numbered(weights.shape[:-1]))

    @property
    def width(self) -> int:
        return self.index.shape[1]

    @property
    def root(self) -> Var:
        source = self.source
        while isinstance(source, Lookup):
            source = source.source
        return source

    def index_array(self) -> np.ndarray:
        return picked(self.index, self.index_of)

    def weight_array(self) -> Any:
        return taken(self.weights, self.weights_of)

    def with_weights(self, weights: Any) -> Term:
        rows, weights_of = weights.reshape(-1, self.width), numbered(weights.shape[:-1])
        return dataclasses.replace(self, weights=rows, weights_of=weights_of)

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Term:
        return dataclasses.replace(
            self, index_of=compact(move(self.index_of)), weights_of=compact(move(self.weights_of))
        )


class Form(NamedTuple):
    offset: Any  # None for zero
    terms: Sequence[Term]


def summed(terms: Iterable[Term]) -> list[Term]:
    """The sum of these terms, written in fewer terms."""
    by_kind: dict[Any, list[Term]] = {}
    for term in terms:
        if (term.index_of < 0).all():
            continue
        earlier = by_kind.setdefault((term.source, term.width), [])
        for i, other in enumerate(earlier):
            if (both := _joined(other, term)) is not None:
                earlier[i] = both
                break
        else:
            earlier.append(term)
    return [term for kind in by_kind.values() for term in kind]


def _joined(one: Term, other: Term) -> Term | None:
    """One term for two that read the same draws, or that are for different elements."""
    mine = one.index_of >= 0
    if not (mine & (other.index_of >= 0)).any():
        index, index_of = _either(mine, one.index, one.index_of, other.index, other.index_of)
        weights, weights_of = _either(mine, one.weights, one.weights_of, other.weights, other.weights_of)
        return Term(one.source, index, index_of, weights, weights_of)
    if one.index_of.shape == other.index_of.shape and np.array_equal(one.index_array(), other.index_array()):
        return one.with_weights(one.weight_array() + other.weight_array())
    return None


def _either(mine: np.ndarray, rows: Any, row_of: np.ndarray, others: Any, other_of: np.ndarray) -> Any:
    if others is not rows:
        other_of = np.where(other_of < 0, -1, other_of + len(rows))
        rows = (np if isinstance(rows, np.ndarray) else jnp).concatenate([rows, others])
    return rows, compact(np.where(mine, row_of, other_of))
