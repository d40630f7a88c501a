"""The density of a program by a method that the caller names, after everything exact has been tried."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ppl._src.density.integrate.discrete.marginal import Marginal
from ppl._src.density.integrate.numerical import starts
from ppl._src.density.integrate.numerical.hiding import collapsed, integrands
from ppl._src.density.integrate.numerical.integrand import Integrand
from ppl._src.density.integrate.numerical.laplace import Laplace
from ppl._src.density.integrate.numerical.orthants import with_orthants
from ppl._src.density.integrate.numerical.quadrature import Quadrature
from ppl._src.density.integrate.numerical.rules import tolerance_for
from ppl._src.density.integrate.numerical.shapes import is_gaussian
from ppl._src.density.integrate.numerical.sharing import shared_out
from ppl._src.density.inverted import Density
from ppl._src.density.pipeline import density_of
from ppl._src.errors import Cause, Refusal
from ppl._src.ir import compat
from ppl._src.ir.program import Program
from ppl._src.laws.law import Atom

EXACT, QUADRATURE, LAPLACE = "exact", "quadrature", "laplace"
# Hiding draws cures no other refusal.
_CURABLE = (
    Cause.UNSUPPORTED,
    Cause.LOSSY,
    Cause.NO_RULE,
    Cause.REDUNDANT,
    Cause.ENTANGLED,
    Cause.HIDDEN_DRAW,
    Cause.NO_CDF,
    Cause.TOO_LARGE,
)


@dataclasses.dataclass(frozen=True)
class Method:
    """What the caller allows. One who `takes_gaussians` lets Laplace's method run where it is exact."""

    name: str | None = None
    tolerance: float | None = None
    takes_gaussians: bool = False

    @classmethod
    def at_least_quadrature(cls, name: str | None) -> Method:
        return cls(QUADRATURE, takes_gaussians=True) if name is None else cls(name)

    def __post_init__(self) -> None:
        if self.name not in (None, QUADRATURE, LAPLACE):
            raise ValueError(
                f'Expected integrate to be "{QUADRATURE}", "{LAPLACE}" or None, but got {self.name!r}.'
            )
        if self.tolerance is None:
            return
        if self.name != QUADRATURE:
            raise ValueError(f'A tolerance has a meaning only with integrate="{QUADRATURE}".')
        if not (isinstance(self.tolerance, numbers.Real) and 0 < self.tolerance < 1):
            raise ValueError(f"Expected a tolerance between 0 and 1, but got {self.tolerance!r}.")


class Integral:
    """A density with numerical integrals in it. It has those methods of `Density` that give numbers.

    Attributes:
      plan: the integral over hidden values; or the density, if the only integrals are within its `laws`.
      laws: the draws whose laws are quadratures.
    """

    def __init__(self, plan: Any, count: int, laws: Sequence[JaxprEqn], tolerance: float | None) -> None:
        self.plan, self.laws, self._count = plan, laws, count
        self.integrand: Integrand | None = getattr(plan, "integrand", None)
        self.dtype, self.mixed_draws = (self.integrand or plan).dtype, (self.integrand or plan).mixed_draws
        self.tolerance = tolerance_for(self.dtype, tolerance)

    @functools.cached_property
    def method(self) -> str:
        if not isinstance(self.plan, Laplace):
            return QUADRATURE
        return EXACT if is_gaussian(self.plan.integrand.hiding) else LAPLACE

    def total(self) -> jax.Array:
        total = jnp.asarray(self.plan.total(), self.dtype)
        return jnp.where(total == -jnp.inf, -jnp.inf, total)

    def per_element(self) -> list[jax.Array]:
        """Each block's log density, in even shares."""
        if self.integrand is None:
            return self.plan.per_element()
        hiding, by_output = self.integrand.hiding, Integrand(self.integrand.hiding, by_output=True)
        plan = Laplace(by_output) if isinstance(self.plan, Laplace) else Quadrature(by_output, self.tolerance)
        shown = [~hiding.gaps.get(name, np.zeros(np.shape(x), bool)) for name, x in hiding.sample.items()]
        return self._as_returned(shared_out(plan.blocks(), shown[: self._count]))

    def conditional_terms(self) -> list[jax.Array]:
        """Each element's own term at one value of what is hidden, to show which of them are impossible."""
        if self.integrand is None:
            return self.plan.per_element()
        return self._as_returned(self.integrand.at_stand_ins().per_element())

    def _as_returned(self, terms: Sequence[Any]) -> list[jax.Array]:
        hiding = self.plan.integrand.hiding
        pairs = zip(hiding.sample, terms[: self._count])
        return [
            (x[hiding.places[name]] if name in hiding.places else x).astype(self.dtype) for name, x in pairs
        ]

    def atoms(self) -> list[Atom]:
        return (self.plan if self.integrand is None else self.integrand.at_stand_ins()).atoms()


def _plans(method: Method, program: Program, sample: Sequence[Any], refusals: list[Refusal]) -> Iterator[Any]:
    is_laplace = method.name == LAPLACE
    forms = [
        *[(starts.with_states, False)] * is_laplace,
        (starts.as_it_is, False),
        (starts.with_gaps, False),
        (starts.as_it_is, True),
        (starts.by_columns, False),
        (starts.by_columns, True),
    ]
    made = functools.cache(lambda form: form(program, sample))
    for form, hides_noise in forms:
        for integrand in integrands(made(form), is_laplace, hides_noise) if made(form) else ():
            try:
                if is_laplace or (method.takes_gaussians and is_gaussian(integrand.hiding)):
                    yield Laplace(integrand)
                else:
                    yield Quadrature(integrand, method.tolerance)
            except Refusal as refusal:
                refusals.append(refusal)


def integral_of(method: Method, program: Program, sample: Sequence[Any], exact: Refusal) -> Integral:
    """Raises the method's own reason for refusing if it has one, and else the `exact` one."""
    if exact.cause not in _CURABLE or exact.impossible:
        raise exact
    if compat.varying_axes([program.inputs[0].aval]):
        reason = "numerical integration is not supported where the key varies over devices or plates"
        raise Refusal(reason, *exact.locations, remedy="Call it outside `shard_map`, on sharded arrays.")
    refusals: list[Refusal] = []
    with contextlib.suppress(Refusal):
        program, laws = with_orthants(collapsed(program), method.tolerance)
        with contextlib.suppress(Refusal):
            if laws:
                return Integral(density_of(program, sample), len(sample), laws, method.tolerance)
        for plan in _plans(method, program, sample, refusals):
            return Integral(plan, len(sample), laws, method.tolerance)
    raise (refusals or [exact])[0]


def advised(refusal: Refusal, program: Program, sample: Sequence[Any]) -> Refusal:
    """The refusal of an exact density, which names a method that would work if there is one."""
    for name, what in ((QUADRATURE, "to a tolerance"), (LAPLACE, "approximately")):
        try:
            integral_of(Method(name), program, sample, refusal)
        except Refusal as failure:
            if failure is refusal:
                break
        else:
            refusal.remedy = (
                f'Pass integrate="{name}" to integrate the hidden draws out {what}. {refusal.remedy}'
            )
            break
    return refusal


def density_by(method: Method, program: Program, sample: Sequence[Any]) -> Density | Marginal | Integral:
    """The exact density if there is one, and else the method's."""
    try:
        return density_of(program, sample)
    except Refusal as refusal:
        exact = refusal
    if method.name is None:
        raise advised(exact, program, sample)
    return integral_of(method, program, sample, exact)


def method_of(density: Density | Marginal | Integral) -> str:
    return density.method if isinstance(density, Integral) else EXACT
