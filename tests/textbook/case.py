"""A sampler, with its likelihood as a textbook gives it."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Case:
    sampler: object  # (key, *args) -> sample
    reference: object  # (sample, *args) -> terms that add up to the log likelihood, in NumPy and SciPy
    args: tuple
    impossible: tuple


def likelihood(reference, *args, impossible=()):
    return lambda sampler: Case(sampler, reference, args, tuple(impossible))
