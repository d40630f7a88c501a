"""Missing values among a model's arguments.

A row whose outcome is missing may lack its covariates too. That is so when the density is the same however
those are filled in, and it is then taken with them filled, since a NaN would still reach its gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl._src.inference.observations import missing
from ppl._src.ir.arguments import arguments_of
from ppl._src.ir.data import Reading, element, reading_gaps, require_same_order, warn_at
from ppl._src.ir.source import location_of_caller
from ppl._src.ir.stage import require_callable

Function = Callable[..., Any]


class Applied:
    """A model with its last arguments given. It is called with the `skipped` ones before those."""

    def __init__(self, model: Function, args: Sequence[Any], skipped: int = 1, side: int = 0) -> None:
        self.__wrapped__, self._args, self._skipped, self._reading = model, args, skipped, Reading(side)

    def __call__(self, *first: Any) -> Any:
        with reading_gaps(self._reading):
            return self.__wrapped__(*first, *arguments_of(self.__wrapped__, self._skipped, self._args, {})[0])

    @functools.cached_property
    def filled(self) -> Applied:
        return Applied(self.__wrapped__, self._args, self._skipped, 1)

    @property
    def filled_low(self) -> Applied:
        return Applied(self.__wrapped__, self._args, self._skipped, -1)

    @property
    def has_gaps(self) -> bool:
        """Whether the calls so far have read an argument with missing elements."""
        return bool(self._reading.gaps)

    @property
    def has_made_up_values(self) -> bool:
        return any(gap.has_no_nan for gap in self._reading.gaps)

    def drops_rows(self, plain: Any, low: Any, high: Any, observed: Mapping[str, np.ndarray]) -> bool:
        """Given log densities at some points, with the gaps as they are and filled in: whether they count.

        Raises:
          ValueError: if they do, unless the model deals with NaN itself.
        """
        usable = np.isfinite(high)
        plain, *filled = (np.asarray(scores)[usable] for scores in (plain, low, high))
        agree = [usable.any() and np.allclose(plain, x, 16 * np.finfo(x.dtype).eps, 0) for x in filled]
        if all(agree):
            return True
        fault = f"{self._first_gap(observed.values())} is missing, and the observed values depend on it."
        remedy = (
            "Drop that row, or fill the value in; or draw it in the model, and pass it among the observed."
        )
        if self.has_made_up_values or (usable.any() and not np.isfinite(plain).any()):
            raise ValueError(f"{fault} {remedy}")
        if any(agree):
            treatment = (
                f"The model takes it for a {'low' if agree[0] else 'high'} value, as a comparison would."
            )
            warn_at(location_of_caller(), f"{fault} {treatment} {remedy}")
        return False

    def _first_gap(self, observed: Iterable[np.ndarray]) -> str:
        """By preference, one in a row that has an outcome."""
        outcomes = [~missing(x).reshape(len(x), -1).all(1) for x in observed if x.ndim and x.size]
        found: list[tuple[Any, ...]] = []
        for name, mask, has_no_nan in self._reading.gaps:
            rows = [own for own in outcomes if own.shape == mask.shape[:1]]
            needed = mask & np.any(rows, 0).reshape(-1, *[1] * (mask.ndim - 1)) if rows else mask
            index = np.argwhere(needed if needed.any() else mask)[0]
            found.append((not needed.any(), not has_no_nan, len(found), element(name, index)))
        return min(found)[-1]


def applied(model: Function, args: Sequence[Any], observed: Any, caller: str, skipped: int = 1) -> Applied:
    require_callable(model, f"infer.{caller}")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        raise TypeError(
            f"An argument of the model is traced. Call ppl.infer.{caller} outside `jit` and `vmap`."
        )
    require_same_order((args, observed))
    return Applied(model, args, skipped)


def blanked(values: Any, others: Any, sampled: int = 0) -> Any:
    """Results, with NaN where they differ from `others` in any of the draws on the first `sampled` axes."""

    def blank(value: Any, other: Any) -> Any:
        xp = np if sampled else jax.numpy
        differs = (~xp.isclose(value, other, 1e-4, 0)).any(tuple(range(sampled)))
        is_kept = not differs.any() if sampled else value.dtype.kind != "f"
        return value if is_kept else xp.where(differs, np.nan, value)

    return jax.tree.map(blank, values, others)
