VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
# The versions that CI tested may have no wheels for another Python, which gets the newest instead.
CONSTRAINTS ?= $(if $(findstring Python 3.11.,$(shell $(PYTHON) --version)),constraints.txt)
# The install is editable, so an environment that several checkouts share is refreshed when the checkout changes too.
STAMP = $(VENV)/.installed-$(shell { pwd; cat pyproject.toml $(CONSTRAINTS); } | cksum | cut -d' ' -f1)
PYTEST = $(BIN)/python -m pytest -n 2

.PHONY: run check test coverage lint constraints setup

run: setup
	$(BIN)/accelerate launch recipes/lm.py $(FLAGS)

check: lint
	$(PYTEST) --quiet -m quick $(FLAGS)

test: lint
	$(PYTEST) $(FLAGS)

coverage: setup
	$(BIN)/coverage erase
	COVERAGE_FILE=$(CURDIR)/.coverage $(BIN)/coverage run -m pytest -n 2 $(FLAGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage html --quiet
	$(BIN)/coverage report

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without torch's CUDA libraries, whose versions torch fixes itself, and without the +cpu of a build.
constraints: setup
	echo '# The versions that CI tests, on Python 3.11. `make constraints` writes those that are installed.' > constraints.txt
	$(BIN)/python -m pip list --format freeze --exclude-editable --exclude pip --exclude setuptools \
		| grep -Ev '^(nvidia|cuda|triton)' | cut -d+ -f1 >> constraints.txt

setup: $(STAMP)

$(STAMP):
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]' $(addprefix --constraint ,$(CONSTRAINTS))
	rm -f $(VENV)/.installed-*
	touch $@
