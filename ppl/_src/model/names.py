"""Names of tagged values: looking them up, nesting them, and the errors that a wrong one earns."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ppl._src.errors import Location
from ppl._src.model.nesting import Path
from ppl._src.model.tagging import require_name

_MOST_LISTED = 30


def spelled(path: Path) -> str:
    return "/".join(path)


def error_at(message: str, *locations: Location | None, remedy: str = "") -> ValueError:
    return ValueError("\n  ".join(str(line) for line in (message, *locations, remedy) if line))


def listing(paths: Iterable[Path]) -> str:
    names = [repr(spelled(path)) for path in paths]
    extra = [f"and {len(names) - _MOST_LISTED} more"] if len(names) > _MOST_LISTED else []
    return ", ".join(names[:_MOST_LISTED] + extra)


def unknown_name(name: str, paths: Collection[Path], noun: str = "site") -> ValueError:
    nearest = [spelled(path) for path in paths if path[-1] == name]
    nearest += difflib.get_close_matches(name, list(map(spelled, paths)), n=1, cutoff=0.5)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    known = f"Its {noun}s are {listing(paths)}." if paths else f"It has no {noun}s."
    return ValueError(f"The model has no {noun} {name!r}.{suggestion} {known}")


def as_names(names: str | Iterable[str]) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        require_name(name, "name")
    return listed  # type: ignore[return-value]


def _index(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """The paths under each full name and each scope."""
    index: dict[str, list[Path]] = {}
    for path in paths:
        for length in range(1, len(path) + 1):
            index.setdefault(spelled(path[:length]), []).append(path)
    return index


def paths_named(names: Iterable[str], paths: Collection[Path]) -> list[Path]:
    """The paths that the names stand for. A scope's name stands for all that it holds."""
    index, found = _index(paths), []
    for name in names:
        if name not in index:
            raise unknown_name(name, paths)
        found += index[name]
    return found


def by_path(values: Any, paths: Collection[Path], noun: str | None = "site") -> dict[Path, Any]:
    """Files a nested dictionary's values by path. Unknown names are skipped if `noun` is None."""
    index, exact = _index(paths), {spelled(path): path for path in paths}
    found: dict[Path, Any] = {}

    def file(scope: str, entries: Any) -> None:
        if not isinstance(entries, Mapping):
            where = f" for the scope {scope[:-1]!r}" if scope else ""
            raise TypeError(
                f"Expected a dictionary from names to values{where}, but got {type(entries).__name__}."
            )
        for key, value in entries.items():
            name = f"{scope}{key}"
            if name in exact:
                if exact[name] in found:
                    raise ValueError(f"Got two values for {name!r}.")
                found[exact[name]] = value
            elif name in index:
                file(f"{name}/", value)
            elif noun:
                raise unknown_name(name, paths, noun)

    file("", values)
    return found


def nested(values: Mapping[Path, Any]) -> dict[str, Any]:
    """The inverse of `by_path`."""
    root: dict[str, Any] = {}
    for (*scopes, name), value in values.items():
        level = root
        for scope in scopes:
            level = level.setdefault(scope, {})
        level[name] = value
    return root
