# Each target sets up what it needs, in $(VENV). Pass PYTHON= and VENV= to use another interpreter.
PYTHON ?= python3
VENV ?= .venv
# `make test` runs one in this many of the cases of a sweep.
EVERY ?= 8
BIN := $(VENV)/bin
# Packages are installed uncompiled, which is quicker, so Python must be free to cache what it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo docs test test-all lint notebooks check-notebooks

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m "not sweep" --every $(EVERY)

test-all: test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 -m sweep --every $(EVERY)

# ARGS="--data FOLDER" adds the posteriors; ARGS=flows runs one group and keeps the other figures.
bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

# Builds the manual as site/index.html. Any warning, such as a broken link, fails the build.
docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/installed-notebooks
	$(BIN)/jupyter notebook --JupyterNotebookApp.default_url=/tree/notebooks $(ARGS)

# With ARGS=--save it also rewrites the saved outputs.
check-notebooks: $(VENV)/installed-notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

$(VENV)/installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[test,dev]"
	touch $@
