"""Data as people hold them, made into NumPy arrays that JAX can take without changing their meaning."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import decimal
import numbers
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._src.errors import DataWarning
from ppl._src.ir.source import location_of_caller


class Ragged(ValueError):
    """The items of a list differ in shape."""


class Gap(NamedTuple):
    """The missing elements of an argument. A flag or a category `has_no_nan` to stand for them."""

    name: str
    mask: np.ndarray
    has_no_nan: bool


@dataclasses.dataclass
class Reading:
    """One way to read the gaps in arguments, and those that it has met. Inference compares the ways.

    A gap takes the least value that is present, or the greatest, as `side` is -1 or 1. At 0 it is NaN, or
    else the least.
    """

    side: int
    gaps: list[Gap] = dataclasses.field(default_factory=list)


_reading: contextvars.ContextVar[Reading | None] = contextvars.ContextVar("reading", default=None)


_warned: dict[Any, Any] = {}  # Python's record, by which each warning is shown once


@contextlib.contextmanager
def reading_gaps(reading: Reading) -> Iterator[None]:
    token = _reading.set(reading)
    try:
        yield
    finally:
        _reading.reset(token)


def element(name: str, index: Any) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if len(index) else name


def is_pandas(value: Any, *kinds: str) -> bool:
    """Whether the value is of one of pandas' classes. This does not load pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, kind) for kind in kinds))


def holds_numbers(series: Any) -> bool:
    """Whether a Series' values, or its categories, are numbers."""
    array, is_text = _masked(series)
    return array.dtype.kind in "biufc" and not is_text


def is_gap(value: Any) -> bool:
    """Whether it is NumPy's or pandas' mark for a missing element."""
    return value is np.ma.masked or value is getattr(sys.modules.get("pandas"), "NA", np.ma.masked)


def as_numbers(value: Any, name: str | None = None, may_index: bool = False) -> Any:
    """The value as an array, with NaN where it is missing. What holds anything but numbers stays as it is.

    `name` is that of an argument. Programs compute with those, so they must be exact; a sample has none.
    Integers that `may_index` stay integers in inference, whatever is missing.
    """
    array: Any
    array, is_text = _masked(value)
    if array.dtype.kind not in "biufc" and not jax.dtypes.issubdtype(array.dtype, np.number):
        return value if array.dtype == object or is_pandas(value, "Series") else np.asarray(value)
    mask, array = np.ma.getmaskarray(array), array.data
    reading, has_no_nan = _reading.get(), is_text or array.dtype == bool
    has_no_nan |= may_index and reading is not None
    if name is not None and array.dtype.kind == "f" and reading is not None:
        mask = mask | np.isnan(array)
    if array.dtype.kind in "iu":
        array = _held(array, mask, name)
    if not mask.any():
        if name is not None and reading is not None and array.dtype == np.int64:
            return array.view(Integers)
        return array.astype(float) if array.dtype == np.longdouble else array
    if name is not None and reading is not None:
        reading.gaps.append(Gap(name, mask, has_no_nan))
        if (reading.side or has_no_nan) and not mask.all():
            ends = (False, True) if array.dtype == bool else (array[~mask].min(), array[~mask].max())
            filled = np.where(mask, ends[reading.side > 0], array)
            return filled if has_no_nan or array.dtype.kind == "f" else filled.astype(float)
    if name is not None and has_no_nan:
        raise ValueError(
            f"{element(name, np.argwhere(mask)[0])} is missing, and a flag or a category has no NaN to stand"
            " for that. Drop the row, or fill the value in."
        )
    return np.where(mask, np.nan, array)


def _masked(value: Any) -> tuple[np.ma.MaskedArray, bool]:
    """The value with its missing elements masked, and whether its elements are the codes of categories."""
    if is_pandas(value, "DataFrame"):
        return np.ma.stack([_masked(column)[0] for _, column in value.items()], -1), False
    if is_pandas(value, "Series", "Index", "Categorical") and not isinstance(value.dtype, np.dtype):
        return _of_extension(getattr(value, "array", value))
    if isinstance(value, list) and any(isinstance(x, list | np.ndarray) or _is_labelled(x) for x in value):
        rows = [_masked(item)[0] for item in value]
        if len({row.shape for row in rows}) > 1:
            raise Ragged("its rows differ in length")
        return np.ma.stack(rows), False
    try:
        array = np.ma.asarray(value)
    except ValueError:
        raise Ragged("its rows differ in length") from None
    return (_of_objects(array) if array.dtype == object else array), False


def _of_extension(column: Any) -> tuple[np.ma.MaskedArray, bool]:
    """For pandas' own dtypes. Categories that are numbers stand for themselves."""
    missing = np.asarray(column.isna())
    if column.dtype == "category":
        if column.categories.dtype.kind in "biuf":
            return np.ma.array(np.asarray(column.categories)[column.codes], mask=missing), False
        return np.ma.array(column.codes.astype(np.int32), mask=missing), True
    if column.dtype.kind not in "biuf":
        return np.ma.array(column.to_numpy(object)), False
    dtype = np.dtype(getattr(column.dtype, "numpy_dtype", float))
    return np.ma.array(column.to_numpy(dtype, na_value=dtype.type(0)), mask=missing), False


def _of_objects(array: np.ma.MaskedArray) -> np.ma.MaskedArray:
    import pandas

    missing = np.ma.getmaskarray(array) | pandas.isna(array.data)
    items = array.data[~missing].tolist()
    if not all(isinstance(item, numbers.Real | decimal.Decimal | np.bool_) for item in items):
        return array
    present = np.array(items)
    typed = np.zeros(array.shape, float if present.dtype == object else present.dtype)
    typed[~missing] = present
    return np.ma.array(typed, mask=missing)


def is_exact_as_float(integers: Any) -> bool:
    return not _changed_as_floats(np.asarray(integers)).size and _fits(np.asarray(integers))


def _fits(integers: np.ndarray) -> bool:
    return bool((integers.astype(jax.dtypes.canonicalize_dtype(integers.dtype)) == integers).all())


def _changed_as_floats(integers: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return integers[integers.astype(_working_float()).astype(integers.dtype) != integers]


def _working_float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(float)


def _held(array: np.ndarray, missing: np.ndarray, name: str | None) -> np.ndarray:
    """Integers that JAX would wrap round become floats, as do any beside a NaN, if that keeps them apart."""
    present = array[~missing]
    stays, changed = not missing.any() and _fits(present), _changed_as_floats(present)
    if changed.size and (name is not None or not stays):
        merges = np.unique(present.astype(_working_float())).size < np.unique(present).size
        message = (
            f"The integer {changed[0]} in {name or 'the data'} cannot be held exactly in {_working_float()}."
        )
        remedy = (
            "Subtract an origin, as for times; or convert to floats, if rounding does no harm; or use 64"
            ' bits, by jax.config.update("jax_enable_x64", True).'
        )
        if stays and merges:
            warn_at(location_of_caller(), f"{message} Values will merge if they meet a float. {remedy}")
        elif not stays and (name is not None or merges):
            raise ValueError(f"{message} {remedy}")
        elif not stays:
            warn_at(location_of_caller(), f"{message} It is rounded.")
    return array if stays or missing.any() else array.astype(float)


class Integers(np.ndarray):
    """An argument that a model computes with in NumPy, whose 64-bit results JAX would wrap round."""

    def __array_wrap__(self, result: Any, *_: Any, **__: Any) -> Any:
        result = np.asarray(result)
        if result.dtype.kind == "i" and not _fits(result):
            return result.astype(float)[()]
        return result.view(Integers) if result.dtype.kind == "i" and result.ndim else result[()]


def warn_at(location: Any, message: str) -> None:
    """Issues a `DataWarning` as from that line of the user's code."""
    file, line = (location.file, location.line) if location else ("<unknown>", 0)
    warnings.warn_explicit(message, DataWarning, file, line, registry=_warned)


def require_same_order(tree: Any) -> None:
    """Rows are matched by position. pandas matches them by label, so the two must agree."""
    labelled = [leaf for leaf in jax.tree.leaves(tree, _is_labelled) if _is_labelled(leaf)]
    for position, one in enumerate(labelled):
        for other in labelled[:position]:
            a, b = one.index, other.index
            if len(a) == len(b) and not a.equals(b) and a.isin(b).all() and b.isin(a).all():
                first, second = (
                    f"{type(x).__name__} {getattr(x, 'name', None) or ''}".strip() for x in (other, one)
                )
                raise ValueError(
                    f"Two pandas objects ({first}, and {second}) have the same index labels in different"
                    " orders, and rows are matched by position. Put them in one order with `.sort_index()`"
                    " or `.loc`; or pass `.to_numpy()` if the positions are right."
                )


def _is_labelled(value: Any) -> bool:
    return is_pandas(value, "Series", "DataFrame")
