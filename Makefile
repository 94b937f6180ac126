VENV ?= .venv
BIN := $(VENV)/bin
PYTHON ?= python3

.PHONY: demo test test-slow lint

demo: $(VENV)/installed
	$(BIN)/hfquant convert sentence-transformers/all-MiniLM-L6-v2 -o out --overwrite

test: $(VENV)/installed
	$(BIN)/pytest

test-slow: $(VENV)/installed
	$(BIN)/pytest -m slow

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml setup.py $(wildcard hfquant/kernels/cpu/*.[ch])
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
