"""Turning what a function closes over into operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ppl._src.ir.markers import hoist

Function = Callable[..., Any]


class Operands:
    """The arrays that a draw's functions close over. They become its operands.

    Concrete arrays do too: JAX's caches hold on to a law, which therefore holds no array.
    """

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.traces: list[Any] = []
        self._places: dict[int, int] = {}

    def place_of(self, array: Any) -> int:
        if id(array) not in self._places:
            self._places[id(array)] = len(self.arrays)
            self.arrays.append(array)
        return self._places[id(array)]

    def hoisted(self, function: Function, *examples: Any) -> tuple[Function, Any]:
        """`function` as one of `(*arguments, *parameters)`, and its jaxpr."""
        traced, tracers = hoist(function, *examples)
        remaining = iter(tracers)
        places = [self.place_of(next(remaining) if value is None else value) for value in traced.constants]
        bare = dataclasses.replace(traced, constants=[None] * len(places), num_captured=len(places))
        count = len(examples)
        self.traces.append((bare, places))
        return lambda *args: bare(*(args[count + place] for place in places), *args[:count]), bare.jaxpr
