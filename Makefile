# Every target first installs what it needs into a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench audit

demo: $(VENV)/.has-train
	$(BIN)/wcl demo

# Some tests of the kernels also run on the oldest and the newest supported Triton.
test: $(VENV)/.has-test $(VENV)/oldest-triton/.installed $(VENV)/newest-triton/.installed
	WCL_OLDEST_TRITON=$(abspath $(VENV))/oldest-triton WCL_NEWEST_TRITON=$(abspath $(VENV))/newest-triton \
		OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.has-test
	$(BIN)/python -m pytest bench/

audit: $(VENV)/.has-test
	$(BIN)/python -m bench.audit

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-train: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[train]"
	touch $@

$(VENV)/.has-test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[train,test]"
	touch $@ $(VENV)/.has-train

$(VENV)/oldest-triton/.installed: TRITON := 3.6.0
$(VENV)/newest-triton/.installed: TRITON := 3.9.0
$(VENV)/%-triton/.installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) triton==$(TRITON)
	touch $@
