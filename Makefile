# Every target sets up what it needs, inside this directory.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test soak lint bench

demo: $(VENV)/.installed
	$(BIN)/python samples/demo.py

test: $(VENV)/.dev-installed
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest -n 3 --dist loadfile --ignore tests/test_fleet.py
# The fleet has deadlines to meet, so it gets the machine to itself.
	$(BIN)/python -m pytest tests/test_fleet.py
endif

soak: $(VENV)/.installed
	$(BIN)/python -m tests.simulation --seeds 100000 $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks.consume $(ARGS)

$(VENV)/.installed: setup.cfg pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("eventproc needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev-installed: $(VENV)/.installed requirements-dev.txt
	$(BIN)/python -m pip install --quiet --editable '.[blob,s3,metrics,tracing]' --requirement requirements-dev.txt
	touch $@
