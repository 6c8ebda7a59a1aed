PYTHON ?= python3
BIN := .venv/bin
# An interrupted install leaves no stamp, so it is tried again.
INSTALLED := .venv/installed
# Modules are compiled on first use, not on install, so the result must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: fuzz test lint

fuzz: $(INSTALLED)
	$(BIN)/kernfuzz run --time 1m --workers 2

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile
	$(BIN)/kernfuzz replay

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable '.[dev]'
	touch $@

.PHONY: test-gpu

# With the Python at hand, since a machine with a GPU may have no network to install from.
test-gpu:
	$(PYTHON) -B tests/gpu $(ARGS)
