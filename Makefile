# Every target sets up what it needs in $(VENV), with the Python that $(PYTHON) names (3.11 or later).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint setup

demo: $(VENV)/.installed
	$(BIN)/domain-parallel train mesh.domain=2

test: $(VENV)/.installed
	$(BIN)/python -m pytest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(VENV)/.installed

# Without a GPU, torch's CPU build saves gigabytes. Where its index is out of reach, pip's usual sources serve.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: set PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@$(BIN)/pip show --quiet torch 2>/dev/null \
		|| { ! nvidia-smi -L >/dev/null 2>&1 && $(BIN)/pip install --timeout 10 --retries 0 --no-deps \
			--index-url https://download.pytorch.org/whl/cpu torch==$(TORCH); } \
		|| $(BIN)/pip install torch==$(TORCH)
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
