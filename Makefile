# Each target does its own set-up. All that it needs is Python 3.11 or later.
PYTHON ?= python3
ARGS ?=
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements.lock

.PHONY: help demo test lint bench chaos soak calibrate lock servers

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "make %-10s %s\n", $$1, $$2}' Makefile

demo: .venv/.runtime ## Run simulated experiments and print their reports (ARGS=--exit stops afterwards)
	@$(BIN)/evenhand demo $(ARGS)

test: .venv/.dev servers ## Run the tests, on real Redis and Kafka too
	@# The tests start many processes, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
	@$(BIN)/python -m compileall -q assignment analysis service
	@# OpenBLAS's idle threads spin, which takes the cores from the other tests.
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: .venv/.bench ## Measure speed and memory; run it on an idle machine
	@sh tests/support/install.sh redis kafka wrk
	$(BIN)/python -m loadtest.bench $(ARGS)

chaos: .venv/.dev ## Break a cluster under load, then check every count
	@sh tests/support/install.sh redis kafka
	$(BIN)/python -m tests.chaos $(ARGS)

soak: .venv/.dev ## Keep a cluster busy for 20 minutes, then check memory and counts
	@sh tests/support/install.sh redis kafka
	$(BIN)/python -m loadtest.soak $(ARGS)

calibrate: .venv/.dev ## Run the long simulations of the statistics, and the long stress and browser tests
	@sh tests/support/install.sh chromium
	$(BIN)/python -m pytest -m calibrate $(ARGS)

lock: $(BIN)/pip ## Pin the dependencies again (ARGS=--upgrade moves to the newest)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock $(ARGS)

servers: .venv/.dev
	@sh tests/support/install.sh redis kafka s3 compose traefik promtool chromium openid python3.10 nginx go java node llama

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Evenhand needs Python 3.11 or later. Name one: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	@PYTHON='$(PYTHON)' sh tests/support/install.sh venv
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "Installing Evenhand into .venv"
	@$(INSTALL) --no-compile --editable .
	@touch $@

.venv/.dev: pyproject.toml requirements.lock | $(BIN)/pip
	@echo "Installing Evenhand and its development tools into .venv"
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.runtime

.venv/.bench: .venv/.dev
	@echo "Installing the clients that the benchmark compares with"
	@$(INSTALL) --editable '.[bench]'
	@touch $@
