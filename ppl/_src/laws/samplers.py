"""The table of samplers that tracing recognises: how each may have been called, and its law.

Any other sampler is opened. That is how `lognormal`, `pareto`, `rademacher`, `rayleigh` and `weibull_min`
get their densities, from the draws that they are made of.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import random
from jax.ad_checkpoint import checkpoint_name

from ppl._src.ir.library import LibraryFunction, Options, Shape, register_sampler
from ppl._src.ir.markers import POSITIVE
from ppl._src.laws import continuous, discrete, multivariate
from ppl._src.laws.law import Law
from ppl._src.laws.urns import in_lanes, ranking, urn
from ppl._src.samplers import distributions as ours

Function = Callable[..., Any]
Guesses = Callable[[Shape, Any, Sequence[Shape]], Iterable[Options]]

SAMPLERS: dict[str, list[LibraryFunction]] = {}
_MODES = ("low", "high", "highest")


def _register(
    sampler: Function,
    arity: int,
    law: Law | Callable[[Options], Law],
    guesses: Guesses,
    call: Function | None = None,
) -> None:
    """Adds a sampler to the table.

    `call` takes the key, the arrays and the options, if the sampler's own signature does not.
    """
    law_for = law if callable(law) else lambda options: law
    entry = LibraryFunction(
        sampler.__name__, call or sampler, arity, guesses, law_for, narrows=sampler is random.poisson
    )
    register_sampler(sampler, entry)
    SAMPLERS.setdefault(
        f"{'ppl' if sampler.__module__.startswith('ppl') else 'jax'}.random.{entry.name}", []
    ).append(entry)


def _each(options: Options, **choices: Iterable[Any]) -> Iterator[Options]:
    return (options | dict(zip(choices, picks)) for picks in itertools.product(*choices.values()))


def _plain(
    sampler: Function, kind: Any = jnp.floating, event_rank: int = 0, **choices: Sequence[Any]
) -> Guesses:
    """Guesses the options of a sampler that takes its result's dtype, and its shape less the event's axes."""

    def guesses(shape: Shape, dtype: Any, _: Sequence[Shape]) -> Iterable[Options]:
        if not jnp.issubdtype(dtype, kind) or len(shape) < event_rank:
            return []
        if kind is jnp.number and dtype.itemsize < 4:  # a count may overflow it, or be rounded
            return []
        batch = shape[: len(shape) - event_rank]
        accepted = {name: values for name, values in choices.items() if name in _keywords(sampler)}
        # Some samplers trace differently when their shape is left to the parameters.
        shapes = [batch, None] if _keywords(sampler)["shape"].default is None else [batch]
        return _each({"dtype": dtype}, **accepted, shape=shapes)

    return guesses


@functools.cache
def _keywords(sampler: Function) -> Any:
    return inspect.signature(sampler).parameters


_SCALAR_LAWS = {
    "beta": (2, continuous.BETA),
    "binomial": (2, discrete.BINOMIAL),
    "cauchy": (0, continuous.CAUCHY),
    "chisquare": (1, continuous.CHI_SQUARE),
    "exponential": (0, continuous.EXPONENTIAL),
    "f": (2, continuous.FISHER),
    "gamma": (1, continuous.GAMMA),
    "generalized_normal": (1, continuous.GENERALIZED_NORMAL),
    "geometric": (1, discrete.GEOMETRIC),
    "gumbel": (0, continuous.GUMBEL),
    "laplace": (0, continuous.LAPLACE),
    "loggamma": (1, continuous.LOG_GAMMA),
    "logistic": (0, continuous.LOGISTIC),
    "maxwell": (0, continuous.MAXWELL),
    "normal": (0, continuous.NORMAL),
    "poisson": (1, discrete.POISSON),
    "standard_gamma": (1, continuous.GAMMA),
    "t": (1, continuous.STUDENT),
    "triangular": (3, continuous.TRIANGULAR),
    "truncated_normal": (2, continuous.TRUNCATED_NORMAL),
    "wald": (1, continuous.WALD),
}

for _module in (random, ours):
    for _name, (_arity, _law) in _SCALAR_LAWS.items():
        if _sampler := getattr(_module, _name, None):
            _modes = {} if _name == "triangular" else {"mode": _MODES}  # its `mode` is a parameter
            _register(
                _sampler,
                _arity,
                _law,
                _plain(_sampler, jnp.number if _law.discrete else jnp.floating, 0, **_modes),
            )
    _register(_module.dirichlet, 1, multivariate.DIRICHLET, _plain(_module.dirichlet, event_rank=1))


def _uniform(key: Any, low: Any, high: Any, **options: Any) -> Any:
    return random.uniform(key, minval=low, maxval=high, **options)


def _randint(key: Any, low: Any, high: Any, **options: Any) -> Any:
    return random.randint(key, minval=low, maxval=high, **options)


def _bernoulli_guesses(shape: Shape, dtype: Any, _: Sequence[Shape]) -> Iterable[Options]:
    return _each({"shape": shape}, mode=_MODES[:2]) if jnp.issubdtype(dtype, bool) else []


def _maxwell_guesses(shape: Shape, dtype: Any, parameters: Sequence[Shape]) -> Iterable[Options]:
    return [{"shape": shape[: len(shape) - max(map(len, parameters))], "dtype": dtype}]


def _ball_guesses(shape: Shape, dtype: Any, parameters: Sequence[Shape]) -> Iterable[Options]:
    return [{"d": shape[-1], "shape": shape[:-1], "dtype": dtype}] if shape and not parameters[0] else []


def _multinomial_guesses(shape: Shape, dtype: Any, _: Sequence[Shape]) -> Iterable[Options]:
    # Whether `shape` includes the categories depends on the version of JAX.
    return _each({}, shape=[None, shape, shape[:-1]], dtype=[None, dtype]) if shape else []


def _categorical_guesses(shape: Shape, dtype: Any, parameters: Sequence[Shape]) -> Iterable[Options]:
    rank = len(parameters[0])
    if jnp.issubdtype(dtype, jnp.integer):
        axes = range(-1, -rank - 1, -1)
        yield from _each(
            {"shape": shape, "logits_shape": parameters[0]}, mode=_MODES, replace=[True, False], axis=axes
        )


def _categorical(key: Any, logits: Any, logits_shape: Shape, **options: Any) -> Any:
    return random.categorical(key, logits, **options)


def _categorical_law(options: Options) -> Law:
    size = options["logits_shape"][options["axis"]]
    if options["replace"]:
        return discrete.categorical(options["axis"], size)
    batch, rank = len(options["logits_shape"]) - 1, len(options["shape"])
    # The draw's last axes are those of the logits, but for the one that holds the labels.
    lanes = [(rank - batch, int(axis > batch + options["axis"])) for axis in range(batch)]
    return in_lanes(ranking(rank - batch, size), lanes, rank)


def _permutation_guesses(shape: Shape, dtype: Any, parameters: Sequence[Shape]) -> Iterable[Options]:
    return _each({"rank": len(shape)}, axis=range(len(shape))) if parameters[0] == shape else []


def _permutation(key: Any, items: Any, rank: int, axis: int) -> Any:
    return random.permutation(key, items, axis, independent=rank > 1)


def _permutation_law(options: Options) -> Law:
    rank, axis = options["rank"], options["axis"]
    lanes = [(0, 0)] * axis + [(1, 1)] * (rank - axis - 1)
    return in_lanes(urn("permutation", lambda items: (items, None), False, 1), lanes, rank)


def _choice_guesses(shape: Shape, dtype: Any, parameters: Sequence[Shape]) -> Iterable[Options]:
    vectors = all(len(parameter) == 1 for parameter in parameters)
    return (
        _each({"shape": shape, "size": parameters[0][0]}, mode=_MODES, replace=[True, False])
        if vectors
        else []
    )


def _register_choice(arity: int, holds_items: bool, contents: Function, arguments: Function) -> None:
    def law(options: Options) -> Law:
        labels = None if holds_items else options["size"]
        return urn("choice", contents, options["replace"], len(options["shape"]), labels, arity > holds_items)

    call = lambda key, *arrays, size, **options: random.choice(key, **arguments(*arrays), **options)
    _register(random.choice, arity, law, _choice_guesses, call)


def _weights(p: Any) -> Any:
    return p.astype(jnp.result_type(p, 1.0))


_register(random.uniform, 2, continuous.UNIFORM, _plain(random.uniform), _uniform)
_register(
    random.randint,
    2,
    lambda o: discrete.uniform_integers(o["dtype"]),
    _plain(random.randint, jnp.integer),
    _randint,
)
_register(
    random.bits, 0, lambda o: discrete.random_bits(o["dtype"]), _plain(random.bits, jnp.unsignedinteger)
)
_register(random.bernoulli, 1, discrete.BERNOULLI, _bernoulli_guesses)
_register(random.categorical, 1, _categorical_law, _categorical_guesses, _categorical)
_register(random.double_sided_maxwell, 2, continuous.TWO_SIDED_MAXWELL, _maxwell_guesses)
_register(random.ball, 1, multivariate.BALL, _ball_guesses, lambda key, p, **o: random.ball(key, p=p, **o))
_register(random.multinomial, 2, multivariate.MULTINOMIAL, _multinomial_guesses)
_register(
    random.multivariate_normal,
    2,
    multivariate.MULTIVARIATE_NORMAL,
    _plain(random.multivariate_normal, event_rank=1, method=("cholesky", "eigh", "svd")),
)
_register(random.permutation, 1, _permutation_law, _permutation_guesses, _permutation)
_register_choice(2, True, lambda a, p: (a, _weights(p)), lambda a, p: {"a": a, "p": p})
_register_choice(1, False, lambda p: (jnp.arange(p.size), _weights(p)), lambda p: {"a": p.size, "p": p})
_register_choice(1, True, lambda a: (a, None), lambda a: {"a": a})


def _weibull(key: Any, scale: Any, concentration: Any, shape: Shape, dtype: Any) -> Any:
    noise = -jnp.log1p(-random.uniform(key, shape, dtype))
    return jnp.power(noise, checkpoint_name(1.0 / concentration, POSITIVE)) * checkpoint_name(scale, POSITIVE)


register_sampler(
    random.weibull_min,
    LibraryFunction("weibull_min", random.weibull_min, 2, _plain(random.weibull_min), opened=_weibull),
)
