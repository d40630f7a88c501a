"""The likelihood of a model that takes its parameters as an argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.density.integrate.numerical.integral import (
    EXACT,
    LAPLACE,
    QUADRATURE,
    Integral,
    Method,
    density_by,
    method_of,
)
from ppl._src.density.log_prob import staged_sampler
from ppl._src.errors import NoDensityError, refusing_with
from ppl._src.inference.compiling import Recent, compiled_quickly
from ppl._src.inference.covariates import applied
from ppl._src.inference.estimates import shaped_like
from ppl._src.inference.failures import naming_failures
from ppl._src.inference.naming import named_values
from ppl._src.inference.observations import missing, named_arrays, require_shape
from ppl._src.inference.optimum import Loss
from ppl._src.ir.arguments import arguments_of
from ppl._src.ir.caching import edition
from ppl._src.ir.compat import opened
from ppl._src.ir.data import element, is_pandas
from ppl._src.ir.fingerprint import fingerprint
from ppl._src.ir.integer_checks import program_to_check, warn_about_integers
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import numpy_promotion, trace_users
from ppl._src.simplify.passes import simplified

Function = Callable[..., Any]

_FAILURES = {
    EXACT: "its terms overflow",
    QUADRATURE: "an integral misses its tolerance, or the hidden draws cannot explain a group's data",
    LAPLACE: "Laplace's method finds no proper mode",
}


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and leaf.ndim > 0


def _by_row(model: Function, args: Sequence[Any]) -> tuple[Function, dict[int, Any]]:
    """The model as a function of `(key, params, arrays)`, and those arrays: its arguments that have rows."""
    tables = [_columns(x) if is_pandas(x, "DataFrame") else x for x in args]
    tree: Any
    leaves, tree = jax.tree.flatten(arguments_of(model, 2, tables, {})[0])
    filled = lambda arrays: tree.unflatten([arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}
    return lambda key, params, arrays: model(key, params, *filled(arrays)), arrays


def _columns(frame: Any) -> dict[Any, np.ndarray]:
    from ppl._src.ir.frames import arrays_of

    return arrays_of(frame)


class Likelihood(NamedTuple):
    """`score(params, data, arrays)`. The arrays are the arguments that are taken by row, if any are.

    Attributes:
      data: the elements of the `observed` values that are present.
      loss: minus the score, as a function of a flat position and the data; None by row.
      model: a function of a key and the parameters.
    """

    score: Function
    data: dict[str, np.ndarray]
    arrays: dict[int, Any]
    program: Program
    observed: dict[str, np.ndarray]
    method: str
    loss: Loss | None
    model: Function


_derived = Recent[tuple[Function, str, Loss | None, Program]](4)  # each holds its model's covariates


def position_of(params: Any) -> np.ndarray:
    return np.concatenate([np.ravel(np.asarray(leaf)) for leaf in jax.tree.leaves(params)])


def likelihood_of(
    model: Function, params: Any, args: Sequence[Any], observed: Any, method: Method, by_row: bool
) -> Likelihood:
    """Raises an error that names an observation, unless the likelihood is finite at `params`."""
    given = applied(model, args, observed, "fit", 2)
    whole = lambda each: lambda key, params, _: each(key, params)
    run, arrays = _by_row(model, args) if by_row else (whole(given), {})
    scored = lambda run: _scored(model, run, params, arrays, observed, method, by_row)
    likelihood, terms = scored(run)
    if given.has_gaps:
        readings = [(likelihood, terms), *(scored(whole(m)) for m in (given.filled_low, given.filled))]
        # A coefficient that starts at zero would hide its covariate.
        moved = jax.tree.map(lambda x: x + 0.01 * (1 + abs(x)), params)
        plain, low, high = (np.array([_total(each, p) for p in (params, moved)]) for each, _ in readings)
        if given.drops_rows(plain, low, high, likelihood.observed):
            likelihood, terms = readings[-1]
    with naming_failures(likelihood.program):
        if not by_row and np.isfinite(_total(likelihood, params)):
            return likelihood
        found = terms()
    data = likelihood.observed
    for name, own in found.items():
        for flat in np.flatnonzero(~np.isfinite(own))[:1]:
            index = tuple(np.argwhere(~missing(data[name]))[flat])
            cause = "outside the model's support" if own.flat[flat] == -np.inf else "not of finite density"
            hint = " Its row has a missing covariate." if _has_gap(arrays, index) else ""
            raise ValueError(
                f"The observed {element(name, index)} = {data[name][index]} is {cause} at `params`.{hint}"
            )
    if not by_row:
        raise ValueError(
            f"The likelihood is not finite at `params`: {_FAILURES[likelihood.method]}. Try another start."
        )
    return likelihood


def _total(likelihood: Likelihood, params: Any) -> Any:
    assert likelihood.loss
    return -np.asarray(likelihood.loss.value_and_grad(position_of(params), likelihood.data)[0])


def _has_gap(arrays: dict[int, Any], index: tuple[int, ...]) -> bool:
    return any(missing(np.asarray(array[index[0]])).any() for array in arrays.values())


def _checked(observed: Any, types: Any, arrays: dict[int, Any], by_row: bool) -> dict[str, np.ndarray]:
    data = named_arrays(observed, types, "observed")
    if not data:
        raise ValueError("Expected `observed` to hold the data to fit.")
    rows = next(iter(data.values())).shape[:1] if by_row else ()
    for name, value in data.items():
        require_shape(name, value, (*rows, *types[name].shape))
        if by_row and missing(value).any():
            raise ValueError(f"{element(name, np.argwhere(missing(value))[0])} is missing. Drop that row.")
    if wrong := [array.shape for array in arrays.values() if array.shape[:1] != rows]:
        raise ValueError(
            f"With `batch_size`, each array argument needs a leading axis of {rows[0]} rows, but one has"
            f" shape {wrong[0]}. Close over arrays that all rows share."
        )
    return data


def _scored(
    model: Function,
    run: Function,
    params: Any,
    arrays: dict[int, Any],
    observed: Any,
    method: Method,
    by_row: bool,
) -> tuple[Likelihood, Callable[[], dict[str, np.ndarray]]]:
    """The likelihood, and a way to the terms of the data that are present, at `params`."""

    def named(key: Any, params: Any, arrays: dict[int, Any]) -> dict[str, Any]:
        values, factors = named_values(lambda key: run(key, params, arrays), key)
        if factors:
            raise ValueError(f"With `params`, a model may have no factors, but it has {list(factors)}.")
        return values

    where, row = location_of_definition(model), {i: x[0] for i, x in arrays.items()}
    with refusing_with(NoDensityError, where):
        closed, types = trace_users(named, jax.eval_shape(jax.random.key, 0), params, row)
    if reads := program_to_check(closed):
        warn_about_integers(reads)
    data = _checked(observed, types, arrays, by_row)
    present = {name: np.flatnonzero(~missing(value)) for name, value in data.items() if missing(value).any()}
    known = lambda values: {
        n: values[n].ravel()[present[n]] if n in present else values[n] for n in sorted(data)
    }
    # The trace stands for the model from here on, so nothing that is kept can go stale.
    jaxpr, constants = opened(closed)
    constants = [x if isinstance(x, jax.Array) else np.array(x) for x in constants]
    traced = lambda *inputs: jax.tree.unflatten(
        jax.tree.structure(types), jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(inputs))
    )
    staged = lambda params, row: staged_sampler(lambda key: known(traced(key, params, row)), (), {})[0]

    def density(params: Any, data: Any, row: Any, finish: Function) -> Any:
        with refusing_with(NoDensityError, where), numpy_promotion(), jax.disable_jit(False):
            return finish(
                density_by(method, staged(params, row), [jnp.asarray(data[name]) for name in sorted(data)])
            )

    def derived() -> tuple[Function, str, Loss | None, Program]:
        methods: list[str] = []

        def total(found: Any) -> Any:
            methods.append(method_of(found))
            return found.total()

        score = simplified(lambda params, data, row: density(params, data, row, total))
        if by_row:
            jax.eval_shape(score, params, {name: x[0] for name, x in data.items()}, row)
        loss = (
            None
            if by_row
            else Loss(
                lambda x, data: -score(shaped_like(params, x), data, {}), position_of(params), known(data)
            )
        )
        with refusing_with(NoDensityError, where):
            return score, methods[0], loss, staged(params, row)

    def first_terms() -> dict[str, np.ndarray]:
        each = lambda found: found.conditional_terms() if isinstance(found, Integral) else found.per_element()
        terms = lambda rows: dict(zip(sorted(data), density(params, rows[0], rows[1], each)))
        whole = (lambda rows: jax.lax.map(terms, rows)) if by_row else terms
        return jax.device_get(compiled_quickly(whole, (known(data), arrays))((known(data), arrays)))

    shapes = tuple((name, x.shape, x.dtype) for name, x in known(data).items())
    facts = (
        fingerprint((closed, present)),
        jax.tree.structure((params, types)),
        shapes,
        method,
        by_row,
        edition(),
    )
    score, name, loss, program = _derived.get(facts, derived)
    plain = lambda key, params: traced(key, params, {})
    return Likelihood(score, known(data), arrays, program, data, name, loss, plain), first_terms
