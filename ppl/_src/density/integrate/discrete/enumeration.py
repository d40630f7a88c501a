"""Sums one label out: adds up the terms of each of its elements, and then sums over that element's values.

That is exact when all the terms of one element depend on the same elements of the other labels. So finer
labels go first, and a label that many observations share is summed once.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.density.integrate.discrete.grouping import at_chosen, gathered, other_owners
from ppl._src.density.joint import Chosen, Factor, Plan
from ppl._src.density.label import Label
from ppl._src.laws.logspace import log_sum


@dataclasses.dataclass(frozen=True)
class Enumeration:
    label: Label

    @property
    def labels(self) -> Sequence[Label]:
        return [self.label]

    def cost(self, factors: Sequence[Factor]) -> tuple[int, ...]:
        others = {other for factor in factors for other in factor.owners if other is not self.label}
        return 0, math.prod(other.count for other in others), -self.label.size

    def plan(self, factors: Sequence[Factor]) -> Plan | None:
        label = self.label
        owners = {factor: factor.owners[label] for factor in factors}
        if (found := other_owners(owners, [label], label.shape)) is None:
            return None
        others, clashes = found
        each = (gathered(f.on([label, *others]), f.shape, mine, label.shape) for f, mine in owners.items())
        logs = functools.reduce(jnp.add, each)

        def sample(key: Any, chosen: Chosen) -> Chosen:
            own = jnp.broadcast_to(at_chosen(logs, 1, others, chosen), (label.count, *label.shape))
            return {label: jax.random.categorical(key, own, 0)}

        result = Factor(log_sum(logs), others, label.shape, label.equation.invars[0])
        return Plan([label], owners, result, sample, clashes)
