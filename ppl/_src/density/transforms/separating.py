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

from ppl._src.density.inverted import Density
from ppl._src.density.lifting.branches import from_cond, from_lossy_cond
from ppl._src.density.pipeline import density_of
from ppl._src.density.rewriting import Record, with_derived_draws, with_plain_draws
from ppl._src.density.transforms.flags import COMPARISONS, ordered
from ppl._src.ir.flatten import Builder, rewrite
from ppl._src.ir.loops import Loop
from ppl._src.ir.markers import Mark, draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program
from ppl._src.laws import continuous
from ppl._src.laws.law import Law, law_of, positive
from ppl._src.special.logarithms import LOG_2

MAX_PARTS = 16  # a draw that is cut into more slices is left whole

Readers = dict[Var, list[JaxprEqn | None]]  # None stands for the program's outputs


def _half(law: Law) -> Law:
    def log_density(x: Any, *parameters: Any) -> tuple[Any, ...]:
        terms = law.log_density(x, *parameters)
        return *(terms if isinstance(terms, tuple) else [terms]), LOG_2

    return dataclasses.replace(law, name=f"half_{law.name}", log_density=log_density, support=positive())


_SYMMETRIC = continuous.NORMAL, continuous.CAUCHY, continuous.STUDENT, continuous.LAPLACE, continuous.LOGISTIC
_HALVES = {law: _half(law) for law in _SYMMETRIC}


def with_separate_draws(program: Program, keys: set[Var]) -> Program:
    """`keys` are the inputs that descend from the model's key."""
    rules = [_branches_as_one, _slices_apart, _halved, _as_coin]
    while rules:
        rule = rules.pop(0)
        keyed, readers = program.descendants(keys), program.readers()
        replaced: dict[JaxprEqn, Program | None] = {}
        for equation in program.equations:
            if any(var in keyed and is_key(var.aval) for var in equation.invars):
                replaced |= rule(equation, readers, replaced)
        parts = [part for part in replaced.values() if part]
        equations = (
            new for e in program.equations for new in ([e] if e not in replaced else _steps(replaced[e]))
        )
        constants = program.constants | {var: x for part in parts for var, x in part.constants.items()}
        program = Program(program.inputs, tuple(equations), program.outputs, constants)
        if rule is _branches_as_one and replaced:  # an opened branch may hold another
            rules.insert(0, rule)
    return program


def _steps(part: Program | None) -> Sequence[JaxprEqn]:
    return part.equations if part else ()


def _branches_as_one(equation: JaxprEqn, readers: Readers, _: Any) -> dict[JaxprEqn, Program | None]:
    if equation.primitive.name != "cond":
        return {}
    used = {var for var in equation.outvars if readers[var]}
    part = from_cond(equation, used, Density, functools.partial(with_plain_draws, derive=Density))
    laws = [law_of(step) for step in part.equations if step.primitive is draw_p]
    record = Record()
    lossy = lambda branch: with_derived_draws(branch, Density, density_of, record)
    opened = from_lossy_cond(equation, used, {}, density_of, lossy)
    is_plain = not record.is_changed and not any(law.refusal or law.support.manifold for law in laws)
    return {equation: part if is_plain else opened} if laws else {}


def _as_coin(draw: JaxprEqn, readers: Readers, _: Any) -> dict[JaxprEqn, Program | None]:
    """`uniform < p` is a flag that can be summed out. As a real number it would make the posterior jump."""
    (u,), (reader, *others) = draw.outvars[:1], readers[draw.outvars[0]] or [None]
    if draw.primitive is not draw_p or law_of(draw) is not continuous.UNIFORM or draw.params["in_axes"]:
        return {}
    if (
        others
        or not reader
        or reader.primitive.name not in COMPARISONS
        or reader.outvars[0].aval.shape != u.aval.shape
    ):
        return {}
    smaller, larger, _ = ordered(reader)

    def coin(key: Any, low: Any, high: Any, limit: Any) -> Any:
        below = jax.random.bernoulli(key, ((limit - low) / (high - low)).astype(u.aval.dtype), u.aval.shape)
        return below if smaller is u else ~below

    operands = [*draw.invars, larger if smaller is u else smaller]
    return {draw: None, reader: rewrite(reader.replace(invars=operands), coin)}


def _halved(draw: JaxprEqn, readers: Readers, _: Any) -> dict[JaxprEqn, Program | None]:
    """A symmetric draw that only `abs` reads is taken as positive: one mode, and on the log scale."""
    only_abs = all(e is not None and e.primitive.name == "abs" for e in readers[draw.outvars[0]])
    if draw.primitive is not draw_p or law_of(draw) not in _HALVES or not only_abs:
        return {}
    whole, law = draw.params["mark"], _HALVES[law_of(draw)]
    mark = Mark(whole.name, lambda *operands: [jnp.abs(whole.function(*operands)[0])], law)
    return {draw: Program((), (draw.replace(params=draw.params | {"mark": mark}),), (), {})}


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


def _slices_apart(draw: JaxprEqn, readers: Readers, replaced: Any) -> dict[JaxprEqn, Program | None]:
    """Independent elements that are only read in disjoint slices become a draw for each slice.

    So one call may make both a state's shocks and the noise of its measurements, even as a loop's input.
    """
    if draw.primitive is not draw_p or draw.params["in_axes"] or any(var.aval.ndim for var in draw.invars):
        return {}
    law, (result,) = law_of(draw), draw.outvars
    users = readers[result]
    if law.event_rank or not law.takes_floats:  # an object's law is traced for one shape
        return {}

    def parts(windows: Sequence[tuple[slice, ...]], key: Any, *parameters: Any) -> list[Any]:
        whole = draw.params["mark"].function
        marks = [Mark(law.name, lambda *xs, w=w: [whole(*xs)[0][w]], law) for w in windows]
        keys = jax.random.split(key, len(marks))
        return [draw_p.bind(keys[i], *parameters, mark=mark, in_axes=())[0] for i, mark in enumerate(marks)]

    builder = Builder()
    if _are_apart(users, result.aval.shape):
        made = builder.call(
            functools.partial(parts, list(map(_window, users))), draw.invars, draw.source_info
        )
        for user, var in zip(users, made):
            builder.alias(user.outvars[0], var, draw.source_info)  # type: ignore[union-attr]
        return dict.fromkeys(users) | {draw: builder.program((), ())}  # type: ignore[dict-item,return-value]
    scan = users[0] if len(users) == 1 else None
    if scan is None or scan.primitive.name != "scan" or scan in replaced:
        return {}
    loop, index = Loop.of(scan), scan.invars.index(result)
    slices: Any = loop.body.readers()[loop.body.inputs[index]]
    if index < loop.num_consts + loop.num_carry or not _are_apart(slices, result.aval.shape[1:]):
        return {}
    windows = [(slice(None), *_window(equation)) for equation in slices]
    made = builder.call(functools.partial(parts, windows), draw.invars, draw.source_info)
    without = lambda items: [*items[:index], *items[index + 1 :]]
    body = dataclasses.replace(
        loop.body,
        inputs=(*without(loop.body.inputs), *(equation.outvars[0] for equation in slices)),
        equations=tuple(equation for equation in loop.body.equations if equation not in slices),
    )
    loop = dataclasses.replace(loop, body=body)

    def scanned(*operands: Any) -> list[Any]:
        stacked, final = loop.run(operands, loop.split_outputs(body.outputs)[1], list(loop.successors))
        return [*final, *stacked]

    widened = scan.replace(invars=[*without(scan.invars), *made])
    return {draw: builder.program((), ()), scan: rewrite(widened, scanned)}
