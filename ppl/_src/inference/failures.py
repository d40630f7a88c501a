"""Errors that a model raises while compiled code runs it, as an ODE solver does when it is out of steps."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import jax

from ppl._src.ir.matching import vocabulary
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of


class ModelError(jax.errors.JaxRuntimeError, ValueError):
    """The model's own code raised an error at some values of its parameters."""


def is_the_models(error: Exception) -> bool:
    """JAX hands on what a callback raised as text, in either of two types."""
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and "error calling callback" in str(
        error
    )


@contextlib.contextmanager
def naming_failures(program: Program) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ModelError) or not is_the_models(error):
            raise
        callers = (e for e in program.equations if any("callback" in name for name in vocabulary([e])))
        places = dict.fromkeys(str(place) for place in map(location_of, callers) if place)
        # The message is the first wording after the innermost error's type.
        said = re.split(r"(?m)^[\w.]*Error: ", str(error))[-1].splitlines()
        cause = next((line.strip() for line in said if any(map(str.isalpha, line))), "")
        remedy = (
            "Inference tries extreme values of the parameters. Have the model give NaN or inf there instead,"
            " which the sampler rejects (`throw=False` for a diffrax solve); or allow a solver more steps; or"
            " tighten the priors."
        )
        raise ModelError("\n  ".join([f"The model raised an error: {cause}", *places, remedy])) from error
