PYTHON ?= python3
MODELS ?= --config examples/serve.yaml
BIN := .venv/bin
SERVER := .venv/.server
ENVIRONMENT := .venv/.installed
CLIENTS := .venv/clients/.installed
STUBS_OUT ?= protos
GPU_REPORT ?= gpu-report.md
ON_GPU := TEST_ON_GPU=1 HF_HUB_OFFLINE=1 PYTHONPATH=protos:shared:services:tests:$(PYTHONPATH) $(or $(GPU_PYTHON),$(BIN)/python)

.PHONY: serve test test-all test-gpu lint format stubs check-stubs record-surface

serve: $(SERVER)
	@exec $(BIN)/triptych serve $(MODELS) $(FLAGS)

# Every route and main behaviour once, with real weights, in a few minutes.
test: $(ENVIRONMENT)
	$(BIN)/pytest -m "not slow" $(FLAGS)

# The tests that `make test` leaves out. Run both for the whole suite.
test-all: $(ENVIRONMENT) $(CLIENTS)
	$(BIN)/pytest -m slow $(FLAGS)

# GPU_PYTHON may be any interpreter that has torch, Triton, transformers and pytest.
test-gpu: $(if $(GPU_PYTHON),,$(ENVIRONMENT))
	$(ON_GPU) benchmarks/gpu_report.py $(GPU_REPORT) $(FLAGS)

lint: $(ENVIRONMENT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(ENVIRONMENT)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

stubs: $(ENVIRONMENT)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iprotos \
		--python_out=$(STUBS_OUT) --grpc_python_out=$(STUBS_OUT) \
		--mypy_out=quiet:$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) \
		$$(find protos -name '*.proto' | sort)

check-stubs: $(ENVIRONMENT)
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s stubs STUBS_OUT="$$fresh" && \
		diff -r -x '*.proto' -x __init__.py -x __pycache__ -x py.typed -x client -x pyproject.toml protos "$$fresh" || \
		{ echo "The stubs are out of date: run 'make stubs'."; exit 1; }

record-surface: $(ENVIRONMENT)
	$(BIN)/python tests/packaging/test_surface.py
	buf build --path protos/triptych/v1 --exclude-source-info --output tests/packaging/public_protos.binpb

$(SERVER): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@# The README's example uses the openai client.
	$(BIN)/pip install --constraint constraints.txt --editable . openai
	touch $@

$(ENVIRONMENT): $(SERVER)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@# An oracle, of which the tests use two files. Its own requirements would bring a GPU stack.
	$(BIN)/pip install --constraint constraints.txt --no-deps autoawq
	@# Two more oracles, kept apart so that transformers does not find them.
	$(BIN)/pip install --constraint constraints.txt --no-deps --no-build-isolation --upgrade \
		--target .venv/oracles compressed-tensors gptqmodel loguru
	@# Only flash-attn's Python, which the tests call our way. It is kept apart, since it cannot run.
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(BIN)/pip install \
		--no-deps --no-build-isolation --upgrade --target .venv/flash-attn flash-attn==2.8.3
	touch $@

SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(CLIENTS): tests/clients-requirements.txt | $(ENVIRONMENT)
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --no-deps --requirement $<
	$(BIN)/python $(SITE_PACKAGES) > "$$($(@D)/bin/python $(SITE_PACKAGES))/project.pth"
	touch $@
