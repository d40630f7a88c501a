"""Holds a law on the line to samples from it, with no other oracle.

Values that repeat, and whole tenths, are atoms. The others give the knots of a quadrature, so its panels are
narrow where the density is high, and a jump or a pole costs about one panel's mass.
"""

import numpy as np
from scipy import stats

SAMPLES = 20_000
PANEL = 8  # samples between knots
CELLS = 24
QUADRATURE_ERROR = 3e-3
FALSE_ALARM = 1e-8  # for each count that is tested
NODES = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)


class Survey:
    """Score `points` for `check_density`, and `edges` for `check_cdf`."""

    def __init__(self, samples):
        self.samples = np.sort(samples)
        # Two routes to one atom may round differently.
        is_new = np.diff(self.samples, prepend=-np.inf) > 1e-15 * np.abs(self.samples)
        values, counts = self.samples[is_new], np.diff(np.flatnonzero(is_new), append=len(samples))
        gaps = np.diff(values, prepend=-np.inf, append=np.inf)
        is_crowded = np.minimum(gaps[:-1], gaps[1:]) < 1e-12 * np.abs(values)  # at a pole, a few collide
        is_atom = (counts > 1 + 2 * is_crowded) | (values == np.round(values, 1))
        self.atoms, self.counts, loose = values[is_atom], counts[is_atom], values[~is_atom]
        # Rare atoms are missed. By Good and Turing they hold 6 / n for each one seen twice, in a Cauchy tail.
        self.missed = 8 * np.sum(counts == 2) / len(samples)

        self.seen = np.unique(np.concatenate([self.atoms, loose[::PANEL], values[[0, -1]]]))
        beyond = 1.1 ** np.arange(-100, 30)
        self.knots = np.concatenate([values[0] - beyond[::-1], self.seen, values[-1] + beyond])
        nodes = self.knots[:-1, None] + np.diff(self.knots)[:, None] * NODES
        self.points = np.concatenate([self.seen, nodes.ravel()])
        ranks = np.searchsorted(self.seen, np.quantile(samples, np.linspace(0, 1, CELLS + 1)))
        self._edges = np.unique(len(beyond) + np.minimum(ranks, len(self.seen) - 1))
        # Just above a knot, so that no rounding decides which side an atom is on.
        self.edges = self.knots[self._edges] + 1e-6 * np.diff(self.knots)[self._edges]

    def _masses(self, scores):
        """The mass of each atom, and the probability up to each edge and in all."""
        atoms = np.exp(scores[np.searchsorted(self.seen, self.atoms)])
        densities = np.exp(scores[len(self.seen) :]).reshape(-1, len(NODES))
        steps = np.append(0, np.diff(self.knots) * densities.mean(1))
        steps[np.searchsorted(self.knots, self.atoms)] += atoms
        return atoms, np.cumsum(steps)[self._edges], steps.sum()

    def _check_counts(self, what, places, counts, chances, slack):
        size = len(self.samples)
        too_few = stats.binom.cdf(counts, size, np.clip(chances - slack, 0, 1))
        too_many = stats.binom.sf(counts - 1, size, np.clip(chances + slack, 0, 1))
        for i in np.flatnonzero(np.minimum(too_few, too_many) < FALSE_ALARM):
            raise AssertionError(
                f"{what} {places[i]} has mass {chances[i]}, but frequency {counts[i] / size}"
            )

    def check_density(self, scores):
        impossible = self.seen[scores[: len(self.seen)] == -np.inf]
        assert not impossible.size, f"its own sample {impossible[0]} is impossible"
        atoms, below, total = self._masses(scores)
        self._check_counts("the atom", self.atoms, self.counts, atoms, 1e-12)
        slack = QUADRATURE_ERROR + self.missed
        assert -slack < total - 1 < QUADRATURE_ERROR, f"the total mass is {total}"
        counts = np.searchsorted(self.samples, self.edges, "right")
        self._check_counts("the line up to", self.edges, counts, below, slack)
        cells = np.diff(counts, prepend=0), np.diff(below, prepend=0)
        self._check_counts("the cell ending at", self.edges, *cells, slack / 2)

    def check_cdf(self, log_cdf, scores):
        """Against a density that `check_density` has passed."""
        errors = np.abs(np.exp(log_cdf) - self._masses(scores)[1])
        worst = errors.argmax()
        slack = QUADRATURE_ERROR + self.missed
        assert errors[worst] < slack, (
            f"the distribution function at {self.edges[worst]} is {errors[worst]} out"
        )
