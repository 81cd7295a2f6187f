# Every target sets up what it needs in $(VENV), with the Python that $(PYTHON) names (3.11 or later).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin
PROGRAMS ?= 20000
SEED ?= 0
RANKS ?= 3 4 4-low 9
MODELS_VENV ?= .ci/venv/models
# What runs on GPUs and on their stand-in. `DEVICE_TESTS=tests` takes every test that has ranks, and twice as long.
DEVICE_TESTS ?= tests/cuda tests/ops/test_lists.py tests/ops/test_neighborhood.py tests/api/test_parameters.py \
	tests/api/test_edges.py tests/models/test_models.py tests/test_examples.py

.PHONY: demo test test-slow test-standin test-gpu test-models fuzz op-table keys benchmark lint setup

demo: $(VENV)/.installed
	$(BIN)/domain-parallel train mesh.domain=2

test: $(VENV)/.installed
	$(BIN)/python -m pytest

# Whole jobs: kills, failures, two nodes, and a short run of the fuzzer.
test-slow: $(VENV)/.installed
	$(BIN)/python -m pytest tests/slow

# The CUDA path without a GPU, on the stand-in of tests/standin. Skipped where g++ cannot build it.
test-standin: $(VENV)/.installed
	$(BIN)/python -m pytest --device standin $(DEVICE_TESTS)

# The same tests on this machine's GPUs: over NCCL if there are four, and otherwise shared, over gloo.
test-gpu: $(VENV)/.installed
	$(BIN)/python -m pytest --device cuda $(DEVICE_TESTS)

# Other people's models, and the core's tests again: PhysicsNeMo brings torch 2.14, and several gigabytes.
test-models: $(MODELS_VENV)/.installed-models
	$(MODELS_VENV)/bin/python -m pytest tests/models/test_other_models.py tests/models/test_sphere.py \
		tests/api/test_dtensor.py tests/api/test_edges.py \
		tests/api/test_tensor.py tests/api/test_parameters.py tests/ops/test_ops.py tests/ops/test_lists.py \
		tests/interop/test_physicsnemo.py tests/models/test_frameworks.py tests/api/test_state_dict.py \
		-k "not uneven and not on_one_rank"

# Random programs against one process, shared equally among RANKS. With `-low`, tiny tensors take the paths of large
# ones. For FUZZ_FLAGS, see `python tests/fuzz --help`.
fuzz: $(VENV)/.installed
	@status=0; seed=$$(($(words $(RANKS)) * $(SEED))); \
	for ranks in $(RANKS); do \
		flags="--seed $$seed --programs $$(($(PROGRAMS) / $(words $(RANKS)))) --ranks $${ranks%-low} $(FUZZ_FLAGS)"; \
		case $$ranks in *-low) flags="$$flags --low-thresholds";; esac; \
		echo "# python tests/fuzz" $$flags; \
		$(BIN)/python tests/fuzz $$flags || status=1; \
		seed=$$((seed + 1)); \
	done; exit $$status

# In the environment that has PhysicsNeMo, so that all libraries run on one torch. On GPUs if there are any.
benchmark: $(MODELS_VENV)/.installed-models
	$(MODELS_VENV)/bin/python benchmarks/run.py

op-table: $(VENV)/.installed
	$(BIN)/python tests/op_database.py

keys: $(VENV)/.installed
	$(BIN)/python tests/key_page.py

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

$(MODELS_VENV)/.installed-models: pyproject.toml
	test -x $(MODELS_VENV)/bin/pip || $(PYTHON) -m venv $(MODELS_VENV)
	$(MODELS_VENV)/bin/pip install --quiet 'torch==2.14.*' --editable '.[test,physicsnemo,sphere,test-models]'
	touch $@
