"""The templates, styles and scripts that the report and the live page share."""

import base64
import functools
import hashlib
from datetime import datetime
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from ..review.cascade import cascade_lines
from ..review.live import rate_text, whole_seconds
from ..text import dollars, inert, one_line, plural
from . import wording


class Assets(NamedTuple):
    """A page holds its own style and script, and its `policy` allows no others."""

    style: Markup
    script: Markup
    policy: Markup


def assets(styles: list[str], script: str) -> Assets:
    style, code = Markup("").join(map(_file, styles)), _file(script)
    policy = f"default-src 'none'; img-src data:; style-src '{_hash(style)}'; script-src '{_hash(code)}'"
    return Assets(style, code, Markup(f"{policy}; base-uri 'none'"))


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def visible(value: Any) -> Any:
    """Control codes, and the stray bytes of a file's name, are spelled out."""
    if type(value) is not str:
        return value
    return inert(value.replace("\r\n", "\n")).encode(errors="backslashreplace").decode()


def _file(name: str) -> Markup:
    return Markup((files(__package__) / "templates" / name).read_text("utf-8"))


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        finalize=visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": "{:,}".format,
        "at": "{:.2f}%".format,
        "plural": plural,
        "dollars": dollars,
        "one_line": one_line,
        "cascade_lines": cascade_lines,
        "share": wording.share,
        "percent": wording.percent,
        "duration": wording.duration,
        "whole_seconds": whole_seconds,
        "rate": rate_text,
        "clock": wording.clock,
        "seconds": lambda timestamp: datetime.fromisoformat(timestamp).timestamp(),
    }
    return environment
