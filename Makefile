# Each target sets up its own environment. For a second Python: make test PYTHON=python3.12 VENV=.venv312
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.has-base
	$(BIN)/autoreorder optimize benchmarks/modules/gpt_fsdp_tp_32.hlo.xz -o $(VENV)/demo.hlo --report $(VENV)/demo.html
	@echo "Timelines: $(VENV)/demo.html"

test: $(addprefix $(VENV)/.has-,$(EXTRAS))
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.$(if $(filter base,$*),,[$*])'
	@touch $@
