import collections

import pytest

from tests.inversion.solvers.programs import verdict


@pytest.mark.sweep
def test_random_programs_are_right_or_refused():
    tally = collections.Counter(map(verdict, range(40)))
    assert tally["right"] >= 25 and tally["refused"] >= 3
