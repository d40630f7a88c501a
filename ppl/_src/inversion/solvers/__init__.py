"""What to try when propagation stalls. Each solver states what it proves before it applies."""

from __future__ import annotations

from ppl._src.inversion.derivation import Solver
from ppl._src.inversion.solvers import (
    autoregressive,
    cholesky,
    circulant,
    cond,
    contraction,
    dense,
    differences,
    guards,
    lookups,
    moebius,
    monotone,
    pieces,
    polar,
    scan,
    simplex,
    splines,
    sweeps,
    unmasking,
)

# In order of preference: closed forms come before iterations and dense matrices.
SOLVERS: tuple[Solver, ...] = (
    guards.solve,
    sweeps.solve_by_constant_masks,
    scan.solve,
    sweeps.solve,
    cond.solve,
    unmasking.select_by_zeros,
    contraction.solve,
    lookups.invert_interp,
    differences.solve,
    circulant.solve,
    simplex.solve,
    polar.solve,
    cholesky.solve,
    moebius.solve,
    pieces.solve,
    monotone.solve,
    dense.solve,
    splines.solve,
    autoregressive.solve,
    unmasking.open_calls,
    unmasking.part_by_part,
)
