"""What is known at trace time about each step of a loop: its counters, and the elements that they index."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.analysis.reach import reached
from ppl._src.ir.graph import Graph
from ppl._src.ir.loops import Loop
from ppl._src.ir.primitives import READING, indices_of, is_key

MAX_LAG = 32  # steps for which a value is carried, if it is read again
UNREAD = -2  # as a position, where -1 is one that is out of range
_RUN_ONCE = {"xla_backend_optimization_level": 0}  # for code that takes longer to compile than to run
_SMALL_READ = 64  # elements; a larger read is only followed if the steps read different parts


def value_of(access: JaxprEqn) -> Var:
    """What the equation reads or writes."""
    if access.primitive.name in READING:
        return access.outvars[0]
    return access.invars[1 if access.primitive.name == "dynamic_update_slice" else 2]


def _touched(access: JaxprEqn, *indices: Any) -> Any:
    """The number of the element that each element of the value comes from or goes to; -1 if there is none."""
    array, shape, params = access.invars[0].aval, value_of(access).aval.shape, access.params
    numbers = np.arange(array.size, dtype=np.int32).reshape(array.shape)
    if access.primitive.name.startswith("dynamic"):
        return lax.dynamic_slice(numbers, indices, shape, allow_negative_indices=False)
    axes, modes = params["dimension_numbers"], lax.GatherScatterMode
    if access.primitive.name == "gather":
        mode = modes.FILL_OR_DROP if params["mode"] == modes.FILL_OR_DROP else modes.CLIP
        return lax.gather(numbers, indices[0], axes, params["slice_sizes"], mode=mode, fill_value=-1)
    single = (*axes.inserted_window_dims, *axes.operand_batching_dims)
    windows = iter(shape[axis] for axis in axes.update_window_dims)
    sizes = [1 if axis in single else next(windows) for axis in range(array.ndim)]
    reading = lax.GatherDimensionNumbers(
        axes.update_window_dims,
        axes.inserted_window_dims,
        axes.scatter_dims_to_operand_dims,
        axes.operand_batching_dims,
        axes.scatter_indices_batching_dims,
    )
    mode = modes.CLIP if params["mode"] == modes.CLIP else modes.FILL_OR_DROP
    return lax.gather(numbers, indices[0], reading, sizes, mode=mode, fill_value=-1)


class Schedule:
    """The variables of a loop's body that follow from static operands alone. `graph` is the outer one."""

    def __init__(self, loop: Loop, graph: Graph) -> None:
        self._loop, self._graph = loop, graph
        # Under `shard_map` an index is cast to the type of the array, which leaves its value alone.
        uncast = lambda e: e.replace(primitive=lax.copy_p, params={}) if e.primitive.name == "pvary" else e
        self._body = dataclasses.replace(loop.body, equations=tuple(map(uncast, loop.body.equations)))
        outer = {var: graph.origin(loop.outer[var], ["pvary"]) for var in (*loop.consts, *loop.xs)}
        self._static = {var: v for var, v in outer.items() if graph.is_static(v) and not is_key(v.aval)}
        self._known = Graph(self._body.given(dict.fromkeys(self._static)))

    def follows(self, access: JaxprEqn) -> bool:
        """Whether the elements that the equation touches are known for each step, and few enough to list."""
        size, room = value_of(access).aval.size, access.invars[0].aval.size
        is_modest = size <= _SMALL_READ or size * self._loop.length <= _SMALL_READ * room
        return size > 0 and is_modest and all(map(self.knows, indices_of(access)))

    def knows(self, var: Var) -> bool:
        return self._known.is_static(var)

    def at_every_step(self, function: Callable[..., Any], variables: Sequence[Var]) -> Any:
        """Stacks `function(*variables)` as the loop would, for variables that the schedule knows."""
        part = self._body.computing(variables)
        read = {*part.outputs, *(var for equation in part.equations for var in equation.invars)}
        values = {var: self._graph.static(outer) for var, outer in self._static.items() if var in read}
        part, xs = dataclasses.replace(part, inputs=tuple(values)), [v for v in self._loop.xs if v in values]

        def stacked(*arrays: Any) -> Any:
            given = dict(zip(values, arrays))
            step = lambda _, now: (None, function(*part(*(given | dict(zip(xs, now))).values())))
            return lax.scan(step, None, [given[var] for var in xs], self._loop.length)[1]

        with jax.core.eval_context():
            return jax.tree.map(np.asarray, jax.jit(stacked, compiler_options=_RUN_ONCE)(*values.values()))

    def positions(self, accesses: Sequence[JaxprEqn]) -> list[np.ndarray]:
        """For each equation, the numbers of the elements that it touches, by step in the order of running."""

        def touched(*values: Any) -> list[Any]:
            indices = iter(values)
            return [_touched(e, *(next(indices) for _ in indices_of(e))) for e in accesses]

        found = self.at_every_step(touched, [var for access in accesses for var in indices_of(access)])
        return [each.astype(np.int64)[:: -1 if self._loop.reverse else 1] for each in found]

    def where_read(self, var: Var, positions: np.ndarray) -> np.ndarray:
        """A read's positions, with `UNREAD` at first steps that mask it: `where(t > 0, x[t - 1], 0)`."""
        positions = positions.copy()
        for turn in range(min(self._loop.length - 1, MAX_LAG)):
            if not self.ignores(turn, var, NONE, self._loop.body.outputs):
                break
            positions[turn] = UNREAD
        return positions

    def ignores(self, turn: int, var: Var, known: Mask, results: Sequence[Var]) -> bool:
        """Whether, by constant masks, one step's `results` need only the `known` elements of a variable."""
        step, xs = -1 - turn if self._loop.reverse else turn, self._loop.xs
        values = {v: self._graph.static(outer)[step if v in xs else ...] for v, outer in self._static.items()}
        body = self._body.given(values).computing(results)
        found = reached(body.equations, Graph(body), {var: known})
        return all(found.get(result, ALL) is ALL for result in results)
