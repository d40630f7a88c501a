"""The packages of the `infer` extra, which are imported on first use."""

from __future__ import annotations

import importlib
from typing import Any


def optional(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"ppl.infer needs the package {error.name!r}. Install the extra, ppl[infer], from a clone:"
            " pip install '.[infer]'",
            name=error.name,
        ) from error
