"""The keys of a loop that may never end. Enough steps are checked to show that no later one repeats a key.

A key that is split at each step has a longer path every time. A count that is folded into a key must move in
a straight line, and is followed until it has passed every other index that the program uses.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.lifting.loops import emit_keys
from ppl._src.density.model import Model
from ppl._src.density.stopping.view import Stopping
from ppl._src.errors import Refusal
from ppl._src.ir.flatten import Builder
from ppl._src.ir.loops import Loop
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import REARRANGING, is_key
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of

_FEWEST_STEPS = 8
_MOST_KEYS = 2**23  # over all steps and lanes
_LINEAR = {"add", "sub", "mul", "neg", "copy", "convert_element_type", *REARRANGING}


def _refusal(loop: Stopping, reason: str) -> Refusal:
    remedy = "Carry a key, and split it at each step with `jax.random.split`."
    return Refusal(f"a key inside `while_loop` {reason}", location_of(loop.equation), remedy=remedy)


def _extent(model: Model, variables: Sequence[Var]) -> int:
    """The sum of the sizes of the whole numbers among them that are known at trace time."""
    known = (var for var in set(variables) if model.graph.is_static(var) and not is_key(var.aval))
    return sum(int(np.abs(model.graph.static(v)).max(initial=0)) for v in known if v.aval.dtype.kind in "iu")


def _steps_to_check(
    loop: Stopping, lifted: Model, behind: Sequence[JaxprEqn], counters: Sequence[Var]
) -> int:
    counted = lifted.downstream(counters, lambda step: not is_key(step.outvars[0].aval))
    steps = [e for e in behind if not counted.keys().isdisjoint(e.invars)]
    if not steps or loop.bound is not None:
        return max(loop.bound or 0, _FEWEST_STEPS) if steps else _FEWEST_STEPS
    is_linear = lambda e: e.primitive.name in _LINEAR and e.outvars[0].aval.dtype.itemsize >= 4
    if not all(e.primitive.name == "random_fold_in" or is_linear(e) for e in steps):
        raise _refusal(loop, "is folded with a number that may recur")
    model, own = loop.model, {var for var in loop.consts if is_key(var.aval)}
    outside = [e for e in model.equations if model.takes_keys(e)]
    folds = (e for e in outside if e.primitive.name == "random_fold_in" and e.invars[0] in own)
    if not all(model.graph.is_static(e.invars[1]) for e in folds):
        raise _refusal(loop, "is also folded, outside it, with a number that is not known at trace time")
    sharing = [e for e in outside if not own.isdisjoint(e.invars)]
    sizes = (e.params.get("length") or math.prod(e.params.get("shape", ())) for e in sharing)
    operands = [var for e in sharing for var in e.invars]
    inside = _extent(lifted, [var for e in steps for var in e.invars])
    return _FEWEST_STEPS + 2 * (inside + _extent(model, operands) + sum(sizes))


def first_keys(loop: Stopping, builder: Builder, lifted: Model) -> list[Var]:
    """The keys of the first steps' draws, to be checked like any others. It defines the last keys."""
    circuit, count, equation = lifted.circuit, len(loop.firsts), loop.equation
    keys = [e.invars[0] for e in circuit.equations if e.primitive is draw_p and e.invars[0] in lifted.varying]
    body = Program(circuit.inputs, circuit.equations, circuit.outputs[:count], circuit.constants)
    of_length = lambda n: Loop(
        body, len(loop.consts), count, n, False, equation.invars, equation.outvars, loop.where
    )
    steps, results = of_length(1), {var for var in loop.model.used(equation) if is_key(var.aval)}
    needed = steps.needs([*keys, *(state for state, var in steps.finals.items() if var in results)])
    states = [var for var in needed if var in steps.successors]
    behind = lifted.graph.ancestry([*keys, *map(steps.successors.__getitem__, states)])
    if not keys or any(step.primitive is draw_p for step in behind):
        raise _refusal(loop, "depends on an earlier draw, or goes to no known sampler")
    length = _steps_to_check(loop, lifted, behind, [var for var in states if not is_key(var.aval)])
    if length > _FEWEST_STEPS and length * sum(key.aval.size for key in keys) > _MOST_KEYS:
        raise _refusal(loop, f"is folded with a count, and more than {_MOST_KEYS:,} keys would need checking")
    return emit_keys(builder, of_length(length), keys, results, needed)
