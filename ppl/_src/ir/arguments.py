"""What users pass to derived functions: making arrays of it, and checking its structure."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.ir.data import Ragged, as_numbers, holds_numbers, is_gap, is_pandas, require_same_order

TRACEABLE = (jax.Array, np.ndarray, np.inexact, float, complex)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Listed:
    """An array that came as a list of numbers, which may yet turn out to stand for several scalars."""

    array: Any


def is_traced(leaf: Any) -> bool:
    """A column's codes are not, since they answer to their categories' names."""
    return isinstance(leaf, TRACEABLE) and not hasattr(type(leaf), "series")


def _is_number_list(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(x, numbers.Number | np.bool_) or is_gap(x) or _is_number_list(x) for x in value)


def _as_array(value: Any, name: str | None, wrap_lists: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        try:
            return wrap_lists(as_numbers(value, name)) if value else value
        except Ragged:  # a pytree after all
            return [_as_array(item, name, wrap_lists) for item in value]
    if is_pandas(value, "DataFrame") or (is_pandas(value, "Series") and not holds_numbers(value)):
        from ppl._src.ir.frames import for_jax

        return for_jax(value.rename(name) if value.ndim == 1 and value.name is None else value)
    if isinstance(value, jax.Array) or not hasattr(value, "__array__") or hasattr(value, "columns"):
        return value
    array = as_numbers(value, name)
    return value if isinstance(value, np.integer | np.bool_) and array.dtype == value.dtype else array


def _is_plain(tree: Any) -> bool:
    """A quick test for the usual case, in which there is nothing to convert."""
    if type(tree) in (tuple, dict):
        return all(map(_is_plain, tree.values() if type(tree) is dict else tree))
    return isinstance(tree, float | jax.Array)


def as_arguments(tree: Any, name: str = "an argument") -> Any:
    """Lists and Series of numbers become arrays, and other pandas objects ones that JAX can read."""
    if _is_plain(tree):
        return tree
    convert = lambda path, leaf: _as_array(leaf, name + jax.tree_util.keystr(path), lambda array: array)
    return jax.tree.map_with_path(convert, tree, is_leaf=_is_number_list)


def parameter_names(function: Callable[..., Any], last: int = inspect.Parameter.KEYWORD_ONLY) -> list[str]:
    """Those of the kinds up to the `last`; none if the function has no signature."""
    with contextlib.suppress(TypeError, ValueError):
        return [p.name for p in inspect.signature(function).parameters.values() if p.kind <= last]
    return []


def arguments_of(
    function: Callable[..., Any], skipped: int, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`as_arguments` for a call of the function after `skipped` arguments. Errors use its own names."""
    if _is_plain((args, kwargs)):
        return tuple(args), dict(kwargs)
    names = parameter_names(function, inspect.Parameter.POSITIONAL_OR_KEYWORD)[skipped:]
    names += [f"args[{index}]" for index in range(len(names), len(args))]
    return tuple(map(as_arguments, args, names)), {name: as_arguments(x, name) for name, x in kwargs.items()}


def taking_data(
    derived: Callable[..., Any], sampler: Callable[..., Any], convert: Callable[[Any], Any] | None = None
) -> Callable[..., Any]:
    """`derived(sample, args, kwargs)` as a function of `(sample, *args, **kwargs)`, in any containers."""

    def call(sample: Any, /, *args: Any, **kwargs: Any) -> Any:
        require_same_order((sample, args, kwargs))
        return derived((convert or as_data)(sample), *arguments_of(sampler, 1, args, kwargs))

    return call


def as_data(tree: Any) -> Any:
    """Makes an array of every leaf of a sample or an output."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | float):
            return leaf
        if isinstance(leaf, list):
            return _as_array(leaf, None, Listed)
        array = as_numbers(leaf)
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
            if isinstance(got, tuple) or not isinstance(got, (*TRACEABLE, list)):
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
