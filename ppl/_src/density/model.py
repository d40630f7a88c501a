"""A sampling program under change: its equations, its table of draws, and what descends from its key."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.analysed import Analysed
from ppl._src.analysis.keys import Lineage
from ppl._src.analysis.plates import Plates
from ppl._src.ir.editor import Replacement
from ppl._src.ir.markers import custom_inverse_p, draw_p
from ppl._src.ir.primitives import ELEMENTWISE, IDENTITIES, is_key
from ppl._src.ir.program import Circuit
from ppl._src.laws import samplers  # noqa: F401  (staging recognises the samplers that this registers)
from ppl._src.laws.law import Law, law_of

# Some equations, and before them the draws and elementwise steps that only they read.
Cone = list[JaxprEqn]


def is_elementwise(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if equation.primitive is custom_inverse_p:
        return equation.params["mark"].name == "monotone"
    return len(equation.outvars) == 1 and (name in ELEMENTWISE or name in IDENTITIES)


def is_computed(equation: JaxprEqn) -> bool:
    return equation.primitive is not draw_p


class Model(Analysed):
    """The `varying` variables descend from `keys`. By default those are the inputs that are keys.

    A draw from any other key is a constant.
    """

    def __init__(self, circuit: Circuit, keys: Iterable[Var] | None = None) -> None:
        super().__init__(
            circuit, [var for var in circuit.inputs if is_key(var.aval)] if keys is None else keys
        )

    @classmethod
    def of_sampler(cls, circuit: Circuit) -> Model:
        """For a circuit whose one input is its key, which may be a raw one."""
        return cls(circuit, circuit.inputs)

    def apply(self, replacement: Replacement) -> list[JaxprEqn]:
        vars(self).pop("plates", None)
        vars(self).pop("lineage", None)
        return super().apply(replacement)

    @functools.cached_property
    def plates(self) -> Plates:
        return Plates(self.snapshot())

    @functools.cached_property
    def lineage(self) -> Lineage:
        """For a model whose draws have been lifted. It refuses keys that make two draws dependent."""
        return Lineage(self.circuit, self.graph, self.inputs[0])

    def draws(self, *laws: Law) -> list[JaxprEqn]:
        return [equation for equation in self.equations if self.is_draw(equation, *laws)]

    def is_draw(self, equation: JaxprEqn, *laws: Law) -> bool:
        """Whether it draws from one of these laws, or from any if none is given, with a key for each call."""
        return (
            equation.primitive is draw_p
            and (not laws or law_of(equation) in laws)
            and equation.invars[0] in self.varying
            and all(axes[0] is not None for axes in equation.params["in_axes"])
        )

    def takes_keys(self, equation: JaxprEqn) -> bool:
        return any(var in self.varying and is_key(var.aval) for var in equation.invars)

    def cone(self, *ends: JaxprEqn) -> Cone:
        return self.private(ends, lambda equation: equation.primitive is draw_p or is_elementwise(equation))

    def in_same_plates(self, *draws: JaxprEqn) -> bool:
        """A draw made outside a plate is shared with other members, which this program does not show."""
        variables = [var for draw in draws for var in (draw.invars[0], draw.outvars[0])]
        keys = {draw.invars[0].aval.mat.varying for draw in draws}
        return len(keys) == 1 and len(set(map(self.plates.of, variables))) == 1
