"""What to try when propagation stalls. Each solver states what it proves before it applies."""

from __future__ import annotations

from ppl._src.inversion.derivation import Solver
from ppl._src.inversion.solvers import autoregressive, cond, dense, moebius, monotone, pieces, scan, unmasking

# In order of preference: closed forms come before iterations and dense matrices.
SOLVERS: tuple[Solver, ...] = (
    scan.solve,
    cond.solve,
    unmasking.select_by_zeros,
    moebius.solve,
    pieces.solve,
    monotone.solve,
    dense.solve,
    autoregressive.solve,
    unmasking.open_calls,
)
