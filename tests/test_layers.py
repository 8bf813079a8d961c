"""Imports point down the list in docs/architecture.md, and never go round in a circle."""

import ast
import functools
import graphlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "batchrun"
LAYERS = [
    "__main__",
    "cli",
    "api",
    "running",
    "preparing",
    "batch",
    "comparing",
    "rehearsal",
    "dry_run",
    "approvals",
    "resolving",
    "handover",
    "stopping",
    "finish",
    "publish",
    "delivery",
    "web",
    "alerts",
    "review",
    "exports",
    "stamps",
    "engine",
    "feeds",
    "tasks",
    "workspaces",
    "executors",
    "checkpoint",
    "sources",
    "sinks",
    "databases",
    "models",
    "limits",
    "policy",
    "job",
    "plugins",
    "plugin_guard",
    "layout",
    "marks",
    "streams",
    "text",
    "jsontext",
    "float_text",
    "events",
    "errors",
]


@functools.cache
def import_graph(package):
    """For each module, those that it imports. Imports inside functions and for types count too."""
    paths = {path.relative_to(package).with_suffix("").parts: path for path in package.rglob("*.py")}
    names = {".".join(parts).removesuffix(".__init__"): parts for parts in paths if parts != ("__init__",)}
    graph = {name: set() for name in names}
    for name, parts in names.items():
        for node in ast.walk(ast.parse(paths[parts].read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), ".".join(["top", *parts[:-1]])
                )
                for alias in node.names:
                    candidates = (found.removeprefix("top.") for found in (f"{base}.{alias.name}", base))
                    graph[name].update([found for found in candidates if found in names][:1])
    return graph


def level(module):
    return LAYERS.index(module.partition(".")[0])


def test_imports_point_down():
    pairs = [(module, other) for module, others in import_graph(PACKAGE).items() for other in others]
    assert ("api", "engine.plan") in pairs
    assert [(module, other) for module, other in pairs if level(module) > level(other)] == []


def test_imports_make_no_circle():
    order = list(graphlib.TopologicalSorter(import_graph(PACKAGE)).static_order())
    assert order.index("errors") < order.index("engine.scheduler") < order.index("api")


def test_a_circle_inside_a_folder_is_found(tmp_path):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/a.py").write_text("from . import b")
    (tmp_path / "engine/b.py").write_text("def late():\n    from .a import name")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path)).prepare()


def test_help_loads_nothing_heavy():
    code = "import sys, batchrun.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "click" in loaded and not {"pandas", "aiohttp", "jinja2", "asyncio", "sqlite3"} & set(loaded)
