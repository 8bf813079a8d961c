"""Registries: the task kinds, sources, sinks, executors and protocols, each known by its name."""

import functools
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .errors import UsageError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class Registry:
    """batchrun's own, and those that installed packages declare as entry points of `group`.

    Each is imported only when it is used. A package cannot replace one of batchrun's own.
    """

    def __init__(self, group: str, built_in: Mapping[str, str]) -> None:
        """`built_in` gives each name's place, as `module:attribute`."""
        self.group, self.built_in = group, built_in

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self._installed

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *self._installed]))

    def load(self, name: str) -> Any:
        if name in self.built_in:
            return pkgutil.resolve_name(self.built_in[name])
        entry = self._installed[name]
        try:
            return entry.load()
        except Exception as error:
            raise UsageError(
                f"The plug-in {name!r} ({entry.value}) cannot be loaded: {type(error).__name__}: {error}. "
                "Install its package again, or remove it."
            ) from None

    @functools.cached_property
    def _installed(self) -> dict[str, "EntryPoint"]:
        # Reading every package's metadata is slow, so that waits until a name is none of batchrun's own.
        from importlib.metadata import entry_points

        return {entry.name: entry for entry in entry_points(group=self.group)}
