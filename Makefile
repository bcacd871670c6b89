PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint benchmark gpu

demo: $(VENV)/installed
	$(BIN)/jaxlogreg run configs/quickstart.yaml

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/installed-benchmark
	$(BIN)/python -m experiments.benchmark $(if $(DATA),--data $(DATA))

gpu: $(VENV)/installed-dev $(VENV)/installed-gpu $(VENV)/installed-torch
	$(BIN)/pytest -m gpu
	$(BIN)/python -m experiments.benchmark --device gpu --size gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
