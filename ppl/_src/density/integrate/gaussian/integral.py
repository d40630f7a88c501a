"""Replaces hidden normal draws, and the affine steps after them, by one draw from the law of the result."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from ppl._src.analysis.masks import ALL
from ppl._src.analysis.plates import Plates
from ppl._src.density.integrate.gaussian.blocks import Blocks
from ppl._src.density.integrate.gaussian.effects import Effects
from ppl._src.density.integrate.gaussian.indexing import numbered, taken
from ppl._src.density.integrate.gaussian.limits import fits
from ppl._src.density.integrate.gaussian.propagation import Propagation
from ppl._src.density.integrate.gaussian.regions import AffineRegion, Survey
from ppl._src.density.integrate.gaussian.series import Series
from ppl._src.density.integrate.gaussian.silence import may_be_silenced
from ppl._src.density.integrate.gaussian.system import NormalLaw, System
from ppl._src.density.model import Model
from ppl._src.density.singular import singular_by_label
from ppl._src.errors import Refusal
from ppl._src.inversion.derivation import Derivation
from ppl._src.ir.compat import varying_axes, varying_type
from ppl._src.ir.flatten import Builder
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import Kind, traits_of
from ppl._src.ir.program import trace
from ppl._src.ir.source import location_of
from ppl._src.laws.continuous import NORMAL
from ppl._src.laws.derived import emit_draw
from ppl._src.laws.law import Law
from ppl._src.special.logarithms import LOG_ROOT_2_PI

_SMALL_DRAW, _MANY_TERMS = 4, 4  # elements; and terms in a form, on average
_CHEAP = 2**20  # operations; up to here equal blocks are kept for the sake of their separate terms


def integrated(derivation: Derivation) -> Model | None:
    """The stalled model without the normal draws that reach the sample only through affine steps."""
    program, cells = derivation.program, derivation.cells
    given = [var for e in program.equations for var in e.outvars if cells[var].given is ALL]
    suspects = [e for e in program.equations if e.primitive is draw_p and not cells[e.outvars[0]].top()]
    while suspects:
        survey, builder = Survey(program, suspects, given), Builder()
        values: dict[Var, Var] = {}
        stuck, plates = survey.misused(), survey.model.plates
        regions = [] if stuck else survey.regions()
        for region in regions:
            keys = [survey.keys[draw] for draw in region.draws]
            if not (region.is_worth_integrating and is_within_one_plate(plates, region, keys)):
                stuck += region.observed
        for region in [] if stuck else regions:
            if may_be_silenced(survey.model, region, set(given)):
                raise singular_by_label(region.equations[-1])
            found = replacements(
                builder, survey.graph, region, list(dict.fromkeys(map(survey.keys.get, region.draws)))
            )
            stuck += [] if found else region.observed
            values |= found
        if not stuck:
            survey.model.apply(survey.model.define(builder, values))
            survey.model.returning(program.outputs)
            return survey.model if values else None
        # Those draws stay as they are. They may still be coefficients of the others.
        kept = survey.suspects_behind(stuck)
        if kept.isdisjoint(suspects):
            return None
        suspects = [draw for draw in suspects if draw not in kept]
    return None


def is_within_one_plate(plates: Plates, region: AffineRegion, keys: Sequence[Var]) -> bool:
    """Whether the region's keys and observations all lie in the same plates.

    One member of a plate cannot integrate out a draw that it shares with the others.
    """
    return len({plates.of(var) for var in (*keys, *region.observed)}) == 1


def replacements(
    builder: Builder,
    graph: Graph,
    region: AffineRegion,
    keys: Sequence[Var],
    elementwise_only: bool = False,
    times: Callable[[Any, Any], Any] = jnp.multiply,
) -> dict[Var, Var]:
    """New values for the observed variables, made from one draw; none if their covariance is singular.

    Independent elements become `offset + times(sd, z)`, with a plain normal z; they need no `NormalLaw`.
    """
    where, coefficients = region.equations[-1].source_info, region.coefficients
    dtype = jnp.result_type(*(var.aval.dtype for var in region.observed))
    plan: NormalLaw | None = None

    def prepare(*values: Any) -> Any:
        nonlocal plan
        system = _system(
            graph, region, dict(zip(coefficients, values)), jnp.promote_types(dtype, jnp.float32)
        )
        offsets = [form.offset for _, form in system.forms[: len(region.observed)]]
        if not region.recurrences and not system.shared:
            return _deviations(system), offsets
        if elementwise_only or (plan := _plan(system, region)) is None:
            return None, offsets
        plan, parameters = plan._replace(parameters=()), plan.parameters
        return (plan.table.astype(np.int32) if (plan.table < 0).any() else None, parameters), offsets

    try:
        jaxpr, (shapes, offset_shapes) = trace(prepare, *(var.aval for var in coefficients))
    except Refusal as refusal:
        places = [location_of(equation) for equation in (region.equations[-1], *region.draws[:3])]
        raise Refusal(refusal.reason, *places, remedy=refusal.remedy, cause=refusal.cause) from None
    if shapes is None:
        return {}
    structure = jax.tree.structure((shapes, offset_shapes))
    parameters, offsets = jax.tree.unflatten(structure, builder.inline(jaxpr, coefficients, where))
    shape, positions = _arrangement(plan, region.observed)
    aval = varying_type(jax.core.ShapedArray(shape, dtype), varying_axes(var.aval for var in region.observed))
    law, operands = (
        (_law(plan, jax.tree.structure(shapes)), jax.tree.leaves(parameters)) if plan else (NORMAL, [])
    )
    draw, values = emit_draw(builder, law, keys, operands, aval, where), {}
    for i, (var, own, offset) in enumerate(zip(region.observed, positions, offsets)):
        (value,) = builder.call(functools.partial(_part_of, own, var.aval.dtype), [draw], where)
        if plan is None:
            (value,) = builder.call(times, [parameters[i], value], where)
        values[var] = value if offset is None else builder.call(jnp.add, [offset, value], where)[0]
    return values


def _arrangement(plan: NormalLaw | None, observed: Sequence[Var]) -> tuple[tuple[int, ...], list[np.ndarray]]:
    """The new draw's shape, and where in it each variable's elements lie."""
    *stops, count = itertools.accumulate(var.aval.size for var in observed)
    shape, order = (count,), np.arange(count)
    if plan is None and len(observed) == 1:
        shape = observed[0].aval.shape
    elif plan and (plan.table >= 0).all():
        shape, order = plan.table.shape, np.argsort(plan.table.ravel(), kind="stable")
    return shape, [part.reshape(var.aval.shape) for part, var in zip(np.split(order, stops), observed)]


def _part_of(places: np.ndarray, dtype: Any, draw: Any) -> Any:
    is_all = places.shape == draw.shape and (places == numbered(places.shape)).all()
    return (draw if is_all else taken(draw.ravel(), places)).astype(dtype)


def _is_unrolled(region: AffineRegion) -> bool:
    """Whether many small draws pile up, as in a Python loop. A term for each would take quadratic time."""
    sizes, coefficients = [var.aval.size for var in region.sources], set(region.coefficients)
    if region.recurrences or max(sizes) > _SMALL_DRAW or not fits(side=sum(sizes)):
        return False
    behind = {var: 1 << place for place, var in enumerate(region.sources)}
    for equation in region.equations:
        read = (behind[var] for var in equation.invars if var not in coefficients)
        behind[equation.outvars[0]] = functools.reduce(operator.or_, read, 0)
    is_shared = sum(behind[var].bit_count() * var.aval.size for var in region.observed) > sum(sizes)
    return is_shared and sum(bits.bit_count() for bits in behind.values()) > _MANY_TERMS * len(behind)


def _shared_sources(region: AffineRegion) -> set[Var]:
    """Those that may reach several elements. The others stay apart, since noise makes the law more stable."""
    readings = collections.Counter(var for equation in region.equations for var in equation.invars)
    shared = {var for var, count in readings.items() if count > 1}.difference(region.coefficients)
    for equation in reversed(region.equations):
        kind, (result,) = traits_of(equation).kind, equation.outvars
        for var in equation.invars:
            spreads = kind is Kind.MIXING or (kind is not Kind.JOINING and result.aval.size > var.aval.size)
            shared |= {var} if spreads or (result in shared and result not in region.observed) else set()
    return shared


def _system(graph: Graph, region: AffineRegion, known: dict[Var, Any], dtype: Any) -> System:
    propagation = Propagation(graph, region.sources, known, dtype)
    sources = region.sources
    if _is_unrolled(region):
        shared = _shared_sources(region)
        kinds = {kind: [var for var in sources if (var in shared) == kind] for kind in (True, False)}
        sources = [propagation.join(some, is_dense) for is_dense, some in kinds.items() if some]
    for equation in region.equations:
        propagation.run(equation)
    forms = [(var, propagation.forms[var]) for var in region.observed]
    forms += [(var, propagation.read(var)) for var in region.links]
    return System(forms, sum(var.aval.size for var in region.observed), sources, dtype)


def _deviations(system: System) -> list[Any] | None:
    """For independent elements, each variable's standard deviation. None if no draws are added up."""
    if not system.has_any(system.terms).all() or system.readings(system.terms).sum() == system.size:
        return None
    found = []
    for var, form in system.forms:
        weights = [term.weight_array() for term in form.terms]
        # The squares of very small or large weights would leave the range of a float.
        unit = functools.reduce(jnp.maximum, (jnp.abs(lax.stop_gradient(w)).max(-1) for w in weights))
        unit = jnp.where(unit > 0, unit, 1)
        squares = sum(jnp.square(w / unit[..., None]).sum(-1) for w in weights)
        # Other noise may yet be added, and then a zero here must not put NaN in the gradient.
        deviation = jnp.where(squares == 0, 0, unit * jnp.sqrt(jnp.where(squares == 0, 1, squares)))
        found.append((deviation.reshape(()) if deviation.size == 1 else deviation).astype(var.aval.dtype))
    return found


def _plan(system: System, region: AffineRegion) -> NormalLaw | None:
    if not system.has_any(system.terms)[: system.observed].all():
        return None
    if region.recurrences:
        return Series(system, region.recurrences).plan()
    blocks = Blocks(system)
    if blocks.is_singular:
        return None
    if system.has_any(system.noise).all() and (
        blocks.cost > _CHEAP or system.has_lookups or blocks.is_padded
    ):
        effects = Effects(system)
        if effects.cost < blocks.cost / blocks.handicap:
            return effects.plan()
    return blocks.plan()


def _law(plan: NormalLaw, structure: Any) -> Law:
    """The plan as a `Law`. It closes over no array, since JAX's caches hold on to it."""
    function, gaps = plan.log_density, int((plan.table < 0).sum())

    def log_density(x: Any, *arrays: Any) -> Any:
        table, parameters = structure.unflatten(arrays)
        x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if table is None:
            return function(x, *parameters)
        return function(taken(x, table), *parameters).sum() + gaps * LOG_ROOT_2_PI

    return Law(plan.name, log_density, event_rank=1 if gaps else plan.table.ndim - 1, takes_floats=False)
