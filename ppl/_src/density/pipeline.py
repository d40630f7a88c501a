"""Finds a density: by inversion alone if that is enough, and else after rewriting what loses information."""

from __future__ import annotations

from collections.abc import Sequence

import jax

from ppl._src.density.diagnosis import UNKNOWN_SAMPLER
from ppl._src.density.integrate import gaussian
from ppl._src.density.integrate.discrete.hidden import hidden_labels
from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.inverted import Density
from ppl._src.density.rewriting import Record, has_gates, with_derived_draws, with_plain_draws
from ppl._src.errors import Refusal
from ppl._src.ir.program import Program


def attempt(
    program: Program, sample: Sequence[jax.Array], record: Record, integrates: bool = True
) -> Density | Marginal:
    """The best that can be done, which may have a `refusal`."""
    plain = Density(program, sample)  # this also checks the keys, which the rewrites count on
    if not plain.draws or not (plain.refusal or has_gates(plain.program, Density)):
        return plain
    rewritten = with_derived_draws(program, Density, density_of, record)
    density = Density(rewritten, sample, is_plain=True) if record.is_changed else plain
    found = with_hidden_draws(density, sample, record, integrates)
    if not found.refusal or (plain.refusal and not integrates):
        return found
    if not plain.refusal:
        record.steps.clear()
        return plain
    # In `where(mask, u, 0) + noise`, a derived law for the `where` hides that u is Gaussian.
    bare = Density(with_plain_draws(program, Density, folds=False), sample, is_plain=True)
    if simpler := gaussian.integrated(bare.derivation):
        record.steps.clear()
        record.note_change(bare.program, simpler)
        return attempt(simpler, sample, record)
    return found


def with_hidden_draws(
    density: Density, sample: Sequence[jax.Array], record: Record, integrates: bool = True
) -> Density | Marginal:
    """Integrates hidden Gaussians out of a stalled density, and then sums its hidden labels out."""
    while integrates and density.refusal and (program := gaussian.integrated(density.derivation)):
        record.note_change(density.program, program)
        density = Density(program, sample, is_plain=True)
    hidden = density.refusal and hidden_labels(density)
    return Marginal(density, hidden, sample) if hidden else density


def density_of(program: Program, sample: Sequence[jax.Array], integrates: bool = True) -> Density | Marginal:
    """Without `integrates`, a hidden Gaussian that several elements share is refused."""
    record = Record()
    density = attempt(program, sample, record, integrates)
    if density.refusal:
        raise likeliest(density.refusal, record)
    return density


def likeliest(refusal: Refusal, record: Record) -> Refusal:
    """A construct that declined knows best why, unless it was looking at the inside of a sampler."""
    return record.declined[-1] if record.declined and UNKNOWN_SAMPLER not in refusal.reason else refusal
