"""`sample_and_log_prob`: a sample that is scored as it is drawn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ppl._src.density import phases
from ppl._src.density.inverted import Density
from ppl._src.density.log_prob import as_sampler, staged_sampler
from ppl._src.density.model import Model
from ppl._src.density.pipeline import density_of, keep_probabilities, lift
from ppl._src.density.transforms.gates import hides_an_atom
from ppl._src.errors import NoDensityError, refusing_with
from ppl._src.ir.arguments import arguments_of
from ppl._src.ir.caching import derived_once
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program, bind, run
from ppl._src.ir.rewriting import History, sweep
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.law import law_of
from ppl._src.normalise.passes import normalise
from ppl._src.simplify.passes import simplified


def _as_drawn(program: Program, key: Any) -> tuple[list[Any], Any] | None:
    """The sample and its log density from one forward run; None if the program may lose information."""
    history = History()
    model = lift(Model.of_sampler(normalise(program)), history, folds=False)
    # A draw that stands for a branch, or for a loop that stops, does not use its key as the program does.
    if any(change.equation.primitive.name in ("cond", "while") for change in history.changes):
        return None
    # A loop whose draws take their parameters from its state has become a cycle, which cannot be run.
    places = {var: place for place, step in enumerate(model.program.equations) for var in step.outvars}
    if any(
        places.get(var, -1) >= place for place, e in enumerate(model.program.equations) for var in e.invars
    ):
        return None
    draws = model.draws()
    drawn = dict(zip((e.invars[0] for e in draws), model.program.computing(e.outvars[0] for e in draws)(key)))
    edits = model.edits
    keep_probabilities(model)
    if model.edits > edits:
        return None
    sweep(model, phases.LINKS, History())

    def as_before(step: JaxprEqn, operands: list[Any]) -> list[Any]:
        """Links change a draw's parameters, but neither its key nor its value."""
        return (
            [drawn[step.invars[0]]]
            if step.primitive is draw_p and step.invars[0] in drawn
            else bind(step, operands)
        )

    linked = model.program
    values = {**linked.constants, linked.inputs[0]: key}
    run(linked.equations, values, as_before)
    sample = [jnp.asarray(values[var]) for var in linked.outputs]
    density = Density(model, sample, values=values)
    is_plain = density.is_one_to_one and not density.mixed_draws and not hides_an_atom(model, density)
    return (
        (sample, density.total()) if is_plain and not any(law_of(e).refusal for e in density.draws) else None
    )


def sample_and_log_prob(f: Any) -> Callable[..., tuple[Any, Any]]:
    """Returns the function `(key, *args, **kwargs) -> (sample, log density)`, whose sample is `f`'s own.

    Where `f` is one-to-one in its draws, they are scored going forward and nothing is inverted. So the result
    stays accurate where `f` saturates, and a flow runs in its cheap direction. Otherwise it is `log_prob` at
    the sample. Gradients flow through both the sample and the density.

    Raises:
      NoDensityError: when the result is first called, if no density can be derived.
    """
    f = as_sampler(f, "sample_and_log_prob")

    @derived_once(lambda key, args, kwargs: f(key, *args, **kwargs))
    @simplified
    def sample_and_log_prob(key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        with refusing_with(NoDensityError, location_of_definition(f)):
            program, shapes = staged_sampler(f, args, kwargs, key)
            own = key if is_key(key) else jax.random.wrap_key_data(key)
            is_same_kind = jax.typeof(own).dtype == program.inputs[0].aval.dtype
            with numpy_promotion():
                found = _as_drawn(program, own) if is_same_kind else None
            sample = found[0] if found else jax.tree.leaves(f(key, *args, **kwargs))
            with numpy_promotion():
                total = found[1] if found else density_of(program, list(map(jnp.asarray, sample))).total()
            return jax.tree.unflatten(jax.tree.structure(shapes), sample), total

    def call(key: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return sample_and_log_prob(key, *arguments_of(f, 1, args, kwargs))

    return call
