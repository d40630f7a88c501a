"""What the engine needs from a lattice."""

from __future__ import annotations

from typing import Any, Protocol, Self, runtime_checkable


@runtime_checkable
class Cell(Protocol):
    """What an analysis knows about one variable. Knowledge only rises, in finitely many steps."""

    @classmethod
    def unknown(cls, aval: Any) -> Self:
        """The cell that knows nothing about a variable with this shape and dtype."""
        ...

    @classmethod
    def new(cls, value: Any) -> Self:
        """The cell of a known constant."""
        ...

    def top(self) -> bool:
        """Whether the variable is wholly known."""
        ...

    def join(self, other: Self) -> Self:
        """What both cells know. If `other` adds nothing, the result must be, or equal, `self`."""
        ...
