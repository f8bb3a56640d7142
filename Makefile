PYTHON ?= python3
SUITE ?= quick
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install demo test lint bench bench-step gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --editable ".[dev]"
	touch $@

demo: install
	.venv/bin/deepspeed launch/train.py

test: install
	.venv/bin/pytest

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: install
	.venv/bin/pytest benchmarks/test_loss.py --suite $(SUITE)

bench-step: install
	.venv/bin/pytest benchmarks/test_step.py

gpu-check: install
	.venv/bin/python -m benchmarks.gpu_check
