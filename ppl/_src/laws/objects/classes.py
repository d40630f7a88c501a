"""Telling the libraries' classes apart by name, so that none of the libraries has to be imported."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import jax
import numpy as np

TFP, NUMPYRO, DISTRAX = "tensorflow_probability", "numpyro", "distrax"

# A subclass that defines one of these is no longer known to behave as its parent does.
_BEHAVIOUR = frozenset(
    """sample rsample sample_with_intermediates _sample_n _call_sample_n log_prob _log_prob _prob support
    forward _forward inverse _inverse forward_and_log_det inverse_and_log_det __call__""".split()  # noqa: SIM905
)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def unwrapped(obj: Any) -> Any:
    """The TFP distribution inside distrax's adapter, and any other object as it is."""
    is_adapter = _package(type(obj)) == DISTRAX and type(obj).__name__ == "DistributionFromTFP"
    return obj.__getattr__("sample").__self__ if is_adapter else obj


def library_of(obj: Any) -> str | None:
    packages = map(_package, type(obj).__mro__)
    return next((package for package in packages if package in (TFP, NUMPYRO, DISTRAX)), None)


def known_class(obj: Any, known: Container[str]) -> str | None:
    """The name of the nearest of the library's `known` classes whose behaviour the object has."""
    for cls in type(obj).__mro__:
        name = cls.__name__.lstrip("_")
        if _package(cls) == library_of(obj) and name in known:
            return name
        if not _BEHAVIOUR.isdisjoint(vars(cls)):
            break
    return None


def folding_if_needed(function: Callable[[], Any]) -> Any:
    """Some TFP code computes shapes with JAX, and can be traced only if constants fold at once."""
    try:
        return function()
    except TypeError:
        pass
    with jax.ensure_compile_time_eval():
        return function()


def is_known_to_be(value: Any, expected: Any) -> bool:
    """Whether every element is `expected`, as far as can be told while tracing."""
    return not isinstance(value, jax.core.Tracer) and bool(np.all(np.asarray(value) == expected))
