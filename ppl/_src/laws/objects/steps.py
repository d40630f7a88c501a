"""A bijector of TFP, NumPyro or distrax as a list of steps, with what each one needs and guarantees."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.laws.objects.classes import (
    DISTRAX,
    NUMPYRO,
    TFP,
    folding_if_needed,
    known_class,
    library_of,
    names,
)
from ppl._src.laws.objects.description import Function, last_axes

INF = math.inf
Ends = tuple[Any, Any]


class Reach(enum.Enum):
    """How to tell an output that the step cannot produce."""

    EVERYWHERE = enum.auto()
    UNLESS_NAN = enum.auto()  # its inverse is not finite there
    ROUND_TRIP = enum.auto()  # its inverse may give any number there


@dataclasses.dataclass(frozen=True)
class Bijection:
    """One step of a bijector. `fldj(x)` and `ildj(y)` broadcast to one value for each event."""

    name: str
    forward: Function
    inverse: Function
    fldj: Function
    ildj: Function
    rank_in: Any  # a pytree of ranks, for a step that takes several arrays
    rank_out: Any
    reach: Reach = Reach.ROUND_TRIP
    is_monotone: bool = False  # elementwise, on its domain
    is_one_to_one: bool = True
    is_inverse_one_to_one: bool = True
    keeps_volume: bool = True  # else its Jacobian is that of some of the coordinates, or of a surface
    domain: Ends | None = None  # beyond it the step gives numbers, but is not one-to-one
    image: Ends | None = None  # the same for its inverse
    parts: Any = None  # a pytree of `Route`s, if it maps each of several arrays by itself

    def inverted(self) -> Bijection:
        if self.image:
            reach = Reach.ROUND_TRIP if self.domain else Reach.EVERYWHERE
        else:
            reach = Reach.ROUND_TRIP if self.domain or self.reach is Reach.ROUND_TRIP else Reach.UNLESS_NAN
        return dataclasses.replace(
            self,
            name=f"the inverse of {self.name}",
            forward=self.inverse,
            inverse=self.forward,
            fldj=self.ildj,
            ildj=self.fldj,
            rank_in=self.rank_out,
            rank_out=self.rank_in,
            reach=Reach.EVERYWHERE if self.reach is Reach.EVERYWHERE else reach,
            is_one_to_one=self.is_one_to_one and self.is_inverse_one_to_one,
            domain=self.image,
            image=self.domain,
            parts=jax.tree.map(lambda route: Route(_undone(route.steps)), self.parts),
        )

    def unreachable(self, y: Any, x: Any) -> Any:
        """For each event of the array y, whose inverse is x, whether the step cannot produce it."""
        flags = ~jnp.isfinite(x).all(last_axes(self.rank_in))
        if self.reach is not Reach.ROUND_TRIP:
            return flags
        # Rounding x moves y by about its size times the slope.
        largest = lambda array, rank: jnp.abs(array).max(last_axes(rank), initial=0)
        size = math.prod(y.shape[y.ndim - self.rank_out :])
        slope = jnp.nan_to_num(jnp.exp(-self.ildj(y) / max(size, 1)), posinf=0)
        scale = 1 + largest(y, self.rank_out) + largest(x, self.rank_in) * slope
        tolerance = max(1e-6, math.sqrt(jnp.finfo(y.dtype).eps))
        return flags | ~(largest(self.forward(x) - y, self.rank_out) <= tolerance * scale)


@dataclasses.dataclass(frozen=True)
class Route:
    """Steps in order, as one leaf of a pytree."""

    steps: list[Bijection]


def _undone(steps: list[Bijection]) -> list[Bijection]:
    return [step.inverted() for step in reversed(steps)]


def _traits(classes: str, **traits: Any) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(names(classes), traits)


_ONTO = {"reach": Reach.EVERYWHERE}
_INTO = {"reach": Reach.UNLESS_NAN}
_HALF_LINE, _UNIT = (0, INF), (0, 1)

_TRAITS = {
    TFP: {
        **_traits(
            "Identity Shift Scale Sinh SinhArcsinh RationalQuadraticSpline HeavyTailOnly",
            **_ONTO,
            is_monotone=True,
        ),
        **_traits(
            """Cumsum Householder Permute Reshape Transpose Restructure Split ScaleMatvecDiag ScaleMatvecTriL
            ScaleMatvecLU ScaleMatvecLinearOperator ScaleMatvecLinearOperatorBlock""",
            **_ONTO,
        ),
        **_traits(
            """Exp Expm1 PowerTransform Softplus Sigmoid Tanh SoftClip NormalCDF GumbelCDF MoyalCDF
            GeneralizedExtremeValueCDF GeneralizedPareto""",
            **_INTO,
            is_monotone=True,
        ),
        **_traits("Ascending Reciprocal RealNVP MaskedAutoregressiveFlow", **_INTO),
        **_traits("Softsign", is_monotone=True, image=(-1, 1)),
        **_traits("Square Power", **_INTO, is_monotone=True, domain=_HALF_LINE),
        **_traits(
            "WeibullCDF RayleighCDF GompertzCDF ShiftedGompertzCDF",
            is_monotone=True,
            domain=_HALF_LINE,
            image=_UNIT,
        ),
        **_traits("KumaraswamyCDF", is_monotone=True, domain=_UNIT, image=_UNIT),
        **_traits("FrechetCDF", is_monotone=True, image=_UNIT),
        **_traits(
            """SoftmaxCentered IteratedSigmoidCentered FillTriangular FillScaleTriL CorrelationCholesky Pad
            UnitVector""",
            keeps_volume=False,
        ),
        **_traits("CholeskyOuterProduct CholeskyToInvCholesky MatrixInverseTriL", keeps_volume=False),
        **_traits("Softfloor", is_one_to_one=False),  # its `inverse` is a few percent off
        **_traits("Chain Invert Blockwise JointMap TransformDiagonal AbsoluteValue"),
    },
    NUMPYRO: {
        **_traits("IdentityTransform AffineTransform", **_ONTO, is_monotone=True),
        **_traits(
            """PermuteTransform ReshapeTransform LowerCholeskyAffine RecursiveLinearTransform HaarTransform
            DiscreteCosineTransform""",
            **_ONTO,
        ),
        **_traits("ExpTransform SoftplusTransform SigmoidTransform", **_INTO, is_monotone=True),
        **_traits("PowerTransform", is_monotone=True, domain=_HALF_LINE, image=_HALF_LINE),
        **_traits("OrderedTransform", **_INTO),
        **_traits(
            """StickBreakingTransform LowerCholeskyTransform SoftplusLowerCholeskyTransform CholeskyTransform
            ScaledUnitLowerCholeskyTransform CorrCholeskyTransform CorrMatrixCholeskyTransform
            ZeroSumTransform SimplexToOrderedTransform RealFastFourierTransform ComplexTransform
            PackRealFastFourierCoefficientsTransform""",
            keeps_volume=False,
        ),
        **_traits("AbsTransform", is_one_to_one=False),
        **_traits("ComposeTransform InverseTransform IndependentTransform CatTransform"),
    },
    DISTRAX: {
        **_traits("Shift ScalarAffine RationalQuadraticSpline", **_ONTO, is_monotone=True),
        **_traits(
            "DiagLinear TriangularLinear DiagPlusLowRankLinear UnconstrainedAffine",
            **_ONTO,
        ),
        **_traits("Sigmoid Tanh GumbelCDF", **_INTO, is_monotone=True),
        **_traits("MaskedCoupling SplitCoupling", **_INTO),
        **_traits("Chain Inverse Block BijectorFromTFP"),
    },
}


def is_bijector(obj: Any) -> bool:
    return library_of(obj) is not None and hasattr(
        obj, "log_abs_det_jacobian" if library_of(obj) == NUMPYRO else "inverse_log_det_jacobian"
    )


def steps_of(bijector: Any) -> list[Bijection]:
    """A bijector's steps, in the order in which they apply. An unknown class is trusted to be one-to-one."""
    library = library_of(bijector)
    assert library
    name = known_class(bijector, _TRAITS[library])
    match name:
        case "Chain":
            return _joined(reversed(bijector.bijectors))
        case "ComposeTransform":
            return _joined(bijector.parts)
        case "Invert" | "Inverse" | "InverseTransform":
            inner = bijector.inv if library == NUMPYRO else bijector.bijector
            return _undone(steps_of(inner))
        case "Block":
            return steps_of(bijector.bijector)
        case "IndependentTransform":
            return steps_of(bijector.base_transform)
        case "BijectorFromTFP":
            return steps_of(bijector._tfp_bijector)
    traits = dict(_TRAITS[library].get(name or "", {}))
    if name == "FrechetCDF":
        traits["domain"] = bijector.loc, INF
    if name == "Power" and _is_odd(bijector.parameters["power"]):
        traits.update(domain=None, is_monotone=False)
    if name == "JointMap":
        traits["parts"] = jax.tree.map(lambda b: Route(steps_of(b)), bijector.bijectors, is_leaf=is_bijector)
    if parts := _parts(name, bijector):
        traits["is_one_to_one"] = all(step.is_one_to_one and not step.domain for step in parts)
        traits["keeps_volume"] = all(step.keeps_volume for step in parts)
        traits["is_inverse_one_to_one"] = not any(step.image for step in parts)
    methods = {TFP: _of_tfp, NUMPYRO: _of_numpyro, DISTRAX: _of_distrax}[library](bijector)
    step = Bijection(type(bijector).__name__.lstrip("_"), *methods, **traits)
    if library == TFP and not bijector._is_injective:
        return [dataclasses.replace(step, is_one_to_one=False)]
    # NumPyro reports the rank of whatever domain an elementwise transform was declared with.
    return [dataclasses.replace(step, rank_in=0, rank_out=0) if step.is_monotone else step]


def _joined(bijectors: Iterable[Any]) -> list[Bijection]:
    return [step for bijector in bijectors for step in steps_of(bijector)]


def _is_odd(power: Any) -> bool:
    return isinstance(power, int | float) and power % 2 == 1


def _parts(name: str | None, bijector: Any) -> list[Bijection]:
    """The steps inside a bijector that applies others to parts of its input."""
    if name == "TransformDiagonal":
        return steps_of(bijector.diag_bijector)
    if name == "CatTransform":
        return _joined(bijector.transforms)
    return _joined(bijector.bijectors) if name == "Blockwise" else []


def _of_tfp(bijector: Any) -> tuple[Any, ...]:
    # TFP caches results by the identity of the argument. That would undo a round trip without computing
    # it, and could hand back a tracer that has expired.
    def uncached(method: Function, *args: Any) -> Function:
        return lambda value: folding_if_needed(lambda: method(jax.tree.map(jnp.copy, value), *args))

    rank_in, rank_out = bijector.forward_min_event_ndims, bijector.inverse_min_event_ndims
    return (
        uncached(bijector.forward),
        uncached(bijector.inverse),
        uncached(bijector.forward_log_det_jacobian, rank_in),
        uncached(bijector.inverse_log_det_jacobian, rank_out),
        *jax.tree.map(int, (rank_in, rank_out)),
    )


def _of_numpyro(transform: Any) -> tuple[Any, ...]:
    return (
        transform,
        transform.inv,
        lambda x: transform.log_abs_det_jacobian(x, transform(x)),
        lambda y: -transform.log_abs_det_jacobian(transform.inv(y), y),
        transform.domain.event_dim,
        transform.codomain.event_dim,
    )


def _of_distrax(bijector: Any) -> tuple[Any, ...]:
    return (
        bijector.forward,
        bijector.inverse,
        bijector.forward_log_det_jacobian,
        bijector.inverse_log_det_jacobian,
        bijector.event_ndims_in,
        bijector.event_ndims_out,
    )
