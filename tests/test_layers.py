"""Imports point down the list in docs/architecture.md."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "batchrun"
LAYERS = [
    "__main__",
    "cli",
    "api",
    "engine",
    "review",
    "tasks",
    "checkpoint",
    "files",
    "models",
    "policy",
    "job",
]
LAYERS += ["marks", "jsontext", "streams", "errors", "__version__"]


def imports():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level and parts != ("__init__",):
                name = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), ".".join(["batchrun", *parts[:-1]])
                )
                yield from ((parts[0], f"{name}.{alias.name}".split(".")[1]) for alias in node.names)


def test_imports_point_down():
    found = set(imports())
    assert ("engine", "policy") in found and ("tasks", "checkpoint") not in found
    assert [pair for pair in found if LAYERS.index(pair[0]) > LAYERS.index(pair[1])] == []


def test_help_loads_nothing_heavy():
    code = "import sys, batchrun.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "click" in loaded and not {"pandas", "aiohttp", "jinja2", "asyncio", "sqlite3"} & set(loaded)
