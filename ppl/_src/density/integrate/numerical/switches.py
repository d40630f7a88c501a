"""The steps at which an integrand may jump or have a kink: comparisons, `max`, `abs`, `floor` and the like.

Each element of such a step is a switch. It has a state, which flips where a smooth level crosses a constant.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.analysis.owners import module_for
from ppl._src.density.integrate.numerical.integrand import Integrand
from ppl._src.ir import compat
from ppl._src.ir.primitives import COMPARISONS, is_float, may_change_values
from ppl._src.ir.program import Program, bind
from ppl._src.ir.source import definition_of
from ppl._src.special.smooth import SMOOTH

NONE = np.int32(2**31 - 1)  # no switch flips

Reading = Callable[..., tuple[Any, Any]]  # a step's operands -> its states and levels

_sign: Reading = lambda x, *_: (x > 0, x)
_order: Reading = lambda a, b: (a > b, a - b)
_quotient: Reading = lambda a, b: (jnp.floor(a / b), a / b)
_READINGS: dict[str, Reading] = {
    **dict.fromkeys(["abs", "sign", "relu", "leaky_relu", "elu", "celu", "soft_sign", "cbrt"], _sign),
    **dict.fromkeys(["max", "min"], _order),
    **dict.fromkeys(["rem", "mod", "floor_divide"], _quotient),
    "clamp": lambda low, x, high: (
        jnp.sign(x - jnp.clip(x, low, high)),
        x - jnp.where(2 * x > low + high, high, low),
    ),
}
_MIXTURES = ("logaddexp", "reduce_max")


def _among_knots(x: Any, knots: Any, *_: Any) -> tuple[Any, Any]:
    x = jnp.asarray(x, jnp.result_type(x, 1.0))
    nearest = jnp.abs(x[..., None] - knots).argmin(-1)
    return (x[..., None] > knots).sum(-1), x - jnp.asarray(knots)[nearest]


def _reading(step: JaxprEqn, has_mixture: bool) -> Reading | None:
    name = step.primitive.name
    if name == "custom_jvp_call":
        name = definition_of(step.params["call_jaxpr"])[0]
    if name == "lookup" and not step.params["in_axes"]:
        return (
            _among_knots if step.params["mark"].name == "interp" else lambda knots, x: _among_knots(x, knots)
        )
    if not is_float(step.invars[0].aval) or SMOOTH in compat.name_stack_of(step)[0]:
        return None
    if name in COMPARISONS:
        return lambda a, b: (bind(step, [a, b])[0], a - b)
    if name in ("floor", "ceil", "round", "trunc") or (
        may_change_values(step) and not is_float(step.outvars[0].aval)
    ):
        return lambda x: (bind(step, [x])[0], x)
    # A narrow component of a mixture leaves no trace a little way off, so its centre has to be sought.
    return _sign if has_mixture and name == "square" else _READINGS.get(name)


def switching_steps(program: Program) -> dict[JaxprEqn, Reading]:
    """For a program whose steps all depend on its inputs."""
    has_mixture = any(step.primitive.name in _MIXTURES for step in program.equations)
    readers = program.readers()
    is_test = lambda step: all(e and e.primitive.name in ("eq", "ne") for e in readers[step.outvars[0]])
    steps = (
        step for step in program.equations if not (step.primitive.name == "abs" and is_test(step))
    )  # `isinf`
    return {step: reading for step in steps if (reading := _reading(step, has_mixture))}


class Switches:
    """The switches that read the coordinate of some blocks, numbered in the order of the program.

    `arrays(u)` gives several settings of all the coordinates. They differ in those of inner integrals, whose
    edges put kinks in the outer integrand where they meet the ends of their range.
    """

    def __init__(
        self,
        integrand: Integrand,
        steps: dict[JaxprEqn, Reading],
        owners: Sequence[Any],
        arrays: Callable[[Any], Sequence[Sequence[Any]]],
    ) -> None:
        self._steps, self._owners, self._arrays = steps, owners, arrays
        operands = [var for step in steps for var in step.invars]
        self._settled, self._whole = (p.computing(operands) for p in (integrand.program, integrand.whole))

    def _read(self, program: Program, u: Any) -> list[tuple[Any, Any, Any]]:
        """Each step's flat states, levels and owners, for each setting."""
        found = []
        # Checks of a support stop gradients, but here it is their slopes that are wanted.
        binder = lambda step, operands: (
            operands if step.primitive.name == "stop_gradient" else bind(step, operands)
        )
        for values in (program.values(*arrays, binder=binder) for arrays in self._arrays(u)):
            for (step, reading), owners in zip(self._steps.items(), self._owners):
                parts = *reading(*map(values.get, step.invars)), owners
                found.append(
                    [module_for(x).broadcast_to(x, step.outvars[0].aval.shape).ravel() for x in parts]
                )
        return found  # type: ignore[return-value]

    def flip(self, u: Any, v: Any) -> Any:
        """For each block, the first switch whose state differs at u and v. Later ones may follow from it."""
        here, there = self._read(self._settled, u), self._read(self._settled, v)
        first = jnp.full(u.shape, NONE)
        starts = itertools.accumulate((len(state) for state, _, _ in here), initial=0)
        for start, (one, level, owners), (other, later, _) in zip(starts, here, there):
            flips = (one != other) & (owners >= 0) & ~jnp.isnan(level) & ~jnp.isnan(later)
            numbers = jnp.where(flips, start + jnp.arange(len(one), dtype=np.int32), NONE)
            is_own = isinstance(owners, np.ndarray) and np.array_equal(owners, np.arange(len(first)))
            first = jnp.minimum(first, numbers) if is_own else first.at[owners].min(numbers)
        return first

    def level(self, u: Any, number: Any) -> Any:
        """The level of one switch for each block."""
        levels = jnp.concatenate([level.astype(u.dtype) for _, level, _ in self._read(self._whole, u)])
        return levels.at[number].get(mode="fill", fill_value=0)
