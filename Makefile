PYTHON ?= python3
BIN := .venv/bin
# An interrupted install leaves no stamp, so it is tried again.
INSTALLED := .venv/installed
# Modules are compiled on first use, not on install, so the result must be kept.
unexport PYTHONDONTWRITEBYTECODE

# Git ignores it. The project's own corpus would call the two bugs known.
DEMO := .kernfuzz/demo
FUZZ := $(BIN)/kernfuzz run --seed 1 --workers 2 --corpus $(DEMO)/corpus --state $(DEMO)

.PHONY: fuzz test lint docs test-gpu

fuzz: $(INSTALLED)
	@rm -rf $(DEMO)
	@echo "== Correct kernels, on hostile shapes, values and layouts, forward and backward"
	$(FUZZ) --cases 1000 torch_softmax torch_layer_norm torch_scatter_add row_scatter_triton
	@echo
	@echo "== Two bugs in released libraries (docs/upstream-faults.md). Exit code 1 means that they were found"
	$(FUZZ) --max-findings 1 faulty_torch_circular_pad faulty_liger_cross_entropy; test $$? = 1

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile
	$(BIN)/kernfuzz replay

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/api.py > docs/api.md

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --editable '.[dev]'
	touch $@

# With the Python at hand, since a machine with a GPU may have no network to install from.
test-gpu:
	$(PYTHON) -B tests/gpu $(ARGS)
