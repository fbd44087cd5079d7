PYTHON ?= python3
ARGS ?= job=warm_mineru
BIN := .venv/bin
# One thread for each of the two workers: threads that spin while they wait would slow both down.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadgroup
CPU_WHEELS := https://download.pytorch.org/whl/cpu

DEVICE ?= auto

.PHONY: run bytecode test test-slow test-device wheels lint

run: .venv
	$(BIN)/python -m runner $(ARGS)

# The tests start some thousand processes, and Python may be set to write no bytecode itself.
bytecode: .venv
	$(BIN)/python -m compileall -q src

test: bytecode
	$(PYTEST) -m "not slow"

test-slow: bytecode .venv/frameworks/installed
	$(PYTEST) -m slow

# In an environment of its own that borrows the packages of $(PYTHON), so the torch for the accelerator stays as it is.
test-device:
	@$(PYTHON) -c "import torch" || { echo "$(PYTHON) has no torch; give one that has with PYTHON=..." >&2; exit 2; }
	$(PYTHON) -m venv --clear --without-pip .venv-device
	$(PYTHON) -c "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\n')" \
		> "$$(echo .venv-device/lib/*/site-packages)/borrowed.pth"
	.venv-device/bin/python -m pip install --quiet $(if $(wildcard wheels/*.whl),--no-index --find-links wheels) \
		-e . pytest hypothesis
	RUNNER_TEST_DEVICE=$(DEVICE) .venv-device/bin/python -m pytest tests/device

# For a machine with no network: what `test-device` may have to install there, which is all but torch.
wheels: .venv
	grep -vE '^(torch|bitsandbytes|peft|mypy|ruff|playwright|onnx.*|openvino.*|.*lightning.*|torchmetrics|aiohttp|optuna|SQLAlchemy)==' constraints.txt | $(BIN)/pip wheel --quiet --no-deps -w wheels -r /dev/stdin
	$(BIN)/pip wheel --quiet -w wheels hatchling editables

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
	$(BIN)/pip install --quiet --no-compile --no-deps -c constraints.txt torch 2>/dev/null || \
		$(BIN)/pip install --quiet --no-compile --no-deps -c constraints.txt --index-url $(CPU_WHEELS) torch
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	@# pip would do this on one core. As for pip, a package's file for another Python is no error.
	$(BIN)/python -m compileall -qq -j0 .venv/lib || true
	touch $@

# The training frameworks that must accept our settings, and the libraries whose caches we keep. In a folder of their
# own, since transformers and torch behave differently once they find DeepSpeed or Triton. Megatron has wheels only for
# newer Pythons, but its parser runs on all.
.venv/frameworks/installed: tests/frameworks.txt | .venv
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) --python-version 3.12 --ignore-requires-python \
		--only-binary :all: megatron-core==0.21.0
	$(BIN)/python -m compileall -qq -j0 -x /tests/ $(@D)/numba $(@D)/llvmlite
	touch $@
