"""A hidden array of labels, and the values that one of its elements may take."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.ranges import Interval
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.source import location_of

MAX_STATES = 10_000  # joint values that one term may depend on
MAX_CHAIN_STATES = math.isqrt(MAX_STATES)  # a step's term reads the state before it and after it


@dataclasses.dataclass(frozen=True, eq=False)
class Label:
    """Elements along the `tied` axes do not fall into separate terms, so they count as one larger label."""

    var: Var
    span: Interval
    equation: JaxprEqn  # the draw, or the loop that carries it
    tied: tuple[int, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis in self.tied else size for axis, size in enumerate(self.var.aval.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> int:
        """The number of its values; only a lower bound once that is past the limit."""
        return count_of(self.span) ** min(self.var.aval.size // self.size, 64)

    @property
    def values(self) -> np.ndarray:
        """Its values along a first axis, each as an array that broadcasts to the variable's shape."""
        shape = [size if axis in self.tied else 1 for axis, size in enumerate(self.var.aval.shape)]
        each = itertools.product(range(int(self.span.low), int(self.span.high) + 1), repeat=math.prod(shape))
        return np.array(list(each)).astype(self.var.aval.dtype).reshape(-1, *shape)


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """One carry: before each step, after it (`computed`), and at the start (`first`).

    `computed` is None where `after` is simply the label that the step draws. For a counter, `after` is what
    the step adds, which has few values however far the count goes.
    """

    before: Label
    after: Label
    start: Label
    computed: Var | None
    first: Var
    is_counter: bool = False
    trap: int | None = None  # of a state with two values, the place of one that it never leaves


@dataclasses.dataclass(frozen=True, eq=False)
class MarkovChain:
    states: Sequence[State]
    reverse: bool

    @property
    def labels(self) -> list[Label]:
        return [label for state in self.states for label in (state.before, state.after, state.start)]


def count_of(span: Interval) -> Any:
    return (
        int(span.high - span.low) + 1 if span.is_integer and math.isfinite(span.high - span.low) else math.inf
    )


def too_many_states(labels: Sequence[Label]) -> Refusal:
    return Refusal(
        "hidden labels that cannot be recovered from the sample act together, and have more than the limit"
        f" of {MAX_STATES:,} joint values",
        *(location_of(label.equation) for label in labels[:3]),
        remedy="Let each observation depend on few labels, or on a Markov chain's state in a `scan`.",
        cause=Cause.TOO_LARGE,
    )
