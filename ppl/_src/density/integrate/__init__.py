"""Removes hidden draws from a density: in closed form (`conjugate`, `gaussian`) or by sums (`discrete`)."""
