"""Jacobians by autodiff, of what a function computes rather than of what its derivative rules claim."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.flatten_util import ravel_pytree

from ppl._src.errors import Refusal
from ppl._src.inversion.rules.formula import log_abs
from ppl._src.ir.compat import is_jaxpr, opened
from ppl._src.ir.flatten import flatten
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import CUSTOM_CALLS, ELEMENTWISE, IDENTITIES, body_of
from ppl._src.ir.program import Program, trace
from ppl._src.ir.source import JAX_FOLDER, frames, is_users, is_users_file, location_of

MAX_DENSE_SIZE = 2048  # elements; the Jacobian has the square of this many


def bare_program(function: Callable[..., Any], *examples: Any) -> Program:
    """The function without `stop_gradient` or custom rules: `x + stop_gradient(x**3)` has slope 4 at 1."""
    program = flatten(trace(function, *examples)[0], open_custom_calls=True).pruned()
    for equation in program.equations:
        if hidden := next(_misleading(_bodies(equation)), None):
            inner, outer = hidden.primitive.name, equation.primitive.name
            reason = f"`{inner}` inside `{outer}` hides the Jacobian from autodiff"
            raise Refusal(reason, location_of(hidden), remedy="Supply the log-Jacobian yourself.")
    copied = lambda e: (
        e.replace(primitive=lax.copy_p, params={}) if e.primitive.name == "stop_gradient" else e
    )
    return dataclasses.replace(program, equations=tuple(map(copied, program.equations)))


def _bodies(equation: JaxprEqn) -> list[JaxprEqn]:
    values = [
        item
        for value in equation.params.values()
        for item in (value if isinstance(value, tuple) else [value])
    ]
    return [inner for body in filter(is_jaxpr, values) for inner in opened(body)[0].eqns]


def _misleading(equations: Iterable[JaxprEqn]) -> Any:
    for equation in equations:
        name = equation.primitive.name
        if name == "stop_gradient" or (name in CUSTOM_CALLS and is_users(body_of(equation))):
            yield equation
        elif name not in CUSTOM_CALLS:
            yield from _misleading(_bodies(equation))


def _require_plain(equations: Iterable[JaxprEqn]) -> None:
    """Refuses the user's own rules and `stop_gradient`s. A library's are trusted."""
    for equation in equations:
        caller = next((frame.file for frame in frames(equation) if not frame.file.startswith(JAX_FOLDER)), "")
        if equation in [next(_misleading([equation]), None)] and is_users_file(caller):
            reason = f"`{equation.primitive.name}` hides the Jacobian from autodiff"
            raise Refusal(reason, location_of(equation), remedy="Supply the log-Jacobian yourself.")


def is_elementwise(program: Program) -> bool:
    """Whether element i of the one output depends on element i of the one input, and on no other."""
    if len(program.inputs) != 1 or [var.aval.shape for var in program.outputs] != [
        program.inputs[0].aval.shape
    ]:
        return False
    varying = program.descendants(program.inputs)
    steps = [equation for equation in program.equations if equation.outvars[0] in varying]
    return all(step.primitive.name in ELEMENTWISE or step.primitive.name in IDENTITIES for step in steps)


def log_abs_determinant(function: Callable[[Any], Any], x: Any) -> jax.Array:
    """Of the function's Jacobian at x: a term for each element if it is elementwise, or else the total."""
    program = bare_program(function, x)
    leaves = jax.tree.leaves(x)
    if is_elementwise(program):
        return log_abs(jax.jvp(program, leaves, [jnp.ones_like(leaves[0])])[1][0])
    return jnp.linalg.slogdet(dense(function, x).matrix(ravel_pytree(leaves)[0]))[1]


class Dense(NamedTuple):
    """A square map on one flat vector, with its Jacobian. Some have derivatives in reverse mode alone."""

    function: Callable[[Any], Any]
    is_reverse_only: bool

    def matrix(self, flat: Any) -> Any:
        return (jax.jacrev if self.is_reverse_only else jax.jacfwd)(self.function)(flat)


def dense(function: Callable[[Any], Any], x: Any) -> Dense:
    program, (leaves, structure) = bare_program(function, x), jax.tree.flatten(x)
    flat, unravel = ravel_pytree(leaves)
    if flat.size > MAX_DENSE_SIZE or flat.size != sum(var.aval.size for var in program.outputs):
        reason = (
            f"a dense Jacobian must be square with at most {MAX_DENSE_SIZE} inputs, and this has {flat.size}"
        )
        raise Refusal(reason, remedy="Supply the log-Jacobian yourself, or `vmap` the function over a batch.")
    if "custom_vjp_call" not in vocabulary(program.equations):
        return Dense(lambda v: ravel_pytree(program(*unravel(v)))[0], False)
    # A library's solver, whose loop has no derivative but its own.
    _require_plain(flatten(trace(function, x)[0]).pruned().equations)
    return Dense(lambda v: ravel_pytree(function(jax.tree.unflatten(structure, unravel(v))))[0], True)
