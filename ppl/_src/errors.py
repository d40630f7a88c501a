"""Refusals: what the library raises where it cannot give an exact answer."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import linecache
import os
import sys
from collections.abc import Iterator

SAMPLE_IT = "Return the hidden draw too, or name it with `ppl.site`, so that inference can sample it."
WRAP_OBJECT = "Draw with `ppl.random_variable(distribution)(key)` in place of its `sample` method."


class NonInvertibleError(ValueError):
    """The function has no inverse, or none that the library can derive."""


class NoDensityError(ValueError):
    """The program has no density, or none that the library can derive."""


class DataWarning(UserWarning):
    """The data are read in a way that may not be meant, as when an index is out of range."""


def _cell_name(file: str) -> str | None:
    """`In[3]` for a notebook's cell, whose file is named by a hash."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    named = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    return named[1] if named else None


@dataclasses.dataclass(frozen=True)
class Location:
    """A line of the user's code."""

    file: str
    line: int
    function: str
    calls_sample: bool = False  # the step in question lies inside a distribution object's `sample`

    @property
    def label(self) -> str:
        return f"{_cell_name(self.file) or os.path.basename(self.file)}:{self.line}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.label}, in {self.function}:  {self.text}".rstrip(": ")


class Cause(enum.IntEnum):
    """What kind of thing stopped a derivation. Code branches on this, and never on a message.

    The first five are in order of blame: one stall of an earlier kind often brings others of the later kinds.
    """

    UNSUPPORTED = enum.auto()  # a rule, solver or rewrite knows the construct, and its preconditions fail
    LOSSY = enum.auto()  # a step maps many inputs to one output
    NO_RULE = enum.auto()
    REDUNDANT = enum.auto()  # an output follows from other outputs
    ENTANGLED = enum.auto()  # several operands of a step are unknown
    HIDDEN_DRAW = enum.auto()  # a draw is neither recovered nor integrated out
    UNKNOWN_SAMPLER = enum.auto()
    NO_CDF = enum.auto()
    ENDLESS_LOOP = enum.auto()
    SHARED_KEY = enum.auto()
    TOO_LARGE = enum.auto()


class Refusal(Exception):
    """Why a derivation stopped. The public entry points reword it as one of the two errors above.

    A rule or a rewrite that declines gives one of these; a pass that cannot go on raises it.
    `impossible` says that no answer exists, as opposed to one that is beyond the library. `sought`
    names that answer, if it is not simply the inverse or the density.
    """

    def __init__(
        self,
        reason: str,
        *locations: Location | None,
        remedy: str = "",
        impossible: bool = False,
        cause: Cause = Cause.UNSUPPORTED,
        sought: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason, self.cause, self.sought = reason, cause, sought
        self.locations = [location for location in dict.fromkeys(locations) if location]
        self.remedy = remedy
        self.impossible = impossible

    def as_error(self, kind: type[ValueError], fallback: Location | None) -> ValueError:
        """The public error; `fallback` is named when no single line is at fault."""
        opening, sought = _WORDING[kind]
        remedy, impossible, sought = self.remedy, self.impossible, self.sought or sought
        if kind is NoDensityError and any(location.calls_sample for location in self.locations):
            remedy, impossible = WRAP_OBJECT, False
        verdict = f"No {sought} exists." if impossible else f"ppl does not derive this {sought}."
        places = [str(location) for location in self.locations or filter(None, [fallback])]
        return kind("\n  ".join([f"{opening}: {self.reason}.", *places, f"{verdict} {remedy}".strip()]))


_WORDING: dict[type[ValueError], tuple[str, str]] = {
    NonInvertibleError: ("Cannot invert function", "inverse"),
    NoDensityError: ("Cannot derive a density", "density"),
}


@contextlib.contextmanager
def refusing_with(kind: type[ValueError], fallback: Location | None) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise refusal.as_error(kind, fallback) from refusal.__cause__
