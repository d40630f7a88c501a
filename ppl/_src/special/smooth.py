"""Marks a function whose branches are only different formulas for one smooth curve."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

SMOOTH = "ppl.smooth"  # names its steps, so that quadrature seeks no edge where it changes formula


def smooth(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def named(*args: Any) -> Any:
        with jax.named_scope(SMOOTH):
            return function(*args)

    return named
