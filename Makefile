# A front door to CMake that also installs what is missing. See docs/building.md.

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=

PACKAGES := bash third_party/install_packages.sh
# As a variable, the generator applies only to a new build tree.
CONFIGURE = CMAKE_GENERATOR=$${CMAKE_GENERATOR:-$$(command -v ninja >/dev/null && echo Ninja)} \
  cmake -S . --log-level=WARNING $(CMAKE_FLAGS)
CONFIGURE_TESTS = $(CONFIGURE) -DFLEXATTN_BUILD_TOOL=ON -DFLEXATTN_BUILD_TESTS=ON
CTEST = ctest --output-on-failure --no-tests=error --parallel $(JOBS)

.PHONY: all bench peers test lint sanitize check-full clean
.NOTPARALLEL:

all:
	@$(PACKAGES) build
	@$(CONFIGURE) -B build -DFLEXATTN_BUILD_TOOL=ON
	cmake --build build --parallel $(JOBS) --target flexattn_tool

bench: all
	build/flexattn bench

peers: all
	bench/peers/run.sh $(ARGS)

test:
	@$(PACKAGES) build test
	@$(CONFIGURE_TESTS) -B build
	cmake --build build --parallel $(JOBS)
	$(CTEST) --test-dir build

lint:
	@$(PACKAGES) build test lint
	@$(CONFIGURE_TESTS) -B build
	JOBS=$(JOBS) bash .ci/lint

# The tests labelled `sanitize`, under ASan and UBSan.
sanitize:
	@$(PACKAGES) build test
	@$(CONFIGURE_TESTS) -B build-sanitize -DFLEXATTN_SANITIZE=ON
	cmake --build build-sanitize --parallel $(JOBS) --target sanitize_tests
	$(CTEST) --test-dir build-sanitize --label-regex '^sanitize$$'

# What is too slow for every change.
check-full: test lint sanitize
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) cmake --build build --target check_subproject
	cmake --build build-sanitize --parallel $(JOBS)
	$(CTEST) --test-dir build-sanitize --label-exclude '^sanitize$$'
	export CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS); tests/emulated/aarch64.sh && tests/emulated/avx512.sh

clean:
	rm -rf build build-sanitize build-aarch64 build-avx512 .venv-lint .mypy_cache .ruff_cache
