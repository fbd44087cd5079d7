PYTHON ?= python3
ARGS ?= job=warm_mineru
BIN := .venv/bin
# One thread for each of the two workers: threads that spin while they wait would slow both down.
TEST_ENV := OMP_NUM_THREADS=1
# A heap in huge pages that grows in large steps spares each import of torch nine page faults in ten.
MALLOC := hugetlb=1 top_pad=0x1000000 mmap_threshold=0x2000000 trim_threshold=0x4000000
TEST_ENV += LD_PRELOAD=$(abspath .venv/arenas.so) GLIBC_TUNABLES=$(subst $() ,:,$(MALLOC:%=glibc.malloc.%))
PYTEST := $(TEST_ENV) $(BIN)/python -m pytest -n 2 --dist loadgroup
CPU_WHEELS := https://download.pytorch.org/whl/cpu

DEVICE ?= auto
# The oldest and the newest that pyproject.toml declares.
OTHER_PYTHONS := 3.10 3.13

.PHONY: run bytecode test test-slow test-newest test-pythons other-pythons test-device wheels lint

run: .venv
	$(BIN)/python -m runner $(ARGS)

# The tests start some thousand processes, and Python may be set to write no bytecode itself.
bytecode: .venv
	$(BIN)/python -m compileall -q src

.venv/arenas.so: tests/arenas.c | .venv
	$(CC) -O2 -shared -fPIC -o $@ $<

test: bytecode .venv/arenas.so
	$(PYTEST) -m "not slow and not newest"

test-slow: bytecode .venv/arenas.so .venv/frameworks/installed
	$(PYTEST) -m slow

# A short run with the newest torch, and with torchvision.
test-newest: bytecode .venv/arenas.so .venv/newest/installed
	$(TEST_ENV) .venv/newest/bin/python -m pytest -n 2 -m "not slow" tests/test_torchvision.py tests/packages

# The guards read bytecode, which changes with each Python.
test-pythons: $(OTHER_PYTHONS:%=test-python-%)

test-python-%: .venv/python-%/installed
	OMP_NUM_THREADS=1 PYTHONPATH=src $(<D)/bin/python -m pytest -p no:cacheprovider tests/packages/test_guards.py

# With the torch of $(PYTHON), whose environment stays as it is. The figures go to device-test.json.
test-device:
	$(PYTHON) tests/device/check.py --device $(DEVICE) $(CHECKS)

# For a machine with no network: what `test-device` needs there besides torch and transformers.
wheels:
	$(PYTHON) tests/device/wheels.py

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
	$(BIN)/python -m compileall -qq -j0 -x /tests/ $(@D)/numba $(@D)/llvmlite $(@D)/triton
	touch $@

.venv/newest/installed: tests/newest.txt pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --no-compile -r $< -e ".[onnxruntime,openvino]" hypothesis pytest pytest-xdist
	$(@D)/bin/python -m compileall -qq -j0 $(@D)/lib/*/site-packages/torch $(@D)/lib/*/site-packages/sympy || true
	touch $@

other-pythons: $(OTHER_PYTHONS:%=.venv/python-%/installed)
.PRECIOUS: .venv/python-%/installed

# conda-forge has every Python, and a torch for each that is a small part of PyPI's download.
.venv/python-%/installed: tests/other_pythons.txt
	@command -v micromamba >/dev/null || { echo 'The tests on other Pythons need micromamba on the PATH.' >&2; exit 1; }
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels --channel conda-forge \
		python=$* "pytorch=2.10.0=cpu_generic*"
	$(@D)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@
