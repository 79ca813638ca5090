# Each target sets up its own environment. With the JAX pass and XLA:GPU's compiler, which need Python 3.12:
#   make test PYTHON=python3.12 VENV=.venv312 EXTRAS="test compiler"
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
# A release of JAX, such as 0.11.2. By default it is the newest. Give each its own VENV.
JAX ?=
TESTS ?=
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.has-base
	$(BIN)/autoreorder optimize benchmarks/modules/flax_llama70b_128.hlo.xz --rewrite all --minimize memory \
		-o $(VENV)/demo.hlo --report $(VENV)/demo.html
	@echo "Timelines: $(VENV)/demo.html"

test: $(addprefix $(VENV)/.has-,$(EXTRAS))
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(TESTS)

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/jax$(JAX).txt: | $(BIN)/python
	printf '%s$(if $(JAX),==$(JAX))\n' jax jaxlib jax-cuda13-pjrt jax-cuda13-plugin > $@

$(VENV)/.has-%: pyproject.toml $(VENV)/jax$(JAX).txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint $(VENV)/jax$(JAX).txt \
		-e '.$(if $(filter base,$*),,[$*])'
	@touch $@
