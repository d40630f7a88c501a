"""`inverse_and_ildj` and its relatives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl._src.errors import NonInvertibleError, refusing_with
from ppl._src.inversion import terms
from ppl._src.inversion.cell import InverseAndILDJ
from ppl._src.inversion.invert import inverted, require_real_inputs, retraced
from ppl._src.inversion.registry import value_in
from ppl._src.ir import compat
from ppl._src.ir.arguments import arguments_of, as_arguments, as_data, leaves_like, unlisted
from ppl._src.ir.caching import derived_once, on_tracers
from ppl._src.ir.program import Program
from ppl._src.ir.source import location_of_definition
from ppl._src.ir.stage import numpy_promotion, program_of, require_callable
from ppl._src.normalise.passes import normalise
from ppl._src.simplify.passes import simplified

Function = Callable[..., Any]


def types_of(examples: Any) -> Any:
    """Strong types, so that a Python float is not narrowed by the first float32 that it meets."""
    is_type = lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct | jax.core.ShapedArray)
    arrays = jax.tree.map(lambda leaf: leaf if is_type(leaf) else as_data(leaf), as_arguments(examples))
    dtype = lambda leaf: jax.dtypes.canonicalize_dtype(
        getattr(leaf, "dtype", float), allow_extended_dtype=True
    )
    return jax.tree.map(lambda leaf: jax.core.ShapedArray(np.shape(leaf), dtype(leaf)), arrays)


def staged_for_inversion(
    f: Function, types: Sequence[Any], kwargs: dict[str, Any], like: Any
) -> tuple[Program, Any]:
    """`like` holds the values that the derivation will start from."""
    axes = compat.varying_axes(map(jax.typeof, jax.tree.leaves(like)))
    types = jax.tree.map(lambda aval: compat.varying_type(aval, axes), types)
    program, shapes = program_of(lambda *inputs: f(*inputs, **kwargs), *types)
    require_real_inputs(program)
    return program, shapes


def _accepts(f: Function, count: int, kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(f).bind(*[None] * count, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def _readings(f: Function, examples: Any, outputs: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The types that the inputs may have. Without examples, a tuple may be one argument or several."""
    if examples:
        return [examples]
    given = types_of(unlisted(outputs))
    other = (given,) if len(given) > 1 else given[0]
    readings = [given, other] if isinstance(other, tuple) else [given]
    return [types for types in readings if _accepts(f, len(types), kwargs)] or [given]


def _staged_for(
    f: Function, examples: Any, outputs: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Program, Any, list[jax.Array]]:
    """The program, its inputs' types and its outputs' values. Without examples, inputs resemble outputs."""
    errors = []
    for types in _readings(f, examples, outputs, kwargs):
        try:
            program, shapes = staged_for_inversion(f, types, kwargs, outputs)
            return program, types, leaves_like(shapes, _bare(outputs), "function's output")
        except (TypeError, ValueError, IndexError) as error:
            errors.append(error)
    if not examples:
        errors[0].add_note(
            "The function was traced on what was passed to its inverse. If its inputs differ from that in"
            " shape or structure, give example inputs: ppl.inverse(f, *examples)."
        )
    raise errors[0]


def _bare(values: Sequence[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _log_jacobian(cells: Sequence[InverseAndILDJ], structure: Any, reduce: bool, sign: int = 1) -> Any:
    if not reduce:
        each = [terms.per_element(c.terms, c.outside, c.aval.shape).astype(c.aval.dtype) for c in cells]
        return _bare(structure.unflatten([sign * array for array in each]))
    dtype = jnp.result_type(float, *(cell.aval.dtype for cell in cells))
    return sign * jnp.asarray(sum(terms.total(c.terms, c.outside, c.aval.shape) for c in cells), dtype)


def inverse_and_ildj(f: Function, *trace_args: Any, reduce_ildj: bool = True) -> Function:
    """Returns the function `y -> (x, log|det dx/dy|)` for `y = f(x)`.

    Args:
      f: a JAX function of floating-point arrays, or pytrees of them.
      *trace_args: example inputs, as arrays or `ShapeDtypeStruct`s. Without them, `f` is traced on the
        arguments given to the inverse.
      reduce_ildj: if false, gives one term for each element, in the structure of the input.

    Several outputs may be passed to the result as `(y1, y2)` or as `y1, y2`. Keyword arguments go to `f`
    as known values. One input comes back bare, and several as a tuple. Outside the range of `f`, x is NaN
    and the ILDJ is -inf. Many-to-one functions such as `square` take their principal branch. Outputs
    that are constants, such as the zeros of a triangular matrix, are checked and add no term.

    Raises:
      NonInvertibleError: when the result is first called, if no inverse can be derived.
    """
    require_callable(f, "inverse_and_ildj")
    return _inverse_and_ildj(f, trace_args, reduce_ildj, needs_jacobian=True)


def _inverse_and_ildj(f: Function, trace_args: Any, reduce_ildj: bool, needs_jacobian: bool) -> Function:
    example_types = types_of(trace_args)

    def forward(outputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        readings = _readings(f, example_types, outputs, kwargs)
        return [on_tracers(functools.partial(f, **kwargs), *types) for types in readings]

    @derived_once(forward)
    @simplified
    def inverse_and_ildj(outputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with refusing_with(NonInvertibleError, location_of_definition(f)):
            program, types, leaves = _staged_for(f, example_types, outputs, kwargs)
            with numpy_promotion():
                inversion, cells = inverted(program, leaves, needs_jacobian)
                structure: Any = jax.tree.structure(types)
                log_jacobian = _log_jacobian(cells, structure, reduce_ildj)
                return _bare(structure.unflatten(map(value_in, cells))), jax.tree.map(
                    lambda t: terms.excusing(t, inversion.is_impossible), log_jacobian
                )

    def call(*outputs: Any, **kwargs: Any) -> Any:
        if not outputs:
            raise TypeError("Expected the function's output, but got no positional argument.")
        return inverse_and_ildj(as_data(outputs), arguments_of(f, 0, (), kwargs)[1])

    return call


def inverse(f: Function, *trace_args: Any) -> Function:
    """Returns the inverse of `f`. See `inverse_and_ildj`.

    It also undoes a one-to-one map whose outputs outnumber its inputs, such as one onto a simplex or a
    sphere, and gives NaN off its range. That needs example inputs.
    """
    require_callable(f, "inverse")
    both = _inverse_and_ildj(f, trace_args, True, needs_jacobian=False)
    return lambda *outputs, **kwargs: both(*outputs, **kwargs)[0]


def ildj(f: Function, *trace_args: Any, reduce_ildj: bool = True) -> Function:
    """Returns the function `y -> log|det dx/dy|` for `y = f(x)`. See `inverse_and_ildj`."""
    require_callable(f, "ildj")
    both = inverse_and_ildj(f, *trace_args, reduce_ildj=reduce_ildj)
    return lambda *outputs, **kwargs: both(*outputs, **kwargs)[1]


def forward_and_fldj(f: Function, *, reduce_fldj: bool = True) -> Function:
    """Returns the function `x -> (f(x), log|det dy/dx|)`.

    The terms come from the formulas of `inverse_and_ildj`, evaluated at the exact intermediate values, so
    they stay accurate where `f` saturates. With `reduce_fldj=False` there is one for each input element.
    Keyword arguments go to `f` as known values.

    Raises:
      NonInvertibleError: when the result is first called, if no inverse can be derived.
    """
    require_callable(f, "forward_and_fldj")

    @derived_once(lambda inputs, kwargs: f(*inputs, **kwargs))
    @simplified
    def forward_and_fldj(inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with refusing_with(NonInvertibleError, location_of_definition(f)):
            program, shapes = staged_for_inversion(f, types_of(inputs), kwargs, inputs)
            program, (leaves, structure) = normalise(program), jax.tree.flatten(inputs)
            with numpy_promotion():
                pairs = zip(leaves, program.inputs)
                values = program.values(*(compat.vary_like(x.astype(v.aval.dtype), v.aval) for x, v in pairs))
                outputs = [values[var] for var in program.outputs]
                # Outside the domain of `f` a term may be finite although the output is not a number.
                undefined = [(jnp.where(jnp.isnan(y), jnp.nan, 0.0),) for y in outputs]
                derivation = retraced(program, values, undefined)
                cells = [derivation.cells[var] for var in program.inputs]
                fldj = _log_jacobian(cells, structure, reduce_fldj, -1)
                return jax.tree.unflatten(jax.tree.structure(shapes), outputs), fldj

    def call(*inputs: Any, **kwargs: Any) -> Any:
        if not inputs:
            raise TypeError("Expected the function's input, but got no positional argument.")
        return forward_and_fldj(unlisted(as_data(inputs)), arguments_of(f, 0, (), kwargs)[1])

    return call
