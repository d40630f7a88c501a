"""Carries `Form`s forward through affine equations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis import axes
from ppl._src.analysis.layout import Layout, layout_of, on_element_numbers
from ppl._src.density.integrate.gaussian.indexing import compact, numbered, picked
from ppl._src.density.integrate.gaussian.limits import require_room
from ppl._src.density.integrate.gaussian.terms import Form, Lookup, Term, summed
from ppl._src.ir.compat import vary_like
from ppl._src.ir.graph import Graph, evaluate
from ppl._src.ir.program import bind
from ppl._src.ir.storing import MOST_FUSED, stored

SUMS = ("add", "add_any", "sub")
_PRODUCTS = ("mul", "dot_general", "conv_general_dilated")
_COLUMNS = 50  # the `einsum` label of a term's last axis


class Propagation:
    """The affine forms of a region's variables.

    `known` has the values of the coefficients. Such a variable is never read as a form.
    """

    def __init__(self, graph: Graph, sources: Sequence[Var], known: Mapping[Var, Any], dtype: Any) -> None:
        self._graph, self._known, self._dtype = graph, known, dtype
        self._is_unrolled = False
        self.forms: dict[Var, Form] = {}
        self._depths: dict[Var, int] = {}  # steps since a form was stored
        for var in sources:
            ones = jnp.ones((1,) * (var.aval.ndim + 1), dtype)
            self.forms[var] = Form(None, [Term.of(var, numbered((*var.aval.shape, 1)), ones)])

    def join(self, sources: Sequence[Var], is_dense: bool) -> Var:
        """Makes one source of these. If it `is_dense`, each form has one term for it, over all its draws."""
        self._is_unrolled = True
        sizes = [var.aval.size for var in sources]
        joined, count = Var(sources[0].aval.update(shape=(sum(sizes),))), sum(sizes)
        for var, own in zip(sources, np.split(np.arange(count), np.cumsum(sizes)[:-1])):
            own, lead = own.reshape(*var.aval.shape, 1), (1,) * var.aval.ndim
            index = numbered((*lead, count)) if is_dense else own
            weights = own == index if is_dense else np.ones((*lead, 1))
            self.forms[var] = Form(None, [Term.of(joined, index, jnp.asarray(weights, self._dtype))])
        return joined

    def read(self, var: Var) -> Form:
        return Form(self._known[var], ()) if var in self._known else self.forms[var]

    def run(self, equation: JaxprEqn) -> None:
        operands, layout = list(map(self.read, equation.invars)), layout_of(equation, self._graph)
        terms = (self._term(equation, layout, i, t) for i, form in enumerate(operands) for t in form.terms)
        (result,), form = equation.outvars, Form(self._offset(equation, operands), summed(terms))
        depth = 1 + max(self._depths.get(var, 0) for var in equation.invars)
        self._depths[result] = depth % MOST_FUSED
        self.forms[result] = _stored(form) if depth == MOST_FUSED and self._is_unrolled else form

    def _values(self, equation: JaxprEqn) -> list[Any]:
        zero = lambda aval: vary_like(jnp.zeros(aval.shape, aval.dtype), aval)
        offsets = (self.read(var).offset for var in equation.invars)
        return [zero(var.aval) if value is None else value for var, value in zip(equation.invars, offsets)]

    def _offset(self, equation: JaxprEqn, operands: Sequence[Form]) -> Any:
        name = equation.primitive.name
        if name == "stop_gradient":  # the weights do not stop it either
            return operands[0].offset
        is_zero = [form.offset is None for form in operands]
        fills = name == "gather" and equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        if all(is_zero) or (any(is_zero) and name in (*_PRODUCTS, "div", "gather") and not fills):
            return None
        return bind(equation, self._values(equation))[0]

    def _coefficient(self, var: Var) -> Any:
        """The variable's value, with each axis that only repeats cut to length one."""
        window = (slice(None if axes.varies_along(self._graph, var, a) else 1) for a in range(var.aval.ndim))
        return self._known[var][tuple(window)]

    def _term(self, equation: JaxprEqn, layout: Layout | None, position: int, term: Term) -> Term:
        name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name == "broadcast_in_dim":
            kept = params["broadcast_dimensions"]
            added = [axis for axis in range(result.ndim) if axis not in kept]
            return term.moved(lambda rows: np.expand_dims(rows.transpose(np.argsort(kept).tolist()), added))
        if layout:
            return term.moved(lambda rows: _rearranged(layout, position, rows))
        if any(var.aval.dtype.kind == "c" for var in (*equation.invars, *equation.outvars)):
            return self._mixed(equation, position, term)
        if name in (*SUMS, "neg", "convert_element_type", "mul", "div", "select_n"):
            if term.index_of.ndim < result.ndim:
                term = term.moved(lambda rows: rows.reshape((1,) * result.ndim))
            return self._elementwise(equation, position, term)
        if name == "reduce_sum":
            labels = list(range(equation.invars[0].aval.ndim))
            kept = [label for label in labels if label not in params["axes"]]
            return _contracted(
                term, equation.invars[0].aval.shape, labels, kept, jnp.ones((), self._dtype), []
            )
        if name == "dot_general":
            sides, kept = _labels(equation)
            factor = self._coefficient(equation.invars[1 - position]).astype(self._dtype)
            shape = equation.invars[position].aval.shape
            return _contracted(term, shape, sides[position], kept, factor, sides[1 - position])
        looked_up = self._looked_up(equation, term) if name == "gather" else None
        return looked_up or self._mixed(equation, position, term)

    def _elementwise(self, equation: JaxprEqn, position: int, term: Term) -> Term:
        name = equation.primitive.name
        if name == "select_n":
            chosen = self._coefficient(equation.invars[0]).astype(jnp.int32) == position - 1
            return _reweighted(term, lambda weights, chosen: jnp.where(chosen, weights, 0), chosen)
        if name in ("mul", "div"):
            factor = self._coefficient(equation.invars[1 - position]).astype(self._dtype)
            return _reweighted(term, jnp.multiply if name == "mul" else jnp.divide, factor)
        is_negated = name == "neg" or (name == "sub" and position == 1)
        return dataclasses.replace(term, weights=-term.weights) if is_negated else term

    def _linear_part(self, equation: JaxprEqn, position: int, weights: Any) -> Any:
        """The equation's linear map of one operand, applied to each column of the weights."""
        values, aval = self._values(equation), equation.invars[position].aval
        for shape in (aval.shape, equation.outvars[0].aval.shape):
            require_room(*shape, weights.shape[-1])
        apply = lambda x: bind(equation, [*values[:position], x, *values[position + 1 :]])[0]
        slope = lambda column: jax.jvp(apply, [values[position]], [vary_like(column, aval)])[1]
        columns = jnp.broadcast_to(weights.astype(aval.dtype), (*aval.shape, weights.shape[-1]))
        weights = jax.vmap(slope, -1, -1)(columns)
        return weights if jnp.iscomplexobj(weights) else weights.astype(self._dtype)

    def _mixed(self, equation: JaxprEqn, position: int, term: Term) -> Term:
        """A term after any linear map. Each result reads all the draws along the axes that the map mixes."""
        shape, rank = equation.invars[position].aval.shape, equation.outvars[0].aval.ndim
        varying = [axis for axis, size in enumerate(term.index_of.shape) if size > 1]
        after = {axis: axes.axis_after(equation, self._graph, {position: axis}) for axis in varying}
        mixed = [axis for axis in varying if after[axis] is None]
        count = math.prod(shape[axis] for axis in mixed)
        require_room(*shape, count * term.width)
        place = numbered([size if axis in mixed else 1 for axis, size in enumerate(shape)])
        is_own = place[..., None, None] == jnp.arange(count)[:, None]
        weights = jnp.where(is_own, term.weight_array()[..., None, :], 0)
        weights = self._linear_part(equation, position, weights.reshape(*weights.shape[:-2], -1))
        labels = [rank + axis if after.get(axis) is None else after[axis] for axis in range(len(shape))]
        return Term.of(term.source, _gathered_index(term, labels, list(range(rank))), weights)

    def _looked_up(self, equation: JaxprEqn, term: Term) -> Term | None:
        """`u[group]` for a traced `group`, if it takes one index of each axis that it selects on."""
        operand, indices = equation.invars
        numbers, shape = equation.params["dimension_numbers"], operand.aval.shape
        parts = _index_parts(self._graph, indices)
        traced = {j: numbers.start_index_map[j] for j, p in enumerate(parts) if not self._graph.is_static(p)}
        if any(equation.params["slice_sizes"][axis] != 1 for axis in traced.values()):
            return None
        weights = self._linear_part(equation, 0, term.weight_array())
        # Where each result lies along the other axes shows when every traced index is zero.
        zeroed = np.zeros(indices.aval.shape, indices.aval.dtype)
        for j in set(range(len(parts))).difference(traced):
            zeroed[..., j] = self._graph.static(parts[j])[..., 0]
        index = term.index_array()
        others = [1 if axis in traced.values() else size for axis, size in enumerate(index.shape[:-1])]
        offsets = np.broadcast_to(numbered(others).astype(np.int32), shape)
        offsets = compact(evaluate(on_element_numbers(equation), [offsets, zeroed])[0])
        if list(index.shape[:-1]) == others:
            return Term.of(term.source, picked(index.reshape(-1, term.width), offsets), weights)
        sizes = [shape[axis] for axis in traced.values()]
        index = np.moveaxis(index, list(traced.values()), range(len(sizes)))
        table = np.broadcast_to(index, (*sizes, *index.shape[len(sizes) :])).reshape(math.prod(sizes), -1)
        chosen = [self._known[indices][..., j].ravel().astype(int) for j in traced]
        token = (*((parts[j], j if parts[j] is indices else 0) for j in traced), *sizes)
        lookup = Lookup(term.source, table, jnp.ravel_multi_index(chosen, sizes, mode="clip"), token)
        rows = np.expand_dims(numbered(indices.aval.shape[:-1]), numbers.offset_dims)
        first = (rows * table.shape[1] + offsets * term.width)[..., None]
        return Term.of(lookup, np.where(offsets[..., None] < 0, -1, first + np.arange(term.width)), weights)


def _stored(form: Form) -> Form:
    kept = lambda x: x if x is None else stored(x, x)[0]
    return Form(kept(form.offset), [dataclasses.replace(t, weights=kept(t.weights)) for t in form.terms])


def _index_parts(graph: Graph, indices: Var) -> list[Var]:
    """For each column of a gather's indices, the variable that it comes from."""
    maker, (*_, count) = graph.producer.get(indices), indices.aval.shape
    is_joined = maker and maker.primitive.name == "concatenate" and len(maker.invars) == count
    if maker and is_joined and all(part.aval.shape[-1] == 1 for part in maker.invars):
        return list(maker.invars)
    return [indices] * count


def _rearranged(layout: Layout, position: int, rows: np.ndarray) -> np.ndarray:
    arrays = [np.broadcast_to(rows if i == position else -1, shape) for i, shape in layout.shapes.items()]
    return layout.forward(arrays, -1)


def _reweighted(term: Term, combine: Callable[[Any, Any], Any], coefficient: Any) -> Term:
    if coefficient.size == 1:
        return dataclasses.replace(term, weights=combine(term.weights, coefficient.reshape(())))
    require_room(*np.broadcast_shapes(term.weights_of.shape, coefficient.shape), term.width)
    return term.with_weights(combine(term.weight_array(), coefficient[..., None]))


def _labels(product: JaxprEqn) -> tuple[list[list[int]], list[int]]:
    """A `dot_general` as an `einsum`: the labels of its operands' axes, and of its result's."""
    contracting, batch = product.params["dimension_numbers"]
    left, right = (var.aval.ndim for var in product.invars)
    paired = dict(zip((*contracting[1], *batch[1]), (*contracting[0], *batch[0])))
    labels = [list(range(left)), [paired.get(axis, left + axis) for axis in range(right)]]
    free = [label for side in (0, 1) for label in labels[side] if label not in paired.values()]
    return labels, [*batch[0], *free]


def _gathered_index(term: Term, labels: Sequence[Any], kept: Sequence[int]) -> np.ndarray:
    """The index for a result with the `kept` axes, each of whose elements reads all along the others."""
    index = term.index_array()
    order = [labels.index(label) for label in kept if label in labels]
    order += [axis for axis, label in enumerate(labels) if label not in kept]
    sizes = [index.shape[labels.index(label)] if label in labels else 1 for label in kept]
    return index.transpose(*order, len(labels)).reshape(*sizes, -1)


def _contracted(
    term: Term,
    shape: Sequence[int],
    labels: list[int],
    kept: list[int],
    factor: Any,
    factor_labels: list[int],
) -> Term:
    """A term summed along axes: its weights add up if the draws are the same, and else all are listed."""
    sizes: dict[int, int] = {_COLUMNS: term.width}
    operands: list[Any] = []
    for array, names in ((term.weight_array(), [*labels, _COLUMNS]), (factor, factor_labels)):
        long = {name: size for name, size in zip(names, array.shape) if size > 1 or name == _COLUMNS}
        operands += [array.reshape(tuple(long.values())), list(long)]
        sizes |= long
    lost = [(label, axis) for axis, label in enumerate(labels) if label not in kept]
    for label, axis in lost:
        if label not in sizes:
            operands += [jnp.ones(shape[axis], factor.dtype), [label]]
            sizes[label] = shape[axis]
    listed = [label for label, axis in lost if term.index_of.shape[axis] > 1]
    result = [*(label for label in kept if label in sizes), *listed, _COLUMNS]
    require_room(*(sizes[label] for label in result))
    weights = jnp.einsum(*operands, result, precision=lax.Precision.HIGHEST)
    weights = weights.reshape(*(sizes.get(label, 1) for label in kept), -1)
    return Term.of(term.source, _gathered_index(term, labels, kept), weights)
