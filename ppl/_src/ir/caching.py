"""A `jit` whose cache does not keep its static argument alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax

Function = Callable[..., Any]


def traced_once(*static_argnums: int) -> Callable[[Function], Function]:
    """An inlined `jit` of `function(owner, *args)`, with a cache for each owner that goes when it does.

    `jit` itself would hold the owner, and so any array that a user's law closes over. The other static
    arguments are numbered as in `function`.
    """

    def decorate(function: Function) -> Function:
        jitted: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()

        @functools.wraps(function)
        def call(owner: Any, *args: Any) -> Any:
            if owner not in jitted:
                reference, static = weakref.ref(owner), [i - 1 for i in static_argnums]
                jitted[owner] = jax.jit(
                    lambda *xs: function(reference(), *xs), static_argnums=static, inline=True
                )
            return jitted[owner](*args)

        return call

    return decorate
