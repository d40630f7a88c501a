"""Takes reshaping, slicing and picking out from between a draw and the step that loses its information.

Independent elements that are moved about have the law of a new draw, whose parameters are moved likewise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.layout import layout_of, moved_operands
from ppl._src.analysis.masks import ALL
from ppl._src.analysis.narrow import bind_elementwise
from ppl._src.density.draws import for_each_call
from ppl._src.density.measures.finding import (
    is_private,
    pushforward,
)
from ppl._src.density.measures.pushforward import Pushforward
from ppl._src.density.model import Model, is_elementwise
from ppl._src.ir.flatten import Builder
from ppl._src.ir.indices import clipping, fills
from ppl._src.ir.markers import custom_inverse_p, draw_p
from ppl._src.ir.matching import vocabulary
from ppl._src.ir.primitives import (
    COMPARISONS,
    CUMULATIVE,
    IDENTITIES,
    READING,
    REARRANGING,
    REDUCING,
    indices_of,
)
from ppl._src.ir.program import attributed_to, bind
from ppl._src.ir.rewriting import Offer
from ppl._src.laws.derived import subkey, unsampled

_JOINING = ("concatenate", "stack")
_LOSSY = {
    *("max", "min", "clamp", "floor", "ceil", "round", "sign", "rem", "abs", "square", "sin", "cos"),
    *COMPARISONS,
}
_LOSSY |= {"select_n", "cond", "reduce_max", "reduce_min", "sort"}


def _movable(model: Model, var: Var, *readers: JaxprEqn) -> Pushforward | None:
    """The variable as a pushforward whose law and steps hold for any shape.

    A label gives None, since it can be summed out where it is, unless it is about to be added up.
    """
    noise = pushforward(model, var, model.cone(*readers))
    ranks = noise.base.parameter_ranks if noise else None
    if noise is None or ranks is None or any(ranks) or not (noise.base.takes_floats or ranks):
        return None
    if (
        noise.base.discrete
        and noise.map.intervals[noise.map.source].high < np.inf
        and not _is_reduced(model, readers)
    ):
        return None
    return noise if all(e.primitive is not custom_inverse_p for e in noise.map.steps) else None


def _is_reduced(model: Model, readers: Sequence[JaxprEqn]) -> bool:
    """Whether elements that the readers only move go on to be added up, with no draw or loop between."""
    moves = all(step.primitive.name in (*REARRANGING, *READING) for step in readers)
    passes = lambda step: is_elementwise(step) or step.primitive.name in (*REARRANGING, *CUMULATIVE)
    reached = model.downstream((step.outvars[0] for step in readers), passes) if moves else ()
    return any(step and step.primitive.name in REDUCING for var in reached for step in model.readers[var])


def _inputs(noise: Pushforward) -> list[Var]:
    return [*noise.draw.invars[1:], *noise.map.known]


def _spread(noise: Pushforward, values: Sequence[Any]) -> list[Any]:
    """The values of `_inputs`, each as a scalar or with the pushforward's whole shape."""
    count, shape = len(noise.draw.invars) - 1, noise.aval.shape
    whole = lambda x, *arrays: [jnp.broadcast_to(array, x.shape) for array in arrays]
    full = for_each_call(whole, noise.draw.params["in_axes"], jnp.zeros(shape), values[:count])
    full += [jnp.broadcast_to(array, shape) for array in values[count:]]
    return [jnp.reshape(old, ()) if np.size(old) == 1 else new for old, new in zip(values, full)]


def _redrawn(noise: Pushforward, key: Any, values: Sequence[Any], shape: tuple[int, ...]) -> Any:
    count, source = len(noise.draw.invars) - 1, noise.map.source
    mark = unsampled(noise.base, source.aval.update(shape=shape))
    known = dict(zip(_inputs(noise)[count:], values[count:]))
    with attributed_to(noise.draw):
        (known[source],) = draw_p.bind(key, *values[:count], mark=mark, in_axes=())
    for step in noise.map.steps:
        operands = [known[var] for var in step.invars]
        is_identity = step.primitive.name in IDENTITIES and step.primitive.name != "stop_gradient"
        known[step.outvars[0]] = (
            operands[0] if is_identity else bind_elementwise(step, operands, spread=False)
        )
    return known[noise.map.result]


def _moved(
    noise: Pushforward, move: Callable[[Any], Any], shape: tuple[int, ...], key: Any, *values: Any
) -> Any:
    return _redrawn(noise, key, [move(x) if x.ndim else x for x in _spread(noise, values)], shape)


def _reads_once(model: Model, var: Var, readers: Sequence[JaxprEqn | None]) -> bool:
    """Whether the readers only rearrange, and no two of their elements are the same one."""
    if not all(e and e.primitive.name in REARRANGING and layout_of(e, model.graph) for e in readers):
        return False
    sizes = [e.outvars[0].aval.size for e in readers]  # type: ignore[union-attr]
    if len(readers) == 1 or sum(sizes) > var.aval.size:
        return 0 < sum(sizes) <= var.aval.size
    reads = np.zeros(var.aval.shape, np.int8)
    for reader in readers:
        reads += layout_of(reader, model.graph).backward(0, ALL)[0]  # type: ignore[union-attr,arg-type]
    return bool(reads.max() <= 1)


def into_draw(model: Model, equation: JaxprEqn) -> Offer:
    operand = equation.invars[0]
    readers = list(model.readers[operand])
    if readers[0] is not equation or not _reads_once(model, operand, readers):
        return None
    if (noise := _movable(model, operand, *readers)) is None:
        return None
    # A choice between draws is scored first, since the other draws may not be movable.
    cases = (var for step in noise.map.steps if step.primitive.name == "select_n" for var in step.invars[1:])
    if any(var in noise.parameters and var in model.varying and model.only_reader(var) for var in cases):
        return None

    def parts(key: Any, *values: Any) -> list[Any]:
        moves = ((lambda x, e=e: bind(e, [x])[0], e.outvars[0].aval.shape) for e in readers)
        return [_moved(noise, *move, subkey([key], i), *values) for i, move in enumerate(moves)]

    builder = Builder()
    made = builder.call(parts, [noise.draw.invars[0], *_inputs(noise)], equation.source_info)
    return model.define(builder, {reader.outvars[0]: var for reader, var in zip(readers, made)})


def ahead_of_layout(model: Model, equation: JaxprEqn) -> Offer:
    """An elementwise step on joined or rearranged draws is made on each, before they are joined."""
    shape = equation.outvars[0].aval.shape
    for index, var in enumerate(equation.invars):
        while model.only_reader(var) and (alias := model.graph.maker(var, ["copy"], ())):
            (var,) = alias.invars
        maker = model.graph.maker(var, (*_JOINING, *REARRANGING), ())
        layout = maker and model.only_reader(var) and layout_of(maker, model.graph)
        if (
            not maker
            or not layout
            or var.aval.shape != shape
            or sum(v.aval.size for v in maker.invars) != var.aval.size
        ):
            continue
        cone = model.cone(maker)
        if not any(pushforward(model, part, cone) for part in maker.invars):
            continue
        others = (other for other in equation.invars if other is not equation.invars[index])
        if len(maker.invars) == 1 and any(_movable(model, other, equation) for other in others):
            continue  # `into_draw` would move the layout back

        def stepped(*values: Any, index: int = index, maker: Any = maker, layout: Any = layout) -> Any:
            operands, results = values[: len(equation.invars)], []
            for i, part in enumerate(values[len(equation.invars) :]):
                back = layout.backward(i, ALL)[1]
                own = [back(jnp.broadcast_to(x, shape)) if x.size > 1 else x.reshape(()) for x in operands]
                results.append(
                    bind_elementwise(equation, [*own[:index], part, *own[index + 1 :]], spread=False)
                )
            return bind(maker, results)

        return model.rewrite(equation, stepped, [*equation.invars, *maker.invars])
    return None


def for_each_case(model: Model, equation: JaxprEqn) -> Offer:
    """Cases of a `select` that share a draw get one each, since only one case of an element is ever seen."""
    choice, *cases = equation.invars
    noises = [_movable(model, case, equation) for case in cases]
    drawn = [noise.draw for noise in noises if noise]
    operands = [
        [noise.draw.invars[0], *_inputs(noise)] if noise else [case] for noise, case in zip(noises, cases)
    ]
    flat = [choice, *(var for own in operands for var in own)]
    if len(set(drawn)) == len(drawn) or not {d.outvars[0] for d in drawn}.isdisjoint(_behind(model, flat)):
        return None

    def apart(choice: Any, *values: Any) -> Any:
        rest, made = iter(values), []
        for index, (noise, own) in enumerate(zip(noises, operands)):
            first, *others = (next(rest) for _ in own)
            made.append(
                _moved(noise, lambda x: x, noise.aval.shape, subkey([first], index), *others)
                if noise
                else first
            )
        return lax.select_n(choice, *made)

    return model.rewrite(equation, apart, flat)


def _picks_apart(model: Model, equation: JaxprEqn) -> bool:
    """Whether no element can be picked twice, whatever the indices are."""
    if equation.primitive.name == "dynamic_slice":
        return True
    numbers, indices = equation.params["dimension_numbers"], equation.invars[1]
    free = [
        a
        for a, n in enumerate(indices.aval.shape[:-1])
        if n > 1 and a not in numbers.start_indices_batching_dims
    ]
    joined = model.graph.maker(indices, ["concatenate"], ("copy", "convert_element_type"))
    if not free or joined is None or joined.params["dimension"] != indices.aval.ndim - 1:
        return not free
    for axis, column in zip(numbers.start_index_map, joined.invars):
        if column.aval.shape[-1] == 1 == equation.params["slice_sizes"][axis] and model.graph.is_static(
            column
        ):
            places = model.graph.static(column).clip(0, equation.invars[0].aval.shape[axis] - 1)
            if np.unique(places).size == places.size:
                return True
    return False


def picked(model: Model, equation: JaxprEqn) -> Offer:
    """`components[label]`, where each component is a draw: the others integrate to one."""
    (source, *indices), (result,) = equation.invars, equation.outvars
    if not model.only_reader(source) or not _picks_apart(model, equation):
        return None
    if fills(equation) and source in model.varying:
        return _with_fill_apart(model, equation)
    joined, parts, axis = model.graph.maker(source, _JOINING, ()), [source], 0
    if joined:
        parts, axis = joined.invars, joined.params.get("axis", joined.params.get("dimension"))
        sizes = equation.params["slice_sizes"]
        if len(parts) != source.aval.shape[axis] or sizes[axis] != 1 or len(set(parts)) < len(parts):
            return None
        if all(part.aval.size == result.aval.size == math.prod(sizes) for part in parts):
            return _picked_whole(model, equation, parts, axis)
    noises = [_movable(model, part, equation, *filter(None, [joined])) for part in parts]
    drawn = [noise.draw for noise in noises if noise]
    if not drawn or len(set(drawn)) < len(drawn):
        return None
    operands = [
        [noise.draw.invars[0], *_inputs(noise)] if noise else [part] for noise, part in zip(noises, parts)
    ]
    if not {d.outvars[0] for d in drawn}.isdisjoint(
        _behind(model, [v for o in operands for v in o] + indices)
    ):
        return None

    def chosen(*values: Any) -> Any:
        rest = iter(values[len(indices) :])

        def pick(array: Any) -> Any:
            array = jnp.expand_dims(array, axis) if array.ndim < source.aval.ndim else array
            return bind(
                clipping(equation), [jnp.broadcast_to(array, source.aval.shape), *values[: len(indices)]]
            )[0]

        cases = []
        for noise, own in zip(noises, operands):
            given = [next(rest) for _ in own]
            cases.append(_moved(noise, pick, result.aval.shape, *given) if noise else pick(*given))
        return (
            lax.select_n(pick(lax.broadcasted_iota(jnp.int32, source.aval.shape, axis)), *cases)
            if joined
            else cases
        )

    return model.rewrite(equation, chosen, [*indices, *(var for own in operands for var in own)])


def _with_fill_apart(model: Model, equation: JaxprEqn) -> Offer:
    """A read that gives a fill value out of range is a clipped read, and a choice between the two."""
    fill, params = equation.params["fill_value"], equation.params
    if fill is None or model.graph.is_static(equation.invars[1]):
        return None

    def chosen(source: Any, indices: Any) -> list[Any]:
        marks = equation.replace(params=params | {"fill_value": 0})
        is_inside = bind(marks, [lax.full_like(source, 1), indices])[0] != 0
        (read,) = bind(clipping(equation), [source, indices])
        if fill != fill:
            return [read + jnp.where(is_inside, 0, jnp.nan).astype(read.dtype)]
        return [lax.select(is_inside, read, lax.full_like(read, fill))]

    return model.rewrite(equation, chosen, equation.invars)


def _picked_whole(model: Model, equation: JaxprEqn, parts: Sequence[Var], axis: int) -> Offer:
    """Rewrites as a `select` an index that picks one of the parts in its entirety."""
    (source, *indices), shape = equation.invars, equation.outvars[0].aval.shape
    unstacked = (model.graph.origin(part, ["broadcast_in_dim"]) for part in parts)
    cases = [bare if bare.aval.size == part.aval.size else part for bare, part in zip(unstacked, parts)]
    if not any(model.only_reader(var) and var in model.varying for var in cases):
        return None

    def chosen(*values: Any) -> Any:
        numbers = lax.broadcasted_iota(jnp.int32, source.aval.shape, axis)
        (which,), own = bind(clipping(equation), [numbers, *values[: len(indices)]]), values[len(indices) :]
        own = tuple(x if x.shape == own[0].shape else x.reshape(own[0].shape) for x in own)
        return lax.select_n(which.reshape(own[0].shape), *own).reshape(shape)

    return model.rewrite(equation, chosen, [*indices, *cases])


def _behind(model: Model, variables: Sequence[Var]) -> set[Var]:
    return {var for equation in model.graph.ancestry(variables) for var in equation.outvars}


def into_loop(model: Model, equation: JaxprEqn) -> Offer:
    """Noise that a loop scans over is drawn inside it instead, if the loop may lose some of it."""
    if not equation.params["length"] or _LOSSY.isdisjoint(vocabulary([equation])):
        return None
    loop = model.loop(equation)
    consts, carry, xs = loop.split_inputs(equation.invars)
    noises = [_movable(model, var, equation) if equation.invars.count(var) == 1 else None for var in xs]
    drawn = [noise.draw for noise in noises if noise]
    operands = [[noise.draw.invars[0], *_inputs(noise)] if noise else [var] for noise, var in zip(noises, xs)]
    flat = [*consts, *carry, *(var for own in operands for var in own)]
    if (
        not drawn
        or len(set(drawn)) < len(drawn)
        or not {d.outvars[0] for d in drawn}.isdisjoint(_behind(model, flat))
    ):
        return None

    def scanned(*values: Any) -> list[Any]:
        rest = iter(values[len(consts) + len(carry) :])
        given = [[next(rest) for _ in own] for own in operands]
        for noise, own in zip(noises, given):
            if noise:
                own[:] = [_keys_for_steps(own[0], loop.length), *_spread(noise, own[1:])]

        def step(state: list[Any], sliced: list[list[Any]]) -> tuple[list[Any], list[Any]]:
            filled = ([x if s is None else s for x, s in zip(own, part)] for own, part in zip(given, sliced))
            inputs = [
                _redrawn(noise, v[0], v[1:], noise.aval.shape[1:]) if noise else v[0]
                for noise, v in zip(noises, filled)
            ]
            return loop.split_outputs(loop.body(*values[: len(consts)], *state, *inputs))

        start = list(values[len(consts) : len(consts) + len(carry)])
        per_step = [[x if x.ndim else None for x in own] for own in given]
        last, stacked = lax.scan(step, start, per_step, loop.length, loop.reverse)
        return [*last, *stacked]

    return model.rewrite(equation, scanned, flat)


def _keys_for_steps(key: Any, length: int) -> Any:
    return jax.random.split(key.ravel()[0], length)


def overwritten(model: Model, equation: JaxprEqn) -> Offer:
    """`noise.at[label].set(value)` is a choice, for each element, between its noise and the value."""
    noise, indices = equation.invars[0], indices_of(equation)
    if (
        model.varying.isdisjoint(indices)
        or not moved_operands(equation)
        or not is_private(model, noise, equation)
    ):
        return None
    place = moved_operands(equation)[-1]

    def chosen(source: Any, *rest: Any) -> list[Any]:
        blank, operands = lax.full_like(source, 0), [source, *rest]
        written = lambda update: bind(equation, [blank, *operands[1:place], update, *operands[place + 1 :]])[
            0
        ]
        is_written = written(lax.full_like(operands[place], 1)) != 0
        return [lax.select(is_written, written(operands[place]), source)]

    return model.rewrite(equation, chosen, equation.invars)
