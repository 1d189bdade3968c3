# Each target but `accelerator` creates the environment that it needs. PYTHON= picks the interpreter.
PYTHON ?= python3
BIN := .venv/bin
# This one has XLA's GPU compiler for the H100 model, but none of the libraries that run a card.
DEV := JAX_PLATFORMS=cpu .venv-dev/bin
PYTEST := OPENBLAS_NUM_THREADS=1 $(DEV)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-slow test-all lint docs notebooks bench survey model accelerator

demo: .venv/has-demo
	$(BIN)/python notebooks/quickstart.py

test: .venv-dev/has-test
	$(PYTEST) -m "not slow"

test-slow: .venv-dev/has-test
	$(PYTEST) -m slow

test-all: test test-slow

lint: .venv-dev/has-lint
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

docs: .venv-dev/has-docs
	$(DEV)/mkdocs build

# Runs them, and stores their outputs.
notebooks: .venv/has-notebooks
	PATH=$(CURDIR)/$(BIN):$$PATH jupyter execute --inplace notebooks/*.ipynb

# BackPACK asks for torchvision, which only its examples use.
bench: .venv/has-bench
	$(BIN)/python -m pip install -q --no-deps backpack-for-pytorch==1.7.1
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE \
		XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m bench $(ROWS)

survey: .venv-dev/has-test
	$(DEV)/python -m bench.survey $(ROWS)

model: .venv-dev/has-test
	$(DEV)/python -m bench --model h100 $(ROWS)

accelerator:
	$(PYTHON) -m bench.accelerator

define install
$(PYTHON) -m venv $(@D)
$(@D)/bin/python -m pip install -q -e '.[$*]'
touch $@
endef

.venv/has-%: pyproject.toml
	$(install)

.venv-dev/has-%: pyproject.toml
	$(install)
