PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
COFFEA := .venv/coffea
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Without bytecode, each process that a test starts would compile JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-release test-coffea lint bench docs

demo: .venv/installed
	$(BIN)/jetjax demo

test: lint
	$(PYTEST) -m "not slow and not release"

test-all: .venv/installed-dev
	$(MAKE) --jobs 2 --output-sync lint test-coffea
	$(PYTEST) -m "not release"

test-release: .venv/installed-dev
	$(PYTEST) -m release

test-coffea: $(COFFEA)/installed
	$(COFFEA)/bin/python -m pytest tests/test_coffea.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench $(COFFEA)/installed
	$(BIN)/python -m benchmarks
	$(BIN)/python -m docs.build

docs: .venv/installed
	$(BIN)/python -m docs.build

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@

# coffea needs older releases of NumPy and dask than development uses. This environment sees the
# packages of .venv, so pip installs into it only those that are missing or too new.
SITE_PACKAGES := -c "import site; print(site.getsitepackages()[0])"
$(COFFEA)/installed: .venv/installed-dev
	$(BIN)/python -m venv --clear --without-pip $(COFFEA)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(COFFEA)/bin/python $(SITE_PACKAGES))/development.pth"
	$(COFFEA)/bin/python -m pip install --quiet --no-compile --editable . "coffea[dask-awkward]"
	touch $@
