"""What a function can read besides its arguments, so that a derivation is not kept after that changes."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import itertools
import operator
import sys
import types
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ppl._src.ir.source import is_users_file

MAX_OBJECTS = 2000  # those nearest to the function are watched
MAX_CHECKSUMMED = 2**20  # bytes; a larger NumPy array is watched for replacement only
_OPAQUE = {type(None), bool, int, float, str, types.ModuleType}


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """The objects that a function's closure, defaults, globals and `self` lead to."""

    objects: list[Any]
    checksums: list[int]

    def same_as(self, other: Snapshot) -> bool:
        return (
            len(self.objects) == len(other.objects)
            and self.checksums == other.checksums
            and all(map(operator.is_, self.objects, other.objects))
        )


def snapshot(functions: Sequence[Any]) -> Snapshot:
    """It holds None in place of the functions themselves, which may then be freed."""
    objects, seen, arrays = list(functions), set(), []
    for item in objects:
        if isinstance(item, np.ndarray):
            arrays += [item] if item.nbytes <= MAX_CHECKSUMMED else []
        elif type(item) not in _OPAQUE and id(item) not in seen and len(objects) < MAX_OBJECTS:
            seen.add(id(item))
            objects.extend(itertools.islice(_parts(item), MAX_OBJECTS))
    roots = set(map(id, functions))
    held = [None if id(item) in roots else item for item in objects]
    return Snapshot(held, [zlib.crc32(array.tobytes()) for array in arrays])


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
    kind = type(item)
    is_updated_in_place = kind.__module__.startswith("flax.nnx.")
    if isinstance(item, types.SimpleNamespace | argparse.Namespace) or is_updated_in_place:
        return _attributes(item)
    return (*_attributes(item), *kind.__mro__) if _is_users_class(kind) else ()


def _attributes(item: Any) -> Iterator[Any]:
    yield from getattr(item, "__dict__", {}).values()
    for kind in type(item).__mro__:
        for slot in vars(kind).values() if vars(kind).get("__slots__") else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # not assigned yet
                    yield slot.__get__(item)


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
        yield from map(function.__globals__.get, _names(function.__code__))


def _names(code: types.CodeType) -> list[str]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            names += _names(constant)
    return names
