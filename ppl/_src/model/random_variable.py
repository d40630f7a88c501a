"""`random_variable`: a named draw from a distribution or a sampling function, or a named array."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ppl._src.laws.objects import draw_from, is_distribution
from ppl._src.model import sites
from ppl._src.model.location_scale import noted
from ppl._src.model.tagging import require_name


def random_variable(obj: Any, name: str | None = None, plate: str | None = None) -> Any:
    """Returns a sampler `(key, *args, **kwargs) -> sample` whose density `log_prob` can derive.

    Args:
      obj: a distribution (of TFP, NumPyro or distrax, or any object with `sample` and `log_prob`) or a
        function of a key. An array, or a pytree of them, is returned as the site `name` instead.
      name: makes the sample a site of the model.
      plate: a named axis, at each index of which the draw is independent. See `ppl.plate`.
    """
    if name is not None:
        require_name(name, "name")
    if is_distribution(obj):
        sampler = _sampler_of(obj)
    elif callable(obj):
        sampler = obj
    elif name is None or plate is not None:
        problem = "needs a name" if plate is None else "is drawn already, so it cannot have a plate"
        raise ValueError(
            f"ppl.random_variable got a {type(obj).__name__}, which is neither a distribution nor a function."
            f" A value {problem}."
        )
    else:
        return sites.site(name, obj)
    if name is not None:
        sampler = _named(sampler, name)
    return sampler if plate is None else sites.plate(sampler, plate)


def _sampler_of(distribution: Any) -> Callable[..., Any]:
    draw = draw_from(distribution)

    def sampler(key: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            raise TypeError(
                f"Expected only a key for a draw of `{type(distribution).__name__}`, but got more arguments."
                " For several draws, give the distribution a batch shape, or use `jax.vmap` over keys."
            )
        return noted(distribution, key, draw(key))

    return sampler


def _named(sampler: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(sampler, updated=())
    def named(*args: Any, **kwargs: Any) -> Any:
        return sites.site(name, sampler(*args, **kwargs))

    return named


rv = random_variable
