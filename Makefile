# A front door to CMake that also installs what is missing. See docs/installing.md.

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=

PACKAGES := bash third_party/install_packages.sh
# As a variable, the generator applies only to a new build tree.
CONFIGURE = CMAKE_GENERATOR=$${CMAKE_GENERATOR:-$$(command -v ninja >/dev/null && echo Ninja)} \
  cmake -S . --log-level=WARNING $(CMAKE_FLAGS)
CONFIGURE_TESTS = $(CONFIGURE) -DFLEXATTN_BUILD_TOOL=ON -DFLEXATTN_BUILD_TESTS=ON
PYTHON_ENV := bash tests/python/environment.sh
CONFIGURE_PYTHON = $(CONFIGURE_TESTS) $(shell $(PYTHON_ENV) flags)
# Tests run side by side, so their idle threads must not spin.
CTEST = OMP_WAIT_POLICY=passive ctest --output-on-failure --no-tests=error --parallel $(JOBS)

.PHONY: all bench bench-engines peers python-env test test-gpu lint sanitize check-full clean
.NOTPARALLEL:

all:
	@$(PACKAGES) build
	@$(CONFIGURE) -B build -DFLEXATTN_BUILD_TOOL=ON -DFLEXATTN_BUILD_PYTHON=OFF
	cmake --build build --parallel $(JOBS) --target flexattn flexattn_tool

bench: all
	build/flexattn bench

bench-engines:
	@$(PACKAGES) build test
	@$(CONFIGURE_TESTS) -B build
	cmake --build build --parallel $(JOBS) --target engines_benchmark
	build/tests/bench/engines_benchmark $(ARGS)

peers: all
	bench/peers/run.sh $(ARGS)

# llama.cpp for this CPU. It loads its backends at run time, as its releases do, and downloads nothing.
LLAMA_CPP_DIR ?= .llama.cpp
LLAMA = build-llama-cpp
WITH_PLUGIN = GGML_BACKEND_PATH=$(CURDIR)/$(LLAMA)/libggml-flexattn.so

.PHONY: llama-cpp check-llama-cpp
llama-cpp: $(LLAMA)/model.gguf
	@$(CONFIGURE) -B build -DFLEXATTN_LLAMA_CPP_DIR=$(abspath $(LLAMA_CPP_DIR))
	cmake --build build --parallel $(JOBS) --target ggml-flexattn
	cmake -E copy_if_different build/libggml-flexattn.so $(LLAMA)
	cmake -S $(LLAMA_CPP_DIR) -B $(LLAMA) --log-level=ERROR -DCMAKE_BUILD_TYPE=Release \
	  -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF -DCMAKE_C_FLAGS=-march=native -DCMAKE_CXX_FLAGS=-march=native \
	  -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	cmake --build $(LLAMA) --parallel $(JOBS) --target llama-server llama-bench test-backend-ops
	@echo "Start a server with:"
	@echo "  $(WITH_PLUGIN) $(LLAMA)/bin/llama-server -m $(LLAMA)/model.gguf"

.llama.cpp:
	bash third_party/fetch_llama_cpp.sh

$(LLAMA)/model.gguf: | $(LLAMA_CPP_DIR) python-env
	@$(PACKAGES) build
	@$(PYTHON_ENV) torch
	@mkdir -p $(LLAMA)
	.venv-test/bin/python src/ggml/make_model.py $(LLAMA_CPP_DIR) $@

check-llama-cpp: llama-cpp
	.venv-test/bin/python -m pytest --quiet --capture=no tests/hosts/check_llama_cpp.py
	$(WITH_PLUGIN) $(LLAMA)/bin/test-backend-ops -b flexattn -o FLASH_ATTN_EXT

# vLLM's CPU build, in an environment of its own, with this tree's package installed in it.
VLLM_VERSION ?= 0.33.0
VLLM_PYTHON = .vllm/$(VLLM_VERSION)/bin/python

.PHONY: vllm check-vllm
vllm: python-env
	@$(PACKAGES) build test
	JOBS=$(JOBS) bash third_party/install_vllm.sh $(VLLM_VERSION)
	@$(CONFIGURE_PYTHON) -B build
	cmake --build build --parallel $(JOBS) --target flexattn_python
	.venv-test/bin/python -m pip install --quiet --no-deps --no-build-isolation --ignore-installed \
	  --prefix .vllm/$(VLLM_VERSION) --config-settings=cmake.source-dir=tests/python/prebuilt \
	  --config-settings=cmake.define.BUILT=$(CURDIR)/build .

check-vllm: vllm
	$(VLLM_PYTHON) -m pytest --quiet --capture=no tests/hosts/check_vllm.py
	$(VLLM_PYTHON) -m pytest --quiet tests/hosts/check_vllm_models.py

python-package: python-env
	@$(PACKAGES) build test
	@$(PYTHON_ENV) torch
	@$(CONFIGURE_PYTHON) -B build
	cmake --build build --parallel $(JOBS) --target flexattn_python flexattn_tool

WITH_PACKAGE = PYTHONPATH=$(CURDIR)/build/python .venv-test/bin/python

# The reference of the C++, C and Python interfaces. It fails on an undocumented public name.
.PHONY: python-package docs results results-hosts
docs: python-package
	@$(PACKAGES) docs
	@.venv-test/bin/python -m pip install --quiet --disable-pip-version-check -r apidoc/requirements.txt
	$(WITH_PACKAGE) apidoc/build.py build/docs

# Measures this machine, and remakes the manual's tables and chart.
results: python-package
	PYTHON=$(CURDIR)/.venv-test/bin/python $(WITH_PACKAGE) bench/record.py '$(MACHINE)'
	$(WITH_PACKAGE) bench/tables.py

# The same for whole models, in the two servers and in transformers.
results-hosts: llama-cpp vllm python-package
	.venv-test/bin/python bench/hosts/wide_model.py $(LLAMA_CPP_DIR) $(LLAMA)/wide
	VLLM_PYTHON=$(CURDIR)/$(VLLM_PYTHON) $(WITH_PACKAGE) bench/record.py '$(MACHINE)' hosts
	$(WITH_PACKAGE) bench/tables.py

python-env:
	@$(PYTHON_ENV) base

# PyTorch downloads while the C++ compiles. Unlike `&`, a pipeline lets Ctrl-C stop both.
test: python-env
	@$(PACKAGES) build test
	@$(CONFIGURE_PYTHON) -B build
	bash -o pipefail -c '$(PYTHON_ENV) torch >&2 | cmake --build build --parallel $(JOBS)'
	$(CTEST) --test-dir build
	@cat build/tests/python/skipped/* 2>/dev/null || true

lint: python-env
	@$(PACKAGES) build test lint
	@$(CONFIGURE_PYTHON) -B build
	JOBS=$(JOBS) bash .ci/lint

# The tests labelled `sanitize`, under ASan and UBSan.
sanitize:
	@$(PACKAGES) build test
	@$(CONFIGURE_TESTS) -B build-sanitize -DFLEXATTN_SANITIZE=QUICK \
	  -DFLEXATTN_WITH_CUDA=OFF -DFLEXATTN_WITH_MPI=OFF
	cmake --build build-sanitize --parallel $(JOBS) --target sanitize_tests
	$(CTEST) --test-dir build-sanitize --label-regex '^sanitize$$'

# The tests that need a GPU, compute-sanitizer included.
test-gpu:
	@$(PACKAGES) build test
	@bash third_party/install_cuda.sh
	@$(CONFIGURE_TESTS) -B build -DFLEXATTN_WITH_CUDA=ON
	cmake --build build --parallel $(JOBS) --target dispatch_test gradients_test cuda_gpu_test
	bash tests/cuda/run_gpu.sh $(ARGS) build

# What is too slow for every change.
check-full: test lint docs
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) cmake --build build --target check_subproject
	PYTHONPATH=$$PWD/build/python .venv-test/bin/python -m pytest -m full
	export CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS); tests/emulated/aarch64.sh && tests/emulated/avx512.sh

# Every C++ test, with all the checks of ASan and UBSan.
.PHONY: check-sanitize
check-full: check-sanitize
check-sanitize:
	@$(PACKAGES) build test
	@$(CONFIGURE_TESTS) -B build-sanitize-all -DFLEXATTN_SANITIZE=ON
	cmake --build build-sanitize-all --parallel $(JOBS)
	$(CTEST) --test-dir build-sanitize-all

.PHONY: check-mpi
check-full: check-mpi
check-mpi:
	@$(PACKAGES) build test mpi
	@$(CONFIGURE_TESTS) -B build -DFLEXATTN_WITH_MPI=ON
	cmake --build build --parallel $(JOBS) --target mpi_test lost_rank example_long_context
	$(CTEST) --test-dir build -R '^mpi_'
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) cmake --build build --target check_mpi_large check_mpi_installed

# Ranks that talk over TCP between network namespaces, with delay. It needs root.
.PHONY: check-mpi-network
check-mpi-network:
	@$(PACKAGES) build test mpi network
	@$(CONFIGURE_TESTS) -B build -DFLEXATTN_WITH_MPI=ON
	cmake --build build --parallel $(JOBS) --target mpi_test lost_rank mpi_network
	python3 bench/network/run.py build/tests/mpi

# The long forms of tests/stress. See docs/developing.md.
SEED ?= 0
PROBLEMS ?= 100000
SOAK_SECONDS ?= 600
STRESS = OMP_WAIT_POLICY=passive build/tests/stress/stress_test

.PHONY: stress-tests check-differential check-soak check-allocations check-threads
check-full: check-differential check-soak check-allocations check-threads
stress-tests:
	@$(PACKAGES) build test
	@$(CONFIGURE_TESTS) -B build
	cmake --build build --parallel $(JOBS) --target stress_test allocation_test

# The problems are too small for the reference to gain from threads.
check-differential: stress-tests
	OMP_NUM_THREADS=1 FLEXATTN_TEST_SEED=$(SEED) FLEXATTN_TEST_PROBLEMS=$(PROBLEMS) \
	  $(STRESS) --gtest_filter='Differential.*'

check-soak: stress-tests
	FLEXATTN_TEST_SECONDS=$(SOAK_SECONDS) $(STRESS) --gtest_filter='Soak.*'

check-allocations: stress-tests
	FLEXATTN_TEST_ALLOCATION_STRIDE=1 build/tests/stress/allocation_test --gtest_brief=1

check-threads:
	@$(PACKAGES) build test
	@$(CONFIGURE_TESTS) -B build-thread -DFLEXATTN_SANITIZE=THREAD -DFLEXATTN_WITH_ONEDNN=OFF \
	  -DFLEXATTN_WITH_CUDA=OFF -DFLEXATTN_WITH_MPI=OFF
	cmake --build build-thread --parallel $(JOBS) --target stress_test core_test gradients_test
	GTEST_FILTER='Threads.*:ManyThreads.*:ParallelFor.*:Crew.*-*WithoutACore' FLEXATTN_TEST_ROUNDS=20 \
	  TSAN_OPTIONS=halt_on_error=1 $(CTEST) --test-dir build-thread -R '^(stress|core|gradients)$$'

.PHONY: check-fuzz check-newest
check-full: check-fuzz check-newest
check-fuzz:
	@$(PACKAGES) build test clang fuzz
	@export CXXFLAGS="$$CXXFLAGS $$(bash third_party/llvm_openmp.sh compile)" \
	  LDFLAGS="$$LDFLAGS $$(bash third_party/llvm_openmp.sh link)"; \
	$(CONFIGURE) -B build-fuzz -DCMAKE_C_COMPILER=clang-19 -DCMAKE_CXX_COMPILER=clang++-19 \
	  -DFLEXATTN_SANITIZE=FUZZ -DFLEXATTN_BUILD_TESTS=ON -DFLEXATTN_BUILD_TOOL=OFF \
	  -DFLEXATTN_WITH_ONEDNN=OFF -DFLEXATTN_WITH_CUDA=OFF -DFLEXATTN_WITH_MPI=OFF
	cmake --build build-fuzz --parallel $(JOBS) --target fuzzer
	printf '%s\n' $(or $(ARGS),parser safetensors capi) | xargs -n 1 -P $(JOBS) tests/fuzz/run.sh

check-newest:
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) CTEST_PARALLEL_LEVEL=$(JOBS) tests/newest.sh $(CMAKE_FLAGS)

clean:
	rm -rf build build-sanitize build-sanitize-all build-thread build-aarch64 build-avx512
	rm -rf build-fuzz build-newest build-llama-cpp .llama.cpp .vllm
	rm -rf .venv-lint .venv-test .cuda .mypy_cache .ruff_cache
