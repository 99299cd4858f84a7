PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A folder with corpus/ and evals/, for the tests on real text and benchmarks. They are skipped without it.
DATA ?=
PYTEST := $(BIN)/python -m pytest $(if $(DATA),--shared-data=$(DATA))

.PHONY: setup demo test test-manual test-slow test-gpu test-slurm lint

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/tst demo

test: setup
	$(BIN)/python -m compileall -q torchtitan_tst  # once, in place of in every rank of every test
	OMP_NUM_THREADS=1 $(PYTEST) --numprocesses 2 --dist loadfile

test-manual: setup
	OMP_NUM_THREADS=1 $(PYTEST) -m slow tests/test_manual.py

test-slow: setup
	OMP_NUM_THREADS=1 $(PYTEST) --numprocesses 2 -m slow

test-gpu: setup
	$(PYTEST) -m gpu

test-slurm: setup
	$(PYTEST) -m slurm

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
