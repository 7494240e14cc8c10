PYTHON ?= python$(file < .python-version)
VENV ?= .venv
# What pip installs into a new environment, such as torch==2.11.0.
TORCH ?= torch
# Passed on to pytest, the benchmark or the GPU check.
ARGS ?=
OUT ?= results

BIN := $(abspath $(VENV))/bin
CXX_SOURCES := $(shell find csrc -name '*.h' -o -name '*.cpp')
NATIVE_CHECKS := sanitize neon no-avx avx512-emulated

.PHONY: demo test test-torch-releases lint bench gpu-check clean $(NATIVE_CHECKS)

demo: $(VENV)/.built
	$(BIN)/python -m torch_softmax_ext

test: $(VENV)/.built $(VENV)/.with-test
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# Each release gets a copy of the tree, since the library is built in place. The interpreter of
# Triton 3.6, which comes with torch 2.11, fails on NumPy 2.4.
test-torch-releases:
	set -e; for torch in 'torch==2.11.* numpy<2.4' torch; do \
	  rm -rf build/release; mkdir -p build/release; \
	  git ls-files | tar -cT - | tar -xC build/release; \
	  $(MAKE) -C build/release test VENV=.venv TORCH="$$torch"; \
	done

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES) $(wildcard tests/native/*.h tests/native/*.cpp)

bench: $(VENV)/.built $(VENV)/.with-bench
	$(BIN)/python -m benchmarks $(or $(ARGS),mixed)

# Uses the Python that is there and installs nothing, so it needs no network.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --out $(OUT) $(ARGS)

$(NATIVE_CHECKS): $(VENV)/.torch
	$(MAKE) -C tests/native $@ PYTHON=$(BIN)/python

clean:
	rm -rf build $(VENV) *.egg-info torch_softmax_ext/_C.*.so torch_softmax_ext/_C.*.torch-version

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(TORCH:%='%') numpy
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml
	@echo "Compiling, which takes a few minutes the first time."
	$(BIN)/python -m pip install --quiet ninja setuptools --editable .
	touch $@

# This shares its objects with the install, so ninja compiles only what has changed since.
$(VENV)/.built: $(VENV)/.installed setup.py $(CXX_SOURCES)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

# The package is installed by now, so this adds only what the extra lists.
$(VENV)/.with-%: pyproject.toml | $(VENV)/.installed
	$(BIN)/python -m pip install --quiet 'torch_softmax_ext[$*]'
	touch $@
