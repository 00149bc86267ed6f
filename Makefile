PYTHON ?= python3
BIN := .venv/bin
PACKAGE := .venv/.package
READY := .venv/.installed
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all lint

demo: $(PACKAGE)
	$(BIN)/python benchmarks/demo.py

test: $(READY)
	$(PYTEST)

test-all: $(READY)
	$(PYTEST) --thorough
	if command -v qemu-aarch64-static > /dev/null; then PYTHON=$(BIN)/python tools/test_aarch64.sh; fi

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(PACKAGE): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
