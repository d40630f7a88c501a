"""Finds a density: by inversion alone if that is enough, and else after rewriting what loses information."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax

from ppl._src.density.derive import Density
from ppl._src.density.measures import gaussian
from ppl._src.inversion.derivation import Derivation
from ppl._src.staging.program import Program

# Each takes a stalled derivation, and gives its program with fewer hidden draws, or None.
INTEGRALS: list[Callable[[Derivation], Program | None]] = [gaussian.integrated]


def density_of(program: Program, sample: Sequence[jax.Array]) -> Density:
    density = Density(program, sample)
    while density.refusal:
        rewritten = next(filter(None, (integral(density.derivation) for integral in INTEGRALS)), None)
        if rewritten is None:
            break
        density = Density(rewritten, sample)
    return density
