"""A model as a flat program whose outputs are its named arrays and its factors' weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from ppl._src.density.log_prob import staged_sampler
from ppl._src.ir.program import Program
from ppl._src.model.cultivate import assembled, cultivate
from ppl._src.model.harvest import Traced
from ppl._src.model.structure import Structure
from ppl._src.model.survey import Action, survey
from ppl._src.model.tagging import FACTOR, SITE

OUTPUT = "output"  # names the result of a model that names nothing


def flat_names(tree: Any, prefix: Sequence[str] = (), is_leaf: Any = None) -> dict[str, Any]:
    """Scopes and pytree paths are joined by dots, since ArviZ does not allow a slash in a name."""
    named = {}
    for path, leaf in jax.tree.flatten_with_path(tree, is_leaf)[0]:
        parts = [*prefix, *(jax.tree_util.keystr((step,), simple=True) for step in path)]
        named[".".join(parts).replace("/", ".")] = leaf
    return named


def named_values(model: Callable[[Any], Any], key: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Runs `model(key)`. Returns its sites and the entries of its dictionary, and its factors' weights."""
    traced = Traced.of(lambda: model(key))
    field = survey(traced.jaxpr, lambda label, _: Action.REAP if label.tag in (SITE, FACTOR) else Action.KEEP)
    outputs, reaped = cultivate(field, [], {})
    sites = {slot: value for slot, value in reaped.items() if field.sowings[slot].label.tag == SITE}
    values: dict[str, Any] = {}
    for path, value in assembled(field.sowings, sites).items():
        values |= flat_names(value, path)
    result = traced.out_tree.unflatten(outputs)
    if isinstance(result, Mapping) or hasattr(result, "_fields"):
        values = flat_names(result) | values
    elif not sites:
        values = flat_names(result, [OUTPUT])
    factors = [slot for slot in reaped if slot not in sites]
    repeats_of = Structure(model).repeats_of if factors else None
    weights = {".".join(s.path): repeats_of(s) * jnp.sum(reaped[s]) for s in factors}  # type: ignore[misc]
    return values, weights


def named_program(model: Callable[[Any], Any]) -> tuple[Program, dict[str, Var], dict[str, Var]]:
    """The program, the variable of each name in the order in which they are computed, and the factors'."""
    program, shapes = staged_sampler(lambda key: named_values(model, key), (), {})
    names, factors = jax.tree.unflatten(jax.tree.structure(shapes), program.outputs)
    order = {var: i for i, var in enumerate(var for e in program.equations for var in e.outvars)}
    return program, dict(sorted(names.items(), key=lambda item: order.get(item[1], -1))), factors
