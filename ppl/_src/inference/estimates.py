"""Estimates with their sampling errors, by the delta method, and tables of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.inference.extra import optional
from ppl._src.ir.data import is_pandas


def normal_quantile(level: Any) -> float:
    if not (isinstance(level, float | np.floating) and 0 < level < 1):
        raise ValueError(f"Expected a level between 0 and 1, such as 0.95, but got {level!r}.")
    return float(optional("scipy.special").ndtri((1 + level) / 2))


def labels_of(tree: Any, default: str) -> list[str]:
    """A label for each number of a pytree, such as "beta[1]". A Series lends its index."""
    labels = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or default
        entries = (
            leaf.index
            if is_pandas(leaf, "Series")
            else (", ".join(map(str, i)) for i in np.ndindex(np.shape(leaf)))
        )
        labels += [f"{name}[{entry}]" if np.ndim(leaf) else name for entry in entries]
    return labels


def flat_floats(tree: Any) -> Any:
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(tree)])


def shaped_like(tree: Any, flat: Any) -> Any:
    """The numbers in the tree's structure. It serves NumPy and JAX arrays alike."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    edges = np.cumsum([0, *map(np.size, leaves)])
    dtype = lambda leaf: jnp.result_type(leaf, 1.0)
    return structure.unflatten(
        flat[a:b].reshape(np.shape(x)).astype(dtype(x)) for a, b, x in zip(edges, edges[1:], leaves)
    )


@dataclasses.dataclass(frozen=True)
class Estimates:
    """A row for each number in `values`.

    Attributes:
      spread: a square root of their covariance.
      loose: their slopes along the directions that have no standard error.
      reach: what those slopes would be if nothing cancelled.
    """

    values: Any
    labels: Sequence[str]
    spread: np.ndarray
    loose: np.ndarray
    reach: np.ndarray

    @classmethod
    def of_position(cls, x: np.ndarray, factor: np.ndarray, loose: np.ndarray) -> Estimates:
        return cls(x, [], factor, loose, np.abs(loose))

    def through(self, values: Any, labels: Sequence[str], slopes: np.ndarray | None) -> Estimates:
        """Those of a function with these slopes; None for the identity."""
        if slopes is None:
            return dataclasses.replace(self, values=values, labels=labels)
        return Estimates(
            values, labels, slopes @ self.spread, slopes @ self.loose, np.abs(slopes) @ self.reach
        )

    def of(self, function: Callable[[Any], Any]) -> Estimates:
        found = function(self.values)
        slopes = jax.jacrev(lambda flat: flat_floats(function(shaped_like(self.values, flat))))(
            flat_floats(self.values)
        )
        return self.through(found, labels_of(found, "value"), np.asarray(slopes, float))

    def joined(self, values: Mapping[str, Any], factor: np.ndarray) -> Estimates:
        """With more named values, independent of these. The factor has their rows in order of name."""
        block = optional("scipy.linalg").block_diag
        labels, both = [*self.labels, *labels_of(values, "")], {**self.values, **values}
        order = list(map({label: row for row, label in enumerate(labels)}.__getitem__, labels_of(both, "")))
        longer = lambda rows: np.pad(rows, [(0, len(factor)), (0, 0)])[order]
        return Estimates(
            both,
            labels_of(both, ""),
            block(self.spread, factor)[order],
            longer(self.loose),
            longer(self.reach),
        )

    @property
    def flat(self) -> np.ndarray:
        return np.concatenate([np.ravel(np.asarray(leaf, float)) for leaf in jax.tree.leaves(self.values)])

    @property
    def is_loose(self) -> np.ndarray:
        return (np.abs(self.loose) > 1e-3 * self.reach).any(1)

    @property
    def errors(self) -> np.ndarray:
        return np.where(self.is_loose, np.nan, np.linalg.norm(self.spread, axis=1))

    def _frame(self, entries: Any, rows: Any, **options: Any) -> Any:
        return optional("pandas").DataFrame(entries, index=np.array(self.labels, object)[rows], **options)

    def covariance(self, rows: Any) -> Any:
        spread = np.where(self.is_loose[rows, None], np.nan, np.pad(self.spread[rows], [(0, 0), (0, 1)]))
        return self._frame(spread @ spread.T, rows, columns=np.array(self.labels, object)[rows])

    def table(self, level: float, rows: Any = slice(None)) -> Any:
        """With Wald's test of zero, and his interval."""
        estimate, error, quantile = self.flat[rows], self.errors[rows], normal_quantile(level)
        with np.errstate(all="ignore"):
            z = estimate / error
        columns = {
            "estimate": estimate,
            "std_error": error,
            "z": z,
            "p_value": 2 * optional("scipy.special").ndtr(-np.abs(z)),
        }
        return self._frame(
            columns | {"lower": estimate - quantile * error, "upper": estimate + quantile * error}, rows
        )
