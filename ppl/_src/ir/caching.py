"""Forms of `jit` for the library's own use: they never go stale, and keep no argument alive."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import jax

from ppl._src.ir.arguments import is_traced
from ppl._src.ir.compat import opened
from ppl._src.ir.data import is_pandas
from ppl._src.ir.fingerprint import fingerprint
from ppl._src.ir.integer_checks import program_to_check, warn_about_integers
from ppl._src.ir.program import Program, trace

Function = Callable[..., Any]

MAX_KEPT = 32  # derivations of one function; the least recently used goes first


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


_edition = 0


def forget_derivations() -> None:
    """For a change to a table of rules or laws, which no trace shows."""
    global _edition
    _edition += 1


def edition() -> int:
    return _edition


def on_tracers(function: Function, *args: Any) -> Any:
    """Calls the function, in a trace, with a tracer for each type among the arguments."""
    leaves, structure = jax.tree.flatten(args)
    is_type = lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct | jax.core.ShapedArray)
    zeros = {i: jax.numpy.zeros(x.shape, x.dtype) for i, x in enumerate(leaves) if is_type(x)}
    filled = lambda given: jax.tree.unflatten(structure, (given.get(i, x) for i, x in enumerate(leaves)))
    return jax.jit(lambda given: function(*filled(given)))(zeros)


class _Borrowed:
    """A static argument that equals any other, and holds its function only during one call."""

    def __init__(self, function: Function) -> None:
        self.function: Any = function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Borrowed)

    def __hash__(self) -> int:
        return 0


class _Entry(NamedTuple):
    compiled: Function
    reads: Program | None
    watchers: list[Any]  # of the functions among the arguments


def derived_once(users_code: Function) -> Callable[[Function], Function]:
    """`jax.jit` that traces arrays and floats, and takes ints, bools and other objects as they are.

    The user did not ask for `jit`, so nothing may go stale. Each call traces `users_code`, which takes the
    same arguments and runs all of the user's code that the function would. A derivation is used again only
    for an identical trace. One that was made for a function among the arguments goes when that does.
    """

    def decorate(function: Function) -> Function:
        kept: dict[Hashable, _Entry] = {}

        def entry_for(key: Hashable, closed: Any, leaves: list[Any]) -> _Entry:
            if (entry := kept.pop(key, None)) is None:
                run = lambda borrowed, *arrays: borrowed.function(*arrays)
                run.__name__ = function.__name__
                passed = (leaf for leaf in leaves if type(leaf) is types.FunctionType)
                watchers = [weakref.ref(leaf, lambda _: kept.pop(key, None)) for leaf in passed]
                entry = _Entry(jax.jit(run, static_argnums=0), program_to_check(closed), watchers)
            if not any(isinstance(value, jax.core.Tracer) for value in opened(closed)[1]):
                kept[key] = entry
            if len(kept) > MAX_KEPT:
                kept.pop(next(iter(kept)), None)
            return entry

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            leaves, structure = jax.tree.flatten(args, lambda node: is_pandas(node, "DataFrame", "Series"))
            arrays = {i: leaf for i, leaf in enumerate(leaves) if is_traced(leaf)}

            def on_arrays(target: Function, *values: Any) -> Any:
                given = dict(zip(arrays, values))
                return target(*jax.tree.unflatten(structure, (given.get(i, x) for i, x in enumerate(leaves))))

            borrowed, values = _Borrowed(functools.partial(on_arrays, function)), list(arrays.values())
            with jax.disable_jit(False):  # the rules count on every value being an array
                closed, shapes = _attempted(functools.partial(on_arrays, users_code), values)
                if closed is None:
                    return jax.jit(borrowed.function)(*values)
                key = structure, *arrays, fingerprint(closed), jax.tree.structure(shapes), _edition
                entry = entry_for(key, closed, leaves)
                if entry.reads:
                    warn_about_integers(entry.reads.given(dict(zip(entry.reads.inputs, values))))
                try:
                    return entry.compiled(borrowed, *values)
                finally:
                    borrowed.function = None

        return call

    return decorate


def _attempted(users_code: Function, arrays: Iterable[Any]) -> tuple[Any, Any]:
    """If the code fails, the derivation will know what to make of that."""
    try:
        return trace(users_code, *arrays)
    except Exception:
        return None, None


def check_integers(users_code: Function, *examples: Any) -> None:
    closed, _ = _attempted(users_code, examples)
    if reads := closed and program_to_check(closed):
        warn_about_integers(reads)
