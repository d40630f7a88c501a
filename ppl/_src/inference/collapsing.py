"""Chooses the latent draws that NUTS need not sample: Gaussian effects and series, or a conjugate draw."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.analysis.linearity import is_affine_at
from ppl._src.density import phases, supports
from ppl._src.density.simulator import Analysis, Draw
from ppl._src.errors import Refusal
from ppl._src.inference.compiling import compiled_quickly
from ppl._src.inference.conditionals import Conjugate, Gaussian, in_normals
from ppl._src.inference.looped import Looped
from ppl._src.inference.target import Target
from ppl._src.ir.flatten import flat
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import batched, draw_p
from ppl._src.ir.primitives import Kind, traits_of
from ppl._src.ir.rewriting import History
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.continuous import BETA, CHI_SQUARE, EXPONENTIAL, GAMMA
from ppl._src.laws.multivariate import DIRICHLET

MIN_SIZE = 16  # elements of a draw; fewer do not repay a second derivation
_MAX_CANDIDATES = 16
_MAX_ATTEMPTS = 3  # of each kind; each costs a derivation
_LEAPFROG = 20_000  # the sampler's own work in a step
_EASIER = 8  # times fewer gradients for an effective draw, once the coupling of scales and effects has gone


class Collapse(NamedTuple):
    """The posterior of the other draws, and a function of `(key, position)` that draws those left out."""

    whole: Target
    looped: Looped
    conditional: Callable[[Any, Any], dict[Draw, Any]]

    @property
    def labels(self) -> list[str]:
        whole = self.whole
        return [
            whole.simulator.labels[draw] for draw in whole.latent if draw not in self.looped.target.latent
        ]

    def completed(self, key: Any, position: Any) -> Any:
        """A position of the whole posterior."""
        return self.whole.joined(self.looped.target.split(position) | self.conditional(key, position))

    def restricted(self, positions: np.ndarray) -> np.ndarray:
        return np.concatenate([positions[:, self.whole.windows[p]] for p in self.looped.target.windows], 1)


class _Degree(enum.IntEnum):
    CONSTANT = 0
    AFFINE = 1
    MAPPED = 2  # each element is a function of one affine element
    OTHER = 3


@dataclasses.dataclass(frozen=True)
class _Degrees(Analysis[_Degree]):
    """How a value depends on the normals behind some draws, once the given names are known."""

    draws: Container[Draw]
    given: Container[str]
    sees_names_in_loops = True

    def constant(self) -> _Degree:
        return _Degree.CONSTANT

    def drawn(self, draw: Draw, parameters: Sequence[_Degree]) -> _Degree:
        if draw not in self.draws or (program := in_normals(draw)) is None:
            return _Degree.OTHER if any(parameters) else _Degree.CONSTANT
        degrees = dict(zip(program.inputs, parameters))
        for step in program.equations:
            operands = [degrees.get(var, _Degree.CONSTANT) for var in step.invars]
            degree = _Degree.AFFINE if step.primitive is draw_p else self.computed(step, operands, 1)
            degrees |= dict.fromkeys(step.outvars, degree)
        return degrees[program.outputs[0]]

    def computed(self, equation: JaxprEqn, operands: Sequence[_Degree], repeats: int) -> _Degree:
        moving, highest = [i for i, degree in enumerate(operands) if degree], max(operands, default=0)
        if not moving:
            return _Degree.CONSTANT
        if highest == _Degree.AFFINE and is_affine_at(equation, moving):
            return _Degree.AFFINE
        is_map = traits_of(equation).kind in (Kind.IDENTITY, Kind.ELEMENTWISE, Kind.REARRANGING)
        return _Degree.MAPPED if is_map and len(moving) == 1 and highest < _Degree.OTHER else _Degree.OTHER

    def carried(self, first: _Degree, following: _Degree) -> _Degree:
        return max(first, following)

    def named(self, name: str, fact: _Degree) -> _Degree:
        return _Degree.CONSTANT if name in self.given else fact


def _with_noise(target: Target, draws: Collection[Draw]) -> list[Draw] | None:
    """The draws and the noise of the data that they reach, if all those are Gaussian given the rest."""
    simulator, given, noise = target.simulator, target.conditioning.given, target.conditioning.noise
    degrees = simulator.follow(_Degrees(draws, given))
    reached = [name for name in given if degrees[simulator.names[name]]]
    both = {*draws}.union(*(noise[name] for name in reached))
    degrees = simulator.follow(_Degrees(both, given))
    is_gaussian = (
        all(map(in_normals, both))
        and not any(degrees[var] for var in simulator.factors.values())
        and all(
            degrees[simulator.names[name]] <= (_Degree.MAPPED if name in reached else _Degree.CONSTANT)
            for name in given
        )
    )
    return [draw for draw in simulator.draws if draw in both] if reached and is_gaussian else None


def _is_own_coordinate(draw: Draw) -> bool:
    """Whether the sampler would move the draw's value itself."""
    free, equation = supports.from_reals(draw), draw.equation
    if not draw.law.support.from_reals:
        return True
    types = [
        jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)
        for var in (*equation.outvars, *equation.invars[1:])
    ]
    in_axes = [(0, *axes[1:]) for axes in equation.params["in_axes"]]
    program = flat(batched(free, tuple(in_axes)), *types)
    return Graph(program).origin(program.outputs[0]) is program.inputs[0]


def _gaussian_sets(target: Target, candidates: Sequence[Draw]) -> Iterator[list[Draw]]:
    """As many draws as can be, and then fewer and fewer, the smallest going first."""
    chosen: list[Draw] = []
    for draw in [draw for draw in candidates if in_normals(draw) and _is_own_coordinate(draw)][
        :_MAX_CANDIDATES
    ]:
        chosen += [draw] if _with_noise(target, [*chosen, draw]) else []
    chosen = chosen[:-1] if len(chosen) == len(target.windows) else chosen  # the sampler needs something
    return (chosen[:count] for count in range(len(chosen), max(len(chosen) - _MAX_ATTEMPTS, 0), -1))


def _is_conjugate(conditional: Conjugate) -> bool:
    """The pipeline must find a conjugate pair, and the conditional must not depend on where it is read."""
    rest, history, rng = conditional.rest, History(), np.random.default_rng(0)

    def derive(position: Any) -> None:
        with numpy_promotion():
            rest.conditioning.density(*rest.assumed(position), history=history)

    jax.eval_shape(derive, rest.position_type)
    if all(change.phase != phases.CONJUGATE.name for change in history.changes):
        return False
    position = rng.uniform(-1, 1, rest.size).astype(rest.dtype)
    places = rng.uniform(-1, 1, (2, *conditional.whole.shapes[conditional.draw])).astype(rest.dtype)
    read = compiled_quickly(conditional.parameters, position, places[0])
    first, second = (np.array(read(position, u)) for u in places)
    slack = np.finfo(rest.dtype).eps ** 0.5 * np.abs(first).sum(0)
    return bool((np.abs(first - second) < slack).all())


def _collapses(whole: Target, least: int) -> Iterator[list[Collapse]]:
    """Rival plans of each kind in turn."""
    size = lambda draw: math.prod(draw.shape)
    candidates = sorted((draw for draw in whole.latent if size(draw) >= least), key=size, reverse=True)

    def without(draws: Collection[Draw]) -> Target | None:
        try:
            return whole.without(draws)
        except Refusal:
            return None

    plans = []
    for draws in _gaussian_sets(whole, candidates):
        if rest := without(draws):
            plans.append(
                Collapse(whole, Looped(rest), Gaussian(whole, rest, _with_noise(whole, draws) or ()))
            )
    yield plans
    laws = BETA, DIRICHLET, GAMMA, EXPONENTIAL, CHI_SQUARE
    for draw in [d for d in candidates if d.law in laws and len(whole.windows) > 1][:_MAX_ATTEMPTS]:
        if (rest := without([draw])) and _is_conjugate(conditional := Conjugate(whole, rest, draw)):
            yield [Collapse(whole, Looped(rest), conditional)]


def _cost(looped: Looped) -> float:
    """Of an effective draw. A trajectory's steps grow as the fourth root of the dimension."""
    return (looped.work + _LEAPFROG) * looped.target.size**0.25


def collapse_of(looped: Looped, is_forced: bool) -> Collapse | None:
    """The plan that should be quickest, or if it `is_forced`, the one that leaves out the most."""
    whole = looped.target.filled or looped.target
    if not whole.shows_noise or whole.centred or whole.conditioning.method or whole.conditioning.summed:
        return None
    for plans in _collapses(whole, 1 if is_forced else MIN_SIZE):
        if plans and is_forced:
            return plans[0]
        if plans and _cost((best := min(plans, key=lambda p: _cost(p.looped))).looped) < _EASIER * _cost(
            looped
        ):
            return best
    return None
