# A thin front for CMake. docs/development.md describes the targets.

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
PYTHON ?= python3
# The Python of the machine that gpu-kit is for.
KIT_PYTHON ?= 3.12
FUZZ_SECONDS ?= 600
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard tests/fuzz/*.cpp)))

VENV := .venv
PACKAGES := scripts/install-packages.sh
SOURCE_FOLDERS := include runtime kernels comm vae capi train tests bench examples
C_FILES = $(shell find $(SOURCE_FOLDERS) -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu*')

# $(call compile,FOLDER,CMAKE OPTIONS,TARGETS)
define compile
	@cmake -S . -B $(1) -G Ninja --log-level=WARNING $(2) >/dev/null
	@cmake --build $(1) --parallel $(JOBS) --target $(3)
endef
# Brief and verbose together show each suite's counts, skipped tests among them, and any failure.
CTEST = GTEST_BRIEF=1 ctest --verbose --no-tests=error --test-dir
PYTEST = HALOTILE_BUILD=$(1) $(VENV)/bin/python -m pytest
RUST := --manifest-path bindings/rust/Cargo.toml

.NOTPARALLEL:
.PHONY: all demo check test test-full test-asan test-tsan test-fresh fuzz bench gpu-kit lint \
	format install dist clean test-build reference

all:
	@$(PACKAGES) --report build
	$(call compile,$(BUILD),,programs)

# Without a GPU, the demo does not wait for CUDA to compile.
demo:
	@$(PACKAGES) build demo
	$(call compile,$(BUILD),,$(if $(wildcard /dev/nvidiactl /dev/dxg),programs,halotile_program))
	$(BUILD)/bin/halotile train examples/fashion.yaml $(ARGS)

# The Python environment is made again whenever its pins change.
reference:
	@$(PACKAGES) build demo test
	@cmp -s requirements.txt $(VENV)/requirements.txt || { \
		echo "Installing PyTorch, diffusers and the Python tools into $(VENV) (about 5 GB)" && \
		$(PYTHON) -m venv $(VENV) && \
		$(VENV)/bin/python -m pip install --quiet -r requirements.txt && \
		cp requirements.txt $(VENV)/; }
	@scripts/install-extras.sh

test-build: reference
	$(call compile,$(BUILD),-DHALOTILE_TESTS=ON,all)

check: test-build
	$(CTEST) $(BUILD) -LE full
	$(call PYTEST,$(BUILD)) -m 'not slow and not full'

test: test-build
	$(CTEST) $(BUILD) -LE full
	$(call PYTEST,$(BUILD)) -m 'not full'

test-full: test test-asan test-tsan
	@$(PACKAGES) bench
	$(call compile,$(BUILD),-DHALOTILE_BENCHMARKS=ON,all gpusim_slow_programs)
	$(CTEST) $(BUILD) -L full
	$(call PYTEST,$(BUILD)) -m full
	$(VENV)/bin/python tests/mutation/delete_waits.py
	$(MAKE) fuzz FUZZ_SECONDS=20

test-asan: SANITIZERS := address,undefined
test-tsan: SANITIZERS := thread
test-asan test-tsan: test-%: reference
	$(call compile,$(BUILD)/$*,-DHALOTILE_TESTS=ON -DHALOTILE_SANITIZE=$(SANITIZERS),all)
	$(CTEST) $(BUILD)/$* -LE full
	$(call PYTEST,$(BUILD)/$*) -m 'not slow and not full'

test-fresh:
	@$(PACKAGES) fresh
	scripts/fresh-debian.sh $(BUILD)/fresh

# No input of 4 KiB needs 64 MiB at once, or ten seconds.
fuzz:
	@$(PACKAGES) build fuzz
	@CXX="$$(command -v clang++-22 || echo clang++)" \
		cmake -S tests/fuzz -B $(BUILD)/fuzz -G Ninja --log-level=WARNING >/dev/null
	@cmake --build $(BUILD)/fuzz --parallel $(JOBS) --target $(FUZZ_TARGETS)
	@$(PYTHON) tests/fuzz/seeds.py $(BUILD)/fuzz/inputs
	@cd $(BUILD)/fuzz && for name in $(FUZZ_TARGETS); do \
		bin/$$name inputs/$$name -dict=inputs/$$name.dict -artifact_prefix=$$PWD/$$name- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=4096 -len_control=10 \
			-malloc_limit_mb=64 -timeout=10 2>$$name.log || { tail -n 100 $$name.log; exit 1; }; \
		echo "$$name: $$(grep DONE $$name.log)"; \
	done

bench: reference
	@$(PACKAGES) bench
	$(call compile,$(BUILD),-DHALOTILE_TESTS=ON -DHALOTILE_BENCHMARKS=ON,all gpusim_slow_programs)
	$(VENV)/bin/python -m bench.compare --build $(BUILD) --page docs/performance.md $(ARGS)

gpu-kit: reference
	@$(PACKAGES) bench
	$(call compile,$(BUILD),-DHALOTILE_TESTS=ON -DHALOTILE_BENCHMARKS=ON,all)
	$(VENV)/bin/python scripts/make_gpu_kit.py --build $(BUILD) --python $(KIT_PYTHON)

lint: reference
	@$(PACKAGES) bench lint
	$(call compile,$(BUILD),-DHALOTILE_TESTS=ON -DHALOTILE_BENCHMARKS=ON,kernel_bench)
	@echo clang-format; clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/python scripts/check_layers.py
	shellcheck scripts/*.sh .ci/run
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	cargo fmt $(RUST) --all --check
	HALOTILE_LIBRARY_DIR=$(abspath $(BUILD))/lib cargo clippy $(RUST) --offline --quiet \
		--target-dir $(BUILD)/rust --all-targets -- --deny warnings
	@echo clang-tidy; printf '%s\n' $(filter %.c %.cpp,$(C_FILES)) | \
		xargs -P $(JOBS) -n 1 "$$(command -v clang-tidy-22 || echo clang-tidy)" -p $(BUILD) --quiet \
		--extra-arg=-fno-caret-diagnostics

format: reference
	@$(PACKAGES) lint
	@clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format
	$(VENV)/bin/python scripts/make_rust_sys.py > bindings/rust/halotile-sys/src/lib.rs
	cargo fmt $(RUST) --all

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

# An sdist, and a wheel that is built from it.
dist: reference
	$(VENV)/bin/python -m build --no-isolation --outdir $(BUILD)/dist

clean:
	rm -rf $(BUILD)
