# Every target sets up what it needs, inside this directory.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Hundreds of processes start, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE
# These have deadlines to meet and leases to keep, so they run last, one at a time.
ALONE := tests/core/processor/test_busy_handlers.py tests/core/worker/test_fleet.py \
	tests/long/chaos/test_chaos.py tests/long/chaos_streams/test_chaos.py
# These only compute, so at the lowest priority they use the time in which those wait.
BESIDE := tests/long/simulation tests/release/test_packaging.py tests/query/epl/test_properties.py \
	tests/core/test_typed_options.py tests/query/sql/test_against_sqlite.py

.PHONY: demo check test soak fuzz chaos chaos-postgres chaos-streams parity lint bench docs

demo: $(VENV)/.installed
	$(BIN)/python samples/demo.py

check: lint $(VENV)/.compiled
	PYTHON_ONLY=1 $(BIN)/python -m pytest -q -rfE -m "not slow and not extra" -n 4 --dist loadfile --no-loadscope-reorder

test: $(VENV)/.compiled
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest -m "not extra" -n 3 --dist loadfile --no-loadscope-reorder $(addprefix --ignore ,$(ALONE) $(BESIDE))
	nice -n 19 $(BIN)/python -m pytest -m "not extra" $(BESIDE) & beside=$$!; \
	$(BIN)/python -m pytest -m "not extra" $(ALONE); alone=$$?; \
	wait $$beside && exit $$alone
endif

soak: $(VENV)/.installed
	$(BIN)/python -m tests.long.simulation --seeds 100000 $(ARGS)
	$(BIN)/python -m tests.long.simulation.hosted 0 4999

fuzz: $(VENV)/.installed
	$(BIN)/python -m tests.long.fuzz $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev-installed
	rm -rf build/site
	$(BIN)/python -m docs.build_site build/site

bench: $(VENV)/.dev-installed
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.dev-installed
	$(BIN)/python -m tests.long.chaos $(ARGS)
	$(BIN)/python -m tests.long.chaos_postgres $(POSTGRES_ARGS)

chaos-postgres: $(VENV)/.dev-installed
	$(BIN)/python -m tests.long.chaos_postgres $(ARGS)

parity: $(VENV)/.dev-installed
	$(BIN)/python -m tests.long.parity $(ARGS)

chaos-streams: $(VENV)/.dev-installed
	$(BIN)/python -m tests.long.chaos_streams $(ARGS)
	$(BIN)/python -m tests.long.event_time $(COMPARISON_ARGS)

$(VENV)/.installed: setup.cfg setup.py pyproject.toml eventproc/logs/codec/compiled.c
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("eventproc needs Python 3.11 or newer: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# pip takes a minute over these, and uv a few seconds.
$(VENV)/.dev-installed: $(VENV)/.installed requirements-dev.txt
	$(BIN)/python -m pip install --quiet uv==0.14.0
	$(BIN)/python -m uv pip install --quiet --system-certs --editable '.[all]' --requirement requirements-dev.txt
	touch $@

# This compiles only what the tests import, and once instead of in each of their processes.
# The run that follows reports any error.
$(VENV)/.compiled: $(VENV)/.dev-installed
	-$(BIN)/python -m pytest --collect-only > /dev/null
	touch $@
