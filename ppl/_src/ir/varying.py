"""Runs a program under `shard_map` on values that differ between devices, although it was traced on none.

A `scan` whose first carry is a constant cannot be traced on a key that varies, unless its author casts that
carry. This makes the casts, so that any sampler can be scored on sharded data.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.ir import compat
from ppl._src.ir.flatten import flatten
from ppl._src.ir.loops import Loop
from ppl._src.ir.primitives import body_of
from ppl._src.ir.program import Program, attributed_to, bind


def run_varying(program: Program, *inputs: Any) -> list[Any]:
    return program(*inputs, binder=_apply)


def _apply(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    axes, name = compat.varying_axes(map(jax.typeof, operands)), equation.primitive.name
    if not axes:
        return bind(equation, operands)
    like = compat.varying_type(jax.core.ShapedArray((), bool), axes)
    vary = lambda arrays: [compat.vary_like(array, like) for array in arrays]
    of = functools.partial(flatten, site=equation.source_info)
    with attributed_to(equation):
        if name == "scan":
            loop = Loop.of(equation)
            consts, start, xs = loop.split_inputs(operands)

            def step(carry: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
                following, ys = loop.split_outputs(run_varying(loop.body, *consts, *carry, *sliced))
                return vary(following), ys

            last, ys = loop.scan(step, vary(start), xs)
            return [*last, *ys]
        if name == "cond":
            run = lambda branch, *values: vary(run_varying(of(branch).pruned(), *values))
            return lax.switch(
                operands[0], [functools.partial(run, b) for b in equation.params["branches"]], *operands[1:]
            )
        if (body := body_of(equation)) is not None:
            return run_varying(of(body).pruned(), *operands)
    return operands if name == "pvary" else bind(equation, vary(operands))
