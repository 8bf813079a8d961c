"""Read YAML. An error gives the place but none of the text, which may hold a secret."""

import re
import warnings
from typing import Any

from ..errors import UsageError

# The parser quotes single characters and its own names for things, such as '<block end>'. From any other
# quotation on, its message is the user's text.
_UP_TO_THE_USERS_TEXT = re.compile(r"""([^'"]|'(\\?.|<[a-z ]+>)')*""")


def parse_yaml(text: str, where: str) -> Any:
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError, YAMLFutureWarning, YAMLWarning

    class DatesAsText(SafeConstructor):
        pass

    DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = DatesAsText
    # These are about valid YAML, such as an anchor that is used twice, and they quote their lines.
    for category in (YAMLWarning, YAMLFutureWarning):
        warnings.filterwarnings("ignore", category=category)
    try:
        return yaml.load(text)
    except (YAMLError, TypeError, ValueError, LookupError, RecursionError) as error:
        hint = "Indent with spaces, and quote text that holds `: ` or `{{`, or starts with `*` or `!`."
        raise UsageError(
            f"{where} is not valid YAML{_place(error, text)}: {_problem(error)}. {hint}"
        ) from None


def _place(error: Exception, text: str) -> str:
    if (position := getattr(error, "position", None)) is not None:
        lines = text[:position].split("\n")
        return f" at line {len(lines)}, column {len(lines[-1]) + 1}"
    if not (mark := getattr(error, "problem_mark", None)):
        return ""
    place = f" at line {mark.line + 1}, column {mark.column + 1}"
    # A quote or a bracket that is left open is noticed only further down.
    start = getattr(error, "context_mark", None)
    if start and start.line < mark.line:
        return f"{place}, in the part that starts at line {start.line + 1}"
    return place


def _problem(error: Exception) -> str:
    if isinstance(error, ValueError | LookupError):
        return "a value cannot be read as the type that it is given"
    problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
    found = _UP_TO_THE_USERS_TEXT.match(problem)
    assert found
    return found[0].rstrip(" :,(")
