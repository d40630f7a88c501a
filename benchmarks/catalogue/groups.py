"""The catalogue as two groups of cases."""

import functools
from collections.abc import Callable

from benchmarks.catalogue import censored, elementwise, kalman, mixed, regression, series
from benchmarks.catalogue.common import Entry
from benchmarks.rows import Peer, Row, race_sampler

FAMILIES = elementwise, regression, series, censored, mixed, kalman


def _raced(make: Callable[[], Entry]) -> list[Row]:
    work, sampler, by_hand, parameters, data = make()
    return race_sampler(work, sampler, [Peer("hand-written", by_hand)], parameters, *data, budget=1.0)


def cases(are_tuned: bool) -> dict[str, Callable[[], list[Row]]]:
    entries = (f for family in FAMILIES for f in (family.TUNED if are_tuned else family.HELD_OUT))
    return {f.__name__: functools.partial(_raced, f) for f in entries}
