"""A log density as a sampler's loop needs it: with its gradient, and with no work that the data fix."""

from __future__ import annotations

from typing import Any

import jax

from ppl._src.inference.hoisting import hoisted
from ppl._src.inference.reducing import reduced
from ppl._src.inference.target import Target
from ppl._src.ir.flatten import flat
from ppl._src.ir.gradients import with_gradient
from ppl._src.ir.work import work_of


class Looped:
    """`program` gives the target's value and gradient."""

    def __init__(self, target: Target) -> None:
        self.target = target
        value = reduced(flat(target.log_density, target.position_type))
        # Some work on the data shows only once the rules for derivatives have been applied.
        both = jax.value_and_grad(lambda position: value(position)[0])
        self.program = hoisted(flat(both, target.position_type, open_custom_calls=True))

    def value_and_gradient(self, position: Any) -> list[Any]:
        return self.program(position)

    def log_density(self, position: Any) -> Any:
        """It can be differentiated once."""

        def with_slopes(_: Any, position: Any) -> Any:
            value, gradient = self.program(position)
            return value, [gradient]

        return with_gradient(lambda position: self.program(position)[0], with_slopes)(position)

    @property
    def work(self) -> float:
        return work_of(self.program.equations)
