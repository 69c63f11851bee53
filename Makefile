PYTHON ?= python3
MODELS ?= HuggingFaceTB/SmolVLM-256M-Instruct openai/whisper-base
BIN := .venv/bin
ENVIRONMENT := .venv/.installed
STUBS_OUT ?= protos

.PHONY: serve test lint format stubs check-stubs record-protos

serve: $(ENVIRONMENT)
	@exec $(BIN)/triptych serve $(MODELS) $(FLAGS)

test: $(ENVIRONMENT)
	$(BIN)/pytest $(FLAGS)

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

record-protos:
	buf build --path protos/triptych/v1 --exclude-source-info --output tests/packaging/public_protos.binpb

$(ENVIRONMENT): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@# An oracle, of which the tests use two files. Its own requirements would bring a GPU stack.
	$(BIN)/pip install --constraint constraints.txt --no-deps autoawq
	touch $@
