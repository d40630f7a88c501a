"""Which objects are distributions, how to call them, and whom to ask about their support."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from ppl._src.errors import Refusal
from ppl._src.ir.stage import require_callable
from ppl._src.laws.objects import domains
from ppl._src.laws.objects.classes import DISTRAX, NUMPYRO, TFP, folding_if_needed, library_of, unwrapped
from ppl._src.laws.objects.description import Description, Function, SampleKind, Type, without_event
from ppl._src.laws.objects.from_distrax import describe_distrax
from ppl._src.laws.objects.from_numpyro import describe_numpyro
from ppl._src.laws.objects.from_tfp import describe_tfp

_DESCRIBERS = {TFP: describe_tfp, NUMPYRO: describe_numpyro, DISTRAX: describe_distrax}
_NAMES_FOR_A_KEY = ("key", "seed", "rng", "rng_key")


@dataclasses.dataclass(frozen=True)
class _Registration:
    kind: SampleKind
    bounds: Function | None
    sample: Function | None
    log_prob: Function | None


_REGISTERED: dict[type, _Registration] = {}


def register_distribution(
    cls: type,
    *,
    kind: Literal["continuous", "discrete", "other"],
    bounds: tuple[float, float] | Callable[[Any], tuple[Any, Any]] | None = None,
    sample: Callable[[Any, jax.Array], Any] | None = None,
    log_prob: Callable[[Any, jax.Array], Any] | None = None,
) -> None:
    """Tells `random_variable` and `log_prob` what kind of law the instances of a class, or a subclass, have.

    What you state is trusted, and overrides what the library knows about the class.

    Args:
      cls: the class.
      kind: "continuous" for a density with respect to volume, which any invertible map may then transform;
        "discrete" for a mass function on the integers, whatever their dtype; "other" for a law that is
        scored only when its draw is returned as it is.
      bounds: `(low, high)`, or a function from an instance to such a pair of arrays. An element beyond
        them has a log density of -inf, whatever `log_prob` gives. Either may be infinite.
      sample: `(instance, key) -> array`. By default, the instance's `sample` method.
      log_prob: `(instance, array) -> array`, with a term for each index of some leading axes. By default,
        the instance's `log_prob` method.
    """
    if not isinstance(cls, type):
        raise TypeError(f"ppl.register_distribution expects a class, but got {cls!r:.80}")
    if kind not in (kinds := [member.value for member in SampleKind]):
        raise ValueError(f"Expected `kind` to be one of {kinds}, but got {kind!r}.")
    for name, function in (("sample", sample), ("log_prob", log_prob)):
        if function is not None:
            require_callable(function, "register_distribution")
        elif not callable(getattr(cls, name, None)):
            raise TypeError(f"{cls.__name__} has no `{name}` method, so pass a function as `{name}=`.")
    if bounds is not None and not callable(bounds):
        if (
            not isinstance(bounds, tuple | list)
            or len(bounds) != 2
            or None in bounds
            or not bounds[0] <= bounds[1]
        ):
            raise ValueError(f"Expected `bounds` to be (low, high) or a function, but got {bounds!r}.")
        pair = bounds[0], bounds[1]
        bounds = lambda _: pair
    _REGISTERED[cls] = _Registration(SampleKind(kind), bounds, sample, log_prob)


def _registration(obj: Any) -> _Registration | None:
    return next((_REGISTERED[cls] for cls in type(obj).__mro__ if cls in _REGISTERED), None)


def is_registered(obj: Any) -> bool:
    return _registration(obj) is not None


def is_distribution(obj: Any) -> bool:
    has_methods = all(callable(getattr(obj, name, None)) for name in ("sample", "log_prob"))
    return is_registered(obj) or (has_methods and not isinstance(obj, type))


def sample_of(obj: Any, key: Any) -> Any:
    try:
        return _call_sample(obj, key)
    except NotImplementedError as error:
        raise TypeError(
            f"Expected a distribution that can be sampled, but `{type(obj).__name__}` cannot be."
        ) from error


def _call_sample(obj: Any, key: Any) -> Any:
    if (registration := _registration(obj)) and registration.sample:
        return registration.sample(obj, key)
    if library_of(obj) in (TFP, DISTRAX):
        return folding_if_needed(lambda: obj.sample(seed=key))
    parameters = inspect.signature(obj.sample).parameters
    for name in _NAMES_FOR_A_KEY:
        if name in parameters and parameters[name].kind is not inspect.Parameter.POSITIONAL_ONLY:
            return obj.sample(**{name: key})
    if not parameters or "shape" in next(iter(parameters)):
        raise TypeError(
            f"Expected `{type(obj).__name__}.sample` to take a PRNG key, but it takes {list(parameters)}."
            " Say how to call it with `ppl.register_distribution`."
        )
    return obj.sample(key)


def log_prob_of(obj: Any, x: Any) -> Any:
    registration = _registration(obj)
    return registration.log_prob(obj, x) if registration and registration.log_prob else obj.log_prob(x)


def describe(obj: Any, x: Type) -> Description:
    """Describes an object's law. x has its samples' type, after any leading axes that a wrapper adds."""
    obj = unwrapped(obj)
    registration, library = _registration(obj), library_of(obj)
    if library and not registration and (found := _DESCRIBERS[library](describe, obj, x)):
        return found
    log_prob = lambda value: jnp.asarray(log_prob_of(obj, value))
    shape = jax.eval_shape(log_prob, x).shape
    if len(shape) > len(x.shape) or shape != without_event(x.shape, len(x.shape) - len(shape)):
        raise Refusal(
            f"expected `{type(obj).__name__}.log_prob` to give a term for each index of some leading axes of"
            f" its sample, whose shape is {x.shape}, but got the shape {shape}"
        )
    if registration is None or (registration.kind is SampleKind.OTHER and not registration.bounds):
        return domains.on_unknown_domain(log_prob, lambda key: sample_of(obj, key), x)
    low, high = registration.bounds(obj) if registration.bounds else (-math.inf, math.inf)
    if registration.kind is SampleKind.CONTINUOUS:
        return domains.on_domain(domains.interval(low, high), log_prob, x)
    box = (
        domains.integers(low, high)
        if registration.kind is SampleKind.DISCRETE
        else domains.Domain(SampleKind.OTHER, low, high)
    )
    # Not every value within the bounds need be possible.
    point = lambda _: sample_of(obj, jax.random.key(0))
    return domains.on_domain(dataclasses.replace(box, point=point), log_prob, x)
