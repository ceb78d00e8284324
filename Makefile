PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test test-slow lint bench

# Two CPU ranks, so that it runs the same with no GPU, one or many.
demo: $(VENV)/installed
	$(BIN)/pitstop train experiment=demo launch.nproc=2 train.device=cpu run.dir=$(DEMO_RUN)
	$(BIN)/pitstop sample $(DEMO_RUN) --prompt 'def ' --temperature 0.7

test: $(VENV)/installed-test
	$(BIN)/python -m pytest

test-slow: $(VENV)/installed-test
	$(BIN)/python -m pytest -m slow

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	@test -f "$(TEXT)" || { echo "usage: make bench TEXT=tinyshakespeare.txt"; exit 2; }
	$(BIN)/python benchmarks/shakespeare.py "$(TEXT)"

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
