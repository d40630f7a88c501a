"""A log density as a sampler's loop needs it: with its gradient, and with no work that the data fix."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.inference.hoisting import flat, hoisted
from ppl._src.inference.reducing import reduced
from ppl._src.inference.target import Target
from ppl._src.ir.program import Program
from ppl._src.ir.work import work_of


class Looped:
    """`value_and_gradient` is the target's, in one flat program."""

    def __init__(self, target: Target) -> None:
        self.target = target
        value = reduced(hoisted(flat(target.log_density, target.position_type)))
        # The rules for derivatives hide more work on the data, which shows once they have been applied.
        both = jax.value_and_grad(lambda position: value(position)[0])
        self.value_and_gradient = hoisted(flat(both, target.position_type, open_custom_calls=True))

    @property
    def work(self) -> float:
        return work_of(self.value_and_gradient.equations)

    @property
    def log_density(self) -> Callable[[Any], Any]:
        return with_gradient(self.value_and_gradient)


def with_gradient(value_and_gradient: Program | Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A function of one vector that can be differentiated once."""

    def derivative(primals: Any, tangents: Any) -> tuple[Any, Any]:
        value, gradient = value_and_gradient(*primals)
        return value, jnp.sum(gradient * tangents[0])

    function = jax.custom_jvp(lambda position: value_and_gradient(position)[0])
    function.defjvp(derivative)
    return function
