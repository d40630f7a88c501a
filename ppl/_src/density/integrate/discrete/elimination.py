"""Sums labels out one at a time: add up the terms of each of a label's elements, then sum over its values.

That is exact when all the terms of one element depend on the same elements of the other labels. So finer
labels go first, and a label that many observations share is summed once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.analysis.owners import module_for
from ppl._src.density.integrate.discrete.markov import Forward
from ppl._src.density.integrate.discrete.states import MarkovChain
from ppl._src.density.integrate.discrete.tables import Factor
from ppl._src.density.label import MAX_STATES, Label, too_many_states
from ppl._src.laws.logspace import log_sum

Shape = tuple[int, ...]
Chosen = dict[Label, Any]  # the number of the value that each element takes


class Link(NamedTuple):
    """The element of `target` into which each element of `source` went, or -1."""

    source: Factor
    owners: Any
    target: Factor


def _kept_axes(owners: Any, size: int) -> list[int] | None:
    """The axes that the owners count along, if they are simply the numbers up to `size` in order."""
    if not isinstance(owners, np.ndarray):
        return None
    for axis in range(owners.ndim):
        first = owners.take([0], axis)
        owners = first if owners.size > size and (owners == first).all() else owners
    is_plain = owners.size == size and (owners.ravel() == np.arange(size)).all()
    return [axis for axis, length in enumerate(owners.shape) if length > 1] if is_plain else None


def gathered(logs: Any, shape: Shape, owners: Any, target: Shape) -> Any:
    """Adds up the terms of each owner. `logs` has leading axes, and then axes that broadcast to `shape`."""
    lead, size = logs.shape[: logs.ndim - len(shape)], math.prod(target)
    if (kept := _kept_axes(owners, size)) is None:
        flat = jnp.broadcast_to(logs, (*lead, *shape)).reshape(*lead, -1)
        places = jnp.broadcast_to(jnp.where(owners < 0, size, owners), shape).ravel()
        return (
            jnp.zeros((*lead, size), logs.dtype)
            .at[..., places]
            .add(flat, mode="drop")
            .reshape(*lead, *target)
        )
    for axis in reversed([axis for axis in range(len(shape)) if axis not in kept]):
        logs = logs.sum(len(lead) + axis) * (shape[axis] // logs.shape[len(lead) + axis])
    if [shape[axis] for axis in kept] != [length for length in target if length > 1]:
        return jnp.broadcast_to(logs, (*lead, *(shape[axis] for axis in kept))).reshape(*lead, *target)
    lengths = iter(logs.shape[len(lead) :])
    return logs.reshape(*lead, *(next(lengths) if length > 1 else 1 for length in target))


def _shared(pairs: Sequence[tuple[Any, Any]], size: int) -> tuple[Any, Any]:
    """Each pair holds the owners of some terms, and their other owners. Gives each owner's one other owner,
    and whether any has several."""
    xp = module_for(*(array for pair in pairs for array in pair))
    own, other = (
        xp.concatenate([x.ravel() for x in side]) for side in zip(*(xp.broadcast_arrays(*p) for p in pairs))
    )
    places, found = xp.where((own < 0) | (other < 0), size, own), xp.full(size + 1, -1, np.int32)
    if xp is np:
        found[places] = other
    else:
        found = found.at[places].max(other)
    return found[:size], ((found[places] != other) & (places < size)).any()


class Elimination:
    """`roots` are the tables that are left, with no labels. `clashes` are run-time flags of unsound sums."""

    def __init__(
        self, factors: Sequence[Factor], labels: Sequence[Label], chains: Sequence[MarkovChain]
    ) -> None:
        self.roots, self.links = list(factors), list[Link]()
        self.clashes: list[Any] = []
        self._samplers: list[Callable[[Any, Chosen], Chosen]] = []
        chained = {label for chain in chains for label in chain.labels}
        plain, chains = [label for label in labels if label not in chained], list(chains)
        while plain or chains:
            if label := next(filter(self._sum_out, sorted(plain, key=self._cost)), None):
                plain.remove(label)
            elif chain := next(filter(self._run_forward, chains), None):
                chains.remove(chain)
            else:
                raise Entangled([*plain, *(chain.labels[0] for chain in chains)])

    def sample(self, key: Any) -> Chosen:
        """One joint draw of the labels, given the data."""
        chosen: Chosen = {}
        for index, sampler in enumerate(reversed(self._samplers)):
            chosen |= sampler(jax.random.fold_in(key, index), chosen)
        return chosen

    def _touching(self, labels: Sequence[Label]) -> list[Factor]:
        return [factor for factor in self.roots if not factor.owners.keys().isdisjoint(labels)]

    def _cost(self, label: Label) -> tuple[int, int]:
        others = {
            other for factor in self._touching([label]) for other in factor.owners if other is not label
        }
        return math.prod(other.count for other in others), -label.size

    def _others(
        self, owners: Mapping[Factor, Any], own: Sequence[Label], shape: Shape
    ) -> dict[Label, Any] | None:
        """The other labels' owners for each element of `shape`; None if some element has several."""
        others, clashes, size = {}, [], math.prod(shape)
        for other in dict.fromkeys(label for factor in owners for label in factor.owners if label not in own):
            pairs = [
                (mine, factor.owners[other]) for factor, mine in owners.items() if other in factor.owners
            ]
            found, clash = _shared(pairs, size)
            if other.size > size if isinstance(clash, jax.Array) else clash:
                return None
            others[other] = found.reshape(shape)
            clashes += [clash] if isinstance(clash, jax.Array) else []
        if math.prod(label.count for label in (*others, *own[:1])) > MAX_STATES:
            return None
        self.clashes += clashes
        return others

    def _replace(self, owners: Mapping[Factor, Any], own: Sequence[Label], result: Factor) -> None:
        """Puts the result in place of the terms that went into it."""
        self.roots = [factor for factor in self.roots if factor not in owners] + [result]
        for factor, mine in owners.items():
            self.links.append(Link(factor, mine, result))
            if isinstance(mine, np.ndarray) and (mine >= 0).all():
                continue
            first = tuple(0 if label in own else slice(None) for label in factor.owners)
            xp, rest = (
                module_for(mine),
                ((label, o) for label, o in factor.owners.items() if label not in own),
            )
            kept = {label: xp.where(mine < 0, theirs, -1) for label, theirs in rest}
            left = Factor(jnp.where(mine < 0, factor.logs[first], 0), kept, factor.shape, factor.plate)
            places = np.arange(math.prod(factor.shape)).reshape(factor.shape)
            self.links.append(Link(factor, xp.where(mine < 0, places, -1), left))
            self.roots.append(left)

    def _sum_out(self, label: Label) -> bool:
        owners = {factor: factor.owners[label] for factor in self._touching([label])}
        if (others := self._others(owners, [label], label.shape)) is None:
            return False
        axes = [label, *others]
        logs = functools.reduce(
            jnp.add, (gathered(t.on(axes), t.shape, mine, label.shape) for t, mine in owners.items())
        )
        self._replace(owners, [label], Factor(log_sum(logs), others, label.shape, label.equation.invars[0]))

        def sample(key: Any, chosen: Chosen) -> Chosen:
            own = jnp.broadcast_to(_given(logs, 1, others, chosen), (label.count, *label.shape))
            return {label: jax.random.categorical(key, own, 0)}

        self._samplers.append(sample)
        return True

    def _run_forward(self, chain: MarkovChain) -> bool:
        befores, afters, starts = (chain.labels[i::3] for i in range(3))
        steps, rows = befores[0].shape, starts[0].shape
        size, places, by_row = math.prod(rows), {}, {}
        if math.prod(label.count for label in (*befores, *afters)) > MAX_STATES:
            raise too_many_states(befores)
        for factor in self._touching(chain.labels):
            own = [factor.owners[label] for label in chain.labels if label in factor.owners]
            xp = module_for(*own)
            places[factor] = mine = functools.reduce(xp.maximum, own)
            by_row[factor] = xp.where(mine < 0, -1, mine % size)
            clash = functools.reduce(xp.logical_or, (((o >= 0) & (o != mine)).any() for o in own))
            if xp is np and clash:
                return False
            self.clashes += [clash] if xp is jnp else []
            if not factor.owners.keys().isdisjoint(starts) and not factor.owners.keys().isdisjoint(
                [*befores, *afters]
            ):
                return False
        if (others := self._others(by_row, chain.labels, rows)) is None:
            return False
        at_start, by_step = list[Any](), list[Any]()
        for factor, mine in places.items():
            is_start = not factor.owners.keys().isdisjoint(starts)
            axes, shape = ([*others, *starts], rows) if is_start else ([*others, *befores, *afters], steps)
            (at_start if is_start else by_step).append(gathered(factor.on(axes), factor.shape, mine, shape))
        counts = tuple(label.count for label in befores)
        forward = lambda first, rest, lead: Forward(first, rest, lead, counts, steps, chain.reverse)
        total = forward(at_start, by_step, len(others)).total()
        self._replace(by_row, chain.labels, Factor(total, others, rows, next(iter(places)).plate))

        def sample(key: Any, chosen: Chosen) -> Chosen:
            first, rest = ([_given(logs, 0, others, chosen) for logs in some] for some in (at_start, by_step))
            paths = forward(first, rest, 0).sample(key)
            return {
                label: x for own, path in zip((befores, afters, starts), paths) for label, x in zip(own, path)
            }

        self._samplers.append(sample)
        return True


class Entangled(Exception):
    """No label can be summed out by itself."""

    def __init__(self, labels: Sequence[Label]) -> None:
        super().__init__()
        self.labels = labels


def _given(logs: Any, axis: int, others: Mapping[Label, Any], chosen: Chosen) -> Any:
    """Takes the chosen value of each other label. Their axes begin at `axis`."""
    for label, owners in others.items():
        index = chosen[label].ravel()[jnp.maximum(owners, 0)]
        index = index.reshape((1,) * (logs.ndim - index.ndim) + index.shape)
        logs = jnp.take_along_axis(logs, index, axis, mode="clip").squeeze(axis)
    return logs
