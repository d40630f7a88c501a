"""Plain functions as objects of TensorFlow Probability, which is imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from ppl._src.ir.stage import require_callable


def _tfp_classes() -> Any:
    try:
        importlib.import_module("tensorflow_probability.substrates.jax.distributions")
    except Exception as error:  # a stale release fails on whichever name JAX has dropped
        raise ImportError(
            f"Could not import TensorFlow Probability ({type(error).__name__}: {error}). Its stable"
            " releases do not work with this JAX. Run:\n"
            "  pip uninstall -y tensorflow-probability tfp-nightly && pip install tfp-nightly"
        ) from error
    return importlib.import_module("ppl._src.density.export.tfp_classes")


def as_bijector(f: Callable[[Any], Any], *, event_ndims: int = 0) -> Any:
    """Returns a TFP bijector whose inverse and Jacobians are derived from `f`.

    Args:
      f: a one-to-one function from one event to an array of the same shape. It is mapped over any
        leading axes.
      event_ndims: the number of axes of an event: 0 for a function of a scalar, 1 of a vector.

    Raises:
      NonInvertibleError: when an inverse or a Jacobian is first asked for, if `f` is not shown to be
        one-to-one. Unlike `inverse`, a bijector never takes a principal branch.
    """
    require_callable(f, "as_bijector")
    if isinstance(event_ndims, bool) or not isinstance(event_ndims, int) or event_ndims < 0:
        raise ValueError(
            f"Expected `event_ndims` to be an int that is not negative, but got {event_ndims!r}."
        )
    return _tfp_classes().FunctionBijector(f, event_ndims)


def as_distribution(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns a TFP distribution that samples by `f(key, *args, **kwargs)` and scores by `log_prob(f)`.

    One call of `f` is one event, which may be a pytree, and the batch shape is empty.

    Raises:
      NoDensityError: when a sample is first scored, if no density can be derived.
    """
    require_callable(f, "as_distribution")
    return _tfp_classes().FunctionDistribution(f, args, kwargs)
