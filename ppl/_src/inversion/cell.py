"""What inversion knows about one array."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ppl._src.analysis import masks
from ppl._src.analysis.masks import ALL, NONE, Mask
from ppl._src.inversion.terms import Flags, Terms, collapsed, per_element


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class InverseAndILDJ:
    """A `Cell` that holds some, all or none of an array's elements, each with its inverse log-Jacobian.

    The public attributes are `aval`; `known`, a NumPy mask that broadcasts to the array's shape; `value`,
    which is None until something is known and meaningless where `known` is false; `val`, which is
    the same; and `ildj`.
    """

    aval: Any
    known: Mask = NONE
    value: Any = None
    given: Mask = NONE  # known from the outputs' side; only these elements carry terms
    settled: Mask = NONE  # known, and checked against every range and support upstream
    terms: Terms = ()
    outside: Flags = None  # where `value` is a harmless stand-in for an impossible one
    only_moved: bool = True  # the given elements are outputs as they stand, with no arithmetic between

    @classmethod
    def unknown(cls, aval: Any) -> InverseAndILDJ:
        """The cell that knows no element of an array with this shape and dtype."""
        return cls(aval)

    @classmethod
    def new(cls, value: Any, *, known: Any = True, ildj: Any = None) -> InverseAndILDJ:
        """The cell that knows `value` where the concrete mask `known` is true; `ildj` is per element."""
        with jax.ensure_compile_time_eval():  # a mask or an index must stay known at trace time
            value = jnp.asarray(value)
        mask = masks.tidy(masks.broadcast(known, value.shape))
        if ildj is None:
            return cls(jax.typeof(value), mask, value, settled=mask)
        return cls(jax.typeof(value), mask, value, mask, terms=(jnp.broadcast_to(ildj, value.shape),))

    @property
    def val(self) -> Any:
        return self.value

    @property
    def ildj(self) -> jax.Array:
        """Each element's term; zero for those that are unknown or were computed forward."""
        terms = per_element(self.terms, self.outside, self.aval.shape)
        return masks.select(self.given, terms, jnp.zeros_like(terms))

    def top(self) -> bool:
        """Whether every element is known."""
        return self.known is ALL

    def join(self, other: InverseAndILDJ) -> InverseAndILDJ:
        """Knows what either cell does. Where both know an element, this cell's value stands."""
        if self.aval.shape != other.aval.shape:
            raise ValueError(f"Cannot join cells of shapes {self.aval.shape} and {other.aval.shape}.")
        fresh = masks.without(other.known, self.known)
        # Settling is the one thing that replaces a value: by its stand-in, if it was impossible.
        checked = masks.both(masks.without(other.settled, self.settled), other.given)
        taken = masks.either(fresh, checked)
        if taken is NONE:
            return self
        if self.known is NONE:
            return other
        terms, only_moved = self.terms, self.only_moved
        if (newly_given := masks.both(fresh, other.given)) is not NONE:
            only_moved = only_moved and other.only_moved
            if self.given is NONE:
                terms = other.terms
            elif self.terms or other.terms:
                terms = (jnp.where(newly_given, collapsed(other.terms), collapsed(self.terms)),)
        outside = self.outside
        if other.outside is not outside:
            flags = [False if cell.outside is None else cell.outside for cell in (other, self)]
            outside = jnp.asarray(masks.select(taken, *flags))
        return InverseAndILDJ(
            self.aval,
            masks.either(self.known, fresh),
            masks.select(taken, other.value, self.value),
            masks.either(self.given, newly_given),
            masks.either(self.settled, masks.both(taken, other.settled)),
            terms,
            outside,
            only_moved,
        )
