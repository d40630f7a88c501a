"""Finds equations that a transformation has moved out of the control flow in which they were written."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from ppl._src.ir.source import JAX_FOLDER, frames
from ppl._src.model.nesting import Place

_CONDITIONALS = os.path.join("control_flow", "conditionals.py")


def flattened_branches(equations: Sequence[JaxprEqn]) -> set[JaxprEqn]:
    """The branches of each `cond` that `vmap` turned into a selection.

    JAX inlines every branch, each after a comparison of the index with the branch's number, and then selects
    by the index. A tag in there would report a branch that was not taken.
    """
    found: set[JaxprEqn] = set()
    for position, equation in enumerate(equations):
        if equation.primitive.name == "eq" and equation not in found and _is_made_by_cond(equation):
            rest = equations[position + 1 :]
            found.update(rest[: _extent(equation, rest)])
    return found


def _is_made_by_cond(equation: JaxprEqn) -> bool:
    inside_jax = itertools.takewhile(lambda frame: frame.file.startswith(JAX_FOLDER), frames(equation))
    return any(frame.file.endswith(_CONDITIONALS) for frame in inside_jax)


def _extent(comparison: JaxprEqn, rest: Sequence[JaxprEqn]) -> int:
    """How many of the equations after the first comparison belong to the branches."""
    index = [comparison.invars[0]]
    for count, equation in enumerate(rest):
        if equation.invars and any(equation.invars[0] is var for var in index):
            if equation.primitive.name == "select_n":
                return count
            if equation.primitive.name == "broadcast_in_dim":
                index += equation.outvars
    # With no outputs there is no selection, and the branches last until their caller goes on.
    caller = _traced_function(comparison)
    resumes = (_traced_function(equation) == caller and not _is_made_by_cond(equation) for equation in rest)
    return next((count for count, is_back in enumerate(resumes) if is_back), len(rest))


def _traced_function(equation: JaxprEqn) -> Any:
    """The function in whose trace the equation was made, which is where its stack starts."""
    stack = equation.source_info.traceback
    codes = reversed(stack.raw_frames()[0]) if stack else ()
    return next((code for code in codes if not code.co_filename.startswith(JAX_FOLDER)), None)


def hoisted_from_loops(equations: Sequence[JaxprEqn], place: Place) -> set[JaxprEqn]:
    """What `grad` took out of a `scan` for being the same at every step. A factor there would count once.

    Such equations stand just before their loop, and were traced in another function than it was.
    """
    found: set[JaxprEqn] = set()
    for position, loop in enumerate(equations):
        if loop.primitive.name == "scan" and place.at(loop).is_differentiated:
            while position and _traced_function(equations[position - 1]) != _traced_function(loop):
                position -= 1
                found.add(equations[position])
    return found
