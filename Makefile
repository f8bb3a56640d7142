PYTHON ?= python3
SUITE ?= quick
UPGRADE ?= --upgrade
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install constraints demo test test-all lint wheel bench bench-step gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

# Pins the newest versions that pyproject.toml allows. With UPGRADE= it keeps every pin that still fits.
constraints:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet uv
	.venv/bin/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --fork-strategy fewest \
		$(UPGRADE) --no-annotate --custom-compile-command "make constraints" --quiet --output-file constraints.txt

demo: install
	.venv/bin/deepspeed launch/train.py

test: install
	OMP_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist loadgroup -m "not slow"

test-all: install
	OMP_NUM_THREADS=1 .venv/bin/pytest -n 2 --dist loadgroup

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache --no-logo

wheel: install
	rm -rf dist
	.venv/bin/pip wheel --no-deps --wheel-dir dist .

bench: install
	.venv/bin/pytest benchmarks/test_loss.py --suite $(SUITE)

bench-step: install
	.venv/bin/python -m benchmarks.step

gpu-check: install
	.venv/bin/python -m benchmarks.gpu_check
