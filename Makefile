# Each target creates the environment that it needs. Choose the interpreter with PYTHON=.
PYTHON ?= python3
VENV := .venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
BIN := $(VENV)/bin

.PHONY: demo test lint docs notebooks bench survey

demo: $(VENV)/has-demo
	$(BIN)/python notebooks/quickstart.py

test: $(VENV)/has-test
	XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m pytest -q -n 2

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build

# Runs them, and stores their outputs.
notebooks: $(VENV)/has-notebooks
	PATH=$(CURDIR)/$(BIN):$$PATH jupyter execute --inplace notebooks/*.ipynb

# BackPACK asks for torchvision, which only its examples use.
bench: $(VENV)/has-bench .venv-adelie/has-adelie
	$(BIN)/python -m pip install -q --no-deps backpack-for-pytorch==1.7.1
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE ADELIE_PYTHON=.venv-adelie/bin/python \
		XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m bench $(ROWS)

survey: $(VENV)/has-test
	$(BIN)/python -m bench.survey $(ROWS)

# adelie needs NumPy 1.
.venv-adelie/has-adelie:
	$(PYTHON) -m venv .venv-adelie
	.venv-adelie/bin/python -m pip install -q adelie
	touch $@

$(VENV)/has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
