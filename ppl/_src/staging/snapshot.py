"""What a function can read besides its arguments, so that a derivation is not kept after that changes."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ppl._src.staging.source import is_users_file

MAX_OBJECTS = 2000  # those nearest to the function are watched
MAX_CHECKSUMMED = 2**20  # bytes; a larger NumPy array is watched for replacement only


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """The objects that a function's closure, defaults, globals and `self` lead to."""

    objects: list[Any]
    checksums: list[int]

    def same_as(self, other: Snapshot) -> bool:
        return (
            len(self.objects) == len(other.objects)
            and self.checksums == other.checksums
            and all(a is b for a, b in zip(self.objects, other.objects))
        )


def snapshot(functions: Iterable[Any]) -> Snapshot:
    objects, seen = list(functions), set()
    for item in objects:
        if id(item) not in seen and len(objects) < MAX_OBJECTS:
            seen.add(id(item))
            objects.extend(part for part, _ in zip(_parts(item), range(MAX_OBJECTS)))
    arrays = (item for item in objects if isinstance(item, np.ndarray) and item.nbytes <= MAX_CHECKSUMMED)
    return Snapshot(objects, [zlib.crc32(array.tobytes()) for array in arrays])


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, types.FunctionType):
        return _read_by(item)
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, dict):
        return item.values()
    if isinstance(item, list | tuple):
        return item
    if isinstance(item, type):
        return vars(item).values() if _is_users_class(item) else ()
    if isinstance(item, types.SimpleNamespace | argparse.Namespace) or _is_users_class(type(item)):
        return *getattr(item, "__dict__", {}).values(), *type(item).__mro__
    return ()


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    return is_users_file(file) if file else module is None or kind.__module__ == "__main__"


def _read_by(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    if is_users_file(function.__code__.co_filename):
        yield from (function.__defaults__, function.__kwdefaults__)
        yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
