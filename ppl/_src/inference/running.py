"""Long computations, cut into short calls so that a progress bar moves and Ctrl-C is heard."""

from __future__ import annotations

import contextlib
import numbers
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from ppl._src.inference.compiling import compiled
from ppl._src.inference.extra import optional
from ppl._src.ir.flatten import flatten
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import trace

T = TypeVar("T")

SECONDS_PER_CALL = 0.2
_MAPPED_NUMBERS = 2**20  # results that one call of a mapped function makes, at most


def require_count(name: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        raise ValueError(f"Expected {name} to be an integer of at least {least}, but got {value!r}.")


def as_key(key: Any, caller: str) -> jax.Array:
    if isinstance(key, jax.core.Tracer):
        raise TypeError(f"The key is traced. Call ppl.infer.{caller} outside `jit` and `vmap`.")
    if isinstance(key, jax.Array | np.ndarray):
        if is_key(key) and not key.shape:
            return key  # type: ignore[return-value]
        if key.dtype == np.uint32 and key.shape == (2,):
            return jax.random.wrap_key_data(jax.numpy.asarray(key))
    raise TypeError(
        f"ppl.infer.{caller} expects one PRNG key after the model, such as jax.random.key(0),"
        f" but got {key!r:.80}"
    )


def seeded(key: Any) -> np.random.Generator:
    """A NumPy generator for choices made on the host, where each JAX operation would cost a compilation."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


@contextlib.contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Any]:
    """A line of text, which terminals and notebooks both redraw in place, and a saved notebook keeps."""
    with optional("tqdm").tqdm(total=total, disable=not shown, dynamic_ncols=True) as bar:
        yield bar


def stretches(total: int, longest: int) -> Iterator[tuple[int, int]]:
    """Starts and lengths that cover the steps, each sized by how long the caller took over the one before."""
    start, length = 0, 1
    while start < total:
        length, began = min(length, longest, total - start), time.perf_counter()
        yield start, length
        start += length
        length = max(1, int(length * min(4.0, SECONDS_PER_CALL / (time.perf_counter() - began + 1e-9))))


def on_every_core(function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """`map`, for a function that spends its time in compiled code."""
    is_wide = jax.config.values["jax_enable_x64"]

    def in_thread(*args: Any) -> T:
        with jax.enable_x64(is_wide):  # each thread has its own setting
            return jax.device_get(function(*args))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(in_thread, *columns))


def for_each_draw(function: Callable[..., Any], key: Any, shape: tuple[int, ...], arrays: Any) -> Any:
    """`function(key, arrays)` at each index of the arrays' leading axes, `shape`, with a key for each."""
    row = jax.tree.map(lambda array: np.asarray(array)[(0,) * len(shape)], arrays)
    return over_draws(function, key, shape, row)(arrays)


def over_draws(
    function: Callable[..., Any], key: Any, shape: tuple[int, ...], row: Any
) -> Callable[[Any], Any]:
    """`for_each_draw` as a function of the arrays, which starts to compile now. `row` is like one draw's."""
    count, first = int(np.prod(shape)), (key, np.uint32(0), row)
    closed, types = trace(lambda key, index, row: function(jax.random.fold_in(key, index), row), *first)
    program = flatten(closed).pruned()  # with no call inside, which would keep the data as constants
    one = lambda *args: jax.tree.unflatten(jax.tree.structure(types), program(*jax.tree.leaves(args)))
    batch = int(
        np.clip(_MAPPED_NUMBERS // (1 + sum(x.size for x in jax.tree.leaves(types))), 1, min(count, 100))
    )
    # A loop and not `vmap`: a solver upstream may need a matrix for each draw.
    many = lambda key, indices, rows: jax.lax.map(lambda pair: one(key, *pair), (indices, rows))
    starts = range(0, count, batch)
    rows = jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch, *x.shape), x.dtype), row)
    run = compiled(many, key, np.zeros(batch, np.uint32), rows, calls=len(starts))

    def mapped(arrays: Any) -> Any:
        rows = jax.tree.map(lambda array: np.reshape(array, (count, *np.shape(array)[len(shape) :])), arrays)

        def from_(start: int) -> Any:
            indices = np.arange(start, start + batch, dtype=np.uint32).clip(max=count - 1)
            return run(key, indices, jax.tree.map(lambda array: array[indices], rows))

        joined = lambda *xs: np.concatenate(xs)[:count].reshape(*shape, *xs[0].shape[1:])
        return jax.tree.map(joined, *on_every_core(from_, starts))

    return mapped


class InferenceWarning(UserWarning):
    """The result may not be trustworthy."""


def warn(messages: list[str], depth: int = 3) -> None:
    """Issues the warnings. Call it from the public function, so that they point at the user's line."""
    for message in messages:
        warnings.warn(message, InferenceWarning, stacklevel=depth)
