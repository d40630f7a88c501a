"""Telling the libraries' classes apart by name, so that none of the libraries has to be imported."""

from __future__ import annotations

from collections.abc import Container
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


def _is_adapter(cls: type) -> bool:
    """distrax wraps a TFP distribution in a subclass that passes every call on."""
    return _package(cls) == DISTRAX and cls.__name__ == "DistributionFromTFP"


def library_of(obj: Any) -> str | None:
    packages = (_package(cls) for cls in type(obj).__mro__ if not _is_adapter(cls))
    return next((package for package in packages if package in (TFP, NUMPYRO, DISTRAX)), None)


def known_class(obj: Any, known: Container[str]) -> str | None:
    """The name of the nearest of the library's `known` classes whose behaviour the object has."""
    for cls in type(obj).__mro__:
        name = cls.__name__.lstrip("_")
        if _package(cls) == library_of(obj) and name in known:
            return name
        if not _is_adapter(cls) and not _BEHAVIOUR.isdisjoint(vars(cls)):
            break
    return None


def is_known_to_be(value: Any, expected: Any) -> bool:
    """Whether every element is `expected`, as far as can be told while tracing."""
    return not isinstance(value, jax.core.Tracer) and bool(np.all(np.asarray(value) == expected))
