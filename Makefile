# Every target sets up .venv by itself. It needs Python 3.11 or later and g++.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
JOBS ?= auto
SUITES ?=

# Without a CUDA toolkit, nvcc comes from NVIDIA's wheels.
NVCC := $(shell command -v nvcc) $(wildcard $(CUDA_HOME)/bin/nvcc /usr/local/cuda/bin/nvcc)
CUDA_EXTRA := $(if $(strip $(NVCC)),,cuda)

CPP_SOURCES = $(shell find cutjit benchmarks -name '*.cuh' -o -name '*.h' -o -name '*.hpp' -o -name '*.cu')
PYTEST = $(BIN)/python -m pytest -q
PARALLEL = -n $(JOBS) --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-gpu lint snapshots bench

demo: $(VENV)/.has-base
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-test
	$(PYTEST) $(PARALLEL) -m "not slow"

test-slow: $(VENV)/.has-test
	$(PYTEST) -m slow

test-gpu: $(VENV)/.has-test
	@$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
	$(PYTEST) $(PARALLEL) -m "not slow" tests/gpu

lint: $(VENV)/.has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

snapshots: $(VENV)/.has-test
	REFRESH_SNAPSHOTS=1 $(PYTEST) tests/host/test_families.py -k is_as_recorded

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(SUITES) --build-only
	$(BIN)/python -m benchmarks $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".$(CUDA_EXTRA:%=[%])"
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*$(CUDA_EXTRA:%=,%)]"
	touch $@
