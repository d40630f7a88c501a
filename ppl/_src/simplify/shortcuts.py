"""A shortcut is a `cond` that picks a cheaper formula where one holds. Its test moves to the top.

XLA fuses nothing across a `cond`, and a gradient stores what either branch might need. With the test first,
each branch is a whole program that gives one number, and takes its own gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from ppl._src.analysis.owners import is_shortcut
from ppl._src.ir.gradients import with_gradient
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program, bind


def with_test_first(program: Program, finish: Callable[..., Any] | None) -> Callable[..., list[Any]] | None:
    """The same function; None unless the program has a shortcut, and one scalar output on one device.

    `finish(function, *inputs)` runs each case.
    """
    conds = (e for e in program.equations if e.primitive.name == "cond" and is_shortcut(e))
    shortcut, result = next(conds, None), program.outputs[0].aval if len(program.outputs) == 1 else None
    if shortcut is None or result is None or result.shape or not is_float(result):
        return None
    if jax.sharding.get_abstract_mesh().manual_axes or "while" in vocabulary(program.equations):
        return None  # the gradient of a `while` loop cannot be taken in reverse
    test = shortcut.invars[0]

    def case(index: int, *inputs: Any) -> Any:
        def binder(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if equation.primitive.name == "cond" and equation.invars[0] is test:
                return jaxpr_as_fun(equation.params["branches"][index])(*operands[1:])
            return bind(equation, operands)

        run = functools.partial(program, binder=binder)
        return (finish(run, *inputs) if finish else run(*inputs))[0]

    cases = [functools.partial(case, index) for index in range(len(shortcut.params["branches"]))]
    return lambda *inputs: [_switch(cases)(*program.computing([test])(*inputs), *inputs)]


def _switch(cases: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """`lax.switch` between scalar functions, whose derivative is the gradient of the case that is picked."""

    def with_slopes(moving: list[int], index: Any, *inputs: Any) -> Any:
        return lax.switch(
            index, [jax.value_and_grad(case, [i - 1 for i in moving]) for case in cases], *inputs
        )

    return with_gradient(lambda index, *inputs: lax.switch(index, cases, *inputs), with_slopes)
