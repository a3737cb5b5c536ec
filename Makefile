PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-lowest test-integration lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/circuits audit examples/demo.toml

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# The same tests on the lowest nnsight, transformers and sae-lens that pyproject.toml allows.
test-lowest:
	$(PYTHON) -m venv .lowest
	sed -nE 's/^ *"(nnsight|transformers|sae-lens)>=([0-9.]+).*/\1==\2/p' pyproject.toml > .lowest/pins.txt
	grep '^torch==' constraints.txt >> .lowest/pins.txt
	.lowest/bin/pip install --quiet --constraint .lowest/pins.txt --editable ".[dev]"
	.lowest/bin/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks

# NDIF's server code needs a newer Python and Redis, so it gets an environment of its own.
.ndif/installed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.ndif --channel conda-forge \
		python=3.12 pip "pytorch=*=cpu_generic*" redis-server
	.ndif/bin/pip install --quiet "ndif[api,ray]==0.1.2" nnsight==0.8.1 transformers==5.15.1
	touch $@

test-integration: install .ndif/installed
	$(BIN)/pytest -m integration
