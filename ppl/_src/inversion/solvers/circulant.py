"""y = ifft(h * fft(x)) for real x and y: a circular convolution, of any size.

Such a map commutes with shifts, so its eigenvalues are the transform of its response to an impulse. Then
x = ifft(fft(y) / eigenvalues), and the ILDJ is minus the sum of their log magnitudes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from ppl._src.analysis.linearity import narrows
from ppl._src.analysis.masks import ALL, NONE
from ppl._src.inversion.derivation import Derivation, Wording
from ppl._src.inversion.solvers.regions import growing
from ppl._src.inversion.terms import plus
from ppl._src.ir.graph import Graph

_FORWARD = (lax.FftType.FFT, lax.FftType.RFFT)


def _scales_parts_alike(graph: Graph, steps: Sequence[JaxprEqn]) -> bool:
    """Whether the steps scale complex numbers as such.

    Real and imaginary parts may be taken apart only to scale both alike, as JAX does for a real factor.
    """
    joins = [step for step in steps if step.primitive.name == "complex"]

    def factors(var: Var, part: str) -> Any:
        scaling = graph.maker(var, ["mul", "div"])
        taken = [graph.maker(operand, [part]) for operand in scaling.invars] if scaling else []
        return (
            any(taken)
            and scaling
            and (scaling.primitive, [t.invars if t else v for t, v in zip(taken, scaling.invars)])
        )

    parts = sum(step.primitive.name in ("real", "imag") for step in steps)
    pairs = [(factors(join.invars[0], "real"), factors(join.invars[1], "imag")) for join in joins]
    return parts == 2 * len(joins) and all(real and real == imaginary for real, imaginary in pairs)


def solve(derivation: Derivation, equation: JaxprEqn) -> bool:
    def is_allowed(step: JaxprEqn) -> bool:
        name, known = step.primitive.name, [derivation.cells[var].top() for var in step.invars]
        scales = (name == "mul" and any(known)) or (name == "div" and known[1])
        return (
            scales
            or name in ("fft", "real", "imag", "complex", "copy")
            or (name == "convert_element_type" and not narrows(step))
        )

    y = derivation.cells[equation.outvars[0]]
    if equation.primitive.name not in ("fft", "real") or y.given is not ALL or y.aval.dtype.kind != "f":
        return False
    is_real = lambda region: region.inputs[0].aval.dtype == y.aval.dtype
    region = next(filter(is_real, growing(derivation, [equation], is_allowed, single=True)), None)
    names = [step.primitive.name for step in region.equations] if region else []
    if region is None or names.count("fft") != 2:
        return False
    (x,), (there, back) = region.inputs, (step for step in region.equations if step.primitive.name == "fft")
    first, last = (region.equations.index(step) for step in (there, back))
    lengths = tuple(there.params["fft_lengths"])
    # Only the spectrum may be scaled: a product in space does not commute with shifts.
    if (
        {"mul", "div", "imag", "complex"} & {*names[:first], *names[last:]}
        or not _scales_parts_alike(derivation.graph, region.equations[first:last])
        or x.aval.shape != y.aval.shape
    ):
        return False
    if (
        there.params["fft_type"] not in _FORWARD
        or back.params["fft_type"] in _FORWARD
        or tuple(back.params["fft_lengths"]) != lengths
    ):
        return False
    halved = there.params["fft_type"] == lax.FftType.RFFT
    if (
        halved != (back.params["fft_type"] == lax.FftType.IRFFT)
        or derivation.cells[x].known is not NONE
        or derivation.may_be_discrete([x])
    ):
        return False

    axes = tuple(range(-len(lengths), 0))
    impulse = jnp.zeros_like(y.value).at[(..., *[0] * len(lengths))].set(1)
    eigenvalues = jnp.fft.fftn(region.program(impulse, *region.leaf_values)[0], axes=axes)
    sizes = jnp.abs(eigenvalues)
    rounding = math.log2(2 * math.prod(lengths)) * jnp.finfo(sizes.dtype).eps * sizes.max(axes, keepdims=True)
    singular = (sizes <= rounding).any(axes, keepdims=True)
    value = jnp.where(
        singular, jnp.nan, jnp.fft.ifftn(jnp.fft.fftn(y.value, axes=axes) / eigenvalues, axes=axes).real
    )
    terms = plus(y.terms, jnp.where(singular, jnp.nan, -jnp.log(sizes).mean(axes, keepdims=True)))
    outside = (
        None if y.outside is None else jnp.broadcast_to(y.outside, y.aval.shape).any(axes, keepdims=True)
    )
    derivation.recover(
        equation,
        x,
        ALL,
        value,
        terms,
        outside,
        Wording("divide the spectrum: it is circulant", "-sum log|eigenvalue|"),
    )
    return True
