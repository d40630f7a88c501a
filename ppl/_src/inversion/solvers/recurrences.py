"""Runs `step(carry, data) -> (carry, results)` over time, with as little in a loop as possible."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ppl._src.analysis.masks import ALL, NONE
from ppl._src.analysis.reach import reached
from ppl._src.inversion.solvers.parts import Traced
from ppl._src.staging.graph import Graph
from ppl._src.staging.matching import vocabulary

MAX_MEMORY = 32  # steps; a carry that remembers more is followed by a loop
_HEAVY = {
    "dot_general",
    "conv_general_dilated",
    "scan",
    "while",
    "cond",
    "triangular_solve",
    "cholesky",
    "lu",
}


def delayed(values: Any, first: Any, reverse: bool) -> Any:
    """Each step's value of the step before."""
    return jnp.concatenate([values[1:], first[None]] if reverse else [first[None], values[:-1]])


def _memory(step: Traced, num_carry: int) -> int | None:
    """After how many steps the carry is a function of the data alone, as an autoregression's is."""
    program = step.program.computing(jax.tree.leaves(step.results[0]))
    graph, known = Graph(program), [NONE] * num_carry
    for steps in range(MAX_MEMORY + 1):
        if all(mask is ALL for mask in known):
            return steps
        found = reached(program.equations, graph, dict(zip(program.inputs, known)))
        following = [found.get(var, ALL) for var in program.outputs]
        if all((new == old).all() for new, old in zip(following, known)):
            break
        known = following
    return None


def run(step: Traced, start: Any, data: Any, length: int, reverse: bool) -> tuple[Any, Any, str]:
    """The last carry, the stacked results, and the method in words."""
    num_carry = len(jax.tree.leaves(start))
    following = functools.partial(step, step.results[0])
    size = lambda variables: sum(var.aval.size for var in variables)
    recursion = step.program.computing(jax.tree.leaves(step.results[0]))
    # Every step's carry is stored, so it must not dwarf that step's data.
    is_small = size(step.program.inputs[:num_carry]) <= 2 * MAX_MEMORY * max(
        size(step.program.inputs[num_carry:]), 1
    )
    memory = _memory(step, num_carry) if is_small else None
    if memory is not None:
        carries = jax.tree.map(lambda first: jnp.broadcast_to(first, (length, *first.shape)), start)
        for _ in range(memory):
            advanced = jax.vmap(following, axis_size=length)(carries, data)
            carries = jax.tree.map(functools.partial(delayed, reverse=reverse), advanced, start)
        method = "all at once, since the carry follows from the outputs"
    elif is_small and _HEAVY.isdisjoint(vocabulary(recursion.equations)):
        carries = lax.scan(
            lambda carry, sliced: (following(carry, sliced), carry), start, data, length, reverse
        )[1]
        method = "forward in time"
    else:
        return *lax.scan(
            functools.partial(step, step.results), start, data, length, reverse
        ), "forward in time"
    advanced, results = jax.vmap(functools.partial(step, step.results), axis_size=length)(carries, data)
    return jax.tree.map(lambda values: values[0 if reverse else -1], advanced), results, method
