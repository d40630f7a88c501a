"""`log_prob`: from a sampler to its log density."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.analysis.plates import Plates
from ppl._src.density.integrate.numerical.integral import Method, density_by
from ppl._src.errors import NoDensityError, Refusal, refusing_with
from ppl._src.ir import compat
from ppl._src.ir.arguments import leaves_like, taking_data
from ppl._src.ir.caching import derived_once
from ppl._src.ir.markers import draw_p
from ppl._src.ir.primitives import is_key
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of_definition, location_of_error
from ppl._src.ir.stage import numpy_promotion, program_of, require_callable
from ppl._src.ir.varying import run_varying
from ppl._src.laws.objects import draw_from, is_distribution
from ppl._src.simplify.passes import simplified

Function = Callable[..., Any]

_TRACING_ERRORS = (TypeError, ValueError, IndexError, AttributeError, NotImplementedError)


def staged_sampler(f: Function, args: Any, kwargs: dict[str, Any], like: Any = ()) -> tuple[Program, Any]:
    """The program of `f(key, *args, **kwargs)`, and its output's shapes. `like` is the sample, if any."""
    arrays = [leaf for leaf in jax.tree.leaves((like, args, kwargs)) if isinstance(leaf, jax.Array)]
    axes = compat.varying_axes(map(jax.typeof, arrays))

    def staged(make_key: Function, axes: frozenset[Any] = axes) -> tuple[Program, Any]:
        key = jax.eval_shape(lambda: make_key(0))
        aval = compat.varying_type(jax.core.ShapedArray(key.shape, key.dtype), axes)
        program, shapes = program_of(lambda key: f(key, *args, **kwargs), aval)
        # The members of a plate share one key, and whatever is drawn outside the plate.
        plates = axes and axes & Plates(program).axes
        return staged(make_key, axes - plates) if plates else (program, shapes)

    def on_other_keys() -> Iterator[Callable[[], tuple[Program, Any]]]:
        """A function does not declare the type of key that it takes, so tracing has to find it."""
        if axes:  # a loop's state may vary over fewer devices than the key
            yield lambda: _with_casts(lambda key, args, kwargs: f(key, *args, **kwargs), (args, kwargs), axes)
        if (manual := frozenset(jax.sharding.get_abstract_mesh().manual_axes)) > axes:
            yield lambda: staged(jax.random.key, manual)  # a parameter in the closure may vary over more
        yield lambda: staged(jax.random.PRNGKey)  # older code may look into the words of a raw key

    try:
        program, shapes = staged(jax.random.key)
    except _TRACING_ERRORS as error:
        for attempt in on_other_keys():
            with contextlib.suppress(*_TRACING_ERRORS):
                program, shapes = attempt()
                break
        else:
            raise _explained(error) from error.__cause__
        if not is_key(program.inputs[0].aval) and all(e.primitive is not draw_p for e in program.equations):
            raise _not_a_key(error) from error
    if any(is_key(var.aval) for var in program.outputs):
        raise Refusal("the function returns a PRNG key", remedy="Return only the sample.", impossible=True)
    return program, shapes


def _with_casts(f: Function, arguments: Any, axes: frozenset[Any]) -> tuple[Program, Any]:
    """Traces a sampler as if on one device, and then again on a key that varies over the axes."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    key = jax.eval_shape(lambda: jax.random.key(0))
    key, *types = (
        jax.core.ShapedArray(a.shape, a.dtype, weak_type=a.weak_type) for a in (key, *arrays.values())
    )
    filled = lambda values: jax.tree.unflatten(
        structure, [dict(zip(arrays, values)).get(i, v) for i, v in enumerate(leaves)]
    )
    alone, shapes = program_of(lambda key, *values: f(key, *filled(values)), key, *types)
    program, _ = program_of(
        lambda key: run_varying(alone, key, *arrays.values()), compat.varying_type(key, axes)
    )
    return program, shapes


def _explained(error: Exception) -> Exception:
    about_keys = any(
        word in str(error) for word in ("key<", "PRNG key", "PRNGKey", "single key", "takes 0 pos")
    )
    return _not_a_key(error) if about_keys else error


def _not_a_key(error: Exception) -> TypeError:
    failure = TypeError(
        "Expected a function `f(key, *args)` whose first argument is a PRNG key, but it failed on one:"
        f"\n  {location_of_error(error) or 'in the call itself'}\n  {error}"
    )
    failure.__cause__ = error
    return failure


def as_sampler(f: Any, caller: str) -> Function:
    f = draw_from(f) if is_distribution(f) else f
    require_callable(f, caller)
    return f


def sampler_derived_once(f: Function) -> Callable[[Function], Function]:
    """`derived_once` for a function of `(sample, args, kwargs)` that stages this sampler."""
    return derived_once(lambda _, args, kwargs: f(jax.random.key(0), *args, **kwargs))


def log_prob(
    f: Any, *, reduce: bool = True, integrate: str | None = None, tolerance: float | None = None
) -> Function:
    """Returns the log density of what `f(key, *args, **kwargs)` returns.

    The result is called as `(sample, *args, **kwargs)`, with a sample of the structure and shapes that `f`
    returns. It is -inf outside the support. Discrete draws contribute their log mass. It is exact, unless
    `integrate` allows a numerical method for hidden draws that have no closed form.

    Args:
      f: a JAX function whose first argument is a PRNG key, or a distribution object.
      reduce: if false, gives one term for each element, in the structure of the sample. Elements that
        are drawn jointly, such as those of a Dirichlet vector, share their term evenly.
      integrate: "quadrature", for independent or nested blocks of up to three hidden numbers; or "laplace",
        an approximation for any number of them. Either gives NaN where it fails.
      tolerance: the relative error that quadrature may leave in each block. By default it is 1e-8 in float64
        and 1e-5 in float32.

    Raises:
      NoDensityError: when the result is first called, if no density can be derived.
    """
    f, method = as_sampler(f, "log_prob"), Method(integrate, tolerance)

    @sampler_derived_once(f)
    @simplified
    def log_prob(sample: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with refusing_with(NoDensityError, location_of_definition(f)):
            program, shapes = staged_sampler(f, args, kwargs, sample)
            leaves = leaves_like(shapes, sample, "sample")
            if any(is_key(leaf) for leaf in leaves):
                raise TypeError("Expected a sample as the first argument, but got a PRNG key.")
            with numpy_promotion():
                density = density_by(method, program, [jnp.asarray(leaf) for leaf in leaves])
                if reduce:
                    return density.total()
                return jax.tree.unflatten(jax.tree.structure(shapes), density.per_element())

    return taking_data(log_prob, f)
