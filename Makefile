# Every target sets up what it needs in .venv. To choose its Python: make PYTHON=/path/to/python
VENV := .venv
LOCK := tools/requirements.lock
PIP_INSTALL := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -c $(LOCK)
export PATH := $(abspath $(VENV))/bin:$(PATH)

CORE_SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find core -type f -not -path 'core/python/*' -not -path 'core/tests/*')
CPU_SOURCES := plugins/cpu/pyproject.toml plugins/cpu/CMakeLists.txt \
	$(shell find plugins/cpu/native -type f -not -path '*/tests/*')
INSTALLED := $(VENV)/core.stamp $(VENV)/cpu.stamp

.PHONY: help install demo test test-all lint bench examples wheels clean
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 10

install: $(INSTALLED) ## Build both wheels into .venv, editable

demo: $(INSTALLED) $(VENV)/examples.stamp ## Run a language model; ARGS=--compare adds stock JAX
	$(VENV)/bin/python examples/generate.py $(ARGS)

test: $(INSTALLED) $(VENV)/test.tools ## Run the C++ tests and the quick Python tests
	tools/test-native plain
	$(VENV)/bin/python -m pytest -m "not slow" $(ARGS)

test-all: test ## Add sanitizers, AArch64, the baseline instruction set, slow tests and clean installs
	tools/test-native address
	tools/test-native thread
	tools/test-native aarch64 plugins/cpu
	TENON_CPU_ISA=baseline $(VENV)/bin/python -m pytest -m "not slow" plugins/cpu/tests tests/compiler tests/conformance
	tools/test-install 3.11 -m "not slow"
	tools/test-install 3.12

lint: $(INSTALLED) $(VENV)/lint.tools $(VENV)/examples.stamp ## Check format, types, imports and C++
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/mypy examples
	$(VENV)/bin/lint-imports
	tools/lint-native

ifndef TORCH_PYTHON
TORCH_PYTHON := $(VENV)/torch/bin/python
TORCH_INSTALLED := $(VENV)/torch.stamp
endif

bench: $(INSTALLED) $(VENV)/bench.tools $(TORCH_INSTALLED) ## Time Tenon beside stock JAX, NumPy and PyTorch
	$(VENV)/bin/python benchmarks/run.py --torch-python $(TORCH_PYTHON) $(ARGS)

# PyTorch has a venv of its own, outside the lock. If it does not install, the benchmarks say so.
$(VENV)/torch.stamp: $(VENV)/pyvenv.cfg
	-"$$(tools/find-python 3.11 3.12 3.13 3.14)" -m venv $(VENV)/torch && \
		$(TORCH_PYTHON) -m pip install --quiet torch==2.13.0 numpy safetensors && touch $@

examples: $(INSTALLED) $(VENV)/examples.stamp ## Run every script in examples/
	set -e; for script in $$(grep -l '^if __name__ == "__main__"' examples/*.py); do \
		echo "== $$script"; $(VENV)/bin/python $$script; done

wheels: $(VENV)/pyvenv.cfg ## Build the wheels into dist/
	$(VENV)/bin/python -m pip wheel --no-deps --wheel-dir dist . ./plugins/cpu

clean: ## Remove .venv and all that was built
	rm -rf $(VENV) build dist

$(VENV)/pyvenv.cfg:
	python="$(or $(PYTHON),$$(tools/find-python 3.12 3.13 3.14 3.11))" && "$$python" -m venv $(VENV)

.PRECIOUS: $(VENV)/%.tools
$(VENV)/%.tools: tools/requirements/%.txt $(LOCK) $(VENV)/pyvenv.cfg
	$(PIP_INSTALL) -r $<
	@touch $@

$(VENV)/examples.stamp: examples/requirements.txt $(LOCK) $(VENV)/pyvenv.cfg
	$(PIP_INSTALL) -r $<
	@touch $@

$(VENV)/core.stamp: $(CORE_SOURCES) $(VENV)/build.tools
	$(PIP_INSTALL) --no-build-isolation --config-settings build-dir=$(abspath $(VENV))/build/core -e .
	@touch $@

$(VENV)/cpu.stamp: $(CPU_SOURCES) $(VENV)/build.tools
	$(PIP_INSTALL) --no-build-isolation --config-settings build-dir=$(abspath $(VENV))/build/cpu \
		--no-deps -e plugins/cpu
	@touch $@
