VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3
WORKFLOWS := $(wildcard .github/workflows/*.yml examples/workflows/*.yml)

.PHONY: demo test test-slow test-clients gpu lint lint-workflows

demo: $(VENV)/installed
	$(BIN)/hfquant convert sentence-transformers/all-MiniLM-L6-v2 -o out --overwrite

# A worker to each core, and a thread to each worker. Files go in order: by size, those that compile would come last.
test: $(VENV)/developing
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder

test-slow: $(VENV)/developing
	$(BIN)/pytest -m slow

# It needs Node.js, and installs transformers.js, sentence-transformers and fastembed.
test-clients: $(VENV)/developing
	HFQUANT_TEST_NO_SKIPS=1 $(BIN)/pytest -m slow tests/pipeline/test_onnx_clients.py

gpu: $(VENV)/developing
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/gpu.py

lint: $(VENV)/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

lint-workflows: $(VENV)/developing
	actionlint $(WORKFLOWS)
	$(BIN)/zizmor --offline --quiet --config .github/zizmor.yml action.yml $(WORKFLOWS)

$(VENV)/installed: pyproject.toml .ci/floors.txt setup.py $(shell find hfquant/kernels/csrc -name '*.[ch]')
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint .ci/floors.txt torch $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX))
	$(BIN)/pip install --quiet --constraint .ci/floors.txt --editable .
	touch $@

$(VENV)/developing: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint .ci/floors.txt --editable '.[dev]'
	touch $@
