"""Results as ArviZ's own type: `InferenceData` before version 1, and `xarray.DataTree` from then on."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl._src.density.simulator import Draw, Simulator
from ppl._src.inference.covariates import blanked
from ppl._src.inference.extra import optional
from ppl._src.inference.identity import identities
from ppl._src.inference.locality import IS_OWN, own_draws
from ppl._src.inference.observations import missing, require_name
from ppl._src.inference.running import for_each_draw, over_draws
from ppl._src.inference.tables import layouts_of
from ppl._src.inference.target import MISSING, Record, Target

DRAWS = "underlying_draws"  # the group that `predictive` reads
# Format 1 has no such attribute. Its draws are those of the model's loops as written, before normalising.
_FORMAT_ATTRIBUTE, _FORMAT = "ppl_format", 2

_SAMPLE_AXES = ("chain", "draw")
DROPS_ROWS = "ppl_drops_rows"  # marks the draws of a fit whose missing covariates did not count

Arrays = Mapping[str, np.ndarray]


class Axes:
    """The user's names for axes and for their entries, checked before any long run."""

    def __init__(self, simulator: Simulator, dims: Any, coords: Any, fitted: Any = None) -> None:
        """Those of a `fitted` result carry over, where they still fit."""
        self.coords = {axis: np.asarray(entries) for axis, entries in (coords or {}).items()}
        self.dims: dict[str, list[str]] = {}
        sizes = {axis: len(entries) for axis, entries in self.coords.items()}
        for key, axes in (dims or {}).items():
            require_name(name := key.replace("/", "."), simulator.names)
            axes, shape = [axes] if isinstance(axes, str) else list(axes), simulator.type_of(name).shape
            if len(axes) > len(shape) or any(sizes.setdefault(a, n) != n for a, n in zip(axes, shape)):
                expected = {axis: sizes[axis] for axis in axes if axis in sizes}
                raise ValueError(
                    f"{name!r} has shape {shape}, which does not fit its dims {axes}: {expected}."
                )
            self.dims[name] = axes
        for group in (getattr(fitted, n) for n in ("observed_data", "posterior") if hasattr(fitted, n)):
            for name in (n for n in simulator.names if n in group.data_vars and n not in self.dims):
                self._inherit(name, group[name], simulator.type_of(name).shape, sizes)
        for name in simulator.names.keys() & {*_SAMPLE_AXES, *sizes}:
            raise ValueError(
                f"The model names a value {name!r}, which is also the name of an axis. Rename it."
            )

    def _inherit(self, name: str, array: Any, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
        axes = [axis for axis in array.dims if axis not in _SAMPLE_AXES]
        if len(axes) == len(shape) and all(sizes.get(axis, size) == size for axis, size in zip(axes, shape)):
            self.dims[name] = axes
            sizes |= zip(axes, shape)
            kept = (axis for axis in axes if array.sizes[axis] == sizes[axis])
            self.coords = {axis: array[axis].values for axis in kept} | self.coords

    def dataset(self, arrays: Arrays, sampled: bool = True, flattened: Collection[str] = ()) -> Any:
        leading = [*_SAMPLE_AXES] * sampled
        variables = {}
        coords: dict[str, np.ndarray] = {}
        for name, array in arrays.items():
            rank = array.ndim - len(leading)
            axes = [f"{name}_observed"] if name in flattened else self.dims.get(name, [])[:rank]
            axes = [*leading, *axes, *(f"{name}_dim_{i}" for i in range(len(axes), rank))]
            variables[name] = axes, array
            coords |= {axis: self.coords.get(axis, np.arange(n)) for axis, n in zip(axes, array.shape)}
        return optional("xarray").Dataset(
            variables, coords, {"inference_library": "ppl", _FORMAT_ATTRIBUTE: _FORMAT}
        )


def uses_data_trees() -> bool:
    return int(optional("arviz").__version__.split(".")[0]) >= 1


def as_result(groups: Mapping[str, Any]) -> Any:
    arviz, groups = optional("arviz"), {name: group for name, group in groups.items() if len(group)}
    if uses_data_trees():
        return optional("xarray").DataTree.from_dict(groups)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not defined in the InferenceData scheme")
        return arviz.InferenceData(**groups)


def group_of(result: Any, name: str) -> dict[str, np.ndarray]:
    """A result's group of this name; empty if there is none."""
    group = getattr(result, name, None)
    return {} if group is None else {str(key): np.asarray(array) for key, array in group.data_vars.items()}


def is_of_format_1(result: Any) -> bool:
    group = getattr(result, DRAWS, None)
    return group is not None and _FORMAT_ATTRIBUTE not in group.attrs


def groups_of(result: Any) -> dict[str, Any]:
    if hasattr(result, "children"):
        return {name: child.to_dataset() for name, child in result.children.items()}
    return {name: result[name] for name in result.groups()}


def recorder(target: Target, key: Any, shape: tuple[int, ...], log_likelihood: bool) -> Callable[[Any], Any]:
    """A function of positions, by chain and draw: what they stand for, and their pointwise terms."""
    with_terms = log_likelihood and target.observed
    describe = lambda key, position: (
        target.record_and_log_likelihood(position, key) if with_terms else (target.record(position, key), {})
    )
    described = over_draws(describe, key, shape, target.position_type)

    def recorded(positions: np.ndarray) -> tuple[Record, Arrays]:
        record, pointwise = described(positions)
        if filled := target.filled:
            others = for_each_draw(lambda key, position: filled.record(position, key), key, shape, positions)
            record = record._replace(values=blanked(record.values, others.values, 2))
        return record, pointwise

    return recorded


def posterior_groups(
    target: Target, record: Record, pointwise: Arrays, axes: Axes, args: Sequence[Any]
) -> dict[str, Any]:
    """The groups for what a `recorder` gave."""
    order = [name + ending for name in target.simulator.names for ending in ("", MISSING)]
    posterior = axes.dataset({name: record.values[name] for name in order if name in record.values})
    incomplete = {name: missing(value) for name, value in target.observed.items() if missing(value).any()}
    for name, mask in incomplete.items():
        if name + MISSING in posterior:
            if posterior[name + MISSING].dtype == bool:  # ArviZ cannot summarise flags
                posterior[name + MISSING] = posterior[name + MISSING].astype(np.int32)
            posterior.coords[f"{name}{MISSING}_dim_0"] = np.flatnonzero(mask)
    draws = axes.dataset(record.draws).assign_attrs(
        layouts_of(args) | ({DROPS_ROWS: 1} if target.filled else {})
    )
    for label, attributes in identities(target.simulator).items():
        if label in draws:
            draws[label].attrs = attributes
    for draw in (draw for name in target.observed for draw in own_draws(target.simulator, name)):
        if (label := target.simulator.labels[draw]) in draws:
            draws[label].attrs[IS_OWN] = 1
    return {
        "posterior": posterior,
        "log_likelihood": axes.dataset(pointwise, flattened=incomplete),
        "observed_data": axes.dataset(target.observed, sampled=False),
        DRAWS: draws,
    }


def posterior_at(target: Target, position: np.ndarray, more: Mapping[Draw, Any], args: Sequence[Any]) -> Any:
    """A result with one draw: a fitted position, and the values of `more` draws."""
    axes = Axes(target.simulator, None, None)
    record, pointwise = recorder(target, jax.random.key(0), (1, 1), False)(position[None, None])
    groups = posterior_groups(target, record, pointwise, axes, args)
    labelled = {target.simulator.labels[draw]: np.asarray(value)[None, None] for draw, value in more.items()}
    return as_result(groups | {DRAWS: groups[DRAWS].assign(axes.dataset(labelled))})
