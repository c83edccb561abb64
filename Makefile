# Each target sets up .venv first. To choose a build of torch: make demo TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin
NATIVE := $(wildcard sparse_ops/native/*.cpp sparse_ops/native/*.h)

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/samebits demo

test: .venv/installed
	$(BIN)/pytest

# mypy needs the four folders under their installed name.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/samebits
	for folder in sparse_ops convert verify scripts; do ln -sfn ../../../$$folder build/typing/samebits/$$folder; done
	cd build/typing && ../../$(BIN)/mypy --config-file ../../pyproject.toml --explicit-package-bases samebits

.venv/installed: setup.cfg setup.py pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
