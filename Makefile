PYTHON := $(shell cat .python-version)
NEWEST_PYTHON := 3.15
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode
BIN := .venv/bin
PYTEST := pytest --numprocesses 2 --dist loadfile
LONG_TESTS := test_gpt2.py methods/test_every_method.py engine/test_unequal.py engine/test_standin.py

# The hub's client crashes on a time-out of many days, which some mirrors ask for. One day serves as well.
ifdef HF_HUB_ETAG_TIMEOUT
export HF_HUB_ETAG_TIMEOUT := $(shell echo $$(( $(HF_HUB_ETAG_TIMEOUT) > 86400 ? 86400 : $(HF_HUB_ETAG_TIMEOUT) )))
endif

.PHONY: install demo test test-newest test-integration lint bench

install: .venv/installed

# Any Python can install uv, which then finds or fetches the project's own. In this folder, a pyenv that lacks the
# project's Python would refuse to start one.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON) .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --python .venv --resolution lowest-direct --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/circuits audit examples/demo.toml

test: install
	$(BIN)/$(PYTEST)

# The library alone, as `pip install .` gives it today: the newest Python and releases, no extras and no Dagster.
.newest/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python $(NEWEST_PYTHON) .newest
	$(INSTALL) --python .newest --editable . pytest pytest-xdist websockets
	touch $@

test-newest: .newest/installed
	.newest/bin/$(PYTEST) $(addprefix --ignore tests/,integration $(LONG_TESTS))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks

# NDIF's server code needs Python 3.12 and Redis, so it gets an environment of its own. The libraries on the last line
# let the lower layers run there from source.
.ndif/installed: Makefile | $(UV)
	test -x .ndif/bin/redis-server || micromamba create --quiet --yes --prefix "$(CURDIR)/.ndif" --channel conda-forge \
		python=3.12 pip "pytorch=*=cpu_generic*" redis-server
	$(INSTALL) --python .ndif/bin/python "ndif[api,ray]==0.1.2" nnsight==0.8.1 transformers==5.15.1 \
		filelock lazy-loader matplotlib pyarrow pytest rich scikit-learn xxhash
	touch $@

test-integration: install .ndif/installed
	$(BIN)/$(PYTEST) -m integration
