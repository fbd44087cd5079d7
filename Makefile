PYTHON ?= python3
ARGS ?= job=warm_mineru
BIN := .venv/bin
CPU_WHEELS := https://download.pytorch.org/whl/cpu

.PHONY: run test test-slow lint

run: .venv
	$(BIN)/python -m runner $(ARGS)

test: .venv
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m "not slow"

test-slow: .venv
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m slow

lint: .venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

.PHONY: .venv
.venv: .venv/installed

# PyPI's torch is the CUDA build of several GB, so PyTorch's own index is asked where pip knows no CPU build.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps -c constraints.txt torch 2>/dev/null || \
		$(BIN)/pip install --quiet --no-deps -c constraints.txt --index-url $(CPU_WHEELS) torch
	$(BIN)/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
