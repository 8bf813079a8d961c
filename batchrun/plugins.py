"""Registries: the task kinds, sources, sinks, executors and protocols, each known by its name."""

import difflib
import functools
import pkgutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .errors import UsageError, nearest

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from .plugin_guard import Convert

INSTALL_HINT = "If a plug-in provides it, install that package beside batchrun."


def nearest_or_install(name: str, choices: Sequence[str]) -> str:
    if difflib.get_close_matches(name, choices):
        return nearest(name, choices)
    return f"{INSTALL_HINT} {nearest(name, choices)}"


class Registry:
    """batchrun's own, and those that installed packages declare as entry points of `group`.

    Each is imported only when it is used. A package cannot replace one of batchrun's own.
    """

    def __init__(
        self, group: str, built_in: Mapping[str, str], *interfaces: str, convert: Convert | None = None
    ) -> None:
        """Classes are given as `module:attribute`. A plug-in must subclass one of `interfaces`."""
        self.group, self.built_in, self._interfaces, self._convert = group, built_in, interfaces, convert

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self.installed

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *self.installed]))

    def hint(self, name: str) -> str:
        """The end of the error for a name that it does not have."""
        return nearest_or_install(name, self.names())

    def load(self, name: str) -> Any:
        if name in self.built_in:
            return pkgutil.resolve_name(self.built_in[name])
        from .plugin_guard import Guard

        entry, *others = self.installed[name].values()
        if others:
            places = " and ".join(sorted(self.installed[name]))
            raise UsageError(f"Two plug-ins are called {name!r}: {places}. Remove one of their packages.")
        guard = Guard(name, entry.value, self._convert)
        return guard.subclass(guard.load(entry), *map(pkgutil.resolve_name, self._interfaces))

    @functools.cached_property
    def installed(self) -> dict[str, dict[str, EntryPoint]]:
        """By name, and then by class."""
        # Reading every package's metadata is slow, so that waits until a name is none of batchrun's own.
        from importlib.metadata import entry_points

        found: dict[str, dict[str, EntryPoint]] = {}
        for entry in entry_points(group=self.group):
            found.setdefault(entry.name, {})[entry.value] = entry
        return found
