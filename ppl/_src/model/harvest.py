"""`harvest` and its relatives: collecting and replacing tagged values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax

from ppl._src.ir.program import trace
from ppl._src.ir.stage import require_callable
from ppl._src.model.counted import with_counted_loops
from ppl._src.model.cultivate import assembled, cultivate, seeds
from ppl._src.model.names import as_names, by_path, nested, spelled
from ppl._src.model.nesting import Path, tags_in
from ppl._src.model.survey import Action, Choice, survey
from ppl._src.model.tagging import TagInfo

Function = Callable[..., Any]
Names = Iterable[str]


@dataclasses.dataclass(frozen=True)
class Traced:
    """One call of a function, as a jaxpr."""

    jaxpr: Any
    out_tree: Any

    @classmethod
    def of(cls, function: Function, *examples: Any) -> Traced:
        """What the function closes over stays as it is, so it may include sizes and switches."""
        jaxpr, shapes = trace(function, *examples)
        return cls(with_counted_loops(jaxpr), jax.tree.structure(shapes))

    def paths(self, *tags: Hashable) -> list[Path]:
        found = (place.path_of(tag) for tag, place in tags_in(self.jaxpr) if tag.params["label"].tag in tags)
        return list(dict.fromkeys(found))

    def run(
        self, choose: Choice, plants: Mapping[Path, Any], operands: Sequence[Any] = ()
    ) -> tuple[Any, dict[Path, Any]]:
        """The function's output, and the values reaped."""
        field = survey(self.jaxpr, choose)
        outputs, reaped = cultivate(field, operands, seeds(field.sowings, plants))
        return self.out_tree.unflatten(outputs), assembled(field.sowings, reaped)


def defined_at(f: Function, transformed: Function) -> Function:
    """Lets a refusal name the model's definition."""
    transformed.__wrapped__ = f  # type: ignore[attr-defined]
    return transformed


def _harvester(
    f: Function, tag: Hashable, allowlist: Names | None, blocklist: Names, exclusive: bool, unplanted: Action
) -> Function:
    allowed = None if allowlist is None else set(as_names(allowlist))
    blocked = set(as_names(blocklist))

    def is_admitted(path: Path) -> bool:
        aliases = {*path, *(spelled(path[:length]) for length in range(2, len(path) + 1))}
        return blocked.isdisjoint(aliases) and (allowed is None or not allowed.isdisjoint(aliases))

    def harvested(plants: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        traced = Traced.of(lambda: f(*args, **kwargs))
        planted = by_path(plants, traced.paths(tag), noun=None)

        def choose(label: TagInfo, path: Path) -> Action:
            if label.tag != tag:
                return Action.ERASE if exclusive else Action.KEEP
            if not is_admitted(path):
                return Action.ERASE
            return Action.PLANT if path in planted else unplanted

        output, reaped = traced.run(choose, planted)
        return output, nested(reaped)

    return harvested


def harvest(
    f: Function,
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = (),
    exclusive: bool = False,
) -> Function:
    """Returns the function `(plants, *args, **kwargs) -> (output, reaps)`.

    A value that `f` sows under `tag` is replaced if `plants` has its name, and is otherwise collected in
    `reaps`. Both are dictionaries, nested as `nest` directs. An outer harvest finds none of these tags.

    Args:
      f: the function to run.
      tag: which tags to handle.
      allowlist: if given, only these names and scopes are planted or reaped.
      blocklist: these names and scopes are neither planted nor reaped.
      exclusive: whether to remove the tags of other kinds too.
    """
    require_callable(f, "harvest")
    return _harvester(f, tag, allowlist, blocklist, exclusive, Action.REAP)


def plant(
    f: Function,
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = (),
    exclusive: bool = False,
) -> Function:
    """Returns `(plants, *args, **kwargs) -> output`. Values not planted stay tagged. See `harvest`."""
    require_callable(f, "plant")
    harvested = _harvester(f, tag, allowlist, blocklist, exclusive, Action.KEEP)
    return lambda plants, /, *args, **kwargs: harvested(plants, *args, **kwargs)[0]


def call_and_reap(
    f: Function,
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = (),
    exclusive: bool = False,
) -> Function:
    """Returns `(*args, **kwargs) -> (output, reaps)`. See `harvest`."""
    require_callable(f, "call_and_reap")
    harvested = _harvester(f, tag, allowlist, blocklist, exclusive, Action.REAP)
    return lambda *args, **kwargs: harvested({}, *args, **kwargs)


def reap(
    f: Function,
    *,
    tag: Hashable,
    allowlist: Names | None = None,
    blocklist: Names = (),
    exclusive: bool = False,
) -> Function:
    """Returns `(*args, **kwargs) -> reaps`. See `harvest`."""
    require_callable(f, "reap")
    harvested = _harvester(f, tag, allowlist, blocklist, exclusive, Action.REAP)
    return lambda *args, **kwargs: harvested({}, *args, **kwargs)[1]
