"""Picks what to integrate over: as little as lets the exact pipeline do the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ppl._src.density import phases
from ppl._src.density.integrate.numerical.integrand import Hiding, Integrand
from ppl._src.density.model import Model
from ppl._src.density.noise import guess_noise
from ppl._src.density.pipeline import require_independent_keys
from ppl._src.density.simulator import Draw, Simulator
from ppl._src.errors import Refusal
from ppl._src.ir.program import Program
from ppl._src.ir.rewriting import History, exhaust
from ppl._src.laws.continuous import FLAT, NORMAL
from ppl._src.laws.law import WEIGHT
from ppl._src.laws.multivariate import MULTIVARIATE_NORMAL
from ppl._src.normalise.idioms import COPIES
from ppl._src.normalise.passes import normalise

MAX_GUESSES = 8  # at what is hidden, and then at what need not be; each costs a derivation


def collapsed(program: Program) -> Program:
    """The program after the rewrites that leave it fewer draws."""
    program = normalise(program)
    require_independent_keys(program)
    model = Model.of_sampler(program)
    exhaust(model, [COPIES, phases.CLOSED_SUMS, phases.CONJUGATE, phases.NORMAL_SUMS], History())
    return model.program


def simulator_of(program: Program) -> Simulator:
    """Its names are the places of the program's outputs."""
    return Simulator(program, {str(index): var for index, var in enumerate(program.outputs)}, {})


def _noises(simulator: Simulator, names: Sequence[str], for_laplace: bool) -> Iterator[frozenset[Draw]]:
    """Guesses at the draws that the engine can solve for."""
    guess = lambda barred, may_share=True: frozenset().union(
        *(own.draws for own in guess_noise(simulator, names, barred, may_share, for_laplace).values())
    )
    best = guess(())
    yield from (best, guess((), False))
    in_order = sorted((draw for draw in best if draw.law is not WEIGHT.meaning), key=lambda draw: draw.number)
    yield from (guess([draw]) for draw in in_order)
    yield from (best.difference(in_order[:count]) for count in range(1, len(in_order) + 1))


def _guesses(hiding: Hiding, for_laplace: bool, hides_noise: bool) -> Iterator[Hiding]:
    """Labels are left to the engine, unless that fails."""
    simulator, seen = hiding.simulator, set()
    upstream = frozenset().union(*(simulator.sources[simulator.names[name]] for name in hiding.sample))
    noises = list(_noises(simulator, list(hiding.sample), for_laplace))
    for hides_labels in (False, True):
        for noise in noises[2:] if hides_noise else noises[:2]:
            draws = tuple(
                d for d in simulator.draws if d in upstream - noise and (hides_labels or not d.is_label)
            )
            if draws not in seen and (draws or hiding.gaps):
                seen.add(draws)
                yield dataclasses.replace(hiding, draws=draws)


def _may_be_exact(hiding: Hiding, draw: Draw) -> bool:
    """A normal that is a parameter of another draw has no closed form, and nor has a flat draw."""
    simulator = hiding.simulator
    if draw.law is not NORMAL:
        return draw.law is not FLAT
    parameters = (var for other in simulator.draws for var in other.equation.invars[1:])
    return not any(draw in simulator.sources.get(var, ()) for var in parameters)


def is_effect(hiding: Hiding, draw: Draw) -> bool:
    """Whether it is a normal that observations share. Its exact integral would tie them all together."""
    sizes = (np.size(value) for value in hiding.sample.values())
    return draw.law in (NORMAL, MULTIVARIATE_NORMAL) and math.prod(draw.shape) < max(sizes)


def _integrands(guess: Hiding, for_laplace: bool) -> list[Integrand]:
    """That of the guess, after those that leave out more and more of the draws that have a closed form."""
    found: list[Integrand] = []
    with contextlib.suppress(Refusal):
        found.append(Integrand(guess))
    spare = [d for d in guess.draws if _may_be_exact(guess, d) and not (for_laplace and is_effect(guess, d))]
    for draw in spare[::-1][: MAX_GUESSES if found else 0]:
        fewer = [other for other in found[0].hiding.draws if other is not draw]
        if fewer or guess.gaps:
            with contextlib.suppress(Refusal):
                found.insert(0, Integrand(dataclasses.replace(guess, draws=fewer)))
    return found


def integrands(start: Hiding, for_laplace: bool, hides_noise: bool) -> Iterator[Integrand]:
    """Ways to hide draws besides the gaps of `start`, best first.

    With `hides_noise`, they hide some of the draws that seemed to be the outputs' noise.
    """
    has_labels, derived = any(draw.is_label for draw in start.simulator.draws), 0
    for guess in itertools.islice(_guesses(start, for_laplace, hides_noise), MAX_GUESSES):
        yield from (found := _integrands(guess, for_laplace))
        derived += bool(found)
        if derived > has_labels:  # another choice of noise would tie the same draws together
            return
