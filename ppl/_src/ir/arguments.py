"""What users pass to derived functions: making arrays of it, checking it, and deriving once a shape."""

from __future__ import annotations

import dataclasses
import decimal
import functools
import numbers
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.ir.snapshot import Snapshot, snapshot

_IMMUTABLE = (int, str, bytes, np.integer, np.bool_, np.dtype, type, types.FunctionType)
_TRACEABLE = (jax.Array, np.ndarray, np.inexact, float, complex)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listed:
    """An array that came as a list of numbers, which may yet turn out to stand for several scalars."""

    array: Any


def _is_number_list(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(item, numbers.Number | np.bool_) or _is_number_list(item) for item in value)


def _is_missing(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType"  # pandas' NA, without importing pandas


def _from_numpy(value: Any) -> Any:
    """Missing values become NaN. What holds anything but numbers comes back as it is."""
    array = np.asarray(value)
    if np.ma.is_masked(value):
        array = np.where(value.mask, np.nan, array)
    if array.dtype == object:  # as pandas' nullable columns give
        items = [np.nan if _is_missing(item) else item for item in array.flat]
        if not all(isinstance(item, numbers.Real | decimal.Decimal | np.bool_) for item in items):
            return value
        array = np.array(items, float).reshape(array.shape)
    if array.dtype.kind in "iu" and (array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) != array).any():
        return array.astype(float)  # JAX would wrap such integers round
    return array.astype(float) if array.dtype == np.longdouble else array


def _as_array(value: Any, wrap_lists: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        try:
            return wrap_lists(_from_numpy(value)) if value else value
        except ValueError:  # ragged: a pytree after all
            return [_as_array(item, wrap_lists) for item in value]
    if isinstance(value, jax.Array) or not hasattr(value, "__array__") or hasattr(value, "columns"):
        return value
    return value if isinstance(value, np.integer | np.bool_) else _from_numpy(value)


def _is_plain(tree: Any) -> bool:
    """A quick test for the usual case, in which there is nothing to convert."""
    if type(tree) in (tuple, dict):
        return all(map(_is_plain, tree.values() if type(tree) is dict else tree))
    return isinstance(tree, float | jax.Array)


def as_arguments(tree: Any) -> Any:
    """Lists of numbers and pandas Series become arrays; everything else stays."""
    if _is_plain(tree):
        return tree
    return jax.tree.map(lambda leaf: _as_array(leaf, lambda array: array), tree, is_leaf=_is_number_list)


def as_data(tree: Any) -> Any:
    """Makes an array of every leaf of a sample or an output."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | float):
            return leaf
        if isinstance(leaf, list):
            return _as_array(leaf, Listed)
        array = _from_numpy(leaf)
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OUSMm":
            raise TypeError(f"Expected numbers, but got {type(leaf).__name__}: {leaf!r:.80}")
        return array

    return tree if _is_plain(tree) else jax.tree.map(convert, tree, is_leaf=_is_number_list)


def unlisted(tree: Any) -> Any:
    is_listed = lambda leaf: isinstance(leaf, Listed)
    return jax.tree.map(lambda leaf: leaf.array if is_listed(leaf) else leaf, tree, is_leaf=is_listed)


def leaves_like(expected: Any, given: Any, what: str) -> list[jax.Array]:
    """The arrays of `given`, which must have the structure and shapes of `expected`."""

    def mismatch() -> TypeError:
        shapes = lambda tree: jax.tree.map(lambda leaf: _Text(f"array{list(np.shape(leaf))}"), unlisted(tree))
        return TypeError(
            f"Expected the {what} to have the structure {shapes(expected)}, but got {shapes(given)}."
        )

    def walk(want: Any, got: Any, path: str) -> list[jax.Array]:
        if isinstance(want, jax.ShapeDtypeStruct):
            got = unlisted(got)
            if isinstance(got, tuple) or not isinstance(got, (*_TRACEABLE, list)):
                raise mismatch()
            if isinstance(got, list) and len({np.shape(item) for item in got}) > 1:
                raise mismatch()
            return [_checked(want, jnp.asarray(got), what + path)]
        if type(want) in (tuple, list) and isinstance(got, tuple | list | Listed):
            got = type(want)(got.array if isinstance(got, Listed) else got)
        structure: Any
        wanted, structure = jax.tree.flatten_with_path(want, is_leaf=lambda node: node is not want)
        try:
            children = structure.flatten_up_to(got)
        except (TypeError, ValueError):
            raise mismatch() from None
        pairs = zip(wanted, children)
        return [leaf for (key, w), g in pairs for leaf in walk(w, g, path + jax.tree_util.keystr(key))]

    return walk(expected, given, "")


class _Text(str):
    __repr__ = str.__str__


def _checked(expected: Any, array: jax.Array, what: str) -> jax.Array:
    if array.shape != expected.shape:
        extra = array.ndim - expected.ndim
        batch = extra > 0 and array.shape[extra:] == expected.shape
        hint = " For a batch of them, map over the leading axes with jax.vmap." if batch else ""
        raise ValueError(f"Expected the {what} to have shape {expected.shape}, but got {array.shape}.{hint}")
    if jnp.iscomplexobj(array) and not jnp.issubdtype(expected.dtype, jnp.complexfloating):
        raise TypeError(f"Expected the {what} to be real, but got {array.dtype}.")
    return array


def _on_leaves(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(structure: Any, fixed: tuple[Any, ...], *traced: Any) -> Any:
        rest = iter(traced)
        leaf = lambda kind, value: value() if kind is types.FunctionType else value
        return function(*structure.unflatten([next(rest) if item is None else leaf(*item) for item in fixed]))

    run.__name__ = function.__name__
    return run


class _Kept:
    """Derivations, and the state of the user's variables that they were made from."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.state: Snapshot | None = None
        this = weakref.proxy(self)

        @functools.wraps(function)
        def deriving(*args: Any) -> Any:
            this.state = None  # the function may itself change what it reads, so look again afterwards
            return function(*args)

        self.compiled = jax.jit(_on_leaves(deriving), static_argnums=(0, 1))


def derived_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` that traces arrays and floats, and takes ints, bools and other objects as they are.

    The user did not ask for `jit`, so it derives again when a variable that the function reads has changed.
    What was derived for a function among the arguments goes when that function does.
    """
    kept_for: dict[tuple[weakref.ref[Any], ...], _Kept] = {}

    def call(*args: Any) -> Any:
        # The rules count on every value being an array.
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            with jax.disable_jit(False):
                return call(*args)
        leaves, structure = jax.tree.flatten(args)
        traced, passed, fixed = [], [], list[Any]()
        for leaf in leaves:
            if isinstance(leaf, _TRACEABLE):
                traced.append(leaf)
                fixed.append(None)
            elif type(leaf) is types.FunctionType:
                passed.append(leaf)
                fixed.append((types.FunctionType, weakref.ref(leaf)))
            else:
                fixed.append((type(leaf), leaf))  # the type tells 1 from True, which compare equal
        if not all(item is None or issubclass(item[0], _IMMUTABLE) for item in fixed):
            # An object may have changed since the last call, so nothing derived from it can be kept.
            return jax.jit(functools.partial(_on_leaves(function), structure, fixed))(*traced)
        key: Any = tuple(weakref.ref(f, lambda _: kept_for.pop(key, None)) for f in passed)
        kept = kept_for.get(key)
        if kept is None or (kept.state is not None and not snapshot([function, *passed]).same_as(kept.state)):
            kept = kept_for[key] = _Kept(function)
        try:
            return kept.compiled(structure, tuple(fixed), *traced)
        finally:
            kept.state = kept.state or snapshot([function, *passed])

    return call
