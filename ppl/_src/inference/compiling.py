"""Compiles a function with its data as arguments, and only once for one program."""

from __future__ import annotations

import collections
import hashlib
import math
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import jax

from ppl._src.ir.compat import cached_until_cleared, quicker_code_generator
from ppl._src.ir.flatten import flatten
from ppl._src.ir.program import trace
from ppl._src.ir.work import work_of

T = TypeVar("T")


class Recent(Generic[T]):
    """The last few things that were made."""

    def __init__(self, size: int) -> None:
        self._size, self._kept = size, collections.OrderedDict[Hashable, T]()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        self._kept[key] = found = self._kept.pop(key) if key in self._kept else make()
        if len(self._kept) > self._size:
            self._kept.popitem(last=False)
        return found


_executables = cached_until_cleared(lambda: Recent[Any](64))
_LITTLE_WORK = 5e7  # additions; without optimisation they take a few tenths of a second


def compiled(function: Callable[..., Any], *examples: Any, calls: float = math.inf) -> Callable[..., Any]:
    """For arguments like the examples. It is optimised only if that many `calls` would repay it.

    The arrays that it closes over become arguments, since XLA can take minutes to fold a large constant. XLA
    works in the background, and the first call waits for it.
    """
    closed, shapes = trace(function, *examples)
    program, structure = flatten(closed), jax.tree.structure(shapes)
    arrays = [var for var in program.pruned().constants if var.aval.size > 1]
    data = jax.device_put([program.constants[var] for var in arrays], may_alias=False)
    run = lambda data, *leaves: program.given(dict(zip(arrays, data)))(*leaves)
    lowered = jax.jit(run).lower(data, *jax.tree.leaves(examples))
    quickly = calls * work_of(program.equations) < _LITTLE_WORK
    options: Any = quicker_code_generator() | ({"xla_backend_optimization_level": 0} if quickly else {})
    options = options if jax.default_backend() == "cpu" else {}
    text, make = lowered.as_text(), lambda: ThreadPoolExecutor(1).submit(lowered.compile, options)
    # The text does not say which Python function a callback calls.
    key = hashlib.blake2b(text.encode()).digest(), quickly, jax.config.values["jax_default_device"]
    executable = make() if "callback" in text else _executables().get(key, make)
    return lambda *args: jax.tree.unflatten(structure, executable.result()(data, *jax.tree.leaves(args)))


def compiled_quickly(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    return compiled(function, *examples, calls=0)
