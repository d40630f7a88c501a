"""Joint densities: `log_prob` of the program that returns a model's random sites."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.analysis.plates import summed_over
from ppl._src.density.log_prob import log_prob, sampler_derived_once
from ppl._src.errors import NoDensityError, refusing_with
from ppl._src.ir import compat
from ppl._src.ir.arguments import as_data, taking_data
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_float, is_key
from ppl._src.ir.program import attributed_to
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import require_callable
from ppl._src.laws.law import WEIGHT
from ppl._src.model.cultivate import taken_apart
from ppl._src.model.harvest import defined_at
from ppl._src.model.names import by_path, listing, nested
from ppl._src.model.nesting import Path
from ppl._src.model.sites import plate, site
from ppl._src.model.structure import Structure
from ppl._src.model.survey import Slot
from ppl._src.model.tagging import FACTOR, SITE

Function = Callable[..., Any]

_OUTPUT = "<output>"  # the site that `trace_log_prob` makes of the model's output


def factor_draw(key: Any, weight: Any) -> Any:
    key = key if is_key(key) else jax.random.wrap_key_data(key)
    total = compat.vary_like(jnp.sum(weight), jax.typeof(key))
    return draw_p.bind(key, total, mark=WEIGHT, in_axes=())[0]


def _factor_dtype(structure: Structure, slot: Slot) -> Any:
    """A weight that is a Python number takes the precision of the rest of the model."""
    avals = {other: sown.tag.invars[0].aval for other, sown in structure.sowings.items()}
    firm = {a.dtype for a in avals.values() if is_float(a) and not a.weak_type}
    return jnp.result_type(jnp.float32, *firm) if avals[slot].weak_type and firm else avals[slot].dtype


def _sampler(structure: Structure, random: list[Slot], factors: list[Slot]) -> Function:
    """The program that returns a list: the random sites' leaves, then a zero for each factor."""

    def sampler(key: Any) -> list[Any]:
        own, *spare = jax.random.split(key, 1 + len(factors)) if factors else [key]
        values = structure.values(own, random + factors)
        for index, (slot, spare_key) in enumerate(zip(factors, spare), len(random)):
            draw = functools.reduce(plate, sorted(structure.plates_of(slot)), factor_draw)
            with attributed_to(structure.sowings[slot].tag):
                weight = values[index].astype(_factor_dtype(structure, slot))
                values[index] = draw(spare_key, structure.repeats_of(slot) * weight)
        return values

    return sampler


def _given(structure: Structure, sites: Mapping[str, Any], random: list[Slot]) -> list[Any]:
    paths = list(dict.fromkeys(slot.path for slot in structure.slots(SITE)))
    named = [path for path in paths if path != (_OUTPUT,)]
    values = by_path({name: value for name, value in sites.items() if name != _OUTPUT}, named)
    if _OUTPUT in sites:
        values[_OUTPUT,] = sites[_OUTPUT]
    if missing := dict.fromkeys(slot.path for slot in random if slot.path not in values):
        raise ValueError(
            f"Expected a value for every random site, but got none for {listing(missing)}. "
            f"The model's sites are {listing(named)}."
        )
    arrays = taken_apart(structure.sowings, values)
    return [arrays[slot] for slot in random]


def _scored(f: Function, model: Function, sites: Mapping[str, Any], per_site: bool) -> Any:
    with refusing_with(NoDensityError, location_of_definition(f)):
        structure = Structure(model)
        random, factors = structure.random(), structure.slots(FACTOR)
    sample = _given(structure, sites, random) + [jnp.zeros((), _factor_dtype(structure, s)) for s in factors]
    sampler = defined_at(f, _sampler(structure, random, factors))
    scores = log_prob(sampler, reduce=not per_site)(sample)
    if not per_site:
        return scores
    dtype = jnp.result_type(*scores) if scores else float
    terms: dict[Path, Any] = {slot.path: jnp.zeros((), dtype) for slot in structure.sowings}
    for slot, elements in zip(random + factors, scores):
        terms[slot.path] += summed_over(structure.plates_of(slot), jnp.sum(elements))
    return nested(terms)


def _as_sites(sites: Any) -> Any:
    if not isinstance(sites, Mapping):
        raise TypeError(f"Expected a dictionary from site names to values, but got {type(sites).__name__}.")
    converted = {}
    for name, value in sites.items():
        try:
            converted[name] = as_data(value)
        except TypeError as error:
            raise TypeError(f"For the value of {name!r}: {error}") from None
    return converted


def joint_log_prob(f: Function, *, per_site: bool = False) -> Function:
    """Returns `(sites, *args, **kwargs) -> log density` of the sites of `f(key, *args, **kwargs)`.

    `sites` is a dictionary like `joint_sample`'s. Deterministic sites may be left out, and their values are
    not read. Factors are added.

    Args:
      f: the model.
      per_site: if true, gives a dictionary with one scalar term for each site and factor.

    Raises:
      NoDensityError: when the result is first called, if no density can be derived: for one, when a site
        depends on a draw that no site reveals.
    """
    require_callable(f, "joint_log_prob")

    @sampler_derived_once(f)
    def joint_log_prob(sites: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _scored(f, lambda key: f(key, *args, **kwargs), sites, per_site)

    return taking_data(joint_log_prob, f, _as_sites)


def trace_log_prob(f: Function) -> Function:
    """Returns `(output, sites, *args, **kwargs) -> log density` of what `trace(f)` returns.

    The output counts as one last site, so any array of it that the sites determine adds nothing.
    """
    require_callable(f, "trace_log_prob")

    @sampler_derived_once(f)
    def trace_log_prob(sites: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _scored(f, lambda key: site(_OUTPUT, f(key, *args, **kwargs)), sites, False)

    score = taking_data(trace_log_prob, f, lambda both: _as_sites(both[0]) | _as_sites({_OUTPUT: both[1]}))
    return lambda output, sites, /, *args, **kwargs: score((sites, output), *args, **kwargs)
