# Every target sets up $(VENV) first. For another torch: make test VENV=.venv-2.11 TORCH=torch==2.11.0
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
PINS ?=
PYTEST_ARGS ?=

BIN := $(VENV)/bin
NATIVE_SOURCES = $(shell find csrc torch_triton_ffi tests benchmarks examples -name '*.cc' -o -name '*.h' -o -name '*.c')

.PHONY: demo test lint format native benchmark fuzz soak sanitize versions

$(VENV)/.installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install '$(TORCH)' $(PINS) -e '.[test,lint]'
	touch $@

native: $(VENV)/.installed
	$(BIN)/python -m torch_triton_ffi build

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: native
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile $(PYTEST_ARGS)

benchmark: native
	$(BIN)/python benchmarks/run.py

fuzz: native
	$(BIN)/python tests/support/generated_numbers.py

soak: native
	$(BIN)/python tests/support/soak.py
	$(BIN)/python tests/support/model_soak.py

sanitize: $(VENV)/.installed
	PYTHON=$(BIN)/python .ci/sanitize

versions:
	.ci/versions

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)
