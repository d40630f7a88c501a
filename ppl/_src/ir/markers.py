"""Primitives that run a function unchanged, and tell the library what that function means."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ppl._src.ir.compat import as_one_kernel, hold_weakly, opened
from ppl._src.ir.program import trace

# The `in_axes` of each `vmap` around a call, outermost first. Outputs are mapped over their leading axes.
Batching = tuple[tuple[int | None, ...], ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mark:
    """`function` maps one call's operands to a list of outputs; `meaning` is its law or its inverse.

    `sources` are the traces and plain values that those two were made from, so that a later trace can be
    seen to mean the same. A mark that `restates` another stands for the same call.
    """

    name: str
    function: Callable[..., Sequence[Any]]
    meaning: Any
    sources: Sequence[Any] | None = None
    restates: Mark | None = None

    def __repr__(self) -> str:
        return self.name


hold_weakly(Mark)


def batched(function: Callable[..., Any], in_axes: Batching) -> Callable[..., Any]:
    for axes in reversed(in_axes):
        function = jax.vmap(function, axes)
    return function


@dataclasses.dataclass(frozen=True, eq=False)
class Hoisted:
    """A traced function that takes the tracers it closed over as its first `num_captured` arguments."""

    jaxpr: Any
    constants: Sequence[Any]  # None where a tracer was
    num_captured: int
    out_tree: Any

    def __call__(self, *args: Any) -> Any:
        captured = iter(args[: self.num_captured])
        constants = [next(captured) if value is None else value for value in self.constants]
        flat = jax.tree.leaves(args[self.num_captured :])
        return self.out_tree.unflatten(jax.core.eval_jaxpr(self.jaxpr, constants, *flat))


def hoist(function: Callable[..., Any], *examples: Any) -> tuple[Hoisted, list[Any]]:
    """Traces `function` now, so that it can be called after the tracers in its closure have expired."""
    closed, shapes = trace(function, *examples)
    jaxpr, constants = opened(closed)
    captured = [value for value in constants if isinstance(value, jax.core.Tracer)]
    concrete = [None if isinstance(value, jax.core.Tracer) else value for value in constants]
    if constants and jaxpr is closed:  # the jaxpr itself must not keep the tracers
        jaxpr = jaxpr.with_consts([])
    return Hoisted(jaxpr, concrete, len(captured), jax.tree.structure(shapes)), captured


def _run(*operands: Any, mark: Mark, in_axes: Batching) -> list[Any]:
    return list(batched(mark.function, in_axes)(*operands))


def _output_types(*avals: Any, **params: Any) -> list[Any]:
    return trace(lambda *operands: _run(*operands, **params), *avals)[0].out_avals


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def run_on(*moved: Any) -> list[Any]:
        replaced = dict(zip(moving, moved))
        return _run(*(replaced.get(i, primal) for i, primal in enumerate(primals)), **params)

    outputs, slopes = jax.jvp(run_on, [primals[i] for i in moving], [tangents[i] for i in moving])
    return outputs, [ad.Zero(jax.typeof(s)) if s.dtype == jax.dtypes.float0 else s for s in slopes]


def _marker(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    def batch(
        _: Any, operands: Sequence[Any], axes: Sequence[int | None], *, mark: Mark, in_axes: Batching
    ) -> Any:
        mapped = any(axis is not None for axis in axes)
        outputs = primitive.bind(*operands, mark=mark, in_axes=(tuple(axes), *in_axes) if mapped else in_axes)
        return outputs, [0 if mapped else None] * len(outputs)

    primitive.def_impl(_run)
    primitive.def_abstract_eval(_output_types)
    mlir.register_lowering(primitive, mlir.lower_fun(_run, multiple_results=True))
    ad.primitive_jvps[primitive] = _jvp
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


# Operands: a key, then the law's parameters. One output.
draw_p = _marker("draw")
custom_inverse_p = _marker("custom_inverse")
lookup_p = _marker("lookup")  # a library function that reads a table; its meaning is its static arguments

late_p = _marker("late")  # a function that picks its steps by the size of its operands, once it is compiled
kernel_p = _marker("kernel")  # a loop of elementwise steps on a few numbers, which should have no overhead
POSITIVE = "ppl.positive"  # names a parameter that its sampler requires to be positive


def _run_as_kernel(*operands: Any, mark: Mark, in_axes: Batching) -> list[Any]:
    run = functools.partial(_run, mark=mark, in_axes=in_axes)
    is_alone = not in_axes and not jax.sharding.get_abstract_mesh().manual_axes
    return (as_one_kernel(run) if is_alone else run)(*operands)


mlir.register_lowering(kernel_p, mlir.lower_fun(_run_as_kernel, multiple_results=True), "cpu")


class LibraryPrimitive(Primitive):
    """Stands for an elementwise library function inside a program; binding it calls that function."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name)
        self._function = function

    def bind(self, *args: Any, **params: Any) -> Any:
        return self._function(*args)
