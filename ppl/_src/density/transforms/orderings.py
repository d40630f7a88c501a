"""Runs the steps that compare some values, for every order that those could be in.

That shows which results follow from the winner alone, however the program spells them.
"""

from __future__ import annotations

import heapq
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.model import Model, is_elementwise

_TESTS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **_TESTS,
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(["convert_element_type", "copy", "sow"], lambda x: x),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
}
ORDERING = (*_TESTS, "min", "max", "select_n", "copy", "sow", "convert_element_type")
Order = tuple[int, ...]  # each entrant's place; the winner's is 0


class Entrant(NamedTuple):
    """A value, or the best of `count` along an axis. `arg` is the step that says which of those that was."""

    var: Var
    count: int  # type: ignore[assignment]
    may_tie: bool
    arg: JaxprEqn | None = None


class Place(NamedTuple):
    """One of the entrants' values."""

    number: int


class Numbers(NamedTuple):
    """A constant; or one for each column of the winner, if that has several."""

    values: tuple[Any, ...]


LOST = object()  # depends on how much an entrant lost by, or on which of a loser's columns was best


def orders(entrants: Sequence[Entrant]) -> Iterator[Order]:
    for order in itertools.product(range(len(entrants)), repeat=len(entrants)):
        is_tied = (order.count(place) > 1 and not entrant.may_tie for place, entrant in zip(order, entrants))
        if len(set(order)) == max(order) + 1 and not any(is_tied):
            yield order


def _stepped(step: JaxprEqn, operands: Sequence[Any], numbers: Sequence[Any], sign: int) -> Any:
    """`numbers` are the operands, but with entrants that are constants as those."""
    name, dtype = step.primitive.name, step.outvars[0].aval.dtype
    if name == "select_n" and isinstance(numbers[0], Numbers) and len(numbers[0].values) == 1:
        cases = operands if all(isinstance(x, Place) for x in operands[1:]) else numbers
        return cases[1 + int(numbers[0].values[0])]
    if all(isinstance(x, Place) for x in operands) and name in ORDERING:
        if name in _TESTS:
            return Numbers((_TESTS[name](*(sign * x.number for x in operands)),))
        if dtype == step.invars[0].aval.dtype:
            return (max if name == "max" else min)(operands, key=lambda x: sign * x.number)
    if all(isinstance(x, Numbers) for x in numbers) and name in _ON_NUMBERS:
        arrays = (np.asarray(x.values, var.aval.dtype) for x, var in zip(numbers, step.invars))
        return Numbers(tuple(np.asarray(_ON_NUMBERS[name](*arrays), dtype).tolist()))
    if name in ("and", "mul") and Numbers((0,)) in numbers and dtype.kind != "f":
        return Numbers((0,))
    if name == "or" and Numbers((True,)) in numbers and dtype.kind == "b":
        return Numbers((True,))
    return LOST if any(x is LOST or isinstance(x, Place) for x in numbers) else (step, *numbers)


class Race:
    """What each variable is in each order. A tie goes to the earliest of the entrants.

    Attributes:
      values: the variables that are the winner's value.
      is_sound: whether all else that is read afterwards follows from which entrant won.
    """

    def __init__(
        self, model: Model, entrants: Sequence[Entrant], racing: Sequence[Var], largest: bool
    ) -> None:
        """The `racing` entrants are hidden. The others are known, and may be read anywhere."""
        self._model, self._entrants, self._orders = model, entrants, list(orders(entrants))
        self._winners = [order.index(0) for order in self._orders]
        self.found: dict[Var, list[Any]] = {}
        for index, (var, count, _, arg) in enumerate(entrants):
            if var in racing:
                self.found[var] = [Place(order[index]) for order in self._orders]
            if arg:
                self.found[arg.outvars[0]] = [
                    Numbers(tuple(range(count))) if won == index else LOST for won in self._winners
                ]
        self.is_sound = self._run(-1 if largest else 1)
        self.values = [var for var in self.found if self._is_value(var)]

    def _is_value(self, var: Var) -> bool:
        return all(isinstance(x, Place) and x.number == 0 for x in self.found[var])

    def _is_settled(self, var: Var) -> bool:
        by_winner = dict(zip(self._winners, self.found[var]))
        is_same = (
            x is not LOST and not isinstance(x, Place) and x == by_winner[won]
            for won, x in zip(self._winners, self.found[var])
        )
        return all(is_same)

    def _operand(self, var: Var, as_entrant: bool) -> list[Any]:
        model, count = self._model, len(self._orders)
        if var in self.found:
            return self.found[var]
        for index, entrant in enumerate(self._entrants if as_entrant else ()):
            if entrant.var.aval.dtype == var.aval.dtype and model.are_equal(entrant.var, var):
                return [Place(order[index]) for order in self._orders]
        return [var if model.value_of(var) is None else Numbers((model.value_of(var),))] * count

    def _run(self, sign: int) -> bool:
        model, shape = self._model, next(iter(self.found)).aval.shape
        waiting, seen = list[tuple[Any, JaxprEqn]](), set[JaxprEqn]()

        def follow(var: Var) -> bool:
            is_open = not (self._is_value(var) or self._is_settled(var))
            for step in model.readers[var]:
                if step and is_elementwise(step) and step.outvars[0].aval.shape == shape:
                    if step not in seen:
                        seen.add(step)
                        heapq.heappush(waiting, (model.rank[step], step))
                elif is_open:
                    return False
            return True

        if not all(map(follow, list(self.found))):
            return False
        while waiting:
            step = heapq.heappop(waiting)[1]
            columns = [zip(*(self._operand(var, kind) for var in step.invars)) for kind in (True, False)]
            self.found[result := step.outvars[0]] = [
                _stepped(step, one, other, sign) for one, other in zip(*columns)
            ]
            is_closed = lambda var: var not in self.found or self._is_value(var) or self._is_settled(var)
            # What follows from the winner and its value is not looked into, unless it is a code or a test.
            is_plain = all(isinstance(x, Numbers | Place) for x in self.found[result])
            if all(map(is_closed, step.invars)) and not (
                is_plain and (is_closed(result) or step.primitive.name in _TESTS)
            ):
                del self.found[result]
            elif not follow(result):
                return False
        return True

    def table(self, var: Var) -> list[Any] | None:
        """The variable's number for each column, in some order in which that wins; or None."""
        by_winner = dict(zip(self._winners, self.found[var]))
        each = [(by_winner[index], entrant.count) for index, entrant in enumerate(self._entrants)]
        if not all(isinstance(x, Numbers) or (x is LOST and var.aval.dtype.kind in "iu") for x, _ in each):
            return None
        return [n for x, count in each for n in np.broadcast_to(0 if x is LOST else x.values, count).tolist()]

    def code(self) -> Var | None:
        """The last variable that has a whole number of its own for each column."""
        for var in reversed(self.found):
            table = self.table(var) if self._is_settled(var) else None
            if (
                table
                and len(set(table)) == len(table)
                and all(n % 1 == 0 and abs(n) < 4 * len(table) + 100 for n in table)
            ):
                return var
        return None
