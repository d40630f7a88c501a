"""Rewrites that keep a program's law, and make each of its draws either a parameter or noise as a whole."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from ppl._src.density.model import Model
from ppl._src.ir.editor import Replacement
from ppl._src.ir.flatten import Builder
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.rewriting import Offer
from ppl._src.laws import continuous
from ppl._src.laws.law import Law, law_of, positive
from ppl._src.special.logarithms import LOG_2

MAX_PARTS = 16  # a draw that is cut into more slices is left whole


def _half(law: Law) -> Law:
    def log_density(x: Any, *parameters: Any) -> tuple[Any, ...]:
        terms = law.log_density(x, *parameters)
        return *(terms if isinstance(terms, tuple) else [terms]), LOG_2

    return dataclasses.replace(law, name=f"half_{law.name}", log_density=log_density, support=positive())


_SYMMETRIC = continuous.NORMAL, continuous.CAUCHY, continuous.STUDENT, continuous.LAPLACE, continuous.LOGISTIC
_HALVES = {law: _half(law) for law in _SYMMETRIC}


def halved(model: Model, draw: JaxprEqn) -> Offer:
    """A symmetric draw that only `abs` reads is taken as positive: one mode, and on the log scale."""
    only_abs = all(e is not None and e.primitive.name == "abs" for e in model.readers[draw.outvars[0]])
    if not (model.is_draw(draw, *_HALVES) and only_abs):
        return None
    whole, law = draw.params["mark"], _HALVES[law_of(draw)]
    mark = Mark(whole.name, lambda *operands: [jnp.abs(whole.function(*operands)[0])], law)
    return Replacement([draw.replace(params=draw.params | {"mark": mark})], {})


def _are_apart(slices: Sequence[JaxprEqn | None], shape: tuple[int, ...]) -> bool:
    if not 1 < len(slices) <= MAX_PARTS or any(e is None or e.primitive.name != "slice" for e in slices):
        return False
    reads = np.zeros(shape, np.int8)
    for equation in slices:
        reads[_window(equation)] += 1
    return bool(reads.max(initial=0) <= 1)


def _window(equation: Any) -> tuple[slice, ...]:
    params = equation.params
    strides = params["strides"] or [1] * len(params["start_indices"])
    return tuple(map(slice, params["start_indices"], params["limit_indices"], strides))


def slices_apart(model: Model, draw: JaxprEqn) -> Offer:
    """Independent elements that are only read in disjoint slices become a draw for each slice.

    So one call may make both a state's shocks and the noise of its measurements, even as a loop's input.
    """
    if not model.is_draw(draw) or draw.params["in_axes"] or any(var.aval.ndim for var in draw.invars):
        return None
    law, (result,) = law_of(draw), draw.outvars
    users = model.readers[result]
    if law.event_rank or not law.takes_floats:  # an object's law is traced for one shape
        return None

    def parts(windows: Sequence[tuple[slice, ...]], key: Any, *parameters: Any) -> list[Any]:
        whole = draw.params["mark"].function
        marks = [Mark(law.name, lambda *xs, w=w: [whole(*xs)[0][w]], law) for w in windows]
        keys = jax.random.split(key, len(marks))
        return [draw_p.bind(keys[i], *parameters, mark=mark, in_axes=())[0] for i, mark in enumerate(marks)]

    builder = Builder()

    def drawn(windows: Sequence[tuple[slice, ...]]) -> tuple[list[Var], dict[JaxprEqn, JaxprEqn]]:
        """Draws slices that each keep the draw's place among the draws, by which stored results name them."""
        made = builder.call(functools.partial(parts, windows), draw.invars, draw.source_info)
        return made, dict.fromkeys(Replacement.of(builder).equations, draw)

    if _are_apart(users, result.aval.shape):
        made, at = drawn(list(map(_window, users)))
        return dataclasses.replace(
            model.define(builder, {e.outvars[0]: v for e, v in zip(users, made)}), at=at
        )
    if (scan := model.only_reader(result, "scan")) is None:
        return None
    loop = model.loop(scan)
    noise = loop.body.inputs[scan.invars.index(result)]
    slices = loop.body.readers()[noise]
    if noise not in loop.xs or not _are_apart(slices, noise.aval.shape):
        return None
    made, at = drawn([(slice(None), *_window(equation)) for equation in slices])
    loop.having(scanned={e.outvars[0]: var for e, var in zip(slices, made)}).emit(builder, model.used(scan))
    return dataclasses.replace(Replacement.of(builder), at=at)
