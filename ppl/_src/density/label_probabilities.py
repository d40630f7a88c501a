"""`label_probabilities`: what the data say about hidden labels.

Give each value of each label a weight of exp(w). At w = 0, the slope of the log density in one w is the
probability of that value.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.analysis.ranges import Ranges
from ppl._src.density.label import MAX_STATES
from ppl._src.density.log_prob import sampler_derived_once, staged_sampler
from ppl._src.density.pipeline import density_of
from ppl._src.errors import NoDensityError, Refusal, refusing_with
from ppl._src.ir.arguments import leaves_like, taking_data
from ppl._src.ir.graph import Graph
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_float
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of, location_of_definition
from ppl._src.ir.stage import numpy_promotion, require_callable
from ppl._src.laws.law import WEIGHT
from ppl._src.simplify.passes import simplified

Function = Callable[..., Any]


def _counts(program: Program, number: int) -> list[int]:
    """How many values each of the first outputs may take."""
    graph, counts = Graph(program), []
    for var in program.outputs[:number]:
        low, high, is_integer = Ranges(graph)[var]
        if not (is_integer and low >= 0 and high < MAX_STATES):
            reason = f"labels must be whole numbers in [0, {MAX_STATES:,}), not values in [{low:g}, {high:g}]"
            where = location_of(graph.producer[var]) if var in graph.producer else None
            raise Refusal(reason, where, remedy="Return `(labels, data)`; `jnp.clip` states a label's range.")
        counts.append(int(high) + 1)
    return counts


def label_probabilities(f: Function) -> Function:
    """For a sampler that returns `(labels, data)`, gives the probabilities of the labels given the data.

    The result is called as `(data, *args, **kwargs)`. It has the structure of `labels`, and each array has
    one more axis, whose entry k is the probability that the label is k. For a hidden Markov chain those are
    the smoothed probabilities. They are NaN if the data are impossible.
    """
    require_callable(f, "label_probabilities")

    @sampler_derived_once(f)
    @simplified
    def label_probabilities(data: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with refusing_with(NoDensityError, location_of_definition(f)):
            program, shapes = staged_sampler(f, args, kwargs, data)
            if not isinstance(shapes, tuple | list) or len(shapes) != 2:
                structure = jax.tree.structure(shapes)
                raise TypeError(
                    f"ppl.label_probabilities expects a sampler of `(labels, data)`, but it gave {structure}."
                )
            labels, structure = jax.tree.flatten(shapes[0])
            sample = [jnp.asarray(leaf) for leaf in leaves_like(shapes[1], data, "data")]
            floats = [leaf.dtype for leaf in jax.tree.leaves(shapes[1]) if is_float(leaf)]
            dtype = jnp.result_type(jnp.float32, *floats) if floats else jnp.result_type(float)

            def log_density(weights: list[Any]) -> Any:
                def weighed(key: Any) -> list[Any]:
                    own, *spare = jax.random.split(key, 1 + len(weights))
                    drawn, shown = map(jax.tree.leaves, f(own, *args, **kwargs))
                    picked = (
                        jnp.take_along_axis(w, k[..., None].astype(int), -1)[..., 0]
                        for w, k in zip(weights, drawn)
                    )
                    return [
                        *shown,
                        *(draw_p.bind(k, w, mark=WEIGHT, in_axes=())[0] for k, w in zip(spare, picked)),
                    ]

                program, _ = staged_sampler(weighed, (), {}, data)
                with numpy_promotion():
                    return density_of(
                        program, [*sample, *(jnp.zeros(w.shape[:-1], dtype) for w in weights)]
                    ).total()

            zeros = [
                jnp.zeros((*x.shape, count), dtype) for x, count in zip(labels, _counts(program, len(labels)))
            ]
            total, slopes = jax.value_and_grad(log_density)(zeros)
            return jax.tree.unflatten(
                structure, (jnp.where(total > -math.inf, slope, jnp.nan) for slope in slopes)
            )

    return taking_data(label_probabilities, f)
