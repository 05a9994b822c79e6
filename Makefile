VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
# The install is editable, so an environment that several checkouts share is refreshed when the checkout changes too.
STAMP = $(VENV)/.installed-$(shell { pwd; cat pyproject.toml; } | cksum | cut -d' ' -f1)

.PHONY: run test lint setup

run: setup
	$(BIN)/accelerate launch recipes/lm.py $(FLAGS)

test: lint
	$(BIN)/python -m pytest -n 2 $(FLAGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(STAMP)

$(STAMP):
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	rm -f $(VENV)/.installed-*
	touch $@
