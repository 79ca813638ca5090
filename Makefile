# Each target sets up its own environment. With the JAX pass and XLA:GPU's compiler, which need Python 3.12:
#   make test PYTHON=python3.12 VENV=.venv312 EXTRAS="test compiler"
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
# A release of JAX, such as 0.11.2. By default it is the newest. Give each its own VENV.
JAX ?=
TESTS ?=
BIN := $(VENV)/bin

# The pass needs Python 3.12 or newer, so the targets that use it look for one.
NEW_PYTHON = $(or $(firstword $(foreach each,$(PYTHON) python3.12 python3.13 python3.14,$(shell \
	$(each) -c 'import sys; sys.version_info >= (3, 12) and print(sys.executable)' 2>/dev/null))), \
	$(error this target needs Python 3.12 or newer: name one, as in make $@ PYTHON=/path/to/python))
JAX_EXTRA = $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU'),gpu,jax)

.PHONY: demo demo-remat gpu-check test lint

demo: $(VENV)/.has-base
	$(BIN)/autoreorder optimize benchmarks/modules/flax_llama70b_128.hlo.xz --rewrite all --minimize memory \
		-o $(VENV)/demo.hlo --report $(VENV)/demo.html
	@echo "Timelines: $(VENV)/demo.html"

demo-remat:
	$(MAKE) PYTHON=$(NEW_PYTHON) VENV=.venv-remat .venv-remat/.has-compiler .venv-remat/.has-flax
	.venv-remat/bin/autoreorder run --remat auto --cluster dgx-h100 --effort low -- \
		.venv-remat/bin/python -m benchmarks.remat_demo

gpu-check:
	$(MAKE) PYTHON=$(NEW_PYTHON) VENV=.venv-gpu .venv-gpu/.has-$(JAX_EXTRA)
	.venv-gpu/bin/python -m benchmarks.gpu_check -o gpu-check.md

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
