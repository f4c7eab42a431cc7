PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test lint

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/nas run quickstart --out runs/quickstart
	@echo "The cells are in runs/quickstart/cells, and the report is runs/quickstart/report.html" >&2

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
