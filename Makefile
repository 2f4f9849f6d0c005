PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With it, every process that starts would compile the package afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

demo: $(VENV)/.has-base
	$(BIN)/python examples/demo.py

# The tests mostly wait for processes, so four at a time suit even two cores.
test: $(VENV)/.has-test
	$(BIN)/python -m pytest -n 4 --dist loadfile $(PYTEST_ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test $(VENV)/.has-examples
	$(BIN)/python bench/compare.py $(BENCH_ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One mark for each extra that has been installed.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
