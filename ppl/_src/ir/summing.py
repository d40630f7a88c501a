"""A sum with a number of terms that is known only at run time, which has derivatives of every order.

Reverse mode cannot pass through a `while`. But the transpose of a sum is a sum too, so each rule makes
another such loop, and nothing is stored from one term to the next.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ppl._src.ir.markers import Hoisted, hoist

_sum_p = Primitive("dynamic_sum")
_sum_p.multiple_results = True


def dynamic_sum(term: Callable[[Any], Sequence[Any]], count: Any) -> list[Any]:
    """The sums of the float arrays `term(i)`, for each i below the count."""
    body, captured = hoist(lambda index: list(term(index)), jax.ShapeDtypeStruct((), jnp.int32))
    return _sum_p.bind(jnp.asarray(count, jnp.int32), *captured, body=body)


def _types(*_: Any, body: Hoisted) -> list[Any]:
    return [var.aval.update(weak_type=False) for var in body.jaxpr.outvars]


def _run(count: Any, *captured: Any, body: Hoisted) -> list[Any]:
    zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in _types(body=body)]
    add = lambda index, sums: list(map(jnp.add, sums, body(*captured, index)))
    return lax.fori_loop(jnp.int32(0), count, add, zeros)


def _with(body: Hoisted, captured: Sequence[Any], places: Sequence[int], index: Any) -> Callable[..., Any]:
    """A term as a function of the captured values at these places."""
    return lambda *new: body(*(dict(zip(places, new)).get(i, x) for i, x in enumerate(captured)), index)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, body: Hoisted) -> tuple[Any, Any]:
    count, *captured = primals
    moving = {i: tangent for i, tangent in enumerate(tangents[1:]) if not isinstance(tangent, ad.Zero)}
    slopes = lambda index: jax.jvp(
        _with(body, captured, list(moving), index), [captured[i] for i in moving], list(moving.values())
    )[1]
    return _sum_p.bind(*primals, body=body), dynamic_sum(slopes, count)


def _transpose(cotangents: Sequence[Any], count: Any, *captured: Any, body: Hoisted) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(captured) if ad.is_undefined_primal(x)}
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    back = lambda index: jax.linear_transpose(_with(body, captured, list(linear), index), *linear.values())(
        cotangents
    )
    sums = dict(zip(linear, dynamic_sum(back, count)))
    return [None, *map(sums.get, range(len(captured)))]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, body: Hoisted) -> tuple[Any, Any]:
    def own(index: Any, count: Any, *captured: Any) -> list[Any]:
        if axes[0] is None:
            return body(*captured, index)
        # A member that has run out repeats its first term, whose slopes are sure to be finite.
        return [jnp.where(index < count, x, 0) for x in body(*captured, jnp.where(index < count, index, 0))]

    sums = dynamic_sum(lambda index: jax.vmap(own, (None, *axes))(index, *operands), jnp.max(operands[0]))
    return sums, [0] * len(sums)


_sum_p.def_impl(_run)
_sum_p.def_abstract_eval(_types)
mlir.register_lowering(_sum_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[_sum_p] = _jvp
ad.primitive_transposes[_sum_p] = _transpose
batching.fancy_primitive_batchers[_sum_p] = lambda _, operands, axes, body: (
    _batch(operands, axes, body=body)
    if any(axis is not None for axis in axes)
    else (_sum_p.bind(*operands, body=body), [None] * len(body.jaxpr.outvars))
)
