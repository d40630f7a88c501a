"""How large a Gaussian integral may be. Each limit is checked before anything of that size is built."""

from __future__ import annotations

import math

from ppl._src.errors import Cause, Refusal

MAX_SIDE = 4096  # of a matrix that is factorised
MAX_ENTRIES = 2**27  # of any one array
MAX_COMMON = 256  # draws that are common to several series, each of which costs a pass of the filter


def fits(*shape: int, side: int = 0) -> bool:
    return side <= MAX_SIDE and math.prod(shape) <= MAX_ENTRIES


def require_room(*shape: int, side: int = 0) -> None:
    if not fits(*shape, side=side):
        needed = (side, side) if side > MAX_SIDE else [size for size in shape if size > 1]
        raise Refusal(
            f"integrating out the hidden normal draws needs a dense {'-by-'.join(map(str, needed))} array;"
            f" the limit is a side of {MAX_SIDE} for a covariance, and {MAX_ENTRIES} entries in all",
            remedy="Return or name the hidden draws, so that inference can sample them.",
            cause=Cause.TOO_LARGE,
        )
