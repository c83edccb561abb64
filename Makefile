# Each target sets up .venv first. To choose another torch: make test TORCH=torch==2.11.0
PYTHON ?= python3
TORCH ?= torch==2.13.0
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO := build/demo
BIN := .venv/bin
NATIVE := $(shell find sparse_ops/csrc -type f)

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/samebits compress --base_model $(MODEL) --blocks 5-5 --samples 8 --context 128 --output $(DEMO)/sparse --overwrite
	$(BIN)/samebits quantize --base_model $(MODEL) --bits 5.3 --samples 16 --output $(DEMO)/ckpt --overwrite
	$(BIN)/samebits verify $(DEMO)/ckpt --prompt "The capital of France is"
	$(BIN)/samebits generate $(DEMO)/ckpt --chat --prompt "What is the capital of France?" --max_new_tokens 48

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

# mypy needs the four folders under their installed name.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/check-jsonschema --builtin-schema vendor.github-workflows .github/workflows/*.yml
	mkdir -p build/typing/samebits
	for folder in sparse_ops convert verify scripts; do ln -sfn ../../../$$folder build/typing/samebits/$$folder; done
	cd build/typing && ../../$(BIN)/mypy --config-file ../../pyproject.toml --explicit-package-bases samebits

.venv/installed: setup.cfg setup.py pyproject.toml $(NATIVE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
