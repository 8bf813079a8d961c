PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test pytest lint soak bench clean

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

test: .venv/installed-dev
	$(MAKE) -j 2 lint pytest

# The tests start hundreds of processes, and each would otherwise compile the source anew.
pytest: .venv/installed-dev
	$(BIN)/python -m compileall -q batchrun
	$(BIN)/pytest -n 4 --dist loadgroup

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: .venv/installed-dev
	$(BIN)/python tests/support/soak.py 1000

# SUITE is peers, scale, wide or slow.
bench: .venv/installed
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python tests/bench/speed.py $(SUITE)

clean:
	rm -rf .venv .mypy_cache .pytest_cache .ruff_cache dist
