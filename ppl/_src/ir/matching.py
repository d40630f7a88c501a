"""Whether some equations are, operation for operation, a given jaxpr.

The comparison is exact in wiring, shapes, dtypes, constants and plain parameters. It overlooks only
what cannot change a value: weak types, shardings, a promise that an index is in range, and
`shard_map`'s variance marks.
"""

from __future__ import annotations

import enum
import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params
from jax.lax import GatherScatterMode

from ppl._src.ir.compat import is_jaxpr, opened

Atom: TypeAlias = Var | Literal

_COSMETIC_PARAMS = {"weak_type", "name", "inline", "donated_invars", "unroll"}
_BATCHING_RESIDUE = {"broadcast_in_dim", "transpose", "reshape", "squeeze", "convert_element_type", "pvary"}
_fingerprints: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _changes_nothing(equation: JaxprEqn) -> bool:
    if equation.primitive.name == "convert_element_type":
        return equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype
    return equation.primitive.name in ("pvary", "reshard", "sharding_constraint")


def _plain(value: Any) -> Any:
    if is_jaxpr(value):
        return _fingerprint(value)
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    if isinstance(value, numbers.Number | str | np.dtype | np.generic):
        return value if value == value else "nan"
    if isinstance(value, enum.Enum):
        return GatherScatterMode.CLIP if value is GatherScatterMode.PROMISE_IN_BOUNDS else value
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if name not in _COSMETIC_PARAMS}
    # Newer JAX has one primitive for many operations, and an object that says which and holds its parameters.
    if isinstance(getattr(value, "params", None), dict):
        return type(value), _plain(value.params)
    return None


def _type(atom: Atom) -> Any:
    return atom.aval.shape, atom.aval.dtype


def _contents(value: Any) -> bytes | None:
    return None if value is None else np.asarray(value).tobytes()


def _literal(atom: Literal) -> bytes | None:
    return _contents(np.asarray(atom.val, atom.aval.dtype))


def _operation(equation: JaxprEqn) -> Any:
    return equation.primitive, _plain(dict(equation.params)), [_type(var) for var in equation.outvars]


def _fingerprint(closed: Any) -> Any:
    jaxpr, _ = opened(closed)
    if jaxpr not in _fingerprints:
        names: dict[Var, Any] = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        name_of = lambda atom: _literal(atom) if isinstance(atom, Literal) else names[atom]
        steps: list[Any] = []
        for equation in jaxpr.eqns:
            operands = [name_of(atom) for atom in equation.invars]
            if _changes_nothing(equation):
                names.update(zip(equation.outvars, operands))
            else:
                names.update((var, (len(steps), i)) for i, var in enumerate(equation.outvars))
                steps.append((_operation(equation), operands))
        _fingerprints[jaxpr] = steps, [name_of(atom) for atom in jaxpr.outvars]
    return _fingerprints[jaxpr]


def vocabulary(equations: Iterable[JaxprEqn]) -> set[str]:
    """The primitives used at any depth, apart from those that `vmap` adds or removes."""
    names = set()
    for equation in equations:
        names.add(equation.primitive.name)
        for body in jaxprs_in_params(equation.params):
            names |= vocabulary(opened(body)[0].eqns)
    return names - _BATCHING_RESIDUE


def producers(equations: Iterable[JaxprEqn]) -> dict[Var, JaxprEqn]:
    return {var: equation for equation in equations for var in equation.outvars}


def _origin(atom: Atom, made_by: Mapping[Var, JaxprEqn]) -> tuple[Atom, JaxprEqn | None]:
    while (equation := None if isinstance(atom, Literal) else made_by.get(atom)) and _changes_nothing(
        equation
    ):
        atom = equation.invars[0]
    return atom, equation


def match(
    pattern: Any, result: Atom, target: Var, made_by: Mapping[Var, JaxprEqn], constant: Callable[[Var], Any]
) -> list[Atom] | None:
    """The atoms that stand for the pattern's inputs, if `target` is computed as the pattern's `result` is.

    `made_by` holds the equations that may take part; `constant` gives a variable's value, or None.
    """
    jaxpr, consts = opened(pattern)
    expected_by, expected_constants = producers(jaxpr.eqns), dict(zip(jaxpr.constvars, consts))
    inputs = set(jaxpr.invars)
    found: dict[Var, Atom] = {}
    stack: list[tuple[Atom, Atom]] = [(result, target)]

    def value_of(atom: Atom) -> bytes | None:
        return _literal(atom) if isinstance(atom, Literal) else _contents(constant(atom))

    while stack:
        want, got = stack.pop()
        (want, wanted_by), (got, got_by) = _origin(want, expected_by), _origin(got, made_by)
        if _type(want) != _type(got):
            return None
        if isinstance(want, Literal):
            if value_of(got) != _literal(want):
                return None
        elif want in found:
            earlier = found[want]
            if earlier is not got and (value_of(got) is None or value_of(got) != value_of(earlier)):
                return None
        elif want in inputs:
            found[want] = got
        elif wanted_by is None:
            if value_of(got) != _contents(expected_constants[want]):
                return None
        elif got_by is None or not _same_step(wanted_by, want, got_by, got):
            return None
        else:
            found[want] = got
            stack.extend(zip(wanted_by.invars, got_by.invars))
    return [found[var] for var in jaxpr.invars] if inputs <= found.keys() else None


def _same_step(one: JaxprEqn, its_output: Atom, other: JaxprEqn, others_output: Any) -> bool:
    return (
        one.primitive is other.primitive
        and len(one.invars) == len(other.invars)
        and one.outvars.index(its_output) == other.outvars.index(others_output)
        and _operation(one) == _operation(other)
    )
