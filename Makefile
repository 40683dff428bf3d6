PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# The stubs come from a protoc that targets protobuf 6, so that they load beside packages that pin
# protobuf below 7. That protoc needs an environment of its own.
PROTOC_VENV := .venv-protoc
STUBS ?= client

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-slow lint protos check-protos bench bench-caches bench-tracing clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: $(PROTOC_VENV)/.installed
	$(PROTOC_VENV)/bin/python -m grpc_tools.protoc -Iprotos --python_out=$(STUBS) \
		--pyi_out=$(STUBS) --grpc_python_out=$(STUBS) protos/inferd/v1/*.proto

check-protos:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) protos STUBS=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/inferd/v1 client/inferd/v1

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/speed.py

bench-caches: $(VENV)/.installed
	$(BIN)/python benchmarks/caches.py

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

$(PROTOC_VENV)/.installed:
	$(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/pip install --quiet --disable-pip-version-check grpcio-tools==1.76.0
	touch $@
