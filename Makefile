# Every target first installs what it needs into a virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST_TORCH := 2.11.0
ON_OLDEST_TORCH := tests/integration/test_caching*.py tests/integration/test_package.py \
	tests/integration/test_pytorch.py tests/losses/test_pair_weight.py tests/losses/test_many_candidates.py \
	-k "(caching or package or compil or private) and not (pickled or reference or triton)"

.PHONY: demo test test-oldest lint docs bench audit

demo: $(VENV)/.has-train
	$(BIN)/wcl demo

# Some tests of the kernels also run on the oldest and the newest supported Triton.
test: $(VENV)/.has-test $(VENV)/oldest-triton/.installed $(VENV)/newest-triton/.installed
	WCL_OLDEST_TRITON=$(abspath $(VENV))/oldest-triton WCL_NEWEST_TRITON=$(abspath $(VENV))/newest-triton \
		OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup

# Caching and compiling rest on private names of PyTorch. Version 2.10 cannot compile the losses.
test-oldest: $(VENV)/oldest-torch/.installed
	OMP_NUM_THREADS=1 $(VENV)/oldest-torch/bin/python -m pytest -q -n auto --maxprocesses 4 $(ON_OLDEST_TORCH)

docs: $(VENV)/.has-test
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs . build/site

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
	$(BIN)/python -m pip install --quiet --editable ".[train,test,docs]"
	touch $@ $(VENV)/.has-train

$(VENV)/oldest-torch/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==$(OLDEST_TORCH) numpy psutil pytest pytest-xdist
	touch $@

$(VENV)/oldest-triton/.installed: TRITON := 3.6.0
$(VENV)/newest-triton/.installed: TRITON := 3.9.0
$(VENV)/%-triton/.installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(@D) triton==$(TRITON)
	touch $@
