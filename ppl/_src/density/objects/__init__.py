"""Draws from distribution objects."""

from __future__ import annotations

from typing import Any


def is_distribution(obj: Any) -> bool:
    return callable(getattr(obj, "sample", None)) and callable(getattr(obj, "log_prob", None))


def draw_from(obj: Any) -> Any:
    raise NotImplementedError
