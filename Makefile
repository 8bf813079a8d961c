PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint bench clean

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	@touch $@

# Some sample rows fail on purpose, and exit 1 says just that.
demo: .venv/installed
	$(BIN)/batchrun run jobs/orders.yaml || test $$? -eq 1

test: lint
	$(BIN)/pytest -n 4 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python tests/bench/speed.py

clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache dist
