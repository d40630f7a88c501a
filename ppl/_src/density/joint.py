"""A joint density: its hidden labels, and its factors, each with the elements of those that it reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from ppl._src.density.label import Label, MarkovChain

Chosen = dict[Label, Any]  # the number of the value that each element takes


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """`logs` has an axis for each label, and then axes that broadcast to `shape`.

    A label's `owners` number the element of it that each term depends on, or are -1. `plate` is a variable
    that lies in the same plates as the terms.
    """

    logs: Any
    owners: Mapping[Label, Any]
    shape: tuple[int, ...]
    plate: Var

    def on(self, labels: Sequence[Label]) -> Any:
        """`logs`, with an axis for each of these labels, which include its own."""
        own = list(self.owners)
        ordered = jnp.moveaxis(
            self.logs, [own.index(label) for label in labels if label in own], range(len(own))
        )
        return jnp.expand_dims(ordered, [axis for axis, label in enumerate(labels) if label not in own])

    def trimmed(self) -> Factor:
        """The factor without the axes of labels that none of its terms depends on."""
        is_read = lambda owners: not isinstance(owners, np.ndarray) or (owners >= 0).any()
        owners = {label: own for label, own in self.owners.items() if is_read(own)}
        if len(owners) == len(self.owners):
            return self
        logs = self.logs[tuple(slice(None) if label in owners else 0 for label in self.owners)]
        return Factor(logs, owners, self.shape, self.plate)


@dataclasses.dataclass(frozen=True)
class Joint:
    """`clashes` are true at run time if traced indices make a term read several elements of one label."""

    labels: Sequence[Label]
    chains: Sequence[MarkovChain]
    factors: Sequence[Factor]
    clashes: Sequence[Any]


class Plan(NamedTuple):
    """A way to sum some labels out of the factors that read them.

    Attributes:
      owners: for each such factor, the element of the result that each of its terms goes into, or -1.
      result: the sum, as a factor of the other labels.
      sample: draws the labels from a key, given the other labels.
    """

    labels: Sequence[Label]
    owners: Mapping[Factor, Any]
    result: Factor
    sample: Callable[[Any, Chosen], Chosen]
    clashes: Sequence[Any]


class Integrator(Protocol):
    """A method of summing out its own `labels`. It is shown the factors that read them."""

    @property
    def labels(self) -> Sequence[Label]: ...

    def cost(self, factors: Sequence[Factor]) -> tuple[int, ...]:
        """The cheapest integrator that has a plan goes first."""
        ...

    def plan(self, factors: Sequence[Factor]) -> Plan | None:
        """None if other labels must be summed out first."""
        ...
