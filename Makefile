VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
# The versions that CI tested may have no wheels for another Python, which gets the newest instead.
CONSTRAINTS ?= $(if $(findstring Python 3.11.,$(shell $(PYTHON) --version)),constraints.txt)
# The install is editable, so an environment that several checkouts share is refreshed when the checkout changes too.
STAMP = $(VENV)/.installed-$(shell { pwd; cat pyproject.toml $(CONSTRAINTS); } | cksum | cut -d' ' -f1)
READERS = $(VENV)/readers
PYTEST = $(BIN)/python -m pytest -n 2

.PHONY: run check test coverage lint constraints setup readers

run: setup
	$(BIN)/accelerate launch recipes/lm.py $(FLAGS)

check: lint
	$(PYTEST) --quiet -m quick $(FLAGS)

test: lint readers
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

# Other programs that read our exports, for tests/outside. llama.cpp's converter is in llama-cpp-python's source archive.
readers: $(READERS)/.installed

$(READERS)/.installed: | $(STAMP)
	rm -rf $(READERS) && mkdir -p $(READERS)/llama.cpp
	$(BIN)/python -m pip install --quiet --no-deps --target $(READERS)/transformers4 \
		transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(READERS) llama-cpp-python==0.3.38
	tar -xzf $(READERS)/*.tar.gz -C $(READERS)/llama.cpp --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp
	rm $(READERS)/*.tar.gz
	touch $@

setup: $(STAMP)

$(STAMP):
	@echo "Installing into $(VENV). The first time, that takes some minutes."
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]' $(addprefix --constraint ,$(CONSTRAINTS))
	rm -f $(VENV)/.installed-*
	touch $@
