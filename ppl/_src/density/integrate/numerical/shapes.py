"""Proves from a model's steps that its integrand is smooth and log-concave, or even Gaussian.

A log-concave density stays so when it is integrated over a convex set (Prekopa). So it is enough that each
observation confines a linear function of the hidden normals, and of log-concave noise, to an interval.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Container, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.axes import varies_along
from ppl._src.analysis.linearity import is_affine_at
from ppl._src.density.integrate.numerical.integrand import Hiding
from ppl._src.density.simulator import Analysis, Draw
from ppl._src.ir.graph import Graph
from ppl._src.ir.primitives import COMPARISONS, Kind, may_change_values, traits_of
from ppl._src.laws import continuous, discrete
from ppl._src.laws.multivariate import MULTIVARIATE_NORMAL


class Form(enum.Enum):
    KNOWN = enum.auto()
    FOREIGN = enum.auto()  # random, but apart from all that is hidden
    LINEAR = enum.auto()  # in the hidden normals
    NOISY = enum.auto()  # that, plus log-concave noise
    RATE = enum.auto()  # a multiple of the exponential of what is linear
    NOISY_RATE = enum.auto()
    CHANCE = enum.auto()  # the logistic or normal distribution function of what is linear
    OUTCOME = enum.auto()  # each of its values stands for an interval of what is noisy
    OTHER = enum.auto()


_NORMALS = continuous.NORMAL, MULTIVARIATE_NORMAL
_NOISE = {
    **dict.fromkeys([*_NORMALS, continuous.LOGISTIC, continuous.GUMBEL, continuous.LOG_GAMMA], Form.NOISY),
    **dict.fromkeys([continuous.EXPONENTIAL, continuous.GAMMA, continuous.CHI_SQUARE], Form.NOISY_RATE),
}
_LINES, _RATES = (Form.LINEAR, Form.NOISY), (Form.RATE, Form.NOISY_RATE)
_SEEN = Form.NOISY, Form.NOISY_RATE, Form.OUTCOME
# What a law's last parameter may be.
_TAKES = {
    **dict.fromkeys([discrete.POISSON, discrete.GAMMA_POISSON], _RATES),
    **dict.fromkeys(
        [discrete.BERNOULLI, discrete.BINOMIAL, discrete.COINS, discrete.GEOMETRIC], (Form.CHANCE,)
    ),
}
_MONOTONE = (
    *COMPARISONS,
    "max",
    "min",
    "floor",
    "ceil",
    "round",
    "add",
    "sub",
    "mul",
    "neg",
    "convert_element_type",
)
_MOVES = Kind.IDENTITY, Kind.REARRANGING, Kind.READING


@dataclasses.dataclass(frozen=True)
class _Forms(Analysis[Form]):
    hidden: Container[Draw]
    scored: Container[str]
    graph: Graph
    random: Container[Var]

    def constant(self) -> Form:
        return Form.KNOWN

    def named(self, name: str, fact: Form) -> Form:
        return Form.KNOWN if name in self.scored else fact

    def carried(self, first: Form, following: Form) -> Form:
        return following if first in (Form.KNOWN, following) else Form.OTHER

    def drawn(self, draw: Draw, parameters: Sequence[Form]) -> Form:
        if set(parameters) == {Form.KNOWN}:
            return Form.LINEAR if draw in self.hidden else _NOISE.get(draw.law, Form.FOREIGN)
        if draw in self.hidden:
            return Form.OTHER
        if draw.law is MULTIVARIATE_NORMAL and list(parameters[1:]) == [Form.LINEAR, Form.KNOWN]:
            return Form.NOISY
        takes = _LINES if draw.law.name == "categorical" and draw.law.links else _TAKES.get(draw.law, ())
        if parameters[-1] in takes and set(parameters[:-1]) == {Form.KNOWN}:
            return Form.OUTCOME
        return Form.FOREIGN if set(parameters) <= {Form.KNOWN, Form.FOREIGN} else Form.OTHER

    def _finds_a_cell(self, step: JaxprEqn, places: Sequence[int]) -> bool:
        """Whether it counts the cuts that one value passes."""
        if step.primitive.name == "lookup":
            return step.params["mark"].name == "searchsorted" and places == [1]
        is_sum = step.primitive.name == "reduce_sum"
        test = is_sum and self.graph.maker(step.invars[0], COMPARISONS, ["convert_element_type"])
        is_one = lambda var: not any(varies_along(self.graph, var, axis) for axis in step.params["axes"])
        return bool(test) and any(is_one(var) for var in test.invars if var in self.random)  # type: ignore[union-attr]

    def computed(self, equation: JaxprEqn, operands: Sequence[Form], repeats: int) -> Form:
        name, kind = equation.primitive.name, traits_of(equation).kind
        places = [index for index, form in enumerate(operands) if form is not Form.KNOWN]
        forms = {operands[index] for index in places}
        if forms <= {Form.FOREIGN}:
            return Form.FOREIGN if forms else Form.KNOWN
        is_cast = name == "convert_element_type" and not may_change_values(equation)
        if places == [0] and (kind in _MOVES or is_cast):
            return operands[0]
        if forms <= {*_LINES} and is_affine_at(equation, places):
            is_mixed = kind in (Kind.JOINING, Kind.WRITING) or name == "select_n"
            if Form.NOISY not in forms:
                return Form.LINEAR
            return Form.OTHER if is_mixed and set(operands) != {Form.NOISY} else Form.NOISY
        if name == "select_n" and places == list(range(1, len(operands))) and len(forms) == 1:
            return operands[1]
        is_power = name in ("pow", "sqrt", "rsqrt", "square", "integer_pow") and places == [0]
        if forms <= {*_RATES} and (name in ("mul", "div", "neg") or is_power):
            return Form.NOISY_RATE if Form.NOISY_RATE in forms else Form.RATE
        if len(places) > 1:
            return Form.OTHER
        (form,) = forms
        if name == "exp" and form in _LINES:
            return _RATES[_LINES.index(form)]
        if name == "log" and form in _RATES:
            return _LINES[_RATES.index(form)]
        if name in ("logistic", "ndtr") and form in _LINES:
            return Form.CHANCE
        if form in _SEEN and self._finds_a_cell(equation, places):
            return Form.OUTCOME
        is_cut = name in COMPARISONS or (name in _MONOTONE and equation.outvars[0].aval.dtype != bool)
        is_shift = name in ("add", "sub") and form is Form.NOISY_RATE
        return Form.OUTCOME if is_cut and form in _SEEN and not is_shift else Form.OTHER


def _forms(hiding: Hiding) -> dict[str, Form]:
    program = hiding.simulator.program
    random = {
        var for var, sources in hiding.simulator.sources.items() if not sources.isdisjoint(hiding.draws)
    }
    forms = hiding.simulator.follow(_Forms(hiding.draws, hiding.sample, Graph(program), random))
    return {name: forms[hiding.simulator.names[name]] for name in hiding.sample}


def is_log_concave(hiding: Hiding) -> bool:
    if hiding.gaps or any(draw.law not in _NORMALS for draw in hiding.draws):
        return False
    return set(_forms(hiding).values()) <= {Form.KNOWN, Form.FOREIGN, *_SEEN}


def is_gaussian(hiding: Hiding) -> bool:
    """Whether the log integrand is quadratic, so that Laplace's method is exact."""
    simulator, graph = hiding.simulator, Graph(hiding.simulator.program)
    is_endless = lambda var: graph.is_static(var) and np.isinf(graph.static(var)).all()
    is_flat = lambda draw: draw.law is continuous.FLAT and all(map(is_endless, draw.equation.invars[1:]))
    forms = {name: form for name, form in _forms(hiding).items() if form not in (Form.KNOWN, Form.FOREIGN)}
    draws = {draw for name in forms for draw in simulator.sources[simulator.names[name]]}
    is_linear = not hiding.gaps and set(forms.values()) <= {Form.NOISY, Form.NOISY_RATE}
    return is_linear and all(draw.law in _NORMALS or is_flat(draw) for draw in draws)
