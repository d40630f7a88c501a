"""A DataFrame as a model's argument: still pandas' own, but JAX can read it and its columns.

Whatever does not involve a JAX array is left to pandas, and the result is wrapped again. A column is
converted when it meets JAX, so one that the model never uses may hold anything.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas

from ppl._src.ir.data import Integers, as_numbers, is_exact_as_float

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ACCESSORS = ("cat", "dt", "str", "loc", "iloc")


def _numbers(column: pandas.Series, may_index: bool = False) -> Any:
    plain = pandas.Series(column)
    if plain.dtype == "category":  # categories that are numbers would stand for themselves
        plain = plain.cat.rename_categories(str)
    return as_numbers(plain, "a column" if column.name is None else str(column.name), may_index)


def numbers_of(column: pandas.Series) -> np.ndarray:
    """The column's values; for categories, their codes."""
    array = _numbers(column)
    if not isinstance(array, np.ndarray):
        raise TypeError(
            f"The column {column.name!r} holds {column.dtype}, not numbers. Make text into codes with"
            ' `.astype("category")`, and dates into days since a start.'
        )
    return array


def for_jax(result: Any) -> Any:
    """What pandas returned, as something that JAX can read too."""
    if isinstance(result, pandas.DataFrame):
        return Frame(result)
    if isinstance(result, pandas.api.typing.DataFrameGroupBy | pandas.api.typing.SeriesGroupBy):
        return _Accessor(result)
    if not isinstance(result, pandas.Series):
        return result
    # Large integers wait to be converted, since the model may subtract an origin first.
    is_integer = result.dtype.kind in "iu" and is_exact_as_float(result.dropna())
    if is_integer or result.dtype in ("category", bool):
        codes = _numbers(result, may_index=True).view(Codes)
        codes.source = pandas.Series(result)
        return codes
    return Column(result)


def _plain(value: Any) -> Any:
    if isinstance(value, Codes):
        return value.series
    return value._pandas(value) if isinstance(value, _Readable) else value


def _from_pandas(owner: Any, name: str) -> Any:
    """An attribute of a plain pandas object. Its methods count on columns being Series."""
    found = getattr(owner, name)
    if name in _ACCESSORS or not inspect.ismethod(found):
        return _Accessor(found) if name in _ACCESSORS else for_jax(found)
    if name == "map" and getattr(owner, "dtype", None) == "category":  # or its values would be read as codes
        found = owner.astype(object).map
    return lambda *args, **kwargs: for_jax(
        found(*map(_plain, args), **{key: _plain(x) for key, x in kwargs.items()})
    )


class _Accessor:
    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return _from_pandas(self._own, name)

    def __getitem__(self, key: Any) -> Any:
        return for_jax(self._own[tuple(map(_plain, key)) if isinstance(key, tuple) else _plain(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._own[key] = value

    def __iter__(self) -> Iterator[Any]:
        return ((label, for_jax(group)) for label, group in self._own)


def _is_text(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "OUS"


def _operand(value: Any, other: Any, compares: bool) -> Any:
    """A categorical is its codes, unless it is compared with what may be one of its categories."""
    series = _plain(value)
    if not isinstance(value, Codes) or series.dtype != "category":
        return series
    if compares and (_is_text(_plain(other)) or not _is_text(series.cat.categories)):
        return series
    return pandas.Series(np.asarray(value), series.index, name=series.name)


def _is_negative(codes: Codes) -> np.ndarray:
    """JAX asks this of every index, and must be told about the codes."""
    categories = getattr(codes.series.dtype, "categories", None)
    if (
        categories is not None
        and not _is_text(categories)
        and codes.series.cat.ordered
        and categories.min() < 0
    ):
        raise TypeError(
            f"The column {codes.series.name!r} has negative categories, so it may mean those or their codes."
            " Write `.astype(float)` or `.cat.codes`."
        )
    return np.asarray(codes) < 0


def _operator(name: str, is_reflected: bool) -> Callable[[Any, Any], Any]:
    function, compares = getattr(operator, f"__{name}__"), name in _COMPARISONS

    def method(self: Any, other: Any) -> Any:
        pair = (other, self) if is_reflected else (self, other)
        if isinstance(other, jax.Array):
            return function(*map(jnp.asarray, pair))
        if isinstance(self, Codes) and name == "lt" and type(other) is int and other == 0:
            return _is_negative(self)
        if (isinstance(self, Codes) and self.ndim != 1) or (
            isinstance(other, np.ndarray) and other.ndim > self.ndim
        ):
            return function(*map(np.asarray, pair))
        operands = [_operand(a, b, compares) for a, b in (pair, pair[::-1])]
        result = function(*operands)
        if compares and isinstance(result, pandas.Series):  # pandas answers False for a missing value
            gaps = functools.reduce(operator.or_, map(pandas.isna, operands))
            result = result.astype("boolean").mask(gaps) if gaps.any() else result
        return for_jax(result)

    return method


def _with_operators(kind: Any) -> Any:
    for name in (*_ARITHMETIC, *_COMPARISONS):
        for is_reflected in (False, True)[: 1 + (name in _ARITHMETIC)]:
            setattr(kind, f"__{'r' * is_reflected}{name}__", _operator(name, is_reflected))
    return kind


def _is_array_index(key: Any) -> bool:
    parts = key if isinstance(key, tuple) else [key]
    return any(part is None or isinstance(part, jax.Array) for part in parts)


class _Readable:
    """What a wrapped Series and a wrapped DataFrame have in common."""

    _pandas: Any

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dot", "to_numpy"):
            return super().__getattribute__(name)
        if name in _ACCESSORS or inspect.isfunction(getattr(self._pandas, name, None)):
            return _from_pandas(_plain(self), name)
        return super().__getattribute__(name)

    def _numbers(self) -> np.ndarray:
        raise NotImplementedError

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(self._numbers())

    def to_numpy(self, dtype: Any = None, **options: Any) -> Any:
        """Numbers are read as JAX would read them, gaps and all."""
        plain = _plain(self)
        if options or not all(_is_readable(column) for _, column in pandas.DataFrame(plain).items()):
            return plain.to_numpy(dtype, **options)
        return np.asarray(self._numbers(), dtype)

    values = property(to_numpy)

    def dot(self, other: Any) -> Any:
        return operator.matmul(self, other)


@_with_operators
class Column(_Readable, pandas.Series):
    """A Series that is an array to JAX."""

    _pandas = pandas.Series
    _constructor = property(lambda self: Column)

    def _numbers(self) -> np.ndarray:
        return numbers_of(self)

    def __getitem__(self, key: Any) -> Any:
        return jnp.asarray(self)[key] if _is_array_index(key) else for_jax(_plain(self)[_plain(key)])

    def reshape(self, *shape: Any) -> jax.Array:
        return jnp.asarray(self).reshape(*shape)


@_with_operators
class Codes(Integers):
    """A column of integers, flags or categories. JAX takes only an array for an index, so this is one."""

    source: Any = None

    @property
    def series(self) -> pandas.Series:
        return pandas.Series(np.asarray(self)) if self.source is None else self.source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(pandas.Series, name):
            raise AttributeError(f"A column has no attribute {name!r}")
        if name == "values":
            return self
        if name == "cat":  # pandas' code for a missing category is -1, which would read the last element
            accessor = _from_pandas(self.series, name)
            accessor.codes = for_jax(_operand(self, 0, False))
            return accessor
        return _from_pandas(self.series, name)

    def to_numpy(self, *args: Any, **kwargs: Any) -> Any:
        return self.astype(*args, **kwargs) if args or kwargs else self

    # NumPy's own would divide by the whole length, or lose the categories.
    std = property(lambda self: self.series.std)  # type: ignore[assignment]
    var = property(lambda self: self.series.var)  # type: ignore[assignment]
    copy = property(lambda self: lambda *_, **__: for_jax(self.series.copy()))  # type: ignore[assignment]

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        """As in pandas; but categories of text become numbers by their codes."""
        own = self.series if dtype in ("category", "str", str, object) else _operand(self, 0, True)
        return for_jax(own.astype(dtype))

    def __getitem__(self, key: Any) -> Any:
        if _is_array_index(key) or isinstance(key, tuple):
            return (jnp if isinstance(key, jax.Array) else np).asarray(self)[key]
        found = self.series[_plain(key)]
        is_code = np.ndim(found) == 0 and self.series.dtype == "category"
        return self.series.cat.categories.get_loc(found) if is_code else for_jax(found)

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __repr__(self) -> str:
        return repr(self.series)

    __str__ = __repr__

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions see the codes, or the categories if text is among their arguments."""
        has_text = any(isinstance(x, str | list | tuple) and _is_text(x) for x in args)
        read = lambda x: np.asarray(x.series if has_text else x) if isinstance(x, Codes) else x
        args, kwargs = jax.tree.map(read, (args, kwargs), is_leaf=lambda x: isinstance(x, _Readable))
        return function(*args, **kwargs)


@_with_operators
class Frame(_Readable, pandas.DataFrame):
    """A DataFrame that is a matrix to JAX, of those columns that hold numbers or categories."""

    _pandas = pandas.DataFrame

    def _numbers(self) -> np.ndarray:
        return np.stack([*arrays_of(_plain(self)).values()], -1)

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, tuple) and any(isinstance(part, slice) for part in key)
        if is_position or _is_array_index(key):
            return jnp.asarray(self)[key]
        return for_jax(_plain(self)[_plain(key)])


def _is_readable(column: pandas.Series) -> bool:
    return column.dtype == "category" or column.infer_objects().dtype.kind in "biuf"


def arrays_of(frame: pandas.DataFrame) -> dict[Any, np.ndarray]:
    """The columns that hold numbers or categories."""
    return {name: numbers_of(column) for name, column in frame.items() if _is_readable(column)}


def _flattened(value: Any) -> tuple[list[Any], Any]:
    """`jit`, `vmap` and `scan` take a column of numbers for its array.

    Anything else passes whole through the `jit` of a function such as `jnp.dot`, which then reads it.
    """
    if isinstance(value, Column) and _is_readable(_plain(value)):
        return [numbers_of(value)], None
    return [], functools.partial(for_jax, _plain(value))


def _unflattened(make: Any, arrays: Any) -> Any:
    return make() if make else arrays[0]


for _kind in (Column, Frame):
    jax.tree_util.register_pytree_node(_kind, _flattened, _unflattened)
