"""A result for ArviZ 1, whose plots take every variable in `posterior_predictive` for an observed one."""

from __future__ import annotations

from typing import Any

import xarray


class Predictions(xarray.DataTree):
    """The names that were not observed lie in `predictions`, and `posterior_predictive` finds them there."""

    __slots__ = ()

    def _unobserved(self) -> Any:
        siblings = (
            self.parent.children if self.parent is not None and self.name == "posterior_predictive" else {}
        )
        return siblings["predictions"].data_vars if "predictions" in siblings else {}

    def __getitem__(self, key: Any) -> Any:
        is_moved = isinstance(key, str) and key not in self.variables and key in self._unobserved()
        return self._unobserved()[key] if is_moved else super().__getitem__(key)

    @property
    def _attr_sources(self) -> Any:
        return [*super()._attr_sources, self._unobserved()]
