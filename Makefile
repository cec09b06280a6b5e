# Each target sets up what it needs in .venv, with the tested versions.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALL := $(PIP) --constraint constraints.txt
EXTRAS := demo,iree,litert,openvino,plot,postgresql,privacy,ray,stats,tables,torch,xla
PROTOS := $(wildcard fedra/serialization/*.proto)
# An old protoc, because generated code refuses a protobuf library that is older than itself.
PROTOC_VERSION := 1.67.1
PROTOC := PYTHONPATH=build/protoc $(BIN)/python -m grpc_tools.protoc --proto_path=.
CLUSTER_TESTS := tests/executors/ray/test_ray_cluster.py
SKIPPED_TESTS := build/skipped-tests.txt
# The tests start a hundred processes, each of which would compile Fedra again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-skipped test-cluster test-release test-extras test-slow test-gpu benchmark \
	lint docs protos check-protos check-wheel executorch

demo: .venv/demo
	@$(BIN)/fedra demo

# xdist would leave the files with the fewest tests to the end, and those are among the longest.
test: .venv/development
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder --ignore=$(CLUSTER_TESTS) \
		--list-skips=$(SKIPPED_TESTS)

# Runs what the last `make test` skipped, once you have installed what that needs.
test-skipped: .venv/development
	@test -e $(SKIPPED_TESTS) || { echo "First run: make test"; exit 1; }
	test ! -s $(SKIPPED_TESTS) || $(BIN)/pytest --no-skips @$(SKIPPED_TESTS)

test-cluster: .venv/development
	$(BIN)/pytest --no-skips $(CLUSTER_TESTS)

test-release: .venv/development
	$(BIN)/pytest -m slow -rs tests/release

test-extras: .venv/development
	$(BIN)/pytest -m slow tests/packaging/test_extras.py

test-slow: .venv/development
	$(BIN)/pytest -m slow

# This sets up nothing, and needs no TensorFlow. It uses the PyTorch and the JAX that PYTHON has.
test-gpu:
	FEDRA_TEST_GPU=1 $(PYTHON) -m pytest --confcutdir=tests/gpu tests/gpu

benchmark: executorch
	$(INSTALL) --group benchmark
	$(BIN)/python -m benchmarks --chart docs/performance.png

lint: .venv/development
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/development
	$(BIN)/python docs/build_api.py

check-wheel: .venv/development
	PYTHON=$(PYTHON) .ci/check-wheel

# Adds PyTorch and ExecuTorch, whose tests are otherwise skipped.
executorch: .venv/development
	$(INSTALL) --editable ".[executorch]"

protos: build/protoc
	$(PROTOC) --python_out=. --pyi_out=. $(PROTOS)

check-protos: build/protoc
	mkdir -p build/generated
	$(PROTOC) --python_out=build/generated --pyi_out=build/generated $(PROTOS)
	for file in $(PROTOS:.proto=_pb2.py) $(PROTOS:.proto=_pb2.pyi); do \
		diff $$file build/generated/$$file || { echo "Run: make protos"; exit 1; }; done

.venv/base:
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	@touch $@

.venv/demo: .venv/base pyproject.toml constraints.txt
	@echo "Installing Fedra and TensorFlow into .venv. This takes a minute or two."
	$(INSTALL) --editable ".[demo]"
	@touch $@

.venv/development: .venv/base pyproject.toml constraints.txt
	$(INSTALL) --editable ".[$(EXTRAS)]" --group test --group lint
	@touch $@ .venv/demo

build/protoc: | .venv/development
	$(PIP) --no-deps --target $@ grpcio-tools==$(PROTOC_VERSION)
