"""Key lineage: shows that the draws of a program are independent.

A key is a path of integers from the program's key. `split` and `fold_in` share one namespace, because
`fold_in(k, i)` is `split(k, n)[i]`. No two draws may share a path, and a key with children may not draw.
Paths are held as 64-bit hashes, one for each element of a key array; a collision could only cause a refusal.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import layout_of
from ppl._src.errors import Cause, Refusal
from ppl._src.ir.flatten import flatten
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Circuit, trace
from ppl._src.ir.source import location_of

_FOREIGN = np.uint64(0)  # an element that is not a key descended from the program's
_SPLIT_REMEDY = "Give each draw a key of its own from `jax.random.split`."


def _mixed(numbers: Any) -> np.ndarray:
    """The generator SplitMix64, as a hash."""
    mixed = np.atleast_1d(np.asarray(numbers, np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed ^ (mixed >> np.uint64(31))).reshape(np.shape(numbers))


def _child(paths: np.ndarray, index: Any) -> np.ndarray:
    """The path of a child key.

    It is affine in the parent, modulo 2**64, so that a loop's long run of keys has a closed form.
    """
    with np.errstate(over="ignore"):
        slope = _mixed(np.asarray(index, np.uint64) + np.uint64(1)) | np.uint64(1)
        return np.where(paths == _FOREIGN, _FOREIGN, paths * slope + _mixed(slope))


def _affine_recurrence(first: np.ndarray, slopes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """All of p[0] = first, p[t + 1] = slopes[t] * p[t] + offsets[t], by composing runs of doubling length."""
    slopes, offsets, run = slopes.copy(), offsets.copy(), 1
    while run < len(slopes):
        offsets[run:] += slopes[run:] * offsets[:-run]
        slopes[run:] = slopes[run:] * slopes[:-run]
        run *= 2
    return np.concatenate([first[None], slopes * first + offsets])


@dataclasses.dataclass(frozen=True)
class _Branching:
    """Keys made from `parents`, an array of the children's shape, by static or traced indices."""

    equation: JaxprEqn
    parents: np.ndarray
    indices: np.ndarray | Var
    children: np.ndarray


class Lineage:
    """The ancestry of a program's keys. `draws` draw from its key, `root`; any other draw is a constant."""

    def __init__(self, program: Circuit, graph: Graph, root: Var) -> None:
        self.draws: list[JaxprEqn] = []
        self._graph = graph
        self._branchings: list[_Branching] = []
        self._traced_indices = 2**32  # each traced index stands in as a number that no real one can be
        origin = _mixed(_count_to(root.aval.shape if is_key(root.aval) else ()) + np.uint64(2**63))
        self._paths = {root: origin if is_key(root.aval) else _words(origin, root.aval.shape[-1])}
        self._follow_all(program)
        self._refuse_reuse()
        self._refuse_commuting_folds()

    def _follow_all(self, program: Circuit) -> None:
        for equation in program.equations:
            if any(var in self._paths for var in equation.invars):
                self._follow(equation)

    def _follow_loop(self, equation: JaxprEqn) -> None:
        """Follows a `scan` that carries only keys, by probing its time-mapped body for an affine map."""
        loop, outer = Loop.of(equation), self._graph
        consts, carry, _ = loop.split_inputs(range(len(equation.invars)))
        keyed = [i for i, var in enumerate(equation.invars) if var in self._paths]
        if not all(is_key(var.aval) for var in equation.outvars) or not set(carry) <= set(keyed):
            return
        if not all(
            i in keyed or (outer.is_static(v) and not is_key(v.aval)) for i, v in enumerate(equation.invars)
        ):
            reason = "`scan` carries a key, and folds values into keys that are not known at trace time"
            raise Refusal(reason, location_of(equation), remedy="Fold them into a key made before the loop.")

        def at_every_step(*keys: Any) -> Any:
            given = dict(zip(keyed, keys))
            values = [given[i] if i in given else outer.static(var) for i, var in enumerate(equation.invars)]
            return jax.vmap(loop.body, tuple(None if i in consts else 0 for i in range(len(values))))(*values)

        shapes = {i: (loop.length,) * (i in carry) + equation.invars[i].aval.shape for i in keyed}
        types = [jax.core.ShapedArray(shapes[i], equation.invars[i].aval.dtype) for i in keyed]
        mapped = flatten(trace(at_every_step, *types)[0], site=equation.source_info).pruned()
        self._graph = Graph(mapped)

        def step(carried: Sequence[np.ndarray], is_probe: bool = True) -> list[np.ndarray]:
            paths = {i: self._paths[equation.invars[i]] for i in keyed} | dict(zip(carry, carried))
            self._paths.update((var, paths[i]) for i, var in zip(keyed, mapped.inputs))
            recorded = len(self._branchings)
            self._follow_all(mapped)
            del self._branchings[recorded if is_probe else len(self._branchings) :]
            return [self._paths.get(var, np.full(var.aval.shape, _FOREIGN)) for var in mapped.outputs]

        in_order = slice(None, None, -1 if loop.reverse else 1)
        probes = [_mixed(_count_to(shapes[i]) + np.uint64(i + 1 << 48)) for i in carry]
        sequences = []
        for i, probe, base, moved in zip(
            carry, probes, step(probes), step([p + np.uint64(1) for p in probes])
        ):
            slopes, offsets = moved - base, base - (moved - base) * probe
            sequences.append(
                _affine_recurrence(self._paths[equation.invars[i]], slopes[in_order], offsets[in_order])
            )
        following, ys = loop.split_outputs(
            step([sequence[:-1][in_order] for sequence in sequences], is_probe=False)
        )
        if any((paths[in_order] != sequence[1:]).any() for paths, sequence in zip(following, sequences)):
            reason = "`scan` passes the keys that it carries from one place to another"
            raise Refusal(reason, location_of(equation), remedy="Carry one key, and split it at each step.")
        self._graph = outer
        self._paths.update(
            zip(equation.outvars, [*(np.asarray(sequence[-1]) for sequence in sequences), *ys])
        )

    def _follow(self, equation: JaxprEqn) -> None:
        name, result = equation.primitive.name, equation.outvars[0]
        paths = self._paths.get(equation.invars[0])
        if layout := layout_of(equation, self._graph):
            operands = [equation.invars[i] for i in layout.operands]
            arrays = [self._paths.get(var, np.broadcast_to(_FOREIGN, var.aval.shape)) for var in operands]
            self._paths[result] = np.asarray(layout.forward(arrays, _FOREIGN))
        elif name == "scan":
            self._follow_loop(equation)
        elif paths is None:
            return
        elif equation.primitive is draw_p:
            self._note_draw(equation, paths)
        elif name == "random_split":
            shape = equation.params["shape"]
            # The older threefry makes `split(k, 1)[0]` the same key as `fold_in(k, 1)`.
            first = np.uint64(math.prod(shape) == 1 and not jax.threefry_partitionable.value)
            self._branch(equation, paths.reshape(paths.shape + (1,) * len(shape)), _count_to(shape) + first)
        elif name == "random_fold_in":
            data = equation.invars[1]
            self._branch(equation, paths, self._graph.static(data) if self._graph.is_static(data) else data)
        elif name == "random_unwrap":
            self._paths[result] = _words(paths, result.aval.shape[-1])
        elif name == "random_wrap" and (paths == _words(paths[..., 0], paths.shape[-1])).all():
            self._paths[result] = paths[..., 0]

    def _note_draw(self, equation: JaxprEqn, paths: np.ndarray) -> None:
        if any(axes[0] is None for axes in equation.params["in_axes"]):
            raise Refusal(
                "`vmap` makes several draws from one key, so they are not independent",
                location_of(equation),
                remedy="Map over the keys of `jax.random.split` too.",
                impossible=True,
                cause=Cause.SHARED_KEY,
            )
        if (paths != _FOREIGN).all():
            self.draws.append(equation)

    def _branch(self, equation: JaxprEqn, parents: np.ndarray, indices: np.ndarray | Var) -> None:
        (result,) = equation.outvars
        parents = np.broadcast_to(parents, result.aval.shape)
        numbers = indices
        if isinstance(indices, Var):
            numbers = self._traced_indices + _count_to(indices.aval.shape)
            self._traced_indices += numbers.size
        self._paths[result] = _child(parents, numbers)
        self._branchings.append(_Branching(equation, parents, indices, self._paths[result]))

    def _refuse_commuting_folds(self) -> None:
        """`unsafe_rbg` folds by exclusive or, so two folds in a row may be reordered, or cancel."""
        folds = [
            b
            for b in self._branchings
            if b.equation.primitive.name == "random_fold_in"
            and "urbg" in str(b.equation.outvars[0].aval.dtype)
        ]
        folded = np.concatenate([np.empty(0, np.uint64), *(b.children.ravel() for b in folds)])
        for fold in folds:
            if np.isin(_distinct(fold.parents), folded[folded != _FOREIGN]).any():
                reason = "an `unsafe_rbg` key is folded twice in a row, which may give a key that is in use"
                raise Refusal(reason, location_of(fold.equation), remedy="Split it between the folds.")

    def _refuse_reuse(self) -> None:
        used = [self._paths[draw.invars[0]].ravel() for draw in self.draws]
        if not used:
            return
        ordered = np.sort(np.concatenate(used))
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        if repeated.size:
            culprits = [draw for draw, paths in zip(self.draws, used) if (paths == repeated[0]).any()]
            names = " and ".join(dict.fromkeys(f"`{draw.params['mark'].name}`" for draw in culprits))
            raise Refusal(
                f"a key is used for more than one draw ({names}), so the draws are not independent",
                *map(location_of, culprits[:3]),
                remedy=f"{_SPLIT_REMEDY} Note that `fold_in(key, i)` is the same key as `split(key, n)[i]`.",
                impossible=True,
                cause=Cause.SHARED_KEY,
            )
        for branching in self._branchings:
            parents = np.sort(_distinct(branching.parents))  # a search in order is ten times quicker
            clashes = parents[
                ordered[np.searchsorted(ordered, parents).clip(max=ordered.size - 1)] == parents
            ]
            if clashes.size:
                draw = next(draw for draw, paths in zip(self.draws, used) if (paths == clashes[0]).any())
                raise Refusal(
                    f"the key of `{draw.params['mark'].name}` is also split or folded, so its bits recur",
                    location_of(draw),
                    location_of(branching.equation),
                    remedy=_SPLIT_REMEDY,
                    impossible=True,
                    cause=Cause.SHARED_KEY,
                )

    def collides(self, value_of: Callable[[Var, JaxprEqn], Any]) -> Any | None:
        """Whether traced `fold_in` data give two children of one key the same index; None if they cannot."""
        traced = [b.parents.ravel() for b in self._branchings if isinstance(b.indices, Var)]
        if not traced:
            return None
        watched = np.unique(np.concatenate(traced))
        fixed, families, indices = set(), [], []
        for branching in self._branchings:
            parents = branching.parents.ravel()
            kept = np.flatnonzero(np.isin(parents, watched) & (parents != _FOREIGN))
            family = np.searchsorted(watched, parents[kept])
            if isinstance(branching.indices, Var):
                index = jnp.broadcast_to(
                    value_of(branching.indices, branching.equation), branching.parents.shape
                )
                families.append(family)
                indices.append(index.ravel()[kept])
            else:
                fixed |= set(
                    zip(family, np.broadcast_to(branching.indices, branching.parents.shape).ravel()[kept])
                )
        pairs = np.array(sorted(fixed), np.uint32).reshape(-1, 2)
        family = np.concatenate([*families, pairs[:, 0]]).astype(np.uint32)
        if np.unique(family).size == family.size:
            return None
        index = jnp.concatenate([*indices, pairs[:, 1]])
        order = jnp.lexsort((index, family))
        return jnp.any((jnp.diff(index[order]) == 0) & (np.diff(np.sort(family)) == 0))


def _count_to(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.uint64).reshape(shape)


def _words(paths: np.ndarray, width: int) -> np.ndarray:
    """Labels for the words of raw keys, from which `random_wrap` can tell that none was moved."""
    labels = paths[..., None] ^ np.arange(width, dtype=np.uint64) << np.uint64(32)
    return np.where(paths[..., None] == _FOREIGN, _FOREIGN, labels)


def _distinct(paths: np.ndarray) -> np.ndarray:
    """The elements of an array, without the repeats that broadcasting made."""
    return paths[tuple(slice(None) if stride else slice(1) for stride in paths.strides)].ravel()
