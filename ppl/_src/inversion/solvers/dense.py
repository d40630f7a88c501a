"""Any affine map, by its matrix: sums of products, convolutions, transforms, several outputs at once.

Proves that every step is linear in the unknowns, and that they are as many as the given outputs. Axes
that the map treats index by index are kept out of the matrix, and where the coefficients do not vary along
them one matrix serves all indices. This is the last resort, with a size limit.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import axes, masks
from ppl._src.analysis.linearity import is_affine
from ppl._src.analysis.masks import Mask
from ppl._src.inversion import matrices
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.jacobian import MAX_DENSE_SIZE
from ppl._src.inversion.solvers.regions import Region, growing, offered
from ppl._src.inversion.terms import any_of, collapsed
from ppl._src.ir.compat import vary_like
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program, reachable

MAX_ENTRIES = 2**26  # in all the matrices together


def is_linear(derivation: Derivation, equation: JaxprEqn) -> bool:
    """Whether the equation is affine in its unknowns.

    A linear solve is left to its rule, which knows whether it is exact.
    """
    unknown = [var for var in equation.invars if not derivation.cells[var].top()]
    return equation.primitive.name != "custom_linear_solve" and is_affine(equation, unknown)


@dataclasses.dataclass(frozen=True)
class _Side:
    """A region's inputs or outputs, as an array [matrices, vectors for each, elements of a vector]."""

    variables: Sequence[Var]
    masks: Sequence[Mask]
    own: Sequence[dict[Var, int]]  # the axes with a matrix for each index
    shared: Sequence[dict[Var, int]]  # the axes with one matrix for all indices

    def _order(self, var: Var) -> list[int]:
        leading = [found[var] for found in (*self.own, *self.shared)]
        return [*leading, *(axis for axis in range(var.aval.ndim) if axis not in leading)]

    def _leading(self) -> list[int]:
        first = self.variables[0]
        return [
            math.prod(first.aval.shape[found[first]] for found in group) for group in (self.own, self.shared)
        ]

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        first = (0,) * (len(self.own) + len(self.shared))
        each = (
            masks.broadcast(m, v.aval.shape).transpose(self._order(v))[first]
            for v, m in zip(self.variables, self.masks)
        )
        return np.concatenate([np.ravel(mask) for mask in each])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self._leading(), int(self._chosen.sum()))

    def pack(self, arrays: Sequence[Any]) -> Any:
        full = (
            jnp.broadcast_to(a, v.aval.shape).transpose(self._order(v))
            for a, v in zip(arrays, self.variables)
        )
        joined = jnp.concatenate([array.reshape(*self._leading(), -1) for array in full], -1)
        return joined if self._chosen.all() else joined[..., np.flatnonzero(self._chosen)]

    def unpack(self, packed: Any) -> list[Any]:
        """The arrays that `packed` holds. Elements outside the masks are zero."""
        packed = jnp.broadcast_to(packed, self.shape)
        if not self._chosen.all():
            blank = jnp.zeros_like(packed, shape=(*self._leading(), len(self._chosen)))
            packed = blank.at[..., np.flatnonzero(self._chosen)].set(packed)
        stops = itertools.accumulate(var.aval.size // math.prod(self._leading()) for var in self.variables)
        pairs = zip(jnp.split(packed, list(stops)[:-1], -1), self.variables)
        return [
            part.reshape([v.aval.shape[axis] for axis in self._order(v)]).transpose(
                np.argsort(self._order(v)).tolist()
            )
            for part, v in pairs
        ]


def _coefficients_vary(region: Region, found: dict[Var, int]) -> bool:
    graph = region.derivation.graph
    for equation in region.equations:
        name, axis = equation.primitive.name, found[equation.outvars[0]]
        known = [var for var in equation.invars if var not in found]
        if name in ("mul", "div", "select_n"):
            factors = equation.invars[:1] if name == "select_n" else known
            varies = any(axes.varies_along(graph, var, axis) for var in factors)
        elif name == "dot_general":
            varies = axis < len(equation.params["dimension_numbers"][1][0])
        elif name == "triangular_solve":
            varies = axis < equation.outvars[0].aval.ndim - 2
        elif name == "gather":
            varies = axis not in equation.params["dimension_numbers"].offset_dims
        else:
            varies = name.startswith(("scatter", "dynamic_update"))
        if varies:
            return True
    return False


def _sides(region: Region, unknown: Sequence[Mask], given: Sequence[Mask]) -> tuple[_Side, _Side]:
    own: list[dict[Var, int]] = []
    shared: list[dict[Var, int]] = []
    for axis in range(min(var.aval.ndim for var in region.inputs)):
        sizes = {var.aval.shape[axis] for var in region.inputs}
        if len(sizes) > 1 or sizes == {1}:
            continue
        found = axes.followed(region.equations, region.derivation.graph, dict.fromkeys(region.inputs, axis))
        pairs = zip([*region.inputs, *region.outputs], [*unknown, *given])
        if found and all(mask.ndim == 0 or mask.shape[found[var]] == 1 for var, mask in pairs):
            (own if _coefficients_vary(region, found) else shared).append(found)
    return _Side(region.inputs, unknown, own, shared), _Side(region.outputs, given, own, shared)


def _square(derivation: Derivation, ends: Sequence[JaxprEqn]) -> Region | None:
    count, cells = sum(map(derivation.unconsumed, ends)), derivation.cells
    missing = functools.cache(lambda var: var.aval.size - masks.count(cells[var].known, var.aval.shape))
    is_drawn = lambda var: derivation.graph.maker(var, ["draw"], ())
    for region in growing(derivation, ends, functools.partial(is_linear, derivation), single=False):
        unknown = sum(map(missing, region.inputs))
        fits = unknown == count or (unknown < count and derivation.mode.has_surplus)
        if fits and all(is_float(v.aval) for v in (*region.inputs, *region.outputs)):
            return region
        if sum(missing(var) for var in region.inputs if is_drawn(var)) > count:
            break  # every larger region has these unknowns too
    return None


def _companions(derivation: Derivation, equation: JaxprEqn) -> list[JaxprEqn]:
    """The stalled linear equations that share unknowns with this one, directly or through each other."""
    graph, cells = derivation.graph, derivation.cells
    neighbours: dict[Var, list[Var]] = collections.defaultdict(list)

    def parents(var: Var) -> list[Var]:
        maker = graph.producer.get(var)
        found = (
            [v for v in maker.invars if not cells[v].top()] if maker and is_linear(derivation, maker) else []
        )
        for parent in found:
            neighbours[parent].append(var)
        neighbours[var] += found
        return found

    ends = [end for end in derivation.stalled if end is not equation and is_linear(derivation, end)]
    reachable([end.outvars[0] for end in (equation, *ends)], parents)
    joined = reachable(equation.outvars, neighbours.__getitem__)
    return [equation, *(end for end in ends if end.outvars[0] in joined)]


def _unsigned(program: Program) -> Program:
    """The program with nothing subtracted. Its matrix shows how large the terms that cancelled were."""
    swaps = {"sub": lax.add_p, "neg": lax.copy_p}
    swapped = (e.replace(primitive=swaps.get(e.primitive.name, e.primitive)) for e in program.equations)
    return dataclasses.replace(program, equations=tuple(swapped))


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    if not is_linear(derivation, equation):
        return False
    if equation.primitive.name == "select_n" and any(derivation.cells[v].top() for v in equation.invars[1:]):
        return False  # it is flat wherever it picks the known case
    region = _square(derivation, [equation])
    if region is None and equation not in derivation.fruitless:
        group = _companions(derivation, equation)
        region = _square(derivation, group) if len(group) > 1 else None
        derivation.fruitless.update(() if region else group)
    if region is None or region.is_declined:
        return False
    cells, name = [derivation.cells[var] for var in region.inputs], equation.primitive.name
    given = [offered(derivation, end) for end in region.ends]
    inputs, outputs = _sides(region, [masks.without(masks.ALL, cell.known) for cell in cells], given)
    count, vectors, size = inputs.shape
    width = outputs.shape[2]
    if inputs.shape != outputs.shape and not (derivation.mode.has_surplus and size < width):
        return False
    if derivation.may_be_discrete(region.inputs):
        derivation.decline(equation, f"`{name}` mixes the elements of a draw that has no density in volume")
        return False
    if size > MAX_DENSE_SIZE or count * size * width > MAX_ENTRIES:
        reason = (
            f"`{name}` ends a linear map that needs {count} dense {size}-by-{width} matrices; the limit is"
            f" a side of {MAX_DENSE_SIZE} and {MAX_ENTRIES} entries in all"
        )
        derivation.decline(equation, reason, "Write a recurrence with `lax.scan`, or use ppl.custom_inverse.")
        return False

    results, leaves = [derivation.cells[var] for var in region.outputs], region.leaf_values
    y = outputs.pack([cell.value for cell in results])

    def affine(program: Program, leaves: Sequence[Any], packed: Any) -> Any:
        xs = (
            masks.select(c.known, c.value, x.astype(c.aval.dtype))
            for c, x in zip(cells, inputs.unpack(packed))
        )
        return outputs.pack(program(*(vary_like(x, c.aval) for x, c in zip(xs, cells)), *leaves))

    # The vectors that share a matrix carry its basis vectors, so few passes read all of it.
    passes = -(-size // vectors)
    origin = jnp.zeros_like(y[..., :size])
    basis = jnp.eye(passes * vectors, size, dtype=y.dtype).reshape(passes, 1, vectors, size) + origin

    def read(program: Program, leaves: Sequence[Any]) -> tuple[Any, Any]:
        offset, linear = jax.linearize(functools.partial(affine, program, leaves), origin)
        return offset, jax.vmap(linear, out_axes=1)(basis).reshape(count, passes * vectors, width)[:, :size]

    offset, matrix = read(region.program, leaves)
    magnitudes = [jnp.abs(v) if is_float(v) else v for v in lax.stop_gradient(leaves)]
    sizes = read(_unsigned(region.program), magnitudes)[1]
    y, terms = y - offset, outputs.pack([collapsed(cell.terms) for cell in results])[..., :size]
    if size < width:  # the least-squares solution, which the caller checks
        onto = jnp.linalg.qr(lax.stop_gradient(matrix).mT)[0]
        times = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
        matrix, y, sizes = times(matrix, onto), times(y, onto), times(jnp.abs(sizes), jnp.abs(onto))
    # A causal map is solved in reverse order, in which its LU has nothing to pivot.
    is_causal = ~jnp.tril(matrix, -1).any((1, 2), keepdims=True)
    turned = lambda array, *axes: jnp.where(is_causal, jnp.flip(array, axes), array)
    solved, log_determinant = matrices.solve(turned(matrix, 1, 2), turned(y, 2), turned(sizes, 1, 2))
    solved = turned(solved, 2)

    terms -= log_determinant[:, None, None] / size
    flags: Sequence[Any] = [None] * len(cells)
    if any(cell.outside is not None for cell in results):
        packed = outputs.pack([False if cell.outside is None else cell.outside for cell in results])
        flags = inputs.unpack(packed.any(-1, keepdims=True))
    wording = Wording(f"solve by a dense {size}-by-{width} matrix: it is linear", "-log|det| for each vector")
    doubt = derivation.stand_ins(region.leaves)
    for end in region.ends:
        derivation.consume(end, derivation.unconsumed(end))
    for var, mask, x, term, flag in zip(
        region.inputs, inputs.masks, inputs.unpack(solved), inputs.unpack(terms), flags
    ):
        derivation.consume(equation, -masks.count(mask, var.aval.shape))
        derivation.recover(
            equation, var, mask, x.astype(var.aval.dtype), (term,), any_of([flag, doubt]), wording
        )
    return True
