"""Tracing a user's function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ppl._src.errors import Refusal
from ppl._src.ir import compat, source
from ppl._src.ir.flatten import flatten
from ppl._src.ir.indices import with_clipping
from ppl._src.ir.program import Program, trace

_NEEDS_A_CONCRETE_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """Derived code relies on broadcasting, however strict the user's own code is."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def require_callable(function: Any, caller: str) -> None:
    if not callable(function):
        raise TypeError(
            f"ppl.{caller} expects a function, but got {type(function).__name__}: {function!r:.80}"
        )


def trace_users(function: Callable[..., Any], *examples: Any) -> tuple[compat.ClosedJaxpr, Any]:
    """`trace`, with a refusal for code that cannot be traced."""
    try:
        return trace(function, *examples)
    except _NEEDS_A_CONCRETE_VALUE as error:
        raise Refusal(
            "Python control flow, a shape or a NumPy call expected a concrete value, but got a traced one",
            source.location_of_error(error),
            remedy="Use jax.numpy, `jnp.where` or `lax.cond`; pass sizes and switches as Python ints; put"
            " `jnp.asarray` around a pandas object.",
        ) from error


def program_of(function: Callable[..., Any], *examples: Any) -> tuple[Program, Any]:
    """The pruned program of `function(*examples)`, and its output's shapes."""
    with jax.disable_jit(False):  # library calls are recognised by their `jit`s
        jaxpr, shapes = trace_users(function, *examples)
        return flatten(with_clipping(jaxpr)).pruned(), shapes


def stage(f: Callable[..., Any]) -> Callable[..., tuple[compat.ClosedJaxpr, tuple[Any, Any]]]:
    """Returns a function that traces `f` to one flat jaxpr, for use with `propagate`.

    `stage(f)(*args, **kwargs)` gives `(closed_jaxpr, (in_tree, out_tree))`. Positional arguments (arrays,
    `ShapeDtypeStruct`s or pytrees of them) become the jaxpr's inputs; keywords are passed as they are.
    `jit` and `remat` are inlined, repeated and dead equations are dropped, each sampler call becomes one
    `draw` equation, and library functions such as `logaddexp` become one equation of that name.
    """
    require_callable(f, "stage")

    def staged(*args: Any, **kwargs: Any) -> tuple[compat.ClosedJaxpr, tuple[Any, Any]]:
        try:
            program, shapes = program_of(lambda *inputs: f(*inputs, **kwargs), *args)
        except Refusal as refusal:
            lines = [
                f"Cannot stage function: {refusal.reason}.",
                *map(str, refusal.locations),
                refusal.remedy,
            ]
            raise ValueError("\n  ".join(lines)) from refusal.__cause__
        return program.as_jaxpr(), (jax.tree.structure(args), jax.tree.structure(shapes))

    return staged
