PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# The stubs come from a protoc that targets protobuf 6, so that they load beside packages that pin
# protobuf below 7. That protoc needs an environment of its own.
PROTOC_VENV := .venv-protoc
STUBS ?= .
DAEMON_PROTOS := $(shell find daemon -name "*.proto")
protoc = $(PROTOC_VENV)/bin/python -m grpc_tools.protoc -I$1 \
	--python_out=$2 --pyi_out=$2 --grpc_python_out=$2 $3
# onnxruntime-gpu without CUDA's libraries, for the tests of what that reports.
WHEEL_VENV := .venv-gpu-wheel
# atheris, which only `make fuzz` needs.
FUZZ_VENV := .venv-fuzz
FUZZ_SECONDS ?= 20
# Each dependency at the lowest version that pyproject.toml admits.
LOWEST_VENV := .venv-lowest
# PyTorch and Optimum, which only the export of Whisper needs.
EXPORT_VENV := .venv-export
# Other people's libraries, which run under `infer-ctl exec`. Their pins conflict with ours.
LIBRARIES_VENV := .venv-libraries
MORE_LIBRARIES_VENV := .venv-more-libraries
$(LIBRARIES_VENV)/.installed: PACKAGES = fastembed chromadb
$(MORE_LIBRARIES_VENV)/.installed: PACKAGES = piper-tts magika rapidocr faster-whisper scikit-image \
	sentence-transformers \
	--requirement examples/whisper/export-requirements.txt

USUAL_TESTS := $(BIN)/pytest -m "not (slow or providers or libraries or packaging or systemd or staged)" \
	--numprocesses 2 --dist loadfile
LENGTHY := $(foreach name,balancer changes crashes dask disks doctor examples fake_gpus kernel_times\
	on_demand pool session_lives shared_models trace_safety tuning tuning_forms warm_cache webgpu,\
	$(wildcard tests/*/test_$(name).py))

export ORT_DISABLE_TELEMETRY := 1

.DEFAULT_GOAL := demo
.PHONY: bench-text test-explain bench-history test-libraries test-more-libraries bench-exec bench-tuning
.PHONY: test-lowest soak soak-short fuzz whisper bench-growth bench-isolation bench-sessions bench-scaling
.PHONY: demo install-cuda test test-lengthy test-slow test-providers test-packaging test-systemd lavapipe
.PHONY: lint protos check-protos bench bench-caches bench-jobs bench-overhead bench-tracing clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

whisper: $(VENV)/.dev build/whisper/.exported
	$(BIN)/python examples/whisper/transcribe.py build/whisper

install-cuda: $(VENV)/.installed
	$(BIN)/inferd-install-cuda

test: $(VENV)/.dev
	$(USUAL_TESTS) $(LENGTHY:%=--ignore=%)

test-lengthy: $(VENV)/.dev
	$(USUAL_TESTS) $(LENGTHY)
	$(BIN)/pytest tests/system/test_fuzz_targets.py

test-lowest: $(LOWEST_VENV)/.installed
	$(subst $(BIN),$(LOWEST_VENV)/bin,$(USUAL_TESTS))

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m "slow and not libraries"

test-providers: $(VENV)/.dev $(WHEEL_VENV)/.installed
	$(BIN)/pytest -m providers

# Each kind of slowdown, alone and in pairs. It needs the machine to itself.
test-explain: $(VENV)/.dev
	$(BIN)/pytest -m staged tests/analysis/test_staged_incidents.py

test-libraries: $(VENV)/.dev $(LIBRARIES_VENV)/.installed
	$(BIN)/pytest -m "libraries and not slow" tests/dropin/test_libraries.py

test-more-libraries: $(VENV)/.dev $(MORE_LIBRARIES_VENV)/.installed
	$(BIN)/pytest -m slow tests/dropin tests/serving

# These make environments of their own, and only the first needs a network: see docs/gpu-testing.md.
.PHONY: gpu-wheels test-gpu bench-gpu
WHEELS ?= build/gpu-wheels
GPU_KIT := PYTHONPATH=tests/support $(PYTHON) -m gpu_kit

gpu-wheels:
	$(GPU_KIT) wheels --wheels $(WHEELS) $(FLAGS)

test-gpu:
	$(GPU_KIT) test --wheels $(WHEELS) $(FLAGS)

bench-gpu:
	$(GPU_KIT) bench --wheels $(WHEELS) $(FLAGS)

soak: $(VENV)/.installed
	PYTHONPATH=tests/support $(BIN)/python -m soak $(KILLS:%=--kills %)

# So short a life is mostly warm-up, so only a gross leak shows.
soak-short: $(VENV)/.installed
	PYTHONPATH=tests/support $(BIN)/python -m soak --kills 15 --requests 40000 --memory 60MB --descriptors 300

fuzz: $(FUZZ_VENV)/.installed
	PYTHONPATH=tests/support $(FUZZ_VENV)/bin/python -m fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

test-packaging: $(VENV)/.dev
	$(BIN)/pytest -m "packaging and not slow" tests/system/test_packaging.py --numprocesses 2

# Needs root, debootstrap and qemu-system-x86.
test-systemd: $(VENV)/.dev build/vm/.base build/vm/.wheels
	$(BIN)/pytest -m systemd tests/system/test_under_systemd.py --verbose

# Software Vulkan, on which the tests run WebGPU. Debian 12's is too old.
lavapipe: build/lavapipe/.installed

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(PROTOC_VENV)/.installed
	$(call protoc,protos,$(STUBS)/client,protos/inferd/v1/*.proto)
	$(call protoc,daemon,$(STUBS)/daemon,$(DAEMON_PROTOS))

check-protos:
	rm -rf build/stubs && mkdir -p build/stubs/client build/stubs/daemon
	$(MAKE) protos STUBS=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/client/inferd/v1 client/inferd/v1
	cd build/stubs && for stub in $$(find daemon -type f); do diff $$stub ../../$$stub || exit; done

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/speed.py

bench-caches: $(VENV)/.installed
	$(BIN)/python benchmarks/caches.py

bench-growth: $(VENV)/.installed
	$(BIN)/python benchmarks/growth.py

bench-isolation: $(VENV)/.installed
	$(BIN)/python benchmarks/isolation.py

bench-exec: $(VENV)/.installed $(LIBRARIES_VENV)/.installed
	PYTHONPATH=tests/support $(BIN)/python benchmarks/unchanged.py

bench-tuning: $(VENV)/.installed $(LIBRARIES_VENV)/.installed build/tuning/.prepared
	PYTHONPATH=tests/support $(BIN)/python benchmarks/tuning.py

bench-history: $(VENV)/.installed
	$(BIN)/python benchmarks/history.py

bench-text: $(VENV)/.dev
	$(BIN)/python benchmarks/text.py

bench-jobs: $(VENV)/.installed
	$(BIN)/python benchmarks/jobs.py

bench-overhead: $(VENV)/.dev
	$(BIN)/python benchmarks/overhead.py

bench-sessions: $(VENV)/.dev build/whisper/.exported
	$(BIN)/python benchmarks/sessions.py

bench-scaling: $(VENV)/.dev
	$(BIN)/python benchmarks/scaling.py

bench-tracing: $(VENV)/.installed
	$(BIN)/python benchmarks/tracing.py

clean:
	rm -rf .venv .venv-* build

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	touch $@

$(WHEEL_VENV)/.installed: pyproject.toml daemon/inferd_daemon/install_cuda.py
	$(PYTHON) -m venv $(WHEEL_VENV)
	$(WHEEL_VENV)/bin/pip install --quiet --disable-pip-version-check --editable .
	PIP_QUIET=1 $(WHEEL_VENV)/bin/inferd-install-cuda --no-libraries
	touch $@

$(LIBRARIES_VENV)/.installed $(MORE_LIBRARIES_VENV)/.installed: client/pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile \
		--editable ./client $(PACKAGES)
	touch $@

$(LOWEST_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST_VENV)
	grep -oP '"\K[\w-]+(\[[\w,]+\])?>=[\d.]+' $< | sed -E 's/(\[.*\])?>=/==/' > $(@D)/lowest.txt
	$(LOWEST_VENV)/bin/pip install --quiet --disable-pip-version-check --constraint $(@D)/lowest.txt \
		--editable ".[dev]"
	touch $@

$(FUZZ_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(FUZZ_VENV)
	$(FUZZ_VENV)/bin/pip install --quiet --disable-pip-version-check --editable . atheris
	touch $@

build/whisper/.exported: examples/whisper/export-requirements.txt
	$(PYTHON) -m venv $(EXPORT_VENV)
	$(EXPORT_VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	$(EXPORT_VENV)/bin/optimum-cli export onnx --model openai/whisper-tiny \
		--task automatic-speech-recognition-with-past --atol 1e-3 $(@D)
	touch $@

build/tuning/.prepared: benchmarks/tuning_inputs.py | $(MORE_LIBRARIES_VENV)/.installed
	rm -rf $(@D)
	$(MORE_LIBRARIES_VENV)/bin/python $< $(@D)
	touch $@

build/lavapipe/.installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge mesa-lavapipe
	touch $@

build/vm/.base: tests/support/vm/base.sh
	tests/support/vm/base.sh build/vm/base
	touch $@

# The machine has no network, and Debian 12's Python.
build/vm/.wheels: pyproject.toml | $(VENV)/.dev
	rm -rf build/vm/wheels
	$(BIN)/pip download --quiet --disable-pip-version-check --dest build/vm/wheels \
		--python-version 3.11 --only-binary :all: . hatchling
	touch $@

$(PROTOC_VENV)/.installed:
	$(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/pip install --quiet --disable-pip-version-check grpcio-tools==1.76.0
	touch $@
