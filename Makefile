PYTHON ?= python3
BIN := .venv/bin

.PHONY: example test lint docs

example: .venv/library
	$(BIN)/python examples/darwin_maize.py

test: .venv/tests
	$(BIN)/pytest -n 2 --dist worksteal -q

lint: .venv/tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/tests
	$(BIN)/python docs/reference.py

.venv/library: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/tests: .venv/library
	$(BIN)/pip install -q -e ".[test]"
	touch $@
