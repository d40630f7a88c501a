"""The user's data: checking it against the model's names and shapes, and finding what is missing."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from ppl._src.inference.naming import OUTPUT, flat_names
from ppl._src.ir.arguments import as_data, unlisted
from ppl._src.ir.data import as_numbers
from ppl._src.model.names import unknown_name


def require_name(name: str, names: Collection[str]) -> None:
    if name not in names:
        error = unknown_name(name, [(known,) for known in names], "variable")
        raise ValueError(f"{error} A model names a value by `ppl.site`, or by returning it in a dictionary.")


def _array(name: str, value: Any, what: str) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"The {what} value of {name!r} is traced. Call ppl.infer outside `jit` and `vmap`.")
    try:
        array = as_numbers(list(value) if isinstance(value, tuple) else value)
        return np.asarray(unlisted(as_data(np.asarray(array, object) if isinstance(array, list) else array)))
    except (TypeError, ValueError) as error:
        raise TypeError(f"For the {what} value of {name!r}: {error}") from None


def named_arrays(values: Any, names: Collection[str], what: str) -> dict[str, np.ndarray]:
    """NumPy arrays by flat name. Masked and missing entries become NaN."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        if any(name.split(".")[0] == OUTPUT for name in names):
            values = {OUTPUT: values}
        elif hasattr(values, "columns"):
            values = {column: values[column] for column in values.columns}
        else:
            raise TypeError(
                f"Expected the {what} values as a dictionary with keys among {list(names)}, "
                f"but got {type(values).__name__}."
            )
    arrays = {}
    for key, value in values.items():
        if (name := str(key).replace("/", ".")) in names or not isinstance(value, Mapping | tuple):
            leaves = {name: value}
        else:
            leaves = flat_names(value, [name], lambda node: node is None or isinstance(node, list))
        for name, leaf in leaves.items():
            require_name(name, names)
            arrays[name] = _array(name, leaf, what)
    return arrays


def require_shape(name: str, value: np.ndarray, shape: tuple[int, ...], what: str = "observed") -> None:
    if value.shape != shape:
        raise ValueError(
            f"The {what} value of {name!r} has shape {value.shape}, but the model's has shape {shape}."
        )


def missing(value: np.ndarray) -> np.ndarray:
    return np.isnan(value) if value.dtype.kind == "f" else np.zeros(value.shape, bool)


def trailing(mask: np.ndarray) -> np.ndarray:
    """The part of a mask that runs to the end of some axis, over whole slices: the end of a series."""
    found = np.zeros_like(mask)
    for axis in range(mask.ndim):
        whole = mask.all(tuple(other for other in range(mask.ndim) if other != axis), keepdims=True)
        found |= np.flip(np.logical_and.accumulate(np.flip(whole, axis), axis), axis)
    return found
