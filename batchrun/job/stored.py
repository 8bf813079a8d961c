"""Which of a job's settings may hold a secret, and the mark that stands where one was not stored."""

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import UsageError

NOT_STORED = "[not-stored]"
_KEYS = {"notify", "command", "api_key_command", "check", "mcp", "base_url", "headers", "extra_headers"}


def map_sensitive(node: Any, change: Callable[[Any, str], Any], where: str = "") -> Any:
    """A copy, in which `change` has had each address, command and header, with its dotted key."""
    is_sensitive = not _KEYS.isdisjoint(where.split("."))
    if isinstance(node, Mapping):
        return {key: map_sensitive(node[key], change, f"{where}.{key}".lstrip(".")) for key in node}
    is_list = isinstance(node, list | tuple)
    if is_list and any(isinstance(entry, Mapping) for entry in node):
        return [map_sensitive(entry, change, f"{where}.{index}") for index, entry in enumerate(node)]
    return change(node, where) if is_sensitive and (is_list or isinstance(node, str)) else node


def refuse_missing_secrets(settings: Any) -> None:
    """A run can do without `notify`, so that only warns."""

    def refuse(value: Any, where: str) -> None:
        if NOT_STORED in str(value) and not where.startswith("notify"):
            raise UsageError(
                f"{where} may hold a secret, so it was not stored with the batch. Give it again with "
                f"--set {where}=..., name the job file if it has moved, or repeat the `run` command that "
                "started the batch."
            )

    map_sensitive(settings, refuse)
