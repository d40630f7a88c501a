"""A model reads categories as codes, and columns by position. So new data take the fitted layout."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from ppl._src.ir.data import holds_numbers, is_pandas

_LAYOUTS = "ppl_tables"


def _is_table(value: Any) -> bool:
    return is_pandas(value, "DataFrame") or (is_pandas(value, "Series") and not holds_numbers(value))


def _columns(table: Any) -> Iterator[tuple[str, Any]]:
    pairs = table.items() if table.ndim == 2 else [("", table)]
    return ((str(name), column) for name, column in pairs)


def layouts_of(args: Sequence[Any]) -> dict[str, str]:
    """Attributes that record each table's columns, and the categories of each."""
    categories = lambda column: list(map(str, column.cat.categories)) if column.dtype == "category" else None
    found = {
        jax.tree_util.keystr(path): {name: categories(column) for name, column in _columns(leaf)}
        for path, leaf in jax.tree.leaves_with_path(tuple(args), _is_table)
        if _is_table(leaf)
    }
    return {_LAYOUTS: json.dumps(found)} if found else {}


def as_fitted(args: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """The arguments, with the fitted columns and categories first, in their fitted order."""
    layouts = json.loads(attributes.get(_LAYOUTS, "{}"))

    def laid_out(path: Any, table: Any) -> Any:
        layout = layouts.get(jax.tree_util.keystr(path))
        if layout is None or not _is_table(table):
            return table
        if table.ndim == 1:
            return _recoded(table, layout.get(""))
        names = sorted(table.columns, key=lambda name: [*layout, str(name)].index(str(name)))
        table = table[names].copy()
        for name in names:
            table[name] = _recoded(table[name], layout.get(str(name)))
        return table

    return jax.tree.map_with_path(laid_out, tuple(args), is_leaf=_is_table) if layouts else args


def _recoded(column: Any, fitted: list[str] | None) -> Any:
    if fitted is None:
        return column
    column = column.astype("category")
    own = {str(category): category for category in column.cat.categories}
    parsed = (lambda name: json.loads(name.lower())) if holds_numbers(column) else str
    names = dict.fromkeys([*fitted, *own])
    return column.cat.set_categories([own[name] if name in own else parsed(name) for name in names])
