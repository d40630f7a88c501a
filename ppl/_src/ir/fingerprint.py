"""A value that two traces share only if they compute the same thing, from the same constants."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from ppl._src.ir.compat import is_jaxpr, opened
from ppl._src.ir.markers import Hoisted, Mark
from ppl._src.ir.primitives import CUSTOM_CALLS, body_of, is_key
from ppl._src.ir.source import JAX_FOLDER, definition_of, is_users

# The body of one of JAX's own `jit`s is the same object in every trace.
_of_equations: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def fingerprint(value: Any) -> Any:
    """For a jaxpr, or a parameter of one. What cannot be read, such as a tracer, equals nothing else."""
    if is_jaxpr(value):
        jaxpr, constants = opened(value)
        return _wiring(jaxpr), fingerprint(constants)
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
        return _contents(value)
    if isinstance(value, tuple | list):
        return type(value), *map(fingerprint, value)
    if isinstance(value, dict):
        return tuple((name, fingerprint(item)) for name, item in value.items())
    if isinstance(value, Hoisted):
        return _wiring(value.jaxpr), fingerprint(value.constants), value.out_tree
    if isinstance(value, Mark) and value.sources is not None:
        return value.name, fingerprint(value.sources)
    # Newer JAX has one primitive for many operations, and an object that says which and holds its parameters.
    if isinstance(getattr(value, "params", None), dict):
        return type(value), fingerprint(value.params)
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


def _contents(value: Any) -> Hashable:
    if hasattr(value, "dtype") and is_key(value):
        with jax.ensure_compile_time_eval():
            return value.dtype, _contents(jax.random.key_data(value))
    array = np.asarray(value)
    return array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest()


def _wiring(jaxpr: Any) -> Hashable:
    if jaxpr in _of_equations:
        return _of_equations[jaxpr]
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    made = (var for equation in jaxpr.eqns for var in equation.outvars)
    numbers = {var: number for number, var in enumerate([*inputs, *made])}
    names = lambda atoms: tuple(
        (atom.aval, _contents(atom.val)) if isinstance(atom, Literal) else numbers[atom] for atom in atoms
    )
    steps = tuple((_operation(equation), names(equation.invars)) for equation in jaxpr.eqns)
    found = tuple(var.aval for var in inputs), steps, names(jaxpr.outvars)
    if definition_of(jaxpr)[1].startswith(JAX_FOLDER):
        _of_equations[jaxpr] = found
    return found


def _operation(equation: JaxprEqn) -> Hashable:
    """A derivative rule is a fresh closure in every trace. A library's reads nothing but its operands."""
    body = body_of(equation) if equation.primitive.name in CUSTOM_CALLS else None
    params = equation.params if body is None or is_users(body) else body
    return equation.primitive, fingerprint(params), tuple(var.aval for var in equation.outvars)
