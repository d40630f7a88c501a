"""Draws from distribution objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from ppl._src.density.law import Law, Support
from ppl._src.staging.markers import Mark, draw_p, hoist
from ppl._src.staging.primitives import is_key


def is_distribution(obj: Any) -> bool:
    return callable(getattr(obj, "sample", None)) and callable(getattr(obj, "log_prob", None))


def draw_from(obj: Any) -> Callable[[Any], Any]:
    def sample(key: Any) -> Any:
        takes_seed = hasattr(obj, "batch_shape") and not hasattr(obj, "arg_constraints")
        return obj.sample(seed=key) if takes_seed else obj.sample(key)

    def draw(key: Any) -> Any:
        key = key if is_key(key) else jax.random.wrap_key_data(key)
        if not isinstance(key, jax.core.Tracer):
            return sample(key)
        sampler, first = hoist(sample, key)
        x = sampler.jaxpr.outvars[0].aval
        scorer, second = hoist(obj.log_prob, x)
        rank = x.ndim - scorer.jaxpr.outvars[0].aval.ndim
        name, n = type(obj).__name__, len(first)
        law = Law(name, lambda x, *p: scorer(*p[n:], x), Support(), event_rank=rank, takes_floats=False)
        mark = Mark(name, lambda key, *p: [sampler(*p[:n], key)], law)
        return draw_p.bind(key, *first, *second, mark=mark, in_axes=())[0]

    return draw
