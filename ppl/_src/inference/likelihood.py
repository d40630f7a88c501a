"""The likelihood of a model that takes its parameters as an argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ppl._src.density.log_prob import log_prob, staged_sampler
from ppl._src.errors import NoDensityError, refusing_with
from ppl._src.inference.covariates import applied
from ppl._src.inference.failures import naming_failures
from ppl._src.inference.naming import named_values
from ppl._src.inference.observations import missing, named_arrays, require_shape
from ppl._src.inference.running import compiled_quickly
from ppl._src.ir.arguments import arguments_of
from ppl._src.ir.data import element, is_pandas
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of_definition

Function = Callable[..., Any]


def refuse_gaps(name: str, gaps: np.ndarray) -> None:
    if gaps.any():
        raise ValueError(
            f"{element(name, np.argwhere(gaps)[0])} is missing, and the density of the other data needs it."
            " Maximising over it would bias the fit: use ppl.infer.nuts or vi, which integrate it out."
        )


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
    """`score(params, data, arrays)`. The arrays are the arguments that are taken by row, if any are."""

    score: Function
    data: dict[str, np.ndarray]
    arrays: dict[int, Any]
    program: Program


def likelihood_of(
    model: Function, params: Any, args: Sequence[Any], observed: Any, by_row: bool
) -> Likelihood:
    given = applied(model, args, observed, "fit", 2)
    whole = lambda each: lambda key, params, _: each(key, params)
    run, arrays = _by_row(model, args) if by_row else (whole(given), {})
    likelihood, data, terms = _scored(model, run, params, arrays, observed, by_row)
    total = lambda terms: np.array([sum(own.sum() for own in terms.values())])
    if given.has_gaps:
        readings = [(likelihood, data, terms)]
        readings += [
            _scored(model, whole(m), params, arrays, observed, by_row)
            for m in (given.filled_low, given.filled)
        ]
        # A coefficient that starts at zero would hide its covariate.
        moved = jax.tree.map(lambda x: x + 0.01 * (1 + abs(x)), params)
        plain, low, high = (np.append(total(t), each.score(moved, each.data, {})) for each, _, t in readings)
        likelihood = readings[-1][0] if given.drops_rows(plain, low, high, data) else likelihood
    for name, own in terms.items():
        for flat in np.flatnonzero(~np.isfinite(own))[:1]:
            index = tuple(np.argwhere(~missing(data[name]))[flat])
            cause = "outside the model's support" if own.flat[flat] == -np.inf else "not of finite density"
            hint = " Its row has a missing covariate." if _has_gap(arrays, index) else ""
            raise ValueError(
                f"The observed {element(name, index)} = {data[name][index]} is {cause} at `params`.{hint}"
            )
    return likelihood


def _has_gap(arrays: dict[int, Any], index: tuple[int, ...]) -> bool:
    return any(missing(np.asarray(array[index[0]])).any() for array in arrays.values())


def _scored(
    model: Function, run: Function, params: Any, arrays: dict[int, Any], observed: Any, by_row: bool
) -> tuple[Likelihood, dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The likelihood, the data with their gaps, and the terms of those that are present, at `params`."""

    def named(key: Any, params: Any, arrays: dict[int, Any]) -> dict[str, Any]:
        values, factors = named_values(lambda key: run(key, params, arrays), key)
        if factors:
            raise ValueError(f"With `params`, a model may have no factors, but it has {list(factors)}.")
        return values

    types = jax.eval_shape(named, jax.random.key(0), params, {i: x[0] for i, x in arrays.items()})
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
    present = {name: np.flatnonzero(~missing(value)) for name, value in data.items() if missing(value).any()}
    known = lambda values: {n: values[n].ravel()[present[n]] if n in present else values[n] for n in data}
    sampler = lambda key, params, arrays: known(named(key, params, arrays))
    sampler.__wrapped__ = model  # type: ignore[attr-defined]
    with refusing_with(NoDensityError, location_of_definition(model)):
        program = staged_sampler(sampler, (params, {i: x[0] for i, x in arrays.items()}), {})[0]
    try:
        with naming_failures(program):
            first_terms = _first_terms(sampler, known(data), params, arrays, by_row)
    except NoDensityError:
        if present:  # if the complete data have a density, the gaps are to blame
            complete = lambda key: {n: x for n, x in named(key, params, arrays).items() if n in data}
            jax.eval_shape(log_prob(complete), data)
        for name in present:
            refuse_gaps(name, missing(data[name]))
        raise
    score = log_prob(sampler)
    scoring = lambda params, data, arrays: score(data, params, arrays)
    return Likelihood(scoring, known(data), arrays, program), data, first_terms


def _first_terms(
    sampler: Function, data: Any, params: Any, arrays: Any, by_row: bool
) -> dict[str, np.ndarray]:
    terms = lambda row: log_prob(sampler, reduce=False)(row[0], params, row[1])
    whole = (lambda rows: jax.lax.map(terms, rows)) if by_row else terms
    return jax.device_get(compiled_quickly(whole, (data, arrays))((data, arrays)))
