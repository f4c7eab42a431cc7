PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4
OLD_TRITON := .venv/triton-3.6
LOWEST := .venv/lowest
INSTALL_ZIG := $(BIN)/pip install --editable '.[zig]'
# Builds the CPU kernels as a run would, and keeps them for it.
KERNELS_BUILD := NAS_CPU_KERNELS=1 $(BIN)/python -c "import sys, torch; from nas.engine.backends import cpp; \
	sys.exit(bool(cpp.obstacle(torch.device('cpu'), torch.float32)))"

.PHONY: install install-zig quickstart test test-slow test-lowest gpu-check lint

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	$(KERNELS_BUILD) || $(INSTALL_ZIG)
	touch $@

install-zig: install
	$(INSTALL_ZIG)

quickstart: install
	$(BIN)/nas run quickstart --out runs/quickstart
	@echo "The cells are in runs/quickstart/cells, and the report is runs/quickstart/report.html" >&2

test: install
	$(BIN)/python -m compileall -q nas  # or every process that a test starts may compile it again
	$(PYTEST) --dist loadfile -m 'not slow'

# Then the kernels again under the Triton of torch 2.11, the oldest that we support.
test-slow: install $(OLD_TRITON)
	$(PYTEST) --dist worksteal -m slow
	PYTHONPATH=$(abspath $(OLD_TRITON)) $(PYTEST) --dist worksteal -m 'not slow or compiles' tests/engine/test_triton_*.py

$(OLD_TRITON): | install
	$(BIN)/pip install --no-deps --target $@ triton==3.6.0

# The wheel, on the lowest version of each dependency that pyproject.toml allows. These tests use every one of them.
test-lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/pip install --no-deps --force-reinstall .
	PYTHONDONTWRITEBYTECODE= $(LOWEST)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -m 'not slow' \
		$(wildcard $(foreach name,cli config install stored_runs using report budget containers depth locks,tests/test_$(name).py tests/*/test_$(name).py))

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) scripts/lowest_versions.py > $(LOWEST)/versions.txt
	$(LOWEST)/bin/pip install --no-compile --requirement $(LOWEST)/versions.txt pytest pytest-xdist hypothesis
	touch $@

gpu-check: install
	$(BIN)/python scripts/gpu_check.py $(if $(CIFAR10),--cifar10 '$(CIFAR10)')

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
