PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: report test lint default-rates

# For example: make report ARGS="conv_dispatch -p workload resnet50"
report: $(VENV)/.installed
	$(BIN)/python -m perflab run $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run on an idle machine, after any change to a kernel or to its work counts.
default-rates: $(VENV)/.installed
	$(BIN)/python -m perflab calibrate --threads 1 2 --out data/default_rates.json

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
