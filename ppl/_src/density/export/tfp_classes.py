"""The classes behind `as_bijector` and `as_distribution`. Importing this imports TFP."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tensorflow_probability.python.internal.backend.jax import TensorShape
from tensorflow_probability.substrates import jax as tfp

from ppl._src.density.log_prob import log_prob, staged_sampler
from ppl._src.density.sampled import sample_and_log_prob
from ppl._src.errors import NoDensityError, NonInvertibleError, refusing_with
from ppl._src.inversion.api import forward_and_fldj, inverse_and_ildj, staged_for_inversion
from ppl._src.inversion.derivation import Derivation, Mode
from ppl._src.inversion.invert import require_complete
from ppl._src.inversion.registry import rule_for
from ppl._src.ir.arguments import as_arguments, as_data, unlisted
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import numpy_promotion
from ppl._src.laws.objects.description import without_event
from ppl._src.normalise.passes import normalise

Function = Callable[..., Any]


def _name_of(f: Function) -> str:
    name = getattr(f, "__name__", "")
    return name if name.isidentifier() else "function"


def _over_leading_axes(function: Function, count: int) -> Function:
    for _ in range(count):
        function = jax.vmap(function)
    return function


def _require_one_to_one(f: Function, event: jax.core.ShapedArray) -> None:
    with refusing_with(NonInvertibleError, location_of_definition(f)):
        program, _ = staged_for_inversion(f, [event], {}, ())

        def derive(y: Any) -> None:
            derivation = Derivation(normalise(program), rule_for, Mode(principal_branch=False))
            derivation.observe(program.outputs[0], y, ())
            derivation.run()
            require_complete(derivation)

        with numpy_promotion():
            jax.eval_shape(derive, program.outputs[0].aval)


class FunctionBijector(tfp.bijectors.Bijector):
    def __init__(self, f: Function, event_ndims: int) -> None:
        self._f, self._event_ndims = f, event_ndims
        self._backwards, self._forwards = inverse_and_ildj(f), forward_and_fldj(f)
        self._one_to_one_on: set[Any] = set()
        super().__init__(
            forward_min_event_ndims=event_ndims,
            parameters={"f": f, "event_ndims": event_ndims},
            name=_name_of(f),
        )

    @classmethod
    def _parameter_properties(cls, dtype: Any) -> dict[str, Any]:
        return {}

    def _for_each_event(self, function: Function, value: Any) -> Any:
        value = jnp.asarray(value, jnp.result_type(value, 1.0))
        leading = value.ndim - self._event_ndims
        if leading < 0:
            raise ValueError(f"Expected at least {self._event_ndims} axes, but got the shape {value.shape}.")
        event = jax.core.ShapedArray(value.shape[leading:], value.dtype)
        if event not in self._one_to_one_on:
            result = jax.eval_shape(lambda x: self._f(x), event)
            if getattr(result, "shape", None) != event.shape:
                raise ValueError(
                    f"Expected the function of a bijector to keep the shape {event.shape} of an event, but it"
                    f" gave {jax.tree.map(np.shape, result)}. Is `event_ndims={self._event_ndims}` right?"
                )
            if function is not self._f:
                _require_one_to_one(self._f, event)
                self._one_to_one_on.add(event)
        return _over_leading_axes(function, leading)(value)

    def _forward(self, x: Any) -> Any:
        return self._for_each_event(self._f, x)

    def _inverse(self, y: Any) -> Any:
        return self._for_each_event(self._backwards, y)[0]

    def _inverse_log_det_jacobian(self, y: Any) -> Any:
        return self._for_each_event(self._backwards, y)[1]

    def _forward_log_det_jacobian(self, x: Any) -> Any:
        return self._for_each_event(self._forwards, x)[1]


class FunctionDistribution(tfp.distributions.Distribution):
    def __init__(self, f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._f, (self._args, self._kwargs) = f, as_arguments((args, kwargs))
        self._scorer, self._scored_sampler = log_prob(f), sample_and_log_prob(f)
        with refusing_with(NoDensityError, location_of_definition(f)):
            self._types = staged_sampler(f, self._args, self._kwargs)[1]
        super().__init__(
            dtype=jax.tree.map(lambda leaf: leaf.dtype.type, self._types),
            # It may hold discrete draws. Gradients flow through `sample` wherever they do through `f`.
            reparameterization_type=tfp.distributions.NOT_REPARAMETERIZED,
            validate_args=False,
            allow_nan_stats=True,
            parameters={"f": f, "args": args, "kwargs": kwargs},
            name=_name_of(f),
        )

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return {}

    def _ppl_sampler(self, key: Any) -> Any:
        return self._f(key, *self._args, **self._kwargs)

    def _event_shape(self) -> Any:
        return jax.tree.map(lambda leaf: TensorShape(leaf.shape), self._types)

    def _event_shape_tensor(self) -> Any:
        return jax.tree.map(lambda leaf: np.array(leaf.shape, np.int32), self._types)

    def _batch_shape(self) -> Any:
        return TensorShape([])

    def _batch_shape_tensor(self) -> Any:
        return np.array([], np.int32)

    def _for_each_key(self, draw: Function, sample_shape: Any, seed: Any) -> Any:
        if seed is None:
            raise ValueError("Expected a PRNG key, as in `sample(seed=key)`.")
        shape = tuple(map(int, np.ravel(sample_shape)))
        return _over_leading_axes(draw, len(shape))(jax.random.split(seed, shape)) if shape else draw(seed)

    def _call_sample_n(self, sample_shape: Any, seed: Any) -> Any:
        return self._for_each_key(self._ppl_sampler, sample_shape, seed)

    def _sample_and_log_prob(self, sample_shape: Any, seed: Any) -> Any:
        scored = lambda key: self._scored_sampler(key, *self._args, **self._kwargs)
        return self._for_each_key(scored, sample_shape, seed)

    def _call_log_prob(self, value: Any, name: str) -> Any:
        """In place of TFP's own, which would cast a fractional count to an integer."""
        return self._log_prob(value)

    def _log_prob(self, value: Any) -> Any:
        structure: Any
        types, structure = jax.tree.flatten(self._types)
        try:
            leaves = [jnp.asarray(unlisted(as_data(leaf))) for leaf in structure.flatten_up_to(value)]
        except ValueError as error:
            raise TypeError(f"Expected a sample with the structure {structure}. {error}") from None
        for leaf, event in zip(leaves, types):
            if leaf.ndim < event.ndim or leaf.shape[leaf.ndim - event.ndim :] != event.shape:
                raise ValueError(
                    f"Expected the shape of a sample to end in {event.shape}, but got {leaf.shape}."
                )
        batch = np.broadcast_shapes(*(without_event(leaf.shape, t.ndim) for leaf, t in zip(leaves, types)))
        leaves = [jnp.broadcast_to(leaf, batch + event.shape) for leaf, event in zip(leaves, types)]
        score = lambda *arrays: self._scorer(structure.unflatten(arrays), *self._args, **self._kwargs)
        return _over_leading_axes(score, len(batch))(*leaves)
