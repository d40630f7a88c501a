"""A DataFrame as a model's argument: still pandas' own, but JAX can read it and its columns.

A column is converted when it meets JAX, so one that the model never uses may hold anything.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas

from ppl._src.ir.data import as_numbers

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _numbers(column: pandas.Series) -> Any:
    plain = pandas.Series(column)
    if plain.dtype == "category":  # categories that are numbers would stand for themselves
        plain = plain.cat.rename_categories(str)
    return as_numbers(plain, "a column" if column.name is None else str(column.name))


def numbers_of(column: pandas.Series) -> np.ndarray:
    """The column's values; for categories, their codes."""
    array = _numbers(column)
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"The column {column.name!r} holds {column.dtype}, not numbers. Make text into codes with"
            ' `.astype("category")`, and dates into days since a start.'
        )
    return array


def _operator(name: str, base: type, is_reflected: bool) -> Callable[[Any, Any], Any]:
    function, own = getattr(operator, f"__{name}__"), getattr(base, f"__{'r' * is_reflected}{name}__")

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, jax.Array):
            operands = [jnp.asarray(self), jnp.asarray(other)]
            return function(*operands[:: -1 if is_reflected else 1])
        return own(self, other)

    return method


def _with_operators(kind: Any) -> Any:
    for name in (*_ARITHMETIC, *_COMPARISONS):
        for is_reflected in (False, True)[: 1 + (name in _ARITHMETIC)]:
            setattr(kind, f"__{'r' * is_reflected}{name}__", _operator(name, kind.__base__, is_reflected))
    return kind


def _is_array_index(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else [key]
    return any(part is None or isinstance(part, jax.Array) for part in parts)


@_with_operators
class Column(pandas.Series):
    """A Series that is an array to JAX."""

    _constructor = property(lambda self: Column)

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(numbers_of(self))

    def __getitem__(self, key: Any) -> Any:
        return jnp.asarray(self)[key] if _is_array_index(key) else super().__getitem__(key)

    def reshape(self, *shape: Any) -> jax.Array:
        return jnp.asarray(self).reshape(*shape)


# `jit`, `vmap` and `scan` take a column for its array.
_only: Any = lambda _, arrays: arrays[0]
jax.tree_util.register_pytree_node(Column, lambda column: ([numbers_of(column)], None), _only)


class Codes(np.ndarray):
    """A column of integers or categories. JAX takes nothing but an array for an index, so this is one.

    It answers to the rest of a Series' methods, and compares with a category's name as the Series would.
    """

    source: Any = None

    @property
    def series(self) -> Column:
        return Column(np.asarray(self) if self.source is None else self.source)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(pandas.Series, name):
            raise AttributeError(f"A column has no attribute {name!r}")
        return getattr(self.series, name)

    # pandas divides by one less than the length.
    std = property(lambda self: self.series.std)  # type: ignore[assignment]
    var = property(lambda self: self.series.var)  # type: ignore[assignment]

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        own: Any = self.series if isinstance(dtype, str) else np.asarray(self)
        return own.astype(dtype, *args, **kwargs)

    def _compared(self, other: Any) -> Any:
        has_names = self.source is not None and self.source.dtype == "category"
        is_name = has_names and np.ndim(other) == 0 and not isinstance(other, jax.Array)
        return self.series if is_name and other in self.source.cat.categories else np.asarray(self)

    def __eq__(self, other: Any) -> Any:
        return self._compared(other) == other

    def __ne__(self, other: Any) -> Any:
        return self._compared(other) != other


def _for_jax(result: Any) -> Any:
    if not isinstance(result, pandas.Series):
        return Frame(result) if isinstance(result, pandas.DataFrame) else result
    is_integer = isinstance(result.dtype, np.dtype) and result.dtype.kind in "iu"
    if result.dtype == "category" or result.dtype.kind in "iu":
        if is_integer and not np.array_equal(
            result, result.astype(jax.dtypes.canonicalize_dtype(result.dtype))
        ):
            return Column(result)  # the model may subtract an origin first
        codes = numbers_of(result).view(Codes)
        codes.source = result
        return codes
    return Column(result)


@_with_operators
class Frame(pandas.DataFrame):
    """A DataFrame that is a matrix to JAX, of those columns that hold numbers or categories."""

    def __getattribute__(self, name: str) -> Any:
        """Methods run on a plain DataFrame, since they count on its columns being Series."""
        if name.startswith("_") or not inspect.isfunction(method := getattr(pandas.DataFrame, name, None)):
            return super().__getattribute__(name)
        return lambda *args, **kwargs: _for_jax(method(pandas.DataFrame(self), *args, **kwargs))

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(np.stack([*arrays_of(self).values()], -1))

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, tuple) and any(isinstance(part, slice) for part in key)
        if is_position or _is_array_index(key):
            return jnp.asarray(self)[key]
        return _for_jax(super().__getitem__(key))


def arrays_of(frame: pandas.DataFrame) -> dict[Any, np.ndarray]:
    """The columns that hold numbers or categories."""
    usable = lambda column: column.dtype == "category" or column.infer_objects().dtype.kind in "biuf"
    return {name: numbers_of(column) for name, column in frame.items() if usable(column)}


# A frame passes whole through the `jit` of a function such as `jnp.dot`, which then reads it as a matrix.
jax.tree_util.register_pytree_node(
    Frame, lambda frame: ((), functools.partial(Frame, frame)), lambda make, _: make()
)
