# Every target sets up what it needs in .venv. To choose its Python: make PYTHON=/path/to/python
VENV := .venv
LOCK := tools/requirements.lock
# Targets may run side by side, as they do in CI, but only one pip may change the venv at a time.
PIP_INSTALL := flock $(VENV) $(VENV)/bin/python -m pip install --quiet --no-compile -c $(LOCK)
PYTEST_WORKERS := --numprocesses=auto --maxprocesses=4 --dist=worksteal
PYTEST := $(VENV)/bin/python -m pytest $(PYTEST_WORKERS)
export PATH := $(abspath $(VENV))/bin:$(PATH)
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# The tests start hundreds of Pythons, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

CORE_SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find core -type f -not -path 'core/python/*' -not -path 'core/tests/*')
PLUGINS := cpu oneapi rocm template tpu
plugin_sources = plugins/$(1)/pyproject.toml \
	$(shell find plugins/$(1) -type f \( -name CMakeLists.txt -o -path '*/native/*' \) \
		-not -path '*/tests/*' -not -path '*/emulator/*')
INSTALLED := $(VENV)/core.stamp $(PLUGINS:%=$(VENV)/%.plugin)

MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
TORCH_MODELS := google-bert/bert-base-uncased google/vit-base-patch16-224 openai-community/gpt2 \
	openai/whisper-tiny microsoft/resnet-50
SGLANG = tools/framework --model $(MODEL) sglang python examples/frameworks/serve_sglang.py --model $(MODEL)
TUNIX = tools/framework --model $(MODEL) tunix python examples/frameworks/post_train_tunix.py --model $(MODEL)
MAXTEXT = tools/framework maxtext python examples/frameworks/train_maxtext.py

# What `test-all` adds to `test`. CI runs two targets at a time, so the longest come first.
THOROUGH_TESTS := test-oneapi test-rocm test-slow test-frameworks test-oldest-python test-tpu test-address test-guide \
	test-installs test-distributed test-thread test-aarch64 test-lower-isas test-accuracy \
	test-own-compiler test-choices

.PHONY: help install demo test test-all lint bench examples wheels clean pytorch sglang tunix maxtext
.PHONY: test-native test-python test-sharding test-libtpu test-aarch64-wheels $(THOROUGH_TESTS)

help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 10

install: $(INSTALLED) ## Build the wheels into .venv, editable

demo: $(INSTALLED) $(VENV)/examples.stamp ## Run a language model; ARGS=--compare adds stock JAX
	$(VENV)/bin/python examples/generate.py $(ARGS)

test: test-native test-python test-sharding ## Run the C++ tests and the quick Python tests

test-all: test $(THOROUGH_TESTS) ## Add emulators, sanitizers, other instruction sets, slow tests and clean installs

test-native: $(VENV)/build.tools
	tools/test-native plain

test-python: $(INSTALLED) $(VENV)/test.tools
	$(PYTEST) -m "not slow" $(ARGS)

test-sharding: $(INSTALLED) $(VENV)/test.tools
	JAX_NUM_CPU_DEVICES=8 $(PYTEST) tests/sharding

test-distributed: $(INSTALLED) $(VENV)/test.tools
	$(VENV)/bin/python -m pytest tests/distributed

# The count of programs ends these runs, not the clock, so every machine runs the same ones.
ACCURACY := --fuzz 3600 --accuracy
# These seeds span six processes, and so each instruction set and thread count, and sharding.
test-accuracy: $(INSTALLED)
	tenon conformance tenon_cpu $(ACCURACY) --programs 300

# check_gpu BACKEND SHARE STRIDE runs the core's tests, and samples of both conformance suites and the fuzzer.
define check_gpu
tools/emulate $(1) python -m pytest tests/gpu tests/accuracy tests/runtime/test_accelerator.py \
	tests/runtime/test_visible_devices.py
tools/emulate $(1) tenon conformance tenon_$(1) --sample $(2)
tools/emulate $(1) tenon conformance tenon_$(1) $(ACCURACY) --max-terms 100000 --seed 300 --programs 100
if [ -d ../shared/yardstick ]; then tools/emulate $(1) python ../shared/yardstick/conform.py \
	--platform tenon_$(1) --every $(3) --at-least 100; fi
endef

test-oneapi: $(INSTALLED) $(VENV)/test.tools
	tools/emulate oneapi python -m pytest -m standin plugins/oneapi/tests
	$(call check_gpu,oneapi,0.25,7)
	STANDIN_CHIP=a770 tools/emulate oneapi tenon conformance tenon_oneapi --sample 0.15 \
		--type i1,i8,i32,i64,ui32,ui64,f8E4M3FN,f8E8M0FNU,bf16,f16,f32,c64

test-rocm: $(INSTALLED) $(VENV)/test.tools
	tools/emulate rocm python -m pytest -m standin plugins/rocm/tests
	tools/emulate rocm python -m pytest tests/tuning/test_kernel_triton.py
	$(call check_gpu,rocm,0.15,7)
	STANDIN_CHIP=gfx942 tools/emulate rocm tenon conformance tenon_rocm --sample 0.15

test-tpu: $(INSTALLED) $(VENV)/test.tools
	tools/emulate tpu python -m pytest -m "standin and not libtpu" plugins/tpu/tests
	tools/emulate tpu tenon conformance tenon_tpu --sample 0.05

# Outside test-all and CI, where libtpu cannot be had. It installs first,
# so that a libtpu that cannot be had is one clear failure. Last, it records the kernels for test-tpu.
test-libtpu: $(INSTALLED) $(VENV)/test.tools
	plugins/tpu/tools/with-libtpu true
	tools/emulate tpu python -m pytest -m libtpu plugins/tpu/tests
	$(VENV)/bin/python plugins/tpu/tests/mosaic_lowering.py

# The template's device, with compilers that tests/portable/own_compilers.py names.
OWN_KIT := PYTHONPATH=tests/portable:tests/portable/backend tenon conformance tenon_own
test-own-compiler: $(INSTALLED) $(VENV)/test.tools
	OWN_COMPILER=sanitized $(OWN_KIT) --sample 0.01 --seed 1
	OWN_COMPILER=llvm $(OWN_KIT) --sample 0.01 --seed 2
	JAX_PLATFORMS=tenon_template $(VENV)/bin/python -m pytest tests/accuracy
	OWN_COMPILER=cc $(OWN_KIT) $(ACCURACY) --max-terms 300000 --seed 400 --programs 150

test-guide: wheels
	tools/wheels/test-guide

test-slow: wheels
	tools/test-install 3.12 $(PYTEST_WORKERS) -m slow

# A sample. What is ignored takes long, and hardly depends on the versions of Python and JAX.
test-oldest-python: wheels
	TEST_SAMPLE=1/4 tools/test-install 3.11 $(PYTEST_WORKERS) -m "not slow" --ignore=tests/conformance \
		--ignore=tests/portable --ignore=tests/examples/test_control_example.py --ignore-glob='*/test_kernel_search.py'

# A sample. With no arguments tools/check-demo tries every route on every Python.
test-installs: wheels
	tools/check-demo wheels:3.13
	tools/check-backends 3.13

# Each example fails unless it ran on Tenon and agrees with stock JAX.
test-frameworks: wheels
	tools/framework pytorch python -m pytest -p no:cacheprovider tests/frameworks/pytorch
	$(SGLANG) --compare --layers 2 --tokens 8
	$(TUNIX) --compare --layers 1 --steps 3
	$(MAXTEXT) --compare --size tiny --steps 3

test-address: $(INSTALLED)
	tools/test-native address

test-thread: $(VENV)/build.tools
	tools/test-native thread

test-aarch64: $(VENV)/build.tools
	tools/test-native aarch64 plugins/cpu

# Outside test-all and CI, for its length. QEMU's default processor has i8mm and bf16.
test-aarch64-wheels: $(VENV)/build.tools
	tools/env/aarch64-venv build/aarch64-venv
	build/aarch64-venv/bin/python examples/generate.py --tokens=8 "What is the capital of France?" | grep Paris
	build/aarch64-venv/bin/python -m jax_tenon.tools.cli.main conformance tenon_cpu --sample 0.02

KERNEL_TESTS := -m "not slow" plugins/cpu/tests tests/accuracy tests/compiler tests/conformance tests/ops
test-lower-isas: $(INSTALLED) $(VENV)/test.tools
	TEST_SAMPLE=1/3 TENON_CPU_ISA=baseline $(PYTEST) $(KERNEL_TESTS)
	if grep -qw avx512vl /proc/cpuinfo; then TEST_SAMPLE=2/2 TENON_CPU_ISA=avx2 $(PYTEST) $(KERNEL_TESTS); fi

# The compiler takes the tuner's options at random. Another seed: make test-choices SEED=2
test-choices: $(INSTALLED) $(VENV)/test.tools
	RANDOM_CHOICES=$(or $(SEED),1) $(PYTEST) -m "not slow" tests/compiler/test_schedules.py \
		tests/accuracy tests/compiler/test_fusion_corners.py \
		$(patsubst %,tests/ops/test_%.py,windows ragged indexing sorting)

lint: $(INSTALLED) $(VENV)/lint.tools $(VENV)/training.tools $(VENV)/examples.stamp ## Check format, types, imports and C++
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/mypy examples
	$(VENV)/bin/lint-imports
	prefix=$$(tools/env/conda-package actionlint=1.7.12) && "$$prefix/bin/actionlint"
	tools/native/lint-native

ifndef TORCH_PYTHON
TORCH_PYTHON := $(VENV)/torch/bin/python
TORCH_INSTALLED := $(VENV)/torch.stamp
endif

ifndef APPLICATIONS_PYTHON
APPLICATIONS_PYTHON := $(VENV)/libraries/bin/python
APPLICATIONS_INSTALLED := $(VENV)/libraries.stamp
endif

bench: $(INSTALLED) $(VENV)/bench.tools $(APPLICATIONS_INSTALLED) $(TORCH_INSTALLED) ## Time Tenon beside stock JAX, NumPy and other runtimes
	$(VENV)/bin/python benchmarks/run.py --applications-python $(APPLICATIONS_PYTHON) \
		--torch-python $(TORCH_PYTHON) $(ARGS)

# The applications' libraries have a venv of their own, outside the lock, with its own editable Tenon.
# They keep their bytecode, since imports are timed. If they do not install, the benchmarks say so.
$(VENV)/libraries.stamp: benchmarks/applications/requirements.txt $(CORE_SOURCES) $(call plugin_sources,cpu) \
		$(VENV)/pyvenv.cfg
	-"$$(tools/env/find-python 3.12)" -m venv $(VENV)/libraries && \
		$(APPLICATIONS_PYTHON) -m pip install --quiet -r $< -e . -e plugins/cpu && touch $@

# The peers have a venv of their own, outside the lock. If they do not install, the benchmarks say so.
$(VENV)/torch.stamp: $(VENV)/pyvenv.cfg
	-"$$(tools/env/find-python 3.11 3.12 3.13 3.14)" -m venv $(VENV)/torch && \
		$(TORCH_PYTHON) -m pip install --quiet torch==2.13.0 numpy safetensors \
			onnx onnxruntime==1.32.0 && \
		$(TORCH_PYTHON) -m pip install --quiet gguf llama-cpp-python && touch $@

examples: $(INSTALLED) $(VENV)/training.tools $(VENV)/applications.tools $(VENV)/examples.stamp ## Run every script in examples/
	set -e; for script in $$(grep -l '^if __name__ == "__main__"' examples/*.py); do \
		echo "== $$script"; $(VENV)/bin/python $$script; done

pytorch: ## Run five models from the hub through torch.compile; ARGS=--compare adds Inductor
	tools/framework $(TORCH_MODELS:%=--model %) pytorch python examples/frameworks/compile_pytorch.py $(ARGS)

sglang: ## Serve MODEL with SGLang; ARGS=--compare adds stock JAX, here and in the next two
	$(SGLANG) $(ARGS)

tunix: ## Post-train MODEL with Tunix
	$(TUNIX) $(ARGS)

maxtext: ## Train two models with MaxText on four devices
	$(MAXTEXT) $(ARGS)

wheels: $(VENV)/build.tools $(VENV)/wheels.tools ## Build each package's sdist and wheels into dist/
	tools/wheels/build-wheels $(filter-out template,$(PLUGINS))

clean: ## Remove .venv and all that was built
	rm -rf $(VENV) build dist

$(VENV)/pyvenv.cfg:
	python="$(or $(PYTHON),$$(tools/env/find-python 3.12 3.13 3.14 3.11))" && "$$python" -m venv $(VENV)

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

.SECONDEXPANSION:
.PRECIOUS: $(VENV)/%.plugin
$(VENV)/%.plugin: $$(call plugin_sources,$$*) $(VENV)/build.tools
	$(PIP_INSTALL) --no-build-isolation --config-settings build-dir=$(abspath $(VENV))/build/$* \
		--no-deps -e plugins/$*
	@touch $@
