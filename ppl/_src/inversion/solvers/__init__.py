"""What to try when propagation stalls. Each solver states what it proves before it applies."""

from __future__ import annotations

from ppl._src.inversion.derivation import Solver
from ppl._src.inversion.solvers import cond, scan

# In order of preference: closed forms come before iterations and dense matrices.
SOLVERS: tuple[Solver, ...] = (scan.solve, cond.solve)
