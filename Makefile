# Each target but test-gpu makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LIBRARIES_VENV ?= .venv-libraries
# One rank per GPU where there are several, or else two.
RANKS ?= $(shell $(BIN)/python -c "import torch; print(max(2, torch.cuda.device_count()))")
TORCHRUN = OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS)

.PHONY: demo test test-gpu test-libraries lint bench soak

demo: $(VENV)/.core
	$(TORCHRUN) examples/demo.py $(TEXT)

# Two files at a time, since tests of faults mostly wait. A file's tests share their ranks.
# Sorting the files by their number of tests would leave the slowest ones for last.
test: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not soak" $(ARGS)

# It uses the machine's own Python, and none of its pytest plugins. After 7.5 minutes it is
# interrupted, reports what it has, and fails.
test-gpu:
	TEST_DEVICE=cuda PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" \
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 timeout --foreground --signal INT --kill-after 20 450 \
	$(PYTHON) -m pytest tests/gpu --verbose --tb short --durations 5 $(ARGS)

test-libraries: $(LIBRARIES_VENV)/.libraries
	$(LIBRARIES_VENV)/bin/python -m pytest tests/libraries $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m pytest -m soak)

$(VENV)/.core: setup.cfg requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable . numpy
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@

$(LIBRARIES_VENV)/.libraries: setup.cfg tests/libraries/requirements.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement tests/libraries/requirements.txt --editable .
	touch $@
