import gc
import os

import pytest
from embedding_server import EmbeddingServer
from model_server import ModelServer
from project import Project

# Without this, importing onnxruntime sends usage data to its maker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Otherwise each process that imports numpy starts threads that spin, and the cores are busy already.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


def pytest_configure(config):
    # Hypothesis cannot see references from frozen objects, and so takes its own generator for garbage.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def pytest_collection():
    """What the test files import stays for good, so looking for garbage in it would only take time."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name == "BATCHRUN_STATE" or name.endswith("_API_KEY") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    made = Project(tmp_path)
    yield made
    made.close()


@pytest.fixture
def server():
    made = ModelServer()
    yield made
    made.close()


@pytest.fixture
def embedder():
    made = EmbeddingServer()
    yield made
    made.close()


@pytest.fixture
def backup():
    made = ModelServer()
    made.reply = lambda call: f"backup: {call.prompt}"
    yield made
    made.close()
