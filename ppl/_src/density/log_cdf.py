"""`log_cdf`, `log_survival` and `quantile`: from a sampler to its distribution function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.analysis.plates import Plates
from ppl._src.density.integrate.numerical.integral import Method, density_by
from ppl._src.density.log_prob import as_sampler, sampler_derived_once, staged_sampler
from ppl._src.density.measures.measure import Values
from ppl._src.density.model import Model
from ppl._src.density.output_laws import OutputLaw, output_laws
from ppl._src.density.rows import rows_behind
from ppl._src.errors import NoDensityError, Refusal, refusing_with
from ppl._src.ir.arguments import leaves_like, taking_data, unlisted
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import numpy_promotion, program_of
from ppl._src.laws.law import safe_log
from ppl._src.normalise.passes import normalise
from ppl._src.simplify.passes import simplified

Function = Callable[..., Any]


def _exact(program: Program, point: Sequence[Any], side: int, reduce: bool) -> Any:
    laws, at = output_laws(program)
    terms = [output.log_tails(y, at)[side] for output, y in zip(laws, point)]
    return jnp.asarray(Plates(program).total(zip(program.outputs, map(jnp.sum, terms)))) if reduce else terms


def _as_a_mass(method: Method, program: Program, point: Sequence[Any], side: int, reduce: bool) -> Any:
    """A tail is the mass of flags that say on which side of the point each element falls."""
    flags = lambda key: [x > y if side else x <= y for x, y in zip(program(key), point)]
    compared = normalise(program_of(flags, program.inputs[0].aval)[0])
    if not reduce and sum(y.size for y in point) > 1:
        model = Model.of_sampler(compared)
        rows = len(point) == 1 and rows_behind(model, model.outputs, point[0].shape)
        if not (rows and model.varying.isdisjoint(rows.leaves)):
            raise Refusal(
                "the elements are not known to be independent, so each needs an integral of its own",
                remedy="Return one element, and map over them; or leave `reduce` on.",
            )
    density = density_by(method, compared, [jnp.ones(y.shape, bool) for y in point])
    if reduce:
        return jnp.where(sum(jnp.isnan(y).sum() for y in point) > 0, jnp.nan, density.total())
    return [jnp.where(jnp.isnan(y), jnp.nan, term) for y, term in zip(point, density.per_element())]


def _log_tail(f: Any, side: int, reduce: bool, name: str, method: Method) -> Function:
    f = as_sampler(f, name)

    @sampler_derived_once(f)
    @simplified
    def log_tail(point: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with refusing_with(NoDensityError, location_of_definition(f)):
            program, shapes = staged_sampler(f, args, kwargs, point)
            leaves = leaves_like(shapes, point, "point")
            with numpy_promotion():
                try:
                    found = _exact(program, leaves, side, reduce)
                except Refusal:
                    if method.name is None:
                        raise
                    found = _as_a_mass(method, program, list(map(jnp.asarray, leaves)), side, reduce)
                if not reduce:
                    return jax.tree.unflatten(jax.tree.structure(shapes), found)
                return jnp.where(found == -jnp.inf, -jnp.inf, found)

    return taking_data(log_tail, f)


def log_cdf(
    f: Any, *, reduce: bool = True, integrate: str | None = None, tolerance: float | None = None
) -> Function:
    """Returns `(y, *args, **kwargs) -> log P(f(key, *args, **kwargs) <= y)`, accurate far into the tails.

    Args:
      f: a sampler whose output's elements are independent, or a distribution object.
      reduce: if true, gives the log of the chance that every element is at most its y. If false, gives
        each element's own, in the structure of the output.
      integrate: a method for hidden draws with no closed form, as for `log_prob`.
      tolerance: that of quadrature.

    Raises:
      NoDensityError: when the result is first called, if no distribution function can be derived.
    """
    return _log_tail(f, 0, reduce, "log_cdf", Method(integrate, tolerance))


def log_survival(
    f: Any, *, reduce: bool = True, integrate: str | None = None, tolerance: float | None = None
) -> Function:
    """Returns `(y, *args, **kwargs) -> log P(f(key, *args, **kwargs) > y)`. Otherwise it is as `log_cdf`."""
    return _log_tail(f, 1, reduce, "log_survival", Method(integrate, tolerance))


def _quantiles(output: OutputLaw, q: Any, at: Values) -> Any:
    shape, q = output.aval.shape, jnp.asarray(q, output.real)
    if q.ndim > len(shape):
        return jax.vmap(lambda each: _quantiles(output, each, at))(q)
    if any(own not in (1, size) for own, size in zip(q.shape[::-1], shape[::-1])):
        raise ValueError(f"Expected probabilities that broadcast to the shape {shape}, but got {q.shape}.")
    is_valid = (q >= 0) & (q <= 1)
    q = jnp.where(is_valid, q, 0.5)
    upper = jnp.where(q == 1, -jnp.inf, jnp.log1p(-jnp.where(q == 1, 0, q)))
    return jnp.where(is_valid, output.quantile((safe_log(q), upper), at), jnp.nan)


def quantile(f: Any) -> Function:
    """Returns `(q, *args, **kwargs) -> ` the least y at which each element's distribution function reaches q.

    `f` is as for `log_cdf`. q is one array for all the outputs, or has their structure. It broadcasts
    against each output, and any further leading axes are kept. The result is in floats, and is NaN for a q
    outside [0, 1]; at 0 and 1 it gives the ends of the support.
    """
    f = as_sampler(f, "quantile")

    @sampler_derived_once(f)
    @simplified
    def quantile(q: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with refusing_with(NoDensityError, location_of_definition(f)):
            program, shapes = staged_sampler(f, args, kwargs, q)
            structure, q = jax.tree.structure(shapes), unlisted(q)
            is_one = jax.tree_util.treedef_is_leaf(jax.tree.structure(q))
            if not is_one and jax.tree.structure(q) != structure:  # type: ignore[operator]
                raise TypeError(
                    f"Expected one array of probabilities, or {structure}, but got {jax.tree.structure(q)}."
                )
            with numpy_promotion():
                laws, at = output_laws(program)
                levels = [q] * len(laws) if is_one else jax.tree.leaves(q)
                return jax.tree.unflatten(structure, [_quantiles(m, own, at) for m, own in zip(laws, levels)])

    return taking_data(quantile, f)
