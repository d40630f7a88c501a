"""Objects that stand for several draws. Each is run as the program that it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from ppl._src.laws.objects.bijector import bijector
from ppl._src.laws.objects.classes import DISTRAX, TFP, known_class, library_of
from ppl._src.laws.objects.description import Function
from ppl._src.laws.objects.registry import is_distribution, is_registered

_TFP_JOINTS = {
    f"JointDistribution{style}{batching}"
    for style in ("Coroutine", "Named", "Sequential")
    for batching in ("", "AutoBatched")
}


def program_of_object(obj: Any, draw_from: Callable[[Any], Function]) -> Function | None:
    """A sampler that makes each of the object's draws in turn, or None for an object that is one draw."""
    if is_registered(obj):
        return None
    if library_of(obj) == DISTRAX and known_class(obj, {"Joint"}):
        parts, structure = jax.tree.flatten(obj.distributions, is_distribution)
        return lambda key: jax.tree.unflatten(
            structure,
            [draw_from(part)(subkey) for part, subkey in zip(parts, jax.random.split(key, len(parts)))],
        )
    if library_of(obj) != TFP:
        return None
    if sampler := getattr(obj, "_ppl_sampler", None):  # it came from `as_distribution`
        return sampler
    if known_class(obj, _TFP_JOINTS):
        return lambda key: _run_joint(obj, draw_from, key)
    if known_class(obj, {"TransformedDistribution"}):
        base = program_of_object(obj.distribution, draw_from)
        if base is None and _is_nested(obj.dtype):
            base = draw_from(obj.distribution)
        if base and not _is_nested(obj.distribution.dtype) and _has_a_larger_batch(obj):
            return None  # TFP draws afresh for each element of the bijector's batch
        return base and (lambda key: bijector(obj.bijector)(base(key)))
    return None


def _is_nested(dtype: Any) -> bool:
    return isinstance(dtype, list | tuple | dict)


def _has_a_larger_batch(transformed: Any) -> bool:
    return transformed.batch_shape != transformed.distribution.batch_shape


def _run_joint(joint: Any, draw_from: Callable[[Any], Function], key: Any) -> Any:
    model, value = joint._model_coroutine(), None
    values: list[Any] = []
    while True:
        try:
            part = model.send(value)
        except StopIteration:
            return joint._model_unflatten(values)
        part = part.distribution if isinstance(part, joint.Root) else part
        value = draw_from(part)(jax.random.fold_in(key, len(values)))
        values.append(value)
