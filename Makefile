PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test lint

demo: $(VENV)/.built
	$(BIN)/pagefold demo

test: $(VENV)/.built $(VENV)/.tools
	$(BIN)/pytest --numprocesses auto --dist worksteal

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# torch is the one pin that the demo needs.
$(VENV)/.built: pyproject.toml $(NATIVE) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable . $(shell grep '^torch==' requirements-dev.txt) numpy
	touch $@

$(VENV)/.tools: requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
