# Needs only Python 3.11 or newer. To choose one: make test PYTHON=/path/to/python
PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: bench example test lint chaos

example: .venv/has-cohortq
	$(BIN)/python examples/two_teams.py

test: .venv/has-test .venv/has-lint
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8

chaos: .venv/has-test
	$(BIN)/python -m tests.chaos $(if $(SEED),--seed $(SEED))

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The comparison with other systems. For others of the benchmarks: make bench BENCH="scale idle"
bench: .venv-bench/has-peers
	.venv-bench/bin/python -m benchmarks $(or $(BENCH),peers)

$(BIN)/pip .venv-bench/bin/pip: %/bin/pip:
	$(or $(PYTHON),$(error cohortq needs Python 3.11 or newer. Install it, or set PYTHON)) -m venv $*

.venv/has-cohortq: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/has-test .venv/has-lint: .venv/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[$*]'
	@touch $@ .venv/has-cohortq

.venv-bench/has-peers: pyproject.toml benchmarks/requirements.txt | .venv-bench/bin/pip
	.venv-bench/bin/pip install --quiet --disable-pip-version-check --editable . --requirement benchmarks/requirements.txt
	@touch $@
