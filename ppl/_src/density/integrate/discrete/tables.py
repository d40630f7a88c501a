"""The terms of a joint density, for every value of the labels that each depends on.

If an element's term depends on just one element of a label, then setting all the label's elements to k gives
that term for k. So a label with K values costs K evaluations, however many elements it has.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from ppl._src.analysis.narrow import run_narrow
from ppl._src.analysis.owners import Marking, module_for
from ppl._src.density.joint import Factor, Joint
from ppl._src.density.label import MAX_STATES, Label, MarkovChain, too_many_states
from ppl._src.errors import Cause, Refusal
from ppl._src.inversion.terms import overwritten
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of
from ppl._src.special.quick import SHORT, has_many
from ppl._src.special.quotient import quotient

MAX_TERMS = 2**28  # a gigabyte of float32, and several for a gradient


def _owners(
    marking: Marking, labels: Sequence[Label], label: Label, pairs: int
) -> tuple[list[Any], list[Any]]:
    """The label's owners for each term with its flags, or None; and whether any term has several."""
    rising = np.arange(1, label.size + 1, dtype=np.int32).reshape(label.shape)
    reach = lambda marks: marking([marks if other.var is label.var else None for other in labels])

    def joined(found: list[Any]) -> list[Any]:
        both = ([m for m in pair if m is not None] for pair in zip(found[:pairs], found[pairs:]))
        return [functools.reduce(module_for(*pair).maximum, pair) if pair else None for pair in both]

    lasts = joined(reach(rising))
    firsts = lasts if label.size == 1 else joined(reach(label.size + 1 - rising))
    owners = [None if last is None else module_for(last).asarray(last - 1) for last in lasts]
    clashes = [
        ((last > 0) & (last + first != label.size + 1)).any()
        for last, first in zip(lasts, firsts)
        if last is not None
    ]
    return owners, clashes


def _separated(
    marking: Marking, labels: Sequence[Label], label: Label, pairs: int, may_tie: bool
) -> tuple[Label, list[Any], list[Any]]:
    """The label with as few elements tied as can be, its owners, and where traced indices mix them."""
    shape = label.var.aval.shape
    axes = [axis for axis, size in enumerate(shape) if size > 1 and axis not in label.tied]
    choices = [(*label.tied, *more) for n in range(len(axes) + 1) for more in itertools.combinations(axes, n)]
    for tied in (
        sorted(choices, key=lambda tied: math.prod(shape[axis] for axis in tied)) if may_tie else [()]
    ):
        label = label if tied == label.tied else dataclasses.replace(label, tied=tied)
        if label.count > MAX_STATES:
            break
        owners, clashes = _owners(marking, labels, label, pairs)
        if not any(clash for clash in clashes if not isinstance(clash, jax.Array)):
            return label, owners, [clash for clash in clashes if isinstance(clash, jax.Array)]
    if may_tie:
        raise too_many_states([label])
    reason = "one observation depends on the hidden state of a loop at several steps"
    raise Refusal(
        reason, location_of(label.equation), remedy="Carry in the loop what it needs of the earlier steps."
    )


def tabulated(
    program: Program, labels: Sequence[Label], plates: Sequence[Var], chains: Sequence[MarkovChain]
) -> Joint:
    """The `Joint` of a program that maps the labels to some terms, then to flags for those that are masses.

    Where one value of the labels gives an observation mass, a density there counts for nothing.
    """
    marking, pairs = Marking(program), len(plates)
    chained = {label for chain in chains for label in chain.labels}
    separated = [_separated(marking, labels, label, pairs, label not in chained) for label in labels]
    found = {label: owners for label, owners, _ in separated}
    labels = list(found)
    groups: dict[tuple[Label, ...], list[int]] = {}
    for index in range(pairs):
        groups.setdefault(tuple(label for label in labels if found[label][index] is not None), []).append(
            index
        )
    factors = {}
    for own, indices in groups.items():
        if math.prod(label.count for label in own) > MAX_STATES:
            raise too_many_states(own)
        part = program.computing(program.outputs[i + offset] for i in indices for offset in (0, pairs))
        for index, logs in zip(indices, _evaluated(part, labels, own)):
            owners = {label: found[label][index] for label in own}
            factors[index] = Factor(logs, owners, program.outputs[index].aval.shape, plates[index])
    if (size := sum(factor.logs.size for factor in factors.values())) > MAX_TERMS:
        raise Refusal(
            f"summing out the hidden labels takes a term for each of their values and each observation,"
            f" {size:,} in all, and the limit is {MAX_TERMS:,}",
            *(location_of(label.equation) for label in labels[:3]),
            remedy="Score the rows in batches, with `jax.lax.map`; or give the labels fewer values.",
            cause=Cause.TOO_LARGE,
        )
    clashes = [flag for _, _, flags in separated for flag in flags]
    return Joint(labels, chains, [factors[index] for index in range(pairs)], clashes)


def _evaluated(program: Program, labels: Sequence[Label], own: Sequence[Label]) -> list[Any]:
    def at(*values: Any) -> list[Any]:
        given = dict(zip(own, values))
        inputs = [given[label] if label in given else label.values[0] for label in labels]
        return run_narrow(program, inputs, [overwritten, quotient])

    if len(own) == 1 and own[0].count <= SHORT and has_many(own[0]):
        # Each value gets code of its own, from which the simplifier drops the cases of the others.
        results = [jnp.stack(cases) for cases in zip(*map(at, own[0].values))]
    else:
        for index in reversed(range(len(own))):
            at = jax.vmap(at, tuple(0 if i == index else None for i in range(len(own))))
        results = at(*(jnp.asarray(label.values) for label in own))
    factors, axes = [], tuple(range(len(own)))
    for logs, is_mass, flags in zip(results[::2], results[1::2], program.outputs[1::2]):
        if flags not in program.constants:
            has_mass = (is_mass & (logs > -jnp.inf)).any(axes, keepdims=True)
            logs = jnp.where(has_mass & ~is_mass & ~jnp.isnan(logs), -jnp.inf, logs)
        factors.append(logs)
    return factors
