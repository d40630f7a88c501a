"""Tells apart the draws of one law behind one name, whose labels only give their order in the source.

A stored draw records its *role*, a digest of the steps from it to that name; the rank of its
key; and a digest of its line, which can only show that lines have moved.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from ppl._src.density.simulator import Analysis, Draw, Simulator
from ppl._src.ir.primitives import IDENTITIES, REARRANGING
from ppl._src.model.names import error_at

ROLE, KEY_RANK, LINE = "ppl_role", "ppl_key_rank", "ppl_line"

Roles = Mapping[Draw, str]

# These steps come and go with shapes and dtypes.
_UNSEEN = IDENTITIES | REARRANGING | {"convert_element_type"}
_SYMMETRIC = ("add", "mul", "max", "min", "and", "or")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def _after(step: str, operands: Sequence[Roles], is_symmetric: bool = False) -> Roles:
    paths = collections.defaultdict(list)
    for position, roles in enumerate(operands):
        for draw, role in roles.items():
            paths[draw].append((0 if is_symmetric else position, role))
    return {draw: _digest(f"{step}{sorted(own)}") for draw, own in paths.items()}


class _Tracking(Analysis[Roles]):
    def __init__(self, draws: Sequence[Draw]) -> None:
        self._draws = set(draws)

    def constant(self) -> Roles:
        return {}

    def drawn(self, draw: Draw, parameters: Sequence[Roles]) -> Roles:
        return {**_after(draw.mark.name, parameters), **({draw: "drawn"} if draw in self._draws else {})}

    def computed(self, equation: JaxprEqn, operands: Sequence[Roles], repeats: int) -> Roles:
        name = equation.primitive.name
        if name in _UNSEEN and len(operands) == 1:
            return operands[0]
        # The order in which a sum's terms are added says nothing about them.
        if name == "add" and operands[0].keys().isdisjoint(operands[1]):
            return {**operands[0], **operands[1]}
        return _after(name, operands, name in _SYMMETRIC)

    def carried(self, first: Roles, following: Roles) -> Roles:
        return _after("carried", [first, following])


def _namesakes(simulator: Simulator) -> list[list[Draw]]:
    groups = collections.defaultdict(list)
    for draw, owner in simulator.owners.items():
        groups[owner, draw.mark.name].append(draw)
    return [draws for (owner, _), draws in groups.items() if len(draws) > 1 and owner != "unused"]


def identities(simulator: Simulator) -> dict[str, dict[str, Any]]:
    """The attributes to store, by label."""
    groups = _namesakes(simulator)
    roles = simulator.follow(_Tracking([draw for draws in groups for draw in draws])) if groups else {}
    owners = simulator.factors | simulator.names
    return {
        simulator.labels[draw]: {
            ROLE: roles[owners[simulator.owners[draw]]][draw],
            KEY_RANK: rank,
            LINE: _digest(draw.location.text if draw.location else ""),
        }
        for draws in groups
        for rank, draw in enumerate(sorted(draws, key=lambda draw: draw.key_path))
    }


def stored_labels(simulator: Simulator, stored: Mapping[str, Mapping[str, Any]]) -> dict[Draw, str]:
    """The label under which each draw was stored, given the attributes of those that were."""
    labels, own = dict(simulator.labels), identities(simulator)
    for draws in _namesakes(simulator):
        names = [simulator.labels[draw] for draw in draws]
        fitted = {name: stored[name] for name in names if ROLE in stored.get(name, ())}
        # Those whose role is as it was are matched by it, wherever they now stand.
        roles = collections.Counter(own[name][ROLE] for name in names)
        by_role = {facts[ROLE]: name for name, facts in fitted.items()}
        is_unique = lambda role, f=fitted, r=roles: r[role] == 1 == [x[ROLE] for x in f.values()].count(role)
        matched = {name: by_role[own[name][ROLE]] for name in names if is_unique(own[name][ROLE])}
        # The rest keep their order, if their keys bear that out.
        rest = [name for name in names if name not in matched]
        pairs = dict(zip(rest, (name for name in names if name not in matched.values())))
        order = lambda some, facts: sorted(range(len(some)), key=lambda i: facts[some[i]][KEY_RANK])
        now, then = [n for n in rest if pairs[n] in fitted], [n for n in pairs.values() if n in fitted]
        has_moved = any(
            own[name][fact] != fitted[pairs[name]][fact]
            and own[name][fact] in [x[fact] for x in fitted.values()]
            for name in now
            for fact in (ROLE, LINE)
        )
        if order(now, own) != order(then, fitted) or has_moved:
            raise error_at(
                f"Several `{draws[0].mark.name}` draws lie behind {simulator.owners[draws[0]]!r}, and"
                " this model makes them in another order than the fitted one, so they cannot be told apart.",
                *(draw.location for draw in draws[:3]),
                remedy="Predict with the fitted model; or give each draw a name of its own, and fit again.",
            )
        labels |= {draw: (matched | pairs)[name] for draw, name in zip(draws, names)}
    return labels
