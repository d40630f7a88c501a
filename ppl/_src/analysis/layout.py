"""Where each element goes in an equation that only moves elements about.

Common primitives have a direct route in both directions, so that derived code needs no gather.
The rest are run once on element numbers.
"""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.ir.compat import opened
from ppl._src.ir.graph import Graph, evaluate
from ppl._src.ir.primitives import IDENTITIES

Window = tuple[slice, ...]
Transport = Callable[[Any], Any]


class Layout(abc.ABC):
    """The element map of an equation with one output. `operands` are the positions of its data."""

    def __init__(self, equation: JaxprEqn, operands: Sequence[int]) -> None:
        self.operands = operands
        self.shapes = {i: equation.invars[i].aval.shape for i in operands}
        self.shape = equation.outvars[0].aval.shape

    @abc.abstractmethod
    def forward(self, arrays: Sequence[np.ndarray], fill: Any) -> np.ndarray:
        """Moves one NumPy array for each data operand; `fill` goes where no operand's element lands."""

    @abc.abstractmethod
    def backward(self, operand: int, offered: Mask) -> tuple[Mask, Transport]:
        """The elements of an operand that the `offered` output elements reveal, and a way to fetch them."""

    def reach(self, known: Sequence[Mask]) -> Mask:
        """The output elements that follow from these elements of the data operands."""
        if all(mask is ALL for mask in known):
            return ALL
        if all(mask is NONE for mask in known) and not isinstance(self, _Indexed):
            return NONE
        return masks.tidy(
            self.forward([np.broadcast_to(m, s) for m, s in zip(known, self.shapes.values())], True)
        )

    def _carry(self, offered: Mask, move: Transport) -> Mask:
        return ALL if offered is ALL else masks.tidy(move(np.broadcast_to(offered, self.shape)))


class _Rearranged(Layout):
    """Every element appears exactly once. `there` and `back` work on NumPy and JAX arrays alike."""

    def __init__(self, equation: JaxprEqn, there: Transport, back: Transport) -> None:
        super().__init__(equation, [0])
        self._there, self._back = there, back

    def forward(self, arrays: Sequence[np.ndarray], fill: Any) -> np.ndarray:
        return self._there(arrays[0])

    def backward(self, operand: int, offered: Mask) -> tuple[Mask, Transport]:
        return self._carry(offered, self._back), self._back


class _Joined(Layout):
    """The operands lie side by side along one axis."""

    def __init__(self, equation: JaxprEqn, axis: int, join: Callable[..., np.ndarray]) -> None:
        super().__init__(equation, range(len(equation.invars)))
        self._axis, self._join = axis, join
        widths = (1 if join is np.stack else shape[axis] for shape in self.shapes.values())
        self._edges = list(itertools.accumulate(widths, initial=0))

    def forward(self, arrays: Sequence[np.ndarray], fill: Any) -> np.ndarray:
        return self._join(arrays, self._axis)

    def backward(self, operand: int, offered: Mask) -> tuple[Mask, Transport]:
        window = (slice(None),) * self._axis + (slice(*self._edges[operand : operand + 2]),)
        cut = lambda array: array[window].reshape(self.shapes[operand])
        return self._carry(offered, cut), cut


class _Sliced(Layout):
    def __init__(self, equation: JaxprEqn) -> None:
        super().__init__(equation, [0])
        params = equation.params
        steps = params["strides"] or [1] * len(self.shape)
        self._window: Window = tuple(map(slice, params["start_indices"], params["limit_indices"], steps))

    def forward(self, arrays: Sequence[np.ndarray], fill: Any) -> np.ndarray:
        return arrays[0][self._window]

    def backward(self, operand: int, offered: Mask) -> tuple[Mask, Transport]:
        whole = self.shapes[0]
        # Axes that are taken whole stay compressed, so a long batch axis costs nothing.
        kept = [
            part == size and np.shape(offered)[i : i + 1] in ((), (1,))
            for i, (part, size) in enumerate(zip(self.shape, whole))
        ]
        revealed = np.zeros([1 if keep else size for keep, size in zip(kept, whole)], bool)
        revealed[tuple(slice(None) if keep else cut for keep, cut in zip(kept, self._window))] = offered
        padding = [
            (cut.start, size - cut.start - (part - 1) * cut.step - 1, cut.step - 1)
            for cut, part, size in zip(self._window, self.shape, whole)
        ]
        return masks.tidy(revealed), lambda array: lax.pad(array, np.zeros((), array.dtype), padding)


class _Selected(Layout):
    """The layout of a `select_n` with a static choice."""

    def __init__(self, equation: JaxprEqn, graph: Graph) -> None:
        super().__init__(equation, range(1, len(equation.invars)))
        self._choice = lambda: graph.static(equation.invars[0])

    def forward(self, arrays: Sequence[np.ndarray], fill: Any) -> np.ndarray:
        choice = np.broadcast_to(self._choice(), self.shape)
        return np.select([choice == i for i in range(len(arrays))], arrays, arrays[0])

    def backward(self, operand: int, offered: Mask) -> tuple[Mask, Transport]:
        return masks.both(offered, masks.tidy(self._choice() == operand - 1)), lambda array: array


class _Indexed(Layout):
    def __init__(self, equation: JaxprEqn, graph: Graph) -> None:
        super().__init__(equation, _MOVED[equation.primitive.name])
        self._equation, self._graph = equation, graph
        self._starts = list(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))

    @functools.cached_property
    def sources(self) -> np.ndarray:
        """For each output element, its number among all the data operands' elements, or -1."""
        equation = self._equation
        numbers = {
            i: np.arange(start, stop, dtype=np.int32).reshape(self.shapes[i])
            for i, (start, stop) in zip(self.operands, itertools.pairwise(self._starts))
        }
        operands = [
            numbers[i] if i in numbers else self._graph.static(v) for i, v in enumerate(equation.invars)
        ]
        return np.asarray(evaluate(on_element_numbers(equation), operands)[0])

    def forward(self, arrays: Sequence[np.ndarray], fill: Any) -> np.ndarray:
        pool = np.concatenate([*(array.ravel() for array in arrays), np.array([fill], arrays[0].dtype)])
        return pool[self.sources]

    def reach(self, known: Sequence[Mask]) -> Mask:
        can_fill = self._equation.primitive.name == "gather"
        return NONE if all(mask is NONE for mask in known) and not can_fill else super().reach(known)

    def backward(self, operand: int, offered: Mask) -> tuple[Mask, Transport]:
        start, shape = self._starts[list(self.operands).index(operand)], self.shapes[operand]
        sources = self.sources.ravel() - start
        places = np.flatnonzero(
            np.broadcast_to(offered, self.shape).ravel() & (sources >= 0) & (sources < math.prod(shape))
        )
        index = np.full(math.prod(shape), -1, np.int32)
        index[sources[places]] = places  # of an element's several copies, one is used
        fetch = lambda array: jnp.ravel(array)[np.maximum(index, 0).reshape(shape)]
        return masks.tidy(index.reshape(shape) >= 0), fetch


class _Padded(_Indexed):
    """Plain padding, which can go forward without numbering the elements."""

    def forward(self, arrays: Sequence[np.ndarray], fill: Any) -> np.ndarray:
        widths = [edges[:2] for edges in self._equation.params["padding_config"]]
        varies = (stride or any(edges) for stride, edges in zip(arrays[0].strides, widths))
        distinct = arrays[0][tuple(slice(None) if flag else slice(1) for flag in varies)]
        return np.broadcast_to(np.pad(distinct, widths, constant_values=arrays[1]), self.shape)


# The operands that hold data, for primitives with no direct route. Any others hold indices.
_MOVED = {
    **dict.fromkeys(["broadcast_in_dim", "reshape", "tile", "gather", "dynamic_slice"], (0,)),
    **dict.fromkeys(["pad", "dynamic_update_slice"], (0, 1)),
    "scatter": (0, 2),
}
_REDUCTIONS = {"reduce_sum", "reduce_prod", "reduce_max", "reduce_min"}  # over axes of length one
LAYOUT_PRIMITIVES = {
    *("squeeze", "transpose", "rev", "concatenate", "stack", "slice", "select_n"),
    *_MOVED,
    *_REDUCTIONS,
    *IDENTITIES,
}


def on_element_numbers(equation: JaxprEqn) -> JaxprEqn:
    """The same equation for int32 data, with -1 where a gather runs out of bounds."""
    moved = _MOVED[equation.primitive.name]
    retyped = lambda var: type(var)(var.aval.update(dtype=np.dtype(np.int32), weak_type=False))
    params = equation.params | ({"fill_value": -1} if "fill_value" in equation.params else {})
    if "update_jaxpr" in params:
        params |= {"update_jaxpr": None, "update_consts": ()}
    operands = [retyped(var) if i in moved else var for i, var in enumerate(equation.invars)]
    return equation.replace(invars=operands, outvars=[retyped(equation.outvars[0])], params=params)


def moved_operands(equation: JaxprEqn) -> Sequence[int]:
    """The data operands of an indexing primitive, whether or not its indices are static."""
    update = equation.params.get("update_jaxpr")
    if update is not None and opened(update)[0].eqns:  # `x.at[i].apply(f)` computes as well
        return ()
    return _MOVED.get(equation.primitive.name, ())


def layout_of(equation: JaxprEqn, graph: Graph) -> Layout | None:
    """The equation's layout; None unless it only moves elements, to places known at trace time."""
    name, params = equation.primitive.name, equation.params
    if name not in LAYOUT_PRIMITIVES or len(equation.outvars) != 1:
        return None
    before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    keeps_order = (
        name in IDENTITIES
        or name in _REDUCTIONS
        or name in ("squeeze", "tile")
        or (name == "reshape" and params["dimensions"] is None)
        or (
            name == "broadcast_in_dim"
            and list(params["broadcast_dimensions"]) == sorted(params["broadcast_dimensions"])
        )
    )
    if keeps_order and math.prod(before) == math.prod(after):
        return _Rearranged(equation, lambda x: x.reshape(after), lambda x: x.reshape(before))
    if name == "transpose":
        order = params["permutation"]
        return _Rearranged(equation, lambda x: x.transpose(order), lambda x: x.transpose(*np.argsort(order)))
    if name == "rev":
        flip = lambda x: (np if isinstance(x, np.ndarray) else jnp).flip(x, params["dimensions"])
        return _Rearranged(equation, flip, flip)
    if name == "concatenate":
        return _Joined(equation, params["dimension"], np.concatenate)
    if name == "stack":
        return _Joined(equation, params["axis"], np.stack)
    if name == "slice":
        return _Sliced(equation)
    if name == "select_n":
        return _Selected(equation, graph) if graph.is_static(equation.invars[0]) else None
    if name == "pad" and before and all(min(edges) >= 0 == edges[2] for edges in params["padding_config"]):
        return _Padded(equation, graph)
    moved = moved_operands(equation)
    if moved and all(graph.is_static(var) for i, var in enumerate(equation.invars) if i not in moved):
        return _Indexed(equation, graph)
    return None
